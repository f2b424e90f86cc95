//! Tests the paginated listings of streams and consumer groups.

use std::collections::BTreeSet;

use braid_protocol::command::{GroupOp, KeyOp, Position, StreamOp};
use braid_protocol::{Command, CommandError, EntryId, Key, Reply};
use braid_router::{Client, Request, Router};
use bytes::Bytes;

use crate::mock_cluster::MockCluster;
use crate::requests::*;

/// Appends `count` entries, each in a separate batch.
async fn append_individually(client: &mut Client, key: &Key, count: usize) -> Vec<EntryId> {
    let mut ids = Vec::new();
    for _ in 0..count {
        let reply = run_request(client, build_append(key, ["x"])).await.unwrap().reply;
        let Reply::Added { first, .. } = reply else { panic!("{reply:?}") };
        ids.push(first);
    }
    ids
}

async fn get_exact_lag(router: &Router, key: &Key) -> usize {
    let group = router.list_groups(key, None, 1).await.unwrap().items.remove(0);
    assert!(group.is_lag_exact);
    group.lag as usize
}

#[tokio::test(start_paused = true)]
async fn stream_listing_returns_each_stream_once_and_no_other_keys() {
    let router = MockCluster::new(3, 0).start_router();
    let mut client = router.create_client();
    let names: BTreeSet<Bytes> = (0..100).map(|index| format!("stream-{index}").into()).collect();
    for (index, name) in names.iter().enumerate() {
        let key = Key::new(0, format!("counter-{index}"));
        let increment = Request::Command(Command::Key { key, op: KeyOp::Increment(1) });
        client
            .run_pipeline(vec![increment, build_append(&Key::new(0, name.clone()), ["a", "b"])])
            .await;
    }
    let (mut listed_names, mut cursor) = (Vec::new(), Some(0));
    while let Some(page_cursor) = cursor {
        let page = router.list_streams(0, None, page_cursor, 7).await.unwrap();
        assert!(page.items.len() == 7 || page.next_cursor.is_none());
        for stream in page.items {
            assert_eq!((stream.length, stream.entries_added, stream.partitions.len()), (2, 2, 3));
            assert_eq!(stream.first_id.unwrap().checked_next(), stream.last_id);
            listed_names.push(stream.name);
        }
        cursor = page.next_cursor;
    }
    listed_names.sort();
    assert_eq!(listed_names, Vec::from_iter(names));
    assert_eq!(router.list_streams(0, Some("*-4?".into()), 0, 50).await.unwrap().items.len(), 10);
}

#[tokio::test(start_paused = true)]
async fn group_listing_is_paginated_in_name_order() {
    let (router, key) = (MockCluster::new(1, 0).start_router(), Key::new(0, "s"));
    assert_eq!(router.list_groups(&key, None, 2).await, Err(CommandError::no_such_key().into()));
    for name in ["b", "a", "a\0"] {
        let op =
            GroupOp::Create { position: Position::End, entries_read: None, create_stream: true };
        let create = Command::Group { key: key.clone(), group: name.into(), op };
        run_request(&mut router.create_client(), Request::Command(create)).await.unwrap();
    }
    let first_page = router.list_groups(&key, None, 1).await.unwrap();
    let second_page = router.list_groups(&key, first_page.next_cursor, 2).await.unwrap();
    let names: Vec<&Bytes> =
        first_page.items.iter().chain(&second_page.items).map(|it| &it.name).collect();
    assert_eq!(names, ["a", "a\0", "b"]);
    assert_eq!(second_page.next_cursor, None);
}

#[tokio::test(start_paused = true)]
async fn lag_is_exact_and_cached_when_xinfo_reports_none() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let client = &mut router.create_client();
    run_request(client, build_create_group(key)).await.unwrap();
    let mut ids = append_individually(client, key, 10_000).await;
    // Moves the group's cursor near each end, then forwards and backwards in the middle.
    for (cursor, delete_count) in [(10, 1), (9900, 1), (500, 1), (600, 0), (700, 1), (400, 0)] {
        let op = GroupOp::SetId { position: Position::Id(ids[cursor]), entries_read: None };
        run_request(client, build_group_request(key, op)).await.unwrap();
        let deleted_ids = ids.drain(cursor + 5..cursor + 5 + delete_count).collect();
        run_request(client, build_stream_request(key, StreamOp::Delete(deleted_ids)))
            .await
            .unwrap();
        ids.extend(append_individually(client, key, 3).await);
        let info =
            run_request(client, build_stream_request(key, StreamOp::Groups)).await.unwrap().reply;
        std::assert_matches!(info, Reply::Groups(groups) if groups[0].lag.is_none());
        assert_eq!(
            get_exact_lag(&router, key).await,
            ids.len() - cursor - 1,
            "cursor index {cursor}"
        );
    }
    let initial_query_count = cluster.state.lock().query_count;
    assert_eq!(get_exact_lag(&router, key).await, ids.len() - 401);
    assert_eq!(cluster.state.lock().query_count, initial_query_count + 1);
}
