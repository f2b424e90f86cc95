//! Encodes group and consumer summaries. Field order is fixed, because clients read by position.

use braid_protocol::reply::{ConsumerInfo, GroupInfo, PendingSummary};

use crate::codec::Writer;

pub fn write_pending_summary(out: &mut Writer, summary: &PendingSummary) {
    out.begin_array(4).write_integer(summary.count);
    let Some((lowest, highest)) = summary.bounds else {
        out.write_null().write_null().write_null_array();
        return;
    };
    out.write_id(lowest).write_id(highest);
    out.write_array(&summary.consumers, |out, (name, count)| {
        out.begin_array(2).write_bulk(name).write_decimal(*count)
    });
}

pub fn write_group_info<'a>(out: &'a mut Writer, group: &GroupInfo) -> &'a mut Writer {
    out.begin_map(6).write_bulk("name").write_bulk(&group.name);
    out.write_bulk("consumers").write_integer(group.consumers);
    out.write_bulk("pending").write_integer(group.pending);
    write_read_progress(out, group)
}

/// Writes the three fields that describe the group's read position.
pub fn write_read_progress<'a>(out: &'a mut Writer, group: &GroupInfo) -> &'a mut Writer {
    out.write_bulk("last-delivered-id").write_id(group.last_delivered);
    out.write_bulk("entries-read").write_integer_or_null(group.entries_read.map(u64::cast_signed));
    out.write_bulk("lag").write_integer_or_null(group.lag)
}

pub fn write_consumer_info<'a>(out: &'a mut Writer, consumer: &ConsumerInfo) -> &'a mut Writer {
    out.begin_map(4).write_bulk("name").write_bulk(&consumer.name);
    out.write_bulk("pending").write_integer(consumer.pending);
    out.write_bulk("idle").write_integer(consumer.idle_ms);
    out.write_bulk("inactive").write_integer(consumer.inactive_ms)
}
