//! Collects the references between rows, for the invariant checks.

use std::collections::{BTreeMap, BTreeSet};

use braid_protocol::{BatchName, EntryPlacement};

use super::objects::ObjectId;

/// The batches and objects that are referenced by the rows checked so far.
#[derive(Default)]
pub(crate) struct References {
    /// The number of entries of each batch that an extent or a prepared step references.
    pub batch_entry_counts: BTreeMap<BatchName, u32>,
    pub objects: BTreeSet<ObjectId>,
}

impl References {
    pub fn add_placement(&mut self, placement: &EntryPlacement) {
        for slice in &placement.slices {
            *self.batch_entry_counts.entry(slice.batch).or_default() += slice.count;
        }
    }

    pub fn add_object(&mut self, object: ObjectId) {
        assert!(self.objects.insert(object), "{object:?} has two owners");
    }
}
