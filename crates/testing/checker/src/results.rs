//! Defines the checks, and collects the result of each.

use std::fmt;

const MAX_EXAMPLE_COUNT: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    NothingLost,
    NothingDoubled,
    NothingChanged,
    RefusedNeverAppears,
    NothingLate,
    NothingStale,
    Linearizable,
    Groups,
    Pipelines,
    MovedOnce,
    NeverHalfDone,
    KeysKeepOrder,
    DeadLettersOnce,
    EveryKeyAnswers,
    OnlyAPause,
    ReplicasAgree,
}

/// Each check's guarantee, and the unit that it counts. In the order of [`Check`].
const CHECKS: [(Check, &str, &str); 16] = [
    (Check::NothingLost, "No entry that was acknowledged or read is lost", "observations"),
    (Check::NothingDoubled, "No entry is duplicated", "entries"),
    (Check::NothingChanged, "No entry is modified or fabricated", "observations"),
    (Check::RefusedNeverAppears, "A rejected write never appears", "rejected writes"),
    (Check::NothingLate, "IDs follow real-time order, and no read has a gap", "writes and reads"),
    (Check::NothingStale, "No read is stale", "reads"),
    (Check::Linearizable, "Porcupine finds the history linearizable", "calls"),
    (
        Check::Groups,
        "An entry is undelivered, pending with one owner, or acknowledged",
        "assertions",
    ),
    (Check::Pipelines, "Pipelined commands apply in order", "commands"),
    (Check::MovedOnce, "Cross-shard moves lose and duplicate nothing", "moves and reads"),
    (Check::NeverHalfDone, "No transaction is partially visible", "assertions"),
    (Check::KeysKeepOrder, "An ordered group delivers each key's tasks in order", "deliveries"),
    (Check::DeadLettersOnce, "A task is acknowledged or dead-lettered once", "assertions"),
    (Check::EveryKeyAnswers, "No lock remains after recovery", "queue keys"),
    (Check::OnlyAPause, "No call fails outside an allowed outage", "calls"),
    (Check::ReplicasAgree, "Replicas agree after recovery", "replicas"),
];

#[derive(Clone, Debug)]
pub struct CheckResult {
    pub check: Check,
    pub guarantee: &'static str,
    /// The number of `unit`s examined. If 0, the history does not exercise the guarantee.
    pub examined_count: u64,
    pub unit: &'static str,
    pub violation_count: u64,
    /// Descriptions of the first `MAX_EXAMPLE_COUNT` violations.
    pub examples: Vec<String>,
}

/// One result per check.
#[derive(Clone, Debug)]
pub struct CheckResults(pub Vec<CheckResult>);

impl CheckResults {
    pub(crate) fn new() -> Self {
        let build_empty_result = |(check, guarantee, unit)| CheckResult {
            check,
            guarantee,
            examined_count: 0,
            unit,
            violation_count: 0,
            examples: Vec::new(),
        };
        Self(CHECKS.map(build_empty_result).into())
    }

    /// Lists the checks that found a violation.
    pub fn list_failed_checks(&self) -> Vec<Check> {
        self.0
            .iter()
            .filter(|result| result.violation_count > 0)
            .map(|result| result.check)
            .collect()
    }

    pub fn get_result(&self, check: Check) -> &CheckResult {
        &self.0[check as usize]
    }

    pub(crate) fn check_condition(
        &mut self,
        check: Check,
        is_satisfied: bool,
        describe_violation: impl FnOnce() -> String,
    ) {
        self.add_examined(check, 1);
        if !is_satisfied {
            self.record_violation(check, describe_violation);
        }
    }

    pub(crate) fn add_examined(&mut self, check: Check, count: usize) {
        self.0[check as usize].examined_count += count as u64;
    }

    pub(crate) fn record_violation(
        &mut self,
        check: Check,
        describe_violation: impl FnOnce() -> String,
    ) {
        let result = &mut self.0[check as usize];
        result.violation_count += 1;
        if result.examples.len() < MAX_EXAMPLE_COUNT {
            result.examples.push(describe_violation());
        }
    }
}

impl fmt::Display for CheckResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for CheckResult { guarantee, examined_count, unit, violation_count, examples, .. } in
            &self.0
        {
            match (violation_count, examined_count) {
                (0, 0) => writeln!(f, "  -     {guarantee} (no {unit})")?,
                (0, _) => writeln!(f, "  ok    {guarantee} ({examined_count} {unit})")?,
                _ => writeln!(f, "  FAIL  {guarantee} (violations: {violation_count})")?,
            }
            for example in examples {
                writeln!(f, "          {}", example.escape_debug())?;
            }
        }
        Ok(())
    }
}
