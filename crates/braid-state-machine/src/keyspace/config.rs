//! A home shard's copy of the `CONFIG` settings.

use braid_protocol::Reply;
use braid_protocol::command::Setting;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::StoreError;
use crate::context::Context;
use crate::rows::{CachedRow, CachedRows, RowKey, Table};

/// The settings that were changed from their defaults.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Config(SmallVec<(Setting, u64), { Setting::ALL.len() }>);

impl CachedRow for Config {}

impl Config {
    pub fn load(cx: &Context<'_>) -> Result<Self, StoreError> {
        Ok(cx.store.load_cached(&RowKey::new(Table::Config))?.unwrap_or_default())
    }

    pub fn get_value(&self, setting: Setting) -> u64 {
        let setting_override = self.0.iter().find(|(name, _)| *name == setting);
        setting_override.map_or(setting.default_value(), |(_, value)| *value)
    }
}

pub(super) fn get_config(cx: &Context<'_>, settings: &[Setting]) -> Result<Reply, StoreError> {
    let config = Config::load(cx)?;
    Ok(Reply::Config(
        settings.iter().map(|&setting| (setting, config.get_value(setting))).collect(),
    ))
}

pub(super) fn set_config(
    cx: &mut Context<'_>,
    values: &[(Setting, u64)],
) -> Result<Reply, StoreError> {
    let Config(mut overrides) = Config::load(cx)?;
    for &(setting, value) in values {
        overrides.retain(|(name, _)| *name != setting);
        overrides.push((setting, value));
    }
    cx.store.save_cached(&RowKey::new(Table::Config), Config(overrides))?;
    Ok(Reply::Ok)
}
