//! Runs the examples in docs/guides/queues.md against a cluster.

use crate::fixture;

#[tokio::test]
async fn queue_examples_return_documented_replies() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[1].connect().await.unwrap();
    let blocks = include_str!("../docs/guides/queues.md").split("```console\n").skip(1);
    let examples = blocks.flat_map(|block| block.split("```").next().unwrap().lines());
    let lines: Vec<&str> = examples.filter(|line| !line.starts_with('#')).collect();
    assert!(lines.len() > 50, "too few example lines in docs/guides/queues.md");
    for exchange in lines.chunks(2) {
        let command: Vec<&str> = exchange[0].strip_prefix("> ").unwrap().split(' ').collect();
        let reply = format!("{:?}", client.send_command(&command).await.unwrap());
        let pattern = exchange[1].replace('[', "\\[").replace("...", "*");
        assert!(
            braid_protocol::matches_glob(pattern.as_bytes(), reply.as_bytes()),
            "{exchange:?}, but the reply was {reply}"
        );
    }
}
