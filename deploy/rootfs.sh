#!/bin/sh
# Stages the image's files in the new directory DIR: PROGRAM, the libraries that it loads, the
# root certificates, and the mount points of the volumes.
set -eu
[ $# -eq 2 ] || { echo "usage: $0 PROGRAM DIR" >&2; exit 2; }
program=$1 dir=$2

umask 022
mkdir "$dir"
mkdir -p "$dir/system/usr/bin" "$dir/volumes/data" "$dir/volumes/secrets"
strip -o "$dir/system/usr/bin/braid" "$program"
ldd "$program" | grep -o '/[^ ]*' | xargs cp --parents --dereference -t "$dir/system"
# `braid export` and `braid import` need them for S3 over HTTPS.
cp --parents --dereference /etc/ssl/certs/ca-certificates.crt "$dir/system"
