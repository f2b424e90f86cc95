//! Defines the large commands, and the data that each one runs on.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::dataset::Dataset::{self, Keys, List, PendingList, SortedSet, Stream};

pub struct Case {
    pub name: &'static str,
    pub dataset: Dataset,
    pub timed_step: Step,
    /// Runs after the measurement.
    pub verification: Step,
}

/// A command, and the `Debug` representation of its expected [`braid_harness::Value`]. Both may
/// contain these placeholders:
///
/// | Placeholder | Value |
/// |---|---|
/// | `KEY` | The large key |
/// | `LOCAL_KEY`, `REMOTE_KEY` | A new key in the same home shard, and one in another |
/// | `ITEMS`, `LAST_INDEX` | `--items`, and `--items` minus one |
/// | `KEPT` | The number of additional items, which a trim must keep |
pub struct Step(pub &'static str, pub &'static str);

impl Case {
    /// Whether the command removes only part of the key.
    pub fn is_trim(&self) -> bool {
        self.verification.1 == "KEPT"
    }

    pub fn deletes_other_keys(&self) -> bool {
        self.timed_step.0 == FLUSH.0
    }
}

const fn define_case(
    name: &'static str,
    dataset: Dataset,
    timed_step: Step,
    verification: Step,
) -> Case {
    Case { name, dataset, timed_step, verification }
}

const FLUSH: Step = Step("FLUSHALL", "+OK");
const DELETE: Step = Step("DEL KEY", "1");
const CHECK_DELETED: Step = Step("EXISTS KEY", "0");

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    define_case("flushall", Stream, FLUSH, CHECK_DELETED),
    define_case("flushall-keys", Keys, FLUSH, Step("EXISTS 1 ITEMS", "0")),
    define_case("delconsumer", PendingList, Step("XGROUP DELCONSUMER KEY g c", "ITEMS"), Step("XPENDING KEY g - + 1", "[]")),
    define_case("copy", Stream, Step("COPY KEY LOCAL_KEY", "1"), Step("XLEN LOCAL_KEY", "ITEMS")),
    define_case("copy-cross-shard", Stream, Step("COPY KEY REMOTE_KEY", "1"), Step("XLEN REMOTE_KEY", "ITEMS")),
    define_case("xtrim", Stream, Step("XTRIM KEY MAXLEN KEPT", "ITEMS"), Step("XLEN KEY", "KEPT")),
    define_case("zremrangebyrank", SortedSet, Step("ZREMRANGEBYRANK KEY 0 LAST_INDEX", "ITEMS"), Step("ZCARD KEY", "KEPT")),
    define_case("ltrim", List, Step("LTRIM KEY ITEMS -1", "+OK"), Step("LLEN KEY", "KEPT")),
    define_case("del", Stream, DELETE, CHECK_DELETED),
    define_case("del-list", List, DELETE, CHECK_DELETED),
    define_case("del-zset", SortedSet, DELETE, CHECK_DELETED),
];

/// Builds a clap parser that resolves a case name and lists the cases in `--help`.
pub fn build_case_parser() -> impl TypedValueParser<Value = &'static Case> {
    let describe_case = |case: &Case| {
        PossibleValue::new(case.name).help(format!(
            "{}, on {}",
            case.timed_step.0,
            case.dataset.description()
        ))
    };
    PossibleValuesParser::new(CASES.iter().map(describe_case))
        .try_map(|name| CASES.iter().find(|case| case.name == name).ok_or("unknown case"))
}
