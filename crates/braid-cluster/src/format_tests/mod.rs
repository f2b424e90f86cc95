//! Golden-bytes tests of the handshake, the catalog, log entries and peer requests.
//!
//! A line of `golden.txt` must not change once it is released, or nodes of two releases could not
//! run together. After adding a sample, run the test with `BRAID_RECORD_GOLDEN=1` to rewrite it.

mod samples;

use std::collections::BTreeSet;
use std::fmt::Write;

use braid_protocol::{ClusterVersion, NodeId, ShardId};
use bytes::Bytes;

use crate::catalog::ClusterId;
use crate::catalog::encoded::EncodedCatalog;
use crate::encoding::encode_value;
use crate::{FatalError, VersionError};

const FIXTURE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/format_tests/golden.txt");

#[test]
fn encodings_match_golden_bytes() {
    let mut actual = String::new();
    for (name, bytes) in samples::encode_samples() {
        writeln!(actual, "{name}: {bytes:x}").unwrap();
    }
    if std::env::var_os("BRAID_RECORD_GOLDEN").is_some() {
        std::fs::write(FIXTURE_PATH, &actual).unwrap();
    }
    let expected = std::fs::read_to_string(FIXTURE_PATH).unwrap();
    for (actual_line, expected_line) in actual.lines().zip(expected.lines()) {
        assert_eq!(actual_line, expected_line);
    }
    assert_eq!(actual.lines().count(), expected.lines().count());
}

#[test]
fn catalog_round_trips_with_matching_header() {
    let catalog = samples::create_catalog();
    let parsed = EncodedCatalog::try_from(Bytes::from(catalog.encode())).unwrap();
    assert_eq!(parsed, catalog.encode());
    assert_eq!(*parsed.decode(&samples::VERSIONS).unwrap(), catalog);
}

#[test]
fn first_release_catalog_decodes_as_version_4() {
    let bytes = [
        &[0xac, 0x02, 7][..],            // cluster ID 300, catalog version 7
        &[1, 1, 9, 3, b'a', b':', b'1'], // node 1 with disk 9 at "a:1"
        &[1, 0],                         // home shard 0
        &[0],                            // no groups
        &[1, 0, 0, 1, 2, 1, 0],          // node 2 was removed
    ];
    let encoded = EncodedCatalog::try_from(Bytes::from(bytes.concat())).unwrap();
    let catalog = encoded.decode(&samples::VERSIONS).unwrap();
    assert_eq!(catalog.cluster_version, ClusterVersion::V4);
    assert_eq!((catalog.cluster_id, catalog.version), (ClusterId(300), 7));
    assert_eq!(catalog.members[&NodeId(1)].address, "a:1");
    assert_eq!(catalog.homes, [ShardId(0)]);
    assert_eq!(catalog.membership.removed, BTreeSet::from([NodeId(2)]));
}

#[test]
fn newer_catalog_with_unknown_fields_gives_version_error() {
    let header = encode_value(&(ClusterVersion(99), ClusterId(1), 1_u64));
    let bytes = [&[0xff; 10][..], &header[..], &[0xff; 3][..]].concat();
    std::assert_matches!(
        EncodedCatalog::try_from(Bytes::from(bytes)).unwrap().decode(&samples::VERSIONS),
        Err(FatalError::Version(VersionError::NodeTooOld { version: ClusterVersion(99), .. }))
    );
}
