//! Emits a key's lines in order: first those in its snapshot, then the rest page by page.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{iter, thread};

use super::replies::{self, FieldMap};
use super::snapshot::{GroupSnapshot, SequencePrefix, Snapshot, build_range_command};
use super::{MAX_PAGE_ITEMS, Sink, TARGET_PAGE_BYTES};
use crate::line::{Id, Line, ValueType};
use crate::server::{ServerConnection, build_command};
use crate::{Blob, Error, Result, temporary_keys};

/// Limits page growth, because the first items are a poor estimate of the size of the rest.
const PAGE_GROWTH_FACTOR: usize = 8;
/// The minimum time between renewals of a copy's TTL, each of which is a replicated write.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

pub struct PageReader<'a> {
    fetcher: PageFetcher<'a>,
    sink: Sink<'a>,
    line_count: u64,
}

struct PageFetcher<'a> {
    server: &'a mut ServerConnection,
    /// The key to read: the original, or its copy.
    key: Blob,
    is_copy: bool,
    renewed_at: Instant,
}

/// The parameters of the next page to fetch.
struct PageQuery {
    offset: u64,
    /// The exclusive start of the ID range, in `XRANGE` syntax.
    after: String,
    count: usize,
}

impl PageQuery {
    /// Returns the query that follows `page`, which starts at `offset` in a sequence of `length`
    /// items, or `None` if `page` is the last.
    fn from_previous_page(page: &[Line], offset: u64, length: u64) -> Option<Self> {
        let after = format!("({}", page.last()?.entry_id().unwrap_or_default());
        let page_bytes: usize = page.iter().map(Line::size_bytes).sum();
        let max_count = (page.len() * TARGET_PAGE_BYTES / page_bytes).clamp(1, MAX_PAGE_ITEMS);
        let (offset, count) =
            (offset + page.len() as u64, max_count.min(page.len() * PAGE_GROWTH_FACTOR));
        let count = length.saturating_sub(offset).min(count as u64) as usize;
        (count > 0).then_some(Self { offset, after, count })
    }
}

impl<'a> PageReader<'a> {
    /// Emits a key. Emits [`Line::Abort`] and returns false if a live key lost snapshot entries.
    pub fn emit_key(
        server: &'a mut ServerConnection,
        snapshot: Snapshot,
        copy: Option<&Blob>,
        sink: Sink<'a>,
    ) -> Result<bool> {
        let is_live = copy.is_none() && !snapshot.is_complete();
        let Snapshot { header, stream, groups, contents } = snapshot;
        let (key, value_type) = (copy.unwrap_or(&header.name).clone(), header.kind);
        let last_id = stream.as_ref().map(|stream| stream.last_id).unwrap_or_default();
        sink(Line::Key(header))?;
        let fetcher =
            PageFetcher { server, key, is_copy: copy.is_some(), renewed_at: Instant::now() };
        let mut reader = Self { fetcher, sink, line_count: 0 };
        stream.map_or(Ok(()), |stream| reader.emit_line(Line::Stream(stream.into())))?;
        for GroupSnapshot { group, pending, consumers } in groups {
            let name = group.name.clone();
            reader.emit_line(Line::Group(group.into()))?;
            reader.emit_sequence(pending, |fetcher, query| {
                fetcher.fetch_pending_page(&name, query)
            })?;
            consumers
                .into_iter()
                .try_for_each(|consumer| reader.emit_line(Line::Consumer(consumer)))?;
        }
        let is_complete = reader.emit_sequence(contents, |fetcher, query| {
            fetcher.fetch_contents_page(value_type, last_id, query)
        })?;
        if is_live && (!is_complete || reader.fetcher.is_replaced(last_id)?) {
            return (reader.sink)(Line::Abort).map(|()| false);
        }
        (reader.sink)(Line::Close { lines: reader.line_count, index: None, checksum: None })?;
        Ok(true)
    }

    fn emit_line(&mut self, line: Line) -> Result<()> {
        self.line_count += 1;
        (self.sink)(line)
    }

