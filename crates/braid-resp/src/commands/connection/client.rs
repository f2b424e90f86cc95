//! Handlers for `CLIENT`, which covers only this node's connections.

use std::collections::HashSet;
use std::sync::Arc;

use braid_protocol::CommandError;

use crate::client::ClientContext;
use crate::codec::KeywordExt;
use crate::commands::server::acl;
use crate::commands::{ANY_INTEGER, Call, HandlerResult, POSITIVE, require_integer};
use crate::error::{self, ErrorReply};
use crate::server::clients::{ClientHandle, UnblockReason};

/// Limits client and library names, which are kept per connection and copied into each listing.
const MAX_LABEL_BYTES: usize = 4096;

/// Handles `CLIENT ID`.
pub fn get_id(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let id = context.handle.id;
    context.output.write_integer(id);
    Ok(())
}

/// Handles `CLIENT GETNAME`.
pub fn get_name(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let name = context.handle.info.lock().name.clone();
    context.output.write_bulk_or_null(Some(&*name).filter(|name| !name.is_empty()));
    Ok(())
}

/// Handles `CLIENT SETNAME`.
pub fn set_name(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    context.handle.info.lock().name = parse_client_name(call.take())?;
    context.output.write_ok();
    Ok(())
}

/// Handles `CLIENT SETINFO`.
pub fn set_info(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let (attribute, value) = (call.take(), call.take());
    if attribute.is_keyword("lib-name") {
        context.handle.info.lock().library_name = parse_label(attribute, value)?;
    } else if attribute.is_keyword("lib-ver") {
        context.handle.info.lock().library_version = parse_label(attribute, value)?;
    } else {
        return Err(
            error::build_error_with_client_text("Unrecognized option '", attribute, "'").into()
        );
    }
    context.output.write_ok();
    Ok(())
}

/// Handles `CLIENT INFO`.
pub fn get_info(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let line = format_client(context.handle);
    context.output.write_verbatim(&line);
    Ok(())
}

/// Handles `CLIENT LIST`.
pub fn list_clients(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let clients = &context.server.clients;
    let mut handles = Vec::new();
    if call.take_option("id", 1) {
        // Deduplicate the IDs, so that a short request cannot produce a very large reply.
        let mut seen_ids = HashSet::new();
        while !call.is_empty() {
            let id = call.take_integer_in(ANY_INTEGER, "Invalid client ID")? as u64;
            handles.extend(clients.get(id).filter(|_| seen_ids.insert(id)));
        }
    } else if call.len() == 2 && call.take_keyword("type") {
        handles = clients.list_open();
        filter_by_type(&mut handles, call.take())?;
    } else {
        call.expect_end()?;
        handles = clients.list_open();
    }
    context
        .output
        .write_verbatim(&handles.iter().map(|handle| format_client(handle)).collect::<String>());
    Ok(())
}

/// Handles `CLIENT KILL`.
pub async fn kill_clients(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let mut handles = context.server.clients.list_open();
    if call.len() == 1 {
        let address = call.take();
        let target = handles.iter().find(|handle| address == handle.address.to_string().as_bytes());
        target.ok_or_else(|| ErrorReply::from_message("No such client"))?.close();
        context.output.write_ok();
        return Ok(());
    }
    if apply_kill_filters(context, &mut call, &mut handles).await? {
        handles.retain(|handle| handle.id != context.handle.id);
    }
    handles.iter().for_each(|handle| handle.close());
    context.output.write_integer(handles.len());
    Ok(())
}

/// Handles `CLIENT UNBLOCK`.
pub fn unblock_client(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let id = call.take();
    let unblock_reason = match call.next() {
        _ if !call.is_empty() => return Err(call.build_usage_error().into()),
        Some(reason) if reason.is_keyword("error") => UnblockReason::Error,
        Some(reason) if !reason.is_keyword("timeout") => {
            return Err(ErrorReply::from_message(
                "CLIENT UNBLOCK reason should be TIMEOUT or ERROR",
            ));
        }
        _ => UnblockReason::Timeout,
    };
    let handle = context.server.clients.get(require_integer(id)? as u64);
    context
        .output
        .write_integer(u8::from(handle.is_some_and(|handle| handle.unblock(unblock_reason))));
    Ok(())
}

pub(crate) fn parse_client_name(text: &[u8]) -> Result<Box<str>, CommandError> {
    parse_label(b"Client names", text)
}

