//! Braid's public gRPC API, generated from proto/braid/v1/braid.proto.

mod client_codec;
mod codec;
mod entries;
pub mod server;

/// The messages of `braid.v1`, and a basic client. The `braid-client` crate adds failover.
pub mod v1 {
    tonic::include_proto!("braid.v1");
}

/// The encoded `FileDescriptorSet`, with its comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The maximum size of a request that a node accepts.
pub const MAX_REQUEST_BYTES: usize = 2 << 20;
/// The maximum total number of entries, fields and IDs in a request.
pub const MAX_REQUEST_ITEMS: usize = 128 << 10;

/// The trailer key on every error that a node returns. Its value is [`NOT_APPLIED`] or [`UNKNOWN`].
pub const OUTCOME: &str = "braid-outcome";
pub const NOT_APPLIED: &str = "not-applied";
pub const UNKNOWN: &str = "unknown";

impl v1::Field {
    pub fn new(name: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into().into(), value: value.into().into() }
    }
}

impl v1::Entry {
    /// Returns the value of the first field called `name`.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.fields.iter().find(|field| field.name == name.as_ref()).map(|field| &field.value[..])
    }
}
