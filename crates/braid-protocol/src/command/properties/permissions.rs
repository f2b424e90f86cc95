//! The permissions that a command requires, for the user and for each key.

use super::CommandKeys;
use crate::{Key, Permission};

/// The permissions required for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KeyPermissions {
    None,
    Read,
    Write,
    ReadWrite,
}

impl KeyPermissions {
    #[inline]
    fn as_slice(self) -> &'static [Permission] {
        match self {
            Self::None => &[],
            Self::Read => &[Permission::Read],
            Self::Write => &[Permission::Write],
            Self::ReadWrite => &[Permission::Write, Permission::Read],
        }
    }

    #[inline]
    fn combine_with(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, only) | (only, Self::None) => only,
            (Self::Read, Self::Read) | (Self::Write, Self::Write) => self,
            (Self::Read, Self::Write)
            | (Self::Write, Self::Read)
            | (Self::ReadWrite, _)
            | (_, Self::ReadWrite) => Self::ReadWrite,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RequiredPermissions {
    user: Option<Permission>,
    first_key: KeyPermissions,
    other_keys: KeyPermissions,
}

impl RequiredPermissions {
    #[inline]
    pub fn for_user(permission: Permission) -> Self {
        Self { user: Some(permission), ..Self::for_all_keys(KeyPermissions::None) }
    }

    #[inline]
    pub fn for_all_keys(permissions: KeyPermissions) -> Self {
        Self { user: None, first_key: permissions, other_keys: permissions }
    }

    #[inline]
    pub fn for_source(source: KeyPermissions) -> Self {
        Self { user: None, first_key: source, other_keys: KeyPermissions::Write }
    }

    #[inline]
    pub fn combine_with(self, other: Self) -> Self {
        Self {
            user: self.user.max(other.user),
            first_key: self.first_key.combine_with(other.first_key),
            other_keys: self.other_keys.combine_with(other.other_keys),
        }
    }

    #[inline]
    pub fn iter_for_keys(
        self,
        keys: CommandKeys<'_>,
    ) -> impl Iterator<Item = (Permission, Option<&Key>)> {
        let for_keys = keys.iter().enumerate().flat_map(move |(index, key)| {
            let permissions = if index == 0 { self.first_key } else { self.other_keys };
            permissions.as_slice().iter().map(move |&permission| (permission, Some(key)))
        });
        self.user.map(|permission| (permission, None)).into_iter().chain(for_keys)
    }
}
