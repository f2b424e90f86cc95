//! Splits a shard request's entries into batches, and selects each batch's partition.

use std::sync::Arc;

use braid_cluster::{Shards, Topology};
use braid_protocol::command::AddOptions;
use braid_protocol::{
    Batch, BatchBuilder, BatchSlice, Command, EntryPlacement, Key, KeyDigest, KeyHashes, Layout,
    ShardId,
};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::partition_balancer::PartitionBalancer;

const MAX_CACHED_ROUTES: usize = 16 << 10;
/// A stream with at least this many bytes in one request gets its own batch.
const MIN_OWN_BATCH_BYTES: usize = 1 << 10;
/// A shared batch is closed at this size. Reading one of its entries loads all of it.
const MAX_SHARED_BATCH_BYTES: usize = 4 << 10;

/// One step of a shard request that appends entries.
pub(crate) enum WriteStep {
    Append(AppendRun),
    Command(Command),
}

/// Entries that become one order record. Each of `parts` comes from one connection.
pub(crate) struct AppendRun {
    pub key: Key,
    pub options: AddOptions,
    pub parts: SmallVec<BatchBuilder, 1>,
}

impl AppendRun {
    pub fn entry_count(&self) -> usize {
        self.parts.iter().map(|part| part.entry_count() as usize).sum()
    }

    pub fn size_bytes(&self) -> usize {
        self.parts.iter().map(BatchBuilder::size_bytes).sum()
    }
}

/// The router's cache of stream layouts. The home shard rejects a request that used a stale one.
pub(crate) struct RouteCache {
    default_layout: Layout,
    by_key: Cache<KeyDigest, Arc<Route>>,
}

struct Route {
    layout: Layout,
    balancer: Mutex<PartitionBalancer>,
}

impl Route {
    fn new(layout: Layout) -> Arc<Self> {
        Arc::new(Self { layout, balancer: Mutex::default() })
    }
}

impl RouteCache {
    pub fn new(default_partitions: Option<u16>) -> Self {
        let default_layout = Layout { partitions: default_partitions, partition_by: None };
        Self { default_layout, by_key: Cache::new(MAX_CACHED_ROUTES) }
    }

    pub fn update_layout(&self, key: KeyDigest, layout: Layout) {
        self.by_key.insert(key, Route::new(layout));
    }

    fn get_layout(&self, key: &Key) -> Layout {
        self.by_key
            .get(&key.digest())
            .map_or_else(|| self.default_layout.clone(), |route| route.layout.clone())
    }

    fn get_or_create_route(&self, key: &Key) -> Arc<Route> {
        self.by_key.get(&key.digest()).unwrap_or_else(|| {
            let route = Route::new(self.default_layout.clone());
            self.by_key.insert(key.digest(), route.clone());
            route
        })
    }
}

/// A batch and its destination shard.
pub(crate) struct RoutedBatch {
    pub batch: Batch,
    pub shard: ShardId,
    /// Partition keys determined the partition, so the batch cannot fall back to another.
    pub is_keyed: bool,
    /// The batch holds entries of several streams, so it must stay in their home shard.
    pub is_shared: bool,
}

/// The conditions under which one attempt of a request places its batches.
#[derive(Clone, Copy)]
pub(crate) struct PlacementPolicy {
    /// Staging failed at another shard, so every batch that is not keyed stays in the home shard.
    pub should_use_home: bool,
    /// Smaller batches stay in the home shard, unless the stream's partition count is configured.
    pub min_distributed_bytes: usize,
    /// Unset for the steps of a cross-shard transaction, which are stored without this property.
    pub can_share_batches: bool,
}

/// For each run, in order: its layout, and its placement as indexes into `batches`.
pub(crate) struct BatchPlan {
    pub runs: Vec<(Layout, EntryPlacement<usize>)>,
    pub batches: Vec<RoutedBatch>,
}

struct BatchDraft<'a> {
    key: &'a Key,
    partition_count: Option<u16>,
    /// Set by partition keys. If `None`, the partition is selected once the batch's size is known.
    partition: Option<u16>,
    /// The batch also has entries of keys other than `key`.
    is_shared: bool,
    entries: BatchBuilder,
}

