# Braid in an otherwise empty image. The context is the repository's root.
#
# BINARY=source compiles it in RUST_IMAGE. BINARY=host takes what `deploy/rootfs.sh PROGRAM
# deploy/rootfs` staged, and with RUST_IMAGE=scratch pulls no image.
ARG BINARY=source
ARG RUST_IMAGE=rust:1.100-bookworm

# Without BuildKit, Docker runs every stage. ONBUILD makes the unselected stage a no-op.
FROM ${RUST_IMAGE} AS source
LABEL braid.stage=intermediate
ONBUILD COPY . /src
ONBUILD RUN cd /src \
    && cargo build --release --locked -p braid \
    && deploy/rootfs.sh target/release/braid /rootfs \
    && rm -rf target

FROM scratch AS host
LABEL braid.stage=intermediate
ONBUILD COPY deploy/rootfs /rootfs

FROM ${BINARY} AS binary

FROM scratch
COPY --from=binary /rootfs/system /
# A new volume inherits the owner of its mount point.
COPY --from=binary --chown=65532:65532 /rootfs/volumes /
USER 65532:65532
ENV BRAID_DATA_DIR=/data
EXPOSE 6379 6380 6381
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["braid", "ready"]
ENTRYPOINT ["braid"]
CMD ["serve"]
