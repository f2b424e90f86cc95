//! Changes the catalog, distributes it, and creates or deletes local replicas to match it.

pub(crate) mod change;
pub(crate) mod lease;
pub(crate) mod lifecycle;
pub(crate) mod sync;
