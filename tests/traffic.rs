//! Clients that write and read one stream while a test injects faults, and checks of their
//! histories. Any error that a client receives fails the test.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_harness::{Client, wait_until};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::replies::{self, Entry, EntryId, assert_entries_equal};

const GROUP: &str = "workers";
/// The number of distinct values of the field `user`, for `PARTITION-BY`.
const USER_COUNT: usize = 997;

/// The replies that the clients of one node received.
#[derive(Default)]
struct History {
    /// The acknowledged entries of the sequential writer and of the pipelined writer.
    written_entries: [Vec<Entry>; 2],
    tailed_entries: Vec<Entry>,
    delivered_entries: Vec<Entry>,
    /// Delivered and deliberately never acknowledged, so that some entries are always pending.
    unacked_ids: Vec<EntryId>,
    acked_ids: Vec<EntryId>,
}

impl History {
    fn count_entries(&self) -> [usize; 4] {
        [
            self.written_entries[0].len(),
            self.written_entries[1].len(),
            self.tailed_entries.len(),
            self.delivered_entries.len(),
        ]
    }
}

type SharedHistory = Arc<Mutex<History>>;

pub struct Traffic {
    key: String,
    histories: Vec<SharedHistory>,
    writers: JoinSet<Result<()>>,
    readers: JoinSet<Result<()>>,
    writer_cancellation: CancellationToken,
}

impl Traffic {
    /// Starts two writers, a tailing reader and a consumer for each address. `key` must be empty.
    pub async fn start(addresses: &[SocketAddr], key: &str) -> Self {
        let create_command = format!("XGROUP CREATE {key} {GROUP} 0 MKSTREAM");
        Client::connect(addresses[0]).await.unwrap().run_command(&create_command).await.unwrap();
        let (mut writers, mut readers, mut histories) = (JoinSet::new(), JoinSet::new(), vec![]);
        let writer_cancellation = CancellationToken::new();
        for (index, &address) in addresses.iter().enumerate() {
            let history = SharedHistory::default();
            let connect_client = async || TrafficClient {
                client: Client::connect(address).await.unwrap(),
                key: key.to_owned(),
                name: format_consumer_name(index),
                history: history.clone(),
            };
            readers.spawn(connect_client().await.run_tailing_reader());
            readers.spawn(connect_client().await.run_consumer());
            writers.spawn(connect_client().await.run_writer(0, 1, writer_cancellation.clone()));
            writers.spawn(connect_client().await.run_writer(1, 12, writer_cancellation.clone()));
            histories.push(history);
        }
        Self { key: key.to_owned(), histories, writers, readers, writer_cancellation }
    }

    fn collect_entry_counts(&self) -> Vec<usize> {
        self.histories.iter().flat_map(|history| history.lock().count_entries()).collect()
    }

    fn check_clients(&mut self) -> Result<()> {
        while let Some(task_result) =
            self.writers.try_join_next().or_else(|| self.readers.try_join_next())
        {
            task_result??;
        }
        Ok(())
    }

    /// Waits until every client has processed `entry_count` more entries.
    pub async fn wait_for_progress(&mut self, entry_count: usize) {
        let initial_counts = self.collect_entry_counts();
        // Wait for one entry at a time, so that the timeout detects a stuck client, not a slow one.
        for increment in 1..=entry_count {
            let progress_wait = wait_until("every client to make progress", async || {
                self.check_clients()?;
                let mut pairs = self.collect_entry_counts().into_iter().zip(&initial_counts);
                Ok(pairs
                    .all(|(count, initial_count)| count >= initial_count + increment)
                    .then_some(()))
            });
            if let Err(error) = progress_wait.await {
                panic!(
                    "{error:#}; entry counts went from {initial_counts:?} to {:?}",
                    self.collect_entry_counts()
                );
            }
        }
    }

