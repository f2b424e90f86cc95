//! Parses entries from JSON Lines.

use std::fmt;
use std::io::{self, BufRead, Read};

use anyhow::{Result, anyhow, bail, ensure};
use braid_client::Field;
use braid_http::json::NewFields;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Fits the largest entry, even if every byte of it is escaped.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// Yields each non-blank line's number, with its fields or its parse error.
pub fn read_entries(
    mut input: impl BufRead,
) -> impl Iterator<Item = io::Result<(u64, Result<Vec<Field>>)>> {
    let (mut line, mut line_number, mut is_truncated) = (Vec::new(), 0, false);
    let mut read_next = move || loop {
        if is_truncated {
            input.skip_until(b'\n')?;
        }
        line.clear();
        let length = input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        line_number += 1;
        is_truncated = length as u64 == MAX_LINE_BYTES && !line.ends_with(b"\n");
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii_end();
        if length == 0 {
            return Ok(None);
        } else if is_truncated {
            let error = anyhow!("the line is longer than {} MiB", MAX_LINE_BYTES >> 20);
            return Ok(Some((line_number, Err(error))));
        } else if !text.is_empty() {
            return Ok(Some((line_number, parse_line(text))));
        }
    };
    std::iter::from_fn(move || read_next().transpose())
}

fn parse_line(line: &[u8]) -> Result<Vec<Field>> {
    // UTF-16 without a byte-order mark can be valid UTF-8, but contains NUL bytes.
    let Some(line) = str::from_utf8(line).ok().filter(|line| !line.contains('\0')) else {
        bail!("the line is not UTF-8 text; save it as UTF-8");
    };
    let ObjectMembers(members) = serde_json::from_str(line).map_err(|error| {
        let prefix = if error.is_data() { "" } else { "invalid JSON: " };
        let hint = if error.is_eof() { "; each object must be on one line" } else { "" };
        anyhow!("{prefix}{}, at column {}{hint}", format_json_error(&error), error.column().max(1))
    })?;
    let is_field_list = |(name, value): &(String, &RawValue)| {
        name == "fields" && value.get().starts_with(['[', '{'])
    };
    let Some(fields_index) = members.iter().position(is_field_list) else {
        return members.into_iter().map(|(name, value)| parse_flat_field(name, value)).collect();
    };
    for (index, (name, _)) in members.iter().enumerate() {
        ensure!(
            index == fields_index || name == "id",
            "an object with \"fields\" may also have only \"id\", not {name:?}"
        );
    }
    let NewFields(strings) = serde_json::from_str(members[fields_index].1.get())
        .map_err(|error| anyhow!("in \"fields\": {}", format_json_error(&error)))?;
    let mut strings = strings.into_iter();
    Ok(std::iter::from_fn(|| Some(Field::new(strings.next()?, strings.next()?))).collect())
}

/// Keeps a non-string `value` as its original JSON text, so that numbers lose no precision.
fn parse_flat_field(name: String, value: &RawValue) -> Result<Field> {
    if !value.get().starts_with('"') {
        return Ok(Field::new(name, value.get()));
    }
    let text: String = serde_json::from_str(value.get())
        .map_err(|error| anyhow!("in {name:?}: {}", format_json_error(&error)))?;
    Ok(Field::new(name, text))
}

/// Formats `error` without its position, whose line number is always 1.
fn format_json_error(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(&text[..], |(cause, _)| cause).to_owned()
}

/// A JSON object's members, in order and including duplicate names.
struct ObjectMembers<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for ObjectMembers<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for ObjectMembers<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("one JSON object on each line")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some(member) = object.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