    /// Emits at most `sequence.length` items, so it terminates even if a live key keeps growing.
    /// Returns whether it emitted that many. A second thread fetches one page ahead of the sink.
    fn emit_sequence(
        &mut self,
        SequencePrefix { items, length }: SequencePrefix,
        fetch_page: impl Fn(&mut PageFetcher<'a>, &PageQuery) -> Result<Vec<Line>> + Send,
    ) -> Result<bool> {
        let (fetcher, mut emitted_count) = (&mut self.fetcher, 0);
        let mut next_query = PageQuery::from_previous_page(&items, 0, length);
        thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(0);
            let has_more_pages = next_query.is_some();
            let fetch_pages = move || {
                while let Some(query) = next_query.take() {
                    let page = fetch_page(fetcher, &query);
                    let page = fetcher.renew_copy(&query, &page).and(page);
                    if let Ok(page) = &page {
                        next_query = PageQuery::from_previous_page(page, query.offset, length);
                    }
                    if sender.send(page).is_err() {
                        return;
                    }
                }
            };
            let fetched_pages = has_more_pages.then(|| {
                scope.spawn(fetch_pages);
                receiver
            });
            iter::once(Ok(items)).chain(fetched_pages.into_iter().flatten()).try_for_each(|page| {
                let page = page?;
                emitted_count += page.len() as u64;
                page.into_iter().try_for_each(&mut *self.sink)
            })
        })?;
        self.line_count += emitted_count;
        if self.fetcher.is_copy && emitted_count != length {
            return Err(Error::UnexpectedReply(format!(
                "received {emitted_count} items, expected {length}"
            )));
        }
        Ok(emitted_count == length)
    }
}

impl PageFetcher<'_> {
    /// Fetches a list's items, a sorted set's members, or a stream's entries up to `last_id`.
    fn fetch_contents_page(
        &mut self,
        value_type: ValueType,
        last_id: Id,
        PageQuery { offset, after, count }: &PageQuery,
    ) -> Result<Vec<Line>> {
        if value_type == ValueType::Stream {
            let command = build_command("XRANGE", (&self.key, after, last_id, "COUNT", count));
            return self.server.read_entries(&command);
        }
        let command = build_range_command(value_type, &self.key, *offset, *count);
        replies::parse_items(value_type, self.server.run_command(&command)?)
    }

    /// Fetches pending entries from a copy. A live key's snapshot already has all of them.
    fn fetch_pending_page(
        &mut self,
        group: &Blob,
        PageQuery { after, count, .. }: &PageQuery,
    ) -> Result<Vec<Line>> {
        let command = build_command("BRAID.PENDING", (&self.key, group, after, count));
        let rows = replies::parse_rows(self.server.run_command(&command)?)?;
        Ok(rows.into_iter().map(replies::build_pending_line).collect())
    }

    /// Renews a copy's TTL when that is due. Also renews it if `page` is short or was rejected,
    /// which fails with a more specific error if the copy no longer exists.
    fn renew_copy(&mut self, query: &PageQuery, page: &Result<Vec<Line>>) -> Result<()> {
        let is_needed = match page {
            Ok(page) => page.len() < query.count || self.renewed_at.elapsed() >= RENEWAL_INTERVAL,
            Err(error) => matches!(error, Error::Rejected(_)),
        };
        if !(self.is_copy && is_needed) {
            return Ok(());
        }
        self.renewed_at = Instant::now();
        let command = temporary_keys::build_renew_command(&self.key);
        temporary_keys::check_renewed(self.server.run_command(&command)?)
    }

    /// Whether the key was deleted, or now holds a stream whose last ID is below `last_id`.
    fn is_replaced(&mut self, last_id: Id) -> Result<bool> {
        match self.server.run_command::<FieldMap>(&build_command("XINFO", ("STREAM", &self.key))) {
            Err(error) if error.is_key_changed() => Ok(true),
            info => Ok(info?.take_field::<Id>("last-generated-id")? < last_id),
        }
    }
}
