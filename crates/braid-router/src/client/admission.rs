//! The checks that every front end's requests pass before anything is sent to a shard: key length,
//! permissions and cluster version.

use braid_cluster::Permission;
use braid_protocol::{ClusterVersion, CommandError, CommandProperties, Key};

use super::Client;
use crate::error::Error;
use crate::request::Request;

const MAX_KEY_BYTES: usize = 64 << 10;

impl Client {
    #[inline]
    pub(super) fn admit_request(&self, request: &Request) -> Result<(), Error> {
        match request {
            Request::Append(append) => {
                check_key_length(&append.key)?;
                match self.caller.0.is_default_user() {
                    true => Ok(()),
                    false => self.caller.require_key_access(Permission::Write, &append.key),
                }
            }
            Request::Command(command) => {
                let properties = command.properties();
                properties.length_limited_keys.iter().try_for_each(check_key_length)?;
                self.admit_command(&properties)
            }
        }
    }

    /// Checks the caller's permissions, and that every node supports the command.
    #[inline]
    pub(super) fn admit_command(&self, properties: &CommandProperties<'_>) -> Result<(), Error> {
        if !self.caller.0.is_default_user() {
            self.caller.0.authorize_command(properties)?;
        }
        let get_cluster_version = || self.shard_clients().shards().cluster_version();
        Ok(check_min_version(properties.min_version, get_cluster_version)?)
    }

    /// Whether the reply to `request` lists key names, which must be filtered for the caller.
    pub(super) fn needs_key_filter(&self, request: &Request) -> bool {
        !self.caller.0.is_default_user()
            && matches!(request, Request::Command(command) if command.properties().lists_key_names)
    }
}

#[inline]
fn check_key_length(key: &Key) -> Result<(), CommandError> {
    match key.name.len() <= MAX_KEY_BYTES {
        true => Ok(()),
        false => Err(CommandError::from_message(format!(
            "a key may be at most {} KiB",
            MAX_KEY_BYTES >> 10
        ))),
    }
}

/// A node runs only in a cluster of at least [`ClusterVersion::MIN`], so most commands cost one
/// comparison. The cluster version never decreases, so an admitted command stays valid.
#[inline]
fn check_min_version(
    min_version: ClusterVersion,
    get_cluster_version: impl FnOnce() -> ClusterVersion,
) -> Result<(), CommandError> {
    if min_version <= ClusterVersion::MIN {
        return Ok(());
    }
    let cluster_version = get_cluster_version();
    match min_version <= cluster_version {
        true => Ok(()),
        false => Err(CommandError::from_message(format!(
            "this command requires cluster version {min_version}, but the cluster is at version \
             {cluster_version}; every node must be upgraded first"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEWER_VERSION: ClusterVersion = ClusterVersion(ClusterVersion::MIN.0 + 1);

    #[test]
    fn newer_command_is_rejected_until_cluster_version_rises() {
        let error = check_min_version(NEWER_VERSION, || ClusterVersion::MIN).unwrap_err();
        let expected_message = format!(
            "this command requires cluster version {NEWER_VERSION}, but the cluster is at version \
             {}; every node must be upgraded first",
            ClusterVersion::MIN
        );
        assert_eq!(error, CommandError::from_message(expected_message));
        assert_eq!(check_min_version(NEWER_VERSION, || NEWER_VERSION), Ok(()));
    }

    #[test]
    fn ordinary_command_does_not_read_cluster_version() {
        let get_cluster_version = || panic!("the cluster version was read");
        assert_eq!(check_min_version(ClusterVersion::MIN, get_cluster_version), Ok(()));
    }
}
