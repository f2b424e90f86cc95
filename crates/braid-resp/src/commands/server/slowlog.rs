//! Handlers for `SLOWLOG`.

use crate::client::ClientContext;
use crate::commands::{Call, HandlerResult};

/// Handles `SLOWLOG GET`.
pub fn slowlog_get(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let count = match call.len() {
        0 => 10,
        1 => call.take_integer_in(-1..=i64::MAX, "count should be greater than or equal to -1")?,
        _ => return Err(call.build_usage_error().into()),
    };
    let entries = context.server.slowlog.entries.lock();
    let newest_entries: Vec<_> =
        entries.iter().take(count.try_into().unwrap_or(usize::MAX)).collect();
    context.output.write_array(&newest_entries, |out, entry| {
        out.begin_array(6).write_integer(entry.id).write_integer(entry.unix_time.as_secs());
        out.write_integer(entry.elapsed.as_micros())
            .write_array(&entry.args, |out, arg| out.write_bulk(arg));
        out.write_bulk(entry.client_address.to_string()).write_bulk(&*entry.client_name)
    });
    Ok(())
}

/// Handles `SLOWLOG LEN`.
pub fn slowlog_len(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let length = context.server.slowlog.entries.lock().len();
    context.output.write_integer(length);
    Ok(())
}

/// Handles `SLOWLOG RESET`.
pub fn slowlog_reset(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    context.server.slowlog.entries.lock().clear();
    context.output.write_ok();
    Ok(())
}
