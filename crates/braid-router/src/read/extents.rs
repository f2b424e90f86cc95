//! Lists a stream's extents, without fetching their entries.

use braid_protocol::command::{StreamOp, Tail, TailSelection};
use braid_protocol::reply::TailInfo;
use braid_protocol::{Command, EntryId, Extent, Key, Output};

use crate::error::Error;
use crate::response::{ReplyAccessors, take_last_result};
use crate::shard_client::{
    ObservedIndexes, RequestPreamble, ShardClients, extract_results, run_commands,
};

/// The limits of one read of extents, summed over all of the stream's partitions.
const MAX_READ_ENTRIES: u64 = 8192;
const MAX_READ_BYTES: u64 = 512 << 10;

/// Reads the stream's next extents above `after`.
pub(crate) async fn read_extents(
    shard_clients: &ShardClients,
    key: &Key,
    after: EntryId,
) -> Result<(TailInfo, Vec<Extent>, ObservedIndexes), Error> {
    let tail = Tail {
        after,
        selection: TailSelection::Oldest,
        count: MAX_READ_ENTRIES,
        max_bytes: MAX_READ_BYTES,
    };
    let read = Command::Stream { key: key.clone(), op: StreamOp::Tail(Box::new(tail)) };
    let (home, deadline) = (shard_clients.topology().home_shard(key), shard_clients.new_deadline());
    let (log_position, outcome) =
        run_commands(shard_clients, home, RequestPreamble::default(), [read], deadline).await?;
    let Output { reply, extents } = take_last_result(extract_results(home, outcome)?)??;
    let observed_indexes = ObservedIndexes::from([(home, log_position.observed_index())]);
    Ok((reply.try_into_tail()?, extents, observed_indexes))
}
