//! Evaluates queries against a replica's state.
//!
//! Invariant: a leader replies only after a majority has confirmed, since the read began, that it
//! knows of no later leader. This does not depend on clocks.

use std::sync::atomic::Ordering;

use braid_protocol::{LeaderContext, LogIndex, Query, QueryResult, RequestOutcome};
use openraft::ReadPolicy;

use super::Replica;
use crate::CallError;
use crate::messages::FollowerVote;
use crate::messages::raft_types::{LeaderId, Voters};
use crate::raft::has_majority;

impl FollowerVote {
    fn confirms_leader(&self, leader: LeaderId, voter_sets: &[Voters]) -> bool {
        self.vote.leader_id == leader
            && has_majority(voter_sets, |id| id == leader.node_id || id == self.id)
    }
}

impl Replica {
    pub fn create_follower_vote(&self) -> FollowerVote {
        FollowerVote { id: self.state.raft_id, vote: self.vote() }
    }

    fn evaluate_query(
        &self,
        leader_context: LeaderContext,
        query: &Query,
    ) -> Option<(LogIndex, QueryResult)> {
        let mut applied_state = self.state.applied_state.lock();
        let applied_state = applied_state.as_mut()?;
        let result = applied_state.state_machine.as_mut()?.execute_query(
            &applied_state.state,
            applied_state.applied_index,
            leader_context,
            query,
        );
        let result = result.inspect_err(|error| tracing::error!("{}: {error}", self.group_id));
        Some((applied_state.applied_index, result.ok()?))
    }

    pub async fn query(
        &self,
        query: &Query,
        follower_vote: Option<FollowerVote>,
    ) -> Result<QueryResult, CallError> {
        let evaluate = || {
            self.create_leader_context()
                .and_then(|(_, leader_context)| self.evaluate_query(leader_context, query))
                .ok_or(CallError::NoLeader)
        };
        let (applied_index, result) = evaluate()?;
        if let QueryResult::Requests(_, outcomes) = &result
            && !outcomes.is_empty()
            && outcomes.iter().all(|outcome| matches!(outcome, RequestOutcome::NeedsLog))
        {
            return Ok(result);
        }
        let read_index = match follower_vote
            .and_then(|follower_vote| self.get_read_index_with_vote(follower_vote))
        {
            Some(read_index) => read_index,
            None => self.get_read_index().await?,
        };
        if applied_index >= read_index {
            return Ok(result);
        }
        self.wait_until_applied(read_index).await;
        Ok(evaluate()?.1)
    }

    /// Returns the index that a linearizable read must observe (ReadIndex). openraft keeps one
    /// heartbeat round in flight, so concurrent callers share the next one.
    pub async fn get_read_index(&self) -> Result<LogIndex, CallError> {
        let linearizer = self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await;
        Ok(LogIndex(linearizer.map_err(|_| CallError::NoLeader)?.read_log_id().index()))
    }

    /// Returns the read index if this leader and `follower_vote` form a majority. The voters are as
    /// of the commit index, so at most one membership change is pending, and the quorums overlap.
    fn get_read_index_with_vote(&self, follower_vote: FollowerVote) -> Option<LogIndex> {
        let leader = self.state.role.lock().leader_id?;
        let committed_index = LogIndex(self.state.committed_index.load(Ordering::SeqCst));
        let applied_state = self.state.applied_state.lock();
        let voter_sets = &applied_state
            .as_ref()
            .filter(|applied_state| applied_state.applied_index >= committed_index)?
            .voter_sets;
        follower_vote.confirms_leader(leader, voter_sets).then_some(committed_index)
    }

    pub async fn wait_until_applied(&self, index: LogIndex) {
        let _ = self
            .state
            .applied_index
            .subscribe()
            .wait_for(|&applied_index| applied_index >= index)
            .await;
    }

    /// A follower estimates the shard's elapsed time, or no timer would expire in an idle shard.
    pub fn query_local_state(&self, query: &Query) -> Option<QueryResult> {
        let estimate_context = || {
            let now = self.peers.clock.now();
            let elapsed_ms = self.create_term_clock(now)?.elapsed_ms(now);
            let rule_version = self.peers.cluster_version().rule_version();
            Some(LeaderContext {
                wall_ms: now.wall_ms,
                elapsed_ms,
                is_disk_full: false,
                rule_version,
            })
        };
        let leader_context = self
            .create_leader_context()
            .map(|(_, leader_context)| leader_context)
            .or_else(estimate_context)?;
        Some(self.evaluate_query(leader_context, query)?.1)
    }
}

#[cfg(test)]
mod tests {
    use braid_protocol::NodeId;

    use super::*;
    use crate::identity::RaftId;
    use crate::messages::raft_types::Vote;

    #[test]
    fn follower_vote_requires_matching_leader_and_majority_of_every_voter_set() {
        let create_id = |node| RaftId { node: NodeId(node), incarnation: 0 };
        let leader = Vote::new_committed(5, create_id(1)).leader_id;
        let is_confirmed = |node, (term, voted_for), sets: &[&[u32]]| {
            let sets = sets.iter().map(|set| set.iter().copied().map(create_id).collect());
            let follower_vote =
                FollowerVote { id: create_id(node), vote: Vote::new(term, create_id(voted_for)) };
            follower_vote.confirms_leader(leader, &Vec::from_iter(sets))
        };
        assert!(is_confirmed(2, (5, 1), &[&[1, 2, 3]]));
        assert!(is_confirmed(1, (5, 1), &[&[1]]));
        assert!(is_confirmed(2, (5, 1), &[&[1, 2, 3], &[1, 2, 4]]));
        for other_vote in [(6, 1), (6, 3), (5, 3), (4, 1)] {
            assert!(!is_confirmed(2, other_vote, &[&[1, 2, 3]]));
        }
        assert!(!is_confirmed(1, (5, 1), &[&[1, 2, 3]]), "the leader must not be counted twice");
        assert!(!is_confirmed(4, (5, 1), &[&[1, 2, 3]]), "a learner's vote must not count");
        assert!(!is_confirmed(2, (5, 1), &[&[1, 2, 3, 4]]));
        assert!(!is_confirmed(2, (5, 1), &[&[1, 2, 3], &[1, 3, 4]]));
    }
}
