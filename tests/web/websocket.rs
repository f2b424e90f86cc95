//! Tests of the WebSocket route, and a client for it.
use braid_harness::{DEFAULT_TIMEOUT, Node};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::fixture;

pub struct WebSocketClient(WebSocketStream<TcpStream>);

impl WebSocketClient {
    pub async fn open(node: &Node, query: &str) -> Self {
        let url = format!("ws://{}/v1/socket{query}", node.http_address);
        Self(
            client_async(url, TcpStream::connect(node.http_address).await.unwrap())
                .await
                .unwrap()
                .0,
        )
    }

    pub async fn send_request(&mut self, request: Value) -> Value {
        self.0.send(Message::text(request.to_string())).await.unwrap();
        self.receive_message().await
    }

    /// Returns the next message other than a heartbeat, or the close reason as a JSON string.
    pub async fn receive_message(&mut self) -> Value {
        loop {
            let message =
                match timeout(DEFAULT_TIMEOUT, self.0.next()).await.unwrap().unwrap().unwrap() {
                    Message::Close(frame) => frame.unwrap().reason.as_str().into(),
                    message => serde_json::from_slice::<Value>(&message.into_data()).unwrap(),
                };
            if message != json!({"type": "heartbeat"}) {
                return message;
            }
        }
    }
}

#[tokio::test]
async fn websocket_subscribes_to_multiple_streams() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    for command in ["XADD a 1 f old", "XADD a MAXLEN 1 2 f kept", "SET text v"] {
        client.run_command(command).await.unwrap();
    }
    let build_entry = |stream, id, value| json!({"type": "entry", "stream": stream, "id": id, "fields": [["f", value]]});
    let mut socket = WebSocketClient::open(&cluster.nodes[0], "").await;
    let subscribe_reply =
        socket.send_request(json!({"type": "subscribe", "stream": "a", "from": "0"})).await;
    assert_eq!(subscribe_reply, json!({"type": "subscribed", "stream": "a", "id": "0-0"}));
    assert_eq!(
        socket.receive_message().await,
        json!({"type": "gap", "stream": "a", "after": "0-0", "through": "1-0"})
    );
    assert_eq!(socket.receive_message().await, build_entry("a", "2-0", "kept"));
    assert_eq!(
        socket.send_request(json!({"type": "subscribe", "stream": "b"})).await["type"],
        "subscribed"
    );
    assert_eq!(
        socket.send_request(json!({"type": "subscribe", "stream": "text"})).await["status"],
        409
    );
    assert_eq!(socket.send_request(json!({"type": "shout"})).await["status"], 400);
    client.run_command("XADD a 3 f 新").await.unwrap();
    assert_eq!(socket.receive_message().await, build_entry("a", "3-0", "新"));

    assert_eq!(
        socket.send_request(json!({"type": "unsubscribe", "stream": "a"})).await["type"],
        "unsubscribed"
    );
    client.run_command("XADD a 4 f unwanted").await.unwrap();
    client.run_command("XADD b 1 f first").await.unwrap();
    assert_eq!(socket.receive_message().await, build_entry("b", "1-0", "first"));
    for index in 0..64 {
        let reply =
            socket.send_request(json!({"type": "subscribe", "stream": index.to_string()})).await;
        assert_eq!(reply["type"], if index < 63 { "subscribed" } else { "error" });
    }
}