    /// Returns every acknowledged entry, in ID order.
    fn collect_written_entries(&self) -> Vec<Entry> {
        let mut all_entries = Vec::new();
        for history in &self.histories {
            for written_entries in &history.lock().written_entries {
                assert!(
                    written_entries.is_sorted_by(|a, b| a.id < b.id),
                    "a connection's IDs are not strictly increasing"
                );
                all_entries.extend_from_slice(written_entries);
            }
        }
        all_entries.sort();
        assert!(all_entries.is_sorted_by(|a, b| a.id < b.id), "two entries have the same ID");
        all_entries
    }

    fn collect_delivered_entries(&self) -> Vec<Entry> {
        let delivered_entries =
            self.histories.iter().flat_map(|history| history.lock().delivered_entries.clone());
        let mut delivered_entries: Vec<_> = delivered_entries.collect();
        delivered_entries.sort();
        delivered_entries
    }

    /// Returns each unacknowledged entry's owner and delivery count, as `XPENDING` should.
    fn collect_expected_pending(&self) -> BTreeMap<EntryId, (String, i64)> {
        let pending_entries = self.histories.iter().enumerate().flat_map(|(index, history)| {
            let ids = history.lock().unacked_ids.clone();
            ids.into_iter().map(move |id| (id, (format_consumer_name(index), 1)))
        });
        pending_entries.collect()
    }

    /// Stops the writers and waits for the readers to catch up. Checks that each tailing reader,
    /// the group and `client` all read exactly the acknowledged entries, and returns those entries.
    pub async fn stop_and_verify(mut self, client: &mut Client) -> Vec<Entry> {
        self.writer_cancellation.cancel();
        while let Some(task_result) = self.writers.join_next().await {
            task_result.unwrap().unwrap();
        }
        let written_entries = self.collect_written_entries();
        let catch_up_result = wait_until("the readers to catch up", async || {
            self.check_clients()?;
            let histories: Vec<_> = self.histories.iter().map(|history| history.lock()).collect();
            let consumed_count: usize = histories
                .iter()
                .map(|history| history.unacked_ids.len() + history.acked_ids.len())
                .sum();
            let has_tailed_all = histories
                .iter()
                .all(|history| history.tailed_entries.last() >= written_entries.last());
            Ok((has_tailed_all && consumed_count >= written_entries.len()).then_some(()))
        })
        .await;
        assert_entries_equal(
            "XRANGE",
            &replies::read_stream(client, &self.key).await.unwrap(),
            &written_entries,
        );
        if let Err(error) = catch_up_result {
            panic!(
                "{error:#}; of {} entries, the clients processed {:?}",
                written_entries.len(),
                self.collect_entry_counts()
            );
        }
        for history in &self.histories {
            assert_entries_equal(
                "a tailing reader",
                &history.lock().tailed_entries,
                &written_entries,
            );
        }
        assert_entries_equal("the group", &self.collect_delivered_entries(), &written_entries);
        assert_eq!(
            replies::fetch_pending_entries(client, &self.key, GROUP).await.unwrap(),
            self.collect_expected_pending()
        );
        written_entries
    }

    /// Checks through `client`, after every node was killed and restarted, that every acknowledged
    /// operation was durable. Operations that were in flight may or may not have been applied.
    pub async fn verify_durability(mut self, client: &mut Client) {
        // Each task records the replies that it had received, and ends when its connection fails.
        while self.writers.join_next().await.or(self.readers.join_next().await).is_some() {}
        let stored_entries = replies::read_stream(client, &self.key).await.unwrap();
        assert!(stored_entries.is_sorted_by(|a, b| a.id < b.id), "the stream is out of order");
        let contents: BTreeSet<_> = stored_entries.iter().map(|entry| &entry.fields).collect();
        assert_eq!(contents.len(), stored_entries.len(), "an entry was added twice");
        let delivered_entries = self.collect_delivered_entries();
        for entry in self.collect_written_entries().iter().chain(&delivered_entries) {
            assert!(stored_entries.binary_search(entry).is_ok(), "{entry:?} was lost");
        }
        let pending = replies::fetch_pending_entries(client, &self.key, GROUP).await.unwrap();
        for (id, delivery) in self.collect_expected_pending() {
            assert_eq!(pending.get(&id), Some(&delivery), "the delivery of {id} was lost");
        }
        for history in &self.histories {
            let History { tailed_entries, acked_ids, .. } = &*history.lock();
            assert_entries_equal(
                "the tailed entries",
                &stored_entries[..tailed_entries.len().min(stored_entries.len())],
                tailed_entries,
            );
            let lost_ack = acked_ids.iter().find(|id| pending.contains_key(id));
            assert_eq!(lost_ack, None, "an acknowledgement was lost");
        }
        let drained_entries = replies::drain_group(client, &self.key, GROUP).await.unwrap();
        let mut delivered_ids: BTreeSet<_> =
            delivered_entries.iter().map(|entry| entry.id).collect();
        assert_eq!(delivered_ids.len(), delivered_entries.len(), "an entry was delivered twice");
        delivered_ids.extend(pending.keys());
        let undelivered =
            stored_entries.into_iter().filter(|entry| !delivered_ids.contains(&entry.id));
        assert_entries_equal(
            "the group's undelivered entries",
            &drained_entries,
            &undelivered.collect::<Vec<_>>(),
        );
    }
}

