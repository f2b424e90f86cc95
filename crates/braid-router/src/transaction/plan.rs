//! Splits each of a transaction's requests into requests for a single home shard.

use braid_protocol::command::MultiKeyCommand;
use braid_protocol::{
    Command, CommandAccess, CommandError, CrossShardPlan, Key, Output, Reply, WatchedKey,
};
use tokio::time::Instant;

use super::{ResultHandle, Transaction, TransactionError};
use crate::error::Error;
use crate::pipeline::{
    PipelineExecutor, PipelineResult, get_request_homes, merge_part_results, split_command,
};
use crate::read::ReadLimit;
use crate::request::Request;
use crate::response::Response;

/// A value transfer extends its deadline with each page. At most this many restarts keep the
/// extended deadline.
const MAX_DEADLINE_EXTENSIONS: u32 = 3;

/// How a request's result is obtained.
enum ResultPlan {
    Ready(Result<Output, CommandError>),
    /// The result is the merge of these parts' results.
    Parts(Vec<ResultHandle>),
}

/// Runs `requests` atomically. Returns `Ok(None)` if one of `watched_keys` has changed.
pub(crate) async fn run_transaction(
    executor: &PipelineExecutor,
    watched_keys: &[WatchedKey],
    requests: &[Request],
    read_limit: ReadLimit,
    mut deadline: Instant,
) -> Result<Option<PipelineResult>, Error> {
    let mut extension_count = 0;
    let keys = requests.iter().map(|request| Some(request.keys()).filter(|keys| !keys.is_empty()));
    let keys: Option<Vec<&Key>> = keys.collect::<Option<Vec<_>>>().map(|keys| keys.concat());
    loop {
        let mut transaction = Transaction::new(executor, keys.clone(), watched_keys, deadline);
        let plans = transaction.plan_requests(requests).await;
        let plans = match transaction.commit_or_abort(plans).await {
            Ok(plans) => plans,
            Err(TransactionError::WatchedKeyChanged) => return Ok(None),
            Err(TransactionError::LocksLost) => {
                if transaction.deadline > deadline && extension_count < MAX_DEADLINE_EXTENSIONS {
                    (deadline, extension_count) = (transaction.deadline, extension_count + 1);
                }
                if Instant::now()
                    >= executor.shard_clients().request_timeout().queue_deadline(deadline)
                {
                    return Err(Error::Locked);
                }
                continue;
            }
            Err(TransactionError::Failed(error)) => return Err(error),
        };
        let outputs =
            requests.iter().map(Request::access).zip(plans).map(|(access, plan)| match plan {
                ResultPlan::Ready(result) => Ok((access, result?)),
                ResultPlan::Parts(parts) => {
                    let results =
                        parts.into_iter().map(|handle| Ok(transaction.take_result(handle)?));
                    Ok((access, merge_part_results(access, results)?))
                }
            });
        let outputs: Vec<Result<(CommandAccess, Output), Error>> = outputs.collect();
        return Ok(Some(executor.fetch_entries(outputs, read_limit, transaction.deadline).await));
    }
}

/// Runs one `command` whose keys have several home shards.
pub(crate) async fn run_command_in_transaction(
    executor: &PipelineExecutor,
    command: Command,
    read_limit: ReadLimit,
    deadline: Instant,
) -> Result<Response, Error> {
    let requests = [Request::Command(command)];
    let pipeline_result = run_transaction(executor, &[], &requests, read_limit, deadline).await?;
    pipeline_result.unwrap_or_default().into_single_result()
}

impl Transaction<'_> {
    async fn plan_requests(
        &mut self,
        requests: &[Request],
    ) -> Result<Vec<ResultPlan>, TransactionError> {
        let (mut plans, topology) =
            (Vec::with_capacity(requests.len()), self.executor.shard_clients().topology());
        // It is copied in pages even within one home shard, so that other keys are not delayed.
        let is_single_copy = matches!(requests, [Request::Command(Command::Copy(_))]);
        for request in requests {
            let homes = get_request_homes(&topology, request);
            plans.push(match request {
                Request::Command(command) if homes.len() != 1 || is_single_copy => {
                    self.plan_cross_shard_command(command).await?
                }
                _ => ResultPlan::Parts(vec![self.queue_request_at(homes[0], request.clone())]),
            });
        }
        Ok(plans)
    }

    /// Plans a command whose keys have several home shards.
    async fn plan_cross_shard_command(
        &mut self,
        command: &Command,
    ) -> Result<ResultPlan, TransactionError> {
        match command.properties().cross_shard_plan {
            CrossShardPlan::Concurrent => self.plan_concurrent_parts(command).await,
            CrossShardPlan::FirstNonEmpty => self.plan_first_non_empty_part(command).await,
            CrossShardPlan::MultiKey(multi_key_command) => {
                self.plan_multi_key_command(multi_key_command).await
            }
            CrossShardPlan::Transfer { transfer, is_rename } => {
                let reply = self.transfer_value(transfer, is_rename).await?;
                Ok(ResultPlan::Ready(reply.map(Output::from)))
            }
        }
    }

    async fn plan_first_non_empty_part(
        &mut self,
        command: &Command,
    ) -> Result<ResultPlan, TransactionError> {
        for (_, part) in split_command(&self.executor.shard_clients().topology(), command)? {
            let result = self.prepare_command(part).await?;
            if !result.as_ref().is_ok_and(|output| output.reply.is_empty_result()) {
                return Ok(ResultPlan::Ready(result));
            }
        }
        Ok(ResultPlan::Ready(Ok(Reply::NilArray.into())))
    }

    async fn plan_concurrent_parts(
        &mut self,
        command: &Command,
    ) -> Result<ResultPlan, TransactionError> {
        let parts = split_command(&self.executor.shard_clients().topology(), command)?;
        if command.properties().access == CommandAccess::Poll {
            let build_check = |part: &Command| Command::Check {
                command: Box::new(part.clone()),
                deferred_error: None,
            };
            let check_requests: Vec<Request> =
                parts.iter().map(|(_, part)| Request::Command(build_check(part))).collect();
            if let Some(failed_check) =
                self.prepare_requests(check_requests).await?.into_iter().find(Result::is_err)
            {
                return Ok(ResultPlan::Ready(failed_check));
            }
        }
        let handles = parts
            .into_iter()
            .map(|(home, part)| self.queue_request_at(home, Request::Command(part)));
        Ok(ResultPlan::Parts(handles.collect()))
    }

    async fn plan_multi_key_command(
        &mut self,
        command: MultiKeyCommand<'_>,
    ) -> Result<ResultPlan, TransactionError> {
        let read_results =
            self.prepare_requests(command.plan_reads().into_iter().map(Request::Command)).await?;
        let action = match command.plan_effects(
            read_results.into_iter().map(|read_result| read_result.map(|it| it.reply)).collect(),
        ) {
            Ok(action) => action,
            Err(command_error) => return Ok(ResultPlan::Ready(Err(command_error))),
        };
        let effects =
            action.effects.into_iter().map(|effect| self.queue_request(Request::Command(effect)));
        let effect_handles: Vec<ResultHandle> = effects.collect();
        Ok(action
            .reply
            .map_or(ResultPlan::Parts(effect_handles), |reply| ResultPlan::Ready(Ok(reply.into()))))
    }
}
