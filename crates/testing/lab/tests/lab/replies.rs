use std::collections::HashSet;

use braid_harness::Value;
use braid_harness::wire::Scanner;
use bytes::Bytes;

const REPLIES: &[&str] = &[
    "+OK\r\n",
    "$2\r\nOK\r\n",
    "-OK\r\n",
    "!2\r\nOK\r\n",
    "=6\r\ntxt:OK\r\n",
    "$4\r\n\r\n\r\n\r\n",
    "$0\r\n\r\n",
    "$-1\r\n",
    "*-1\r\n",
    "_\r\n",
    "*0\r\n",
    "%0\r\n",
    "~0\r\n",
    ":1\r\n",
    ",1\r\n",
    "(1\r\n",
    "#t\r\n",
    "*2\r\n:-1\r\n:2\r\n",
    ">2\r\n:-1\r\n:2\r\n",
    "%1\r\n:-1\r\n:2\r\n",
    "*3\r\n*1\r\n%1\r\n+a\r\n*0\r\n*-1\r\n$10\r\n0123456789\r\n",
];

#[test]
fn distinct_encodings_parse_to_distinct_values() {
    let values = REPLIES.iter().map(|reply| Value::parse(&Bytes::from(*reply)).unwrap());
    assert_eq!(values.collect::<HashSet<_>>().len(), REPLIES.len());
}

#[test]
fn scanner_finds_reply_end_at_every_split_offset() {
    for reply in REPLIES {
        let input = format!("{reply}+next\r\n").into_bytes();
        for split_offset in 0..reply.len() {
            let mut scanner = Scanner::default();
            let (consumed_bytes, is_complete) =
                scanner.scan(&input[..split_offset], |_| ()).unwrap();
            assert!(!is_complete, "{reply:?} was reported complete at offset {split_offset}");
            assert_eq!(
                scanner.scan(&input[consumed_bytes..], |_| ()),
                Ok((reply.len() - consumed_bytes, true))
            );
        }
    }
}

#[test]
fn parser_rejects_malformed_replies() {
    let deeply_nested = "*1\r\n".repeat(100_000) + ":1\r\n";
    let oversized_length = "$99999999999999999999999\r\n";
    for reply in [
        "?\r\n",
        "+a\n",
        "$1\r\nab\r\n",
        "%-1\r\n",
        "*\r\n",
        ":01\r\n",
        oversized_length,
        &deeply_nested,
    ] {
        assert!(Value::parse(&Bytes::from(reply.to_owned())).is_err(), "{reply:.20?}");
    }
}
