//! `WATCH` and `MULTI`: one shard request at a single home shard, or else a two-phase commit.
//!
//! A block that watches no key is part of a pipeline, and shares its shard request if it can.

use braid_cluster::{Permission, Topology};
use braid_protocol::{
    Command, CommandAccess, Key, Reply, RequestOutcome, ShardId, Step, WatchedKey,
};
use futures_util::future::try_join_all;

use super::{Client, PendingPipeline, WriteKind};
use crate::error::Error;
use crate::pipeline::{PipelineResult, get_request_homes};
use crate::request::Request;
use crate::response::Response;
use crate::shard_client::{RequestPreamble, extract_results, run_commands};
use crate::transaction::run_transaction;

impl Client {
    /// Implements `WATCH`. Looks up each key, so an expired key is deleted before it is watched.
    pub async fn watch_keys(&mut self, keys: Vec<Key>) -> Result<Vec<WatchedKey>, Error> {
        keys.iter().try_for_each(|key| self.caller.require_key_access(Permission::Read, key))?;
        let (topology, deadline) = (self.shard_clients().topology(), self.start_deadline());
        try_join_all(keys.into_iter().map(|key| {
            let exists_commands = [Command::Exists(vec![key.clone()])];
            let exists_result = run_commands(
                self.shard_clients(),
                topology.home_shard(&key),
                RequestPreamble::default(),
                exists_commands,
                deadline,
            );
            async move { Ok(WatchedKey { key, since: exists_result.await?.0.applied_index() }) }
        }))
        .await
    }

    /// Runs `requests` atomically. Returns `None` if one of `watched_keys` has changed.
    pub async fn run_transaction(
        &mut self,
        watched_keys: Vec<WatchedKey>,
        requests: Vec<Request>,
    ) -> Result<Option<Vec<Result<Response, Error>>>, Error> {
        self.start_deadline();
        self.run_block(watched_keys, requests).await
    }

    /// Returns the only home shard of `block`, if it can run in the `pending` pipeline.
    pub(super) fn find_pipelined_block_home(
        &self,
        topology: &Topology,
        block: &[Request],
        pending: &PendingPipeline,
    ) -> Option<ShardId> {
        let home = *get_request_homes(topology, block.first()?).first()?;
        let can_remove = !self.has_failed_write && !pending.has_write_outside(&[home]);
        let can_pipeline = |request: &Request| {
            get_request_homes(topology, request)[..] == [home]
                && (can_remove || !request.access().is_removal())
                && self.admit_request(request).is_ok()
                && !self.needs_key_filter(request)
                && !request.can_change_layout()
        };
        block.iter().all(can_pipeline).then_some(home)
    }

    /// Returns the result of the [`Command::Multi`] before `block`, and then those of `block`.
    pub(super) async fn run_standalone_block(
        &mut self,
        block: Vec<Request>,
    ) -> Vec<Result<Response, Error>> {
        let result_count = 1 + block.len();
        match self
            .run_block(Vec::new(), block)
            .await
            .and_then(|it| it.ok_or_else(Error::from_unexpected_reply))
        {
            Ok(results) => std::iter::once(Ok(Reply::Ok.into())).chain(results).collect(),
            Err(error) => (0..result_count).map(|_| Err(error.clone())).collect(),
        }
    }

    async fn run_block(
        &mut self,
        watched_keys: Vec<WatchedKey>,
        requests: Vec<Request>,
    ) -> Result<Option<Vec<Result<Response, Error>>>, Error> {
        if self.has_failed_write && requests.iter().any(|request| request.access().is_removal()) {
            return Err(Error::EarlierWriteFailed);
        }
        let writes: Vec<WriteKind> = requests.iter().map(WriteKind::from_request).collect();
        let is_write = writes.iter().any(|write_kind| *write_kind != WriteKind::ReadOnly);
        let filter_flags: Vec<bool> = requests.iter().map(|it| self.needs_key_filter(it)).collect();
        let pipeline_result =
            match requests.iter().try_for_each(|request| self.admit_request(request)) {
                Ok(()) => self.run_atomically(watched_keys, requests).await,
                Err(admission_error) => Err(admission_error),
            };
        self.record_failure(
            is_write && pipeline_result.as_ref().is_err_and(Error::is_failed_write),
        );
        let Some(mut pipeline_result) = pipeline_result? else { return Ok(None) };
        for (result, needs_filter) in pipeline_result.results.iter_mut().zip(filter_flags) {
            if let (Ok(response), true) = (result, needs_filter) {
                self.caller.0.filter_readable_keys(&mut response.reply);
            }
        }
        self.record_result(&pipeline_result, &writes);
        find_fetch_outage(&pipeline_result.results, &writes)
            .map_or(Ok(Some(pipeline_result.results)), Err)
    }

    /// Returns one error for all of `requests`, unless they are known to have run.
    async fn run_atomically(
        &self,
        watched_keys: Vec<WatchedKey>,
        requests: Vec<Request>,
    ) -> Result<Option<PipelineResult>, Error> {
        let topology = self.shard_clients().topology();
        let mut homes = (requests.iter().flat_map(|request| get_request_homes(&topology, request)))
            .chain(watched_keys.iter().map(|watched_key| topology.home_shard(&watched_key.key)));
        let Some(home) = homes.next() else { return Ok(Some(PipelineResult::default())) };
        if homes.any(|other_home| other_home != home) {
            return Box::pin(run_transaction(
                &self.context.executor,
                &watched_keys,
                &requests,
                self.read_limit,
                self.deadline,
            ))
            .await;
        }
        let accesses: Vec<CommandAccess> = requests.iter().map(Request::access).collect();
        let preamble = RequestPreamble { watched_keys, initial_step: Some(Step::Multi) };
        let results = match self
            .context
            .executor
            .run_shard_request(home, preamble, requests, self.deadline)
            .await?
            .1
        {
            RequestOutcome::WatchedKeyModified => return Ok(None),
            outcome => extract_results(home, outcome)?,
        };
        let outputs =
            accesses.into_iter().zip(results).map(|(access, result)| Ok((access, result?)));
        Ok(Some(
            self.context
                .executor
                .fetch_entries(outputs.collect(), self.read_limit, self.deadline)
                .await,
        ))
    }
}

/// Returns the error for a whole block that has run, if a fetch for one of its `results` failed.
fn find_fetch_outage(results: &[Result<Response, Error>], writes: &[WriteKind]) -> Option<Error> {
    let is_write = writes.iter().any(|write_kind| *write_kind != WriteKind::ReadOnly);
    Some(
        match results.iter().find_map(|result| result.as_ref().err().filter(|it| it.is_outage()))? {
            // The block has committed, so a retry would apply it twice.
            &Error::Unavailable(shard) if is_write => Error::Unknown(shard),
            error => error.clone(),
        },
    )
}

/// `results` starts with that of a [`Command::Multi`], which fails if a fetch in its block failed.
pub(super) fn propagate_block_outage(
    results: &mut [Result<Response, Error>],
    writes: &[WriteKind],
) {
    if results[0].is_ok()
        && let Some(error) = find_fetch_outage(results, writes)
    {
        results[0] = Err(error);
    }
}
