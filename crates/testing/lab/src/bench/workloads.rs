//! Defines the benchmark workloads.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::interfaces::Interface;
use super::keyed::KeyDistribution;
use super::pages::ReadCommand;
use super::producer::MaxLen;
use super::queues::{CollectionType, QueueOptions};
use super::template_worker::WorkloadTemplate;
use super::templates;

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub description: &'static str,
    pub connection_count: usize,
    pub operation: Operation,
    /// Overrides `--value-bytes`.
    pub value_bytes: Option<usize>,
    /// The non-RESP interface to use on Braid. Redis always runs the operation over RESP.
    pub interface: Option<Interface>,
}

/// The operation that each connection performs in every iteration.
#[derive(Clone, Copy)]
pub enum Operation {
    /// `pipeline_depth` XADDs, each to one of `key_count` streams chosen at random.
    Add { pipeline_depth: u64, key_count: usize, max_len: Option<MaxLen> },
    /// XREADGROUP, followed by XACK of the returned entries.
    Consume { count: u64 },
    /// Like `Consume`, on a stream with `PARTITION-BY`, which only Braid supports.
    ConsumeKeyed { count: u64, distribution: KeyDistribution, is_ordered: bool },
    /// Reads the next page of a stream.
    ReadPage { count: u64, command: ReadCommand },
    /// Pushes to a list or a sorted set, and optionally pops.
    Queue(QueueOptions),
    /// One LMOVE.
    Move,
    /// Commands expanded from a template.
    Template(&'static WorkloadTemplate),
    /// `pipeline_depth` PUBLISHes, timed until the subscriber has received the messages.
    Publish { pipeline_depth: u64 },
}

impl Operation {
    pub fn max_entries_per_iteration(self) -> u64 {
        match self {
            Self::Add { pipeline_depth, .. }
            | Self::Queue(QueueOptions { pipeline_depth, .. })
            | Self::Publish { pipeline_depth } => pipeline_depth,
            Self::Consume { count }
            | Self::ConsumeKeyed { count, .. }
            | Self::ReadPage { count, .. } => count,
            Self::Move => 1,
            Self::Template(template) => template.repeat_count * template.entries_per_repeat,
        }
    }
}

impl Workload {
    /// Returns the unordered baseline for an `ORDERED` workload, which Redis cannot run.
    pub fn get_unordered_baseline(&self) -> Option<Self> {
        let Operation::ConsumeKeyed { count, distribution, is_ordered: true } = self.operation
        else {
            return None;
        };
        Some(Self {
            operation: Operation::ConsumeKeyed { count, distribution, is_ordered: false },
            ..*self
        })
    }

    const fn with_value_bytes(self, value_bytes: usize) -> Self {
        Self { value_bytes: Some(value_bytes), ..self }
    }

