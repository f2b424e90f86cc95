//! A live reader of one partition.
//!
//! It uses no feed, since a feed fetches every partition. It reads the stream's next extents from
//! the home shard, and fetches only the batch slices in its own partition.

use std::sync::Arc;

use braid_protocol::command::{Tail, TailSelection};
use braid_protocol::{EntryId, EntryPlacement, Extent, Key, Output, Reply};
use tokio::time::sleep;

use super::subscriber::{Gap, Page};
use super::tail::read_tail;
use crate::blocking::Waiters;
use crate::error::Error;
use crate::pipeline::PipelineExecutor;
use crate::read::{read_extents, resolve_read_output};
use crate::response::Format;
use crate::shard_client::ShardClients;
use crate::timeout::RETRY_DELAY;

pub struct PartitionReader {
    shard_clients: Arc<ShardClients>,
    waiters: Waiters,
    key: Key,
    partition: u16,
    position: EntryId,
    /// Trims up to this ID need not be reported as a gap.
    reported_trim_id: EntryId,
}

impl PartitionReader {
    pub(crate) async fn start(
        executor: &PipelineExecutor,
        waiters: Waiters,
        key: &Key,
        partition: u16,
        after: Option<EntryId>,
    ) -> Result<Self, Error> {
        let position_query = Tail {
            after: EntryId::MAX,
            selection: TailSelection::PositionOnly,
            count: 0,
            max_bytes: 0,
        };
        let (info, _) = read_tail(executor, key, position_query).await.0?;
        let position = after.unwrap_or(info.last_generated);
        Ok(Self {
            shard_clients: executor.shard_clients().clone(),
            waiters,
            key: key.clone(),
            partition,
            position,
            reported_trim_id: position,
        })
    }

    /// The ID to resume after. It also advances past the entries of other partitions.
    pub fn position(&self) -> EntryId {
        self.position
    }

    /// Waits until the position advances or there is a gap, and retries during outages. The page
    /// may be empty. Cancel-safe.
    pub async fn next_page(&mut self, format: &Format) -> Result<Page, Error> {
        loop {
            match self.read_page(format).await {
                Ok(Some(page)) => return Ok(page),
                Ok(None) => {}
                Err(error) if error.is_outage() => sleep(RETRY_DELAY).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// If there is nothing to read, waits for the stream to change and returns `None`.
    async fn read_page(&mut self, format: &Format) -> Result<Option<Page>, Error> {
        let (info, extents, observed_indexes) =
            read_extents(&self.shard_clients, &self.key, self.position).await?;
        let (after, through) = (self.position, info.trimmed_through);
        let gap = (through > after.max(self.reported_trim_id)).then_some(Gap { after, through });
        if gap.is_none() && extents.is_empty() {
            self.waiters.register_feed(&self.key, &observed_indexes).wait_until_ready().await;
            return Ok(None);
        }
        let (ids, partition_extents) = select_partition(&extents, self.partition);
        let reply = Reply::Entries { count: ids.len() as u64, descending: false };
        let response = resolve_read_output(
            &self.shard_clients,
            Output { reply, extents: partition_extents },
            self.shard_clients.new_deadline(),
        )
        .await?;
        let mut entries = Vec::new();
        for (id, (_, fields)) in ids.into_iter().zip(response.iter()) {
            (format.encode_entry)(&mut entries, &self.key, id, fields);
        }
        self.position = extents.last().map_or(after, Extent::last_id);
        self.reported_trim_id = self.reported_trim_id.max(through);
        Ok(Some(Page { gap, entries: entries.into() }))
    }
}

/// Returns the IDs of the entries in `partition`, and extents for fetching them. An extent cannot
/// represent IDs that interleave with other partitions, so the returned extents' IDs are invalid.
fn select_partition(extents: &[Extent], partition: u16) -> (Vec<EntryId>, Vec<Extent>) {
    let (mut ids, mut partition_extents) = (Vec::new(), Vec::new());
    for Extent { first, placement } in extents {
        let Some(slice_index) = placement.slices.iter().position(|it| it.partition == partition)
        else {
            continue;
        };
        let positions = (0..placement.entry_count())
            .filter(|&position| placement.find_slice_index(position) == slice_index);
        ids.extend(positions.map(|position| first.saturating_add(position.into())));
        partition_extents.push(Extent {
            first: *first,
            placement: EntryPlacement::from_slice(placement.slices[slice_index].clone()),
        });
    }
    (ids, partition_extents)
}
