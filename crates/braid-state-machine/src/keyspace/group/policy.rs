//! `BRAID.GROUP`: stores and validates a consumer group's policy.

use braid_protocol::command::GroupSetting;
use braid_protocol::{Key, Reply};
use serde::{Deserialize, Serialize};

use super::ConsumerGroup;
use super::ordered::OrderProgress;
use crate::context::{Context, ExecutionError};
use crate::keyspace::build_error;
use crate::keyspace::stream::Stream;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Policy {
    /// The stream's key. Set when the row is loaded, because a stream can be renamed.
    #[serde(skip)]
    pub key: Key,
    pub rules: Rules,
    pub order_progress: OrderProgress,
    /// The deadlines of the group's next timer and of its next consumer expiry check.
    pub timer_due_ms: Option<i64>,
    pub expiry_check_due_ms: i64,
    /// Whether dead letters may exist, and whether their route is registered for the shard leader.
    pub has_dead_letters: bool,
    pub is_route_registered: bool,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Rules {
    pub is_ordered: bool,
    pub ack_timeout_ms: Option<u64>,
    pub max_deliveries: Option<u64>,
    pub dead_letter: Option<Key>,
    pub consumer_expiry_ms: Option<u64>,
}

impl ConsumerGroup {
    pub fn is_ordered(&self) -> bool {
        self.rules().is_some_and(|rules| rules.is_ordered)
    }

    pub fn dead_letter_key(&self) -> Option<&Key> {
        self.rules()?.dead_letter.as_ref()
    }

    pub(super) fn rules(&self) -> Option<&Rules> {
        self.policy.as_ref().map(|policy| &policy.rules)
    }

    /// Returns the policy, inserting the default if the group has none.
    pub(super) fn policy_mut(&mut self) -> &mut Policy {
        self.policy.get_or_insert_default()
    }

    pub(super) fn build_settings_reply(&self) -> Reply {
        let rules = self.rules().cloned().unwrap_or_default();
        Reply::Policy(vec![
            GroupSetting::Ordered(rules.is_ordered),
            GroupSetting::AckTimeoutMs(rules.ack_timeout_ms),
            GroupSetting::MaxDeliveries(rules.max_deliveries),
            GroupSetting::DeadLetter(rules.dead_letter),
            GroupSetting::ConsumerExpiryMs(rules.consumer_expiry_ms),
        ])
    }

    pub(super) fn update_policy(
        &mut self,
        cx: &mut Context<'_>,
        stream: &Stream<'_>,
        changes: &[GroupSetting],
    ) -> Result<(), ExecutionError> {
        let previous_rules = self.rules().cloned().unwrap_or_default();
        let rules = changes.iter().fold(previous_rules.clone(), Rules::with_setting);
        rules.validate(stream)?;
        if rules == previous_rules {
            return Ok(());
        }
        let policy = self.policy_mut();
        (policy.key, policy.rules) = (stream.key.clone(), rules);
        (policy.expiry_check_due_ms, policy.is_route_registered) = (0, false);
        match (previous_rules.is_ordered, self.is_ordered()) {
            (false, true) => self.rebuild_ordering(cx, &stream.header)?,
            (true, false) => self.disable_ordering(cx)?,
            _ => {}
        }
        self.recheck_dead_letters(cx)?;
        cx.notify_readers(stream.key);
        Ok(())
    }
}

impl Rules {
    fn with_setting(mut self, change: &GroupSetting) -> Self {
        match change {
            GroupSetting::Ordered(is_ordered) => self.is_ordered = *is_ordered,
            GroupSetting::AckTimeoutMs(ms) => self.ack_timeout_ms = *ms,
            GroupSetting::MaxDeliveries(count) => self.max_deliveries = *count,
            GroupSetting::DeadLetter(key) => self.dead_letter.clone_from(key),
            GroupSetting::ConsumerExpiryMs(ms) => self.consumer_expiry_ms = *ms,
        }
        self
    }

    fn validate(&self, stream: &Stream<'_>) -> Result<(), ExecutionError> {
        Err(build_error(if self.is_ordered && stream.header.layout.partition_by.is_none() {
            "ORDERED requires a partition key: set PARTITION-BY with BRAID.STREAM first"
        } else if self.max_deliveries.is_some() && self.dead_letter.is_none() {
            "MAX-DELIVERIES requires DEAD-LETTER, the stream for entries that reach the limit"
        } else if self.dead_letter.as_ref() == Some(stream.key) {
            "DEAD-LETTER must name another key than the stream itself"
        } else {
            return Ok(());
        }))
    }
}
