//! `RENAME` and `COPY` across home shards: copies the value to the destination one page at a time.
//! A large `COPY` within one home shard does the same, but shares the batches of its source.

use braid_protocol::command::{RowName, Transfer, TransferRow};
use braid_protocol::{
    BatchBuilder, BatchRef, BatchSlice, Command, CommandError, EntryPlacement, Key, Output, Reply,
    RequestOutcome, ShardId, TransactionStep,
};

use super::{
    Transaction, TransactionError, extract_transaction_results, map_unknown_to_unavailable,
};
use crate::error::Error;
use crate::read::resolve_read_output;
use crate::request::Request;
use crate::response::{Entries, ReplyAccessors, Response, take_last_result};
use crate::shard_client::RequestPreamble;
use crate::write::{RoutedBatch, stage_batches};

impl Transaction<'_> {
    pub(super) async fn transfer_value(
        &mut self,
        transfer: &Transfer,
        is_rename: bool,
    ) -> Result<Result<Reply, CommandError>, TransactionError> {
        let Transfer { from, to, .. } = transfer;
        let exists_commands = [from, to].map(|key| Command::Exists(vec![key.clone()]));
        let command = Box::new(Command::Copy(Box::new(transfer.clone())));
        let commands =
            exists_commands.into_iter().chain([Command::Check { command, deferred_error: None }]);
        let check_results = self.prepare_requests(commands.map(Request::Command)).await?;
        let exists = |index: usize| {
            check_results[index].as_ref().is_ok_and(|it| it.reply == Reply::Integer(1))
        };
        let reply = match transfer.plan_transfer(is_rename, exists(0), exists(1)) {
            Ok((true, reply)) => reply,
            other => return Ok(other.map(|(_, reply)| reply)),
        };
        if let Err(command_error) = take_last_result(check_results)? {
            return Ok(Err(command_error));
        }
        let (mut next_row, mut transfer_id) = (RowName::default(), None);
        let topology = self.executor.shard_clients().topology();
        let shares_batches = topology.home_shard(from) == topology.home_shard(to);
        let value_header = loop {
            let output = self
                .prepare_command(Command::Export { key: from.clone(), from: next_row })
                .await??;
            let (reply, entries) = if shares_batches {
                (output.reply, None)
            } else {
                let Response { reply, entries, .. } = self.fetch_entries(output).await?;
                (reply, Some(entries))
            };
            let page = reply.try_into_transfer_page()?;
            if !page.rows.is_empty() {
                transfer_id =
                    Some(self.import_rows(to, transfer_id, &page.rows, entries.as_ref()).await?);
            }
            match page.next {
                Some(start) => next_row = start,
                None => break Box::new(page.value_header),
            }
            // Each page restarts the timeout, so a transfer fails only if it stops progressing.
            self.deadline = self.executor.shard_clients().new_deadline();
        };
        self.queue_request(Request::Command(Command::Install {
            key: to.clone(),
            value_header,
            object_number: transfer_id,
        }));
        if is_rename {
            self.queue_request(Request::Command(Command::Delete(vec![from.clone()])));
        }
        Ok(Ok(reply))
    }

    pub async fn fetch_entries(&self, output: Output) -> Result<Response, Error> {
        resolve_read_output(self.executor.shard_clients(), output, self.deadline).await
    }

    /// Imports one page of `rows` at the home shard of `key`. Returns the value transfer's ID.
    /// If `entries` is `None`, the rows keep their batches.
    async fn import_rows(
        &mut self,
        key: &Key,
        transfer_id: Option<u64>,
        rows: &[TransferRow],
        entries: Option<&Entries>,
    ) -> Result<u64, TransactionError> {
        let id = self.lock_and_prepare(|_| false).await?;
        let topology = self.executor.shard_clients().topology();
        let (home, deadline) = (topology.home_shard(key), self.deadline);
        let (placements, inline_batches): (Vec<Option<EntryPlacement<BatchRef>>>, _) = match entries
        {
            None => {
                let placements = rows.iter().map(|row| row.placement.as_ref());
                (placements.map(|it| Some(it?.map_batches(BatchRef::Staged))).collect(), Vec::new())
            }
            Some(entries) => {
                let shards: Vec<ShardId> =
                    topology.compute_partition_shards(key, topology.shards().count() as u16);
                let (placements, batches) = rebatch_entries(rows, entries, &shards)
                    .ok_or_else(Error::from_unexpected_reply)?;
                let (batch_refs, inline_batches) =
                    stage_batches(self.executor.shard_clients(), home, batches, deadline).await?;
                let resolve_batches = |it: Option<EntryPlacement<usize>>| {
                    Some(it?.map_batches(|batch| batch_refs[batch]))
                };
                (placements.into_iter().map(resolve_batches).collect(), inline_batches)
            }
        };
        let rows = rows.iter().zip(placements).map(|(row, placement)| TransferRow {
            name: row.name.clone(),
            value: row.value.clone(),
            placement,
        });
        let preamble = RequestPreamble::from(TransactionStep::Import {
            id,
            object_number: transfer_id,
            rows: rows.collect(),
        });
        let shard_request =
            preamble.into_shard_request(inline_batches.len() as u32, std::iter::empty());
        let submit_result = self
            .executor
            .shard_clients()
            .get_or_start(home)
            .session
            .submit(shard_request, inline_batches, deadline)
            .await;
        let outcome =
            match submit_result.map_err(|error| map_unknown_to_unavailable(error.into()))? {
                (_, RequestOutcome::Fenced) => return Err(TransactionError::LocksLost),
                (_, outcome) => outcome,
            };
        let output = take_last_result(extract_transaction_results(home, outcome)?)??;
        Ok(output.reply.try_into_integer()?.cast_unsigned())
    }
}

type RebatchedRows = (Vec<Option<EntryPlacement<usize>>>, Vec<RoutedBatch>);

/// Copies the entries of `rows` into new batches. Each entry keeps its partition number.
fn rebatch_entries(
    rows: &[TransferRow],
    entries: &Entries,
    shards: &[ShardId],
) -> Option<RebatchedRows> {
    let mut drafts: Vec<(u16, BatchBuilder)> = Vec::new();
    let (mut entries, mut placements) = (entries.iter(), Vec::with_capacity(rows.len()));
    for row in rows {
        let Some(old_placement) = &row.placement else {
            placements.push(None);
            continue;
        };
        let slices = old_placement.slices.iter().map(
            |&BatchSlice { partition, count, size_bytes, .. }| {
                let open_draft_index = drafts.iter().rposition(|(draft_partition, draft)| {
                    *draft_partition == partition && !draft.is_full()
                });
                let batch = open_draft_index.unwrap_or_else(|| {
                    drafts.push((partition, BatchBuilder::default()));
                    drafts.len() - 1
                });
                BatchSlice {
                    partition,
                    batch,
                    start: drafts[batch].1.entry_count(),
                    count,
                    size_bytes,
                }
            },
        );
        let new_placement = EntryPlacement {
            slices: slices.collect(),
            key_hashes: old_placement.key_hashes.clone(),
        };
        for position in 0..new_placement.entry_count() {
            drafts[new_placement.slices[new_placement.find_slice_index(position)].batch]
                .1
                .push_encoded(entries.next()?.1);
        }
        placements.push(Some(new_placement));
    }
    let batches = drafts.into_iter().map(|(partition, draft)| RoutedBatch {
        batch: draft.finish(),
        shard: shards[usize::from(partition) % shards.len()],
        is_keyed: true,
        is_shared: false,
    });
    Some((placements, batches.collect()))
}
