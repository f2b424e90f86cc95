//! Test helpers that build requests and decode responses.

use braid_protocol::command::{
    AddOptions, GroupOp, Position, Read, ReadFrom, Reader, Source, StreamOp, StreamSetting,
};
use braid_protocol::{BatchBuilder, Command, EntryId, Key, Reply};
use braid_router::{Append, Client, Error, Format, Protocol, Request, Response};

/// Builds an append of one entry per item of `values`, each with the single field `v`.
pub fn build_append<V: AsRef<str>>(key: &Key, values: impl IntoIterator<Item = V>) -> Request {
    let mut entries = BatchBuilder::default();
    for value in values {
        entries.push([b"v", value.as_ref().as_bytes()].into_iter());
    }
    Request::Append(Append { key: key.clone(), options: AddOptions::default(), entries })
}

pub fn build_stream_request(key: &Key, op: StreamOp) -> Request {
    Request::Command(Command::Stream { key: key.clone(), op })
}

pub fn build_partition_settings(key: &Key, partition_count: u16, is_keyed: bool) -> Request {
    let partition_by = StreamSetting::PartitionBy(is_keyed.then(|| "v".into()));
    build_stream_request(
        key,
        StreamOp::Settings(vec![StreamSetting::Partitions(Some(partition_count)), partition_by]),
    )
}

pub fn build_full_range(key: &Key, is_descending: bool) -> Request {
    build_stream_request(
        key,
        StreamOp::Range {
            low: EntryId::MIN,
            high: EntryId::MAX,
            count: None,
            descending: is_descending,
        },
    )
}

pub fn build_group_request(key: &Key, op: GroupOp) -> Request {
    Request::Command(Command::Group { key: key.clone(), group: "g".into(), op })
}

pub fn build_create_group(key: &Key) -> Request {
    let position = Position::Id(EntryId::MIN);
    build_group_request(key, GroupOp::Create { position, entries_read: None, create_stream: true })
}

pub fn build_read(keys: &[&Key], from: ReadFrom, consumer: Option<&str>) -> Command {
    Command::Read(Box::new(Read {
        sources: keys.iter().map(|&key| Source { key: key.clone(), from }).collect(),
        count: consumer.map(|_| 1),
        reader: consumer.map(|name| Reader {
            group: "g".into(),
            consumer: name.to_owned().into(),
            ..Reader::default()
        }),
        has_blocked: false,
    }))
}

pub fn build_group_read(keys: &[&Key], consumer: &str) -> Command {
    build_read(keys, ReadFrom::Undelivered, Some(consumer))
}

pub async fn run_request(client: &mut Client, request: Request) -> Result<Response, Error> {
    client.run_request(request).await
}

pub fn collect_entries(response: &Response) -> Vec<(EntryId, String)> {
    let to_text = |value: Option<&[u8]>| String::from_utf8(value.unwrap().to_vec()).unwrap();
    response.iter().map(|(id, fields)| (id, to_text(fields.find_value(b"v")))).collect()
}

pub const LINE_FORMAT: Format = Format {
    protocol: Protocol::Events,
    encode_entry: |output, _, id, fields| {
        output.extend(format!("{} ", id.to_bits()).bytes());
        output.extend(fields.find_value(b"v").unwrap().iter().chain(b"\n"));
    },
};

pub fn parse_lines(bytes: &[u8]) -> Vec<(EntryId, String)> {
    let rows = str::from_utf8(bytes).unwrap().lines().map(|line| line.split_once(' ').unwrap());
    rows.map(|(id, value)| (EntryId::from_bits(id.parse().unwrap()), value.into())).collect()
}

pub fn collect_values(response: &Response) -> Vec<String> {
    collect_entries(response).into_iter().map(|(_, value)| value).collect()
}

pub async fn read_all_values(client: &mut Client, key: &Key) -> Vec<String> {
    collect_values(&run_request(client, build_full_range(key, false)).await.unwrap())
}

pub async fn get_pending_count(client: &mut Client, key: &Key) -> u64 {
    match run_request(client, build_group_request(key, GroupOp::PendingSummary))
        .await
        .unwrap()
        .reply
    {
        Reply::PendingSummary(summary) => summary.count,
        other => panic!("{other:?}"),
    }
}
