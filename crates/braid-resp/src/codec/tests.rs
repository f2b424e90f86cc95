//! Checks the parser and the writer against the bytes that Redis 8.8 accepts and sends.

use braid_protocol::EntryId;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

type ParseOutcome = (Vec<Vec<Vec<u8>>>, Option<ProtocolError>);

/// Parses `input` as if it arrived in reads of the sizes that `read_size` returns.
fn parse_incrementally(
    input: &[u8],
    limits: Limits,
    mut read_size: impl FnMut() -> usize,
) -> ParseOutcome {
    let (mut parser, mut requests) = (Parser::default(), Vec::new());
    let (mut start, mut end) = (0, 0);
    loop {
        match parser.parse(&input[start..end], limits) {
            Ok(Some(frame)) => {
                requests.push(frame.args.iter().map(<[u8]>::to_vec).collect());
                start += frame.size_bytes;
            }
            Ok(None) if end == input.len() => return (requests, None),
            Ok(None) => {
                parser.shrink();
                end = input.len().min(end + read_size());
            }
            Err(error) => return (requests, Some(error)),
        }
    }
}

fn parse_input(input: &[u8]) -> ParseOutcome {
    parse_incrementally(input, Limits::Full, || input.len())
}

fn generate_pipeline(rng: &mut StdRng) -> (Vec<Vec<Vec<u8>>>, Vec<u8>) {
    let (mut requests, mut input) = (Vec::new(), Vec::new());
    for _ in 0..rng.random_range(1..8) {
        let mut request: Vec<Vec<u8>> = Vec::new();
        for _ in 0..rng.random_range(0..13) {
            let max_length = [2, 12, 120, 1200][rng.random_range(0..4)];
            let length = rng.random_range(0..max_length);
            request.push((0..length).map(|_| b"\r\n$*a1 \"\xff"[rng.random_range(0..9)]).collect());
        }
        if rng.random_bool(0.25) {
            request
                .iter()
                .for_each(|arg| input.extend(format!("\"{}\" ", arg.escape_ascii()).bytes()));
            input.extend(b"\r\n");
        } else {
            input.extend(format!("*{}\r\n", request.len()).bytes());
            for arg in &request {
                input.extend([format!("${}\r\n", arg.len()).as_bytes(), arg, b"\r\n"].concat());
            }
        }
        requests.push(request);
    }
    (requests, input)
}

#[test]
fn parsing_is_independent_of_read_boundaries() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (requests, input) = generate_pipeline(&mut rng);
        for max_read_size in [1, 7, 300, input.len()] {
            let parsed =
                parse_incrementally(&input, Limits::Full, || rng.random_range(1..=max_read_size));
            assert_eq!(parsed, (requests.clone(), None), "seed {seed}");
        }
    }
}

#[test]
fn parse_errors_are_independent_of_read_boundaries() {
    let mut failure_count = 0;
    for seed in 0..400 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (_, mut input) = generate_pipeline(&mut rng);
        for _ in 0..3 {
            let index = rng.random_range(0..input.len().min(60));
            input[index] = b"\r\n$*-09\"'\\"[rng.random_range(0..10)];
        }
        let expected = parse_input(&input);
        failure_count += usize::from(expected.1.is_some());
        assert_eq!(parse_incrementally(&input, Limits::Full, || rng.random_range(1..5)), expected);
    }
    assert!(failure_count > 100, "only {failure_count} corrupted inputs failed; expected over 100");
}

