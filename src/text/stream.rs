//! Output text: whole UTF-8 from tokens' bytes, cut at the first stop string.

use std::collections::VecDeque;
use std::ops::Range;

/// Turns a stream of bytes into whole UTF-8, holding back what may begin a stop string.
///
/// The text is the same however the bytes are divided, and the time is linear in their number.
pub struct TextStream {
    stops: Vec<Stop>,
    /// The first bytes of a character whose rest has not come.
    unfinished: Vec<u8>,
    /// Decoded text, of which the first `sent` bytes have gone out.
    held: String,
    sent: usize,
    /// The parts of `held` that only stop strings see, in order.
    hidden: VecDeque<Range<usize>>,
    stopped: bool,
    /// While this is false, a stop string is text like any other.
    pub heeds_stops: bool,
}

impl TextStream {
    pub fn new(stops: &[String]) -> Self {
        Self {
            stops: stops
                .iter()
                .filter(|stop| !stop.is_empty())
                .map(|stop| Stop::new(stop))
                .collect(),
            unfinished: Vec::new(),
            held: String::new(),
            sent: 0,
            hidden: VecDeque::new(),
            stopped: false,
            heeds_stops: true,
        }
    }

    /// Appends to `text` what is now certain. True once a stop string has appeared; it is left out.
    pub fn push(&mut self, bytes: &[u8], text: &mut String) -> bool {
        let mut joined = std::mem::take(&mut self.unfinished);
        joined.extend_from_slice(bytes);
        let mut chunks = joined.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.scan(chunk.valid());
            match std::str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.unfinished = chunk.invalid().to_vec();
                }
                Err(_) => self.scan("\u{FFFD}"),
            }
        }
        let doubtful = self.stops.iter().map(|stop| stop.matched).max().filter(|_| !self.stopped);
        self.send(self.held.len() - doubtful.unwrap_or(0), text);
        self.stopped
    }

    /// As [`TextStream::push`], for a control token's spelling: it counts towards a stop string, and
    /// is never part of the text.
    pub fn push_hidden(&mut self, spelling: &str, text: &mut String) -> bool {
        let start = self.held.len();
        self.scan(spelling);
        self.hidden.push_back(start..start + spelling.len());
        self.push(b"", text)
    }

    /// Appends what was held back. An unfinished character becomes U+FFFD.
    pub fn finish(&mut self, text: &mut String) {
        if !std::mem::take(&mut self.unfinished).is_empty() {
            self.scan("\u{FFFD}");
        }
        self.send(self.held.len(), text);
        self.stops.iter_mut().for_each(|stop| stop.matched = 0);
    }

    /// The index of the stop string that has appeared, among those that are not empty.
    pub fn stop_found(&self) -> Option<usize> {
        let whole = |(_, stop): &(usize, &Stop)| self.stopped && stop.matched == stop.bytes.len();
        self.stops.iter().enumerate().filter(whole).max_by_key(|(_, it)| it.matched).map(|it| it.0)
    }

    /// Holds `decoded`, up to the stop string that ends first. Of several, the longest counts.
    fn scan(&mut self, decoded: &str) {
        if self.stopped {
            return;
        }
        let before = self.held.len();
        self.held.push_str(decoded);
        for (at, byte) in decoded.bytes().enumerate() {
            let found = self.stops.iter_mut().filter_map(|stop| stop.step(byte)).max();
            if let Some(length) = found.filter(|_| self.heeds_stops) {
                self.held.truncate(before + at + 1 - length);
                self.stopped = true;
                return;
            }
        }
    }

    fn send(&mut self, end: usize, text: &mut String) {
        while let Some(hidden) = self.hidden.front_mut().filter(|hidden| hidden.start < end) {
            text.push_str(&self.held[self.sent..hidden.start]);
            self.sent = hidden.end.min(end);
            hidden.start = self.sent;
            self.hidden.pop_front_if(|hidden| hidden.start == hidden.end);
        }
        text.push_str(&self.held[self.sent..end]);
        self.sent = end;
        // Moving the rest down only when it is the smaller half keeps the cost linear.
        if self.sent * 2 >= self.held.len() {
            let sent = std::mem::take(&mut self.sent);
            self.held.drain(..sent);
            self.hidden.iter_mut().for_each(|part| *part = part.start - sent..part.end - sent);
        }
    }
}

/// A Knuth-Morris-Pratt matcher.
struct Stop {
    bytes: Vec<u8>,
    /// For each length matched, the longest shorter match that is still alive.
    fallback: Vec<usize>,
    matched: usize,
}

impl Stop {
    fn new(text: &str) -> Self {
        let mut stop = Self { bytes: text.into(), fallback: vec![0, 0], matched: 0 };
        for byte in text.bytes().skip(1) {
            stop.step(byte);
            stop.fallback.push(stop.matched);
        }
        Self { matched: 0, ..stop }
    }

    /// The stop string's length, if this byte completes it.
    fn step(&mut self, byte: u8) -> Option<usize> {
        while self.matched > 0 && self.bytes.get(self.matched) != Some(&byte) {
            self.matched = self.fallback[self.matched];
        }
        self.matched += usize::from(self.bytes[self.matched] == byte);
        (self.matched == self.bytes.len()).then_some(self.matched)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn holds_back_only_what_is_in_doubt() {
        let mut stream = TextStream::new(&["END".into(), String::new()]);
        let mut text = String::new();
        for (bytes, expected, stopped) in [
            (&b"a\xF0\x9F"[..], "a", false),
            (b"\x98\x80E", "a😀", false),
            (b"NE", "a😀EN", false),
            (b"ND more", "a😀EN", true),
            (b"more", "a😀EN", true),
        ] {
            assert_eq!((stream.push(bytes, &mut text), text.as_str()), (stopped, expected));
        }
    }

    #[test]
    fn a_hidden_spelling_completes_a_stop_string_and_is_never_shown() {
        let read = |stop: &str, pieces: &str| {
            let (mut stream, mut text) = (TextStream::new(&[stop.into()]), String::new());
            let stopped = pieces.split('/').any(|piece| match piece {
                "<s>" => stream.push_hidden(piece, &mut text),
                _ => stream.push(piece.as_bytes(), &mut text),
            });
            stream.finish(&mut text);
            (text, stopped)
        };
        assert_eq!(read("<s>", "a/<s>/b"), ("a".into(), true));
        assert_eq!(read("\n<s>user", "a\n/<s>/us/er"), ("a".into(), true));
        assert_eq!(read("\n<s>user", "a\n/<s>/us/<s>/b\n/<s>"), ("a\nusb\n".into(), false));
        assert_eq!(read("><s>x", "a/<s>/<s>/<s>/x"), ("a".into(), true));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn any_chunking_gives_the_text_before_the_first_stop(
            chunks in prop::collection::vec(
                prop::collection::vec(prop::sample::select(&b"aaabb\xC3\xA9\xF0\x9F\x98\xFF"[..]), 0..5),
                0..16,
            ),
            stops in prop::collection::vec("[aabé\u{FFFD}]{1,5}", 0..3),
        ) {
            let whole = String::from_utf8_lossy(&chunks.concat()).into_owned();
            let found = stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at)));
            let expected = &whole[..found.min().map_or(whole.len(), |(_, start)| start)];

            let (mut stream, mut text) = (TextStream::new(&stops), String::new());
            for chunk in &chunks {
                let stopped = stream.push(chunk, &mut text);
                prop_assert!(!stopped || expected.len() < whole.len());
            }
            stream.finish(&mut text);
            prop_assert_eq!(text, expected);
        }
    }
}
