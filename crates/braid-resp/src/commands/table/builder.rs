//! `const` constructors for the rows of the command table.

use super::{
    CommandGroup, CommandSpec, Dispatch, Handler, KeySpec, LocalHandler, MultiPolicy,
    RequiredPermission,
};
use crate::client::ClientContext;
use crate::commands::server::command;
use crate::commands::{BlockingParseResult, Call, HandlerResult, ParseResult};

pub(super) const fn new_spec(
    group: CommandGroup,
    name: &'static str,
    arity: i8,
    permission: RequiredPermission,
    keys: KeySpec,
    dispatch: Dispatch,
) -> CommandSpec {
    let (name_word_count, multi_policy) = (count_name_words(name), MultiPolicy::Queued);
    CommandSpec {
        name,
        name_word_count,
        arity,
        group,
        permission,
        keys,
        dispatch,
        multi_policy,
        is_allowed_in_subscriber_mode: false,
        summary: "",
        usage: "",
    }
}

const fn count_name_words(name: &str) -> u8 {
    let mut rest = name.as_bytes();
    while let [first, remainder @ ..] = rest {
        if *first == b'|' {
            return 2;
        }
        rest = remainder;
    }
    1
}

pub(super) const fn new_help_spec(group: CommandGroup, name: &'static str) -> CommandSpec {
    new_spec(
        group,
        name,
        2,
        RequiredPermission::Login,
        KeySpec::None,
        run_locally(command::show_help),
    )
    .with_summary("Lists the subcommands.")
}

pub(super) const fn route_command(parse: fn(&mut Call<'_>) -> ParseResult) -> Dispatch {
    Dispatch::Handler(Handler::Route(parse))
}

pub(super) const fn route_blocking(parse: fn(&mut Call<'_>) -> BlockingParseResult) -> Dispatch {
    Dispatch::Handler(Handler::Blocking(parse))
}

pub(super) const fn run_locally(
    handler: fn(&mut ClientContext<'_>, Call<'_>) -> HandlerResult,
) -> Dispatch {
    Dispatch::Handler(Handler::Local(LocalHandler::Sync(handler)))
}

impl CommandSpec {
    pub(super) const fn with_summary(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }

    pub(super) const fn with_usage(self, usage: &'static str) -> Self {
        Self { usage, ..self }
    }

    pub(super) const fn with_multi_policy(self, multi_policy: MultiPolicy) -> Self {
        Self { multi_policy, ..self }
    }

    pub(super) const fn allow_in_subscriber_mode(self) -> Self {
        Self { is_allowed_in_subscriber_mode: true, ..self }
    }
}
