//! The values whose encodings `golden.txt` pins.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use braid_protocol::{
    Action, BatchName, ClusterVersion, LeaderContext, LogIndex, NodeId, Query, ShardId,
};
use braid_storage::RaftGroupId;
use bytes::Bytes;
use hmac::Mac;
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use openraft::{EntryPayload, Membership};

use crate::catalog::{
    Catalog, ClusterId, Decommission, Member, RecoveryFence, ReplicaMove, ReplicaSet,
};
use crate::encoding::encode_value;
use crate::identity::RaftId;
use crate::identity::history::Progress;
use crate::messages::append::{AppendHeader, AppendReply};
use crate::messages::entry::{EntryData, encode_entry};
use crate::messages::raft_types::{Entry, LogId, Vote};
use crate::messages::{FollowerVote, MaintenanceOperation, PeerRequest, ReplicaCall};
use crate::transport::handshake::{HandshakeHeader, Hello, Proof, compute_mac};
use crate::transport::status::{PeerStatus, StatusBroadcast};
use crate::transport::{ChannelKind, DiskLatency, NodeIdentity};
use crate::{CatalogChange, FetchRange, GroupRecovery, Permission, RecoveryPlan, User, UserChange};

type Sample = (String, Bytes);

pub(super) const VERSIONS: RangeInclusive<ClusterVersion> = ClusterVersion(4)..=ClusterVersion(5);
const GROUP: RaftGroupId = RaftGroupId::Shard(ShardId(3));
const RAFT_ID: RaftId = RaftId { node: NodeId(1), incarnation: 11 };
const PROGRESS: Progress =
    Progress { disk_id: 11, start_number: 2, start_nonce: 13, log_position: 4096 };

pub(super) fn encode_samples() -> Vec<Sample> {
    let mut samples = Vec::new();
    let records = [("catalog", create_catalog().encode().into()), ("status", encode_status())];
    let records = encode_handshake().into_iter().chain(records).chain(encode_log_entries());
    for (name, bytes) in records.chain(encode_append_replies()) {
        samples.push((name.to_owned(), bytes));
    }
    let requests = list_requests();
    samples.extend(requests.iter().map(|it| (format_request_name(it), encode_value(it))));
    samples
}

fn create_vote() -> Vote {
    Vote::new_committed(5, RAFT_ID)
}

fn create_log_id(index: u64) -> LogId {
    LogId::new(create_vote().leader_id, index)
}

fn create_user() -> User {
    User {
        is_enabled: true,
        accepts_any_password: false,
        salt: [1; 16],
        password_hashes: [[2; 32]].into(),
        permissions: [Permission::Read, Permission::Write, Permission::Admin].into(),
        readable_keys: [Bytes::from("r*")].into(),
        writable_keys: [Bytes::from("w*")].into(),
        channels: [Bytes::from("c*")].into(),
    }
}

pub(super) fn create_catalog() -> Catalog {
    let replica_set = ReplicaSet { nodes: vec![NodeId(1)], initial_members: [RAFT_ID].into() };
    let mut catalog = Catalog {
        cluster_version: ClusterVersion::V4,
        cluster_id: ClusterId(300),
        version: 7,
        members: [(NodeId(1), Member { disk_id: 11, address: "a:1".into() })].into(),
        homes: vec![ShardId(3)],
        groups: [(RaftGroupId::Catalog, replica_set.clone()), (GROUP, replica_set)].into(),
        membership: Default::default(),
    };
    let membership = &mut *catalog.membership;
    membership.zones.insert(NodeId(1), "east".into());
    membership.decommissions =
        [(NodeId(2), Decommission::Drain), (NodeId(3), Decommission::Remove)].into();
    membership.removed.insert(NodeId(4));
    membership.has_changed = true;
    membership.current_move =
        Some(ReplicaMove { group: GROUP, from: Some(NodeId(2)), to: Some(NodeId(1)) });
    membership.extension.users.insert("alice".into(), create_user());
    let fence = RecoveryFence { version: 6, plan_token: 21, survivors: vec![RAFT_ID] };
    membership.extension.fences.insert(GROUP, fence);
    catalog
}

