//! Eviction from the batch caches and the log entry cache.

use super::*;

#[test]
fn reading_old_batches_does_not_evict_new_batches() {
    let options = Options { batch_cache_bytes: 64 << 10, ..make_options() };
    let mut replica = TestReplica::open(&SimDisk::new(0), options).unwrap();
    (0..300).for_each(|index| replica.append_and_apply(make_entry(index, 1000)));
    let iter_cached_indexes = || {
        (0..300).filter(|&index| replica.group.get_cached_batch(make_batch_name(index)).is_some())
    };
    let newest_indexes: Vec<u64> = iter_cached_indexes().collect();
    assert!(
        (20..32).contains(&newest_indexes.len()) && newest_indexes.ends_with(&[299]),
        "{newest_indexes:?}"
    );

    for index in 0..200 {
        assert_eq!(
            replica.group.read_batch(make_batch_name(index)).unwrap(),
            Some(make_batch(index, 1000))
        );
    }
    let (old_indexes, new_indexes): (Vec<u64>, Vec<u64>) =
        iter_cached_indexes().partition(|&index| index < 200);
    assert_eq!((old_indexes.len(), new_indexes), (newest_indexes.len(), newest_indexes));
}

#[test]
fn unsynced_entries_are_not_evicted_from_cache() {
    let replica = TestReplica::open(&SimDisk::new(0), make_options()).unwrap();
    let (log, entries) =
        (replica.group.log(), Vec::from_iter((0..30).map(|it| make_entry(it, 1000))));
    log.append(entries.clone(), Result::unwrap);
    assert_eq!(log.read_cached(0..30, usize::MAX), Some(entries));

    replica.storage.flush_log().unwrap();
    log.append([make_entry(30, 1000)], Result::unwrap);
    assert_eq!(log.read_cached(0..30, usize::MAX), None);
}