    const fn with_interface(self, way: Interface) -> Self {
        Self { interface: Some(way), ..self }
    }
}

const fn define_workload(
    name: &'static str,
    connection_count: usize,
    operation: Operation,
    description: &'static str,
) -> Workload {
    Workload { name, description, connection_count, operation, value_bytes: None, interface: None }
}

const fn build_add(pipeline_depth: u64) -> Operation {
    Operation::Add { pipeline_depth, key_count: 1, max_len: None }
}

const fn build_multi_key_add(key_count: usize) -> Operation {
    Operation::Add { pipeline_depth: 64, key_count, max_len: None }
}

const fn build_trimming_add(key_count: usize, max_len: MaxLen) -> Operation {
    Operation::Add { pipeline_depth: 64, key_count, max_len: Some(max_len) }
}

const fn build_page_read(command: ReadCommand, count: u64) -> Operation {
    Operation::ReadPage { count, command }
}

const fn build_ordered_consume(distribution: KeyDistribution) -> Operation {
    Operation::ConsumeKeyed { count: 100, distribution, is_ordered: true }
}

const fn build_queue_operation(collection_type: CollectionType, has_pops: bool) -> Operation {
    Operation::Queue(QueueOptions { collection_type, pipeline_depth: 64, has_pops })
}

/// The workload that defines a system's peak write rate.
pub const PEAK_WRITE_WORKLOAD: Workload = define_workload(
    "xadd-50x64",
    50,
    build_add(64),
    "XADD to one key: 50 connections, 64 in flight on each",
);

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    PEAK_WRITE_WORKLOAD,
    define_workload("xadd-maxlen", 50, build_trimming_add(1, MaxLen::Approximate(50_000)), "xadd-50x64 with MAXLEN ~ 50000"),
    define_workload("xadd-exact-maxlen", 50, build_trimming_add(1, MaxLen::Exact(1000)), "xadd-50x64 with MAXLEN = 1000"),
    define_workload("xadd-1000-keys", 50, build_multi_key_add(1000), "XADD 50x64, to 1,000 keys in random order"),
    define_workload("xadd-1000-keys-maxlen", 50, build_trimming_add(1000, MaxLen::Approximate(100)), "xadd-1000-keys with MAXLEN ~ 100"),
    define_workload("xadd-100000-keys", 50, build_multi_key_add(100_000), "XADD 50x64, to 100,000 keys in random order"),
    define_workload("xadd-1000x1", 1000, build_add(1), "XADD to one key: 1,000 connections, no pipelining"),
    define_workload("xadd-50x1", 50, build_add(1), "XADD to one key: 50 connections, no pipelining"),
    define_workload("xadd-8x1", 8, build_add(1), "XADD to one key: 8 connections, no pipelining"),
    define_workload("xadd-1x1", 1, build_add(1), "XADD to one key: 1 connection, no pipelining"),
    define_workload("xadd-20b", 50, build_add(64), "XADD of 20 bytes, 50x64").with_value_bytes(20),
    define_workload("xadd-777b", 23, build_add(37), "XADD of 777 bytes, 23x37").with_value_bytes(777),
    define_workload("xadd-13kb", 11, build_add(7), "XADD of 13,000 bytes, 11x7").with_value_bytes(13_000),
    define_workload("xadd-1mib", 6, build_add(1), "XADD of 1 MiB, 6x1").with_value_bytes(1 << 20),
    define_workload("xadd-explicit", 8, Operation::Template(&templates::EXPLICIT_IDS), "XADD with explicit IDs, 8x64, one stream per connection"),
    define_workload("xadd-idmp", 50, Operation::Template(&templates::IDEMPOTENT), "XADD IDMP to one key, 50x64"),
    define_workload("multi", 50, Operation::Template(&templates::MULTI), "Two XADDs to one key in MULTI, 50x8"),
    define_workload("multi-cross-shard", 50, Operation::Template(&templates::CROSS_SHARD_MULTI), "Two XADDs in MULTI, to keys on different home shards, 50x1"),
    define_workload("xdel", 8, Operation::Template(&templates::DELETE), "One stream: 8 connections, each 64 XADD and then 64 XDEL"),
    define_workload("xtrim", 8, Operation::Template(&templates::TRIM), "Alternating XADD and XTRIM MAXLEN 1000, 8x64, one stream per connection"),

    define_workload("group-100", 8, Operation::Consume { count: 100 }, "8 consumers: XREADGROUP COUNT 100, then XACK"),
    define_workload("group-1", 8, Operation::Consume { count: 1 }, "8 consumers: XREADGROUP COUNT 1, then XACK"),
    define_workload("ordered-in-turn", 8, build_ordered_consume(KeyDistribution::RoundRobin), "group-100 with ORDERED over 1,000 round-robin keys, compared with an unordered group"),
    define_workload("ordered-random", 8, build_ordered_consume(KeyDistribution::Random), "ordered-in-turn with the keys in random order"),
    define_workload("xautoclaim", 8, Operation::Template(&templates::CLAIM), "8 connections, each XAUTOCLAIM COUNT 100 over 1,000 pending entries"),

