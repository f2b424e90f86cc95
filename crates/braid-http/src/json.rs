//! The JSON representation of entries and IDs.
//!
//! Fields are a list of pairs, which preserves their order and duplicate names. A name or value is
//! a string if it is valid UTF-8, and otherwise `{"base64": "..."}`.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use braid_protocol::{EntryId, Fields, IdSyntax};
use braid_router::{Gap, Start};
use serde::de::{Error as _, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use crate::error::Error;

/// An entry ID: `MILLISECONDS-SEQUENCE`, or `MILLISECONDS` for sequence number 0.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Id(pub EntryId);

impl TryFrom<String> for Id {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        EntryId::parse(text.as_bytes(), IdSyntax::OptionalSequence).map(Self).ok_or_else(|| {
            Error::bad_request("ID must be MILLISECONDS-SEQUENCE, such as 1700000000000-0")
        })
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// Returns a reader's start position from its `from` and `last` options.
pub(crate) fn resolve_start(from: Option<Id>, last: Option<u64>) -> Result<Start, Error> {
    match (from, last) {
        (Some(Id(after)), None) => Ok(Start::After(after)),
        (None, count) => Ok(Start::from_last_count(count.unwrap_or(0))?),
        (Some(_), Some(_)) => Err(Error::bad_request("from and last are mutually exclusive")),
    }
}

pub(crate) fn serialize_gap(gap: Gap) -> Value {
    json!({ "after": Id(gap.after), "through": Id(gap.through) })
}

/// Writes the `id` and `fields` members of an entry's object, without the braces.
pub(crate) fn write_entry_members(out: &mut Vec<u8>, id: EntryId, fields: Fields<'_>) {
    out.extend_from_slice(br#""id":""#);
    braid_json::write_unquoted_id(out, id);
    out.extend_from_slice(br#"","fields":"#);
    braid_json::write_field_pairs(out, fields);
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a name or a value must be a string, or {\"base64\": \"...\"}")]
enum JsonBytes {
    Plain(String),
    Encoded { base64: String },
}

/// Alternating names and values, deserialized from a list of pairs or from an object, in order.
pub struct NewFields(pub Vec<Vec<u8>>);

impl NewFields {
    fn from_pairs<E: serde::de::Error>(
        mut next_pair: impl FnMut() -> Result<Option<(JsonBytes, JsonBytes)>, E>,
    ) -> Result<Self, E> {
        let mut strings: Vec<Vec<u8>> = Vec::new();
        while let Some((name, value)) = next_pair()? {
            for text in [name, value] {
                strings.push(match text {
                    JsonBytes::Plain(text) => text.into_bytes(),
                    JsonBytes::Encoded { base64 } => BASE64
                        .decode(base64)
                        .map_err(|error| E::custom(format!("invalid base64: {error}")))?,
                });
            }
        }
        Ok(Self(strings))
    }
}

impl<'de> Deserialize<'de> for NewFields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct FieldsVisitor;

        impl<'de> Visitor<'de> for FieldsVisitor {
            type Value = NewFields;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of [name, value] pairs, or an object")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<NewFields, A::Error> {
                NewFields::from_pairs(|| list.next_element())
            }

            fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<NewFields, A::Error> {
                NewFields::from_pairs(|| object.next_entry())
            }
        }

        let fields = deserializer.deserialize_any(FieldsVisitor)?;
        (!fields.0.is_empty())
            .then_some(fields)
            .ok_or(D::Error::custom("an entry must have at least one field"))
    }
}
