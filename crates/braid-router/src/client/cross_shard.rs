//! Commands whose keys have several home shards, and whose parts cannot run concurrently.
//! A `COPY` within one home shard also runs here, because a large one needs a transaction.

use braid_protocol::command::{MultiKeyCommand, RowName, Transfer};
use braid_protocol::{Command, CrossShardPlan, Output, Reply};

use super::Client;
use crate::error::Error;
use crate::pipeline::{Pipeline, split_command};
use crate::response::{Response, take_last_result};
use crate::shard_client::{ObservedIndexes, RequestPreamble, extract_results, run_commands};
use crate::transaction::run_command_in_transaction;

/// Whether `command`, which has `home_count` home shards, must run outside a shared pipeline.
pub(super) fn needs_standalone_run(command: &Command, home_count: usize) -> bool {
    matches!(command, Command::Copy(_))
        || home_count > 1
            && !matches!(command.properties().cross_shard_plan, CrossShardPlan::Concurrent)
}

impl Client {
    pub(super) async fn run_cross_shard_command(
        &mut self,
        command: &Command,
    ) -> Result<Response, Error> {
        self.observed_indexes = ObservedIndexes::new();
        if let Command::Copy(transfer) = command
            && self.is_small_copy_within_shard(transfer).await?
        {
            return self.run_command_part(command.clone()).await;
        }
        match command.properties().cross_shard_plan {
            CrossShardPlan::FirstNonEmpty => self.pop_first_non_empty_key(command).await,
            CrossShardPlan::MultiKey(MultiKeyCommand::Move(move_command)) => {
                // Probe first, so that a move from an empty list takes no locks.
                let probe_response = self
                    .run_command_part(
                        command.build_probe().ok_or_else(Error::from_unexpected_reply)?,
                    )
                    .await?;
                let reply = match probe_response.reply.is_empty_result() {
                    true => Reply::Nil,
                    false => {
                        self.context
                            .move_queues
                            .run_move(move_command.clone(), self.deadline)
                            .await?
                    }
                };
                Ok(reply.into())
            }
            CrossShardPlan::MultiKey(
                MultiKeyCommand::StoreRange { .. } | MultiKeyCommand::Policy { .. },
            )
            | CrossShardPlan::Transfer { .. }
            | CrossShardPlan::Concurrent => {
                let executor = &self.context.executor;
                run_command_in_transaction(
                    executor,
                    command.clone(),
                    self.read_limit,
                    self.deadline,
                )
                .await
            }
        }
    }

    /// Returns whether both keys have one home shard, and the source is missing or fits in one page.
    async fn is_small_copy_within_shard(&self, transfer: &Transfer) -> Result<bool, Error> {
        let (shard_clients, preamble) = (self.shard_clients(), RequestPreamble::default());
        let home = shard_clients.topology().home_shard(&transfer.from);
        if home != shard_clients.topology().home_shard(&transfer.to) {
            return Ok(false);
        }
        let export = Command::Export { key: transfer.from.clone(), from: RowName::default() };
        let (_, outcome) =
            run_commands(shard_clients, home, preamble, [export], self.deadline).await?;
        Ok(!matches!(
            take_last_result(extract_results(home, outcome)?)?,
            Ok(Output { reply: Reply::TransferPage(page), .. }) if page.next.is_some()
        ))
    }

    async fn pop_first_non_empty_key(&mut self, pop: &Command) -> Result<Response, Error> {
        for (_, part) in split_command(&self.shard_clients().topology(), pop)? {
            let response = self.run_command_part(part).await?;
            if !response.reply.is_empty_result() {
                return Ok(response);
            }
        }
        Ok(Reply::NilArray.into())
    }

    /// Runs `part` at its one home shard. If several parts run at the same shard, the first one's
    /// observed index applies.
    async fn run_command_part(&mut self, part: Command) -> Result<Response, Error> {
        let pipeline = Pipeline::from_command(&self.shard_clients().topology(), part);
        let pipeline_result =
            pipeline.run(&self.context.executor, self.read_limit, self.deadline).await;
        self.observed_indexes.extend(pipeline_result.observed_indexes.iter().copied());
        pipeline_result.into_single_result()
    }
}
