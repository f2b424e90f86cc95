//! Tests of archives that were edited, re-encoded by other programs, or truncated.

use std::fs;
use std::sync::LazyLock;

use super::ArchiveHarness;
use crate::fixture::assert_contains_all;

/// The example in docs/operations/archives.md: a string in lines 2 to 4, and a stream in lines 5 to 12.
pub static EXAMPLE_ARCHIVE: LazyLock<&str> = LazyLock::new(|| {
    let (_, rest) =
        include_str!("../../docs/operations/archives.md").split_once("```json\n").unwrap();
    rest.split_once("```").unwrap().0
});

pub static VERSION_1_EXAMPLE: LazyLock<String> =
    LazyLock::new(|| convert_to_version_1(&EXAMPLE_ARCHIVE));

/// Removes the indexes and checksums, so that the archive can be edited.
pub fn convert_to_version_1(archive: &str) -> String {
    let convert_line = |line: &str| match line.split_once(r#","index":"#) {
        Some((close_prefix, _)) => format!("{close_prefix}}}\n"),
        None => line.replace(r#""version":2"#, r#""version":1"#) + "\n",
    };
    archive.lines().map(convert_line).collect()
}

#[tokio::test]
async fn documented_example_round_trips_with_any_line_ending_or_bom() {
    let mut harness = ArchiveHarness::start(1).await;
    let variants = [
        EXAMPLE_ARCHIVE.to_string(),
        VERSION_1_EXAMPLE.clone(),
        EXAMPLE_ARCHIVE.trim_end().to_owned(),
        EXAMPLE_ARCHIVE.replace('\n', "\r\n"),
        format!("\u{feff}{}", *EXAMPLE_ARCHIVE),
        format!("\u{feff}\r\n{}\n", EXAMPLE_ARCHIVE.replace('\n', "\n \t\r\n\n")),
    ];
    // A checksum depends on the archive's ID, which is random.
    let extract_key_lines = |archive: &str| {
        Vec::from_iter(convert_to_version_1(archive).lines().skip(1).take(11).map(String::from))
    };
    for archive in variants {
        harness.run_commands("FLUSHALL").await;
        assert_eq!(harness.import_archive(archive).unwrap(), "Imported 2 keys.\n");
        harness.run_braid("export x greeting orders").unwrap();
        assert_eq!(
            extract_key_lines(&fs::read_to_string(harness.resolve_path("x")).unwrap()),
            extract_key_lines(&EXAMPLE_ARCHIVE)
        );
    }
    harness.run_commands("FLUSHALL").await;
    let output =
        harness.import_archive(VERSION_1_EXAMPLE.replace("4102444800000", "1000")).unwrap();
    assert_eq!(output, "Imported 1 key.\nSkipped 1 key that had expired.\n");
    assert_eq!(harness.run_and_format("KEYS *").await, r#"["orders"]"#);
}

#[tokio::test]
async fn invalid_line_is_reported_and_its_key_is_not_created() {
    let mut harness = ArchiveHarness::start(1).await;
    let cases = [
        (r#""version":1"#, r#""version":3,"new":0"#, "line 1:", "version 3"),
        (r#""type":"archive""#, r#""type":"other""#, "line 1:", "invalid Braid archive header"),
        (r#""db":0,"name":"orders""#, r#""db":16,"name":"orders""#, "line 5,", "out of range"),
        (r#""last_id":"2-0""#, r#""last_id":"1-0""#, "line 6,", "smaller than"),
        (r#""ordered":false"#, r#""ordered":true"#, "line 7,", "PARTITION-BY"),
        (r#""dead_letter":"lost""#, r#""dead_letter":"orders""#, "line 7,", "DEAD-LETTER"),
        (r#""deliveries":1"#, r#""\u001b[2J":1"#, "line 8:", r"unknown field `\u{1b}[2J`"),
        (r#""item","tea"]}"#, r#""item","tea"]"#, "line 10:", "EOF while parsing"),
        (r#""item","tea""#, r#""item""#, "line 10,", "names and values"),
        (r#""item","tea""#, r#""item",5"#, "line 10:", "expected a string"),
        (r#""id":"2-0""#, r#""id":"*""#, "line 11:", "not an ID"),
        (r#""id":"2-0""#, r#""id":"1-0""#, "line 11,", "equal or smaller"),
        ("/wAB", "!", "line 11:", "base64"),
        (
            r#"{"type":"entry","id":"1-0","fields":["item","tea"]}"#,
            "",
            "line 12,",
            "should have 6 lines",
        ),
        (r#"{"type":"close","lines":6}"#, "", "line 13:", "no \"close\" line"),
    ];
    for (original, replacement, expected_line, expected_error) in cases {
        assert!(VERSION_1_EXAMPLE.contains(original), "{original}");
        harness.run_commands("FLUSHALL").await;
        assert_contains_all(
            &harness.import_archive(VERSION_1_EXAMPLE.replace(original, replacement)).unwrap_err(),
            &[expected_line, expected_error],
        );
        assert_eq!(harness.run_and_format("EXISTS orders").await, "0", "{replacement}");
        assert_eq!(harness.run_and_format("KEYS *:part:*").await, "[]", "{replacement}");
    }
    assert_contains_all(
        &harness.import_archive(EXAMPLE_ARCHIVE.repeat(2)).unwrap_err(),
        &["line 14:", "after the archive's end"],
    );
    assert_contains_all(
        &harness.run_braid("import missing").unwrap_err(),
        &["missing", "No such file"],
    );
    assert_contains_all(&harness.run_braid("export .").unwrap_err(), &["regular file"]);
    let stderr = harness.run_braid("import redis://:hunter2@127.0.0.1").unwrap_err();
    assert!(stderr.contains("--from") && !stderr.contains("hunter2"), "{stderr}");
}

#[tokio::test]
async fn import_resumes_after_truncation_and_skips_imported_keys() {
    let mut harness = ArchiveHarness::start(1).await;
    let line_ends = EXAMPLE_ARCHIVE.trim_end().match_indices('\n').map(|(offset, _)| offset);
    for (line_index, end_offset) in line_ends.enumerate() {
        for (length, complete_line_count) in
            [(end_offset - 3, line_index), (end_offset + 1, line_index + 1)]
        {
            let stderr = harness.import_archive(&EXAMPLE_ARCHIVE[..length]).unwrap_err();
            assert_contains_all(
                &stderr,
                &[&format!("truncated after line {complete_line_count}\n")],
            );
            assert_eq!(
                harness.run_and_format("EXISTS greeting").await,
                u8::from(complete_line_count >= 4).to_string()
            );
            // A stream with a dead-letter policy is deferred, because its target key may follow.
            assert_eq!(harness.run_and_format("EXISTS orders").await, "0");
        }
    }
    assert_contains_all(&harness.import_archive("").unwrap_err(), &["truncated"]);

    harness.run_commands("SET greeting changed").await;
    let output = harness.import_archive(*EXAMPLE_ARCHIVE).unwrap();
    assert_eq!(output, "Imported 1 key.\nSkipped 1 key that an earlier run imported.\n");
    assert_eq!(
        harness.run_and_format("MULTI\nGET greeting\nXLEN orders\nDBSIZE\nEXEC").await,
        r#"["changed", 2, 2]"#
    );

    harness.run_braid("export x --compress").unwrap();
    let compressed_archive = fs::read(harness.resolve_path("x")).unwrap();
    for length in [5, compressed_archive.len() / 2, compressed_archive.len() - 1] {
        assert_contains_all(
            &harness.import_archive(&compressed_archive[..length]).unwrap_err(),
            &["truncated"],
        );
    }
}
