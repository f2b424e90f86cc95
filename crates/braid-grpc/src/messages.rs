//! Converts names, IDs, counts and entries to and from their protobuf representation.

use braid_api::v1::{Entry, Field};
use braid_http::json::Id;
use braid_protocol::{EntryId, Fields, Key};
use braid_router::consumer::PageEncoder;
use bytes::Bytes;

use crate::memory::CallReservation;
use crate::status::{CallError, Result};

/// The maximum size of the entries in one response. A single larger entry is still sent.
const MAX_PAGE_BYTES: usize = 1 << 20;
/// Upper bounds on the encoding overhead of an entry with its ID, and of one name or value.
const ENTRY_OVERHEAD_BYTES: usize = 48;
const STRING_OVERHEAD_BYTES: usize = 8;

pub fn parse_key(stream: String) -> Result<Key> {
    Ok(Key::new(0, parse_name("stream", stream)?))
}

pub fn parse_group(stream: String, group: String) -> Result<(Key, Bytes)> {
    Ok((parse_key(stream)?, parse_name("group", group)?))
}

/// Rejects an empty `text`, because protobuf cannot distinguish it from an unset `field`.
pub fn parse_name(field: &str, text: String) -> Result<Bytes> {
    if text.is_empty() {
        return Err(CallError::invalid_argument(format!("{field} is missing")));
    }
    Ok(text.into())
}

pub fn format_name(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

pub fn parse_id(field: &str, text: String) -> Result<EntryId> {
    let id = Id::try_from(text)
        .map_err(|error| CallError::invalid_argument(format!("{field}: {error}")))?;
    Ok(id.0)
}

pub fn parse_optional_id(field: &str, text: String) -> Result<Option<EntryId>> {
    (!text.is_empty()).then(|| parse_id(field, text)).transpose()
}

pub fn parse_ids(field: &str, texts: Vec<String>) -> Result<Vec<EntryId>> {
    texts.into_iter().map(|text| parse_id(field, text)).collect()
}

pub fn format_ids(ids: impl IntoIterator<Item = EntryId>) -> Vec<String> {
    ids.into_iter().map(|id| id.to_string()).collect()
}

/// Validates `count` against `max_count`. 0 selects the default of 100.
pub fn parse_count(field: &str, count: u32, max_count: usize) -> Result<usize> {
    match count as usize {
        0 => Ok(100),
        count if count <= max_count => Ok(count),
        _ => Err(CallError::invalid_argument(format!(
            "{field} must be at most {max_count}, got {count}"
        ))),
    }
}

/// Appends one element of the `entries` field of a page.
pub fn encode_entry(output: &mut Vec<u8>, id: EntryId, fields: Fields<'_>) {
    let (mut ms, mut sequence) = (itoa::Buffer::new(), itoa::Buffer::new());
    let id_parts = [ms.format(id.ms), "-", sequence.format(id.seq)];
    braid_api::server::encode_entry(output, id_parts, fields);
}

fn build_entry(id: EntryId, fields: Fields<'_>) -> Entry {
    let mut strings = fields.map(Bytes::copy_from_slice);
    let fields =
        std::iter::from_fn(|| Some(Field { name: strings.next()?, value: strings.next()? }));
    Entry { id: id.to_string(), fields: fields.collect() }
}

fn estimate_entry_bytes(fields: Fields<'_>) -> usize {
    ENTRY_OVERHEAD_BYTES + fields.map(|it| it.len() + STRING_OVERHEAD_BYTES).sum::<usize>()
}

impl CallReservation {
    /// Returns the prefix of `entries` that fits in one response, halved until its memory is
    /// reserved. Each entry comes with the estimated size of the response up to and including it.
    pub fn reserve_prefix<'a>(
        &self,
        entries: impl Iterator<Item = (EntryId, Fields<'a>)>,
    ) -> Vec<(usize, EntryId, Fields<'a>)> {
        let mut bytes = 0;
        let mut page_entries: Vec<(usize, EntryId, Fields<'_>)> = (entries.enumerate())
            .map_while(|(index, (id, fields))| {
                bytes += estimate_entry_bytes(fields.clone());
                (index == 0 || bytes <= MAX_PAGE_BYTES).then_some((bytes, id, fields))
            })
            .collect();
        while let Some(&(bytes, ..)) = page_entries.last()
            && !self.try_reserve_page(bytes)
            && page_entries.len() > 1
        {
            page_entries.truncate(page_entries.len() / 2);
        }
        page_entries
    }
}

impl PageEncoder for CallReservation {
    type Entry = Entry;

    fn encode_page<'a>(
        &self,
        entries: impl Iterator<Item = (EntryId, Fields<'a>)>,
    ) -> Vec<(EntryId, Entry)> {
        let page_entries = self.reserve_prefix(entries);
        page_entries.into_iter().map(|(_, id, fields)| (id, build_entry(id, fields))).collect()
    }

    fn encode_deleted_entry(&self, id: EntryId) -> Entry {
        Entry { id: id.to_string(), fields: Vec::new() }
    }

    fn count_entries_per_page(&self, fields: Fields<'_>) -> usize {
        MAX_PAGE_BYTES / estimate_entry_bytes(fields)
    }
}
