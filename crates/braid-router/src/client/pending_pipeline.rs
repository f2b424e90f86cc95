//! The requests that a client has collected for its next pipeline, and the writes among them.

use std::ops::Range;

use braid_cluster::Topology;
#[cfg(doc)]
use braid_protocol::Command;
use braid_protocol::{CommandAccess, CommandError, Reply, ShardId};
use smallvec::SmallVec;

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::request::Request;
use crate::response::Response;

/// Requests collected to run concurrently, and the writes among them.
#[derive(Default)]
pub(super) struct PendingPipeline {
    pub pipeline: Pipeline,
    pub writes: Vec<WriteKind>,
    /// The request indexes of each `MULTI` block, including its [`Command::Multi`].
    pub blocks: Vec<Range<usize>>,
    written_homes: SmallVec<ShardId, 2>,
}

impl PendingPipeline {
    pub fn push_request(
        &mut self,
        topology: &Topology,
        homes: &[ShardId],
        request: Request,
        access: CommandAccess,
    ) {
        self.writes.push(WriteKind::from_access(&request, access));
        self.pipeline.push(topology, homes, request, access);
        for home in homes.iter().filter(|_| access != CommandAccess::Read) {
            if !self.written_homes.contains(home) {
                self.written_homes.push(*home);
            }
        }
    }

    /// Adds `multi` and its `block`, whose keys all have the home shard `home`.
    pub fn push_block(
        &mut self,
        topology: &Topology,
        home: ShardId,
        multi: Request,
        block: impl Iterator<Item = Request>,
    ) {
        let start = self.writes.len();
        for request in std::iter::once(multi).chain(block) {
            let access = request.access();
            self.push_request(topology, &[home], request, access);
        }
        self.blocks.push(start..self.writes.len());
    }

    /// Whether a request that runs at `homes` could overtake one of the collected writes.
    pub fn has_write_outside(&self, homes: &[ShardId]) -> bool {
        self.written_homes.iter().any(|&written_home| homes != [written_home])
    }
}

/// The write that a request must complete before later acknowledgements may run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteKind {
    ReadOnly,
    Command,
    Entries(u32),
}

impl WriteKind {
    pub fn from_request(request: &Request) -> Self {
        Self::from_access(request, request.access())
    }

    /// `access` is that of `request`.
    pub fn from_access(request: &Request, access: CommandAccess) -> Self {
        match request {
            Request::Append(append) => Self::Entries(append.entries.entry_count()),
            Request::Command(_) if access == CommandAccess::Read => Self::ReadOnly,
            Request::Command(_) => Self::Command,
        }
    }

    pub fn has_failed(self, result: &Result<Response, Error>) -> bool {
        match (self, result) {
            (Self::ReadOnly, _) => false,
            (
                Self::Entries(sent_count),
                &Ok(Response { reply: Reply::Added { first, count }, .. }),
            ) if count < sent_count => {
                Error::from(CommandError::from_partial_append(first, count)).is_failed_write()
            }
            _ => result.as_ref().is_err_and(Error::is_failed_write),
        }
    }
}
