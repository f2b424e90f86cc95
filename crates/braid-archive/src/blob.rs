//! A binary-safe key name or value.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use redis::{FromRedisValue, ParsingError, RedisWrite, ToRedisArgs, Value};
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Serialized as a JSON string if it is valid UTF-8, and otherwise as `{"base64": "..."}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Blob(pub Bytes);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Base64Blob {
    base64: String,
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

/// Formats the bytes quoted and truncated, with terminal control characters escaped.
impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_DISPLAY_BYTES: usize = 80;
        let prefix = &self.0[..self.0.len().min(MAX_DISPLAY_BYTES)];
        let ellipsis = if prefix.len() < self.0.len() { "..." } else { "" };
        match str::from_utf8(prefix) {
            Ok(text) => write!(f, "{text:?}{ellipsis}"),
            Err(_) => write!(f, "\"{}\"{ellipsis}", prefix.escape_ascii()),
        }
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            Ok(text) => out.serialize_str(text),
            Err(_) => Base64Blob { base64: BASE64_STANDARD.encode(&self.0) }.serialize(out),
        }
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(BlobVisitor)
    }
}

struct BlobVisitor;

impl<'de> Visitor<'de> for BlobVisitor {
    type Value = Blob;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a string or {"base64": "..."}"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Blob, E> {
        Ok(text.as_bytes().to_vec().into())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Blob, A::Error> {
        let Base64Blob { base64 } =
            Base64Blob::deserialize(de::value::MapAccessDeserializer::new(map))?;
        let decoded = BASE64_STANDARD.decode(base64);
        decoded
            .map(Blob::from)
            .map_err(|error| de::Error::custom(format!("invalid base64: {error}")))
    }
}

impl ToRedisArgs for Blob {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        out.write_arg(&self.0);
    }
}

impl FromRedisValue for Blob {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        match value {
            Value::BulkString(bytes) => Ok(bytes.into()),
            _ => Err("expected a string".into()),
        }
    }
}
