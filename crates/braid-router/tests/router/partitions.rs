use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use braid_protocol::command::{Expiry, KeyOp, StreamOp};
use braid_protocol::{Command, EntryId, Reply, ShardId};
use braid_router::{Error, Request};
use futures_util::future::join_all;

use crate::mock_cluster::MockCluster;
use crate::requests::*;

#[tokio::test(start_paused = true)]
async fn entries_are_appended_exactly_once_despite_lost_and_duplicated_proposals() {
    for seed in 0..12 {
        let cluster = MockCluster::new(3, seed);
        let (routers, key) =
            ([cluster.start_router(), cluster.start_router()], &cluster.find_key_in_shard(0));
        let mut reader = routers[0].create_client();
        run_request(&mut reader, build_partition_settings(key, 5, seed % 2 == 0)).await.unwrap();
        cluster.state.lock().fault_rate = 0.2;

        let writers = (0..8).map(|writer| {
            let mut client = routers[writer % 2].create_client();
            async move {
                let mut written: Vec<(EntryId, String)> = Vec::new();
                for pipeline_index in 0..15 {
                    let build_values = |run_index| {
                        (0..1 + writer)
                            .map(move |n| format!("{writer}.{pipeline_index}.{run_index}.{n}"))
                    };
                    let runs = (0..1 + pipeline_index % 2)
                        .map(|index| build_append(key, build_values(index)))
                        .collect();
                    for (index, result) in client.run_pipeline(runs).await.into_iter().enumerate() {
                        let Reply::Added { first, count } = result.unwrap().reply else { panic!() };
                        assert_eq!(count as usize, 1 + writer);
                        written.extend(
                            (0..).map(|n| first.saturating_add(n)).zip(build_values(index)),
                        );
                    }
                }
                assert!(written.is_sorted_by(|left, right| left.0 < right.0), "seed {seed}");
                written
            }
        });
        let mut expected = join_all(writers).await.concat();
        expected.sort();

        assert_eq!(
            collect_entries(&run_request(&mut reader, build_full_range(key, false)).await.unwrap()),
            expected
        );
        expected.reverse();
        assert_eq!(
            collect_entries(&run_request(&mut reader, build_full_range(key, true)).await.unwrap()),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_appends_share_one_batch() {
    let cluster = MockCluster::new(3, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let mut clients: Vec<_> = (0..50).map(|_| router.create_client()).collect();
    join_all(clients.iter_mut().map(|client| run_request(client, build_append(key, ["x"])))).await;
    assert_eq!(
        cluster.state.lock().batches.values().map(|batch| batch.entry_count()).collect::<Vec<_>>(),
        [50]
    );
}

#[tokio::test(start_paused = true)]
async fn unconfigured_stream_distributes_only_large_batches() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(1));
    let list_used_shards =
        || cluster.state.lock().batches.keys().map(|batch| batch.shard.0).collect::<BTreeSet<_>>();
    for _ in 0..6 {
        run_request(&mut client, build_append(key, ["small"])).await.unwrap();
    }
    assert_eq!(list_used_shards(), [1].into());
    for _ in 0..3 {
        run_request(&mut client, build_append(key, ["large".repeat(4000)])).await.unwrap();
    }
    assert_eq!(list_used_shards(), [0, 1, 2].into());
}

#[tokio::test(start_paused = true)]
async fn large_batches_stay_in_home_shard_while_every_node_has_every_shard() {
    let cluster = MockCluster::new(3, 0).with_full_replication();
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(1));
    for _ in 0..3 {
        run_request(&mut client, build_append(key, ["large".repeat(4000)])).await.unwrap();
    }
    assert!(cluster.state.lock().batches.keys().all(|batch| batch.shard.0 == 1));
}

#[tokio::test(start_paused = true)]
async fn medium_batches_are_distributed_only_under_congestion() {
    let cluster = MockCluster::new(3, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(1));
    let write = async || {
        run_request(&mut router.create_client(), build_append(key, ["x".repeat(4000)]))
            .await
            .unwrap()
    };
    let count_remote_batches =
        || cluster.state.lock().batches.keys().filter(|batch| batch.shard.0 != 1).count();
    for (overdue_count, expected_remote_count) in [(2, 0), (8, 2)] {
        cluster.state.lock().should_reject_order_records = true;
        let accept_order_records = async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            cluster.state.lock().should_reject_order_records = false;
        };
        // The second command prevents the writes from being merged into one large batch.
        let delayed_writes = (0..overdue_count).map(async |_| {
            let length = build_stream_request(key, StreamOp::Len);
            router
                .create_client()
                .run_pipeline(vec![build_append(key, ["x".repeat(4000)]), length])
                .await
        });
        tokio::join!(join_all(delayed_writes), accept_order_records);
        let initial_remote_count = count_remote_batches();
        for _ in 0..3 {
            write().await;
        }
        assert_eq!(count_remote_batches() - initial_remote_count, expected_remote_count);
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    let initial_remote_count = count_remote_batches();
    for _ in 0..3 {
        write().await;
    }
    assert_eq!(count_remote_batches(), initial_remote_count);
}

#[tokio::test(start_paused = true)]
async fn router_without_cached_layout_partitions_by_key() {
    let cluster = MockCluster::new(4, 0);
    let key = &cluster.find_key_in_shard(0);
    run_request(
        &mut cluster.start_router().create_client(),
        build_partition_settings(key, 4, true),
    )
    .await
    .unwrap();
    for _ in 0..3 {
        let users = (0..40).map(|user| format!("user {user}"));
        run_request(&mut cluster.start_router().create_client(), build_append(key, users))
            .await
            .unwrap();
    }
    let request = Request::Command(Command::Partitions { key: key.clone() });
    let response = run_request(&mut cluster.start_router().create_client(), request).await.unwrap();
    let Reply::Partitions { usage, .. } = response.reply else { panic!() };
    assert!(
        usage.len() == 4
            && usage
                .iter()
                .all(|partition_usage| partition_usage.entries > 0
                    && partition_usage.entries % 3 == 0)
    );

    // The rejected first attempts left garbage in the home shard, so check only the other shards.
    let mut shards_by_value: BTreeMap<Vec<u8>, BTreeSet<ShardId>> = BTreeMap::new();
    for (name, batch) in cluster.state.lock().batches.iter().filter(|(name, _)| name.shard.0 != 0) {
        for user in
            (0..batch.entry_count()).map(|index| batch.get_entry(index).find_value(b"v").unwrap())
        {
            shards_by_value.entry(user.to_vec()).or_default().insert(name.shard);
        }
    }
    assert!(shards_by_value.len() > 20 && shards_by_value.values().all(|shards| shards.len() == 1));
}

#[tokio::test(start_paused = true)]
async fn pipelined_read_observes_only_earlier_writes() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    let pipeline = vec![
        build_partition_settings(key, 3, false),
        build_append(key, ["a"]),
        build_full_range(key, false),
        build_append(key, ["b"]),
    ];
    assert_eq!(collect_values(client.run_pipeline(pipeline).await[2].as_ref().unwrap()), ["a"]);
    assert_eq!(read_all_values(&mut client, key).await, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn cross_shard_group_read_delivers_nothing_if_one_group_is_missing() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key_a, key_b) = (
        cluster.start_router().create_client(),
        &cluster.find_key_in_shard(0),
        &cluster.find_key_in_shard(1),
    );
    client
        .run_pipeline(vec![
            build_create_group(key_a),
            build_append(key_a, ["a"]),
            build_append(key_b, ["b"]),
        ])
        .await;
    let build_read_of_both = || Request::Command(build_group_read(&[key_a, key_b], "c"));
    std::assert_matches!(
        run_request(&mut client, build_read_of_both()).await,
        Err(Error::Rejected(_))
    );
    assert_eq!(get_pending_count(&mut client, key_a).await, 0);

    run_request(&mut client, build_create_group(key_b)).await.unwrap();
    assert_eq!(
        collect_values(&run_request(&mut client, build_read_of_both()).await.unwrap()),
        ["a", "b"]
    );
}

