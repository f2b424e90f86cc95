//! Defines the built-in scenarios and the sets `quick` and `all`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::scenario::{Limits, Scenario};

macro_rules! scenarios {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),*]
    };
}

const SCENARIOS: &[(&str, &str)] = &scenarios![
    "kill",
    "kill-most",
    "pause",
    "splits",
    "delay",
    "lost-replies",
    "flipped-bits",
    "truncated-log",
    "wiped-disks",
    "full-disk",
    "rolling-restart",
    "long-outage",
    "five-nodes",
    "one-node",
    "chaos",
    "grow-and-shrink",
    "queues",
    "queue-kills",
    "queue-splits",
    "recovery-time",
    "graceful-stop",
    "soak"
];

/// The scenarios that are too long or too large for the quick set.
const SLOW_SCENARIOS: [&str; 7] = [
    "full-disk",
    "long-outage",
    "five-nodes",
    "chaos",
    "grow-and-shrink",
    "queue-kills",
    "queue-splits",
];

pub fn find_toml(name: &str) -> Option<&'static str> {
    SCENARIOS.iter().find(|(scenario_name, _)| *scenario_name == name).map(|(_, text)| *text)
}

/// Returns the smallest set containing `scenario`. One with limits needs an idle machine, so it is
/// in no set.
fn get_set_name(name: &str, scenario: &Scenario) -> &'static str {
    match (scenario.limits == Limits::default(), SLOW_SCENARIOS.contains(&name)) {
        (false, _) => "",
        (true, true) => "all",
        (true, false) => "quick",
    }
}

/// Expands a set name to its scenarios. Any other `name` is returned unchanged.
pub fn expand_set(name: &Path) -> Vec<PathBuf> {
    let sets: &[&str] = match name.to_str() {
        Some("quick") => &["quick"],
        Some("all") => &["quick", "all"],
        _ => return vec![name.to_owned()],
    };
    let is_excluded =
        |name, text| Scenario::parse(text).is_ok_and(|it| !sets.contains(&get_set_name(name, &it)));
    SCENARIOS
        .iter()
        .filter(|(name, text)| !is_excluded(name, text))
        .map(|(name, _)| name.into())
        .collect()
}

pub fn format_scenario_list() -> Result<String> {
    let format_line = |(name, text): &(&str, &str)| {
        let scenario = Scenario::parse(text)?;
        Ok(format!("{name:<17}{:<7}{}\n", get_set_name(name, &scenario), scenario.about))
    };
    SCENARIOS.iter().map(format_line).collect()
}
