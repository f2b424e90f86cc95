//! gRPC workers that use `braid-client`. Each has one node address, so none fails over.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use braid_client::{
    Client, Consumer, Event, Field, Options, Producer, RangeRequest, Start, Subscription,
};
use braid_harness::DEFAULT_TIMEOUT;
use tokio::time::timeout;

use crate::bench::consumers::{GROUP_NAME, get_group_counters};
use crate::bench::driver::{Target, Worker};
use crate::bench::ids::{EntryId, OrderChecker};
use crate::bench::pages::EntrySource;

async fn connect_client(address: SocketAddr) -> Result<Client> {
    Ok(Client::connect(
        [address],
        Options { keep_alive_timeout: DEFAULT_TIMEOUT, ..Options::default() },
    )
    .await?)
}

pub struct Appender {
    producer: Producer,
    field: Field,
    batch_size: u64,
    order_checker: OrderChecker,
}

impl Appender {
    pub async fn connect(address: SocketAddr, target: &Target, batch_size: u64) -> Result<Self> {
        let producer = connect_client(address).await?.producer(&target.key);
        Ok(Self {
            producer,
            field: Field::new("f", target.generate_value(0)),
            batch_size,
            order_checker: OrderChecker::default(),
        })
    }
}

impl Worker for Appender {
    async fn run_iteration(&mut self) -> Result<u64> {
        let mut receipts = Vec::with_capacity(self.batch_size as usize);
        for _ in 0..self.batch_size {
            receipts.push(self.producer.send([self.field.clone()]).await?);
        }
        for receipt in receipts {
            self.order_checker.record_id(receipt.await?.as_bytes())?;
        }
        Ok(self.batch_size)
    }
}

pub struct RangeReader<'a> {
    client: Client,
    key: &'a str,
}

impl<'a> RangeReader<'a> {
    pub async fn connect(address: SocketAddr, key: &'a str) -> Result<Self> {
        Ok(Self { client: connect_client(address).await?, key })
    }
}

impl EntrySource for RangeReader<'_> {
    async fn read_entries(
        &mut self,
        order_checker: &mut OrderChecker,
        requested_count: u64,
    ) -> Result<()> {
        let (stream, after, count) =
            (self.key.into(), order_checker.format_last_id(), requested_count.try_into()?);
        let page = self.client.range(RangeRequest { stream, after, count, ..Default::default() });
        page.await?
            .entries
            .iter()
            .try_for_each(|entry| order_checker.record_id(entry.id.as_bytes()).map(drop))
    }
}

pub struct Subscriber<'a> {
    client: Client,
    key: &'a str,
    subscription: Option<Subscription>,
}

impl<'a> Subscriber<'a> {
    pub async fn connect(address: SocketAddr, key: &'a str) -> Result<Self> {
        Ok(Self { client: connect_client(address).await?, key, subscription: None })
    }
}

impl EntrySource for Subscriber<'_> {
    async fn read_entries(&mut self, order_checker: &mut OrderChecker, _: u64) -> Result<()> {
        let subscription = match &mut self.subscription {
            Some(subscription) if order_checker.count > 0 => subscription,
            slot => slot.insert(self.client.subscribe(self.key, Start::After("0".into())).await?),
        };
        match subscription.next().await? {
            Event::Entry(entry) => order_checker.record_id(entry.id.as_bytes()).map(drop),
            Event::Gap(gap) => bail!("unexpected gap in an untrimmed stream: {gap:?}"),
        }
    }
}

/// A consumer group worker. An iteration ends when its acknowledgements are durable.
pub struct GroupConsumer {
    consumer: Consumer,
    batch_size: u32,
    order_checker: OrderChecker,
    acknowledged_ids: Vec<EntryId>,
}

impl GroupConsumer {
    pub async fn join_group(
        address: SocketAddr,
        key: &str,
        index: usize,
        batch_size: u64,
    ) -> Result<Self> {
        let (client, batch_size) = (connect_client(address).await?, batch_size.try_into()?);
        client.ensure_group(key, GROUP_NAME, Some("0")).await?;
        let consumer = client.consume(key, GROUP_NAME, &format!("c{index}"), batch_size).await?;
        Ok(Self {
            consumer,
            batch_size,
            order_checker: OrderChecker::default(),
            acknowledged_ids: Vec::new(),
        })
    }

    /// Verifies that no entry was delivered twice, and that `entries-read` equals the acknowledged
    /// count plus the pending count.
    pub async fn verify_deliveries(consumers: &[Self], target: &Target) -> Result<()> {
        let mut ids: Vec<_> =
            consumers.iter().flat_map(|consumer| &consumer.acknowledged_ids).collect();
        ids.sort_unstable();
        let duplicate = ids.windows(2).find(|pair| pair[0] == pair[1]);
        ensure!(duplicate.is_none(), "duplicate delivery: {duplicate:?}");
        let [read_count, pending_count] =
            get_group_counters(target, ["entries-read", "pending"]).await?;
        let acknowledged_count = ids.len() as u64;
        ensure!(
            read_count == acknowledged_count + pending_count,
            "entries-read is {read_count}, expected {pending_count} pending + {acknowledged_count} acknowledged"
        );
        Ok(())
    }

    async fn consume_batch(&mut self) -> Result<u64> {
        for _ in 0..self.batch_size {
            let entry = self.consumer.next().await?;
            self.acknowledged_ids.push(self.order_checker.record_id(entry.id.as_bytes())?);
            self.consumer.ack(&entry).await?;
        }
        self.consumer.flush().await?;
        Ok(self.batch_size.into())
    }
}

impl Worker for GroupConsumer {
    async fn run_iteration(&mut self) -> Result<u64> {
        timeout(DEFAULT_TIMEOUT, self.consume_batch())
            .await
            .context("timed out waiting for an entry")?
    }
}
