//! A pipeline: the commands that a connection has sent, as router requests plus one slot per reply.
//! Slots are in command order, whether the router or a local handler produces the reply.

use braid_protocol::{BatchBuilder, Command, CommandAccess, CommandError, Key, ReplySize};
use braid_router::{Append, BlockTimeout, Request};

use crate::codec::OwnedArgs;
use crate::commands::table::{CommandSpec, Handler, LocalHandler};
use crate::commands::{Call, connection, stream};
use crate::error::ErrorReply;

const MAX_COMMANDS: usize = 4096;
pub const MAX_PIPELINE_BYTES: usize = 1 << 20;
/// Limited because all of a pipeline's replies are in memory at the same time.
const MAX_LARGE_REPLIES: usize = 64;
/// The maximum number of slots per pipeline while the node is under memory pressure.
const MAX_SLOTS_UNDER_PRESSURE: usize = 32;
/// The approximate memory of one slot with its request and result, excluding the client's bytes.
const SLOT_OVERHEAD_BYTES: usize = 256;
const MAX_SMALL_READ_COUNT: u64 = 1000;
/// The target total size of a pipeline's value replies, estimated from the connection's history.
pub const TARGET_REPLY_BYTES: usize = 2 << 20;

/// A placeholder for one reply, or for the replies to consecutive `XADD`s.
pub struct ReplySlot {
    pub command: Option<&'static CommandSpec>,
    pub reply_count: u32,
    pub source: ReplySource,
}

/// Where a reply comes from.
pub enum ReplySource {
    /// The result of the pipeline's next request.
    Router,
    /// The next part of the last result. The command was merged with the previous one on its key.
    Merged,
    /// The next request's result, for `BRAID.PARTITIONS`, whose reply does not include its key.
    Partitions(Key),
    /// A blocking read. It is always the last command of its pipeline.
    Block(Box<BlockingRead>),
    /// A local handler, run when its reply is due so that it observes all earlier commands.
    Local(LocalHandler, Box<OwnedArgs>),
    /// The commands between `MULTI` and `EXEC`. It is always the last slot of its pipeline.
    Exec(Box<Pipeline>),
    /// The `EXEC` of a block that is part of this pipeline. The block's slots follow it.
    PipelinedExec(BlockCounts),
    Ok,
    Queued,
    /// The command was not executed: it is unknown, is not permitted, or has the wrong arity.
    Rejected(ErrorReply),
    Failed(ErrorReply),
    /// A protocol error, after which the connection closes.
    ProtocolError(ErrorReply),
}

#[derive(Clone, Copy)]
pub struct BlockCounts {
    pub command_count: usize,
    pub slot_count: usize,
    pub request_count: usize,
}

pub struct BlockingRead {
    pub read: Command,
    pub block: BlockTimeout,
}

#[derive(Default)]
pub struct Pipeline {
    pub requests: Vec<Request>,
    pub slots: Vec<ReplySlot>,
    pub command_count: usize,
    /// The selected database, after the `SELECT` commands parsed so far.
    pub db: u8,
    /// Inside `MULTI`, blocking commands do not block.
    pub is_transaction: bool,
    /// String, list and sorted set replies, whose size is unknown until they are in memory.
    pub value_reply_count: usize,
    /// Stream reads not limited to `MAX_SMALL_READ_COUNT` entries. Their extents use memory too.
    pub large_read_count: usize,
    large_reply_count: usize,
    /// Set only by [`Self::with_limits`]. A transaction's pipeline is never checked for being full.
    max_slots: usize,
    max_unknown_size_replies: usize,
    /// The pipeline starts with `PUBLISH`, which must run before its requests do.
    pub defers_routing: bool,
    /// The requests below this index are in or before a `MULTI` block, and accept no merges.
    closed_request_count: usize,
    /// No command can be added, because the next one depends on the last one having run.
    is_sealed: bool,
}

impl Pipeline {
    pub fn new(db: u8) -> Self {
        Self { db, ..Self::default() }
    }

    /// Creates a pipeline with size limits. `expected_reply_bytes` is the estimate per value reply.
    pub fn with_limits(db: u8, is_under_pressure: bool, expected_reply_bytes: usize) -> Self {
        let max_slots = if is_under_pressure { MAX_SLOTS_UNDER_PRESSURE } else { MAX_COMMANDS };
        Self {
            max_slots,
            max_unknown_size_replies: (TARGET_REPLY_BYTES / expected_reply_bytes.max(1)).max(1),
            ..Self::new(db)
        }
    }

    pub fn is_full(&self) -> bool {
        self.is_sealed
            || self.command_count >= MAX_COMMANDS
            || self.large_reply_count >= MAX_LARGE_REPLIES
            || self.slots.len() >= self.max_slots
            || self.value_reply_count + self.large_read_count >= self.max_unknown_size_replies
    }

    /// The memory to reserve for replies. 0 for a pipeline that may block while holding it.
    pub fn estimate_reply_bytes(&self, expected_reply_bytes: usize) -> u64 {
        if matches!(self.slots.last(), Some(ReplySlot { source: ReplySource::Block(_), .. })) {
            return 0;
        }
        (self.value_reply_count * expected_reply_bytes
            + self.large_read_count * expected_reply_bytes.min(TARGET_REPLY_BYTES)) as u64
    }

    pub fn overhead_bytes(&self) -> usize {
        self.slots.len() * SLOT_OVERHEAD_BYTES
    }