#[test]
fn malformed_frame_is_reported_after_preceding_requests() {
    let digits = "1".repeat(70_000);
    for (frame, message) in [
        ("*abc\r\n", "invalid multibulk length"),
        ("*01\r\n", "invalid multibulk length"),
        ("*+1\r\n", "invalid multibulk length"),
        ("*-0\r\n", "invalid multibulk length"),
        ("*1\n$4\r\nPING\r\n", "invalid multibulk length"),
        ("*3000000000\r\n", "invalid multibulk length"),
        ("*1\r\n+a\r\n", "expected '$', got '+'"),
        ("*1\r\n*1\r\n", "expected '$', got '*'"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$04\r\n", "invalid bulk length"),
        ("*1\r\n$999999999999\r\n", "invalid bulk length"),
        ("*1\r\n$2\r\nPING\r\n", "bulk string has no CRLF at its declared length"),
        ("ECHO \"a\n", "unbalanced quotes in request"),
        ("ECHO 'a'b\n", "unbalanced quotes in request"),
        (&format!("*{digits}"), "too big mbulk count string"),
        (&format!("*1\r\n${digits}"), "too big bulk count string"),
        (&format!("{digits}\n"), "too big inline request"),
    ] {
        let (requests, error) = parse_input(format!("PING\r\n{frame}").as_bytes());
        assert_eq!(requests, [[b"PING"]]);
        assert_eq!(error.unwrap().format_message(), format!("Protocol error: {message}"));
    }
}

#[test]
fn oversized_request_is_rejected_at_header() {
    let get_error = |input: &str, limits| parse_incrementally(input.as_bytes(), limits, || 1).1;
    assert_eq!(get_error("*1048576\r\n$67000000\r\n", Limits::Full), None);
    assert_eq!(get_error("*1048577\r\n", Limits::Full), Some(ProtocolError::TooManyArguments));
    assert_eq!(get_error("*1\r\n$67108864\r\n", Limits::Full), Some(ProtocolError::TooLarge));
    assert_eq!(get_error("*10\r\n$16384\r\n", Limits::BeforeAuth), None);
    assert_eq!(
        get_error("*11\r\n", Limits::BeforeAuth),
        Some(ProtocolError::CountTooLargeBeforeAuth)
    );
    let length_error = get_error("*1\r\n$16385\r\n", Limits::BeforeAuth);
    assert_eq!(length_error, Some(ProtocolError::LengthTooLargeBeforeAuth));

    let two_large_bulks = format!("*2\r\n${0}\r\n{1}\r\n${0}\r\n", 32 << 20, "x".repeat(32 << 20));
    assert_eq!(parse_input(two_large_bulks.as_bytes()).1, Some(ProtocolError::TooLarge));
}

#[test]
fn inline_unquoting_matches_redis() {
    for (line, expected) in [
        ("a\"b c\" d\n", &["ab c", "d"][..]),
        ("'a\\'b\\n' \"\"\r\n", &["a'b\\n", ""]),
        ("\"\\x41\\xZZ\\n\\q\\a\\b\"\n", &["AxZZ\nq\x07\x08"]),
        ("\x0b\x0c a\tb\x0bc\rd\r\n", &["a", "b\x0bc", "d"]),
        ("  \r\n", &[]),
        ("*-5\r\n", &[]),
    ] {
        let expected: Vec<Vec<u8>> = expected.iter().map(|arg| arg.as_bytes().to_vec()).collect();
        assert_eq!(parse_input(line.as_bytes()), (vec![expected], None));
    }
}

#[test]
fn writer_encodes_nulls_maps_and_verbatim_per_protocol() {
    let encode = |protocol| {
        let mut out = Writer::default();
        out.protocol = protocol;
        out.begin_map(1)
            .write_null()
            .write_null_array()
            .begin_set(0)
            .write_verbatim("hi")
            .write_id(EntryId::new(15, 0));
        String::from_utf8_lossy(out.as_bytes()).replace("\r\n", " ")
    };
    assert_eq!(encode(Protocol::Resp2), "*2 $-1 *-1 *0 $2 hi $4 15-0 ");
    assert_eq!(encode(Protocol::Resp3), "%1 _ _ ~0 =6 txt:hi $4 15-0 ");
}

#[test]
fn score_formatting_matches_redis() {
    let expected_scores = "0 -0 inf -inf 1700000000123 4600000000000000000 5e+18 \
        12345678901234000000 1.2345678901234e+22 0.000001 1e-7 0.00123456789 1.23456e-4 \
        12345.678901 1.23456789012e+4";
    for text in expected_scores.split(' ') {
        assert_eq!(score::format_score(score::parse_score(text.as_bytes()).unwrap()), text);
    }
    assert_eq!([b"0x10", &b"-0X1.8p3"[..]].map(score::parse_score), [Some(16.0), Some(-12.0)]);
    for text in ["", " 1", "0x", "1 ", "nan", "1e999", "1e-999"] {
        assert_eq!(score::parse_score(text.as_bytes()), None);
    }
}

#[test]
fn array_header_encodes_every_digit_count() {
    for length in [0, 9, 10, 99, 100, 999, 1000, 123_456] {
        assert_eq!(
            Writer::default().begin_array(length).as_bytes(),
            format!("*{length}\r\n").as_bytes()
        );
    }
}

#[test]
fn error_reply_replaces_line_breaks_to_prevent_injection() {
    assert_eq!(Writer::default().write_error("ERR", b"a\r\n+OK").as_bytes(), b"-ERR a  +OK\r\n");
}
