//! Deletes entries by ID, and handles the consumer groups that reference them.

use braid_protocol::command::{IdRun, References};
use braid_protocol::{EntryId, Reply};
use bytes::Bytes;

use super::Stream;
use crate::StoreError;
use crate::context::Context;
use crate::keyspace::group::ConsumerGroup;
use crate::rows::runs::{Span, compute_id_offset};

/// The per-ID status codes of `XDELEX` and `XACKDEL`.
pub const MISSING: i64 = -1;
const DELETED: i64 = 1;
const STILL_REFERENCED: i64 = 2;

/// The consumer groups that a removal must consider. There are none with `KEEPREF`.
pub(super) enum ReferencingGroups {
    DeleteReferences(Vec<(Bytes, ConsumerGroup)>),
    RequireAck(Vec<(Bytes, ConsumerGroup)>),
}

impl ReferencingGroups {
    pub fn load(
        cx: &mut Context<'_>,
        stream: &Stream<'_>,
        references: References,
    ) -> Result<Self, StoreError> {
        Ok(match references {
            References::Keep => Self::DeleteReferences(Vec::new()),
            References::Delete => Self::DeleteReferences(ConsumerGroup::load_all(cx, stream)?),
            References::Acked => Self::RequireAck(ConsumerGroup::load_all_indexed(cx, stream)?),
        })
    }

    /// Returns whether a group that must acknowledge has read no entry at or above `id`.
    pub fn is_unread_from(&self, id: EntryId) -> bool {
        self.iter_ack_groups().any(|group| group.last_delivered_id() < id)
    }

    /// Splits `ids` into runs that are still referenced (`true`) and removable runs (`false`).
    pub fn split_by_referenced(
        &self,
        cx: &Context<'_>,
        ids: IdRun,
    ) -> Result<Vec<(IdRun, bool)>, StoreError> {
        let mut parts: Vec<(IdRun, bool)> = vec![(ids, false)];
        for group in self.iter_ack_groups() {
            let delivered_span = Span { high: group.last_delivered_id(), ..Span::ALL };
            for (ids, is_referenced) in std::mem::take(&mut parts) {
                let Some(delivered) = delivered_span.intersect_run(ids).filter(|_| !is_referenced)
                else {
                    parts.push((ids, true));
                    continue;
                };
                let pending = group.split_by_pending(cx, delivered)?;
                parts.extend(pending.into_iter().map(|(ids, run)| (ids, run.is_some())));
                parts.extend(
                    Span::from_exclusive_low(delivered_span.high)
                        .intersect_run(ids)
                        .map(|unread| (unread, true)),
                );
            }
        }
        Ok(parts)
    }

    /// Removes `ids` from the groups' pending lists if the mode is `DELREF`.
    pub fn delete_references(
        &mut self,
        cx: &mut Context<'_>,
        ids: IdRun,
    ) -> Result<(), StoreError> {
        let Self::DeleteReferences(groups) = self else { return Ok(()) };
        for (name, group) in groups {
            if !group.remove_pending(cx, &[ids])?.is_empty() {
                group.save(cx, name)?;
            }
        }
        Ok(())
    }

    fn iter_ack_groups(&self) -> impl Iterator<Item = &ConsumerGroup> {
        let groups: &[(Bytes, ConsumerGroup)] =
            if let Self::RequireAck(groups) = self { groups } else { &[] };
        groups.iter().map(|(_, group)| group)
    }
}

/// Implements `XDEL`. Returns the number of entries deleted.
pub(super) fn delete_entries(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
    runs: &[IdRun],
) -> Result<u64, StoreError> {
    let previous_length = stream.header.length;
    runs.iter().try_for_each(|&ids| delete_run(cx, stream, ids).map(drop))?;
    Ok(previous_length - stream.header.length)
}

/// Implements `XDELEX`.
pub(super) fn delete_with_statuses(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
    ids: &[EntryId],
    references: References,
) -> Result<Reply, StoreError> {
    let mut referencing_groups = ReferencingGroups::load(cx, stream, references)?;
    let mut statuses = DeletionStatuses::default();
    for run in IdRun::from_ids(ids) {
        statuses.start_run(run);
        for (ids, is_referenced) in referencing_groups.split_by_referenced(cx, run)? {
            if is_referenced {
                statuses.set_status(ids, STILL_REFERENCED);
            } else {
                referencing_groups.delete_references(cx, ids)?;
                delete_run(cx, stream, ids)?
                    .iter()
                    .for_each(|&ids| statuses.set_status(ids, DELETED));
            }
        }
    }
    Ok(Reply::Integers(statuses.codes))
}

/// Implements `XACKDEL`.
pub fn acknowledge_and_delete(
    cx: &mut Context<'_>,
    mut stream: Stream<'_>,
    (name, mut group): (&Bytes, ConsumerGroup),
    ids: &[EntryId],
    references: References,
) -> Result<Reply, StoreError> {
    let mut acknowledged: Vec<(IdRun, Vec<IdRun>)> = Vec::new();
    for run in IdRun::from_ids(ids) {
        acknowledged.push((run, group.remove_pending(cx, &[run])?));
    }
    group.save(cx, name)?;
    let mut referencing_groups = ReferencingGroups::load(cx, &stream, references)?;
    let mut statuses = DeletionStatuses::default();
    for (run, pending_runs) in acknowledged {
        statuses.start_run(run);
        for run in pending_runs {
            for (ids, is_referenced) in referencing_groups.split_by_referenced(cx, run)? {
                statuses.set_status(ids, if is_referenced { STILL_REFERENCED } else { DELETED });
                if !is_referenced {
                    referencing_groups.delete_references(cx, ids)?;
                    delete_run(cx, &mut stream, ids)?;
                }
            }
        }
    }
    stream.save_if_changed(cx)?;
    Ok(Reply::Integers(statuses.codes))
}

fn delete_run(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
    ids: IdRun,
) -> Result<Vec<IdRun>, StoreError> {
    let removed = stream.header.remove_span(cx, ids.into())?;
    if let Some(run) = removed.last() {
        stream.header.max_deleted = stream.header.max_deleted.max(run.last_id());
        stream.is_modified = true;
    }
    Ok(removed)
}

/// The status code of each ID, filled in one run at a time.
#[derive(Default)]
struct DeletionStatuses {
    codes: Vec<i64>,
    /// The current run's first ID, and the index of its status in `codes`.
    run_start: (EntryId, usize),
}

impl DeletionStatuses {
    fn start_run(&mut self, run: IdRun) {
        self.run_start = (run.first, self.codes.len());
        self.codes.resize(self.codes.len() + run.count as usize, MISSING);
    }

    fn set_status(&mut self, ids: IdRun, status: i64) {
        let start_index =
            self.run_start.1 + compute_id_offset(self.run_start.0, ids.first) as usize;
        self.codes[start_index..][..ids.count as usize].fill(status);
    }
}
