//! Tests of the gRPC API through its generated client, with a Redis client on the same streams.

mod appends;
mod external_clients;
mod groups;
mod reads;
mod service;

use braid_api::v1::braid_client::BraidClient;
use braid_api::v1::{AppendRequest, Entry, Field, NewEntry};
use braid_harness::{Client, DEFAULT_TIMEOUT, Node};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status, Streaming};

pub fn create_channel(node: &Node) -> Channel {
    Endpoint::from_shared(format!("http://{}", node.http_address)).unwrap().connect_lazy()
}

pub fn create_stub(node: &Node) -> BraidClient<Channel> {
    BraidClient::new(create_channel(node))
}

/// Builds a request with one entry per value, each with the single field `v`.
pub fn build_append_request(stream: &str, values: &[impl AsRef<[u8]>]) -> AppendRequest {
    let build_entry = |value: &[u8]| NewEntry { fields: vec![Field::new("v", value)] };
    let entries = values.iter().map(|value| build_entry(value.as_ref())).collect();
    AppendRequest { stream: stream.into(), entries, ..Default::default() }
}

/// Returns each entry's ID and the value of its field `v`.
pub fn extract_rows(entries: &[Entry]) -> Vec<(String, String)> {
    let extract_value =
        |entry: &Entry| String::from_utf8(entry.get("v").unwrap().to_vec()).unwrap();
    entries.iter().map(|entry| (entry.id.clone(), extract_value(entry))).collect()
}

/// Reads all of `stream` with `XRANGE`. Returns each entry's ID and the value of its field `v`.
pub async fn read_stored_rows(redis: &mut Client, stream: &str) -> Vec<(String, String)> {
    let entries = redis.send_command(&["XRANGE", stream, "-", "+"]).await.unwrap();
    let rows = entries.as_array().unwrap().iter().map(|entry| {
        let [id, fields] = entry.as_array().unwrap() else { panic!("{entry:?}") };
        (id.as_text().unwrap().into(), fields.get_field("v").unwrap().as_text().unwrap().into())
    });
    rows.collect()
}

/// Runs `command` and returns its reply in `Debug` format.
pub async fn run_redis_command(redis: &mut Client, command: &str) -> String {
    format!("{:?}", redis.run_command(command).await.unwrap())
}

pub async fn await_with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEFAULT_TIMEOUT, future).await.expect("the future timed out")
}

async fn receive_message<T>(messages: &mut Streaming<T>) -> T {
    await_with_timeout(messages.message()).await.unwrap().unwrap()
}

#[track_caller]
fn assert_rejected<T: std::fmt::Debug>(
    result: Result<T, Status>,
    expected_code: Code,
    expected_error: &str,
) {
    let status = result.unwrap_err();
    assert!(
        status.code() == expected_code && status.message().contains(expected_error),
        "{status:?}"
    );
    assert_eq!(status.metadata().get(braid_api::OUTCOME).unwrap(), braid_api::NOT_APPLIED);
}
