//! The header of a kept prefix. `docs/kv-cache.md` gives the layout.

use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;

use crate::Group;
use crate::file::checksum;
use crate::index::Key;
use crate::scores::Scores;
use queuellm_backend::PAGE_SLOTS;
use queuellm_base::disk::{ALIGNMENT, DiskFile};
use queuellm_text::TokenId;

const MAGIC: &[u8; 8] = b"QLLMKV\r\n";
pub const VERSION: u32 = 1;
/// A longer prefix takes several files, which bounds a header.
pub const MOST_PAGES: usize = 256;
/// A page whose scores would take a header beyond this begins the next file.
pub const MOST_HEADER_BYTES: usize = 1 << 20;
/// The magic, the version, the header's length, the key before the first page, and three counts.
pub const PREAMBLE_BYTES: usize = 8 + 4 + 4 + 16 + 3 * 4;

/// What a header says of one page.
pub struct PageRecord {
    pub tokens: Rc<[TokenId]>,
    pub scores: Scores,
    pub checksums: Arc<[u64]>,
}

pub fn record_bytes(group: &Group, tokens: &[TokenId], scores: &Scores) -> usize {
    3 * 4 + size_of_val(tokens) + scores.bytes() as usize + 8 * group.checksums()
}

/// Where the pages begin, after a header of `len` bytes and its checksum.
pub fn data_offset(len: usize) -> u64 {
    (len + 8).next_multiple_of(ALIGNMENT) as u64
}

pub fn encode(group: &Group, parent: Key, records: &[PageRecord]) -> Vec<u8> {
    let sizes = records.iter().map(|record| record_bytes(group, &record.tokens, &record.scores));
    let len = PREAMBLE_BYTES + sizes.sum::<usize>();
    let mut header = Vec::with_capacity(len + 8);
    let counts = |header: &mut Vec<u8>, counts: &[usize]| {
        header.extend(counts.iter().flat_map(|&count| (count as u32).to_le_bytes()));
    };
    header.extend(MAGIC);
    counts(&mut header, &[VERSION as usize, len]);
    header.extend(parent.0);
    counts(&mut header, &[group.layers, group.saved_bytes, records.len()]);
    for PageRecord { tokens, scores, checksums } in records {
        counts(&mut header, &[tokens.len(), scores.positions(), scores.width]);
        header.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
        let words = scores.entries.iter().flat_map(|(token, score)| [*token, score.to_bits()]);
        header.extend(words.flat_map(u32::to_le_bytes));
        header.extend(checksums.iter().flat_map(|sum| sum.to_le_bytes()));
    }
    header.extend(checksum(&header).to_le_bytes());
    header
}

/// Whether a later QueueLLM wrote the file. Every version begins with the magic and its number.
pub fn is_newer(file: &DiskFile) -> io::Result<bool> {
    let mut start = [0; MAGIC.len() + 4];
    match file.read(0, &mut start) {
        Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => return Ok(false),
        outcome => outcome?,
    }
    let version = start.strip_prefix(MAGIC).and_then(|rest| Cursor(rest).count());
    Ok(version > Some(VERSION as usize))
}

/// The records and where their pages begin, if this is a whole file of pages that follow `parent`.
pub fn decode(file: &DiskFile, group: &Group, parent: Key) -> Option<(Vec<PageRecord>, u64)> {
    let mut preamble = [0; PREAMBLE_BYTES];
    file.read(0, &mut preamble).ok()?;
    let mut rest = Cursor(&preamble);
    let is_known = rest.take(MAGIC.len())? == MAGIC && rest.count()? == VERSION as usize;
    let len = rest.count().filter(|len| (PREAMBLE_BYTES..=MOST_HEADER_BYTES).contains(len))?;
    let is_ours = rest.take(16)? == parent.0
        && [rest.count()?, rest.count()?] == [group.layers, group.saved_bytes];
    let pages = rest.count().filter(|pages| (1..=MOST_PAGES).contains(pages))?;
    let size = data_offset(len) + pages as u64 * group.saved_block_bytes();
    if !is_known || !is_ours || file.size().ok()? != size {
        return None;
    }

    let mut header = vec![0; len + 8];
    file.read(0, &mut header).ok()?;
    if checksum(&header[..len]).to_le_bytes() != header[len..] {
        return None;
    }
    let mut rest = Cursor(&header[PREAMBLE_BYTES..len]);
    let records = (0..pages).map(|_| rest.record(group)).collect::<Option<_>>()?;
    Some((records, data_offset(len)))
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn items<const SIZE: usize>(&mut self, count: usize) -> Option<&'a [[u8; SIZE]]> {
        Some(self.take(count.checked_mul(SIZE)?)?.as_chunks().0)
    }

    fn count(&mut self) -> Option<usize> {
        Some(u32::from_le_bytes(self.items(1)?[0]) as usize)
    }

    fn record(&mut self, group: &Group) -> Option<PageRecord> {
        let count = self.count().filter(|count| (1..=PAGE_SLOTS).contains(count))?;
        let (scored, width) = (self.count().filter(|&scored| scored <= count)?, self.count()?);
        let tokens = self.items(count)?.iter().copied().map(u32::from_le_bytes).collect();
        let pairs = self.items::<4>(2 * scored * width)?.as_chunks().0.iter();
        let entries =
            pairs.map(|&[token, score]| (u32::from_le_bytes(token), f32::from_le_bytes(score)));
        let checksums = self.items(group.checksums())?.iter().copied().map(u64::from_le_bytes);
        let scores = Scores { width, entries: entries.collect() };
        Some(PageRecord { tokens, scores, checksums: checksums.collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_backend::{AttentionShape, CacheSpec};

    #[test]
    fn version_1_is_laid_out_as_documented() {
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let root = Key::root("model");
        assert_eq!(
            u128::from_be_bytes(root.then(&[7, 8]).0),
            0x27f5_ecce_34ae_7467_b625_c28a_3448_a2a7
        );
        let parts: [Vec<u8>; 5] = [
            b"QLLMKV\r\n".into(),
            words(&[1, 80]),
            root.0.into(),
            words(&[1, 4096, 1]),
            words(&[2, 1, 1, 7, 8, 7, (-0.5f32).to_bits(), 99, 0]),
        ];
        let mut bytes = parts.concat();
        bytes.extend(checksum(&bytes).to_le_bytes());
        assert_eq!(checksum(b""), 0x2d06_8005_38d3_94c2, "XXH3");

        let folder = tempfile::tempdir().unwrap();
        let (file, _) = crate::file::create_unfinished(folder.path()).unwrap();
        file.write(0, &bytes).and_then(|()| file.set_size(2 * 4096)).unwrap();
        let spec = CacheSpec::Attention(AttentionShape::new(1, 1, 16));
        let group = &Group { spec, layers: 1, block_bytes: 4096, saved_bytes: 4096 };
        let (records, offset) = decode(&file, group, root).unwrap();
        let PageRecord { tokens, scores, checksums } = &records[0];
        assert_eq!((&tokens[..], scores.at(0), checksums[0]), (&[7, 8][..], &[(7, -0.5)][..], 99));
        assert_eq!((encode(group, root, &records), offset), (bytes, 4096));
    }
}
