//! Why a login or an access was denied.

use std::sync::Arc;

use braid_cluster::Permission;
use bytes::Bytes;

/// Why a principal was denied access. Nothing was applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccessError {
    #[error("user {0} lacks the {permission} permission", permission = get_permission_name(*.1))]
    MissingPermission(Arc<str>, Permission),
    #[error("user {0} may not {action} the key '{key}'", action = get_permission_name(*.1), key = escape_name(.2))]
    KeyDenied(Arc<str>, Permission, Bytes),
    #[error("user {0} may not access the channel '{channel}'", channel = escape_name(.1))]
    ChannelDenied(Arc<str>, Bytes),
    #[error("user {0} has been changed or removed; log in again")]
    Revoked(Arc<str>),
    #[error("a token permits only reads of the streams in its scope")]
    TokenReadOnly,
    #[error("the stream is outside the token scope")]
    OutsideTokenScope,
    #[error("the token issuer no longer has permission to read this stream")]
    IssuerDenied,
}

fn get_permission_name(permission: Permission) -> &'static str {
    match permission {
        Permission::Read => "read",
        Permission::Write => "write",
        Permission::Admin => "admin",
    }
}

fn escape_name(name: &[u8]) -> impl std::fmt::Display {
    name[..name.len().min(128)].escape_ascii()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    #[error("invalid username-password pair or user is disabled.")]
    InvalidCredentials,
    #[error("password verification is temporarily unavailable on this node; try again")]
    Busy,
    #[error("too many failed logins for this user from this address; try again")]
    Throttled,
    #[error(
        "this node cannot reach the catalog, so it accepts only the default user; try another node"
    )]
    CatalogUnreachable,
    #[error("the token issuer was deleted or disabled, or lost the admin permission")]
    TokenRevoked,
}