/// Validates `text`, the value of `attribute`, so that it cannot corrupt a `CLIENT LIST` line.
fn parse_label(attribute: &[u8], text: &[u8]) -> Result<Box<str>, CommandError> {
    if !text.iter().all(u8::is_ascii_graphic) {
        let message = " cannot contain spaces, newlines or special characters.";
        return Err(error::build_error_with_client_text("", attribute, message));
    }
    if text.len() > MAX_LABEL_BYTES {
        let message = format!(" cannot be longer than {MAX_LABEL_BYTES} bytes.");
        return Err(error::build_error_with_client_text("", attribute, &message));
    }
    Ok(String::from_utf8_lossy(text).into())
}

/// Retains the `handles` that match every filter. Returns `SKIPME`: whether to exclude the caller.
async fn apply_kill_filters(
    context: &mut ClientContext<'_>,
    call: &mut Call<'_>,
    handles: &mut Vec<Arc<ClientHandle>>,
) -> Result<bool, ErrorReply> {
    let mut skip_me = true;
    while !call.is_empty() {
        let value = call.peek(1);
        if call.take_option("id", 1) {
            let id = call.take_integer_in(POSITIVE, "client-id should be greater than 0")?;
            handles.retain(|handle| handle.id == id as u64);
        } else if call.take_option("maxage", 1) {
            let max_age_s =
                call.take_integer_in(ANY_INTEGER, "maxage is not an integer or out of range")?;
            if max_age_s <= 0 {
                return Err(ErrorReply::from_message("maxage should be greater than 0"));
            }
            handles.retain(|handle| handle.opened_at.elapsed().as_secs() >= max_age_s as u64);
        } else if call.take_option("type", 1) {
            filter_by_type(handles, call.take())?;
        } else if call.take_option("addr", 1) {
            call.take();
            handles.retain(|handle| value == handle.address.to_string().as_bytes());
        } else if call.take_option("laddr", 1) {
            call.take();
            handles.retain(|handle| value == handle.local_address.to_string().as_bytes());
        } else if call.take_option("user", 1) {
            acl::check_user_exists(context, call.take()).await?;
            handles.retain(|handle| value == handle.info.lock().user_name().as_bytes());
        } else if (value.is_keyword("yes") || value.is_keyword("no"))
            && call.take_option("skipme", 1)
        {
            skip_me = call.take().is_keyword("yes");
        } else {
            return Err(error::build_syntax_error().into());
        }
    }
    Ok(skip_me)
}

fn filter_by_type(
    handles: &mut Vec<Arc<ClientHandle>>,
    client_type: &[u8],
) -> Result<(), CommandError> {
    if !["normal", "master", "replica", "slave", "pubsub"]
        .iter()
        .any(|name| client_type.is_keyword(name))
    {
        return Err(error::build_error_with_client_text("Unknown client type '", client_type, "'"));
    }
    handles.retain(|handle| {
        client_type.is_keyword(if handle.is_subscriber() { "pubsub" } else { "normal" })
    });
    Ok(())
}

/// Formats a `CLIENT LIST` line. The buffer fields are always 0, but client libraries require them.
fn format_client(handle: &ClientHandle) -> String {
    let info = handle.info.lock();
    let [sub, psub, ssub] = info.subscription_counts;
    let flags = match info.queued_count {
        Some(_) => "x",
        None if info.is_blocked => "b",
        None if sub + psub + ssub > 0 => "P",
        None => "N",
    };
    format!(
        "id={} addr={} laddr={} fd={} name={} age={} idle={} flags={flags} db={} sub={sub} \
         psub={psub} ssub={ssub} multi={} watch={} \
         qbuf=0 qbuf-free=0 argv-mem=0 multi-mem=0 obl=0 oll=0 omem=0 \
         tot-mem=0 events=r cmd={} user={} redir=-1 resp={} lib-name={} lib-ver={} \
         tot-cmds={}\n",
        handle.id,
        handle.address,
        handle.local_address,
        handle.file_descriptor,
        info.name,
        handle.opened_at.elapsed().as_secs(),
        info.last_active_at.elapsed().as_secs(),
        info.db,
        info.queued_count.map_or(-1, |count| count as i64),
        info.watched_key_count,
        info.last_command_name.unwrap_or("NULL"),
        info.user_name(),
        info.protocol as u8,
        info.library_name,
        info.library_version,
        info.command_count,
    )
}
