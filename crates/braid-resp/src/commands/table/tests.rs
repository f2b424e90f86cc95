//! Checks that the command table is self-consistent and matches docs/reference/commands.md.

use super::*;
use crate::codec::OwnedArgs;

#[test]
fn every_command_resolves_by_uppercase_name() {
    for spec in COMMANDS {
        let name = spec.name.to_uppercase();
        let words = OwnedArgs::new(name.split('|').map(str::as_bytes));
        let mut args = words.as_args();
        let (resolved, _) = resolve_command(args.take(), &mut args).unwrap();
        assert_eq!(resolved.table_index(), spec.table_index(), "{name}");
    }
}

#[test]
fn resolve_rejects_packed_name_collisions() {
    let no_args = OwnedArgs::new(std::iter::empty());
    for name in ["", "\0xadd", "xadd\0", "xbraid.partitions", "xgroup|create"] {
        assert!(resolve_command(name.as_bytes(), &mut no_args.as_args()).is_err(), "{name:?}");
    }
}

/// Returns the minimum number of words that satisfies `arguments`.
fn count_min_words(arguments: &[Argument]) -> usize {
    let count_words = |argument: &Argument| match &argument.kind {
        _ if argument.is_optional => 0,
        ArgumentKind::Keyword(_) | ArgumentKind::Value(_) => 1,
        ArgumentKind::Sequence(parts) => count_min_words(parts),
        ArgumentKind::OneOf(choices) => choices.chunks(1).map(count_min_words).min().unwrap(),
    };
    arguments.iter().map(count_words).sum()
}

/// Returns the commands that can run, which excludes containers of subcommands.
fn iter_runnable_commands() -> impl Iterator<Item = &'static CommandSpec> {
    COMMANDS.iter().filter(|spec| spec.subcommands().is_empty() || spec.accepts_arg_count(0))
}

#[test]
fn usage_matches_arity() {
    for spec in iter_runnable_commands().filter(|spec| !spec.summary.starts_with("Fails")) {
        let min_count = count_min_words(&Argument::parse_usage(spec.usage));
        assert!(
            spec.accepts_arg_count(min_count),
            "{}: arity exceeds the usage's minimum",
            spec.name
        );
        assert!(
            min_count == 0 || !spec.accepts_arg_count(min_count - 1),
            "{}: arity is below the usage's minimum",
            spec.name
        );
    }
}

#[test]
fn command_reference_matches_table() {
    let reference = include_str!("../../../../../docs/reference/commands.md");
    let (_, section) = reference.split_once("\n## Every command\n").unwrap();
    let actual_rows: Vec<&str> = section.lines().filter(|line| line.starts_with("| `")).collect();
    let format_row = |spec: &CommandSpec| {
        let line = format!("{} {}", spec.name.replace('|', " ").to_uppercase(), spec.usage);
        format!("| `{}` | {} |", line.trim_end().replace('|', "\\|"), spec.summary)
    };
    let expected_rows: Vec<String> = iter_runnable_commands()
        .filter(|spec| !spec.name.ends_with("|help"))
        // No release has this command.
        .filter(|spec| spec.name != "braid.touch")
        .map(format_row)
        .collect();
    assert!(
        actual_rows == expected_rows,
        "docs/reference/commands.md should have these rows:\n{}",
        expected_rows.join("\n")
    );
}
