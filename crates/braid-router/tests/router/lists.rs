//! Tests list operations across home shards, and the order in which blocked pops are served.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::Shards;
use braid_protocol::command::{End, ListOp, Move, Pop, Transfer, ValueType};
use braid_protocol::{
    Action, Command, Key, NodeId, ProposalOutcome, Reply, SessionRequest, ShardId, ShardRequest,
    Step, TransactionId, TransactionStep,
};
use braid_router::{BlockTimeout, Request, Router};
use braid_state_machine::LOCK_LEASE_TTL;
use bytes::Bytes;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::mock_cluster::MockCluster;
use crate::requests::{
    build_append, build_create_group, build_group_read, build_partition_settings,
    get_pending_count, read_all_values, run_request,
};

fn build_list_request(key: &Key, op: ListOp) -> Request {
    Request::Command(Command::List { key: key.clone(), ops: vec![op] })
}

pub fn build_push(key: &Key, items: impl IntoIterator<Item = u32>) -> Request {
    let items = items.into_iter().map(|item| item.to_string().into()).collect();
    build_list_request(key, ListOp::Push { end: End::Back, items, create: true })
}

fn spawn_blocking_command(router: &Router, command: Command) -> JoinHandle<Reply> {
    let mut client = router.create_client();
    tokio::spawn(async move {
        client
            .run_blocking_read(command, BlockTimeout::Forever, || {}, pending())
            .await
            .unwrap()
            .reply
    })
}

