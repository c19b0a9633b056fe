//! A model's identity. Hashing all weights would take minutes, and fine-tunes share their headers,
//! so it takes the headers and a few samples of every tensor.

use std::ops::Range;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::file::ModelFile;
use super::stored::StoredTensor;
use queuellm_base::error::Result;
use queuellm_base::show::hex;

const SAMPLE_BYTES: u64 = 256;
const CHUNK_BYTES: u64 = 256 << 10;
/// No tokenizer that can be loaded is larger.
const MAX_TEXT_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Fingerprint(Sha256);

impl Fingerprint {
    /// Adds a file of settings or of the tokenizer, if the folder has it.
    pub fn add_text(&mut self, folder: &Path, name: &str) -> Result<()> {
        let path = folder.join(name);
        if !path.is_file() {
            return Ok(());
        }
        let file = ModelFile::open(&path)?;
        self.0.update(name);
        self.add_start(&file, file.len.min(MAX_TEXT_BYTES))
    }

    pub fn add_weights(
        &mut self,
        file: &ModelFile,
        header_bytes: u64,
        tensors: &[StoredTensor],
    ) -> Result<()> {
        self.add_start(file, header_bytes)?;
        let samples: Vec<_> = tensors.iter().flat_map(|tensor| samples(&tensor.bytes)).collect();
        file.read_scattered(&samples, |bytes| self.0.update(bytes))
    }

    pub fn finish(self) -> String {
        hex(&self.0.finalize())
    }

    fn add_start(&mut self, file: &ModelFile, len: u64) -> Result<()> {
        self.0.update(len.to_le_bytes());
        for start in (0..len).step_by(CHUNK_BYTES as usize) {
            self.0.update(file.read(start..len.min(start + CHUNK_BYTES))?);
        }
        Ok(())
    }
}

/// The start, the middle and the end.
fn samples(tensor: &Range<u64>) -> [Range<u64>; 3] {
    let len = SAMPLE_BYTES.min(tensor.end - tensor.start);
    let last = tensor.end - len;
    [tensor.start, tensor.start.midpoint(last), last].map(|start| start..start + len)
}
