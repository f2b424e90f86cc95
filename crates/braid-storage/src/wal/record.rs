//! The log's on-disk format. A frame is one synced write, and contains only complete records.
//!
//! ```text
//! frame  = segment:u32 offset:u32 length:u32 crc:u32  record*  (padding to 8 bytes)
//! record = crc:u32 kind:u8 group:u32 index:u64 data_length:u32 batches:u32
//!          (length:u32 crc:u32)*  data  batch*
//! ```
//!
//! A record's checksum covers the checksums of its batches, so a write never reads a payload.
//! Checksums are seeded with the disk ID and the position, so neither stale data in a recycled file
//! nor a payload that contains a forged frame is accepted as a frame.

use std::io::IoSlice;

use braid_protocol::Batch;
use bytes::{Buf, BufMut, Bytes};

use crate::group_id::GroupSerial;
use crate::segment::{BatchLocation, LogPosition, Span, get_batch_checksum};

pub(super) const FRAME_HEADER_BYTES: u32 = 16;
pub(super) const FRAME_ALIGNMENT: u32 = 8;
const RECORD_HEADER_BYTES: usize = 25;
const BATCH_HEADER_BYTES: usize = 8;
/// A smaller batch is cheaper to copy than to pass to the kernel as a separate buffer.
const MIN_ZERO_COPY_BYTES: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub index: u64,
    pub data: Bytes,
    pub batches: Vec<Batch>,
}

