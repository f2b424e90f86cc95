//! A request's arguments, as a zero-copy view of the input buffer.

/// The byte range of one argument. `u32` suffices, because a request is far below 4 GiB.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    #[inline]
    pub(super) fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }

    #[inline]
    fn slice_data(self, data: &[u8]) -> &[u8] {
        &data[self.start as usize..self.end as usize]
    }
}

/// A cursor over the unconsumed arguments. A copy of it saves the current position.
#[derive(Clone, Copy, Debug)]
pub struct Args<'a> {
    data: &'a [u8],
    spans: &'a [Span],
}

impl<'a> Args<'a> {
    #[inline]
    pub(super) fn new(data: &'a [u8], spans: &'a [Span]) -> Self {
        Self { data, spans }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Returns the unconsumed argument at `index`, or an empty slice if `index` is out of range.
    #[inline]
    pub fn peek(&self, index: usize) -> &'a [u8] {
        self.spans.get(index).map_or(&[], |span| span.slice_data(self.data))
    }

    /// Consumes an argument that the caller knows exists, from the command's arity or from `len`.
    #[inline]
    pub fn take(&mut self) -> &'a [u8] {
        self.next().unwrap_or_default()
    }

    /// Consumes the next argument, if there is one.
    #[inline]
    pub fn next(&mut self) -> Option<&'a [u8]> {
        self.spans.split_off_first().map(|span| span.slice_data(self.data))
    }

    /// Consumes the next argument if it equals `keyword`, ignoring case. Returns whether it did.
    #[inline]
    pub fn take_keyword(&mut self, keyword: &str) -> bool {
        self.peek(0).is_keyword(keyword) && self.next().is_some()
    }

    /// Consumes the next `count` arguments, or all remaining arguments if there are fewer.
    pub fn take_many(&mut self, count: usize) -> Self {
        let (taken, rest) = self.spans.split_at(count.min(self.len()));
        self.spans = rest;
        Self::new(self.data, taken)
    }

    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> {
        self.spans.iter().map(move |span| span.slice_data(self.data))
    }

    /// The size of the arguments, including the framing between them.
    #[inline]
    pub fn size_bytes(&self) -> usize {
        let first_and_last = self.spans.first().zip(self.spans.last());
        first_and_last.map_or(0, |(first, last)| (last.end - first.start) as usize)
    }
}

/// Arguments that outlive the read buffer.
#[derive(Debug)]
pub struct OwnedArgs {
    data: Vec<u8>,
    spans: Vec<Span>,
}

impl OwnedArgs {
    pub fn new<'a>(args: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut data = Vec::new();
        let spans = args.map(|arg| {
            data.extend_from_slice(arg);
            Span::new(data.len() - arg.len(), data.len())
        });
        Self { spans: spans.collect(), data }
    }

    pub fn as_args(&self) -> Args<'_> {
        Args::new(&self.data, &self.spans)
    }
}

/// Keyword comparison for arguments.
pub trait KeywordExt {
    /// Whether `self` equals `keyword`, ignoring ASCII case.
    fn is_keyword(&self, keyword: &str) -> bool;
}

impl KeywordExt for [u8] {
    #[inline]
    fn is_keyword(&self, keyword: &str) -> bool {
        self.eq_ignore_ascii_case(keyword.as_bytes())
    }
}

/// Parses an integer in the only form that Redis accepts: no plus sign, spaces or leading zeros.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    match text {
        b"0" => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}
