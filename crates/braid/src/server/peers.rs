//! Parses `--peers`. Host names stay unresolved: a peer may not exist yet, or may change its IP.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use braid_protocol::NodeId;

#[derive(Clone)]
pub struct Peers(pub BTreeMap<NodeId, String>);

impl FromStr for Peers {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut peers = BTreeMap::new();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (id, address) = parse_entry(entry).with_context(|| {
                format!("{entry:?} is not ID=HOST:PORT, such as 1=127.0.0.1:6381")
            })?;
            ensure!(peers.insert(id, address.to_owned()).is_none(), "node {id} is listed twice");
        }
        ensure!(!peers.is_empty(), "the peer list is empty");
        Ok(Self(peers))
    }
}

fn parse_entry(entry: &str) -> Option<(NodeId, &str)> {
    let (id, address) = entry.split_once('=')?;
    Some((NodeId(id.trim().parse().ok().filter(|&id| id > 0)?), address.trim()))
}