pub(crate) struct BatchPlanner<'a> {
    shards: &'a dyn Shards,
    routes: &'a RouteCache,
    topology: Arc<Topology>,
    home: ShardId,
    policy: PlacementPolicy,
    drafts: Vec<BatchDraft<'a>>,
    open_draft_indexes: FxHashMap<(&'a Key, Option<u16>), usize>,
    shared_draft_index: Option<usize>,
}

impl<'a> BatchPlanner<'a> {
    pub fn new(
        shards: &'a dyn Shards,
        routes: &'a RouteCache,
        home: ShardId,
        policy: PlacementPolicy,
    ) -> Self {
        let topology = shards.topology();
        Self {
            shards,
            routes,
            topology,
            home,
            policy,
            drafts: Vec::new(),
            open_draft_indexes: FxHashMap::default(),
            shared_draft_index: None,
        }
    }

    pub fn build_plan(mut self, steps: &'a [WriteStep]) -> BatchPlan {
        let mut runs: Vec<(Layout, EntryPlacement<usize>)> = Vec::with_capacity(steps.len());
        let stream_bytes = sum_bytes_by_stream(steps);
        let can_share = self.policy.can_share_batches && stream_bytes.len() > 1;
        let is_small = |key: &Key| stream_bytes[key] < MIN_OWN_BATCH_BYTES;
        for step in steps {
            let WriteStep::Append(run) = step else { continue };
            let layout = self.routes.get_layout(&run.key);
            let placement = match &layout.partition_by {
                Some(field) => self.assign_by_partition_key(run, layout.partitions, field),
                None if can_share && layout.partitions.unwrap_or(1) == 1 && is_small(&run.key) => {
                    let slice = self.open_shared_slice(&run.key);
                    self.fill_slice(slice, run)
                }
                None => {
                    let size = (run.entry_count(), run.size_bytes());
                    let slice = self.open_slice(&run.key, layout.partitions, None, size);
                    self.fill_slice(slice, run)
                }
            };
            runs.push((layout, placement));
        }
        let destinations: Vec<(u16, ShardId)> =
            self.drafts.iter().map(|draft| self.select_destination(draft)).collect();
        for slice in runs.iter_mut().flat_map(|(_, placement)| &mut placement.slices) {
            slice.partition = destinations[slice.batch].0;
        }
        let batches =
            self.drafts.into_iter().zip(destinations).map(|(draft, (_, shard))| RoutedBatch {
                is_keyed: draft.partition.is_some(),
                is_shared: draft.is_shared,
                batch: draft.entries.finish(),
                shard,
            });
        BatchPlan { runs, batches: batches.collect() }
    }

    /// Copies the entries of `run` to the empty `slice`.
    fn fill_slice(&mut self, slice: BatchSlice<usize>, run: &AppendRun) -> EntryPlacement<usize> {
        run.parts.iter().for_each(|part| self.drafts[slice.batch].entries.extend(part));
        let (count, size_bytes) = (run.entry_count() as u32, run.size_bytes() as u32);
        EntryPlacement::from_slice(BatchSlice { count, size_bytes, ..slice })
    }

    fn assign_by_partition_key(
        &mut self,
        run: &'a AppendRun,
        partition_count: Option<u16>,
        field: &[u8],
    ) -> EntryPlacement<usize> {
        let effective_count = partition_count.unwrap_or(self.topology.storage_node_count());
        let mut key_hashes = KeyHashes {
            partition_count: effective_count,
            keyless_partition: self.select_partition(&run.key, effective_count, run.size_bytes()).0,
            hashes: Vec::with_capacity(run.entry_count()),
        };
        let size_estimate = (
            run.entry_count() / usize::from(effective_count),
            run.size_bytes() / usize::from(effective_count),
        );
        let mut slices: SmallVec<BatchSlice<usize>, 1> = SmallVec::new();
        for entry in run.parts.iter().flat_map(BatchBuilder::iter_entries) {
            let hash = KeyHashes::hash_key(entry.clone().find_value(field));
            let partition = key_hashes.get_partition(hash);
            let slice_index = slices.partition_point(|slice| slice.partition < partition);
            if slices.get(slice_index).is_none_or(|slice| slice.partition != partition) {
                slices.insert(
                    slice_index,
                    self.open_slice(&run.key, partition_count, Some(partition), size_estimate),
                );
            }
            let entries = &mut self.drafts[slices[slice_index].batch].entries;
            let previous_bytes = entries.size_bytes();
            entries.push_encoded(entry);
            slices[slice_index].count += 1;
            slices[slice_index].size_bytes += (entries.size_bytes() - previous_bytes) as u32;
            key_hashes.hashes.push(hash);
        }
        EntryPlacement { slices, key_hashes: Some(key_hashes) }
    }

