//! Handlers for `COMMAND` and every `HELP` subcommand, generated from the command table.

use braid_protocol::matches_glob;

use crate::client::ClientContext;
use crate::codec::{self, Args, KeywordExt, Writer};
use crate::commands::table::{
    self, Argument, ArgumentKind, COMMANDS, CommandSpec, Dispatch, Handler, KeySpec,
    RequiredPermission,
};
use crate::commands::{Call, HandlerResult};
use crate::error::{self, ErrorReply};

pub fn show_help(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    let (parent, _) = call.command.split_name().unwrap_or_default();
    let subcommands =
        table::find_command(parent.as_bytes()).map_or(&[][..], CommandSpec::subcommands);
    let out = context.output.begin_array(1 + 2 * subcommands.len());
    out.write_status(&format!("{} <subcommand> [argument ...], one of:", parent.to_uppercase()));
    for spec in subcommands {
        let name = spec.name[parent.len() + 1..].to_uppercase();
        out.write_status(format!("{name} {}", spec.usage).trim_end());
        out.write_status(&format!("    {}", spec.summary));
    }
    Ok(())
}

/// Handles `COMMAND COUNT`.
pub fn count_commands(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    context.output.write_integer(iter_top_level_commands().count());
    Ok(())
}

/// Handles `COMMAND` and `COMMAND INFO`.
pub fn describe_commands(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    context.output.write_array(&find_requested_specs(&call)?, |out, spec| match spec {
        Some(spec) => write_command_info(out, spec),
        None => out.write_null(),
    });
    Ok(())
}

/// Handles `COMMAND DOCS`.
pub fn document_commands(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    let specs: Vec<_> = find_requested_specs(&call)?.into_iter().flatten().collect();
    let out = context.output.begin_map(specs.len());
    specs.into_iter().for_each(|spec| write_command_docs(out, spec));
    Ok(())
}

/// Handles `COMMAND LIST`.
pub fn list_commands(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let mut specs: Vec<&CommandSpec> = COMMANDS.iter().collect();
    if call.len() == 3 && call.take_keyword("filterby") {
        let (filter_type, value) = (call.take(), call.take().to_ascii_lowercase());
        if filter_type.is_keyword("pattern") {
            specs.retain(|spec| matches_glob(&value, spec.name.as_bytes()));
        } else if filter_type.is_keyword("aclcat") {
            specs.retain(|spec| {
                list_acl_categories(spec).iter().any(|name| value.is_keyword(&name[1..]))
            });
        } else if filter_type.is_keyword("module") {
            specs.clear();
        } else {
            return Err(error::build_syntax_error().into());
        }
    }
    call.expect_end()?;
    context.output.write_array(&specs, |out, spec| out.write_bulk(spec.name));
    Ok(())
}

/// Handles `COMMAND GETKEYS`.
pub fn get_keys(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let (spec, _) = table::resolve_command(call.take(), &mut call.args)
        .map_err(|_| ErrorReply::from_message("Invalid command specified"))?;
    if spec.keys == KeySpec::None {
        return Err(ErrorReply::from_message("The command has no key arguments"));
    }
    if !spec.accepts_arg_count(call.len()) {
        return Err(ErrorReply::from_message("Invalid number of arguments specified for command"));
    }
    let keys: Vec<_> = extract_keys(spec, call.args).iter().collect();
    if keys.is_empty() {
        return Err(ErrorReply::from_message("Invalid arguments specified for command"));
    }
    context.output.write_array(&keys, |out, key| out.write_bulk(key));
    Ok(())
}

fn extract_keys<'a>(spec: &CommandSpec, mut args: Args<'a>) -> Args<'a> {
    let key_count = match spec.keys {
        KeySpec::None => 0,
        KeySpec::First(count) => count.into(),
        KeySpec::All => args.len(),
        KeySpec::AllButLast => args.len() - 1,
        KeySpec::Counted(position) => {
            args.take_many(position.into());
            codec::parse_integer(args.take())
                .map(|count| count as usize)
                .filter(|&count| count <= args.len())
                .unwrap_or(0)
        }
        KeySpec::Streams => {
            while let Some(word) = args.next().filter(|word| !word.is_keyword("streams")) {
                // Skip the group and consumer names, because either may be "streams".
                args.take_many(if word.is_keyword("group") { 2 } else { 0 });
            }
            args.len() / 2
        }
    };
    args.take_many(key_count)
}

fn iter_top_level_commands() -> impl Iterator<Item = &'static CommandSpec> {
    COMMANDS.iter().filter(|spec| !spec.is_subcommand())
}

