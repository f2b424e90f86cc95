//! Asserts the invariants across a shard's rows, using a full scan.
//!
//! Each module checks its own tables. Only tests and the simulation run this.

use crate::context::Context;
use crate::rows::References;
use crate::session::Session;
use crate::{StoreError, batch_references, keyspace, transaction};

pub(crate) fn assert_invariants(cx: &Context<'_>) -> Result<(), StoreError> {
    let mut references = References::default();
    Session::assert_invariants(cx.store)?;
    transaction::assert_invariants(cx, &mut references)?;
    keyspace::assert_invariants(cx, &mut references)?;
    batch_references::assert_invariants(cx.store, &references.batch_entry_counts)
}