#[tokio::test(start_paused = true)]
async fn transaction_is_atomic() {
    let cluster = MockCluster::new(3, 0);
    let (router, key_a, key_b) =
        (cluster.start_router(), &cluster.find_key_in_shard(0), &cluster.find_key_in_shard(1));
    let (mut client, mut other_client) = (router.create_client(), router.create_client());
    let watched_keys = client.watch_keys(vec![key_b.clone()]).await.unwrap();
    run_request(&mut other_client, build_append(key_b, ["rival"])).await.unwrap();
    assert!(
        client
            .run_transaction(
                watched_keys,
                vec![build_append(key_a, ["1"]), build_append(key_b, ["1"])]
            )
            .await
            .unwrap()
            .is_none()
    );

    let watched_keys = client.watch_keys(vec![key_a.clone()]).await.unwrap();
    run_request(&mut other_client, build_append(key_a, ["rival"])).await.unwrap();
    assert!(
        client
            .run_transaction(watched_keys, vec![build_append(key_a, ["2"])])
            .await
            .unwrap()
            .is_none()
    );

    let watched_keys = client.watch_keys(vec![key_a.clone()]).await.unwrap();
    let transaction_result = client
        .run_transaction(
            watched_keys,
            vec![build_append(key_a, ["3"]), build_stream_request(key_a, StreamOp::Len)],
        )
        .await;
    assert_eq!(transaction_result.unwrap().unwrap()[1].as_ref().unwrap().reply, Reply::Integer(2));
    assert_eq!(read_all_values(&mut client, key_a).await, ["rival", "3"]);
    assert_eq!(read_all_values(&mut client, key_b).await, ["rival"]);
}

