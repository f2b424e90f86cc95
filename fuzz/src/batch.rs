//! Checks that any accepted batch is fully readable, and that its entries re-encode to it.

use braid_protocol::{Batch, BatchBuilder};
use bytes::Bytes;

pub fn check_batch_decoding(input: &[u8]) -> usize {
    let candidates = [Bytes::copy_from_slice(input), append_checksum(input).into()];
    candidates
        .into_iter()
        .filter_map(|bytes| Batch::try_from(bytes).ok())
        .map(|it| check_round_trip(&it))
        .sum()
}

/// Returns `body` followed by its checksum.
pub(crate) fn append_checksum(body: &[u8]) -> Vec<u8> {
    [body, &crc32fast::hash(body).to_le_bytes()].concat()
}

pub(crate) fn check_round_trip(batch: &Batch) -> usize {
    let (count, mut builder) = (batch.entry_count(), BatchBuilder::default());
    for position in 0..count {
        let entry = batch.get_entry(position);
        assert_eq!(entry.len(), entry.clone().count());
        builder.push_encoded(entry);
    }
    assert_eq!(builder.finish(), *batch);

    let tail = batch.slice(count / 2..count).expect("the range is within the batch");
    assert_eq!(Batch::try_from(tail.as_bytes().clone()).ok().as_ref(), Some(&tail));
    assert!(
        (0..tail.entry_count())
            .all(|position| tail.get_entry(position).eq(batch.get_entry(count / 2 + position)))
    );
    count as usize
}
