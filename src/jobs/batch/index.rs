//! What is known about each line, in a hash table on disk, so that a longer file takes no more memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::line::{Hash, hash};
use super::storage::scratch_file;
use queuellm_base::error::{Error, Result, failed};

const SLOT_BYTES: usize = 96;

/// Names a line: by its custom_id, or by its number where it has none to itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(pub Hash);

impl Key {
    pub fn of_id(custom_id: &str) -> Self {
        Self(hash(&[b"id ", custom_id.as_bytes()]))
    }

    pub fn of_line(number: u64) -> Self {
        Self(hash(&[b"line ", &number.to_le_bytes()]))
    }
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub line: u64,
    pub hash: Hash,
    /// The start of the older hash, which is all that fits a slot.
    pub older_hash: [u8; 8],
    /// The hash of the request without its `max_tokens`, and that limit.
    pub unlimited_hash: Hash,
    pub limit: u32,
    /// Zero for a bad line.
    pub choices: u64,
    /// The line of the output that holds its record, or zero.
    pub record: u64,
    /// Where its record starts, once the writer of a table has seen it.
    pub offset: Option<u64>,
}

pub struct Index {
    file: File,
    capacity: u64,
}

impl Index {
    /// At most half full, so that a search ends soon.
    pub fn new(lines: u64, folder: &Path) -> Result<Self> {
        let (file, capacity) = (scratch_file(folder)?, 2 * lines + 1);
        file.set_len(capacity * SLOT_BYTES as u64).map_err(broken)?;
        Ok(Self { file, capacity })
    }

    pub fn get(&self, key: Key) -> Result<Option<Slot>> {
        Ok(self.find(key)?.1)
    }

    /// The key of the line with this number: the number itself, if it has no id to itself.
    pub fn key_of(&self, number: u64, custom_id: Option<&str>) -> Result<Key> {
        let own = Key::of_line(number);
        Ok(if self.get(own)?.is_some() { own } else { Key::of_id(custom_id.unwrap_or_default()) })
    }

    pub fn set(&self, key: Key, slot: Slot) -> Result<()> {
        let (older, offset) =
            (u64::from_le_bytes(slot.older_hash), slot.offset.map_or(0, |at| at + 1));
        let numbers = [slot.line, slot.choices, slot.record, older, slot.limit.into(), offset]
            .map(u64::to_le_bytes);
        let bytes = [&key.0, &slot.hash, &slot.unlimited_hash, numbers.as_flattened()].concat();
        self.file.write_all_at(&bytes, self.find(key)?.0).map_err(broken)
    }

    /// Where the key is, or would go.
    fn find(&self, key: Key) -> Result<(u64, Option<Slot>)> {
        let home = (u128::from_le_bytes(key.0) % u128::from(self.capacity)) as u64;
        for place in (home..self.capacity).chain(0..home) {
            let (offset, mut parts) = (place * SLOT_BYTES as u64, [[0; 16]; SLOT_BYTES / 16]);
            self.file.read_exact_at(parts.as_flattened_mut(), offset).map_err(broken)?;
            let number =
                |index: usize| u64::from_le_bytes(parts[3..].as_flattened().as_chunks().0[index]);
            let slot = Slot {
                hash: parts[1],
                older_hash: number(3).to_le_bytes(),
                line: number(0),
                choices: number(1),
                record: number(2),
                unlimited_hash: parts[2],
                limit: number(4) as u32,
                offset: number(5).checked_sub(1),
            };
            if slot.line == 0 || parts[0] == key.0 {
                return Ok((offset, (slot.line > 0).then_some(slot)));
            }
        }
        Err(failed!("the input changed while it was read"))
    }
}

fn broken(error: io::Error) -> Error {
    failed!("cannot keep the index of the input's lines: {error}")
}
