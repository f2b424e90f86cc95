//! A streaming consumer: `XREADGROUP` and `XACK`, with a limit on unacknowledged entries.
//!
//! The group's pending list is authoritative, and a [`Consumer`] tracks only the entries it has
//! sent. It reconciles the two when it joins and periodically, because the client's previous node
//! can still make a final delivery to it, and other clients can acknowledge or claim its entries.

mod window;

use std::time::Duration;

use braid_protocol::command::{IdRun, IdSet, Read, ReadFrom, Reader, Source};
use braid_protocol::{Command, EntryId, Fields, Key};
use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use self::window::DeliveryWindow;
use crate::operations::OperationError;
use crate::{BlockTimeout, Router};

/// The upper limit of [`ConsumerOptions::max_in_flight`], and of the number of held IDs.
pub const MAX_IN_FLIGHT: usize = 10_000;
const RECONCILE_INTERVAL: Duration = Duration::from_secs(2);
/// The entry count of the first read, and the maximum entry count of any read.
const INITIAL_READ_COUNT: usize = 16;
const MAX_READ_COUNT: usize = 1024;

pub struct ConsumerOptions {
    pub key: Key,
    pub group: Bytes,
    pub name: Bytes,
    /// The maximum number of entries that are sent and not yet acknowledged.
    pub max_in_flight: usize,
    /// The entries that the client still holds from an earlier connection. They are not resent.
    pub held_ids: Vec<EntryId>,
}

/// Converts entries to a front end's format, and decides how many of them fit in one message.
pub trait PageEncoder {
    type Entry;

    /// Encodes a prefix of `entries`, which must not be empty unless `entries` is.
    fn encode_page<'a>(
        &self,
        entries: impl Iterator<Item = (EntryId, Fields<'a>)>,
    ) -> Vec<(EntryId, Self::Entry)>;

    /// Encodes a pending entry that has been deleted from the stream.
    fn encode_deleted_entry(&self, id: EntryId) -> Self::Entry;

    /// Returns how many entries of the size of `fields` fit in one page.
    fn count_entries_per_page(&self, fields: Fields<'_>) -> usize;
}

/// The output of one [`Consumer::next_update`]. Both lists may be empty.
#[derive(Debug)]
pub struct ConsumerUpdate<T> {
    pub entries: Vec<T>,
    /// In-flight entries that are no longer pending for this consumer.
    pub lost_ids: Vec<EntryId>,
}

pub struct Consumer {
    router: Router,
    key: Key,
    group: Bytes,
    name: Bytes,
    window: DeliveryWindow,
    next_reconcile_at: Instant,
    /// The number of entries that fill about one page, estimated from the last read.
    read_count: usize,
}

impl Consumer {
    /// Joins the group. Also returns the held IDs that are no longer pending for this consumer.
    pub async fn join(
        router: Router,
        options: ConsumerOptions,
    ) -> Result<(Self, Vec<EntryId>), OperationError> {
        let ConsumerOptions { key, group, name, max_in_flight, held_ids } = options;
        if held_ids.len() > MAX_IN_FLIGHT {
            let message = format!("holding must have at most {MAX_IN_FLIGHT} IDs");
            return Err(OperationError::InvalidArgument(message));
        }
        // An empty acknowledgement checks the permissions that consuming requires.
        router.acknowledge(key.clone(), group.clone(), IdSet::default()).await?;
        let mut consumer = Self {
            router,
            key,
            group,
            name,
            window: DeliveryWindow::new(max_in_flight, held_ids),
            next_reconcile_at: Instant::now(),
            read_count: INITIAL_READ_COUNT,
        };
        let lost_ids = consumer.reconcile_pending().await?;
        Ok((consumer, lost_ids))
    }

    pub async fn acknowledge(&mut self, ids: Vec<EntryId>) -> Result<(), OperationError> {
        self.window.remove_ids(&ids);
        let ids: IdSet = ids.into_iter().collect();
        self.router.acknowledge(self.key.clone(), self.group.clone(), ids).await.map(drop)
    }

    /// Releases `ids` for redelivery.
    pub async fn nack(&mut self, ids: Vec<EntryId>) -> Result<(), OperationError> {
        self.window.remove_ids(&ids);
        self.router.nack(self.key.clone(), self.group.clone(), ids).await
    }

