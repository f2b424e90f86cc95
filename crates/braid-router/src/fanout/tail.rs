//! Reads a range of a stream's entries together with its metadata. The caller authorizes it.

use braid_protocol::command::{StreamOp, Tail};
use braid_protocol::reply::TailInfo;
use braid_protocol::{Command, Key};

use crate::error::Error;
use crate::pipeline::{Pipeline, PipelineExecutor};
use crate::read::ReadLimit;
use crate::response::{Entries, ReplyAccessors};
use crate::shard_client::ObservedIndexes;

/// Also returns the log index at which the read ran, even if the home shard rejected it.
pub(super) async fn read_tail(
    executor: &PipelineExecutor,
    key: &Key,
    tail: Tail,
) -> (Result<(TailInfo, Entries), Error>, ObservedIndexes) {
    let shard_clients = executor.shard_clients();
    let read = Command::Stream { key: key.clone(), op: StreamOp::Tail(Box::new(tail)) };
    let pipeline = Pipeline::from_command(&shard_clients.topology(), read);
    let deadline = shard_clients.new_deadline();
    // Boxed, so that an idle feed or subscriber uses little memory.
    let mut pipeline_result =
        Box::pin(pipeline.run_with_retry(executor, ReadLimit::Unlimited, deadline)).await;
    let observed_indexes = std::mem::take(&mut pipeline_result.observed_indexes);
    let result = pipeline_result
        .into_single_result()
        .and_then(|response| Ok((response.reply.try_into_tail()?, response.entries)));
    (result, observed_indexes)
}
