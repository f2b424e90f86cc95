//! Checks that parsing is independent of read boundaries, and that requests round-trip.

// Included by path, because instrumenting the rest of the server would take minutes.
#[allow(dead_code)]
#[path = "../../crates/braid-resp/src/codec"]
mod codec {
    mod args;
    mod inline;
    mod parser;

    pub use parser::{Limits, Parser, ProtocolError};
}

use codec::{Limits, Parser, ProtocolError};

type Request = Vec<Vec<u8>>;

/// The first byte of `input` selects the limits and the read size.
pub fn check_resp_parsing(input: &[u8]) -> usize {
    let Some((&selector, input)) = input.split_first() else { return 0 };
    let limits = if selector & 1 == 0 { Limits::BeforeAuth } else { Limits::Full };
    let expected = parse_requests(input, limits, input.len());
    assert_eq!(parse_requests(input, limits, 1), expected);
    assert_eq!(parse_requests(input, limits, usize::from(selector / 2) + 2), expected);

    let (requests, _) = expected;
    let (request_count, encoded) =
        (requests.len(), Vec::from_iter(requests.iter().flat_map(encode_request)));
    assert_eq!(
        parse_requests(&encoded, Limits::Full, encoded.len()),
        (requests, Ok(encoded.len()))
    );
    request_count
}

/// Parses `input` in reads of `read_bytes`. Returns the requests, and either the number of bytes
/// consumed or the protocol error.
fn parse_requests(
    input: &[u8],
    limits: Limits,
    read_bytes: usize,
) -> (Vec<Request>, Result<usize, ProtocolError>) {
    let (mut parser, mut requests, mut start, mut end) = (Parser::default(), Vec::new(), 0, 0);
    loop {
        match parser.parse(&input[start..end], limits) {
            Ok(Some(frame)) => {
                assert!(frame.size_bytes > 0);
                requests.push(frame.args.iter().map(<[u8]>::to_vec).collect());
                start += frame.size_bytes;
            }
            Ok(None) if end == input.len() => return (requests, Ok(start)),
            Ok(None) => {
                parser.shrink();
                end = input.len().min(end + read_bytes);
            }
            Err(error) => return (requests, Err(error)),
        }
    }
}

fn encode_request(request: &Request) -> Vec<u8> {
    let mut out = format!("*{}\r\n", request.len()).into_bytes();
    for argument in request {
        out.extend([format!("${}\r\n", argument.len()).as_bytes(), argument, b"\r\n"].concat());
    }
    out
}
