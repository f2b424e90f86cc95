//! Tests of the Redis protocol at the socket level.

mod blocks;
mod framing;
mod introspection;
mod overload;
mod pipelines;
mod sessions;

use std::net::SocketAddr;

use braid_harness::{Client, DEFAULT_TIMEOUT, wait_until, wire};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Runs each `COMMAND => reply` line of `script` and asserts the reply. An expected reply that ends
/// in `...` is a prefix.
pub async fn assert_replies(client: &mut Client, script: &str) {
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (command, expected) = line.split_once(" => ").unwrap();
        let reply = client.send_command(&command.split(' ').collect::<Vec<_>>()).await.unwrap();
        let reply = format!("{reply:?}").replace("\\'", "'");
        match expected.strip_suffix("...") {
            Some(prefix) => assert!(reply.starts_with(prefix), "{line}, but the reply was {reply}"),
            None => assert_eq!(reply, expected, "{command}"),
        }
    }
}

/// Encodes `commands` as RESP arrays, splitting the arguments at spaces.
fn encode_commands(commands: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for command in commands {
        wire::encode_command(&mut bytes, &command.split(' ').collect::<Vec<_>>());
    }
    bytes
}

/// Sends `bytes` on a new connection without reading any reply.
async fn connect_and_send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    timeout(DEFAULT_TIMEOUT, socket.write_all(bytes))
        .await
        .expect("the node stopped reading")
        .unwrap();
    socket
}

/// Reads from `socket` until the node closes the connection.
async fn read_until_closed(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    timeout(DEFAULT_TIMEOUT, socket.read_to_end(&mut bytes))
        .await
        .expect("the connection stayed open")
        .unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

async fn fetch_text_reply(client: &mut Client, command: &str) -> String {
    client.run_command(command).await.unwrap().as_text().unwrap().to_owned()
}

async fn wait_for_text(client: &mut Client, command: &str, substring: &str) {
    let has_substring =
        async || Ok(fetch_text_reply(client, command).await.contains(substring).then_some(()));
    wait_until(substring, has_substring).await.unwrap();
}

pub async fn wait_for_clients_line(client: &mut Client, line: &str) {
    wait_for_text(client, "INFO clients", &format!("\n{line}\r")).await;
}
