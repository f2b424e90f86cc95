//! Parses and validates a scenario: the TOML file with an experiment's cluster, load and faults.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::built_in;

const MAX_FILE_BYTES: u64 = 64 * 1024;
/// The history is kept in memory, at a few hundred bytes per entry.
const MAX_ENTRIES: f64 = 20e6;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Scenario {
    pub about: String,
    pub nodes: u16,
    /// Adds an edge node, whose ID follows those of the storage nodes.
    pub edge: bool,
    pub partitions: Option<u16>,
    pub max_disk_mib: Option<u32>,
    /// How long the load runs without faults before each fault, and after the last.
    pub calm_seconds: f64,
    pub load: Load,
    pub limits: Limits,
    #[serde(rename = "step")]
    pub steps: Vec<Step>,
}

/// The workload. Client counts are per node.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Load {
    pub producers: u16,
    pub readers: u16,
    pub consumers: u16,
    /// Connections that write at the maximum rate to capped streams, which are not checked.
    pub floods: u16,
    /// Client sets for the queue workload: cross-shard moves, transactions and an ordered group.
    pub queues: u16,
    /// Entries per second, summed over all producers.
    pub rate: u32,
    pub pipeline: u16,
    pub value_bytes: u32,
    /// Whether producers write with `IDMP`, and retry in-doubt writes through another node.
    pub idempotent: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Limits {
    pub median_recovery_ms: Option<u32>,
    pub worst_recovery_ms: Option<u32>,
    pub longest_pause_ms: Option<u32>,
    pub elections: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Step {
    pub fault: Fault,
    #[serde(default)]
    pub target: Target,
    #[serde(default = "get_default_one")]
    pub seconds: f64,
    #[serde(default = "get_default_one")]
    pub repeat: u16,
    pub delay_ms: Option<u16>,
    /// Whether the next step starts while this fault is active. Both are then reverted together.
    #[serde(default)]
    pub overlap: bool,
    /// Starts this membership change first, and injects the fault while a replica is moving.
    pub resize: Option<Resize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resize {
    /// Adds a node, which has no clients.
    Join,
    /// Drains and removes the node that joined last.
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    None,
    Kill,
    Pause,
    Stop,
    Isolate,
    Mute,
    Deafen,
    Bridge,
    Delay,
    LosePeerReplies,
    LoseClientReplies,
    FlipBits,
    TruncateLog,
    WipeDisk,
    FillDisk,
    Random,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(remote = "Self", rename_all = "kebab-case")]
pub enum Target {
    #[default]
    HomeLeader,
    HomeFollower,
    PartitionLeader,
    Router,
    Majority,
    All,
    Each,
    Any,
    Receiver,
    #[serde(skip)]
    Node(u16),
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(input)? {
            toml::Value::String(name) => Self::deserialize(name.into_deserializer()),
            other => {
                let node = other.as_integer().and_then(|node| node.try_into().ok());
                node.map(Self::Node)
                    .ok_or(serde::de::Error::custom("expected a target name or node ID"))
            }
        }
    }
}

fn get_default_one<T: From<u8>>() -> T {
    T::from(1)
}

impl Default for Scenario {
    fn default() -> Self {
        let (about, load, limits, steps) = Default::default();
        let (partitions, max_disk_mib, calm_seconds) = (None, None, 1.0);
        Self {
            about,
            nodes: 3,
            edge: false,
            partitions,
            max_disk_mib,
            calm_seconds,
            load,
            limits,
            steps,
        }
    }
}

impl Default for Load {
    fn default() -> Self {
        Self {
            producers: 1,
            readers: 1,
            consumers: 1,
            floods: 0,
            queues: 0,
            rate: 1000,
            pipeline: 10,
            value_bytes: 100,
            idempotent: false,
        }
    }
}

impl Fault {
    pub fn needs_proxy(self) -> bool {
        use Fault::{Bridge, Deafen, Delay, Isolate, LosePeerReplies, Mute, Random};
        matches!(self, Isolate | Mute | Deafen | Bridge | Delay | LosePeerReplies | Random)
    }

    pub fn is_disk_damage(self) -> bool {
        matches!(self, Self::FlipBits | Self::TruncateLog | Self::WipeDisk)
    }
}

impl Scenario {
    /// Loads the built-in scenario `name`, or else the file at that path.
    pub fn load_by_name(name: &Path) -> Result<Self> {
        let scenario = match name.to_str().and_then(built_in::find_toml) {
            Some(text) => Self::parse(text),
            None if !name.exists() => {
                bail!(
                    "{name:?} is neither a file nor a built-in scenario; use --list to show the built-in scenarios"
                )
            }
            None => read_scenario_file(name).and_then(|text| Self::parse(&text)),
        };
        scenario.with_context(|| format!("cannot load the scenario {name:?}"))
    }

    pub fn parse(text: &str) -> Result<Self> {
        // The parser's own message quotes the source line, including any control characters.
        let scenario: Self = toml::from_str(text).map_err(|error| {
            let preceding_bytes = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            let line_number = 1 + memchr::memchr_iter(b'\n', preceding_bytes).count();
            anyhow!("line {line_number}: {}", error.message().replace(char::is_control, " "))
        })?;
        scenario.validate()?;
        Ok(scenario)
    }

    /// The number of storage nodes, plus the edge if there is one.
    pub fn router_count(&self) -> u16 {
        self.nodes + u16::from(self.edge)
    }

    /// The minimum duration of the load, in seconds.
    pub fn min_duration_seconds(&self) -> f64 {
        let step = |step: &Step| {
            let target_count = if step.target == Target::Each { self.nodes } else { 1 };
            (step.seconds + self.calm_seconds) * f64::from(step.repeat) * f64::from(target_count)
        };
        self.calm_seconds + self.steps.iter().map(step).sum::<f64>()
    }

    fn validate(&self) -> Result<()> {
        let load = &self.load;
        check_range("nodes", self.nodes, 1..=9)?;
        check_range(
            "partitions",
            self.partitions.unwrap_or(1),
            1..=braid_protocol::MAX_PARTITIONS,
        )?;
        check_range("max-disk-mib", self.max_disk_mib.unwrap_or(16), 16..=4096)?;
        check_range("calm-seconds", self.calm_seconds, 0.0..=3600.0)?;
        check_range("producers", load.producers, 1..=32)?;
        check_range("readers", load.readers, 0..=8)?;
        check_range("consumers", load.consumers, 0..=32)?;
        check_range("floods", load.floods, 0..=32)?;
        check_range("queues", load.queues, 0..=4)?;
        check_range("pipeline", load.pipeline, 1..=1000)?;
        check_range("value-bytes", load.value_bytes, 32..=64 << 10)?;
        // Each producer must send at least one pipeline per second.
        let min_rate = u32::from(load.producers * self.router_count()) * u32::from(load.pipeline);
        check_range("rate, for these producers and pipelines,", load.rate, min_rate..=1_000_000)?;
        let last_step = self.steps.last().context("the scenario has no [[step]]")?;
        ensure!(!last_step.overlap, "the last step cannot set overlap = true");
        let mut joined_count = 0;
        for resize in self
            .steps
            .iter()
            .flat_map(|step| std::iter::repeat_n(step.resize, step.repeat.into()))
            .flatten()
        {
            joined_count += if resize == Resize::Join { 1 } else { -1 };
            check_range("the number of joined nodes", joined_count, 0..=9)?;
        }
        for (index, step) in self.steps.iter().enumerate() {
            self.validate_step(step).with_context(|| format!("step {}", index + 1))?;
        }
        let entry_count = self.min_duration_seconds() * f64::from(load.rate);
        ensure!(
            entry_count <= MAX_ENTRIES,
            "the scenario would record {entry_count:.0} entries, but the limit is {MAX_ENTRIES}; \
             lower the rate, and use floods for more load"
        );
        Ok(())
    }

    fn validate_step(&self, step: &Step) -> Result<()> {
        let Step { fault, target, .. } = *step;
        check_range("seconds", step.seconds, 0.0..=3600.0)?;
        check_range("repeat", step.repeat, 1..=1000)?;
        check_range("delay-ms", step.delay_ms.unwrap_or(1), 1..=10_000)?;
        if let Target::Node(node) = target {
            check_range(
                "target",
                node,
                1..=if fault.is_disk_damage() { self.nodes } else { self.router_count() },
            )?;
        }
        ensure!(
            step.delay_ms.is_some() == (fault == Fault::Delay),
            "delay-ms must be set if and only if the fault is delay"
        );
        ensure!(
            fault != Fault::FillDisk || self.max_disk_mib.is_some(),
            "fill-disk requires max-disk-mib"
        );
        ensure!(
            target != Target::Receiver || step.resize.is_some(),
            "target = \"receiver\" requires resize"
        );
        ensure!(
            step.resize.is_none() || !(self.edge || step.overlap || target == Target::Each),
            "resize cannot be combined with edge, overlap or target = \"each\""
        );
        let needs_peers = fault.needs_proxy() || fault.is_disk_damage();
        let targets_peer = matches!(target, Target::HomeFollower | Target::PartitionLeader);
        ensure!(
            self.nodes >= 3 || !(needs_peers || targets_peer),
            "this fault or target requires nodes = 3 or more"
        );
        ensure!(
            target != Target::PartitionLeader || self.partitions.is_some_and(|count| count > 1),
            "partition-leader requires partitions = 2 or more"
        );
        ensure!(
            !fault.is_disk_damage() || !matches!(target, Target::Majority | Target::All),
            "a disk fault cannot target a majority or all nodes; use target = \"each\""
        );
        ensure!(
            !(fault.is_disk_damage() && self.edge && target == Target::Router),
            "a disk fault cannot target the edge, which has no disk"
        );
        ensure!(
            target != Target::All || fault != Fault::Bridge,
            "the bridge fault requires a node that is not a target"
        );
        Ok(())
    }
}

fn check_range<T: PartialOrd + Display>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    let (min, max) = (range.start(), range.end());
    ensure!(range.contains(&value), "{key} must be from {min} to {max}, but is {value}");
    Ok(())
}

fn read_scenario_file(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "the file exceeds {} KiB", MAX_FILE_BYTES / 1024);
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.context("the file is not UTF-8; save it with UTF-8 encoding")
}
