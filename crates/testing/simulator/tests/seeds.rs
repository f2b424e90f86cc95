//! Tests the quick set of seeds, deterministic replay, and the detection of injected bugs.

use std::process::Command;

/// Runs the simulator. Returns whether every seed passed, and its combined output.
fn run_simulator(arguments: &str) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid-sim"));
    let output = command.args(arguments.split(' ')).output().expect("the simulator starts");
    let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    (output.status.success(), text)
}

/// Any code change alters a seed's behavior, so a test tries seeds until one reaches its events.
const MAX_SEED_COUNT: u64 = 12;

const POWER_FAULTS: &str =
    "kill,power-cut-one,power-cut-majority,power-cut-all,pause,rolling-restart,churn";
const NETWORK_FAULTS: &str =
    "isolate,one-way,bridge,delay,reset-connections,lose-replies,depose-leader";
const DISK_FAULTS: &str =
    "slow-disk,hang-disk,full-disk,fail-sync,flip-bits,truncate-log,wipe-disk";
const REPAIR_FAULTS: &str = "crash-in-repair,crash-in-snapshot,compact-in-repair";
const CLOCK_FAULTS: &str = "clock-forward,clock-back,slow-reply";
const GARBAGE_COLLECTION_FAULTS: &str = "router-dies,slow-order";
const TRIM_FAULT: &str = "slow-fetch";
const ROUTER_CRASH_FAULT: &str = "router-dies-in-transaction";
const LEADER_CRASH_FAULT: &str = "leader-dies-in-transaction";
const ROUTER_PARTITION_FAULT: &str = "strand-router";
const MOVER_CRASH_FAULT: &str = "dead-letter-mover-dies";
const MEMBERSHIP_FAULTS: &str = "join,drain,remove";
const REPLAY_FAULT: &str = "crash-in-replay";
const STALE_VOTER_FAULT: &str = "stale-voter";
const ROLLBACK_FAULTS: &str = "roll-back-voter,roll-back";

fn assert_tolerates_faults(faults: &str, events: &[&str]) {
    run_until_events_reached(3, faults, events);
}

/// Runs seeds until they have together reached all `events`. Every seed must pass.
fn run_until_events_reached(node_count: u32, faults: &str, events: &[&str]) {
    let mut missing_events = events.to_vec();
    for seed in 0..MAX_SEED_COUNT {
        let arguments = format!("{seed} --nodes {node_count} --fault {faults}");
        let (has_passed, text) = run_simulator(&arguments);
        assert!(has_passed, "braid-sim {arguments}\n{text}");
        missing_events.retain(|event| {
            !text.lines().any(|row| row.split_whitespace().take(2).eq([*event, "1"]))
        });
        if missing_events.is_empty() {
            return;
        }
    }
    panic!("no seed reached {missing_events:?}");
}

#[test]
fn power_cuts_and_restarts_lose_no_writes() {
    assert_tolerates_faults(POWER_FAULTS, &["power-cut-in-write"]);
}

#[test]
fn network_faults_cause_no_duplicate_writes_or_stale_reads() {
    assert_tolerates_faults(
        NETWORK_FAULTS,
        &["retry-of-applied-proposal", "deposed-leader-asked-to-read"],
    );
}

#[test]
fn node_recovers_from_full_failing_or_damaged_disk() {
    assert_tolerates_faults(
        DISK_FAULTS,
        &[
            "write-refused-on-full-disk",
            "sync-failure-stopped-node",
            "damage-repaired",
            "replica-replaced",
        ],
    );
}

#[test]
fn repair_tolerates_crash_and_compaction() {
    assert_tolerates_faults(
        REPAIR_FAULTS,
        &["crash-in-joint-membership", "crash-in-snapshot-transfer", "snapshot-during-compaction"],
    );
}

#[test]
fn clock_jumps_cause_no_reordering_or_duplicate_proposals() {
    assert_tolerates_faults(CLOCK_FAULTS, &["session-expired-in-doubt"]);
}

#[test]
fn garbage_collection_frees_only_orphaned_batches() {
    assert_tolerates_faults(
        GARBAGE_COLLECTION_FAULTS,
        &["router-died-between-steps", "fence-overtook-order"],
    );
}

#[test]
fn delivery_racing_trim_returns_all_entries() {
    assert_tolerates_faults(TRIM_FAULT, &["delivery-raced-trim"]);
}

#[test]
fn joining_draining_and_removing_nodes_loses_no_write() {
    run_until_events_reached(1, MEMBERSHIP_FAULTS, &["grew-from-one-node", "node-removed"]);
}