    /// Reconciles, resends pending entries, or waits for new ones, whichever is due. A wait ends
    /// when `interrupt` resolves, or at the next reconciliation. The returned entries count as
    /// sent. Not cancel-safe: use `interrupt` to stop it.
    pub async fn next_update<E: PageEncoder>(
        &mut self,
        encoder: &E,
        interrupt: impl Future<Output = ()>,
    ) -> Result<ConsumerUpdate<E::Entry>, OperationError> {
        let free_slots = self.window.count_free_slots().min(MAX_READ_COUNT);
        let mut update = ConsumerUpdate { entries: Vec::new(), lost_ids: Vec::new() };
        if Instant::now() >= self.next_reconcile_at || self.window.needs_more_pending() {
            update.lost_ids = self.reconcile_pending().await?;
        } else if free_slots == 0 {
            let _ = timeout_at(self.next_reconcile_at, interrupt).await;
        } else if let Some(ids) = self.window.find_unsent_run(free_slots) {
            update.entries = self.read_unsent_entries(ids, encoder).await?;
        } else {
            update.entries = self.read_new_entries(free_slots, encoder, interrupt).await?;
        }
        Ok(update)
    }

    /// Returns the in-flight IDs that are no longer pending.
    async fn reconcile_pending(&mut self) -> Result<Vec<EntryId>, OperationError> {
        let (key, group, name) = (self.key.clone(), self.group.clone(), self.name.clone());
        let count = self.window.pending_query_count();
        let runs = self.router.list_pending(key, group, Some(name), count).await?;
        self.next_reconcile_at = Instant::now() + RECONCILE_INTERVAL;
        Ok(self.window.reconcile(runs.iter().flat_map(|run| run.ids.iter_ids()).collect()))
    }

    /// Reads the unsent entries in `ids` from the stream, without increasing their delivery count.
    async fn read_unsent_entries<E: PageEncoder>(
        &mut self,
        ids: IdRun,
        encoder: &E,
    ) -> Result<Vec<E::Entry>, OperationError> {
        let page = self.router.read_id_run(self.key.clone(), ids).await?;
        let encoded_entries = encoder.encode_page(page.iter());
        let last_sent_id = match encoded_entries.last() {
            Some(&(id, _)) if page.has_more_than(encoded_entries.len()) => id,
            _ => ids.last_id(),
        };
        let mut encoded_entries = encoded_entries.into_iter().peekable();
        let entries = ids.iter_ids().take_while(|&id| id <= last_sent_id).map(|id| {
            self.window.mark_sent(id);
            encoded_entries
                .next_if(|&(entry_id, _)| entry_id == id)
                .map_or_else(|| encoder.encode_deleted_entry(id), |(_, entry)| entry)
        });
        Ok(entries.collect())
    }

    /// Blocks for new entries. Beyond one page, only their IDs are kept, which bounds memory.
    async fn read_new_entries<E: PageEncoder>(
        &mut self,
        free_slots: usize,
        encoder: &E,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Vec<E::Entry>, OperationError> {
        let reader =
            Reader { group: self.group.clone(), consumer: self.name.clone(), ..Reader::default() };
        let read = Command::Read(Box::new(Read {
            sources: vec![Source { key: self.key.clone(), from: ReadFrom::Undelivered }],
            count: Some(free_slots.min(self.read_count) as u64),
            reader: Some(reader),
            has_blocked: false,
        }));
        let block_timeout =
            BlockTimeout::For(self.next_reconcile_at.saturating_duration_since(Instant::now()));
        let mut client = self.router.create_client();
        let response = client.run_blocking_read(read, block_timeout, || (), interrupt).await?;
        let page_counts = response.iter().map(|(_, fields)| encoder.count_entries_per_page(fields));
        self.read_count = page_counts.min().unwrap_or(self.read_count).max(1);
        let (sent_ids, entries): (Vec<EntryId>, Vec<E::Entry>) =
            encoder.encode_page(response.iter()).into_iter().unzip();
        let unsent_ids = response.iter().skip(sent_ids.len()).map(|(id, _)| id);
        self.window.record_delivery(sent_ids, unsent_ids);
        Ok(entries)
    }
}
