//! Recovery from the loss of a shard's majority, and deletion of entries whose batches were lost.

use std::collections::{BTreeMap, BTreeSet};

use braid_cluster::{FetchError, FetchRange, Permission, RecoveryPlan, Shards};
use braid_protocol::command::{IdSet, StreamOp};
use braid_protocol::{BatchName, Command, EntryId, Extent, Key, ShardId};

use super::Router;
use super::cluster_admin::AdminError;
use crate::client::Client;
use crate::error::Error;
use crate::read::read_extents;
use crate::request::Request;

impl Router {
    /// Returns the recovery plan. If `confirmation` is the plan's token, also runs the plan.
    pub async fn recover_cluster(
        &self,
        confirmation: Option<u64>,
    ) -> Result<RecoveryPlan, AdminError> {
        self.require_permission(Permission::Admin)?;
        Ok(self.shards().recover_groups(confirmation).await?)
    }

    /// Checks one page of the stream's entries above `after`, and deletes those whose batch no
    /// longer exists. Returns the ID to continue after, if any, and the number deleted.
    pub async fn drop_lost_entries(
        &self,
        key: &Key,
        after: EntryId,
    ) -> Result<(Option<EntryId>, u64), Error> {
        self.require_permission(Permission::Admin)?;
        let (_, extents, _) = read_extents(self.shard_clients(), key, after).await?;
        let lost_batches = find_lost_batches(self.shards(), &extents).await?;
        let lost_ids = extents.iter().flat_map(|Extent { first, placement }| {
            let is_lost = |position: &u32| {
                lost_batches
                    .contains(&placement.slices[placement.find_slice_index(*position)].batch)
            };
            (0..placement.entry_count())
                .filter(is_lost)
                .map(|position| first.saturating_add(position.into()))
        });
        let lost_ids: IdSet = lost_ids.collect();
        let lost_count = lost_ids.as_runs().iter().map(|run| run.count).sum();
        if lost_count > 0 {
            let delete = Command::Stream { key: key.clone(), op: StreamOp::Delete(lost_ids) };
            Client::new(self.shared.client_context.clone())
                .run_request(Request::Command(delete))
                .await?;
        }
        Ok((extents.last().map(Extent::last_id), lost_count))
    }
}

async fn find_lost_batches(
    shards: &dyn Shards,
    extents: &[Extent],
) -> Result<BTreeSet<BatchName>, Error> {
    let mut ranges_by_shard: BTreeMap<ShardId, Vec<FetchRange>> = BTreeMap::new();
    for batch_slice in extents.iter().flat_map(|extent| &extent.placement.slices) {
        let range = FetchRange {
            batch: batch_slice.batch,
            positions: batch_slice.start..batch_slice.start + 1,
        };
        ranges_by_shard.entry(batch_slice.batch.shard).or_default().push(range);
    }
    let mut lost_batches = BTreeSet::new();
    for (shard, ranges) in ranges_by_shard {
        let has_lost_batch =
            async |ranges: Vec<FetchRange>| match shards.fetch_batches(shard, ranges).await {
                Ok(_) => Ok(false),
                Err(FetchError::Freed) => Ok(true),
                Err(FetchError::Unreachable) => Err(Error::Unavailable(shard)),
            };
        if has_lost_batch(ranges.clone()).await? {
            for range in ranges {
                if has_lost_batch(vec![range.clone()]).await? {
                    lost_batches.insert(range.batch);
                }
            }
        }
    }
    Ok(lost_batches)
}
