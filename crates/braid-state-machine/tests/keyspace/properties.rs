//! The properties of commands that have several keys or several operations.

use braid_protocol::Permission::{Admin, Read, Write};
use braid_protocol::command::{End, GroupSetting, ListOp, Transfer};
use braid_protocol::{Command, CommandAccess, CommandError, DiskUsage, Permission};

use crate::test_shard::make_key;

/// Pairs each permission with the name of its key, which is empty if it applies to the user.
fn list_permissions(command: &Command) -> Vec<(Permission, &str)> {
    let permissions = command.properties().iter_required_permissions();
    permissions
        .map(|(permission, key)| {
            (permission, key.map_or("", |key| str::from_utf8(&key.name).unwrap()))
        })
        .collect()
}

#[test]
fn destination_keys_require_only_write_permission() {
    let expected = [(Write, "from"), (Read, "from"), (Write, "to")];
    let transfer = Transfer { from: make_key("from"), to: make_key("to"), replace: true };
    assert_eq!(list_permissions(&Command::Copy(Box::new(transfer))), expected);
    let changes = vec![GroupSetting::Ordered(true), GroupSetting::DeadLetter(Some(make_key("to")))];
    let policy = Command::Policy { key: make_key("from"), group: "g".into(), changes };
    assert_eq!(list_permissions(&policy), expected);
}

#[test]
fn check_is_a_read_with_the_permissions_of_its_command() {
    let check = Command::Flush { db: None }.with_deferred_error(CommandError::no_such_key());
    assert_eq!(list_permissions(&check), [(Admin, "")]);
    assert_eq!(check.access_mode(), CommandAccess::Read);
}

#[test]
fn merged_operations_combine_their_properties() {
    let push = ListOp::Push { end: End::Back, items: ["a".into()].into(), create: true };
    let build_command = |op| Command::List { key: make_key("l"), ops: vec![op, push.clone()] };
    let blind_write = build_command(ListOp::Trim { start: 0, stop: 1 });
    assert_eq!(list_permissions(&blind_write), [(Write, "l")]);
    assert_eq!(blind_write.access_mode(), CommandAccess::Remove);
    assert_eq!(blind_write.properties().disk_usage, DiskUsage::Always);
    assert_eq!(list_permissions(&build_command(ListOp::Len)), [(Write, "l"), (Read, "l")]);
}

#[cfg(feature = "next-version")]
#[test]
fn touch_requires_next_version_and_reports_existence() {
    use braid_protocol::{ClusterVersion, Reply};

    let touch = Command::Touch { key: make_key("s") };
    assert_eq!(touch.properties().min_version, ClusterVersion::NEXT);
    assert_eq!(touch.access_mode(), CommandAccess::Write);
    let mut home = crate::test_shard::TestShard::new();
    assert_eq!(home.run_command(touch.clone()).reply, Reply::Integer(0));
    home.run_command(crate::test_shard::make_create_group_command());
    assert_eq!(home.run_command(touch).reply, Reply::Integer(1));
}
