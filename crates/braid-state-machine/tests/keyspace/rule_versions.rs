//! A log entry is applied with the rule version of the release that wrote it.

use braid_protocol::command::*;
use braid_protocol::*;

use crate::test_shard::{TestShard, make_create_group_command, make_group_command, make_key};

fn run_step(home: &mut TestShard, command: Command) -> RequestOutcome {
    home.apply_request(ShardRequest { steps: vec![Step::Run(command)], ..ShardRequest::default() })
}

#[test]
fn leader_context_encoding_is_stable_and_0_1_0_decodes_as_version_1() {
    let cases = [
        (0, false, RuleVersion::V1),
        (1, true, RuleVersion::V1),
        (2, false, RuleVersion::V2),
        (3, true, RuleVersion::V2),
    ];
    for (flags, is_disk_full, rule_version) in cases {
        let leader_context =
            LeaderContext { wall_ms: 7, elapsed_ms: 9, is_disk_full, rule_version };
        assert_eq!(postcard::to_vec(&leader_context).unwrap(), [7, 9, flags]);
        assert_eq!(postcard::from_bytes::<LeaderContext>(&[7, 9, flags]).unwrap(), leader_context);
    }
    assert!(postcard::from_bytes::<LeaderContext>(&[7, 9, 4]).is_err());
}

#[test]
fn rule_version_1_accepts_set_on_full_disk() {
    for (rule_version, accepts_set) in [(RuleVersion::V1, true), (RuleVersion::V2, false)] {
        let mut home = TestShard::new();
        home.leader_context =
            LeaderContext { rule_version, is_disk_full: true, ..home.leader_context };
        let set = Command::Key { key: make_key("k"), op: KeyOp::Set(Box::default()) };
        assert_eq!(run_step(&mut home, set) != RequestOutcome::DiskFull, accepts_set);
        assert_eq!(
            home.run_command(Command::Exists(vec![make_key("k")])).reply,
            Reply::Integer(accepts_set.into())
        );
        let push = ListOp::Push { end: End::Back, items: ["a".into()].into(), create: true };
        let push = Command::List { key: make_key("l"), ops: vec![push] };
        assert_eq!(run_step(&mut home, push), RequestOutcome::DiskFull);
    }
}

#[test]
fn rule_version_1_accepts_rename_to_dead_letter_key() {
    for (rule_version, is_renamed) in [(RuleVersion::V1, true), (RuleVersion::V2, false)] {
        let mut home = TestShard::new();
        home.leader_context.rule_version = rule_version;
        home.run_command(make_create_group_command());
        home.run_command(make_group_command(GroupOp::Policy(vec![GroupSetting::DeadLetter(
            Some(make_key("dead")),
        )])));
        let transfer = Transfer { from: make_key("s"), to: make_key("dead"), replace: true };
        run_step(&mut home, Command::Rename(Box::new(transfer)));
        assert_eq!(
            home.run_command(Command::Exists(vec![make_key("dead")])).reply,
            Reply::Integer(is_renamed.into())
        );
    }
}
