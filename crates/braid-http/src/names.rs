//! Encodes key, group and consumer names as text, for the metrics and the console.
//!
//! A name is arbitrary bytes. Unprintable bytes are escaped as `%XX`, so names stay distinct.

use bytes::Bytes;
use percent_encoding::{percent_decode_str, percent_encode_byte};

pub fn encode_name(name: &[u8]) -> String {
    let mut text = String::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            // The Prometheus exporter treats a backslash as the start of an existing escape.
            if c.is_control() || matches!(c, '%' | '\\') {
                text.extend(c.encode_utf8(&mut [0; 4]).bytes().map(percent_encode_byte));
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().iter().copied().map(percent_encode_byte));
    }
    text
}

pub fn decode_name(text: &str) -> Bytes {
    percent_decode_str(text).collect()
}
