//! Connects to Braid or Redis, and sends commands in pipelines.

use std::{fmt, io};

use redis::{Cmd, ConnectionInfo, FromRedisValue, IntoConnectionInfo, ToRedisArgs, Value};
use tokio_util::sync::CancellationToken;

use crate::line::Line;
use crate::reply_reader::ReplyReader;
use crate::transport::{Transport, open_transport};
use crate::{Blob, Error, Result};

const SCAN_COUNT: usize = 500;

/// A server's connection settings. `Display` shows the address, without credentials.
pub struct Endpoint {
    info: ConnectionInfo,
    url_db: Option<u16>,
    root_certificates: Option<Vec<u8>>,
    cancellation: CancellationToken,
}

impl Endpoint {
    /// `password` overrides the URL's. Once `cancellation` fires, only cleanup commands are sent.
    pub fn new(url: &str, password: Option<&str>, cancellation: CancellationToken) -> Result<Self> {
        let build_url_error = || {
            Error::InvalidAddress(
                "the URL must have the form redis://[USER[:PASSWORD]@]HOST[:PORT][/DB]",
            )
        };
        let url =
            redis::parse_redis_url(url).filter(|url| url.has_host()).ok_or_else(build_url_error)?;
        let db = Some(url.path().trim_matches('/')).filter(|db| !db.is_empty());
        let url_db = db.map(str::parse).transpose().map_err(|_| build_url_error())?;
        let info = url.into_connection_info().map_err(|_| build_url_error())?;
        let mut settings = info.redis_settings().clone();
        if let Some(password) = password {
            settings = settings.set_password(password);
        }
        Ok(Self {
            info: info.set_redis_settings(settings),
            url_db,
            root_certificates: None,
            cancellation,
        })
    }

    pub fn with_user(self, user: &str) -> Self {
        let settings = self.info.redis_settings().clone().set_username(user);
        Self { info: self.info.set_redis_settings(settings), ..self }
    }

    /// Sets PEM root certificates, which replace the system's for a `rediss://` URL.
    pub fn with_root_certificates(self, root_certificates: Option<Vec<u8>>) -> Self {
        Self { root_certificates, ..self }
    }

    /// The database number in the URL, if any.
    pub fn db(&self) -> Option<u16> {
        self.url_db
    }

    pub fn connect(&self) -> Result<ServerConnection> {
        let (address, cancellation) = (self.to_string(), self.cancellation.clone());
        let connection = open_transport(self.info.addr(), self.root_certificates.as_deref())
            .map(ReplyReader::new)
            .map_err(|error| build_connection_error(&address, &error))?;
        let mut server = ServerConnection { connection, address, cancellation, is_broken: false };
        let settings = self.info.redis_settings();
        let setup_commands = [
            settings.password().map(|it| build_command("AUTH", (settings.username(), it))),
            self.url_db.filter(|&db| db != 0).map(|db| build_command("SELECT", db)),
            Some(redis::cmd("PING")),
        ];
        match setup_commands.iter().flatten().try_for_each(|it| server.run_command::<()>(it)) {
            Err(Error::Rejected(cause)) => Err(Error::Connection { server: server.address, cause }),
            result => result.map(|()| server),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.addr().fmt(f)
    }
}

/// Commands that are sent in one write.
#[derive(Default)]
pub struct Pipeline {
    packed: Vec<u8>,
    /// For each reply, whether it is an intermediate reply of a transaction (`OK` or `QUEUED`).
    is_interim: Vec<bool>,
}

impl Pipeline {
    pub fn push(&mut self, command: &Cmd) {
        self.encode_command(command, false);
    }

    /// Adds `commands` inside `MULTI` and `EXEC`. Only the reply to `EXEC` is returned.
    pub fn push_transaction(&mut self, commands: &[Cmd]) {
        self.encode_command(&redis::cmd("MULTI"), true);
        commands.iter().for_each(|command| self.encode_command(command, true));
        self.encode_command(&redis::cmd("EXEC"), false);
    }

    pub fn size_bytes(&self) -> usize {
        self.packed.len()
    }

