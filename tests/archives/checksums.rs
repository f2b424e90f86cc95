//! Tests of archive corruption that leaves every line well-formed.

use std::fs;
use std::process::Command;

use super::ArchiveHarness;
use super::damage::convert_to_version_1;
use crate::fixture::assert_contains_all;

/// Exports three strings: `a` in lines 2 to 4, `b` in lines 5 to 7, and `c` in lines 8 to 10.
async fn export_three_keys(harness: &mut ArchiveHarness) -> String {
    harness.run_commands("SET a 1000\nSET b 2000\nSET c 3000").await;
    harness.run_braid("export x a b c").unwrap();
    fs::read_to_string(harness.resolve_path("x")).unwrap()
}

fn select_lines(archive: &str, line_numbers: &[usize]) -> String {
    let lines = Vec::from_iter(archive.split_inclusive('\n'));
    line_numbers.iter().map(|number| lines[number - 1]).collect()
}

#[tokio::test]
async fn damaged_key_is_detected_before_it_becomes_visible() {
    let mut harness = ArchiveHarness::start(1).await;
    let archive = export_three_keys(&mut harness).await;
    let other_archive = export_three_keys(&mut harness).await;
    let spliced_archive = select_lines(&archive, &[1, 2, 3, 4])
        + &select_lines(&other_archive, &[5, 6, 7, 8, 9, 10, 11]);
    let cases = [
        (archive.replace(r#""2000""#, r#""2001""#), "line 7, key \"b\": its checksum is", 1),
        (archive.replace(r#""name":"b""#, r#""name":"d""#), "line 7, key \"d\": its checksum", 1),
        (archive.replace(r#""id":""#, r#""id":"0"#), "line 4, key \"a\": its checksum is", 0),
        (archive.replace(r#""version":2"#, r#""version":1"#), "line 1 says version 1", 0),
        (convert_to_version_1(&archive).replace(r#"ion":1"#, r#"ion":2"#), "is missing", 0),
        (spliced_archive, "line 7, key \"b\": its checksum is", 1),
        (select_lines(&archive, &[1, 2, 3, 4, 8, 9, 10, 11]), "index is 2, but 1 was", 1),
        (select_lines(&archive, &[1, 5, 6, 7, 2, 3, 4, 8, 9, 10, 11]), "index is 1, but 0", 0),
        (select_lines(&archive, &[1, 2, 3, 4, 5, 7, 8, 9, 10, 11]), "its checksum is", 1),
        (select_lines(&archive, &[1, 2, 3, 4, 11]), "should have 3 keys", 1),
        (select_lines(&archive, &[2, 3, 4, 11]), "invalid Braid archive header", 0),
    ];
    for (damaged_archive, expected_error, expected_key_count) in cases {
        harness.run_commands("FLUSHALL").await;
        assert_contains_all(
            &harness.import_archive(damaged_archive).unwrap_err(),
            &[expected_error],
        );
        let expected_keys = if expected_key_count == 1 { r#"["a"]"# } else { "[]" };
        assert_eq!(harness.run_and_format("KEYS ?").await, expected_keys, "{expected_error}");
    }
}

#[tokio::test]
async fn version_1_archive_creates_no_key_unless_its_gzip_checksum_matches() {
    let mut harness = ArchiveHarness::start(1).await;
    let archive = convert_to_version_1(&export_three_keys(&mut harness).await);
    let [intact_gzip, mut damaged_gzip] = [r#""2000""#, r#""2001""#].map(|value| {
        fs::write(harness.resolve_path("plain"), archive.replace(r#""2000""#, value)).unwrap();
        Command::new("gzip")
            .arg("--stdout")
            .arg(harness.resolve_path("plain"))
            .output()
            .unwrap()
            .stdout
    });
    // The last eight bytes are the CRC-32 and the length.
    damaged_gzip
        .splice(damaged_gzip.len() - 8.., intact_gzip[intact_gzip.len() - 8..].iter().copied());
    harness.run_commands("FLUSHALL").await;
    assert_contains_all(&harness.import_archive(damaged_gzip).unwrap_err(), &["checksum"]);
    assert_eq!(harness.run_and_format("DBSIZE").await, "0");
    assert_eq!(harness.import_archive(intact_gzip).unwrap(), "Imported 3 keys.\n");
    assert_eq!(harness.run_and_format("GET b").await, r#""2000""#);
}
