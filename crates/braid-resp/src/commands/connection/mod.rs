//! Handlers for the connection commands: `PING`, `SELECT`, `AUTH`, `HELLO`, `RESET` and `QUIT`.

pub mod client;

use braid_protocol::{CommandError, DATABASE_COUNT};
use braid_router::{Caller, DEFAULT_USER, LoginSource};

use self::client::parse_client_name;
use super::server::info::REDIS_VERSION;
use super::{ANY_INTEGER, Call, HandlerResult, require_integer};
use crate::client::ClientContext;
use crate::codec::Protocol;
use crate::error::{self, ErrorReply};
use crate::server::Server;

/// Handles `ECHO` and `PING`.
pub fn ping(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    match call.next() {
        Some(_) if !call.is_empty() => return Err(error::build_arity_error("ping").into()),
        text if context.session.is_subscriber_mode => {
            context.output.begin_array(2).write_bulk("pong").write_bulk(text.unwrap_or_default())
        }
        Some(text) => context.output.write_bulk(text),
        None => context.output.write_status("PONG"),
    };
    Ok(())
}

pub fn parse_db_index(text: &[u8]) -> Result<u8, CommandError> {
    let Ok(index) = i32::try_from(require_integer(text)?) else {
        let (low, high) = (i32::MIN, i32::MAX);
        let message = format!("value is out of range, value must between {low} and {high}");
        return Err(CommandError::from_message(message));
    };
    let db = u8::try_from(index).ok().filter(|&db| db < DATABASE_COUNT);
    db.ok_or_else(|| CommandError::from_message("DB index is out of range"))
}

pub fn select(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    context.session.db = parse_db_index(call.take())?;
    context.output.write_ok();
    Ok(())
}

pub async fn auth(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let user = match call.len() {
        1 if context.server.options.password.is_none() => {
            return Err(ErrorReply::from_message(
                "AUTH <password> called without any password configured for the default user. \
                 Are you sure your configuration is correct?",
            ));
        }
        1 => DEFAULT_USER.as_bytes(),
        2 => call.take(),
        _ => return Err(error::build_syntax_error().into()),
    };
    authenticate_user(context, user, call.take()).await?;
    context.output.write_ok();
    Ok(())
}

pub async fn hello(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let mut protocol = context.output.protocol;
    if !call.is_empty() {
        protocol = match call
            .take_integer_in(ANY_INTEGER, "Protocol version is not an integer or out of range")?
        {
            2 => Protocol::Resp2,
            3 => Protocol::Resp3,
            _ => return Err(ErrorReply::new("NOPROTO", "unsupported protocol version")),
        };
    }
    let (mut credentials, mut name) = (None, None);
    while !call.is_empty() {
        if call.take_option("auth", 2) {
            credentials = Some((call.take(), call.take()));
        } else if call.take_option("setname", 1) {
            name = Some(parse_client_name(call.take())?);
        } else {
            return Err(error::build_error_with_client_text(
                "Syntax error in HELLO option '",
                call.take(),
                "'",
            )
            .into());
        }
    }
    if let Some((user, password)) = credentials {
        authenticate_user(context, user, password).await?;
    }
    if !context.session.is_authenticated {
        return Err(ErrorReply::new(
            "NOAUTH",
            "HELLO must be called with the client already authenticated, otherwise the HELLO \
             <proto> AUTH <user> <pass> option can be used to authenticate the client and select \
             the RESP protocol version at the same time",
        ));
    }
    if let Some(name) = name {
        context.handle.info.lock().name = name;
    }
    let (id, out) = (context.handle.id, &mut *context.output);
    out.protocol = protocol;
    out.begin_map(7)
        .write_bulk("server")
        .write_bulk("redis")
        .write_bulk("version")
        .write_bulk(REDIS_VERSION);
    out.write_bulk("proto").write_integer(protocol as u8).write_bulk("id").write_integer(id);
    out.write_bulk("mode")
        .write_bulk("standalone")
        .write_bulk("role")
        .write_bulk("master")
        .write_bulk("modules")
        .begin_array(0);
    Ok(())
}

pub fn reset(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    context.session.reset(&context.server.options, context.handle);
    context.router_client.set_caller(Caller::default());
    context.handle.info.lock().name = Box::default();
    context.output.write_status("RESET").protocol = Protocol::Resp2;
    Ok(())
}

pub fn quit(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    context.output.write_ok();
    context.handle.close();
    Ok(())
}

async fn authenticate_user(
    context: &mut ClientContext<'_>,
    user: &[u8],
    password: &[u8],
) -> HandlerResult {
    let Server { options, router, .. } = context.server;
    let source = LoginSource::new(&options.login_throttle, context.handle.address.ip());
    let caller =
        Caller::log_in((user, password), &source, options.password.as_deref(), Some(router))
            .await?;
    // The existing subscriptions were authorized for the previous user.
    if context.session.subscription_counts() != [0; 3]
        && caller.user_name() != context.session.caller.user_name()
    {
        return Err(ErrorReply::from_message("unsubscribe before authenticating as another user"));
    }
    context.router_client.set_caller(caller.clone());
    context.session.log_in(caller, context.handle);
    Ok(())
}