#[tokio::test(start_paused = true)]
async fn key_expiry_aborts_transaction_only_after_watch() {
    for expires_before_watch in [true, false] {
        let cluster = MockCluster::new(1, 0);
        let (mut client, key) =
            (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
        let op = KeyOp::Expire { expiry: Expiry::InMs(1000), only_if: <_>::default() };
        let expire = Request::Command(Command::Key { key: key.clone(), op });
        assert!(
            client
                .run_pipeline(vec![build_append(key, ["old"]), expire])
                .await
                .iter()
                .all(Result::is_ok)
        );

        let expiry_offset = Duration::from_secs(2);
        cluster.state.lock().clock_offset =
            if expires_before_watch { expiry_offset } else { Duration::ZERO };
        let watched_keys = client.watch_keys(vec![key.clone()]).await.unwrap();
        cluster.state.lock().clock_offset = expiry_offset;
        let transaction_result =
            client.run_transaction(watched_keys, vec![build_append(key, ["new"])]).await.unwrap();
        assert_eq!(transaction_result.is_some(), expires_before_watch);
    }
}

#[tokio::test(start_paused = true)]
async fn partition_reader_tolerates_other_partitions_being_unavailable() {
    let cluster = MockCluster::new(3, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let mut client = router.create_client();
    run_request(&mut client, build_partition_settings(key, 3, true)).await.unwrap();
    run_request(&mut client, build_append(key, (0..90).map(|n| n.to_string()))).await.unwrap();
    let all_entries =
        collect_entries(&run_request(&mut client, build_full_range(key, false)).await.unwrap());

    let mut merged_entries = Vec::new();
    for partition_info in router.get_stream_summary(key).await.unwrap().partitions {
        let other_shards =
            [1, 2].map(ShardId).into_iter().filter(|&shard| shard != partition_info.shard);
        cluster.state.lock().unavailable_shards = other_shards.collect();
        let reader = router.read_partition(key, partition_info.partition, Some(EntryId::MIN));
        let mut reader = reader.await.unwrap();
        let page = tokio::time::timeout(Duration::from_secs(5), reader.next_page(&LINE_FORMAT));
        let partition_entries = parse_lines(&page.await.unwrap().unwrap().entries);
        assert_eq!(
            (partition_entries.len() as u64, reader.position()),
            (partition_info.usage.entries, all_entries[89].0)
        );
        merged_entries.extend(partition_entries);
    }
    merged_entries.sort();
    assert_eq!(merged_entries, all_entries);
}
