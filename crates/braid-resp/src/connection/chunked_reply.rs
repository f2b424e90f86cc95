//! Encodes the replies that can be much larger than their typed `Reply`. They are sent in chunks as
//! they are encoded.

use std::io;

use braid_protocol::Reply;
use braid_protocol::reply::{
    AutoClaimed, GroupDetail, PendingRun, ReplyRows, StreamDetail, StreamInfo, StreamRead,
    StreamReadResult,
};
use braid_router::{Entries, FeedSlice, Format, Protocol, Response, Router};

use super::socket::Socket;
use crate::codec::Writer;
use crate::codec::reply::{write_ids, write_read_progress};

/// An entry has the same encoding in RESP2 and RESP3.
const ENTRY_FORMAT: Format = Format {
    protocol: Protocol::Resp,
    encode_entry: |buffer, _, id, fields| {
        Writer::append_to_buffer(buffer, |out| out.write_entry(id, fields))
    },
};

/// Whether `reply` must be encoded with [`write_chunked_reply`].
pub fn is_chunked_reply(reply: &Reply) -> bool {
    matches!(
        reply,
        Reply::Entries { .. }
            | Reply::Streams(_)
            | Reply::AutoClaimed(_)
            | Reply::Pending(_)
            | Reply::StreamInfo(_)
    )
}

pub async fn write_chunked_reply(
    socket: &mut Socket,
    router: &Router,
    response: Response,
) -> io::Result<()> {
    let (entries, feed_slices) = (response.entries, response.feed_slices.iter());
    let mut encoder = ChunkedEncoder { socket, router, entries, feed_slices };
    match &response.reply {
        Reply::Streams(streams) => encoder.write_streams(streams).await,
        Reply::AutoClaimed(claimed) => encoder.write_auto_claimed(claimed).await,
        Reply::Pending(runs) => encoder.write_pending_entries(runs, true).await,
        Reply::StreamInfo(info) => encoder.write_stream_info(info).await,
        reply => encoder.write_entries_or_ids(reply).await,
    }
}

struct ChunkedEncoder<'a> {
    socket: &'a mut Socket,
    router: &'a Router,
    entries: Entries,
    feed_slices: std::slice::Iter<'a, FeedSlice>,
}

