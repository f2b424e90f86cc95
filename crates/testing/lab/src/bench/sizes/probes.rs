//! Defines the timed commands. Each probe's setup and cleanup steps preserve the stream length and
//! keep every entry pending.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use self::ExpectedReply::{AtLeastOneId, Equals, IdCount};

pub struct Probe {
    pub name: &'static str,
    pub setup: &'static [Step],
    pub timed_step: Step,
    pub cleanup: &'static [Step],
    pub effect: Effect,
}

/// A command and its expected reply. Both may contain the placeholders `KEY`, `ID` (the entry
/// selected for this iteration), `LAST`, `LEN` and `ITERATION`.
pub struct Step(pub &'static str, pub ExpectedReply);

pub enum ExpectedReply {
    /// A reply with this many entry IDs, at any nesting depth.
    IdCount(usize),
    AtLeastOneId,
    /// A reply whose [`braid_harness::Value`] has this `Debug` representation.
    Equals(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// The timed command is read-only.
    Read,
    Write,
    /// The iteration appends an entry and deletes `ID`, which is a random entry.
    ReplaceRandom,
    /// The iteration appends an entry and deletes `ID`, which is the oldest entry.
    ReplaceOldest,
}

const fn define_read(name: &'static str, line: &'static str, expected: ExpectedReply) -> Probe {
    Probe { effect: Effect::Read, ..define_write(name, &[], Step(line, expected), &[]) }
}

const fn define_write(
    name: &'static str,
    setup: &'static [Step],
    timed_step: Step,
    cleanup: &'static [Step],
) -> Probe {
    Probe { name, setup, timed_step, cleanup, effect: Effect::Write }
}

const fn with_random_replacement(probe: Probe) -> Probe {
    Probe { effect: Effect::ReplaceRandom, ..probe }
}

const fn with_oldest_replacement(probe: Probe) -> Probe {
    Probe { effect: Effect::ReplaceOldest, ..probe }
}

const ADD: Step = Step("XADD KEY * f v", IdCount(1));
const DELIVER: Step = Step("XREADGROUP GROUP g c0 COUNT 1 STREAMS KEY >", IdCount(1));
const ACK: Step = Step("XACK KEY g ID", Equals("1"));
const DELETE: Step = Step("XDEL KEY ID", Equals("1"));
const RECLAIM: Step = Step("XCLAIM KEY g c0 0 ID FORCE JUSTID", IdCount(1));
const CREATE_GROUP: Step = Step("XGROUP CREATE KEY other ID", Equals("+OK"));
const DESTROY_GROUP: Step = Step("XGROUP DESTROY KEY other", Equals("1"));
const CREATE_CONSUMER: Step = Step("XGROUP CREATECONSUMER KEY g other", Equals("1"));
const DELETE_CONSUMER: Step = Step("XGROUP DELCONSUMER KEY g other", Equals("0"));

/// Probes that fragment the stream are last. No entry reaches the idle time of 86400000 ms (1 day).
#[rustfmt::skip]
pub const PROBES: &[Probe] = &[
    define_read("xlen", "XLEN KEY", Equals("LEN")),
    define_read("xrange", "XRANGE KEY ID + COUNT 10", IdCount(10)),
    define_read("xrevrange", "XREVRANGE KEY ID - COUNT 10", IdCount(10)),
    define_read("xread", "XREAD COUNT 10 STREAMS KEY ID", IdCount(10)),
    define_read("xread-last", "XREAD STREAMS KEY +", IdCount(1)),
    define_read("xinfo-stream", "XINFO STREAM KEY", IdCount(5)),
    define_read("xinfo-stream-full", "XINFO STREAM KEY FULL", AtLeastOneId),
    define_read("xinfo-groups", "XINFO GROUPS KEY", IdCount(1)),
    define_read("xinfo-consumers", "XINFO CONSUMERS KEY g", IdCount(0)),
    define_read("xpending-summary", "XPENDING KEY g", IdCount(2)),
    define_read("xpending", "XPENDING KEY g ID + 10", IdCount(10)),
    define_read("xpending-consumer", "XPENDING KEY g - + 10 c0", IdCount(10)),
    define_read("xpending-idle", "XPENDING KEY g IDLE 86400000 - + 10", IdCount(0)),
    define_read("xreadgroup-empty", "XREADGROUP GROUP g c0 STREAMS KEY >", IdCount(0)),
    define_read("xreadgroup-claim-none", "XREADGROUP GROUP g c0 CLAIM 86400000 STREAMS KEY >", IdCount(0)),
    define_read("xautoclaim-none", "XAUTOCLAIM KEY g c0 86400000 ID COUNT 10", IdCount(1)),
    define_write("xack", &[], ACK, &[RECLAIM]),
    define_write("xclaim", &[], Step("XCLAIM KEY g c0 0 ID", IdCount(1)), &[]),
    define_write("xautoclaim", &[], Step("XAUTOCLAIM KEY g c0 0 ID COUNT 10", IdCount(11)), &[]),
    define_write("xnack", &[], Step("XNACK KEY g FAIL IDS 1 ID", Equals("1")), &[RECLAIM]),
    define_write("xreadgroup-history", &[], Step("XREADGROUP GROUP g c0 COUNT 10 STREAMS KEY 0", IdCount(10)), &[]),
    define_write("xreadgroup-claim", &[], Step("XREADGROUP GROUP g c0 COUNT 10 CLAIM 0 STREAMS KEY >", IdCount(10)), &[]),
    define_write("xgroup-create", &[], CREATE_GROUP, &[DESTROY_GROUP]),
    define_write("xgroup-destroy", &[CREATE_GROUP], DESTROY_GROUP, &[]),
    define_write("xgroup-setid", &[], Step("XGROUP SETID KEY g ID", Equals("+OK")), &[Step("XGROUP SETID KEY g $", Equals("+OK"))]),
    define_write("xgroup-createconsumer", &[], CREATE_CONSUMER, &[DELETE_CONSUMER]),
    define_write("xgroup-delconsumer", &[CREATE_CONSUMER], DELETE_CONSUMER, &[]),
    define_write("xsetid", &[], Step("XSETID KEY LAST", Equals("+OK")), &[]),
    define_write("xcfgset", &[], Step("XCFGSET KEY IDMP-DURATION 200", Equals("+OK")), &[]),
    define_write("xidmprecord", &[], Step("XIDMPRECORD KEY recorded ITERATION ID", Equals("+OK")), &[]),
    with_oldest_replacement(define_write("xtrim", &[ADD, DELIVER, ACK], Step("XTRIM KEY MAXLEN LEN", Equals("1")), &[])),
    with_oldest_replacement(define_write("xtrim-delref", &[ADD, DELIVER], Step("XTRIM KEY MAXLEN LEN DELREF", Equals("1")), &[])),
    with_oldest_replacement(define_write("xtrim-acked", &[ADD, DELIVER, ACK], Step("XTRIM KEY MAXLEN LEN ACKED", Equals("1")), &[])),
    with_oldest_replacement(define_write("xadd-maxlen", &[ACK], Step("XADD KEY MAXLEN LEN * f v", IdCount(1)), &[DELIVER])),
    with_random_replacement(define_write("xadd", &[], ADD, &[DELIVER, ACK, DELETE])),
    with_random_replacement(define_write("xadd-idmp", &[], Step("XADD KEY IDMP added ITERATION * f v", IdCount(1)), &[DELIVER, ACK, DELETE])),
    with_random_replacement(define_write("xreadgroup", &[ADD], DELIVER, &[ACK, DELETE])),
    with_random_replacement(define_write("xdel", &[ADD, DELIVER, ACK], DELETE, &[])),
    with_random_replacement(define_write("xdelex", &[ADD, DELIVER], Step("XDELEX KEY DELREF IDS 1 ID", Equals("[1]")), &[])),
    with_random_replacement(define_write("xackdel", &[ADD, DELIVER], Step("XACKDEL KEY g ACKED IDS 1 ID", Equals("[1]")), &[])),
];

/// Builds a clap parser that resolves a probe name and lists the probes in `--help`.
pub fn build_probe_parser() -> impl TypedValueParser<Value = &'static Probe> {
    let names = PROBES.iter().map(|probe| PossibleValue::new(probe.name).help(probe.timed_step.0));
    PossibleValuesParser::new(names)
        .try_map(|name| PROBES.iter().find(|probe| probe.name == name).ok_or("unknown row"))
}
