//! Tests of `MULTI` blocks and `PUBLISH` commands that share a pipeline with other commands.

use braid_harness::{Client, Value};

use crate::fixture;

async fn run_pipeline(client: &mut Client, lines: &str) -> Vec<Value> {
    let commands: Vec<Vec<&str>> =
        lines.split(';').map(|line| line.split_whitespace().collect()).collect();
    client.send_pipeline(&commands).await.unwrap()
}

fn collect_integers(reply: &Value) -> Vec<i64> {
    reply.as_array().unwrap().iter().map(|item| item.as_integer().unwrap()).collect()
}

#[tokio::test]
async fn pipelined_blocks_keep_order_and_boundaries() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    // The keys a, b and c have three different home shards.
    let replies = run_pipeline(
        &mut client,
        "RPUSH a 1; MULTI; RPUSH a 2; RPUSH a 3; EXEC; RPUSH a 4; \
         MULTI; RPUSH a 5; RPUSH b 1; RPUSH c 1; EXEC; MULTI; EXEC; MULTI; LLEN b; EXEC; LLEN a",
    )
    .await;
    assert_eq!([0, 5, 16].map(|index| replies[index].as_integer().unwrap()), [1, 4, 5]);
    let block_replies = [4, 10, 12, 15].map(|index| collect_integers(&replies[index]));
    assert_eq!(block_replies, [vec![2, 3], vec![5, 1, 1], vec![], vec![1]]);
}

#[tokio::test]
async fn full_stream_rejects_only_its_block_and_later_removals() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let setup =
        "XGROUP CREATE s g 0 MKSTREAM; BRAID.STREAM s MAX-BYTES 10 KEEP-UNREAD YES; RPUSH l 1";
    assert!(!run_pipeline(&mut client, setup).await.iter().any(Value::is_error));
    let replies = run_pipeline(
        &mut client,
        "MULTI; INCR n; XADD s * f longer-than-ten-bytes; EXEC; \
         MULTI; INCR n; LPOP l; EXEC; MULTI; INCR n; LLEN l; EXEC",
    )
    .await;
    let format_error = |reply: &Value| reply.clone().into_result().unwrap_err().to_string();
    assert!(format_error(&replies[3]).contains("FULL"), "{replies:?}");
    assert!(format_error(&replies[7]).contains("a write sent before it"), "{replies:?}");
    assert_eq!(collect_integers(&replies[11]), [1, 1]);
}

#[tokio::test]
async fn pipelined_publishes_and_writes_all_get_their_replies_in_order() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut subscriber = cluster.nodes[0].connect().await.unwrap();
    subscriber.run_command("SUBSCRIBE c").await.unwrap();
    let lines =
        "PUBLISH c 1; PUBLISH d 2; INCRBY n 5; PUBLISH c 3; PUBLISH c 4; MULTI; INCR n; EXEC";
    let replies = run_pipeline(&mut client, lines).await;
    assert_eq!([0, 1, 2, 3, 4].map(|index| replies[index].as_integer().unwrap()), [1, 0, 5, 1, 1]);
    assert_eq!(collect_integers(&replies[7]), [6]);
    for expected in ["1", "3", "4"] {
        let message = subscriber.read_reply().await.unwrap();
        assert_eq!(message.as_array().unwrap()[2].as_text().unwrap(), expected);
    }
}
