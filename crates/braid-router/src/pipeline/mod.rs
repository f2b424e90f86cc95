//! Runs a pipeline: one shard request per home shard, with the replies merged in request order.

mod dry_run;
mod executor;
mod result;
mod router_metrics;
mod split;

use braid_cluster::Topology;
use braid_protocol::{Command, CommandAccess, CommandError, Output, ShardId};
use futures_util::future::join_all;
use smallvec::SmallVec;
use tokio::time::Instant;

pub(crate) use self::dry_run::dry_run_delivery;
pub(crate) use self::executor::PipelineExecutor;
pub(crate) use self::result::PipelineResult;
pub(crate) use self::split::{get_request_homes, merge_part_results, split_command};
use crate::error::Error;
use crate::read::ReadLimit;
use crate::request::Request;
use crate::shard_client::{ObservedIndexes, RequestPreamble, extract_results};

/// Requests that run concurrently. Those for one home shard run in order, as one atomic unit.
#[derive(Clone, Default)]
pub(crate) struct Pipeline {
    requests_by_home: SmallVec<(ShardId, Vec<Request>), 1>,
    slots: Vec<ResultSlot>,
}

/// Locates the results of one request.
#[derive(Clone)]
struct ResultSlot {
    access: CommandAccess,
    /// For each part, its index in `requests_by_home`. An error if the request does not run.
    parts: Result<SmallVec<usize, 1>, Error>,
}

impl Pipeline {
    pub fn from_command(topology: &Topology, command: Command) -> Self {
        let (mut pipeline, request) = (Self::default(), Request::Command(command));
        let (homes, access) = (get_request_homes(topology, &request), request.access());
        pipeline.push(topology, &homes, request, access);
        pipeline
    }

    /// `homes` and `access` are those of `request`. An append has exactly one home shard.
    pub fn push(
        &mut self,
        topology: &Topology,
        homes: &[ShardId],
        request: Request,
        access: CommandAccess,
    ) {
        let parts = match request {
            Request::Command(command) if homes.len() != 1 => {
                split_command(topology, &command).map(|parts| {
                    let steps = parts.into_iter();
                    steps.map(|(home, part)| self.add_step(home, Request::Command(part))).collect()
                })
            }
            request => Ok([self.add_step(homes[0], request)].into()),
        };
        self.slots.push(ResultSlot { access, parts });
    }

    /// Adds a result slot for a request that fails without running.
    pub fn push_error(&mut self, error: Error) {
        self.slots.push(ResultSlot { access: CommandAccess::Read, parts: Err(error) });
    }

    fn add_step(&mut self, home: ShardId, request: Request) -> usize {
        let home_index =
            self.requests_by_home.iter().position(|(shard, _)| *shard == home).unwrap_or_else(
                || {
                    self.requests_by_home.push((home, Vec::new()));
                    self.requests_by_home.len() - 1
                },
            );
        self.requests_by_home[home_index].1.push(request);
        home_index
    }

    /// Like [`Self::run`], but repeats a read-only pipeline once if one of its batches was freed.
    pub async fn run_with_retry(
        self,
        executor: &PipelineExecutor,
        read_limit: ReadLimit,
        deadline: Instant,
    ) -> PipelineResult {
        let retry_pipeline = self.is_read_only().then(|| self.clone());
        let pipeline_result = self.run(executor, read_limit, deadline).await;
        match retry_pipeline.filter(|_| pipeline_result.has_freed_batch) {
            Some(retry_pipeline) => {
                // Releases the first attempt's memory reservation, which the retry may need.
                drop(pipeline_result);
                retry_pipeline.run(executor, read_limit, deadline).await
            }
            None => pipeline_result,
        }
    }

    pub async fn run(
        self,
        executor: &PipelineExecutor,
        read_limit: ReadLimit,
        deadline: Instant,
    ) -> PipelineResult {
        let (started_at, is_read_only) = (Instant::now(), self.is_read_only());
        let shard_calls = self.requests_by_home.into_iter().map(|(home, requests)| async move {
            (
                home,
                executor
                    .run_shard_request(home, RequestPreamble::default(), requests, deadline)
                    .await,
            )
        });
        let mut observed_indexes = ObservedIndexes::new();
        let mut step_results: SmallVec<StepResults, 1> = SmallVec::new();
        for (home, result) in join_all(shard_calls).await {
            observed_indexes.extend(
                result.as_ref().ok().map(|(log_position, _)| (home, log_position.observed_index())),
            );
            step_results.push(
                result.and_then(|(_, outcome)| extract_results(home, outcome)).map(Vec::into_iter),
            );
        }
        let outputs = self.slots.into_iter().map(|ResultSlot { access, parts }| {
            let results = parts?
                .into_iter()
                .map(|home_index| take_next_result(&mut step_results[home_index]));
            Ok((access, merge_part_results(access, results)?))
        });
        let outputs: Vec<Result<(CommandAccess, Output), Error>> = outputs.collect();
        let pipeline_result = PipelineResult {
            observed_indexes,
            ..executor.fetch_entries(outputs, read_limit, deadline).await
        };
        executor.metrics.record_pipeline_duration(is_read_only, started_at.elapsed());
        pipeline_result
    }

    fn is_read_only(&self) -> bool {
        self.slots.iter().all(|slot| slot.access == CommandAccess::Read)
    }
}

/// The results of a shard request's steps, or the error that they share.
type StepResults = Result<std::vec::IntoIter<Result<Output, CommandError>>, Error>;

fn take_next_result(step_results: &mut StepResults) -> Result<Output, Error> {
    let missing_result_error =
        || CommandError::from_message("the home shard returned no result for this command");
    Ok(step_results
        .as_mut()
        .map_err(|error| error.clone())?
        .next()
        .ok_or_else(missing_result_error)??)
}
