//! `LMOVE` workload: moves items in both directions between two lists on different home shards.

use anyhow::{Result, ensure};
use braid_harness::Client;
use braid_harness::wire::{self, Token};

use super::driver::{Target, Worker};
use super::home_shards::select_cross_shard_keys;

/// The number of keys to probe for a pair with different home shards.
pub const CANDIDATE_KEY_COUNT: usize = 16;

/// Two lists that together hold one item per connection.
pub struct ListPair<'a> {
    target: &'a Target,
    keys: [&'a str; 2],
    items: Vec<Vec<u8>>,
}

/// Reverses direction after each `LMOVE`, so that its source list is never empty.
pub struct MoveWorker<'a> {
    target: &'a Target,
    keys: [&'a str; 2],
    client: Client,
    command_buffer: Vec<u8>,
}

impl<'a> ListPair<'a> {
    pub async fn create(
        target: &'a Target,
        candidate_keys: &'a [String],
        item_count: usize,
    ) -> Result<Self> {
        let mut client = target.connect(0).await?;
        let keys = select_cross_shard_keys(&mut client, candidate_keys).await?;
        let build_item = |index: usize| {
            let mut item = format!("{index:04}").into_bytes();
            item.resize(target.value_bytes.max(item.len()), b'.');
            item
        };
        let items: Vec<_> = (0..item_count).map(build_item).collect();
        for item in &items {
            client.send_command(&[b"RPUSH", keys[0].as_bytes(), item]).await?.into_result()?;
        }
        Ok(Self { target, keys, items })
    }

    pub async fn connect_workers(&self) -> Result<Vec<MoveWorker<'a>>> {
        let (Self { target, keys, .. }, mut workers) = (self, Vec::new());
        for index in 0..self.items.len() {
            let client = target.connect(index).await?;
            workers.push(MoveWorker { target, keys: *keys, client, command_buffer: Vec::new() });
        }
        Ok(workers)
    }

    /// Verifies that each item occurs exactly once across both lists.
    pub async fn verify_items(&self) -> Result<()> {
        let (mut client, mut actual_items) = (self.target.connect(0).await?, Vec::new());
        for key in self.keys {
            for item in client.run_command(&format!("LRANGE {key} 0 -1")).await?.as_array()? {
                actual_items.push(item.as_bytes()?.to_vec());
            }
        }
        actual_items.sort_unstable();
        ensure!(actual_items == self.items, "LMOVE lost or duplicated an item");
        Ok(())
    }
}

impl Worker for MoveWorker<'_> {
    async fn run_iteration(&mut self) -> Result<u64> {
        let [source, destination] = self.keys;
        self.keys = [destination, source];
        wire::encode_command(
            &mut self.command_buffer,
            &["LMOVE", source, destination, "RIGHT", "LEFT"],
        );
        let mut is_moved = false;
        let check_reply = |token: Token| is_moved = matches!(token, Token::Blob(..));
        self.target.send_writes(&mut self.client, &mut self.command_buffer, 1, check_reply).await?;
        ensure!(is_moved, "LMOVE source list {source} is empty");
        Ok(1)
    }
}
