//! Dispatches the requests and connections that a node receives from its peers.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;

use crate::catalog::change::CatalogChange;
use crate::controller;
use crate::encoding::decode_value;
use crate::error::CatalogChangeError;
use crate::maintenance::run_operation;
use crate::membership::change::{self, CatalogChangeResult, JOIN_TIMEOUT};
use crate::membership::lease;
use crate::messages::append::AppendReply;
use crate::messages::entry::parse_batches;
use crate::messages::{PeerRequest, ReplicaCall};
use crate::node::Node;
use crate::replica::Replica;
use crate::replica::batch_reads::serve_fetch;
use crate::replica::snapshot::receive_snapshot;
use crate::transport::{Connection, MessageParts, PeerService, ReplySender};

struct NodeService {
    node: Arc<Node>,
}

pub(crate) fn create_peer_service(node: Arc<Node>) -> Arc<dyn PeerService> {
    Arc::new(NodeService { node })
}

impl PeerService for NodeService {
    fn handle_request(
        self: Arc<Self>,
        parts: MessageParts,
        reply: ReplySender,
    ) -> Option<BoxFuture<'static, ()>> {
        let mut parts = parts.into_iter();
        match decode_value(&parts.next()?).ok()? {
            PeerRequest::Catalog => Some(
                async move {
                    reply.send(&self.node.get_catalog_after_sync().await.map(|it| it.encode()))
                }
                .boxed(),
            ),
            PeerRequest::CatalogVersion => reply_when_ready(reply, async move {
                Some(lease::read_committed_version(&self.node).await)
            }),
            PeerRequest::Relay => {
                let response = self.node.relay_handler.get()?(parts.next()?);
                Some(response.map(|response| reply.send_with_payload(&(), response)).boxed())
            }
            PeerRequest::ChangeCatalog(change) => {
                reply.send(&change::propose_change(&self.node, &change));
                None
            }
            PeerRequest::Addresses => {
                reply.send(&self.node.peers.list_advertised_addresses());
                None
            }
            PeerRequest::Group(group, call) => {
                serve_replica_call(self.node.replica(group)?, call, parts, reply)
            }
            PeerRequest::Maintenance(group, id, operation) => reply_when_ready(reply, async move {
                run_operation(&self.node, group, id, operation).await
            }),
            PeerRequest::Replica(group, id, call) => serve_replica_call(
                self.node.replica(group).filter(|it| it.state.raft_id == id)?,
                call,
                parts,
                reply,
            ),
        }
    }

    fn handle_snapshot(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, ()> {
        receive_snapshot(connection, move |group| self.node.replica(group)).map(drop).boxed()
    }

    fn handle_join(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, ()> {
        serve_join_request(self.node.clone(), connection).map(drop).boxed()
    }
}

fn serve_replica_call(
    replica: Arc<Replica>,
    call: ReplicaCall,
    mut parts: std::vec::IntoIter<Bytes>,
    reply: ReplySender,
) -> Option<BoxFuture<'static, ()>> {
    match call {
        ReplicaCall::Append(header) => {
            let request = replica
                .try_admit_append(&header, parts.as_slice())
                .then(|| header.into_request(parts))??;
            let entry_ids = request.entries.iter().map(|entry| entry.log_id);
            let log_ids = request.prev_log_id.into_iter().chain(entry_ids);
            replica.verify_leader_log(request.vote, log_ids).then_some(())?;
            reply_when_ready(reply, async move {
                let result = replica.raft.append_entries(request).await;
                replica.unacknowledged_bytes.store(0, Ordering::Relaxed);
                result.ok().map(AppendReply::from)
            })
        }
        ReplicaCall::Vote(request) => {
            reply_when_ready(reply, async move { replica.raft.vote(request).await.ok() })
        }
        ReplicaCall::PreVote(request) => reply_when_ready(reply, async move {
            replica.try_expire_leader_lease().await.then_some(())?;
            replica.raft.pre_vote(request).await.ok()
        }),
        ReplicaCall::TransferLeader(request) => {
            let local_id = replica.state.raft_id;
            if *request.to_node_id() == local_id && !controller::can_lead(&replica, local_id) {
                return None;
            }
            reply_when_ready(reply, async move {
                replica.raft.handle_transfer_leader(request).await.ok()
            })
        }
        ReplicaCall::Propose => {
            let (action, batches) = (parts.next()?, parse_batches(parts)?);
            replica.propose(action, batches, move |result| reply.send(&result));
            None
        }
        ReplicaCall::Query(query, follower_vote) => {
            reply_when_ready(reply, async move { Some(replica.query(&query, follower_vote).await) })
        }
        ReplicaCall::Changes(after) => {
            reply_when_ready(reply, async move { Some(replica.wait_for_changes(after).await) })
        }
        ReplicaCall::Fetch(ranges) => Some(serve_fetch(replica, ranges, reply).boxed()),
        ReplicaCall::ReplicationLag => {
            reply.send(&controller::get_replication_lag(&replica));
            None
        }
    }
}

fn reply_when_ready<T: Serialize>(
    reply: ReplySender,
    operation: impl Future<Output = Option<T>> + Send + 'static,
) -> Option<BoxFuture<'static, ()>> {
    let task = async move {
        if let Some(result) = operation.await {
            reply.send(&result);
        }
    };
    Some(task.boxed())
}

/// Serves a join request on the contact node.
async fn serve_join_request(node: Arc<Node>, mut connection: Connection) -> Option<()> {
    let result: CatalogChangeResult =
        match connection.receive::<Option<CatalogChange>>(JOIN_TIMEOUT).await? {
            Some(change) => change::submit_change(&node, &change).await,
            None => node.catalog().map(|it| it.encode()).ok_or(CatalogChangeError::Unconfirmed),
        };
    connection.send(&result);
    // Wait for the joining node to close the connection after it receives the result.
    connection.receive(JOIN_TIMEOUT).await
}