fn encode_handshake() -> [(&'static str, Bytes); 4] {
    let (min_version, max_version) = VERSIONS.into_inner();
    let header = HandshakeHeader { max_version, challenge: [7; 32], min_version };
    let hello = encode_value(&Hello {
        identity: NodeIdentity {
            node: NodeId(1),
            is_edge: false,
            disk_id: 11,
            run_id: 12,
            address: "a:1".into(),
            listed_nodes: vec![NodeId(1), NodeId(2)],
            zone: Some("east".into()),
            max_version,
        },
        cluster: Some((ClusterId(300), create_catalog().to_member_list())),
        cluster_version: Some(min_version),
        dial_target: Some((NodeId(2), ChannelKind::Data)),
        observed_progress: vec![PROGRESS],
    });
    let mac = compute_mac("secret", true, [&[7; 32], &[8; 32]], &hello).finalize().into_bytes();
    let proof = Some(Proof { hello: hello.clone(), mac: mac.to_vec() });
    let channels =
        [ChannelKind::Control, ChannelKind::Data, ChannelKind::Snapshot, ChannelKind::Join];
    [
        ("handshake header", encode_value(&header)),
        ("handshake hello", hello),
        ("handshake proof", encode_value(&proof)),
        ("channel kinds", encode_value(&channels)),
    ]
}

fn encode_status() -> Bytes {
    let status = PeerStatus {
        catalog_version: Some((ClusterId(300), 7)),
        replicas: BTreeMap::from([(GROUP, 11)]),
        leader_terms: BTreeMap::from([(GROUP, 5)]),
        can_lead: true,
        is_disk_full: false,
        is_damaged: false,
        is_voter: true,
        disk_latency: DiskLatency { max_ticks: 9, is_stalled: true, is_slow: false },
        completed_move: Some((GROUP, 6)),
        edge_max_version: Some(ClusterVersion::V4),
    };
    encode_value(&StatusBroadcast { status, wall_ms: 1000, progress: Some(PROGRESS) })
}

fn create_action_entry() -> Entry {
    let rule_version = ClusterVersion::V4.rule_version();
    let leader_context =
        LeaderContext { wall_ms: 1000, elapsed_ms: 2000, is_disk_full: true, rule_version };
    let data = EntryData::new(leader_context, encode_value(&Action::Tick), Vec::new());
    Entry { log_id: create_log_id(20), payload: EntryPayload::Normal(data) }
}

fn encode_log_entries() -> [(&'static str, Bytes); 3] {
    let membership = Membership::new_with_defaults(vec![BTreeSet::from([RAFT_ID])], []);
    let encode_payload = |payload| encode_entry(Entry { log_id: create_log_id(20), payload }).data;
    [
        ("log entry Blank", encode_payload(EntryPayload::Blank)),
        ("log entry Action", encode_entry(create_action_entry()).data),
        ("log entry Membership", encode_payload(EntryPayload::Membership(membership))),
    ]
}

fn encode_append_replies() -> [(&'static str, Bytes); 3] {
    let conflict = AppendReply::Conflict(create_log_id(20), Some(vec![create_log_id(19)]));
    [
        ("append reply Matched", encode_value(&AppendReply::Matched(Some(create_log_id(20))))),
        ("append reply Conflict", encode_value(&conflict)),
        ("append reply HigherVote", encode_value(&AppendReply::HigherVote(create_vote()))),
    ]
}

fn list_replica_calls() -> Vec<ReplicaCall> {
    let (vote, last_log_id) = (create_vote(), Some(create_log_id(19)));
    let append = AppendEntriesRequest {
        vote,
        prev_log_id: last_log_id,
        entries: vec![create_action_entry()],
        leader_commit: Some(create_log_id(18)),
    };
    let batch = BatchName { shard: ShardId(3), index: LogIndex(20), ordinal: 1 };
    vec![
        ReplicaCall::Append(AppendHeader::new(append, true).0),
        ReplicaCall::Vote(VoteRequest::new(vote, last_log_id)),
        ReplicaCall::PreVote(VoteRequest::new(vote, last_log_id)),
        ReplicaCall::TransferLeader(TransferLeaderRequest::new(vote, RAFT_ID, last_log_id)),
        ReplicaCall::Propose,
        ReplicaCall::Query(Arc::new(Query::NeedsTick), Some(FollowerVote { id: RAFT_ID, vote })),
        ReplicaCall::Changes(LogIndex(20)),
        ReplicaCall::Fetch(vec![FetchRange { batch, positions: 2..9 }]),
        ReplicaCall::ReplicationLag,
    ]
}

fn list_catalog_changes() -> Vec<CatalogChange> {
    let group_recovery = GroupRecovery {
        group: GROUP,
        last_write_unix_ms: Some(1000),
        survivors: vec![RAFT_ID],
        lost_replicas: vec![RaftId { node: NodeId(2), incarnation: 12 }],
    };
    let user_change = UserChange { name: "alice".into(), old: None, new: Some(create_user()) };
    let (node, address) = (NodeId(2), "b:2".to_owned());
    vec![
        CatalogChange::Join {
            node: Some(node),
            disk_id: 12,
            address,
            supported_versions: VERSIONS,
        },
        CatalogChange::Drain(node),
        CatalogChange::Remove(node),
        CatalogChange::CancelDecommission(node),
        CatalogChange::User(Box::new(user_change)),
        CatalogChange::Recover(Box::new(RecoveryPlan { groups: vec![group_recovery], token: 21 })),
    ]
}

fn list_requests() -> Vec<PeerRequest> {
    let operations = [
        MaintenanceOperation::ReadDigest(LogIndex(20)),
        MaintenanceOperation::Replace,
        MaintenanceOperation::Report,
        MaintenanceOperation::Rebuild(Some(create_catalog().encode())),
    ];
    let mut requests = vec![
        PeerRequest::Catalog,
        PeerRequest::Replica(GROUP, RAFT_ID, ReplicaCall::Propose),
        PeerRequest::Relay,
        PeerRequest::CatalogVersion,
        PeerRequest::Addresses,
    ];
    requests.extend(list_replica_calls().into_iter().map(|call| PeerRequest::Group(GROUP, call)));
    requests.extend(list_catalog_changes().into_iter().map(PeerRequest::ChangeCatalog));
    requests.extend(operations.map(|it| PeerRequest::Maintenance(GROUP, RAFT_ID, it)));
    requests
}

/// The matches are exhaustive, so that a new variant fails to compile here. Add a sample for it.
fn format_request_name(request: &PeerRequest) -> String {
    let name = match request {
        PeerRequest::Catalog => "Catalog",
        PeerRequest::Group(_, call) => match call {
            ReplicaCall::Append(_) => "Group Append",
            ReplicaCall::Vote(_) => "Group Vote",
            ReplicaCall::PreVote(_) => "Group PreVote",
            ReplicaCall::TransferLeader(_) => "Group TransferLeader",
            ReplicaCall::Propose => "Group Propose",
            ReplicaCall::Query(..) => "Group Query",
            ReplicaCall::Changes(_) => "Group Changes",
            ReplicaCall::Fetch(_) => "Group Fetch",
            ReplicaCall::ReplicationLag => "Group ReplicationLag",
        },
        PeerRequest::Replica(..) => "Replica",
        PeerRequest::Relay => "Relay",
        PeerRequest::ChangeCatalog(change) => match change {
            CatalogChange::Join { .. } => "ChangeCatalog Join",
            CatalogChange::Drain(_) => "ChangeCatalog Drain",
            CatalogChange::Remove(_) => "ChangeCatalog Remove",
            CatalogChange::CancelDecommission(_) => "ChangeCatalog CancelDecommission",
            CatalogChange::User(_) => "ChangeCatalog User",
            CatalogChange::Recover(_) => "ChangeCatalog Recover",
        },
        PeerRequest::CatalogVersion => "CatalogVersion",
        PeerRequest::Maintenance(_, _, operation) => match operation {
            MaintenanceOperation::ReadDigest(_) => "Maintenance ReadDigest",
            MaintenanceOperation::Replace => "Maintenance Replace",
            MaintenanceOperation::Report => "Maintenance Report",
            MaintenanceOperation::Rebuild(_) => "Maintenance Rebuild",
        },
        PeerRequest::Addresses => "Addresses",
    };
    format!("request {name}")
}
