//! The handle on a cluster, and its unary calls.

use std::sync::Arc;

use braid_api::v1::*;
use tonic::Code;

use crate::node_pool::NodePool;
use crate::{Error, Options};

/// The maximum number of items in one page of a listing.
const MAX_PAGE_ITEMS: u32 = 1000;

/// Makes a unary call, with failover to the other nodes.
macro_rules! call {
    ($client:expr, $kind:ident, $method:ident, $request:expr) => {{
        let request = &$request;
        let attempt = |mut stub: $crate::node_pool::Stub| async move {
            stub.$method(Clone::clone(request)).await
        };
        let outcome =
            $client.nodes.call_with_failover($crate::node_pool::CallKind::$kind, attempt).await;
        outcome.map(|(response, _)| response.into_inner())
    }};
}
pub(crate) use call;

/// A handle on a cluster. Cheap to clone. It requires a Tokio runtime.
#[derive(Clone)]
pub struct Client {
    pub(crate) nodes: Arc<NodePool>,
}

impl Client {
    /// Connects to the first reachable of `addresses`, which are the `--http` addresses of nodes or
    /// edges as `HOST:PORT`. Later calls fail over to the next address when a node fails. Returns
    /// an error without retrying if no address is reachable.
    pub async fn connect(
        addresses: impl IntoIterator<Item = impl ToString>,
        options: Options,
    ) -> Result<Self, Error> {
        let addresses = addresses.into_iter().map(|address| address.to_string()).collect();
        Ok(Self { nodes: Arc::new(NodePool::connect(addresses, &options).await?) })
    }

    /// Reads one page of a stream's entries.
    pub async fn range(&self, request: RangeRequest) -> Result<RangeResponse, Error> {
        call!(self, Read, range, request)
    }

    /// Creates `group`, starting after the ID `after`, or at the end of the stream if that is
    /// `None`. An existing group is not changed.
    pub async fn ensure_group(
        &self,
        stream: &str,
        group: &str,
        after: Option<&str>,
    ) -> Result<(), Error> {
        let after = after.unwrap_or_default().into();
        let request = &CreateGroupRequest { stream: stream.into(), group: group.into(), after };
        let creation = self.nodes.call_with_failover(
            crate::node_pool::CallKind::Write,
            |mut stub| async move {
                match stub.create_group(request.clone()).await {
                    Err(status) if status.code() != Code::AlreadyExists => Err(status),
                    _ => Ok(()),
                }
            },
        );
        creation.await.map(drop)
    }

    pub async fn stream(&self, stream: &str) -> Result<Stream, Error> {
        call!(self, Read, get_stream, GetStreamRequest { stream: stream.into() })
    }

    /// Lists the streams that match the glob `pattern` and the caller may read, sorted by name.
    pub async fn streams(&self, pattern: &str) -> Result<Vec<Stream>, Error> {
        let mut request =
            ListStreamsRequest { pattern: pattern.into(), count: MAX_PAGE_ITEMS, cursor: 0 };
        let mut items = Vec::new();
        loop {
            let page = call!(self, Read, list_streams, request)?;
            items.extend(page.streams);
            request.cursor = page.next;
            if page.next == 0 {
                items.sort_by(|left, right| left.name.cmp(&right.name));
                return Ok(items);
            }
        }
    }

    /// Lists the stream's consumer groups, sorted by name.
    pub async fn groups(&self, stream: &str) -> Result<Vec<Group>, Error> {
        let mut request =
            ListGroupsRequest { stream: stream.into(), count: MAX_PAGE_ITEMS, cursor: None };
        let mut items = Vec::new();
        loop {
            let page = call!(self, Read, list_groups, request)?;
            items.extend(page.groups);
            request.cursor = page.next;
            if request.cursor.is_none() {
                return Ok(items);
            }
        }
    }

    pub async fn stream_settings(&self, stream: &str) -> Result<StreamSettings, Error> {
        call!(self, Read, get_stream_settings, GetStreamSettingsRequest { stream: stream.into() })
    }

    /// Applies the `Some` fields of `changes`, and returns all settings. Creates a missing stream.
    pub async fn update_stream(
        &self,
        stream: &str,
        changes: StreamSettings,
    ) -> Result<StreamSettings, Error> {
        let request =
            UpdateStreamSettingsRequest { stream: stream.into(), settings: Some(changes) };
        call!(self, Write, update_stream_settings, request)
    }

    pub async fn group_settings(&self, stream: &str, group: &str) -> Result<GroupSettings, Error> {
        let request = GetGroupSettingsRequest { stream: stream.into(), group: group.into() };
        call!(self, Read, get_group_settings, request)
    }

    /// Applies the `Some` fields of `changes`, and returns all settings.
    pub async fn update_group(
        &self,
        stream: &str,
        group: &str,
        changes: GroupSettings,
    ) -> Result<GroupSettings, Error> {
        let (stream, group, settings) = (stream.into(), group.into(), Some(changes));
        let request = UpdateGroupSettingsRequest { stream, group, settings };
        call!(self, Write, update_group_settings, request)
    }

    /// Returns the cluster's nodes and shards, as reported by the current node.
    pub async fn cluster(&self) -> Result<Cluster, Error> {
        call!(self, Read, get_cluster, GetClusterRequest {})
    }
}