fn format_consumer_name(index: usize) -> String {
    format!("c{index}")
}

struct TrafficClient {
    client: Client,
    key: String,
    name: String,
    history: SharedHistory,
}

impl TrafficClient {
    async fn run_writer(
        mut self,
        writer_index: usize,
        pipeline_depth: usize,
        cancellation: CancellationToken,
    ) -> Result<()> {
        let mut numbers = 0..;
        while !cancellation.is_cancelled() {
            let entries = numbers.by_ref().take(pipeline_depth).map(|number: usize| {
                let user = (number % USER_COUNT).to_string();
                vec![
                    "user".into(),
                    user,
                    "from".into(),
                    format!("{}.{writer_index}.{number}", self.name),
                ]
            });
            let added_entries =
                replies::append_entries(&mut self.client, &self.key, entries.collect()).await?;
            self.history.lock().written_entries[writer_index].extend(added_entries);
            // Throttle, so that the readers catch up and also exercise blocking and wakeup.
            tokio::time::sleep(Duration::from_millis(2 * pipeline_depth as u64)).await;
        }
        Ok(())
    }

    async fn run_tailing_reader(mut self) -> Result<()> {
        let mut last_id = EntryId::default();
        loop {
            let read_command = format!("XREAD COUNT 200 BLOCK 0 STREAMS {} {last_id}", self.key);
            let entries =
                replies::parse_read_reply(&self.client.run_command(&read_command).await?)?;
            let Some(last_entry) = entries.last() else {
                anyhow::bail!("{read_command} returned no entries")
            };
            last_id = last_entry.id;
            self.history.lock().tailed_entries.extend(entries);
        }
    }

    async fn run_consumer(mut self) -> Result<()> {
        let (key, name) = (&self.key, &self.name);
        let read_command =
            format!("XREADGROUP GROUP {GROUP} {name} COUNT 30 BLOCK 0 STREAMS {key} >");
        loop {
            let entries =
                replies::parse_read_reply(&self.client.run_command(&read_command).await?)?;
            ensure!(
                (1..=30).contains(&entries.len()),
                "{read_command} returned {} entries",
                entries.len()
            );
            let ids = entries.iter().map(|entry| entry.id);
            let (unacked_ids, acked_ids): (Vec<_>, Vec<_>) =
                ids.partition(|id| (id.0 + id.1) % 7 == 0);
            self.history.lock().delivered_entries.extend(entries);
            self.history.lock().unacked_ids.extend(unacked_ids);
            if !acked_ids.is_empty() {
                let ids: Vec<_> = acked_ids.iter().map(EntryId::to_string).collect();
                let ack_command = format!("XACK {key} {GROUP} {}", ids.join(" "));
                let acked_count = self.client.run_command(&ack_command).await?.as_integer()?;
                ensure!(acked_count == ids.len() as i64, "{ack_command} returned {acked_count}");
                self.history.lock().acked_ids.extend(acked_ids);
            }
        }
    }
}
