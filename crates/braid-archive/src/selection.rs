//! Selects the keys of an export or import.

use braid_protocol::matches_glob;

use crate::Blob;
use crate::line::ValueType;

pub struct Selection {
    /// Keys that must exist. If empty, the databases are scanned.
    pub names: Vec<Blob>,
    /// A glob pattern, as for `SCAN MATCH`.
    pub pattern: Option<Blob>,
    /// `None` selects every database, or database 0 if `names` is not empty.
    pub db: Option<u16>,
    pub only_streams: bool,
}

impl Selection {
    pub(crate) fn matches_key(&self, db: u16, name: &Blob) -> bool {
        self.db.is_none_or(|selected_db| selected_db == db)
            && self.pattern.as_ref().is_none_or(|pattern| matches_glob(&pattern.0, &name.0))
    }

    pub(crate) fn matches_type(&self, value_type: ValueType) -> bool {
        value_type == ValueType::Stream || !self.only_streams
    }
}
