//! The spellings of an entry ID that each syntax accepts.

use braid_protocol::{EntryId, IdSyntax};

fn parse_parts(text: &str, syntax: IdSyntax) -> Option<(u64, u64)> {
    EntryId::parse(text.as_bytes(), syntax).map(|id| (id.ms, id.seq))
}

#[test]
fn full_syntax_requires_both_parts() {
    for id in [EntryId::MIN, EntryId::new(5, 7), EntryId::MAX] {
        assert_eq!(id.to_string().parse(), Ok(id));
    }
    for text in ["", "5", "5-", "-7", "5-7-9", " 5-7", "5--0", "5-7\0", "18446744073709551616-0"] {
        assert!(text.parse::<EntryId>().is_err(), "{text:?}");
    }
    assert_eq!(parse_parts("5", IdSyntax::OptionalSequence), Some((5, 0)));
    assert_eq!(parse_parts("5-", IdSyntax::OptionalSequence), None);
}

#[test]
fn redis_syntax_accepts_redis_spellings() {
    let cases = [
        ("5", Some((5, 9))),
        (" +05-\t7", Some((5, 7))),
        ("5-7\0ignored", Some((5, 7))),
        ("5--0", Some((5, 0))),
        ("5--1", None),
        ("5--01", Some((5, u64::MAX))),
        ("5- -1", Some((5, u64::MAX))),
        ("5--9223372036854775808", None),
        ("5--9223372036854775809", Some((5, i64::MAX as u64))),
        ("5-7 ", None),
        ("-", None),
        ("+", None),
        (&"0".repeat(127), Some((0, 9))),
        (&"0".repeat(128), None),
    ];
    for (text, expected) in cases {
        assert_eq!(parse_parts(text, IdSyntax::Redis { default_seq: 9 }), expected, "{text:?}");
    }
    let bound = IdSyntax::RedisBound { default_seq: 9 };
    assert_eq!(EntryId::parse(b"-", bound), Some(EntryId::MIN));
    assert_eq!(EntryId::parse(b"+\0", bound), Some(EntryId::MAX));
    assert_eq!(parse_parts("5", bound), Some((5, 9)));
    assert_eq!(EntryId::parse_wildcard_ms(b"5-*"), Some(5));
    assert_eq!(EntryId::parse_wildcard_ms(b"-0-*"), None);
}