    define_workload("xrange-1000", 1, build_page_read(ReadCommand::Range, 1000), "One connection pages through a stream with XRANGE COUNT 1000"),
    define_workload("xrange-8x100", 8, build_page_read(ReadCommand::Range, 100), "8 connections page through a stream with XRANGE COUNT 100"),
    define_workload("xrevrange-8x100", 8, build_page_read(ReadCommand::ReverseRange, 100), "xrange-8x100 with XREVRANGE"),
    define_workload("xread-8x100", 8, build_page_read(ReadCommand::Read, 100), "xrange-8x100 with XREAD"),
    define_workload("xlen-8x1", 8, Operation::Template(&templates::LENGTH), "XLEN, 8x1, one stream per connection"),

    define_workload("list-queue", 50, build_queue_operation(CollectionType::List, true), "One list: 50 connections, each 64 LPUSH and then 64 RPOP"),
    define_workload("zset-queue", 50, build_queue_operation(CollectionType::SortedSet, true), "One sorted set: 50 connections, each 64 ZADD and then 64 ZPOPMIN"),
    define_workload("lpush-50x64", 50, build_queue_operation(CollectionType::List, false), "LPUSH to one key, 50x64"),
    define_workload("zadd-50x64", 50, build_queue_operation(CollectionType::SortedSet, false), "ZADD to one key with random scores, 50x64"),
    define_workload("lmove-50x1", 50, Operation::Move, "LMOVE between two lists on different home shards, 50x1"),
    define_workload("set-50x64", 50, Operation::Template(&templates::SET), "SET over 3,200 keys, 50x64"),
    define_workload("get-50x64", 50, Operation::Template(&templates::GET), "GET over 3,200 keys, 50x64"),
    define_workload("publish-8x64", 8, Operation::Publish { pipeline_depth: 64 }, "PUBLISH, 8x64, each to a subscriber on another node"),

    define_workload("grpc-append", 50, build_add(64), "50 producers, 64 entries in flight on each, compared with XADD").with_interface(Interface::GrpcAppend),
    define_workload("grpc-range", 8, build_page_read(ReadCommand::Range, 1000), "8 clients read pages of 1,000 entries, compared with XRANGE").with_interface(Interface::GrpcRange),
    define_workload("grpc-subscribe", 8, build_page_read(ReadCommand::Read, 1000), "8 subscribers catch up, compared with XREAD COUNT 1000").with_interface(Interface::GrpcSubscribe),
    define_workload("grpc-consume", 8, Operation::Consume { count: 100 }, "8 consumers with 100 in flight, compared with group-100").with_interface(Interface::GrpcConsume),
    define_workload("http-append", 50, build_add(1), "POST on 50 connections, compared with XADD 50x1").with_interface(Interface::HttpAppend),
    define_workload("http-range", 8, build_page_read(ReadCommand::Range, 1000), "8 clients read pages of 1,000 entries, compared with XRANGE").with_interface(Interface::HttpRange),
    define_workload("sse-catch-up", 8, build_page_read(ReadCommand::Read, 1000), "8 readers of server-sent events catch up, compared with XREAD COUNT 1000").with_interface(Interface::ServerSentEvents),
    define_workload("websocket-catch-up", 8, build_page_read(ReadCommand::Read, 1000), "8 WebSocket subscribers catch up, compared with XREAD COUNT 1000").with_interface(Interface::WebSocket),
    define_workload("braid-add", 1, build_add(1000), "braid add from JSON lines, compared with XADD 1x1000").with_interface(Interface::CliAdd),
    define_workload("braid-tail", 1, build_page_read(ReadCommand::Range, 1000), "braid tail of a whole stream, compared with xrange-1000").with_interface(Interface::CliTail),
    define_workload("braid-export", 1, build_page_read(ReadCommand::Range, 1000), "braid export of one stream, compared with xrange-1000").with_interface(Interface::CliExport),
    define_workload("braid-import", 1, build_add(1000), "braid import of one stream, compared with XADD 1x1000").with_interface(Interface::CliImport),
];

/// Builds a clap parser that resolves a workload name and lists the workloads in `--help`.
pub fn build_workload_parser() -> impl TypedValueParser<Value = &'static Workload> {
    let names = WORKLOADS
        .iter()
        .map(|workload| PossibleValue::new(workload.name).help(workload.description));
    PossibleValuesParser::new(names).try_map(|name| {
        WORKLOADS.iter().find(|workload| workload.name == name).ok_or("unknown workload")
    })
}