impl ChunkedEncoder<'_> {
    fn output(&mut self) -> &mut Writer {
        &mut self.socket.output
    }

    /// Writes an array of entries, or of IDs only.
    async fn write_entries_or_ids(&mut self, reply: &Reply) -> io::Result<()> {
        match *reply {
            Reply::Entries { count, .. } => {
                self.output().begin_array(count as usize);
                self.write_rows(ReplyRows::Entries(count)).await
            }
            Reply::Ids(ref runs) => {
                write_ids(self.output(), runs);
                Ok(())
            }
            _ => Err(io::Error::other("unexpected reply type: expected entries or IDs")),
        }
    }

    async fn write_rows(&mut self, rows: ReplyRows) -> io::Result<()> {
        let mut written_count = 0;
        while written_count < rows.row_count() {
            if self.socket.has_full_chunk() {
                self.socket.send_chunk().await?;
            }
            if self.fill_chunk(rows, &mut written_count).is_none() {
                Box::pin(self.fetch_next_chunk()).await?;
            }
        }
        Ok(())
    }

    /// The array length is already sent, so a failed fetch can only be reported by disconnecting.
    async fn fetch_next_chunk(&mut self) -> io::Result<()> {
        self.socket.send_chunk().await?;
        match self.router.fetch_next_chunk(&mut self.entries).await {
            Ok(true) => return Ok(()),
            Ok(false) => tracing::error!("router returned fewer entries than its reply's count"),
            Err(cause) => {
                tracing::warn!(%cause, "entry fetch failed mid-reply; closing the client")
            }
        }
        Err(io::Error::other("reply is missing entries"))
    }

    /// Encodes `rows` from index `written_count` until a chunk is full. Returns `None` if the
    /// fetched entries are exhausted first.
    fn fill_chunk(&mut self, rows: ReplyRows, written_count: &mut u64) -> Option<()> {
        while *written_count < rows.row_count() && !self.socket.has_full_chunk() {
            let out = &mut self.socket.output;
            if let Some(feed_slice) = self.feed_slices.next() {
                out.write_raw(feed_slice.get_encoded_bytes(&ENTRY_FORMAT));
                *written_count += feed_slice.entry_count();
                continue;
            }
            match rows {
                ReplyRows::Entries(_) => {
                    let (id, fields) = self.entries.next_entry()?;
                    out.write_entry(id, fields)
                }
                ReplyRows::Claimed { idle_ms, delivery_count, .. } => {
                    let (id, fields) = self.entries.next_entry()?;
                    out.begin_array(4)
                        .write_id(id)
                        .write_fields(fields)
                        .write_integer(idle_ms)
                        .write_integer(delivery_count as i64)
                }
                ReplyRows::Deleted(run) => out
                    .begin_array(2)
                    .write_id(run.first.saturating_add(*written_count))
                    .write_null_array(),
            };
            *written_count += 1;
        }
        Some(())
    }

    async fn write_streams(&mut self, streams: &[StreamRead]) -> io::Result<()> {
        let stream_count = streams
            .iter()
            .filter(|stream| matches!(stream.result, StreamReadResult::Rows(_)))
            .count();
        let is_map = self.output().is_resp3();
        match stream_count {
            0 => self.output().write_null_array(),
            _ if is_map => self.output().begin_map(stream_count),
            _ => self.output().begin_array(stream_count),
        };
        for stream in streams {
            let StreamReadResult::Rows(row_groups) = &stream.result else { continue };
            if !is_map {
                self.output().begin_array(2);
            }
            self.output()
                .write_bulk(&stream.name)
                .begin_array(row_groups.iter().map(|rows| rows.row_count() as usize).sum());
            for &rows in row_groups {
                self.write_rows(rows).await?;
            }
        }
        Ok(())
    }

    async fn write_auto_claimed(&mut self, reply: &AutoClaimed) -> io::Result<()> {
        self.output().begin_array(3).write_id(reply.next);
        self.write_entries_or_ids(&reply.claimed).await?;
        write_ids(self.output(), &reply.deleted);
        Ok(())
    }

    async fn write_pending_entries(
        &mut self,
        runs: &[PendingRun],
        with_consumer: bool,
    ) -> io::Result<()> {
        self.output().begin_array(runs.iter().map(|run| run.ids.count as usize).sum());
        for run in runs {
            for index in 0..run.ids.count {
                let out = self.output().begin_array(3 + usize::from(with_consumer));
                out.write_id(run.ids.first.saturating_add(index));
                if with_consumer {
                    out.write_bulk(&run.consumer);
                }
                out.write_integer(run.time_ms).write_integer(run.delivery_count as i64);
                if self.socket.has_full_chunk() {
                    self.socket.send_chunk().await?;
                }
            }
        }
        Ok(())
    }

    async fn write_stream_info(&mut self, info: &StreamInfo) -> io::Result<()> {
        let out = self.output();
        out.begin_map(if matches!(info.detail, StreamDetail::Full { .. }) { 15 } else { 16 });
        out.write_bulk("length").write_integer(info.length);
        out.write_bulk("radix-tree-keys").write_integer(info.index_keys);
        out.write_bulk("radix-tree-nodes").write_integer(info.index_nodes);
        out.write_bulk("last-generated-id").write_id(info.last_generated);
        out.write_bulk("max-deleted-entry-id").write_id(info.max_deleted);
        out.write_bulk("entries-added").write_integer(info.entries_added as i64);
        out.write_bulk("recorded-first-entry-id").write_id(info.recorded_first);
        out.write_bulk("idmp-duration").write_integer(info.idempotency.duration_s);
        out.write_bulk("idmp-maxsize").write_integer(info.idempotency.max_size);
        out.write_bulk("pids-tracked").write_integer(info.idempotency.producers);
        out.write_bulk("iids-tracked").write_integer(info.idempotency.tracked);
        out.write_bulk("iids-added").write_integer(info.idempotency.added);
        out.write_bulk("iids-duplicates").write_integer(info.idempotency.duplicates);
        match &info.detail {
            StreamDetail::Summary { groups } => {
                out.write_bulk("groups").write_integer(*groups);
                for name in ["first-entry", "last-entry"] {
                    self.output().write_bulk(name);
                    match info.length {
                        0 => _ = self.output().write_null(),
                        _ => self.write_rows(ReplyRows::Entries(1)).await?,
                    }
                }
            }
            StreamDetail::Full { entry_count, groups } => {
                out.write_bulk("entries").begin_array(*entry_count as usize);
                self.write_rows(ReplyRows::Entries(*entry_count)).await?;
                self.output().write_bulk("groups").begin_array(groups.len());
                for group in groups {
                    self.write_group_detail(group).await?;
                }
            }
        }
        Ok(())
    }

    async fn write_group_detail(&mut self, group: &GroupDetail) -> io::Result<()> {
        let out = self.output().begin_map(8).write_bulk("name").write_bulk(&group.info.name);
        write_read_progress(out, &group.info);
        out.write_bulk("pel-count").write_integer(group.info.pending);
        out.write_bulk("nacked-count").write_integer(group.released_count).write_bulk("pending");
        self.write_pending_entries(&group.pending, true).await?;
        self.output().write_bulk("consumers").begin_array(group.consumers.len());
        for consumer in &group.consumers {
            let out = self.output().begin_map(5).write_bulk("name").write_bulk(&consumer.name);
            out.write_bulk("seen-time").write_integer(consumer.seen_unix_ms);
            out.write_bulk("active-time").write_integer(consumer.active_unix_ms);
            out.write_bulk("pel-count").write_integer(consumer.pending_count).write_bulk("pending");
            self.write_pending_entries(&consumer.pending, false).await?;
        }
        Ok(())
    }
}