#[test]
fn new_replica_does_not_elect_itself_from_replayed_membership() {
    run_until_events_reached(1, REPLAY_FAULT, &["node-drained", "leader-died-during-replay"]);
}

#[test]
fn new_replica_does_not_vote_for_candidate_with_stale_membership() {
    run_until_events_reached(4, STALE_VOTER_FAULT, &["stale-voter-met-empty-replica"]);
}

#[test]
fn rolled_back_node_is_repaired_without_voting() {
    run_until_events_reached(3, ROLLBACK_FAULTS, &["rollback-detected"]);
}

fn assert_tolerates_crash_at_steps(steps: &str, target: &str, fault: &str) {
    let format_events =
        |step| ["before", "after"].map(|timing| format!("{target}-died-{timing}-{step}"));
    let events: Vec<_> = steps.split(' ').flat_map(format_events).collect();
    assert_tolerates_faults(fault, &events.iter().map(String::as_str).collect::<Vec<_>>());
}

const TRANSACTION_STEPS: &str = "begin join prepare import renew commit finish abort forget";

#[test]
fn transaction_is_atomic_on_router_crash_at_any_step() {
    assert_tolerates_crash_at_steps(TRANSACTION_STEPS, "router", ROUTER_CRASH_FAULT);
}

#[test]
fn transaction_is_atomic_on_leader_crash_at_any_step() {
    assert_tolerates_crash_at_steps(TRANSACTION_STEPS, "leader", LEADER_CRASH_FAULT);
}

#[test]
fn dead_letter_is_written_once_on_mover_crash_at_any_step() {
    assert_tolerates_crash_at_steps(
        "begin join prepare commit finish forget",
        "mover",
        MOVER_CRASH_FAULT,
    );
}

#[test]
fn router_partitioned_from_one_home_shard_releases_locks() {
    assert_tolerates_faults(
        &[ROUTER_PARTITION_FAULT; 3].join(","),
        &["router-stranded-with-locks"],
    );
}

#[test]
fn quick_set_covers_every_fault() {
    let (_, help) = run_simulator("-h");
    let possible_values =
        help.split_once("[possible values: ").and_then(|(_, rest)| rest.split_once(']'));
    let mut uncovered_faults: Vec<_> =
        possible_values.unwrap().0.split(',').map(str::trim).collect();
    let fault_sets = [
        POWER_FAULTS,
        NETWORK_FAULTS,
        DISK_FAULTS,
        REPAIR_FAULTS,
        CLOCK_FAULTS,
        GARBAGE_COLLECTION_FAULTS,
        TRIM_FAULT,
        ROUTER_CRASH_FAULT,
        LEADER_CRASH_FAULT,
        MOVER_CRASH_FAULT,
        ROUTER_PARTITION_FAULT,
        MEMBERSHIP_FAULTS,
        REPLAY_FAULT,
        STALE_VOTER_FAULT,
        ROLLBACK_FAULTS,
    ];
    uncovered_faults
        .retain(|fault| !fault_sets.iter().any(|set| set.split(',').any(|it| it == *fault)));
    assert!(uncovered_faults.is_empty(), "no test covers the faults {uncovered_faults:?}");
}

/// Returns the arguments and output of the first run in which `check` detects `bug`.
fn assert_bug_detected(bug: &str, fault: &str, check: &str) -> (String, String) {
    let runs = (0..MAX_SEED_COUNT)
        .map(|seed| format!("{seed} --nodes 3 --fault {fault} --plant {bug} -v"));
    let mut failures = runs.filter_map(|arguments| {
        let (has_passed, text) = run_simulator(&arguments);
        (!has_passed && text.contains(&format!("    {check}: "))).then_some((arguments, text))
    });
    failures.next().unwrap_or_else(|| panic!("{check} did not detect {bug}"))
}

#[test]
fn skipped_fsync_is_detected() {
    assert_bug_detected("skipped-fsync", "power-cut-all", "NothingLost");
}

#[test]
fn retry_applied_twice_is_detected() {
    assert_bug_detected("retry-applied-twice", "lose-replies", "NothingDoubled");
}

#[test]
fn stale_read_is_detected() {
    assert_bug_detected("stale-read", "depose-leader", "NothingStale");
}

#[test]
fn early_deletion_of_commit_decision_is_detected() {
    assert_bug_detected("early-forget", MOVER_CRASH_FAULT, "DeadLettersOnce");
}

#[test]
fn failing_seed_replays_deterministically() {
    let (arguments, first_output) =
        assert_bug_detected("retry-applied-twice", "kill,lose-replies,isolate", "NothingDoubled");
    assert!(
        run_simulator(&arguments) == (false, first_output),
        "braid-sim {arguments} is not deterministic"
    );
}
