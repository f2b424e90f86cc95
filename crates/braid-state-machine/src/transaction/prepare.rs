//! Phase 1: computes the results of steps in a dry run, and stores the steps until the commit.

use braid_protocol::command::TransferRow;
use braid_protocol::{
    BatchName, BatchRef, CommandAccess, EntryPlacement, OrderRecord, Reply, RequestOutcome, Step,
};

use super::records::{NO_BATCH, OpenTransaction, build_transaction_key};
use crate::context::{Context, execute_dry_run};
use crate::rows::objects::ObjectId;
use crate::rows::{Table, TypedStore};
use crate::steps::{StepResults, execute_steps, find_overflow_error, is_fenced, resolve_batches};
use crate::{StoreError, batch_references, keyspace, release_0_1};

impl OpenTransaction {
    /// Executes the prepared steps and then `steps`. Returns the results of `steps` only.
    pub(super) fn execute_steps(
        &self,
        cx: &mut Context<'_>,
        steps: &[Step],
        first_batch: BatchName,
    ) -> Result<StepResults, StoreError> {
        self.with_lock_context(cx, |cx| {
            for page in 0..self.page_count {
                let prepared = self.load_prepared_page(cx, page)?;
                execute_steps(cx, &prepared, NO_BATCH)?;
            }
            execute_steps(cx, steps, first_batch)
        })
    }

    pub(super) fn dry_run_steps(
        &self,
        cx: &Context<'_>,
        steps: &[Step],
        first_batch: BatchName,
    ) -> Result<StepResults, StoreError> {
        execute_dry_run(cx, |cx| self.execute_steps(cx, steps, first_batch))
    }

    pub(super) fn prepare_request(
        &mut self,
        cx: &mut Context<'_>,
        steps: &[Step],
        first_batch: BatchName,
    ) -> Result<RequestOutcome, StoreError> {
        let results = self.dry_run_steps(cx, steps, first_batch)?;
        if let Some(error) = find_overflow_error(steps, &results) {
            return Ok(RequestOutcome::Full(error));
        }
        // A read-only request stores no steps, so it can run as a query.
        if self.prepare_steps(cx, steps, first_batch)? {
            self.save(cx)?;
        }
        Ok(RequestOutcome::Executed(results))
    }

    /// Stores the mutating `steps` and retains their batches. Returns whether there were any.
    pub(super) fn prepare_steps(
        &mut self,
        cx: &mut Context<'_>,
        steps: &[Step],
        first_batch: BatchName,
    ) -> Result<bool, StoreError> {
        let mut prepared_steps: Vec<Step> = Vec::new();
        for step in steps {
            match step {
                Step::Order(order) => {
                    let resolved_placement = resolve_batches(&order.placement, first_batch);
                    batch_references::retain_batches(cx, &resolved_placement)?;
                    let placement = resolved_placement.map_batches(BatchRef::Staged);
                    prepared_steps.push(Step::Order(OrderRecord { placement, ..order.clone() }));
                }
                Step::Run(command) if command.access_mode() != CommandAccess::Read => {
                    prepared_steps.push(step.clone())
                }
                Step::Run(_)
                | Step::Stage { .. }
                | Step::Multi
                | Step::Transaction(_)
                | Step::Ticket(_) => {}
            }
        }
        if !prepared_steps.is_empty() {
            cx.store.save_row(
                &build_transaction_key(Table::Prepared, self.id).with_number(self.page_count),
                &prepared_steps,
            )?;
            self.page_count += 1;
        }
        Ok(!prepared_steps.is_empty())
    }

    pub(super) fn import_rows(
        &mut self,
        cx: &mut Context<'_>,
        object_number: Option<u64>,
        rows: &[TransferRow<BatchRef>],
        first_batch: BatchName,
    ) -> Result<RequestOutcome, StoreError> {
        for placement in rows.iter().filter_map(|row| row.placement.as_ref()) {
            if is_fenced(cx, placement)? && !is_shared_with_source(cx, placement)? {
                return Ok(RequestOutcome::Fenced);
            }
        }
        let existing =
            self.imported_objects.iter().find(|object| Some(object.to_number()) == object_number);
        let object = match existing {
            Some(&object) => object,
            None => {
                let object = ObjectId::allocate(cx.store)?;
                self.imported_objects.push(object);
                self.save(cx).map(|()| object)?
            }
        };
        for row in rows {
            let placement =
                row.placement.as_ref().map(|placement| resolve_batches(placement, first_batch));
            keyspace::import_row(cx, object, &row.name, row.value.clone(), placement)?;
        }
        Ok(RequestOutcome::Executed(vec![Ok(
            Reply::Integer(object.to_number().cast_signed()).into()
        )]))
    }
}

/// Returns whether this shard already references every batch of `placement`, as it does for a copy
/// within the shard. Such a batch is not garbage, even if it is below its fence.
fn is_shared_with_source(
    cx: &Context<'_>,
    placement: &EntryPlacement<BatchRef>,
) -> Result<bool, StoreError> {
    for slice in &placement.slices {
        let BatchRef::Staged(batch) = slice.batch else { return Ok(false) };
        if !batch_references::is_referenced(cx, batch)? {
            return Ok(false);
        }
    }
    Ok(!release_0_1::imports_only_new_batches(cx.leader_context))
}
