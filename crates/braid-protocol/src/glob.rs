//! Redis glob pattern matching, in O(pattern length * text length) time.

/// Returns whether `pattern` matches all of `text`. Supports `*`, `?`, `[...]` and `\`.
pub fn matches_glob(pattern: &[u8], text: &[u8]) -> bool {
    let (mut pattern, mut text) = (pattern, text);
    // Backtrack only to the most recent `*`, which can match anything that an earlier one could.
    let mut backtrack_point: Option<(&[u8], &[u8])> = None;
    while let Some((&byte, rest)) = text.split_first() {
        if let [b'*', tail @ ..] = pattern {
            (pattern, backtrack_point) = (tail, Some((tail, rest)));
        } else if let Some(tail) = match_token(pattern, byte) {
            (pattern, text) = (tail, rest);
        } else if let Some((tail, retry)) = backtrack_point {
            (pattern, text) = (tail, retry);
            backtrack_point = Some((tail, retry.get(1..).unwrap_or_default()));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// Returns the remainder of `pattern` if its first token matches `byte`.
fn match_token(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (is_match, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (is_in_class, rest) = match_class(class, byte);
            (!is_in_class, rest)
        }
        [b'[', class @ ..] => match_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    is_match.then_some(rest)
}

/// Matches `byte` against a character class. An unterminated class extends to the pattern's end.
fn match_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut is_in_class = false;
    loop {
        let (from, to, rest) = match class {
            [] => return (is_in_class, class),
            [b']', rest @ ..] => return (is_in_class, rest),
            [b'\\', literal, rest @ ..] => (literal, literal, rest),
            [from, b'-', to, rest @ ..] => (from, to, rest),
            [literal, rest @ ..] => (literal, literal, rest),
        };
        is_in_class |= (from.min(to)..=from.max(to)).contains(&&byte);
        class = rest;
    }
}
