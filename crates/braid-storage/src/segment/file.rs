//! A segment file's ID, name and header.

use bytes::Buf;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::disk::{DataDir, File};

/// The header holds the segment ID, the previous log segment's end offset, and the minimum file
/// size.
pub(crate) const SEGMENT_HEADER_BYTES: u32 = 32;

/// Log segment IDs are consecutive from 1. Pack IDs start at [`SegmentId::FIRST_PACK`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SegmentId(pub u32);

impl SegmentId {
    pub const FIRST_PACK: Self = Self(1 << 31);

    pub fn is_pack(self) -> bool {
        self >= Self::FIRST_PACK
    }

    pub fn to_file_name(self) -> String {
        match self.0.checked_sub(Self::FIRST_PACK.0) {
            Some(number) => format!("{number:010}.pack"),
            None => format!("{:010}.log", self.0),
        }
    }

    pub fn from_file_name(name: &str) -> Option<Self> {
        let (number, extension) = name.split_once('.')?;
        let base_id = if extension == "pack" { Self::FIRST_PACK.0 } else { 0 };
        Some(Self(base_id.checked_add(number.parse().ok()?)?))
            .filter(|id| id.to_file_name() == name)
    }

    pub fn write_header(self, file: &File, previous_end: u32, size: u32) -> Result<()> {
        file.write_header(&[self.0, previous_end, size].map(u32::to_le_bytes).concat())
    }
}

/// Returns the file, and the end offset of the previous log segment.
pub(crate) fn open_segment(dir: DataDir<'_>, id: SegmentId) -> Result<(File, u32)> {
    let file = dir.open_file(&id.to_file_name())?;
    verify_segment_header(&file, id).map(|previous_end| (file, previous_end))
}

/// Returns the end offset of the previous log segment.
pub(crate) fn verify_segment_header(file: &File, id: SegmentId) -> Result<u32> {
    let mut header = file.read_header()?;
    match [(); 3].map(|()| header.try_get_u32_le()) {
        [Ok(stored_id), Ok(previous_end), Ok(size)] if stored_id == id.0 => {
            match file.get_size()? {
                end if end < size.into() => {
                    Err(file.make_damage_error(end, "the file is truncated"))
                }
                _ => Ok(previous_end),
            }
        }
        _ => Err(file.make_damage_error(0u32, "the header has the wrong segment ID")),
    }
}
