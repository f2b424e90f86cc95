//! The connection handshake: mutual authentication by cluster secret, and exchange of identities.
//!
//! A proof covers both fresh challenges, the sender's role and its hello, so it cannot be replayed
//! or reflected. The dialer goes first, so an unauthenticated client gets no MAC to brute-force.
//!
//! Each side first sends its range of cluster versions. The ranges must overlap, and the connection
//! uses the highest version in both.

use std::ops::RangeInclusive;
use std::time::Duration;

use braid_protocol::{ClusterVersion, NodeId};
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::Connection;
use crate::PeerMismatch;
use crate::catalog::{ClusterId, MemberList};
use crate::encoding::{decode_value, encode_value};
use crate::identity::history::Progress;

const HANDSHAKE_STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// An invalid proof holds its handshake permit for this long, which rate-limits guesses. It is
/// short so that many nodes with an outdated secret cannot exhaust the permits.
const FAILED_PROOF_DELAY: Duration = Duration::from_millis(100);

pub(crate) type Challenge = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ChannelKind {
    /// Heartbeats, votes and status broadcasts, which must never queue behind bulk data.
    Control,
    /// Log entries and router calls.
    Data,
    Snapshot,
    /// A single request from a joining node, to whichever member is at the dialed address.
    Join,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NodeIdentity {
    pub node: NodeId,
    pub is_edge: bool,
    pub disk_id: u64,
    /// A random value that changes at every process start.
    pub run_id: u64,
    pub address: String,
    /// The IDs in the node's peer list. Empty if it was started with `--join`.
    pub listed_nodes: Vec<NodeId>,
    pub zone: Option<String>,
    /// The highest cluster version that the node supports.
    pub max_version: ClusterVersion,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub identity: NodeIdentity,
    pub cluster: Option<(ClusterId, MemberList)>,
    /// The cluster version in the sender's catalog, if it has one.
    pub cluster_version: Option<ClusterVersion>,
    /// Set by the dialer: the node ID that it expects, and the kind of channel to open.
    pub dial_target: Option<(NodeId, ChannelKind)>,
    /// The highest progress that the sender has observed for each of the receiver's disks.
    pub observed_progress: Vec<Progress>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error("is unreachable: {0}")]
    Io(#[from] std::io::Error),
    #[error("does not respond")]
    NoResponse,
    #[error("has observed a later state of this node's data directory")]
    RolledBack,
    #[error(transparent)]
    Mismatch(#[from] PeerMismatch),
}

/// The first handshake message. Its layout must be the same in every protocol version.
#[derive(Serialize, Deserialize)]
pub(crate) struct HandshakeHeader {
    pub max_version: ClusterVersion,
    pub challenge: Challenge,
    pub min_version: ClusterVersion,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Proof {
    pub hello: Bytes,
    pub mac: Vec<u8>,
}

/// Sends this node's header, and returns the peer's if they have a version in common.
async fn exchange_headers(
    connection: &mut Connection,
    challenge: Challenge,
    versions: &RangeInclusive<ClusterVersion>,
) -> Result<HandshakeHeader, DialError> {
    let (min_version, max_version) = (*versions.start(), *versions.end());
    connection.send(&HandshakeHeader { max_version, challenge, min_version });
    let bytes = connection.receive_bytes(HANDSHAKE_STEP_TIMEOUT).await;
    let header = bytes
        .and_then(|it| decode_value::<HandshakeHeader>(&it).ok())
        .ok_or(DialError::NoResponse)?;
    if header.min_version > max_version || header.max_version < min_version {
        let remote = header.min_version..=header.max_version;
        return Err(PeerMismatch::Protocol { remote, local: versions.clone() }.into());
    }
    Ok(header)
}

/// Returns the local hello and the authenticated remote hello. Only the dialer passes a `target`.
pub(super) async fn run_handshake(
    connection: &mut Connection,
    secret: &str,
    versions: &RangeInclusive<ClusterVersion>,
    challenge: Challenge,
    target: Option<NodeId>,
    create_hello: impl Fn(NodeId) -> Hello,
) -> Result<(Hello, Hello), DialError> {
    let header = exchange_headers(connection, challenge, versions).await?;
    let is_dialer = target.is_some();
    let send_proof = |connection: &mut Connection, peer: NodeId| {
        let local = create_hello(peer);
        let hello = encode_value(&local);
        let tag =
            compute_mac(secret, is_dialer, [&challenge, &header.challenge], &hello).finalize();
        connection.send(&Some(Proof { hello, mac: tag.into_bytes().to_vec() }));
        local
    };
    let sent_hello = target.map(|peer| send_proof(connection, peer));
    let proof: Option<Proof> =
        connection.receive(HANDSHAKE_STEP_TIMEOUT).await.ok_or(DialError::NoResponse)?;
    let Some(proof) = proof.filter(|proof| {
        let expected =
            compute_mac(secret, !is_dialer, [&header.challenge, &challenge], &proof.hello);
        expected.verify_slice(&proof.mac).is_ok()
    }) else {
        if !is_dialer {
            tokio::time::sleep(FAILED_PROOF_DELAY).await;
            connection.send(&None::<Proof>);
        }
        return Err(PeerMismatch::Secret.into());
    };
    let remote: Hello = decode_value(&proof.hello)?;
    Ok((sent_hello.unwrap_or_else(|| send_proof(connection, remote.identity.node)), remote))
}

pub(crate) fn compute_mac(
    secret: &str,
    is_dialer: bool,
    challenges: [&Challenge; 2],
    hello: &[u8],
) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(secret.as_bytes())
        .expect("HMAC accepts a key of any length")
        .chain_update([u8::from(is_dialer)])
        .chain_update(challenges[0])
        .chain_update(challenges[1])
        .chain_update(hello)
}

pub(super) fn check_compatibility(local: &Hello, remote: &Hello) -> Result<(), PeerMismatch> {
    let (local_identity, remote_identity) = (&local.identity, &remote.identity);
    let is_wrong_node = |dialer: &Hello, acceptor: &NodeIdentity| {
        dialer.dial_target.is_some_and(|(expected_node, channel)| {
            channel != ChannelKind::Join && expected_node != acceptor.node
        })
    };
    if is_wrong_node(local, remote_identity) || is_wrong_node(remote, local_identity) {
        return Err(PeerMismatch::Node(remote_identity.node));
    }
    let has_removed = |hello: &Hello, other: &NodeIdentity| {
        !other.is_edge
            && hello
                .cluster
                .as_ref()
                .is_some_and(|(_, member_list)| member_list.removed.contains(&other.node))
    };
    let are_lists_compatible = match (&local.cluster, &remote.cluster) {
        (Some((local_cluster_id, _)), Some((remote_cluster_id, _)))
            if local_cluster_id != remote_cluster_id =>
        {
            return Err(PeerMismatch::Cluster);
        }
        _ if has_removed(remote, local_identity) => return Err(PeerMismatch::LocalNodeRemoved),
        _ if has_removed(local, remote_identity) => return Err(PeerMismatch::RemoteNodeRemoved),
        (Some(_), Some(_)) => true,
        (Some((_, member_list)), None) => {
            member_list.is_compatible_with(&remote_identity.listed_nodes)
        }
        (None, Some((_, member_list))) => {
            member_list.is_compatible_with(&local_identity.listed_nodes)
        }
        (None, None) => {
            local_identity.listed_nodes == remote_identity.listed_nodes
                || local_identity.listed_nodes.is_empty()
                || remote_identity.listed_nodes.is_empty()
        }
    };
    check_cluster_versions(local, remote)?;
    if are_lists_compatible || local_identity.is_edge || remote_identity.is_edge {
        return Ok(());
    }
    let get_members = |hello: &Hello| {
        hello
            .cluster
            .as_ref()
            .map_or(&hello.identity.listed_nodes, |(_, member_list)| &member_list.members)
            .clone()
    };
    Err(PeerMismatch::Members { remote: get_members(remote), local: get_members(local) })
}

/// Fails if either side's cluster version is above the other side's maximum. A version below the
/// minimum is accepted, because it may come from a stale catalog.
fn check_cluster_versions(local: &Hello, remote: &Hello) -> Result<(), PeerMismatch> {
    let find_unsupported_version = |hello: &Hello, other: &Hello| {
        let max_version = other.identity.max_version;
        hello.cluster_version.filter(|&version| version > max_version).zip(Some(max_version))
    };
    if let Some((version, max_version)) = find_unsupported_version(remote, local) {
        return Err(PeerMismatch::LocalNodeTooOld { version, max_version });
    }
    if let Some((version, max_version)) = find_unsupported_version(local, remote) {
        return Err(PeerMismatch::RemoteNodeTooOld { version, max_version });
    }
    Ok(())
}
