//! Tensors as their files list them, before they are matched to a model's config.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::file::{ModelFile, excerpt, problem, shown, truncated};
use super::fingerprint::Fingerprint;
use super::multipliers::Multipliers;
use super::{Checkpoint, Factors, SamplingDefaults, WeightType};
use queuellm_base::disk::Stamp;
use queuellm_base::error::Result;

/// In all of a model's files. Kimi K2's safetensors hold 280,000 in NVFP4.
pub const MAX_TENSORS: usize = 1 << 19;

#[derive(Debug, Clone)]
pub struct StoredTensor {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<u64>,
    /// The name of a type that we cannot read is kept, since the tensor may not be needed.
    pub ty: Result<WeightType, String>,
    /// From the start of the file.
    pub bytes: Range<u64>,
    pub factors: Factors,
}

/// The bytes in a value of a type of integers. Such a tensor is a table, and no weight.
pub fn integer_bytes(ty: &Result<WeightType, String>) -> Option<usize> {
    match ty.as_ref().err()?.as_str() {
        "I32" => Some(4),
        "I64" => Some(8),
        _ => None,
    }
}

/// The size of a tensor, if its rows are whole blocks and the size is one that a file can have.
pub fn byte_size(ty: WeightType, shape: &[u64]) -> Option<u64> {
    let (block_values, block_bytes) = ty.block();
    let (&cols, outer) = shape.split_last().unwrap_or((&1, &[]));
    let blocks = cols.is_multiple_of(block_values as u64).then(|| cols / block_values as u64)?;
    outer.iter().try_fold(blocks.checked_mul(block_bytes as u64)?, |size, &n| size.checked_mul(n))
}

/// Checks that a file of `len` bytes holds its tensors, each in a place of its own. Returns where
/// the last one ends.
pub fn check_extents(path: &Path, len: u64, tensors: &mut [StoredTensor]) -> Result<Option<u64>> {
    tensors.sort_by_key(|tensor| (tensor.bytes.start, tensor.bytes.end));
    if let Some(pair) = tensors.windows(2).find(|pair| pair[0].bytes.end > pair[1].bytes.start) {
        let (first, second) = (excerpt(&pair[0].name), excerpt(&pair[1].name));
        return Err(problem!(path, "is malformed: tensors `{first}` and `{second}` overlap"));
    }
    match tensors.last().map(|tensor| tensor.bytes.end) {
        Some(end) if end > len => Err(truncated(path, len, end)),
        end => Ok(end),
    }
}

/// The tensors of all of a model's files.
#[derive(Default)]
pub struct Inventory {
    pub files: Vec<PathBuf>,
    pub stamps: Vec<Stamp>,
    /// Each with the index of its file.
    pub tensors: BTreeMap<String, (usize, StoredTensor)>,
    pub multipliers: Multipliers,
}

impl Inventory {
    pub fn add_file(&mut self, file: &ModelFile, tensors: Vec<StoredTensor>) -> Result<()> {
        let ModelFile { path, stamp, .. } = file;
        if self.tensors.len() + tensors.len() > MAX_TENSORS {
            return Err(problem!(path, "takes the model past the limit of {MAX_TENSORS} tensors"));
        }
        let file = self.files.len();
        self.files.push(path.to_owned());
        self.stamps.push(*stamp);
        tensors.into_iter().try_for_each(|tensor| self.insert(tensor.name.clone(), file, tensor))
    }

    pub fn checkpoint(&self, sampling: SamplingDefaults, fingerprint: Fingerprint) -> Checkpoint {
        let (files, stamps) = (self.files.clone(), self.stamps.clone());
        Checkpoint { files, stamps, sampling, fingerprint: fingerprint.finish() }
    }

    pub fn insert(&mut self, key: String, file: usize, tensor: StoredTensor) -> Result<()> {
        match self.tensors.entry(key) {
            Entry::Vacant(entry) => {
                entry.insert((file, tensor));
                Ok(())
            }
            Entry::Occupied(entry) => Err(problem!(
                &self.files[file],
                "tensor `{}` is a duplicate of one in {}",
                excerpt(&tensor.name),
                shown(&self.files[entry.get().0])
            )),
        }
    }
}
