//! Phase 2: records the decision, and applies or discards the prepared steps.

use braid_protocol::{BatchName, RequestOutcome, Step};

use super::records::{CommitRecord, NO_BATCH, OpenTransaction, build_transaction_key};
use crate::context::Context;
use crate::rows::{Table, TypedStore};
use crate::steps::{StepResults, find_overflow_error, resolve_batches};
use crate::{StoreError, batch_references, keyspace, locks};

impl OpenTransaction {
    pub(super) fn commit_transaction(
        mut self,
        cx: &mut Context<'_>,
        steps: &[Step],
        first_batch: BatchName,
    ) -> Result<RequestOutcome, StoreError> {
        let has_append = steps.iter().any(|step| matches!(step, Step::Order(_)));
        if has_append
            && let Some(error) =
                find_overflow_error(steps, &self.dry_run_steps(cx, steps, first_batch)?)
        {
            return Ok(RequestOutcome::Full(error));
        }
        if let Some(participants) =
            self.participants.take().filter(|participants| !participants.is_empty())
        {
            let decision = CommitRecord {
                id: self.id,
                participants,
                committed_ms: cx.leader_context.elapsed_ms,
            };
            cx.store.save_row(&build_transaction_key(Table::Decision, self.id), &decision)?;
        }
        self.finish_transaction(cx, Some(steps), first_batch).map(RequestOutcome::Executed)
    }

    /// Applies the transaction if `last_steps` is `Some`, and aborts it otherwise.
    pub(super) fn finish_transaction(
        self,
        cx: &mut Context<'_>,
        last_steps: Option<&[Step]>,
        first_batch: BatchName,
    ) -> Result<StepResults, StoreError> {
        let results = match last_steps {
            Some(steps) => self.execute_steps(cx, steps, first_batch)?,
            None => {
                self.imported_objects
                    .iter()
                    .try_for_each(|&object| keyspace::schedule_deletion(cx, object))?;
                Vec::new()
            }
        };
        for page in 0..self.page_count {
            for step in self.load_prepared_page(cx, page)? {
                if let Step::Order(order) = step {
                    batch_references::release_batches(
                        cx,
                        &resolve_batches(&order.placement, NO_BATCH),
                    )?;
                }
            }
            cx.store
                .remove_row(&build_transaction_key(Table::Prepared, self.id).with_number(page))?;
        }
        cx.store.remove_row(&build_transaction_key(Table::Transaction, self.id))?;
        let flushed_keys = locks::release_locks(cx, &self.keys)?;
        keyspace::delete_keys(cx, &flushed_keys)?;
        Ok(results)
    }
}
