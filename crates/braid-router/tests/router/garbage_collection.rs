use std::time::Duration;

use braid_protocol::Command;
use braid_protocol::command::{Precision, References, StreamOp, Threshold, Trim};
use braid_router::Request;
use braid_state_machine::GARBAGE_GRACE_PERIOD;
use tokio::time::sleep;

use crate::mock_cluster::MockCluster;
use crate::requests::*;

const COLLECTION_DELAY: Duration = Duration::from_secs(8);

#[tokio::test(start_paused = true)]
async fn trimmed_batches_and_their_rows_are_freed_after_grace_period() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    let mut remaining_row_counts = Vec::new();
    for _ in 0..2 {
        run_request(&mut client, build_partition_settings(key, 3, false)).await.unwrap();
        for value in 0..30 {
            run_request(&mut client, build_append(key, [value.to_string(), "and another".into()]))
                .await
                .unwrap();
        }
        sleep(GARBAGE_GRACE_PERIOD + COLLECTION_DELAY).await;
        assert_eq!(cluster.state.lock().batches.len(), 30);

        let (precision, references) = (Precision::Exact, References::Keep);
        let trim = Trim { threshold: Threshold::MaxLen(5), precision, references };
        run_request(&mut client, build_stream_request(key, StreamOp::Trim(trim))).await.unwrap();
        sleep(GARBAGE_GRACE_PERIOD - Duration::from_secs(1)).await;
        assert_eq!(cluster.state.lock().batches.len(), 30);
        sleep(COLLECTION_DELAY).await;
        assert_eq!(cluster.state.lock().batches.len(), 3);
        assert_eq!(read_all_values(&mut client, key).await.len(), 5);

        run_request(&mut client, Request::Command(Command::Delete(vec![key.clone()])))
            .await
            .unwrap();
        sleep(GARBAGE_GRACE_PERIOD + COLLECTION_DELAY).await;
        assert!(cluster.state.lock().batches.is_empty());
        remaining_row_counts.push(cluster.count_store_rows());
    }
    assert_eq!(remaining_row_counts[0], remaining_row_counts[1]);
    let idle_log_entry_count = cluster.count_log_entries();
    sleep(Duration::from_secs(60)).await;
    assert_eq!(
        cluster.count_log_entries(),
        idle_log_entry_count,
        "an idle cluster wrote to its log"
    );
}

#[tokio::test(start_paused = true)]
async fn unreferenced_staged_batches_are_freed_despite_proposal_failures() {
    let cluster = MockCluster::new(3, 1);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    let build_values = || (0..30).map(|user| user.to_string());
    client
        .run_pipeline(vec![
            build_partition_settings(key, 3, true),
            build_append(key, build_values()),
        ])
        .await;
    cluster.state.lock().should_reject_order_records = true;
    run_request(&mut client, build_append(key, build_values())).await.unwrap_err();
    assert!(cluster.state.lock().batches.len() >= 5);

    cluster.state.lock().fault_rate = 0.4;
    sleep(Duration::from_secs(200)).await;
    assert_eq!(cluster.state.lock().batches.len(), 3);
    assert_eq!(read_all_values(&mut client, key).await, build_values().collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn fenced_write_is_restaged_and_keeps_pipeline_order() {
    let cluster = MockCluster::new(3, 0);
    // The request timeout must outlast two garbage collection passes.
    let router = cluster.start_router_with_timeout(Duration::from_secs(10));
    let (mut client, key) = (router.create_client(), &cluster.find_key_in_shard(0));
    let build_values = |append_index: u8| (0..30).map(move |user| format!("{append_index}.{user}"));
    client
        .run_pipeline(vec![
            build_partition_settings(key, 3, true),
            build_append(key, build_values(0)),
        ])
        .await;
    cluster.state.lock().should_reject_order_records = true;
    let trigger_garbage_collection = async {
        sleep(Duration::from_millis(100)).await;
        let staged_batches: Vec<_> = cluster.state.lock().batches.keys().copied().collect();
        for _ in 0..2 {
            cluster.state.lock().clock_offset += GARBAGE_GRACE_PERIOD;
            sleep(Duration::from_secs(3)).await;
        }
        let mut state = cluster.state.lock();
        assert!(staged_batches.iter().any(|name| !state.batches.contains_key(name)));
        state.should_reject_order_records = false;
    };
    let pipeline = vec![
        build_append(key, build_values(1)),
        build_full_range(key, false),
        build_append(key, build_values(2)),
    ];
    let (results, ()) = tokio::join!(client.run_pipeline(pipeline), trigger_garbage_collection);
    assert_eq!(
        collect_values(results[1].as_ref().unwrap()),
        (0..2).flat_map(build_values).collect::<Vec<_>>()
    );
    assert_eq!(
        read_all_values(&mut client, key).await,
        (0..3).flat_map(build_values).collect::<Vec<_>>()
    );
}