#[tokio::test(start_paused = true)]
async fn blocked_pops_are_served_in_fifo_order_before_new_pops() {
    let cluster = MockCluster::new(3, 0);
    let (router, empty_key, queue_key) =
        (cluster.start_router(), cluster.find_key_in_shard(0), cluster.find_key_in_shard(1));
    let (keys, value_type) = (vec![empty_key, queue_key.clone()], ValueType::List);
    let pop = Command::Pop(Box::new(Pop {
        keys,
        value_type,
        end: End::Front,
        count: None,
        has_blocked: false,
    }));
    let mut waiters = Vec::new();
    for _ in 0..3 {
        waiters.push(spawn_blocking_command(&router, pop.clone()));
        sleep(Duration::from_millis(100)).await;
    }
    run_request(&mut router.create_client(), build_push(&queue_key, 0..4)).await.unwrap();
    waiters.push(spawn_blocking_command(&router, pop));
    for (index, waiter) in waiters.into_iter().enumerate() {
        let expected = [queue_key.name.clone(), index.to_string().into()].map(Reply::Bytes);
        assert_eq!(waiter.await.unwrap(), Reply::Array(expected.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn bidirectional_moves_preserve_items_despite_lost_replies() {
    let cluster = MockCluster::new(3, 7);
    let (routers, keys) = (
        [cluster.start_router(), cluster.start_router()],
        [cluster.find_key_in_shard(0), cluster.find_key_in_shard(2)],
    );
    let mut client = routers[0].create_client();
    run_request(&mut client, build_push(&keys[0], 0..5)).await.unwrap();
    cluster.state.lock().fault_rate = 0.1;
    let moves = (0..60).map(|index| {
        let (from, to) = (keys[index % 2].clone(), keys[1 - index % 2].clone());
        let move_command = Move {
            from,
            to,
            from_end: End::Front,
            to_end: End::Back,
            count: None,
            has_blocked: false,
        };
        spawn_blocking_command(&routers[index / 2 % 2], Command::Move(Box::new(move_command)))
    });
    for move_task in moves.collect::<Vec<_>>() {
        std::assert_matches!(move_task.await.unwrap(), Reply::Bytes(_));
    }
    let range_result = run_request(
        &mut client,
        build_list_request(&keys[0], ListOp::Range { start: 0, stop: -1 }),
    )
    .await;
    let Reply::Strings(mut items) = range_result.unwrap().reply else { panic!() };
    items.sort();
    assert_eq!(items, ["0", "1", "2", "3", "4"].map(Bytes::from));
}

#[tokio::test(start_paused = true)]
async fn cross_shard_rename_moves_large_stream_and_frees_old_batches() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, from, to) = (
        cluster.start_router().create_client(),
        cluster.find_key_in_shard(2),
        cluster.find_key_in_shard(0),
    );
    client
        .run_pipeline(vec![build_partition_settings(&from, 5, true), build_create_group(&from)])
        .await;
    let values: Vec<String> = (0..3000).map(|index| format!("{index:02000}")).collect();
    for value_chunk in values.chunks(40) {
        run_request(&mut client, build_append(&from, value_chunk)).await.unwrap();
    }
    run_request(&mut client, Request::Command(build_group_read(&[&from], "c"))).await.unwrap();
    let transfer = Transfer { from: from.clone(), to: to.clone(), replace: true };
    run_request(&mut client, Request::Command(Command::Rename(Box::new(transfer)))).await.unwrap();
    sleep(Duration::from_secs(60)).await;
    assert!(read_all_values(&mut client, &to).await == values);
    assert_eq!(
        (
            read_all_values(&mut client, &from).await.len(),
            get_pending_count(&mut client, &to).await
        ),
        (0, 1)
    );
    let stored_entry_count: u32 =
        cluster.state.lock().batches.values().map(|batch| batch.entry_count()).sum();
    assert_eq!(stored_entry_count, 3000);
}

#[tokio::test(start_paused = true)]
async fn transaction_stalled_at_one_shard_releases_other_locks() {
    let cluster = MockCluster::new(2, 0);
    let (routers, list_key, stream_key) = (
        [cluster.start_router(), cluster.start_router()],
        cluster.find_key_in_shard(0),
        cluster.find_key_in_shard(1),
    );
    cluster.state.lock().should_reject_order_records = true;
    let (mut stalled_client, mut other_client) =
        (routers[0].create_client(), routers[1].create_client());
    let transaction = stalled_client.run_transaction(
        vec![],
        vec![build_push(&list_key, 0..1), build_append(&stream_key, ["never"])],
    );
    let concurrent_push = async {
        sleep(Duration::from_millis(100)).await;
        let started_at = tokio::time::Instant::now();
        (
            run_request(&mut other_client, build_push(&list_key, 1..2)).await.unwrap().reply,
            started_at.elapsed(),
        )
    };
    let (outcome, (length, wait_duration)) = tokio::join!(transaction, concurrent_push);
    assert!(outcome.is_err());
    assert_eq!(length, Reply::Integer(1));
    assert!((LOCK_LEASE_TTL / 2..LOCK_LEASE_TTL * 2).contains(&wait_duration), "{wait_duration:?}");
}

#[tokio::test(start_paused = true)]
async fn follower_releases_orphaned_lock_that_leader_does_not_resolve() {
    let cluster = MockCluster::new(2, 0);
    cluster.state.lock().leader = NodeId(2);
    let (mut client, key) = (cluster.start_router().create_client(), cluster.find_key_in_shard(1));
    let Ok(ProposalOutcome::Opened(session)) =
        cluster.propose(ShardId(1), Arc::new(Action::OpenSession.into())).await
    else {
        panic!("no session was opened")
    };
    // The coordinator does not know this transaction, so it counts as aborted.
    let id = TransactionId { coordinator: ShardId(0), number: 7 };
    let steps =
        vec![Step::Transaction(TransactionStep::Join { id, keys: Some(vec![key.clone()]) })];
    let join = Action::SessionRequest(SessionRequest {
        session,
        seq: 0,
        received_below: 0,
        default_partitions: None,
        requests: vec![ShardRequest { steps, ..ShardRequest::default() }],
        default_limits: <_>::default(),
    });
    cluster.propose(ShardId(1), Arc::new(join.into())).await.unwrap();

    let started_at = tokio::time::Instant::now();
    let response = run_request(&mut client, build_push(&key, 0..1)).await.unwrap();
    assert_eq!(response.reply, Reply::Integer(1));
    assert!((LOCK_LEASE_TTL / 2..LOCK_LEASE_TTL).contains(&started_at.elapsed()));
}
