//! Workloads that use a list or a sorted set as a queue.
//!
//! Each item starts with a random tag. The sums of the pushed and the popped tags are equal unless
//! an item was lost or duplicated.

use anyhow::{Result, ensure};
use braid_harness::Client;
use braid_harness::wire::{self, Token};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

use super::driver::{Target, Worker};

const TAG_BYTES: usize = size_of::<u64>();
/// Gives scores as many digits as the millisecond timestamps that delayed job queues use.
const BASE_SCORE: u64 = 1_800_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CollectionType {
    List,
    SortedSet,
}

/// The commands that each connection sends in one iteration.
#[derive(Clone, Copy)]
pub struct QueueOptions {
    pub collection_type: CollectionType,
    pub pipeline_depth: u64,
    /// Whether the pushes are followed by as many pops. Scores increase if so, or else are random.
    pub has_pops: bool,
}

pub struct QueueWorker<'a> {
    target: &'a Target,
    options: QueueOptions,
    client: Client,
    rng: Xoshiro256PlusPlus,
    item: Vec<u8>,
    command_buffer: Vec<u8>,
    pushed_count: u64,
    /// The wrapping sum of the pushed tags minus the popped tags.
    tag_checksum: u64,
}

impl QueueOptions {
    pub async fn connect_workers(
        self,
        target: &Target,
        connection_count: usize,
    ) -> Result<Vec<QueueWorker<'_>>> {
        let mut workers = Vec::new();
        for index in 0..connection_count {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(index as u64);
            let mut item = vec![0; target.value_bytes.max(TAG_BYTES)];
            rng.fill_bytes(&mut item);
            let (client, command_buffer) = (target.connect(index).await?, Vec::new());
            let options = self;
            workers.push(QueueWorker {
                target,
                options,
                client,
                rng,
                item,
                command_buffer,
                pushed_count: 0,
                tag_checksum: 0,
            });
        }
        Ok(workers)
    }

    /// Verifies the collection's length and, with `has_pops`, that the tag checksums sum to zero.
    pub async fn verify_items(self, target: &Target, workers: &[QueueWorker<'_>]) -> Result<()> {
        let command = if self.collection_type == CollectionType::List { "LLEN" } else { "ZCARD" };
        let reply =
            target.connect(0).await?.run_command(&format!("{command} {}", target.key)).await?;
        let actual_count = u64::try_from(reply.as_integer()?)?;
        let expected_count =
            if self.has_pops { 0 } else { workers.iter().map(|worker| worker.pushed_count).sum() };
        ensure!(
            actual_count == expected_count,
            "expected {expected_count} remaining items, but the server reports {actual_count}"
        );
        let tag_checksum =
            workers.iter().map(|worker| worker.tag_checksum).fold(0, u64::wrapping_add);
        ensure!(
            !self.has_pops || tag_checksum == 0,
            "the popped items differ from the pushed items"
        );
        Ok(())
    }
}

impl QueueWorker<'_> {
    async fn push_items(&mut self) -> Result<()> {
        let (QueueOptions { collection_type, pipeline_depth, has_pops }, key) =
            (self.options, self.target.key.as_bytes());
        for _ in 0..pipeline_depth {
            let tag = self.rng.next_u64();
            self.item[..TAG_BYTES].copy_from_slice(&tag.to_le_bytes());
            (self.pushed_count, self.tag_checksum) =
                (self.pushed_count + 1, self.tag_checksum.wrapping_add(tag));
            if collection_type == CollectionType::List {
                wire::encode_command(&mut self.command_buffer, &[b"LPUSH", key, &self.item]);
            } else {
                let score_offset =
                    if has_pops { self.pushed_count } else { self.rng.random::<u32>().into() };
                let mut digits = itoa::Buffer::new();
                let score = digits.format(BASE_SCORE + score_offset).as_bytes();
                wire::encode_command(&mut self.command_buffer, &[b"ZADD", key, score, &self.item]);
            }
        }
        let mut added_count = 0;
        self.target
            .send_writes(&mut self.client, &mut self.command_buffer, pipeline_depth, |token| {
                added_count += u64::from(match (collection_type, token) {
                    (CollectionType::List, Token::Line(b':', [b'1'..=b'9', ..])) => true,
                    (_, token) => token == Token::Line(b':', b"1"),
                });
            })
            .await?;
        ensure!(added_count == pipeline_depth, "{pipeline_depth} pushes added {added_count} items");
        Ok(())
    }

    /// Each connection pushes before it pops, so a pop from an empty queue is an error.
    async fn pop_items(&mut self) -> Result<()> {
        let QueueOptions { collection_type, pipeline_depth, .. } = self.options;
        let (command, strings_per_item) =
            if collection_type == CollectionType::List { ("RPOP", 1) } else { ("ZPOPMIN", 2) };
        for _ in 0..pipeline_depth {
            wire::encode_command(&mut self.command_buffer, &[command, &self.target.key]);
        }
        let (mut string_count, mut popped_count) = (0, 0);
        self.target
            .send_writes(&mut self.client, &mut self.command_buffer, pipeline_depth, |token| {
                let Token::Blob(_, item) = token else { return };
                if let Some(tag) = item.first_chunk()
                    && string_count % strings_per_item == 0
                    && item.len() == self.item.len()
                {
                    self.tag_checksum = self.tag_checksum.wrapping_sub(u64::from_le_bytes(*tag));
                    popped_count += 1;
                }
                string_count += 1;
            })
            .await?;
        ensure!(
            popped_count == pipeline_depth,
            "{pipeline_depth} pops returned {popped_count} items"
        );
        Ok(())
    }
}

impl Worker for QueueWorker<'_> {
    async fn run_iteration(&mut self) -> Result<u64> {
        self.push_items().await?;
        if self.options.has_pops {
            self.pop_items().await?;
        }
        Ok(self.options.pipeline_depth)
    }
}
