//! Tests large reads that are fetched in chunks.

use std::time::Duration;

use braid_cluster::FetchError;
use braid_memory::{MemoryBudget, PoolId};
use braid_protocol::command::{
    AddOptions, NewId, Precision, References, StreamOp, Threshold, Trim,
};
use braid_protocol::reply::UnlistedRange;
use braid_protocol::{Command, EntryId, Key, Reply};
use braid_router::{Append, ChunkedReadError, Client, Entries, PartitionError, Request, Router};
use braid_state_machine::GARBAGE_GRACE_PERIOD;
use tokio::time::sleep;

use crate::mock_cluster::MockCluster;
use crate::requests::*;

const VALUE_BYTES: usize = 50 << 10;

/// Appends 20 MiB, interleaved across the partitions.
async fn populate_stream(client: &mut Client, key: &Key) {
    run_request(client, build_partition_settings(key, 3, true)).await.unwrap();
    for batch_index in 0..40 {
        let values =
            (0..10).map(|index| format!("{batch_index}.{index}") + &" ".repeat(VALUE_BYTES));
        run_request(client, build_append(key, values)).await.unwrap();
    }
}

async fn collect_chunks(router: &Router, mut entries: Entries) -> Vec<Vec<(EntryId, String)>> {
    let mut chunks = Vec::new();
    loop {
        let mut chunk = Vec::new();
        while let Some((id, fields)) = entries.next_entry() {
            chunk.push((id, str::from_utf8(fields.find_value(b"v").unwrap()).unwrap().to_owned()));
        }
        chunks.push(chunk);
        if !router.fetch_next_chunk(&mut entries).await.unwrap() {
            return chunks;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn chunks_are_bounded_and_form_consistent_snapshot() {
    let cluster = MockCluster::new(3, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let (mut writer, mut reader) =
        (router.create_client(), router.create_client().with_chunked_reads());
    for is_descending in [false, true] {
        populate_stream(&mut writer, key).await;
        let expected_entries = collect_entries(
            &run_request(&mut writer, build_full_range(key, is_descending)).await.unwrap(),
        );
        let response =
            run_request(&mut reader, build_full_range(key, is_descending)).await.unwrap();
        let delete = Request::Command(Command::Delete(vec![key.clone()]));
        run_request(&mut writer, delete).await.unwrap();
        run_request(&mut writer, build_append(key, ["later"])).await.unwrap();

        let chunks = collect_chunks(&router, response.entries).await;
        assert!(chunks.iter().all(|chunk| chunk.len() * VALUE_BYTES < 9 << 20));
        assert!(expected_entries.len() >= 400 && chunks.concat() == expected_entries);
    }
}

#[tokio::test(start_paused = true)]
async fn freed_chunk_returns_error_instead_of_truncating_reply() {
    let cluster = MockCluster::new(3, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let mut client = router.create_client().with_chunked_reads();
    populate_stream(&mut client, key).await;
    let pipeline =
        vec![build_full_range(key, false), Request::Command(Command::Delete(vec![key.clone()]))];
    let mut entries = client.run_pipeline(pipeline).await.remove(0).unwrap().entries;
    sleep(GARBAGE_GRACE_PERIOD + Duration::from_secs(8)).await;
    let fetch_result = router.fetch_next_chunk(&mut entries).await;
    std::assert_matches!(
        fetch_result,
        Err(ChunkedReadError::Partition(PartitionError { cause: FetchError::Freed, .. }))
    );
}

#[tokio::test(start_paused = true)]
async fn lazily_listed_extents_match_snapshot_or_fail() {
    const ENTRY_COUNT: usize = UnlistedRange::MAX_PAGE_ENTRIES as usize * 21 / 20;
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let mut client = router.create_client().with_chunked_reads();
    let mut ids: Vec<EntryId> = Vec::new();
    for first_index in (0..ENTRY_COUNT).step_by(1000) {
        let pipeline =
            (first_index..first_index + 1000).map(|index| build_append(key, [index.to_string()]));
        for result in client.run_pipeline(pipeline.collect()).await {
            let Reply::Added { first, .. } = result.unwrap().reply else { panic!() };
            ids.push(first);
        }
    }
    let unchunked_reply =
        run_request(&mut router.create_client(), build_full_range(key, false)).await.unwrap().reply;
    std::assert_matches!(
        unchunked_reply,
        Reply::LongRange(_),
        "the home shard listed all extents in one reply"
    );

    let (low, high, partial_count) = (EntryId::MIN, EntryId::MAX, Some(ENTRY_COUNT as u64 - 5));
    let build_range_read = |count, is_descending| {
        build_stream_request(key, StreamOp::Range { low, high, count, descending: is_descending })
    };
    let reads = [
        build_range_read(None, false),
        build_range_read(partial_count, false),
        build_range_read(partial_count, true),
    ];
    let read_results = client.run_pipeline(reads.into()).await;
    let read_before_trim = run_request(&mut client, build_range_read(None, true)).await.unwrap();
    let read_before_replace =
        run_request(&mut client, build_range_read(None, false)).await.unwrap();
    run_request(&mut client, build_append(key, ["later"])).await.unwrap();
    let expected_sequences: [Vec<usize>; 3] = [
        (0..ENTRY_COUNT).collect(),
        (0..ENTRY_COUNT - 5).collect(),
        (5..ENTRY_COUNT).rev().collect(),
    ];
    for (response, expected) in read_results.into_iter().map(Result::unwrap).zip(expected_sequences)
    {
        assert!(
            matches!(response.reply, Reply::Entries { count, .. } if count == expected.len() as u64)
        );
        let rows = collect_chunks(&router, response.entries).await.concat();
        assert!(rows.iter().map(|row| row.1.parse::<usize>().unwrap()).eq(expected));
    }

    let (precision, references) = (Precision::Exact, References::Keep);
    let trim = Trim { threshold: Threshold::MaxLen(ENTRY_COUNT as u64), precision, references };
    run_request(&mut client, build_stream_request(key, StreamOp::Trim(trim))).await.unwrap();
    std::assert_matches!(
        fetch_until_error(&router, read_before_trim.entries).await,
        ChunkedReadError::EntriesRemoved
    );
    run_request(&mut client, Request::Command(Command::Delete(vec![key.clone()]))).await.unwrap();
    // Recreate the stream with the same number of entries and the same IDs.
    let options = |id| AddOptions { id: NewId::Exact(id), ..AddOptions::default() };
    let replacement_appends = ids[UnlistedRange::MAX_PAGE_ENTRIES as usize..].iter().map(|&id| {
        match build_append(key, ["new"]) {
            Request::Append(append) => Request::Append(Append { options: options(id), ..append }),
            command => command,
        }
    });
    assert!(client.run_pipeline(replacement_appends.collect()).await.iter().all(Result::is_ok));
    std::assert_matches!(
        fetch_until_error(&router, read_before_replace.entries).await,
        ChunkedReadError::EntriesRemoved
    );
}

async fn fetch_until_error(router: &Router, mut entries: Entries) -> ChunkedReadError {
    loop {
        match router.fetch_next_chunk(&mut entries).await {
            Ok(has_more) => {
                assert!(has_more, "expected a chunked read error, but the reply ended normally")
            }
            Err(cause) => return cause,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn exhausted_memory_pool_rejects_large_reads_and_serves_small_reads() {
    let (cluster, memory) = (MockCluster::new(3, 0), MemoryBudget::default());
    let memory_pool = memory.pool(PoolId::FetchedEntries).clone();
    let (router, [large_key, small_key]) = (
        cluster.start_router_with_memory(memory),
        [0, 1].map(|home| cluster.find_key_in_shard(home)),
    );
    let mut client = router.create_client().with_chunked_reads();
    populate_stream(&mut client, &large_key).await;
    run_request(&mut client, build_append(&small_key, ["v"])).await.unwrap();
    let pool_reservations =
        [memory_pool.reserve(u64::MAX).await, memory_pool.reserve(u64::MAX).await];
    let results = client
        .run_pipeline(vec![build_append(&small_key, ["w"]), build_full_range(&large_key, false)])
        .await;
    std::assert_matches!(results[..], [Ok(_), Err(braid_router::Error::Busy)]);
    assert_eq!(
        collect_entries(
            &run_request(&mut client, build_full_range(&small_key, false)).await.unwrap()
        )
        .len(),
        2
    );

    drop(pool_reservations);
    let mut results = client
        .run_pipeline(vec![
            build_full_range(&large_key, false),
            build_full_range(&small_key, false),
        ])
        .await;
    assert_eq!(
        collect_chunks(&router, results.remove(0).unwrap().entries).await.concat().len(),
        400
    );
    assert_eq!(collect_chunks(&router, results.remove(0).unwrap().entries).await.concat().len(), 2);
}
