//! Parses a command's usage string into the argument tree that redis-cli uses for hints.

use std::iter::Peekable;

pub struct Argument {
    pub kind: ArgumentKind,
    pub is_optional: bool,
    pub is_repeated: bool,
}

pub enum ArgumentKind {
    Keyword(&'static str),
    Value(&'static str),
    Sequence(Vec<Argument>),
    OneOf(Vec<Argument>),
}

impl Argument {
    /// A lowercase word is a value, and any other word is a keyword. `[x]` is optional, `<x>` only
    /// groups, `|` separates the alternatives in either, and `...` repeats the preceding argument.
    pub fn parse_usage(usage: &'static str) -> Vec<Self> {
        let is_delimiter = |c| matches!(c, '[' | ']' | '<' | '>' | '|' | '.' | ' ');
        let tokens = usage.split_inclusive(is_delimiter).flat_map(|segment| {
            let (word, delimiter) = segment.split_at(segment.trim_end_matches(is_delimiter).len());
            [word, delimiter.trim()]
        });
        parse_sequence(&mut tokens.filter(|token| !token.is_empty()).peekable())
    }

    fn new(kind: ArgumentKind) -> Self {
        Self { kind, is_optional: false, is_repeated: false }
    }

    /// Combines `parts` with `build_kind`. A single part is returned unchanged.
    fn from_parts(parts: Vec<Self>, build_kind: fn(Vec<Self>) -> ArgumentKind) -> Self {
        <[Self; 1]>::try_from(parts)
            .map_or_else(|parts| Self::new(build_kind(parts)), |[part]| part)
    }
}

fn parse_sequence(tokens: &mut Peekable<impl Iterator<Item = &'static str>>) -> Vec<Argument> {
    let mut arguments = Vec::new();
    while let Some(token) = tokens.next_if(|token| !matches!(*token, "]" | ">" | "|")) {
        let mut argument = match token {
            "[" | "<" => {
                let mut choices =
                    vec![Argument::from_parts(parse_sequence(tokens), ArgumentKind::Sequence)];
                while tokens.next() == Some("|") {
                    choices
                        .push(Argument::from_parts(parse_sequence(tokens), ArgumentKind::Sequence));
                }
                Argument::from_parts(choices, ArgumentKind::OneOf)
            }
            _ if token.starts_with(char::is_lowercase) => Argument::new(ArgumentKind::Value(token)),
            _ => Argument::new(ArgumentKind::Keyword(token)),
        };
        argument.is_optional |= token == "[";
        while tokens.next_if_eq(&".").is_some() {
            argument.is_repeated = true;
        }
        arguments.push(argument);
    }
    arguments
}
