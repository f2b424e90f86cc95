//! Defines the template-based workloads.

use super::template_worker::ExpectedReply::{Equals, StringCount};
use super::template_worker::{Step, WorkloadTemplate};

pub const WRITE_DEFAULTS: WorkloadTemplate = WorkloadTemplate {
    setup: &[],
    phases: &[],
    repeat_count: 64,
    entries_per_repeat: 1,
    has_writes: true,
    uses_cross_shard_keys: false,
    verification: &[],
};

const ADD_TO_SHARED_KEY: &str = "XADD KEY * f VALUE";
const ADD_TO_OWN_KEY: Step = Step("XADD OWN * f VALUE", StringCount(1));
const CHECK_TOTAL_LENGTH: Step = Step("XLEN KEY", Equals("TOTAL"));
const CHECK_OWN_LENGTH: Step = Step("XLEN OWN", Equals("1000"));
const SET_SLOT: Step = Step("SET SLOT VALUE", Equals("OK"));
const GET_SLOT: Step = Step("GET SLOT", Equals("VALUE"));

/// Uses one stream per connection, because explicit IDs increase only with a single writer.
pub const EXPLICIT_IDS: WorkloadTemplate = WorkloadTemplate {
    phases: &[&[Step("XADD OWN ID f VALUE", Equals("ID"))]],
    verification: &[Step("XLEN OWN", Equals("COMPLETED"))],
    ..WRITE_DEFAULTS
};

pub const IDEMPOTENT: WorkloadTemplate = WorkloadTemplate {
    phases: &[&[Step("XADD KEY IDMP INDEX N * f VALUE", StringCount(1))]],
    verification: &[CHECK_TOTAL_LENGTH],
    ..WRITE_DEFAULTS
};

pub const MULTI: WorkloadTemplate = WorkloadTemplate {
    phases: &[&[
        Step("MULTI", Equals("OK")),
        Step(ADD_TO_SHARED_KEY, Equals("QUEUED")),
        Step(ADD_TO_SHARED_KEY, Equals("QUEUED")),
        Step("EXEC", StringCount(2)),
    ]],
    repeat_count: 8,
    entries_per_repeat: 2,
    verification: &[CHECK_TOTAL_LENGTH],
    ..WRITE_DEFAULTS
};

/// A transaction counts as one entry, so each stream's length equals the total.
pub const CROSS_SHARD_MULTI: WorkloadTemplate = WorkloadTemplate {
    phases: &[&[
        Step("MULTI", Equals("OK")),
        Step("XADD KEY_A * f VALUE", Equals("QUEUED")),
        Step("XADD KEY_B * f VALUE", Equals("QUEUED")),
        Step("EXEC", StringCount(2)),
    ]],
    repeat_count: 1,
    uses_cross_shard_keys: true,
    verification: &[Step("XLEN KEY_A", Equals("TOTAL")), Step("XLEN KEY_B", Equals("TOTAL"))],
    ..WRITE_DEFAULTS
};

pub const DELETE: WorkloadTemplate = WorkloadTemplate {
    phases: &[
        &[Step(ADD_TO_SHARED_KEY, StringCount(1))],
        &[Step("XDEL KEY PREVIOUS", Equals("1"))],
    ],
    verification: &[Step("XLEN KEY", Equals("0"))],
    ..WRITE_DEFAULTS
};

pub const TRIM: WorkloadTemplate = WorkloadTemplate {
    setup: &[(1000, ADD_TO_OWN_KEY)],
    phases: &[&[ADD_TO_OWN_KEY, Step("XTRIM OWN MAXLEN 1000", Equals("1"))]],
    verification: &[CHECK_OWN_LENGTH],
    ..WRITE_DEFAULTS
};

/// Each reply has the key or the cursor, followed by three strings per entry.
pub const CLAIM: WorkloadTemplate = WorkloadTemplate {
    setup: &[
        (1000, ADD_TO_OWN_KEY),
        (1, Step("XGROUP CREATE OWN g 0", Equals("OK"))),
        (1, Step("XREADGROUP GROUP g failed COUNT 1000 STREAMS OWN >", StringCount(3001))),
    ],
    phases: &[&[Step("XAUTOCLAIM OWN g claimer 0 PREVIOUS COUNT 100", StringCount(301))]],
    repeat_count: 1,
    entries_per_repeat: 100,
    verification: &[Step("XPENDING OWN g - + 2000", StringCount(2000))],
    ..WRITE_DEFAULTS
};

pub const LENGTH: WorkloadTemplate = WorkloadTemplate {
    setup: &[(1000, ADD_TO_OWN_KEY)],
    phases: &[&[CHECK_OWN_LENGTH]],
    repeat_count: 1,
    has_writes: false,
    ..WRITE_DEFAULTS
};

pub const SET: WorkloadTemplate =
    WorkloadTemplate { phases: &[&[SET_SLOT]], verification: &[GET_SLOT], ..WRITE_DEFAULTS };

pub const GET: WorkloadTemplate = WorkloadTemplate {
    setup: &[(WRITE_DEFAULTS.repeat_count, SET_SLOT)],
    phases: &[&[GET_SLOT]],
    has_writes: false,
    ..WRITE_DEFAULTS
};
