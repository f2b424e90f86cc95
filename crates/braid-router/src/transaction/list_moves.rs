//! `LMOVE` across home shards. Identical concurrent commands share one transaction, so a busy pair
//! of lists is not limited to one item per lock acquisition.

use std::collections::VecDeque;
use std::sync::Arc;

use braid_protocol::command::Move;
use braid_protocol::{Command, Reply};
use dashmap::DashMap;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::plan::run_command_in_transaction;
use crate::error::Error;
use crate::pipeline::PipelineExecutor;
use crate::read::ReadLimit;
use crate::timeout::RequestTimeout;

const MAX_MOVES_PER_TRANSACTION: usize = 256;

pub(crate) struct MoveQueues {
    executor: Arc<PipelineExecutor>,
    /// The queued requests for each distinct move. An entry exists while its task is running.
    by_command: DashMap<Move, VecDeque<PendingMove>>,
}

struct PendingMove {
    deadline: Instant,
    reply_sender: oneshot::Sender<Result<Reply, Error>>,
}

impl MoveQueues {
    pub fn new(executor: Arc<PipelineExecutor>) -> Self {
        Self { executor, by_command: DashMap::new() }
    }

    pub async fn run_move(
        self: &Arc<Self>,
        move_command: Move,
        deadline: Instant,
    ) -> Result<Reply, Error> {
        let home = self.executor.shard_clients().topology().home_shard(&move_command.from);
        let (reply_sender, result) = oneshot::channel();
        let start_task = || {
            tokio::spawn(process_move_queue(self.clone(), move_command.clone()));
            VecDeque::new()
        };
        self.by_command
            .entry(move_command.clone())
            .or_insert_with(start_task)
            .push_back(PendingMove { deadline, reply_sender });
        result.await.unwrap_or(Err(Error::Unknown(home)))
    }
}

async fn process_move_queue(queues: Arc<MoveQueues>, move_command: Move) {
    let timeout = queues.executor.shard_clients().request_timeout();
    let mut max_count = MAX_MOVES_PER_TRANSACTION;
    while queues
        .by_command
        .remove_if(&move_command, |_, pending_moves| pending_moves.is_empty())
        .is_none()
    {
        let lock_queue = || queues.by_command.entry(move_command.clone()).or_default();
        let count = lock_queue().len().min(max_count);
        let deadline =
            lock_queue().iter().take(count).map(|pending_move| pending_move.deadline).min();
        let deadline = deadline.unwrap_or_else(|| timeout.new_deadline());
        let move_result = match move_items(&queues.executor, &move_command, count, deadline).await {
            // Nothing was applied, so the requests whose deadlines allow it are retried together.
            Err(error @ (Error::Unavailable(_) | Error::Locked)) => {
                fail_expired_moves(timeout, &mut lock_queue(), deadline, &error);
                continue;
            }
            // The combined items may exceed a size limit, so retry one at a time.
            Err(Error::Rejected(_)) if count > 1 => {
                max_count = 1;
                continue;
            }
            move_result => move_result,
        };
        let (mut pending_moves, mut move_result) = (lock_queue(), move_result.map(Vec::into_iter));
        for pending_move in pending_moves.drain(..count) {
            let reply =
                move_result.as_mut().map(|items| items.next().map_or(Reply::Nil, Reply::Bytes));
            let _ = pending_move.reply_sender.send(reply.map_err(|error| error.clone()));
        }
        if let Err(Error::Unknown(shard)) = move_result {
            fail_expired_moves(timeout, &mut pending_moves, deadline, &Error::Unavailable(shard));
        }
        max_count = (max_count * 2).min(MAX_MOVES_PER_TRANSACTION);
    }
}

/// Fails the requests whose deadline is at most `failed_deadline`, or too near for another attempt.
fn fail_expired_moves(
    timeout: RequestTimeout,
    pending_moves: &mut VecDeque<PendingMove>,
    failed_deadline: Instant,
    error: &Error,
) {
    let now = Instant::now();
    for pending_move in std::mem::take(pending_moves) {
        if pending_move.deadline <= failed_deadline
            || timeout.queue_deadline(pending_move.deadline) <= now
        {
            let _ = pending_move.reply_sender.send(Err(error.clone()));
        } else {
            pending_moves.push_back(pending_move);
        }
    }
}

async fn move_items(
    executor: &PipelineExecutor,
    move_command: &Move,
    count: usize,
    deadline: Instant,
) -> Result<Vec<bytes::Bytes>, Error> {
    let batched_command =
        Command::Move(Box::new(Move { count: Some(count as u32), ..move_command.clone() }));
    let response =
        run_command_in_transaction(executor, batched_command, ReadLimit::Unlimited, deadline)
            .await?;
    match response.reply {
        Reply::Strings(items) => Ok(items),
        _ => Ok(Vec::new()),
    }
}
