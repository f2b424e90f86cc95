//! Sends a group's Raft messages over the links that all groups share.
//!
//! Every reply passed to openraft comes from the target, because replies extend the leader's lease.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;

use super::ReplicaState;
use super::pipeline::AppendPipeline;
use super::snapshot::{Snapshot, SnapshotData, send_snapshot};
use crate::identity::RaftId;
use crate::messages::raft_types::{TypeConfig, Vote};
use crate::messages::{PeerRequest, ReplicaCall};
use crate::transport::{ChannelKind, Link, Peers};

pub(super) type RpcResult<T> = Result<T, RPCError<TypeConfig>>;

pub(super) fn create_unreachable_error() -> Unreachable<TypeConfig> {
    Unreachable::from_string("no response from the peer")
}

#[derive(Clone)]
pub(crate) struct RaftClientFactory {
    pub peers: Arc<Peers>,
    pub replica_state: Arc<ReplicaState>,
}

impl RaftNetworkFactory<TypeConfig> for RaftClientFactory {
    type Network = RaftClient;

    async fn new_client(&mut self, target: RaftId, _: &EmptyNode) -> RaftClient {
        RaftClient { factory: self.clone(), target, append_channel: ChannelKind::Data }
    }

    async fn new_heartbeat_client(&mut self, target: RaftId, _: &EmptyNode) -> RaftClient {
        RaftClient { factory: self.clone(), target, append_channel: ChannelKind::Control }
    }
}

pub(crate) struct RaftClient {
    factory: RaftClientFactory,
    target: RaftId,
    append_channel: ChannelKind,
}

impl RaftClient {
    fn get_link(&self, channel: ChannelKind) -> Result<Arc<Link>, Unreachable<TypeConfig>> {
        let RaftClientFactory { peers, replica_state } = &self.factory;
        let link = peers.get_link(self.target.node, channel);
        link.filter(|_| peers.is_running(replica_state.group.id(), self.target))
            .ok_or_else(create_unreachable_error)
    }

    /// Registers `replies` in [`ReplicaState::append_streams`]. An abort must end the stream with
    /// an error, or openraft would reopen it at the same index.
    fn make_abortable<T>(
        &self,
        replies: impl Stream<Item = RpcResult<T>>,
    ) -> impl Stream<Item = RpcResult<T>> {
        let (replies, handle) = stream::abortable(replies);
        self.factory.replica_state.append_streams.lock().insert(self.target, handle.clone());
        let error = std::iter::from_fn(move || {
            handle.is_aborted().then(|| Err(create_unreachable_error().into()))
        });
        replies.chain(stream::iter(error.take(1)))
    }

    async fn send_control_call<T: DeserializeOwned>(&self, call: ReplicaCall) -> RpcResult<T> {
        let request =
            PeerRequest::Replica(self.factory.replica_state.group.id(), self.target, call);
        Ok(self
            .get_link(ChannelKind::Control)?
            .call_peer(request)
            .await
            .ok_or_else(create_unreachable_error)?)
    }
}

impl RaftNetworkV2<TypeConfig> for RaftClient {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<TypeConfig>,
        option: RPCOption,
    ) -> RpcResult<AppendResult<TypeConfig>> {
        let mut replies = self.stream_append(stream::iter([request]), option).await?;
        replies.next().await.ok_or_else(create_unreachable_error)?
    }

    /// Individual appends have no timeout, because a large entry may take arbitrarily long. The
    /// stream fails if its link times out, or if it is aborted for blocking a purge.
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, RpcResult<BoxStream<'s, RpcResult<AppendResult<TypeConfig>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<TypeConfig>> + Send + Unpin + 'static,
    {
        let link = self.get_link(self.append_channel);
        let pipeline = link.map(|link| {
            AppendPipeline::new(link, self.target, &self.factory.replica_state, requests)
        });
        let replies = pipeline.map(|pipeline| match self.append_channel {
            ChannelKind::Data => self.make_abortable(pipeline).boxed(),
            _ => pipeline.boxed(),
        });
        std::future::ready(replies.map_err(RPCError::from)).boxed()
    }

    async fn vote(
        &mut self,
        request: VoteRequest<TypeConfig>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<TypeConfig>> {
        self.send_control_call(ReplicaCall::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<TypeConfig>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<TypeConfig>> {
        self.send_control_call(ReplicaCall::PreVote(request)).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<TypeConfig>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<TypeConfig>> {
        self.send_control_call(ReplicaCall::TransferLeader(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<TypeConfig>, StreamingError<TypeConfig>> {
        let link = self.get_link(ChannelKind::Control)?;
        let RaftClientFactory { peers, replica_state } = &self.factory;
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            () = link.wait_until_closed() => Err(create_unreachable_error().into()),
            vote = send_snapshot(peers, replica_state, self.target, vote, snapshot) => {
                Ok(SnapshotResponse::new(vote.ok_or_else(create_unreachable_error)?))
            }
        }
    }
}
