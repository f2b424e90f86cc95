//! The text format of a session with a server. Formatting and parsing a transcript round-trip
//! without loss.
//!
//! | Line | Meaning |
//! |---|---|
//! | `a> XLEN s` | Connection `a` sends a command. `a`, `b2` and `c1` are on nodes 1, 2 and 3. |
//! | `a\| XLEN s` | Connection `a` sends a command in the same write as the previous line. |
//! | `a< 3` | The connection's next reply. A `RESP2` or `RESP3` prefix limits it to one protocol. |
//! | `a. blocked` | The connection's command is blocked. |
//! | `sleep 100` | Sleep for 100 milliseconds. |
//!
//! In a command, `""` is an empty argument, `\xNN` a byte, and `@b` connection `b`'s client ID.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

/// A shorter blocking timeout is allowed to expire. One at least this long is treated as infinite.
pub const MIN_LONG_BLOCK_MS: i64 = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Resp2,
    Resp3,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Transcript(pub Vec<Line>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Line {
    /// A comment or a blank line.
    Comment(String),
    Sleep {
        ms: u64,
    },
    Send {
        client: String,
        command: Command,
        is_pipelined: bool,
    },
    Reply {
        client: String,
        only_protocol: Option<Protocol>,
        text: String,
    },
    Blocked {
        client: String,
    },
}

/// A command in transcript syntax.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command(pub String);

/// The parsed arguments of a blocking pop or move on a list or a sorted set.
#[derive(Debug, PartialEq, Eq)]
pub struct BlockingPop<'a> {
    pub is_list: bool,
    pub sources: Vec<&'a str>,
    /// The key to which a move pushes the item.
    pub destination: Option<&'a str>,
    /// `None` if the timeout argument is not a decimal number.
    pub timeout_ms: Option<i64>,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Resp2, Self::Resp3];
}

impl Command {
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.0.split_ascii_whitespace()
    }

    /// Returns the uppercase command name, including any subcommand, such as `XINFO GROUPS`.
    pub fn get_name(&self) -> String {
        let mut words = self.words().map(str::to_ascii_uppercase);
        let first = words.next().unwrap_or_default();
        match (first.as_str(), words.next()) {
            ("XGROUP" | "XINFO" | "CLIENT" | "CONFIG" | "MEMORY", Some(second)) => {
                format!("{first} {second}")
            }
            _ => first,
        }
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.words().any(|word| word.eq_ignore_ascii_case(option))
    }

    /// Returns the word that follows each occurrence of `option`.
    pub fn get_option_values<'a>(&'a self, option: &'a str) -> impl Iterator<Item = &'a str> {
        let pairs = self.words().zip(self.words().skip(1));
        pairs.filter(move |(word, _)| word.eq_ignore_ascii_case(option)).map(|(_, next)| next)
    }

    pub fn get_numeric_option_values<'a>(&'a self, option: &'a str) -> impl Iterator<Item = i64> {
        self.get_option_values(option).filter_map(|number| number.parse().ok())
    }

    pub fn parse_blocking_pop(&self) -> Option<BlockingPop<'_>> {
        let name = Some(self.get_name()).filter(|name| name.starts_with('B'))?;
        let words: Vec<_> = self.words().skip(1).collect();
        let (sources, destination, timeout) = match (name.as_str(), &words[..]) {
            ("BLPOP" | "BRPOP" | "BZPOPMIN" | "BZPOPMAX", [keys @ .., timeout]) => {
                (keys, None, timeout)
            }
            ("BLMOVE" | "BRPOPLPUSH", [_, destination_key, .., timeout]) => {
                (&words[..1], Some(*destination_key), timeout)
            }
            ("BLMPOP" | "BZMPOP", [timeout, count, rest @ ..]) => {
                (rest.get(..count.parse().ok()?)?, None, timeout)
            }
            _ => return None,
        };
        Some(BlockingPop {
            is_list: !name.starts_with("BZ"),
            sources: sources.into(),
            destination,
            timeout_ms: timeout.parse().ok().map(|seconds: f64| (seconds * 1e3).ceil() as i64),
        })
    }

    /// Whether the command may block until another connection acts.
    pub fn can_block_indefinitely(&self) -> bool {
        let is_indefinite = |ms| ms == 0 || ms >= MIN_LONG_BLOCK_MS;
        self.get_name().starts_with("XREAD")
            && self.get_numeric_option_values("BLOCK").any(is_indefinite)
            || self.parse_blocking_pop().and_then(|pop| pop.timeout_ms).is_some_and(is_indefinite)
    }

    /// Whether this is a `BRAID.*` command, which is never sent to Redis.
    pub fn is_braid_only(&self) -> bool {
        self.get_name().starts_with("BRAID.")
    }
}

/// Decodes the escape sequences in one `word` of a command.
pub fn unescape_word(word: &str) -> Result<Vec<u8>> {
    if word == "\"\"" {
        return Ok(Vec::new());
    }
    let mut segments = word.split("\\x");
    let mut bytes = Vec::from(segments.next().unwrap_or_default());
    for segment in segments {
        let (byte, rest) = segment
            .split_at_checked(2)
            .and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest)))
            .with_context(|| format!("`\\x` needs two hexadecimal digits in `{word}`"))?;
        bytes.push(byte);
        bytes.extend_from_slice(rest.as_bytes());
    }
    Ok(bytes)
}