    fn encode_command(&mut self, command: &Cmd, is_interim: bool) {
        command.write_packed_command(&mut self.packed);
        self.is_interim.push(is_interim);
    }
}

impl FromIterator<Cmd> for Pipeline {
    fn from_iter<I: IntoIterator<Item = Cmd>>(commands: I) -> Self {
        let mut pipeline = Self::default();
        commands.into_iter().for_each(|command| pipeline.push(&command));
        pipeline
    }
}

pub struct ServerConnection {
    connection: ReplyReader<Box<dyn Transport>>,
    address: String,
    cancellation: CancellationToken,
    /// Whether an I/O error may have desynchronized the replies from the commands.
    is_broken: bool,
}

/// The replies of a pipeline or a transaction, in order.
pub struct Replies(std::vec::IntoIter<Value>);

impl ServerConnection {
    pub fn check_cancellation(&self) -> Result<()> {
        if self.cancellation.is_cancelled() { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn run_command<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        self.run_pipeline(&Pipeline::from_iter([command.clone()]))?.parse_next()
    }

    /// Runs `pipeline`. A command's error is returned as its reply, not as `Err`.
    pub fn run_pipeline(&mut self, pipeline: &Pipeline) -> Result<Replies> {
        self.check_cancellation()?;
        self.send_and_receive(pipeline)
    }

    /// Runs an `XRANGE` command, and parses its reply directly into lines.
    pub(crate) fn read_entries(&mut self, command: &Cmd) -> Result<Vec<Line>> {
        self.check_cancellation()?;
        self.exchange_messages(&command.get_packed_command(), ReplyReader::read_entries)?.or_else(
            |reply| {
                parse_reply::<()>(reply)
                    .and(Err(Error::UnexpectedReply("XRANGE did not return an array".into())))
            },
        )
    }

    /// Deletes `keys`, and ignores failures, because the keys have a TTL.
    pub fn delete_temporary_keys<'a>(&mut self, keys: impl IntoIterator<Item = &'a Blob>) {
        if !self.is_broken {
            let _ = self
                .send_and_receive(&keys.into_iter().map(|key| build_command("DEL", key)).collect());
        }
    }

    /// Returns the next page of keys and advances `cursor`, which becomes `None` after the last.
    pub fn scan_keys(
        &mut self,
        cursor: &mut Option<u64>,
        pattern: Option<&Blob>,
    ) -> Result<Option<Vec<Blob>>> {
        let Some(start_cursor) = *cursor else { return Ok(None) };
        let pattern = pattern.map(|pattern| ("MATCH", pattern));
        let (next_cursor, names): (u64, _) =
            self.run_command(&build_command("SCAN", (start_cursor, "COUNT", SCAN_COUNT, pattern)))?;
        *cursor = (next_cursor != 0).then_some(next_cursor);
        Ok(Some(names))
    }

    fn send_and_receive(&mut self, pipeline: &Pipeline) -> Result<Replies> {
        self.exchange_messages(&pipeline.packed, |connection| {
            let (mut replies, mut queue_error) = (Vec::new(), None);
            for &is_interim in &pipeline.is_interim {
                match connection.read_reply()? {
                    // The error from queuing a command is more specific than `EXECABORT`.
                    error @ Value::ServerError(_) if is_interim => {
                        queue_error.get_or_insert(error);
                    }
                    _ if is_interim => {}
                    reply => replies.push(queue_error.take().unwrap_or(reply)),
                }
            }
            Ok(Replies(replies.into_iter()))
        })
    }

    /// Sends `packed_commands`. `read_replies` must read all of their replies.
    fn exchange_messages<T>(
        &mut self,
        packed_commands: &[u8],
        read_replies: impl FnOnce(&mut ReplyReader<Box<dyn Transport>>) -> io::Result<T>,
    ) -> Result<T> {
        let transport = self.connection.get_mut();
        let result = transport.write_all(packed_commands).and_then(|()| transport.flush());
        let result = result.and_then(|()| read_replies(&mut self.connection));
        self.is_broken |= result.is_err();
        result.map_err(|error| build_connection_error(&self.address, &error))
    }
}

impl Replies {
    /// Takes the next reply unparsed, even if it is an error.
    pub fn take_raw_reply(&mut self) -> Value {
        self.0.next().unwrap_or_default()
    }

    pub fn parse_next<T: FromRedisValue>(&mut self) -> Result<T> {
        parse_reply(self.take_raw_reply())
    }

    /// Takes the next reply, which must be from `EXEC`, and returns the replies nested in it.
    pub fn take_transaction_replies(&mut self) -> Result<Self> {
        match self.take_raw_reply() {
            Value::Array(replies) => Ok(Self(replies.into_iter())),
            other => parse_reply::<()>(other)
                .and(Err(Error::UnexpectedReply("EXEC did not return an array".into()))),
        }
    }
}

pub fn build_command(name: &str, args: impl ToRedisArgs) -> Cmd {
    let mut command = redis::cmd(name);
    command.arg(args);
    command
}

pub fn parse_reply<T: FromRedisValue>(reply: Value) -> Result<T> {
    match reply {
        Value::ServerError(error) => Err(Error::Rejected(format!(
            "{} {}",
            error.code(),
            error.details().unwrap_or_default()
        ))),
        reply => Ok(T::from_redis_value(reply)?),
    }
}

fn build_connection_error(server: &str, error: &io::Error) -> Error {
    Error::Connection { server: server.to_owned(), cause: error.to_string() }
}
