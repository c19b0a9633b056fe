//! A copy of the input's lines that is read with those that begin alike together, wherever they stood.
//! The engine then computes what they share once.

use std::io::Read;
use std::path::Path;

use twox_hash::XxHash3_64;

use super::index::Key;
use super::input::Line;
use super::sorter::{Sorted, Sorter};
use super::spool::Spool;
use queuellm_base::error::{Result, failed};
use queuellm_engine::Prompt;
use queuellm_openai::CompletionRequest;

/// Prompts are compared in pieces of this size, which is at most about half a page of tokens.
const PIECE_BYTES: usize = 64;
/// Prompts that share this much count as the same.
const COMPARED_BYTES: usize = 256 << 10;
/// A line's number, where its copy starts and ends, and whether it is cut; then its key in the index.
const PLACE_BYTES: usize = 4 * 8 + 16;

pub struct Ordering {
    texts: Spool,
    places: Sorter<PLACE_BYTES>,
}

pub struct Ordered {
    texts: Spool,
    places: Sorted<PLACE_BYTES>,
}

impl Ordering {
    /// Its scratch files go in `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { texts: Spool::new(folder), places: Sorter::new(folder) }
    }

    /// Bad lines have no `completion`. They go first, since their records cost nothing.
    pub fn add(
        &mut self,
        line: &Line,
        key: Key,
        completion: Option<&CompletionRequest>,
    ) -> Result<()> {
        let start = self.texts.end();
        self.texts.append(&line.bytes)?;
        let numbers = [line.number, start, self.texts.end(), line.is_cut.into()];
        let mut place = [0; PLACE_BYTES];
        place.copy_from_slice(&[numbers.map(u64::to_be_bytes).as_flattened(), &key.0].concat());
        self.places.add((completion.map_or_else(Vec::new, sort_key), place))
    }

    pub fn finish(self) -> Result<Ordered> {
        Ok(Ordered { texts: self.texts, places: self.places.finish()? })
    }
}

impl Ordered {
    /// The lines whose keys `is_wanted` accepts.
    pub fn lines(
        &self,
        is_wanted: impl Fn(Key) -> Result<bool>,
    ) -> impl Iterator<Item = Result<Line>> {
        let lines = self.places.values().map(move |place| {
            let place = place?;
            let [number, start, end, is_cut] =
                std::array::from_fn(|index| u64::from_be_bytes(place.as_chunks().0[index]));
            if !is_wanted(Key(place.as_chunks().0[2]))? {
                return Ok(None);
            }
            let mut bytes = vec![0; (end - start) as usize];
            let read = self.texts.read(start..end).read_exact(&mut bytes);
            read.map_err(|error| failed!("cannot read the copy of line {number}: {error}"))?;
            Ok(Some(Line { number, bytes, is_cut: is_cut != 0 }))
        });
        lines.filter_map(Result::transpose)
    }
}

/// Higher priorities come first. Then comes the prompt's first piece, and a hash of each later one: so
/// the prompts that share any number of pieces are neighbours, and a key is a small part of its prompt.
fn sort_key(completion: &CompletionRequest) -> Vec<u8> {
    let (kind, text): (u8, Vec<u8>) = match &completion.prompts[0] {
        Prompt::Raw(text) => (0, text.bytes().take(COMPARED_BYTES).collect()),
        Prompt::Chat(messages) => {
            let texts = messages.iter().flat_map(|message| [&message.role, &message.content]);
            (1, texts.flat_map(|text| text.bytes().chain([0])).take(COMPARED_BYTES).collect())
        }
        Prompt::Tokens(tokens) => {
            (2, tokens.iter().flat_map(|token| token.to_be_bytes()).take(COMPARED_BYTES).collect())
        }
    };
    let rank = completion.request.priority.abs_diff(i32::MAX).to_be_bytes();
    let mut pieces = text.chunks(PIECE_BYTES);
    let mut key = [&rank[..], &[kind], pieces.next().unwrap_or_default()].concat();
    key.extend(pieces.flat_map(|piece| (XxHash3_64::oneshot(piece) as u32).to_be_bytes()));
    key
}
