//! The service that a node implements.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};

pub use self::generated::braid_server::{Braid, BraidServer, SERVICE_NAME};
pub use crate::entries::encode_entry;
use crate::v1::{RangeResponse, SubscribeResponse};

#[allow(clippy::too_many_lines)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/server/braid.v1.rs"));
}

pub type EncodedRangeResponse = EncodedPage<RangeResponse>;
pub type EncodedSubscribeResponse = EncodedPage<SubscribeResponse>;

/// The response `M` with its entries already encoded, so that readers can share them.
#[derive(Clone, Debug, Default)]
pub struct EncodedPage<M> {
    /// The concatenated output of [`encode_entry`] for each entry.
    pub entries: Bytes,
    pub rest: M,
}

impl<M: Message + Default> Message for EncodedPage<M> {
    fn encode_raw(&self, output: &mut impl BufMut) {
        output.put_slice(&self.entries);
        self.rest.encode_raw(output);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        self.rest.merge_field(tag, wire_type, input, context)
    }

    fn encoded_len(&self) -> usize {
        self.entries.len() + self.rest.encoded_len()
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}
