//! Chooses the address at which to dial a peer.
//!
//! A peer's primary address is its entry in the peer list, or else in the catalog. Any other
//! address reported for it is a fallback, which is tried after the primary fails. The handshake
//! verifies the peer's identity, so a wrong address only adds latency.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;

use braid_protocol::NodeId;

use super::table::PeerEntry;
use super::{DialError, Peers};
use crate::PeerMismatch;

/// One address each from the catalog, the peer's handshake, a contact and another peer.
const MAX_FALLBACKS: usize = 4;

#[derive(Default)]
pub(super) struct FallbackAddresses {
    /// Newest first.
    addresses: VecDeque<String>,
    /// The fallback that is dialed instead of the primary address, until a dial fails.
    selected: Option<String>,
}

impl PeerEntry {
    /// The peer list takes precedence, since it may name a proxy or another network interface.
    pub(super) fn set_address(&mut self, listed: Option<&str>, advertised: &str) {
        let primary = listed.unwrap_or(advertised);
        if self.address != primary {
            primary.clone_into(&mut self.address);
            self.fallbacks.addresses.retain(|address| address != primary);
            self.fallbacks.selected = None;
        }
        self.add_fallback(advertised);
    }

    fn add_fallback(&mut self, address: &str) {
        let addresses = &mut self.fallbacks.addresses;
        if address != self.address && !addresses.iter().any(|known| known == address) {
            addresses.truncate(MAX_FALLBACKS - 1);
            addresses.push_front(address.to_owned());
        }
    }

    fn get_dial_address(&self) -> &str {
        self.fallbacks.selected.as_ref().unwrap_or(&self.address)
    }

    /// Cycles through the fallbacks and back to the primary address.
    fn select_next_address(&mut self) {
        let FallbackAddresses { addresses, selected } = &mut self.fallbacks;
        let index = addresses.iter().position(|address| Some(address) == selected.as_ref());
        *selected = addresses.get(index.map_or(0, |index| index + 1)).cloned();
    }
}

impl Peers {
    pub fn add_fallback_address(&self, node: NodeId, address: &str) {
        if let Some(peer) = self.table.write().get_mut(&node) {
            peer.add_fallback(address);
        }
    }

    pub fn get_dial_address(&self, node: NodeId) -> Option<String> {
        self.table.read().get(&node).map(|peer| peer.get_dial_address().to_owned())
    }

    /// Lists the address that each connected peer advertised in its handshake.
    pub fn list_advertised_addresses(&self) -> BTreeMap<NodeId, String> {
        let nodes = self.list_addresses().into_keys();
        nodes
            .filter_map(|node| self.inspect_node(node, |peer, _| (node, peer.address.clone())))
            .collect()
    }

    /// Records that `node` responded at `address`, which makes its other fallbacks obsolete.
    pub(super) fn record_dial_success(&self, node: NodeId, address: &str) {
        if let Some(peer) = self.table.write().get_mut(&node) {
            peer.fallbacks.addresses.retain(|fallback| fallback == address);
        }
        self.record_dial_result(node, None);
    }

    /// Records that dialing `node` at `address` failed, and selects the address for the next dial.
    /// Returns whether that is a fallback, which needs no backoff.
    pub(super) fn record_dial_failure(
        &self,
        node: NodeId,
        address: &str,
        error: DialError,
    ) -> bool {
        let mut table = self.table.write();
        let Some(peer) = table.get_mut(&node) else { return false };
        let is_primary = peer.address == address;
        // An address in the peer list may be a proxy, so keep it while it accepts connections.
        let is_pinned = is_primary
            && self.listed_addresses.contains_key(&node)
            && is_failure_after_accept(&error);
        // An edge dials two channels. Only the first failure at `address` advances the selection.
        if !is_pinned && peer.get_dial_address() == address {
            peer.select_next_address();
        }
        let has_fallback = peer.fallbacks.selected.is_some();
        drop(table);
        match error {
            DialError::Mismatch(
                PeerMismatch::LocalNodeRemoved | PeerMismatch::LocalNodeTooOld { .. },
            ) => self.record_dial_result(node, Some(error)),
            _ if is_primary => self.record_dial_result(node, Some(error)),
            // A mismatch at a fallback is not a configuration error, and must not stop this node.
            _ if !self.is_unreachable(node) => {
                self.record_dial_result(node, Some(DialError::NoResponse))
            }
            _ => {}
        }
        has_fallback
    }
}

/// Whether the connection was accepted, and then closed or timed out before the handshake ended.
fn is_failure_after_accept(error: &DialError) -> bool {
    match error {
        DialError::NoResponse => true,
        DialError::Io(cause) => cause.kind() == ErrorKind::ConnectionAborted,
        DialError::Mismatch(_) | DialError::RolledBack => false,
    }
}
