//! Handlers for the server commands. `TIME`, `WAIT` and `WAITAOF` are in this file.

pub mod acl;
pub mod cluster;
pub mod command;
pub mod config;
pub mod info;
pub mod slowlog;

use super::{Call, HandlerResult};
use crate::client::ClientContext;
use crate::clock::get_unix_time;
use crate::error::ErrorReply;

pub fn time(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let now = get_unix_time();
    context.output.begin_array(2).write_decimal(now.as_secs()).write_decimal(now.subsec_micros());
    Ok(())
}

pub fn wait(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    call.take_integer()?;
    call.take_timeout()?;
    let replica_count = count_synced_followers(context);
    context.output.write_integer(replica_count);
    Ok(())
}

pub fn waitaof(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    if !(0..=1).contains(&call.take_integer()?) {
        return Err(ErrorReply::from_message("value is out of range, value must between 0 and 1"));
    }
    call.take_integer_in(0..=i64::MAX, "value is out of range, must be positive")?;
    call.take_timeout()?;
    let replica_count = count_synced_followers(context);
    context.output.begin_array(2).write_integer(1).write_integer(replica_count);
    Ok(())
}

/// A write is acknowledged only after a majority has synced it, so `WAIT` never has to block. With
/// more than one storage node, a majority includes at least one replica besides the leader.
fn count_synced_followers(context: &ClientContext<'_>) -> u8 {
    (context.server.router.storage_node_count() > 1).into()
}