/// Looks up each command named in `call`. Returns all top-level commands if there are no names.
fn find_requested_specs(call: &Call<'_>) -> Result<Vec<Option<&'static CommandSpec>>, ErrorReply> {
    // The reply for one name can be 100 times the size of the name.
    const MAX_NAMES: usize = 4096;
    match call.len() {
        0 => Ok(iter_top_level_commands().map(Some).collect()),
        1..=MAX_NAMES => Ok(call.iter().map(table::find_command).collect()),
        _ => {
            Err(ErrorReply::from_message(format!("at most {MAX_NAMES} command names are allowed")))
        }
    }
}

fn list_acl_categories(spec: &CommandSpec) -> Vec<&'static str> {
    let permission_category = match spec.permission {
        RequiredPermission::NoAuth | RequiredPermission::Login => None,
        RequiredPermission::Read => Some("@read"),
        RequiredPermission::Write => Some("@write"),
        RequiredPermission::Admin => Some("@admin"),
    };
    permission_category.into_iter().chain(spec.group.acl_category()).collect()
}

fn write_command_info<'a>(out: &'a mut Writer, spec: &CommandSpec) -> &'a mut Writer {
    let mut flags = match spec.permission {
        RequiredPermission::NoAuth => vec!["no_auth"],
        RequiredPermission::Login => vec![],
        RequiredPermission::Read => vec!["readonly"],
        RequiredPermission::Write => vec!["write"],
        RequiredPermission::Admin => vec!["admin"],
    };
    if matches!(spec.dispatch, Dispatch::Handler(Handler::Blocking(_))) {
        flags.push("blocking");
    }
    let first_key_index = i16::from(spec.name_word_count);
    let positions = match spec.keys {
        KeySpec::None => [0; 3],
        KeySpec::First(count) => [first_key_index, first_key_index + i16::from(count) - 1, 1],
        KeySpec::All => [first_key_index, -1, 1],
        KeySpec::AllButLast => [first_key_index, -2, 1],
        KeySpec::Streams | KeySpec::Counted(_) => {
            flags.push("movablekeys");
            [0; 3]
        }
    };
    write_status_set(out.begin_array(10).write_bulk(spec.name).write_integer(spec.arity), &flags);
    for position in positions {
        out.write_integer(position);
    }
    write_status_set(out, &list_acl_categories(spec));
    // The command tips and key specifications are empty.
    out.begin_set(0).begin_set(0);
    match spec.subcommands() {
        [] => _ = out.begin_set(0),
        subcommands => out.write_array(subcommands, write_command_info),
    }
    out
}

fn write_command_docs(out: &mut Writer, spec: &CommandSpec) {
    let (subcommands, arguments) = (spec.subcommands(), Argument::parse_usage(spec.usage));
    let list_count = usize::from(!subcommands.is_empty()) + usize::from(!arguments.is_empty());
    out.write_bulk(spec.name).begin_map(2 + list_count);
    out.write_bulk("summary")
        .write_bulk(spec.summary)
        .write_bulk("group")
        .write_bulk(spec.group.as_str());
    if !arguments.is_empty() {
        out.write_bulk("arguments").write_array(&arguments, write_argument_docs);
    }
    if !subcommands.is_empty() {
        out.write_bulk("subcommands").begin_map(subcommands.len());
        subcommands.iter().for_each(|spec| write_command_docs(out, spec));
    }
}

fn write_argument_docs<'a>(out: &'a mut Writer, argument: &Argument) -> &'a mut Writer {
    let (name, argument_type) = match argument.kind {
        ArgumentKind::Keyword(word) => (word, "pure-token"),
        ArgumentKind::Value(name) => (name, if name.ends_with("key") { "key" } else { "string" }),
        ArgumentKind::Sequence(_) => ("group", "block"),
        ArgumentKind::OneOf(_) => ("choice", "oneof"),
    };
    out.begin_map(4)
        .write_bulk("name")
        .write_bulk(name.to_lowercase())
        .write_bulk("type")
        .write_bulk(argument_type);
    let flags = [(argument.is_optional, "optional"), (argument.is_repeated, "multiple")];
    let flags: Vec<_> =
        flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
    write_status_set(out.write_bulk("flags"), &flags);
    match &argument.kind {
        ArgumentKind::Keyword(word) => _ = out.write_bulk("token").write_bulk(word),
        ArgumentKind::Value(name) => _ = out.write_bulk("display_text").write_bulk(name),
        ArgumentKind::Sequence(parts) | ArgumentKind::OneOf(parts) => {
            out.write_bulk("arguments").write_array(parts, write_argument_docs);
        }
    }
    out
}

fn write_status_set(out: &mut Writer, words: &[&str]) {
    words.iter().fold(out.begin_set(words.len()), |out, word| out.write_status(word));
}
