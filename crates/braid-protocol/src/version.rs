//! The cluster version, which decides the commands, records and messages that nodes may use.
//!
//! The catalog raises it once every member supports the next one, so nodes can upgrade in turn.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::RuleVersion;

/// A version of the peer protocol and of the stored formats. It never decreases in a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClusterVersion(pub u32);

impl ClusterVersion {
    /// Braid 0.2.0, which is the first release with rolling upgrades.
    pub const V4: Self = Self(4);
    /// Exists only in the build that the rolling upgrade test upgrades to.
    #[cfg(feature = "next-version")]
    pub const NEXT: Self = Self(5);

    /// The oldest version that this build can run under.
    pub const MIN: Self = Self::V4;
    /// The newest version that this build supports.
    #[cfg(not(feature = "next-version"))]
    pub const MAX: Self = Self::V4;
    #[cfg(feature = "next-version")]
    pub const MAX: Self = Self::NEXT;

    /// Returns the rules that a leader attaches to log entries while the cluster has this version.
    /// A follower of an older release could not apply the rules of the leader's own build.
    pub const fn rule_version(self) -> RuleVersion {
        // `V4`, the oldest version that this build runs under, has the newest rules.
        RuleVersion::V2
    }
}

impl fmt::Display for ClusterVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
