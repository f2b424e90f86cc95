//! The properties of each operation on a stream, a consumer group, a key, a list or a sorted set.

use bytes::Bytes;

use super::CommandAccess::{Poll, Pop, Read, Remove, Write};
use super::{CommandProperties as Properties, DiskUsage, ReplySize};
use crate::Key;
use crate::command::{GroupOp, KeyOp, ListOp, SetReplyFormat, SortedOp, StreamOp, Ttl};

impl StreamOp {
    #[inline]
    pub(super) fn get_properties<'a>(&self, key: &'a Key) -> Properties<'a> {
        let describe = |access| Properties::for_key(access, key);
        match self {
            Self::Len
            | Self::Tail(_)
            | Self::Overview
            | Self::GroupOverviews { .. }
            | Self::Count { .. } => describe(Read),
            Self::Range { count, .. } => {
                describe(Read).with_reply_size(ReplySize::Entries { count: *count })
            }
            Self::Info | Self::FullInfo { .. } | Self::Groups => {
                describe(Read).with_reply_size(ReplySize::StreamState)
            }
            Self::Delete(_) | Self::DeleteEach { .. } | Self::Trim(_) => {
                describe(Remove).with_blind_write()
            }
            Self::SetId(_) | Self::SetIdempotency { .. } | Self::SetIdempotencyCounts { .. } => {
                describe(Write)
            }
            Self::RecordIdempotency { .. } => describe(Write).with_added_data(),
            Self::OpenProducer(_) => describe(Write).with_blind_write().with_added_data(),
            Self::Settings(changes) if changes.is_empty() => describe(Read),
            // On an existing stream, setting `MAX-AGE` or `MAX-BYTES` can free space.
            Self::Settings(_) => Properties {
                disk_usage: DiskUsage::IfStreamMissing(key),
                can_change_layout: true,
                ..describe(Write)
            },
        }
    }
}

impl GroupOp {
    #[inline]
    pub(super) fn get_properties<'a>(&self, key: &'a Key, group: &'a Bytes) -> Properties<'a> {
        let describe = |access| Properties::for_key(access, key);
        // `FORCE` creates pending entries.
        let describe_forced = |access, is_forced| match is_forced {
            true => describe(access).with_added_data(),
            false => describe(access),
        };
        match self {
            Self::PendingSummary | Self::Deliveries { .. } | Self::Overview => describe(Read),
            Self::Pending(_) | Self::Consumers => {
                describe(Read).with_reply_size(ReplySize::StreamState)
            }
            Self::Policy(changes) if changes.is_empty() => describe(Read),
            Self::Claim(claim) => {
                describe_forced(Poll, claim.force).with_reply_size(ReplySize::StreamState)
            }
            Self::AutoClaim(_) => describe(Poll).with_reply_size(ReplySize::StreamState),
            // A consumer that creates its group on startup must get `BUSYGROUP` so that it can read.
            Self::Create { .. } => Properties {
                disk_usage: DiskUsage::IfGroupMissing { key, group },
                ..describe(Write).with_blind_write()
            },
            Self::SetId { .. } | Self::Policy(_) => describe(Write),
            Self::CreateConsumer(_) | Self::SetSeen { .. } => describe(Write).with_added_data(),
            Self::Destroy | Self::DeleteConsumer(_) | Self::Ack(_) | Self::AckDelete { .. } => {
                describe(Remove)
            }
            Self::Nack(nack) => describe_forced(Remove, nack.force),
        }
    }
}

impl KeyOp {
    #[inline]
    pub(super) fn get_properties<'a>(&self, key: &'a Key) -> Properties<'a> {
        let describe = |access| Properties::for_key(access, key);
        match self {
            Self::Type | Self::TimeToLive(_) | Self::ExpireTime(_) | Self::MemoryUsage => {
                describe(Read)
            }
            Self::Get { ttl: Ttl::Keep } => describe(Read).with_reply_size(ReplySize::Values),
            Self::Get { ttl: Ttl::Clear | Ttl::Set(_) } => {
                describe(Write).with_reply_size(ReplySize::Values)
            }
            Self::GetDelete => describe(Remove).with_reply_size(ReplySize::Values),
            Self::Expire { .. } | Self::Persist => describe(Write).with_blind_write(),
            Self::Set(set) => match set.reply_format {
                SetReplyFormat::Previous => {
                    describe(Write).with_added_data().with_reply_size(ReplySize::Values)
                }
                SetReplyFormat::Status | SetReplyFormat::Flag => {
                    describe(Write).with_blind_write().with_added_data()
                }
            },
            Self::Increment(_) => describe(Write).with_added_data(),
        }
    }
}

impl ListOp {
    #[inline]
    pub(super) fn get_properties<'a>(&self, key: &'a Key) -> Properties<'a> {
        let describe = |access| Properties::for_key(access, key);
        match self {
            Self::Len | Self::Index(_) | Self::Find(_) => describe(Read),
            Self::Range { .. } => describe(Read).with_reply_size(ReplySize::Values),
            Self::Pop { count: None | Some(0 | 1), .. } => describe(Pop),
            Self::Pop { count: Some(2..), .. } => describe(Pop).with_reply_size(ReplySize::Values),
            Self::Push { .. } => describe(Write).with_blind_write().with_added_data(),
            Self::Set { .. } | Self::Insert { .. } => describe(Write).with_added_data(),
            Self::Remove { .. } => describe(Remove),
            Self::Trim { .. } => describe(Remove).with_blind_write(),
        }
    }
}

impl SortedOp {
    #[inline]
    pub(super) fn get_properties<'a>(&self, key: &'a Key) -> Properties<'a> {
        let describe = |access| Properties::for_key(access, key);
        match self {
            Self::Len | Self::Score(_) | Self::Scores(_) | Self::Count(_) | Self::Rank { .. } => {
                describe(Read)
            }
            Self::Range { .. } => describe(Read).with_reply_size(ReplySize::Values),
            Self::Pop { count: None | Some(0 | 1), .. } => describe(Pop),
            Self::Pop { count: Some(2..), .. } => describe(Pop).with_reply_size(ReplySize::Values),
            Self::Add { options, .. } if options.is_increment => describe(Write).with_added_data(),
            Self::Add { .. } => describe(Write).with_blind_write().with_added_data(),
            Self::Remove(_) => describe(Remove).with_blind_write(),
            Self::RemoveRange(_) => describe(Remove),
        }
    }
}