    pub fn push_slot(&mut self, command: Option<&'static CommandSpec>, source: ReplySource) {
        self.is_sealed |= matches!(source, ReplySource::Block(_) | ReplySource::Exec(_));
        if let ReplySource::Exec(transaction) = &source {
            self.value_reply_count += transaction.value_reply_count;
            self.large_read_count += transaction.large_read_count;
        }
        self.command_count += 1;
        self.slots.push(ReplySlot { command, reply_count: 1, source });
    }

    /// Whether this is a `MULTI` block that the router alone executes.
    pub fn can_be_pipelined(&self) -> bool {
        let has_local_handler = |slot: &ReplySlot| matches!(slot.source, ReplySource::Local(..));
        !self.requests.is_empty() && !self.slots.iter().any(has_local_handler)
    }

    /// Adds the `EXEC` of `block`, which then shares a commit with the commands around it.
    pub fn add_block(&mut self, exec: &'static CommandSpec, block: Self) {
        let Self { requests, slots, command_count, .. } = block;
        let counts =
            BlockCounts { command_count, slot_count: slots.len(), request_count: requests.len() };
        self.push_slot(Some(exec), ReplySource::PipelinedExec(counts));
        self.slots.extend(slots);
        self.requests.push(Request::Command(Command::Multi { count: requests.len() as u32 }));
        self.requests.extend(requests);
        self.closed_request_count = self.requests.len();
        self.value_reply_count += block.value_reply_count;
        self.large_read_count += block.large_read_count;
        self.large_reply_count += block.large_reply_count;
    }

    /// Adds a command that has passed the command table's checks.
    #[inline]
    pub fn add_command(&mut self, mut call: Call<'_>, handler: Handler) {
        let command = Some(call.command);
        let source = match handler {
            Handler::Add => match self.add_entry(call) {
                Ok(()) => return,
                Err(error) => Err(error),
            },
            Handler::Route(parse) => parse(&mut call).map(|parsed| self.add_request(parsed)),
            Handler::Blocking(parse) => parse(&mut call).map(|(read, block)| match block {
                Some(block) if !self.is_transaction => self.add_blocking_read(read, block),
                _ => self.add_request(read),
            }),
            Handler::Partitions => {
                let key = call.build_key(call.peek(0));
                self.requests.push(Request::Command(Command::Partitions { key: key.clone() }));
                Ok(ReplySource::Partitions(key))
            }
            Handler::Select => connection::parse_db_index(call.peek(0)).map(|db| {
                self.db = db;
                ReplySource::Local(LocalHandler::Sync(connection::select), Box::new(call.into()))
            }),
            Handler::Echo(local_handler) => {
                Ok(ReplySource::Local(LocalHandler::Sync(local_handler), Box::new(call.into())))
            }
            Handler::Publish(local_handler) => {
                self.is_sealed |= !self.requests.is_empty();
                self.defers_routing |= self.requests.is_empty();
                Ok(ReplySource::Local(local_handler, Box::new(call.into())))
            }
            Handler::Local(local_handler) => {
                self.is_sealed = true;
                Ok(ReplySource::Local(local_handler, Box::new(call.into())))
            }
        };
        self.push_slot(command, source.unwrap_or_else(|error| ReplySource::Failed(error.into())));
    }

    /// Copies an `XADD` entry from the read buffer into the previous append request, or a new one.
    #[inline]
    fn add_entry(&mut self, mut call: Call<'_>) -> Result<(), CommandError> {
        let name = call.take();
        let options = stream::xadd(&mut call)?;
        if let (
            Some(Request::Append(append)),
            Some(slot @ ReplySlot { source: ReplySource::Router, .. }),
        ) = (self.requests[self.closed_request_count..].last_mut(), self.slots.last_mut())
            && append.can_merge(self.db, name, &options)
        {
            append.entries.push(call.iter());
            slot.reply_count += 1;
            self.command_count += 1;
            return Ok(());
        }
        // `size_bytes` is an upper bound: RESP framing is longer than a batch's length prefix.
        let mut entries = BatchBuilder::with_capacity(1, call.size_bytes() + 8);
        entries.push(call.iter());
        self.requests.push(Request::Append(Append { key: call.build_key(name), options, entries }));
        self.push_slot(Some(call.command), ReplySource::Router);
        Ok(())
    }

    /// A blocking read after other commands is first attempted with them. It then shares their
    /// commit, and `$` is resolved before the client sees their replies, as in Redis.
    fn add_blocking_read(&mut self, read: Command, block: BlockTimeout) -> ReplySource {
        // A pop is not attempted early, because it must queue behind the clients already blocked.
        if !self.slots.is_empty() && read.properties().access != CommandAccess::Pop {
            self.requests.push(Request::Command(read.clone()));
        }
        ReplySource::Block(Box::new(BlockingRead { read, block }))
    }

    fn add_request(&mut self, mut command: Command) -> ReplySource {
        self.count_reply(command.properties().reply_size);
        if let Some(Request::Command(previous_command)) =
            self.requests[self.closed_request_count..].last_mut()
            && previous_command.try_merge(&mut command)
        {
            return ReplySource::Merged;
        }
        self.requests.push(Request::Command(command));
        ReplySource::Router
    }

    /// Counts a reply against the pipeline's limits on large replies.
    #[inline]
    fn count_reply(&mut self, reply_size: ReplySize) {
        match reply_size {
            ReplySize::Small => return,
            ReplySize::Entries { count } => {
                let is_large = count.is_none_or(|count| count > MAX_SMALL_READ_COUNT);
                self.large_read_count += usize::from(is_large);
            }
            ReplySize::StreamState => {}
            ReplySize::Values => self.value_reply_count += 1,
        }
        self.large_reply_count += 1;
    }
}
