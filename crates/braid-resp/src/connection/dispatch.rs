//! Looks up and validates each request, and adds it to a pipeline or to the open transaction.
//!
//! `MULTI`, `EXEC` and `DISCARD` take effect here, when they are parsed.

use super::pipeline::{Pipeline, ReplySource};
use crate::client::Session;
use crate::codec::{Args, KeywordExt, Limits};
use crate::commands::Call;
use crate::commands::table::{self, CommandSpec, Dispatch, MultiPolicy, RequiredPermission};
use crate::error::{self, ErrorReply};

/// A transaction is one proposal, so it has the same size limit as one request.
const MAX_QUEUED_BYTES: usize = Limits::MAX_REQUEST_BYTES;
const MAX_QUEUED_COMMANDS: usize = 1 << 20;

/// The input looks like an HTTP request. Rejecting it prevents cross-protocol attacks by web pages.
pub struct HttpRequestError;

#[derive(Default)]
pub struct Dispatcher {
    transaction: Option<Transaction>,
}

struct Transaction {
    /// `None` after a command has been rejected, in which case `EXEC` runs nothing.
    pipeline: Option<Box<Pipeline>>,
    command_count: usize,
    size_bytes: usize,
}

impl Dispatcher {
    /// The number of queued commands, or `None` outside `MULTI`.
    pub fn queued_count(&self) -> Option<usize> {
        self.transaction.as_ref().map(|transaction| transaction.command_count)
    }

    /// The memory used by the open transaction.
    pub fn queued_bytes(&self) -> usize {
        let get_queued_bytes = |transaction: &Transaction| {
            Some(transaction.pipeline.as_ref()?.overhead_bytes() + transaction.size_bytes)
        };
        self.transaction.as_ref().and_then(get_queued_bytes).unwrap_or(0)
    }

    /// Drops the open transaction, and the watched keys of `session`.
    pub fn clear_transaction(&mut self, session: &mut Session) {
        self.transaction = None;
        session.take_watched_keys();
    }

    /// Adds one request to `pipeline`, or queues it in the open transaction.
    #[inline]
    pub fn dispatch_request(
        &mut self,
        mut args: Args<'_>,
        session: &mut Session,
        pipeline: &mut Pipeline,
    ) -> Result<(), HttpRequestError> {
        let size_bytes = args.size_bytes();
        let Some(name) = args.next() else { return Ok(()) };
        let (command, raw_name) = match table::resolve_command(name, &mut args) {
            Ok(resolved) => resolved,
            Err(_) if name.is_keyword("post") || name.is_keyword("host:") => {
                return Err(HttpRequestError);
            }
            Err(error) => {
                self.reject_command(None, error.into(), session, pipeline);
                return Ok(());
            }
        };
        let call = Call { command, raw_name, db: pipeline.db, args };
        if let Err(error) = self.validate_call(&call, size_bytes, session) {
            self.reject_command(Some(command), error, session, pipeline);
            return Ok(());
        }
        let source = match (command.dispatch, &mut self.transaction) {
            (Dispatch::Multi, None) => self.begin_transaction(pipeline.db),
            (Dispatch::Exec, _) => match self.take_transaction(session) {
                ReplySource::Exec(block) if !session.is_watching() && block.can_be_pipelined() => {
                    pipeline.add_block(command, *block);
                    return Ok(());
                }
                source => source,
            },
            (Dispatch::Discard, _) => self.discard_transaction(session),
            (Dispatch::Multi, Some(_)) => build_error_source("MULTI calls can not be nested"),
            (Dispatch::Handler(_), Some(_)) if command.multi_policy == MultiPolicy::Fails => {
                build_error_source("WATCH inside MULTI is not allowed")
            }
            (Dispatch::Handler(handler), Some(transaction))
                if command.multi_policy == MultiPolicy::Queued =>
            {
                transaction.command_count += 1;
                transaction.size_bytes += size_bytes;
                if let Some(queued_pipeline) = &mut transaction.pipeline {
                    queued_pipeline.add_command(Call { db: queued_pipeline.db, ..call }, handler);
                }
                ReplySource::Queued
            }
            (Dispatch::Handler(handler), transaction) => {
                if command.multi_policy == MultiPolicy::Discards {
                    *transaction = None;
                }
                pipeline.add_command(call, handler);
                return Ok(());
            }
        };
        pipeline.push_slot(Some(command), source);
        Ok(())
    }

    #[inline]
    fn validate_call(
        &self,
        call: &Call<'_>,
        size_bytes: usize,
        session: &Session,
    ) -> Result<(), ErrorReply> {
        let command = call.command;
        if !command.accepts_arg_count(call.len()) {
            return Err(error::build_arity_error(command.name).into());
        }
        if !session.is_authenticated && command.permission != RequiredPermission::NoAuth {
            return Err(ErrorReply::new("NOAUTH", "Authentication required."));
        }
        // Most admin commands never reach the router, so check here. The router checks the keys.
        if command.permission == RequiredPermission::Admin {
            session.caller.require_permission(braid_router::Permission::Admin)?;
        }
        if session.is_subscriber_mode && !command.is_allowed_in_subscriber_mode {
            return Err(ErrorReply::from_message(format!(
                "Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET \
                 are allowed in this context",
                command.name
            )));
        }
        match (&self.transaction, command.multi_policy) {
            (Some(_), MultiPolicy::Rejected) => {
                Err(ErrorReply::from_message("Command not allowed inside a transaction"))
            }
            (Some(transaction), MultiPolicy::Queued)
                if transaction.command_count >= MAX_QUEUED_COMMANDS
                    || transaction.size_bytes + size_bytes > MAX_QUEUED_BYTES =>
            {
                Err(ErrorReply::from_message(format!(
                    "a transaction may contain at most {MAX_QUEUED_COMMANDS} commands and {} MiB",
                    MAX_QUEUED_BYTES >> 20
                )))
            }
            _ => Ok(()),
        }
    }

    fn reject_command(
        &mut self,
        command: Option<&'static CommandSpec>,
        mut error: ErrorReply,
        session: &mut Session,
        pipeline: &mut Pipeline,
    ) {
        if command.is_some_and(|command| matches!(command.dispatch, Dispatch::Exec)) {
            error = error::build_exec_abort_error(&error);
            self.clear_transaction(session);
        } else if let Some(transaction) = &mut self.transaction {
            transaction.pipeline = None;
        }
        pipeline.push_slot(command, ReplySource::Rejected(error));
    }

    fn begin_transaction(&mut self, db: u8) -> ReplySource {
        let mut pipeline = Box::new(Pipeline::new(db));
        pipeline.is_transaction = true;
        self.transaction =
            Some(Transaction { pipeline: Some(pipeline), command_count: 0, size_bytes: 0 });
        ReplySource::Ok
    }

    fn take_transaction(&mut self, session: &mut Session) -> ReplySource {
        match self.transaction.take() {
            None => build_error_source("EXEC without MULTI"),
            Some(Transaction { pipeline: Some(pipeline), .. }) => ReplySource::Exec(pipeline),
            Some(_) => {
                session.take_watched_keys();
                let message = "Transaction discarded because of previous errors.";
                ReplySource::Failed(ErrorReply::new("EXECABORT", message))
            }
        }
    }

    fn discard_transaction(&mut self, session: &mut Session) -> ReplySource {
        if self.transaction.take().is_none() {
            return build_error_source("DISCARD without MULTI");
        }
        session.take_watched_keys();
        ReplySource::Ok
    }
}

fn build_error_source(message: &'static str) -> ReplySource {
    ReplySource::Failed(ErrorReply::from_message(message))
}