impl Line {
    pub fn from_command(client: &str, command: impl Into<String>) -> Self {
        Self::Send { client: client.into(), command: Command(command.into()), is_pipelined: false }
    }

    /// Returns the commands at the start of `lines` that are sent in one write.
    pub fn get_leading_pipeline(lines: &[Self]) -> Vec<&Command> {
        let Some((Self::Send { client: sender, command, .. }, rest)) = lines.split_first() else {
            return Vec::new();
        };
        let pipelined_commands = rest.iter().map_while(|line| match line {
            Self::Send { client, command, is_pipelined: true } if client == sender => Some(command),
            _ => None,
        });
        std::iter::once(command).chain(pipelined_commands).collect()
    }

    /// Whether the line records server behaviour, rather than being part of the script.
    pub fn is_recorded(&self) -> bool {
        matches!(self, Self::Reply { .. } | Self::Blocked { .. })
    }
}

impl Transcript {
    /// Merges the RESP2 and RESP3 recordings of one script. Identical replies are written once.
    pub fn merge(resp2: Self, resp3: Self) -> Result<Self> {
        ensure!(
            resp2.0.len() == resp3.0.len(),
            "the RESP2 and RESP3 recordings have different line counts"
        );
        let mut lines = Vec::new();
        for pair in resp2.0.into_iter().zip(resp3.0) {
            match pair {
                (resp2_line, resp3_line) if resp2_line == resp3_line => lines.push(resp2_line),
                (Line::Reply { client, text, .. }, Line::Reply { text: resp3_text, .. }) => {
                    let build_reply = |protocol, text| Line::Reply {
                        client: client.clone(),
                        only_protocol: Some(protocol),
                        text,
                    };
                    lines.extend([
                        build_reply(Protocol::Resp2, text),
                        build_reply(Protocol::Resp3, resp3_text),
                    ]);
                }
                (resp2_line, resp3_line) => {
                    bail!("RESP2 had `{resp2_line}` where RESP3 had `{resp3_line}`")
                }
            }
        }
        Ok(Self(lines))
    }
}

impl FromStr for Line {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        if line.is_empty() || line.starts_with('#') {
            return Ok(Self::Comment(line.into()));
        }
        let syntax_error =
            "expected `a> COMMAND`, `a| COMMAND`, `a< REPLY`, `a. blocked` or `sleep MS`";
        let (head, rest) = line.split_once(' ').context(syntax_error)?;
        if head == "sleep" {
            return Ok(Self::Sleep { ms: rest.parse().context("`sleep` takes milliseconds")? });
        }
        let client = head.strip_suffix(['>', '|', '<', '.']).context(syntax_error)?.to_owned();
        ensure!(
            client.starts_with(['a', 'b', 'c']),
            "connection name {client:?} must start with a, b or c"
        );
        Ok(match &head[client.len()..] {
            "<" => {
                let (only_protocol, text) = match rest.split_once(' ') {
                    Some(("RESP2", text)) => (Some(Protocol::Resp2), text),
                    Some(("RESP3", text)) => (Some(Protocol::Resp3), text),
                    _ => (None, rest),
                };
                Self::Reply { client, only_protocol, text: text.into() }
            }
            "." if rest == "blocked" => Self::Blocked { client },
            "." => bail!(syntax_error),
            marker => {
                let command = Command(rest.into());
                command.words().try_for_each(|word| unescape_word(word).map(drop))?;
                Self::Send { client, command, is_pipelined: marker == "|" }
            }
        })
    }
}

impl FromStr for Transcript {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().enumerate();
        lines
            .map(|(line_index, line)| {
                line.trim().parse().with_context(|| format!("line {}", line_index + 1))
            })
            .collect::<Result<_>>()
            .map(Self)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Resp2 { "RESP2" } else { "RESP3" })
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Comment(text) => f.write_str(text),
            Self::Sleep { ms } => write!(f, "sleep {ms}"),
            Self::Send { client, command, is_pipelined } => {
                write!(f, "{client}{} {}", if *is_pipelined { '|' } else { '>' }, command.0)
            }
            Self::Reply { client, only_protocol: None, text } => write!(f, "{client}< {text}"),
            Self::Reply { client, only_protocol: Some(only_protocol), text } => {
                write!(f, "{client}< {only_protocol} {text}")
            }
            Self::Blocked { client } => write!(f, "{client}. blocked"),
        }
    }
}

impl fmt::Display for Transcript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE_TRANSCRIPT: &str =
        "# note\n\na> XLEN \\xff\na| PING\na< 0\na< RESP3 +PONG\nb2. blocked\n";

    #[test]
    fn parser_accepts_crlf_and_byte_order_mark() {
        let contents = format!("\u{feff}{}", SAMPLE_TRANSCRIPT.replace('\n', "\r\n"));
        assert_eq!(contents.parse::<Transcript>().unwrap().to_string(), SAMPLE_TRANSCRIPT);
    }

    #[test]
    fn parse_error_includes_line_number_and_cause() {
        let error = "a> PING\na> ECHO \\xf".parse::<Transcript>().unwrap_err();
        assert_eq!(format!("{error:#}"), "line 2: `\\x` needs two hexadecimal digits in `\\xf`");
    }
}
