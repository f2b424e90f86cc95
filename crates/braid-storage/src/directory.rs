//! Locks and validates the data directory, and reads and writes its metadata files.

use std::io;

use braid_protocol::NodeId;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::disk::DataDir;
use crate::disk::metadata_file::{TEMP_FILE_SUFFIX, load_file, save_file};
use crate::segment::{PREALLOCATED_SEGMENT_FILE, SegmentId};
use crate::{Damage, Error, Result};

pub(crate) const DATABASE_FILE: &str = "state.redb";
pub(crate) const CHECKSUMS_FILE: &str = "state.checksums";
pub(crate) const LOG_POSITION_FILE: &str = "log-position";
const IDENTITY_FILE: &str = "identity";
/// Persists damage that was detected at runtime, which recovery alone would not detect.
const DAMAGE_FILE: &str = "damage";
const HISTORY_FILE: &str = "history";
const DAMAGED_DIRECTORY_PREFIX: &str = "damaged-";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub node: NodeId,
    pub disk_id: u64,
    pub cluster: Option<Bytes>,
}

pub(crate) fn lock_directory(dir: DataDir<'_>) -> Result<Box<dyn Send + Sync>> {
    match dir.0.lock() {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
            Err(Error::Locked(dir.0.format_path("")))
        }
        result => dir.map_io_error("", result),
    }
}

/// Checks that the directory is undamaged and belongs to `expected`, and returns its identity.
/// Returns `None` if the directory is new, or its initialization was interrupted.
pub(crate) fn validate_directory(dir: DataDir<'_>, expected: NodeId) -> Result<Option<Identity>> {
    let names = dir.list_files()?;
    let has_file = |name: &str| names.iter().any(|it| it == name);
    let directory = dir.0.format_path("");
    let identity = has_file(IDENTITY_FILE).then(|| load_identity(dir)).transpose()?;
    if let Some(found) = identity.as_ref().map(|it| it.node).filter(|&found| found != expected) {
        return Err(Error::NodeIdMismatch { directory, found, expected });
    }
    if has_file(DAMAGE_FILE) {
        return Err(load_file::<Damage>(dir, DAMAGE_FILE)?.into());
    }
    if identity.is_none() {
        if names.iter().any(|name| SegmentId::from_file_name(name).is_some()) {
            return Err(dir.make_missing_file_error(IDENTITY_FILE));
        }
        if let Some(file) =
            names.into_iter().find(|name| !is_storage_file(name) && !is_ignored_file(name))
        {
            return Err(Error::UnknownFile { directory, file });
        }
    }
    Ok(identity)
}

pub(crate) fn load_identity(dir: DataDir<'_>) -> Result<Identity> {
    load_file(dir, IDENTITY_FILE)
}

/// Returns the directory's format version, which is the version of its identity file.
pub(crate) fn read_format_version(dir: DataDir<'_>) -> Result<u32> {
    Ok(dir.open_file(IDENTITY_FILE)?.read_versioned_header()?.0)
}

fn is_storage_file(name: &str) -> bool {
    let name = name.strip_suffix(TEMP_FILE_SUFFIX).unwrap_or(name);
    [
        DATABASE_FILE,
        CHECKSUMS_FILE,
        LOG_POSITION_FILE,
        IDENTITY_FILE,
        DAMAGE_FILE,
        HISTORY_FILE,
        PREALLOCATED_SEGMENT_FILE,
    ]
    .contains(&name)
        || SegmentId::from_file_name(name).is_some()
}

/// Whether `name` may exist on a newly formatted volume, or was created by [`move_damaged_files`].
fn is_ignored_file(name: &str) -> bool {
    name == "lost+found" || name.starts_with('.') || name.starts_with(DAMAGED_DIRECTORY_PREFIX)
}

pub(crate) fn save_identity(dir: DataDir<'_>, identity: &Identity) -> Result<()> {
    save_file(dir, IDENTITY_FILE, identity)
}

pub(crate) fn save_damage(dir: DataDir<'_>, damage: &Damage) -> Result<()> {
    save_file(dir, DAMAGE_FILE, damage)
}

/// Returns `None` if the history file does not exist.
pub(crate) fn load_history(dir: DataDir<'_>) -> Result<Option<Bytes>> {
    dir.list_files()?
        .iter()
        .any(|name| name == HISTORY_FILE)
        .then(|| load_file(dir, HISTORY_FILE))
        .transpose()
}

pub(crate) fn save_history(dir: DataDir<'_>, history: &Bytes) -> Result<()> {
    save_file(dir, HISTORY_FILE, history)
}

pub(crate) fn remove_temp_files(dir: DataDir<'_>) -> Result<()> {
    let is_temp_file = |name: &&String| is_storage_file(name) && name.ends_with(TEMP_FILE_SUFFIX);
    dir.list_files()?.iter().filter(is_temp_file).try_for_each(|name| dir.remove_file(name))
}

fn parse_damaged_directory_number(name: &str) -> Option<u32> {
    name.strip_prefix(DAMAGED_DIRECTORY_PREFIX)?.parse().ok()
}

pub(crate) fn list_damaged_directories(dir: DataDir<'_>) -> Result<Vec<String>> {
    Ok(dir
        .list_files()?
        .into_iter()
        .filter(|name| parse_damaged_directory_number(name).is_some())
        .collect())
}

pub(crate) fn move_damaged_files(dir: DataDir<'_>) -> Result<String> {
    let _lock = lock_directory(dir)?;
    let mut names = dir.list_files()?;
    let last_number =
        names.iter().filter_map(|name| parse_damaged_directory_number(name)).max().unwrap_or(0);
    let target = format!("{DAMAGED_DIRECTORY_PREFIX}{}", u64::from(last_number) + 1);
    // With this order, an interrupted move leaves a directory that is still detected as damaged.
    names.retain(|name| is_storage_file(name));
    names.sort_by_key(|name| (name != DATABASE_FILE, name == DAMAGE_FILE, name == IDENTITY_FILE));
    for name in names {
        dir.rename_file(&name, &format!("{target}/{name}"))?;
        if SegmentId::from_file_name(&name).is_none() {
            dir.sync()?;
        }
    }
    dir.sync().map(|()| dir.0.format_path(&target))
}
