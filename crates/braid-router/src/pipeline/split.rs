//! Finds a request's home shards, splits a command among them, and merges the parts' results.

use braid_cluster::Topology;
use braid_protocol::{Command, CommandAccess, Output, ShardId};
use smallvec::SmallVec;

use crate::error::Error;
use crate::request::Request;

/// Returns the home shards at which `request` runs.
pub(crate) fn get_request_homes(topology: &Topology, request: &Request) -> SmallVec<ShardId, 2> {
    let mut homes: SmallVec<ShardId, 2> = match request {
        Request::Append(append) => [topology.home_shard(&append.key)].into(),
        Request::Command(command) => {
            command.properties().keys.iter().map(|key| topology.home_shard(key)).collect()
        }
    };
    homes.sort_unstable();
    homes.dedup();
    if homes.is_empty() { topology.home_shards().into() } else { homes }
}

/// Splits a `command` that spans several home shards into one command per key, or into one per
/// home shard if it has no keys.
pub(crate) fn split_command(
    topology: &Topology,
    command: &Command,
) -> Result<Vec<(ShardId, Command)>, Error> {
    if command.properties().keys.is_empty() {
        return Ok(topology.home_shards().iter().map(|&home| (home, command.clone())).collect());
    }
    let parts = command.split_by_key().ok_or_else(Error::from_unexpected_reply)?;
    let pair_with_home = |part: Command| {
        let home = topology.home_shard(part.properties().keys.iter().next()?);
        Some((home, part))
    };
    parts
        .into_iter()
        .map(pair_with_home)
        .collect::<Option<_>>()
        .ok_or_else(Error::from_unexpected_reply)
}

pub(crate) fn merge_part_results(
    access: CommandAccess,
    results: impl Iterator<Item = Result<Output, Error>>,
) -> Result<Output, Error> {
    let (mut merged, mut command_error, mut failure): (Option<Output>, _, _) = (None, None, None);
    for result in results {
        match result {
            Ok(part_output) => {
                merged = Some(match merged {
                    None => part_output,
                    Some(Output { reply, mut extents }) => {
                        extents.extend(part_output.extents);
                        Output { reply: reply.merge(part_output.reply), extents }
                    }
                });
            }
            Err(Error::Rejected(rejection)) => command_error = command_error.or(Some(rejection)),
            Err(error @ Error::Unknown(_)) => failure = Some(error),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    let has_taken_effect = |output: &Output| match access {
        CommandAccess::Read => false,
        CommandAccess::Poll | CommandAccess::Pop => !output.reply.is_empty_result(),
        CommandAccess::Write | CommandAccess::Remove => true,
    };
    match (failure, command_error, merged) {
        (Some(Error::Unavailable(shard)), _, Some(merged_output))
            if has_taken_effect(&merged_output) =>
        {
            Err(Error::Unknown(shard))
        }
        (Some(Error::Locked), _, Some(merged_output)) if has_taken_effect(&merged_output) => {
            Err(Error::PartlyLocked)
        }
        (Some(error), ..) => Err(error),
        // A group was deleted after the dry run. The other parts' deliveries must not be dropped.
        (None, Some(_), Some(merged_output))
            if access == CommandAccess::Poll && has_taken_effect(&merged_output) =>
        {
            Ok(merged_output)
        }
        (None, Some(command_error), _) => Err(command_error.into()),
        (None, None, merged_output) => merged_output.ok_or_else(Error::from_unexpected_reply),
    }
}
