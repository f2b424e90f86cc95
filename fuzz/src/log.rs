//! Checks that log recovery returns entries or an error, and that each recovered entry is readable.
//!
//! Random bytes practically never pass a checksum, so the input also drives a frame generator. It
//! implements the format independently, and corrupts bytes before or after checksumming.

use braid_protocol::Action;
use braid_storage::sim::replay_frames;

use crate::batch;

/// The offset of the first frame in its segment.
const FIRST_FRAME_OFFSET: usize = 32;

pub fn check_log_recovery(input: &[u8]) -> usize {
    recover_and_check_entries(input)
        + recover_and_check_entries(&FrameGenerator(input).generate_frames())
}

fn recover_and_check_entries(frames: &[u8]) -> usize {
    let entries = replay_frames(frames).unwrap_or_default();
    for entry in &entries {
        let entry = entry.as_ref().expect("a recovered entry must be readable");
        entry.batches.iter().for_each(|it| _ = batch::check_round_trip(it));
        if let Ok(action) = postcard::from_bytes::<Action>(&entry.data) {
            let encoded = postcard::to_vec(&action).expect("a decoded action must be encodable");
            assert!(postcard::from_bytes::<Action>(&encoded).is_ok());
        }
    }
    entries.len()
}

struct FrameGenerator<'a>(&'a [u8]);

impl<'a> FrameGenerator<'a> {
    fn read_byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or_default()
    }

    fn read_slice(&mut self) -> &'a [u8] {
        let length = usize::from(self.read_byte()).min(self.0.len());
        self.0.split_off(..length).unwrap_or_default()
    }

    fn generate_frames(mut self) -> Vec<u8> {
        let (corruption_offset, xor_mask, mut out) =
            (usize::from(self.read_byte()), self.read_byte(), Vec::new());
        while !self.0.is_empty() {
            let (start, extra_length) = (out.len(), self.read_byte().cast_signed());
            out.resize(start + 16, 0);
            for _ in 0..self.read_byte() % 4 {
                self.append_record(&mut out);
            }
            let length = ((out.len() - start) as u32).wrapping_add_signed(extra_length.into());
            let length = length.to_le_bytes();
            let header =
                [&encode_position(start)[..], &length, &compute_checksum(start, &length)].concat();
            out[start..start + 16].copy_from_slice(&header);
            out.resize(out.len().next_multiple_of(8), 0);
        }
        out.get_mut(corruption_offset).into_iter().for_each(|byte| *byte ^= xor_mask);
        out
    }

    fn append_record(&mut self, out: &mut Vec<u8>) {
        let (kind, overwrite_offset, index) =
            (self.read_byte(), self.read_byte(), i64::from(self.read_byte().cast_signed()));
        let (batch_count, data) = (self.read_byte() % 4, self.read_slice());
        let batches: Vec<_> =
            (0..batch_count).map(|_| batch::append_checksum(self.read_slice())).collect();
        let sizes = [data.len() as u32, batch_count.into()].map(u32::to_le_bytes).concat();
        let mut checksummed_bytes =
            [&[kind, 0, 0, 0, 0][..], &index.to_le_bytes(), &sizes].concat();
        for batch in &batches {
            checksummed_bytes.extend((batch.len() as u32).to_le_bytes());
            checksummed_bytes.extend(&batch[batch.len() - 4..]);
        }
        checksummed_bytes.extend(data);
        if let Some(byte) = checksummed_bytes
            .get_mut(usize::from(overwrite_offset))
            .filter(|_| overwrite_offset > 0)
        {
            *byte = self.read_byte();
        }
        out.extend(compute_checksum(out.len(), &checksummed_bytes));
        out.extend(checksummed_bytes);
        out.extend(batches.concat());
    }
}

fn encode_position(offset: usize) -> [u8; 8] {
    (((FIRST_FRAME_OFFSET + offset) as u64) << 32 | 1).to_le_bytes()
}

fn compute_checksum(offset: usize, bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(&[&encode_position(offset), bytes].concat()).to_le_bytes()
}
