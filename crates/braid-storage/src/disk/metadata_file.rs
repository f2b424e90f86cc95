//! Reads and atomically replaces small files that hold one postcard-encoded value.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::DataDir;
use crate::Result;

pub(crate) const TEMP_FILE_SUFFIX: &str = ".new";

pub(crate) fn format_temp_name(name: &str) -> String {
    format!("{name}{TEMP_FILE_SUFFIX}")
}

pub(crate) fn encode_value(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("postcard serialization of storage types is infallible")
}

/// Atomically and durably replaces the metadata file `name` with `value`.
pub(crate) fn save_file(dir: DataDir<'_>, name: &str, value: &impl Serialize) -> Result<()> {
    let temp_name = format_temp_name(name);
    let file = dir.create_file(&temp_name)?;
    file.write_header(&encode_value(value))?;
    dir.sync_and_rename(file, &temp_name, name).map(drop)
}

/// Reads and decodes the metadata file `name`, bypassing the page cache.
pub(crate) fn load_file<T: DeserializeOwned>(dir: DataDir<'_>, name: &str) -> Result<T> {
    let file = dir.open_uncached(name)?;
    postcard::from_bytes(&file.read_header()?)
        .map_err(|cause| file.make_damage_error(0u32, cause.to_string()))
}
