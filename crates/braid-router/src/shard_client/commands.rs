//! Runs a shard request that appends no entries: as a query if possible, or else through the log.

use braid_protocol::{
    Command, CommandAccess, Query, QueryResult, RequestOutcome, ShardId, ShardRequest, Step,
};
use tokio::time::Instant;

use super::ShardClients;
use super::lock_wait::LockWait;
use super::outcome::LogPosition;
use super::preamble::RequestPreamble;
use crate::error::Error;

/// Retries while a key is locked, so the outcome is never [`RequestOutcome::Locked`].
pub(crate) async fn run_commands(
    shard_clients: &ShardClients,
    home: ShardId,
    preamble: RequestPreamble,
    commands: impl IntoIterator<Item = Command>,
    deadline: Instant,
) -> Result<(LogPosition, RequestOutcome), Error> {
    let mut access = preamble.access();
    let steps = commands.into_iter().map(|command| {
        access = access.combine_with(command.properties().access);
        Step::Run(command)
    });
    let mut shard_request = preamble.clone().into_shard_request(0, steps);
    let mut lock_wait = LockWait::default();
    loop {
        match attempt_shard_request(
            shard_clients,
            home,
            &mut shard_request,
            (access, lock_wait.is_long_wait()),
            deadline,
        )
        .await?
        {
            (_, RequestOutcome::Locked(key, ticket)) => {
                Box::pin(lock_wait.wait_until_unlocked(
                    shard_clients,
                    home,
                    &preamble,
                    (key, ticket),
                    deadline,
                ))
                .await?;
                shard_request.steps.pop_if(|step| matches!(step, Step::Ticket(_)));
                shard_request.steps.extend(lock_wait.build_ticket_step());
            }
            result => return Ok(result),
        }
    }
}

/// Leaves `shard_request` intact only if the outcome is [`RequestOutcome::Locked`].
async fn attempt_shard_request(
    shard_clients: &ShardClients,
    home: ShardId,
    shard_request: &mut ShardRequest,
    (access, needs_ticket): (CommandAccess, bool),
    deadline: Instant,
) -> Result<(LogPosition, RequestOutcome), Error> {
    let shard_client = shard_clients.get_or_start(home);
    let should_query = match access {
        _ if needs_ticket => false,
        CommandAccess::Read => true,
        CommandAccess::Poll | CommandAccess::Pop => !matches!(
            shard_clients.shards().query_local_replica(home, &Query::Requests(vec![shard_request.clone()])),
            Some(QueryResult::Requests(_, outcomes)) if outcomes == [RequestOutcome::NeedsLog]
        ),
        CommandAccess::Write | CommandAccess::Remove => false,
    };
    if should_query {
        shard_client.session.wait_for_overdue_requests(deadline).await?;
        match shard_client.query_batcher.submit(shard_request.clone(), deadline).await? {
            (_, RequestOutcome::NeedsLog) => {}
            (index, outcome) => return Ok((LogPosition::After(index), outcome)),
        }
    }
    let (result, locked_request) = shard_client
        .session
        .submit_retryable(std::mem::take(shard_request), Vec::new(), deadline)
        .await;
    *shard_request = locked_request.unwrap_or_default();
    match result {
        // A read is safe to retry, even if it performed cleanup through the log.
        Err(Error::Unknown(shard)) if access == CommandAccess::Read => {
            Err(Error::Unavailable(shard))
        }
        result => result.map(|(index, outcome)| (LogPosition::Within(index), outcome)),
    }
}
