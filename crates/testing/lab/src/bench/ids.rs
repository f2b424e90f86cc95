//! Extracts entry IDs from replies and validates their order.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use braid_harness::wire::{self, Token};
use braid_protocol::IdSyntax;
use memchr::memmem::Finder;

pub type EntryId = (u64, u64);

pub fn parse_id(text: &[u8]) -> Option<EntryId> {
    braid_protocol::EntryId::parse(text, IdSyntax::Full).map(|id| (id.ms, id.seq))
}

/// Extracts the entry IDs from a RESP2 reply.
#[derive(Default)]
pub struct IdCollector {
    /// The IDs, each encoded as a RESP bulk string.
    pub encoded: Vec<u8>,
    pub count: u64,
    /// The offset of the last ID in `encoded`.
    last_offset: usize,
    /// The number of strings to skip before the next ID.
    skip_count: u8,
    /// The number of fields per entry.
    field_count: u8,
}

impl IdCollector {
    pub fn new(field_count: u8) -> Self {
        Self { field_count, ..Self::default() }
    }

    /// Prepares for a new reply, in which `skip_count` strings precede the first ID.
    pub fn reset(&mut self, skip_count: u8) {
        self.encoded.clear();
        (self.count, self.last_offset, self.skip_count) = (0, 0, skip_count);
    }

    #[inline]
    pub fn visit_token(&mut self, token: Token) {
        match token {
            Token::Blob(..) if self.skip_count > 0 => self.skip_count -= 1,
            Token::Blob(_, id) => {
                (self.count, self.last_offset, self.skip_count) =
                    (self.count + 1, self.encoded.len(), 2 * self.field_count);
                wire::encode_bulk_string(&mut self.encoded, id);
            }
            _ => {}
        }
    }

    /// Returns the first and last IDs. Fails unless exactly `expected_count` were collected.
    pub fn get_range(&self, expected_count: u64) -> Result<(EntryId, EntryId)> {
        ensure!(
            self.count == expected_count,
            "read returned {} entries, expected {expected_count}",
            self.count
        );
        let parse_id_at = |offset: usize| {
            let (Token::Blob(_, id), _) = Token::parse(&self.encoded[offset..]).ok()?? else {
                return None;
            };
            parse_id(id)
        };
        parse_id_at(0)
            .zip(parse_id_at(self.last_offset))
            .context("read returned an invalid entry ID")
    }
}

/// Counts entry IDs and verifies that they are strictly monotonic.
#[derive(Default)]
pub struct OrderChecker {
    pub is_descending: bool,
    pub last_id: Option<EntryId>,
    pub count: u64,
}

impl OrderChecker {
    pub fn record_id(&mut self, text: &[u8]) -> Result<EntryId> {
        let id =
            parse_id(text).with_context(|| format!("invalid entry ID {}", text.escape_ascii()))?;
        self.record_range((id, id), 1).map(|()| id)
    }

    /// Records `count` entries, of which only the `first` and `last` IDs were parsed.
    pub fn record_range(&mut self, (first, last): (EntryId, EntryId), count: u64) -> Result<()> {
        let precedes = |left: EntryId, right: EntryId| {
            if self.is_descending { left > right } else { left < right }
        };
        let follows_previous = self.last_id.is_none_or(|previous| precedes(previous, first));
        ensure!(
            follows_previous && (count == 1 || precedes(first, last)),
            "IDs {first:?} to {last:?} are out of order after {:?}",
            self.last_id
        );
        (self.last_id, self.count) = (Some(last), self.count + count);
        Ok(())
    }

    /// Records every `id` member in compact `json`, without parsing the rest of the document.
    pub fn record_json_ids(&mut self, json: &[u8]) -> Result<()> {
        static ID_MEMBER_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(br#""id":""#));
        for offset in ID_MEMBER_FINDER.find_iter(json) {
            let rest = &json[offset + ID_MEMBER_FINDER.needle().len()..];
            self.record_id(&rest[..memchr::memchr(b'"', rest).unwrap_or(0)])?;
        }
        Ok(())
    }

    /// Formats `last_id`, or `0-0` if no ID has been recorded.
    pub fn format_last_id(&self) -> String {
        let (ms, sequence) = self.last_id.unwrap_or_default();
        format!("{ms}-{sequence}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duplicate_or_out_of_order_id_is_rejected() {
        let mut checker = OrderChecker::default();
        checker
            .record_json_ids(br#"{"entries":[{"id":"9-1"},{"id":"10-0"}],"next":"10-0"}"#)
            .unwrap();
        assert_eq!((checker.count, checker.format_last_id()), (2, "10-0".to_owned()));
        for invalid_id in ["10-0", "9-2", "eleven"] {
            assert!(
                checker.record_json_ids(format!(r#"{{"id":"{invalid_id}"}}"#).as_bytes()).is_err()
            );
        }
        let mut descending_checker =
            OrderChecker { is_descending: true, ..OrderChecker::default() };
        descending_checker.record_range(((5, 0), (3, 0)), 3).unwrap();
        assert!(descending_checker.record_id(b"4-0").is_err());
    }
}