impl LogPosition {
    fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.offset) << 32 | u64::from(self.segment.0)).to_le_bytes()
    }

    fn compute_checksum(self, salt: u64, bytes: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial((salt ^ salt >> 32) as u32);
        hasher.update(&self.to_bytes());
        hasher.update(bytes);
        hasher.finalize()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecordKind {
    Entry = 1,
    Vote,
    Committed,
    Truncate,
    Purge,
}

/// Every kind is stored as an [`Entry`], and may leave its `index` or `data` unused.
pub(crate) struct LogRecord {
    pub kind: RecordKind,
    pub group: GroupSerial,
    pub entry: Entry,
}

impl LogRecord {
    pub fn new_control(kind: RecordKind, group: GroupSerial, index: u64, data: Bytes) -> Self {
        Self { kind, group, entry: Entry { index, data, batches: Vec::new() } }
    }

    pub fn compute_size(entry: &Entry) -> usize {
        let batch_sizes = entry.batches.iter().map(|it| BATCH_HEADER_BYTES + it.as_bytes().len());
        RECORD_HEADER_BYTES + entry.data.len() + batch_sizes.sum::<usize>()
    }

    /// Decodes the record at the start of `bytes`. Returns `None` if it is corrupt.
    pub fn decode(bytes: &Bytes, position: LogPosition, salt: u64) -> Option<Self> {
        let mut header = bytes.get(..RECORD_HEADER_BYTES)?;
        let (crc, kind) = (header.get_u32_le(), header.get_u8());
        let (group, index) = (GroupSerial(header.get_u32_le()), header.get_u64_le());
        let (data_length, batch_count) =
            (header.get_u32_le() as usize, header.get_u32_le() as usize);
        let data_start = RECORD_HEADER_BYTES + batch_count * BATCH_HEADER_BYTES;
        let mut end = data_start + data_length;
        if position.compute_checksum(salt, bytes.get(4..end)?) != crc {
            return None;
        }
        let data = bytes.slice(data_start..end);
        let batch_headers = bytes[RECORD_HEADER_BYTES..data_start].chunks(BATCH_HEADER_BYTES);
        let batches = batch_headers.map(|mut batch_header| {
            let start = end;
            end += batch_header.get_u32_le() as usize;
            let batch = Batch::try_from(bytes.slice_ref(bytes.get(start..end)?)).ok()?;
            (get_batch_checksum(&batch) == batch_header.get_u32_le()).then_some(batch)
        });
        let entry = Entry { index, data, batches: batches.collect::<Option<_>>()? };
        let kinds = [
            RecordKind::Entry,
            RecordKind::Vote,
            RecordKind::Committed,
            RecordKind::Truncate,
            RecordKind::Purge,
        ];
        let kind = kinds.into_iter().find(|&it| it as u8 == kind)?;
        // Bounds `index`, so that the indexes of later entries cannot overflow.
        (kind != RecordKind::Entry || index < 1 << 63).then_some(Self { kind, group, entry })
    }
}

/// Returns the locations of `batches` within `record`, or `None` if they do not fit in it.
pub(crate) fn locate_batches(
    record: Span,
    batches: &[Batch],
) -> Option<impl Iterator<Item = BatchLocation>> {
    let total_bytes: usize = batches.iter().map(|batch| batch.as_bytes().len()).sum();
    let mut offset = record.offset + record.length.checked_sub(total_bytes.try_into().ok()?)?;
    Some(batches.iter().map(move |batch| {
        let location = BatchLocation::new(batch, record.segment, offset);
        offset += location.span.length;
        location
    }))
}

/// Returns the unpadded length of the frame at the start of `bytes`, or `None` if its header is
/// invalid.
pub(crate) fn decode_frame_length(bytes: &[u8], position: LogPosition, salt: u64) -> Option<u32> {
    let mut fields =
        bytes.get(..FRAME_HEADER_BYTES as usize)?.strip_prefix(&position.to_bytes())?;
    let (length, crc) = (fields.get_u32_le(), fields.get_u32_le());
    let is_intact = crc == position.compute_checksum(salt, &length.to_le_bytes());
    (is_intact && length >= FRAME_HEADER_BYTES).then_some(length)
}

pub(crate) fn is_intact_record(bytes: &Bytes, position: LogPosition, salt: u64) -> bool {
    LogRecord::decode(bytes, position, salt).is_some()
}

pub(crate) struct DecodedFrame {
    pub(super) records: Vec<(LogRecord, Span)>,
    /// The start offset of the next frame.
    pub end_offset: u32,
}

/// Decodes the frame at the start of `bytes`, or returns the offset of its first invalid part.
pub(crate) fn decode_frame(
    bytes: &Bytes,
    start: LogPosition,
    salt: u64,
) -> Result<DecodedFrame, u32> {
    let length = decode_frame_length(bytes, start, salt).ok_or(start.offset)?;
    let mut records = Vec::new();
    let mut decoded_bytes = FRAME_HEADER_BYTES;
    while decoded_bytes < length {
        let position = LogPosition { offset: start.offset + decoded_bytes, ..start };
        let record = LogRecord::decode(&bytes.slice(decoded_bytes as usize..), position, salt);
        let record = record.ok_or(position.offset)?;
        let length = LogRecord::compute_size(&record.entry) as u32;
        records.push((record, Span { segment: position.segment, offset: position.offset, length }));
        decoded_bytes += length;
    }
    Ok(DecodedFrame {
        records,
        end_offset: start.offset + length.next_multiple_of(FRAME_ALIGNMENT),
    })
}

/// An encoded frame that is not yet written.
pub(super) struct Frame {
    pub start: LogPosition,
    pub length: u32,
    salt: u64,
    buffer: Vec<u8>,
    /// The batches that are not copied, each with the offset in `buffer` at which it belongs.
    zero_copy_batches: Vec<(usize, Bytes)>,
}

impl Frame {
    pub fn new(start: LogPosition, salt: u64) -> Self {
        let mut buffer = Vec::with_capacity(1024);
        buffer.resize(FRAME_HEADER_BYTES as usize, 0);
        Self { start, length: FRAME_HEADER_BYTES, salt, buffer, zero_copy_batches: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.length == FRAME_HEADER_BYTES
    }

    /// The start position of the next frame.
    pub fn end_position(&self) -> LogPosition {
        let offset = self.start.offset + self.length.next_multiple_of(FRAME_ALIGNMENT);
        LogPosition { offset, ..self.start }
    }

    pub fn push_record(&mut self, record: &LogRecord) -> Span {
        let LogRecord { kind, group, entry } = record;
        let position = LogPosition { offset: self.start.offset + self.length, ..self.start };
        let (out, crc_bytes) = (&mut self.buffer, 4);
        let start = out.len();
        out.put_u32_le(0);
        out.put_u8(*kind as u8);
        out.put_u32_le(group.0);
        out.put_u64_le(entry.index);
        out.put_u32_le(entry.data.len() as u32);
        out.put_u32_le(entry.batches.len() as u32);
        for batch in &entry.batches {
            out.put_u32_le(batch.as_bytes().len() as u32);
            out.put_u32_le(get_batch_checksum(batch));
        }
        out.put_slice(&entry.data);
        let crc = position.compute_checksum(self.salt, &out[start + crc_bytes..]);
        out[start..start + crc_bytes].copy_from_slice(&crc.to_le_bytes());
        for bytes in entry.batches.iter().map(Batch::as_bytes) {
            match bytes.len() {
                ..MIN_ZERO_COPY_BYTES => out.put_slice(bytes),
                _ => self.zero_copy_batches.push((out.len(), bytes.clone())),
            }
        }
        let length = LogRecord::compute_size(entry) as u32;
        self.length += length;
        Span { segment: position.segment, offset: position.offset, length }
    }

    pub fn finish(&mut self) -> Vec<IoSlice<'_>> {
        let mut header = &mut self.buffer[..];
        header.put_slice(&self.start.to_bytes());
        header.put_u32_le(self.length);
        header.put_u32_le(self.start.compute_checksum(self.salt, &self.length.to_le_bytes()));
        let mut buffers = Vec::with_capacity(self.zero_copy_batches.len() * 2 + 1);
        let mut start_offset = 0;
        for (end_offset, bytes) in &self.zero_copy_batches {
            buffers.extend([
                IoSlice::new(&self.buffer[start_offset..*end_offset]),
                IoSlice::new(bytes),
            ]);
            start_offset = *end_offset;
        }
        buffers.push(IoSlice::new(&self.buffer[start_offset..]));
        buffers
    }
}
