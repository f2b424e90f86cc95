//! Handlers for `WATCH` and `UNWATCH`. `MULTI`, `EXEC` and `DISCARD` change how later commands are
//! dispatched, so they are in `connection::dispatch`.

use super::{Call, HandlerResult};
use crate::client::ClientContext;

pub async fn watch(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    let keys = call.collect_keys();
    let had_failed = context.session.begin_watch(&keys)?;
    context.check_timeout([])?;
    let watched_keys = context.router_client.watch_keys(keys).await?;
    context.session.finish_watch(watched_keys, had_failed);
    context.output.write_ok();
    Ok(())
}

pub fn unwatch(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    context.session.take_watched_keys();
    context.output.write_ok();
    Ok(())
}