    /// Returns an empty slice at the end of the open batch for `key` and `partition`.
    fn open_slice(
        &mut self,
        key: &'a Key,
        partition_count: Option<u16>,
        partition: Option<u16>,
        (entry_count, bytes): (usize, usize),
    ) -> BatchSlice<usize> {
        let new_index = self.drafts.len();
        let draft_index = self.open_draft_indexes.entry((key, partition)).or_insert(new_index);
        if self.drafts.get(*draft_index).is_none_or(|draft| draft.entries.is_full()) {
            *draft_index = new_index;
            let entries = BatchBuilder::with_capacity(entry_count, bytes);
            self.drafts.push(BatchDraft {
                key,
                partition_count,
                partition,
                is_shared: false,
                entries,
            });
        }
        let start = self.drafts[*draft_index].entries.entry_count();
        BatchSlice {
            partition: partition.unwrap_or(0),
            batch: *draft_index,
            start,
            count: 0,
            size_bytes: 0,
        }
    }

    /// Returns an empty slice at the end of the open shared batch, which is in partition 0.
    fn open_shared_slice(&mut self, key: &'a Key) -> BatchSlice<usize> {
        let has_capacity =
            |&index: &usize| self.drafts[index].entries.size_bytes() < MAX_SHARED_BATCH_BYTES;
        let batch = self.shared_draft_index.filter(has_capacity).unwrap_or_else(|| {
            let entries =
                BatchBuilder::with_capacity(64, MAX_SHARED_BATCH_BYTES + MIN_OWN_BATCH_BYTES);
            let (partition_count, partition) = (Some(1), None);
            self.drafts.push(BatchDraft {
                key,
                partition_count,
                partition,
                is_shared: false,
                entries,
            });
            self.drafts.len() - 1
        });
        self.shared_draft_index = Some(batch);
        let draft = &mut self.drafts[batch];
        draft.is_shared = draft.is_shared || draft.key != key;
        BatchSlice {
            partition: 0,
            batch,
            start: draft.entries.entry_count(),
            count: 0,
            size_bytes: 0,
        }
    }

    fn select_destination(&self, draft: &BatchDraft<'_>) -> (u16, ShardId) {
        let effective_count = draft.partition_count.unwrap_or(self.topology.storage_node_count());
        match draft.partition {
            Some(partition) => {
                let shards = self.topology.compute_partition_shards(draft.key, effective_count);
                (partition, shards[usize::from(partition)])
            }
            None if draft.partition_count.is_none()
                && draft.entries.size_bytes() < self.policy.min_distributed_bytes =>
            {
                (0, self.home)
            }
            None => self.select_partition(draft.key, effective_count, draft.entries.size_bytes()),
        }
    }

    /// Selects the least loaded partition whose shard has a leader. Falls back to the home shard.
    fn select_partition(&self, key: &Key, partition_count: u16, bytes: usize) -> (u16, ShardId) {
        if self.policy.should_use_home || partition_count == 1 {
            return (0, self.home);
        }
        let shards = self.topology.compute_partition_shards(key, partition_count);
        // Each router starts at a different partition, so that even a few batches are distributed.
        let first_partition = (self.shards.local_node_id().0 % u32::from(partition_count)) as u16;
        let candidates = (first_partition..partition_count).chain(0..first_partition);
        let candidates =
            candidates.filter(|&it| self.shards.leader(shards[usize::from(it)]).is_some());
        let selected = self.routes.get_or_create_route(key).balancer.lock().select_partition(
            partition_count,
            candidates,
            bytes,
        );
        selected.map_or((0, self.home), |partition| (partition, shards[usize::from(partition)]))
    }
}

fn sum_bytes_by_stream(steps: &[WriteStep]) -> FxHashMap<&Key, usize> {
    let mut stream_bytes = FxHashMap::with_capacity_and_hasher(steps.len(), Default::default());
    for step in steps {
        if let WriteStep::Append(run) = step {
            *stream_bytes.entry(&run.key).or_default() += run.size_bytes();
        }
    }
    stream_bytes
}
