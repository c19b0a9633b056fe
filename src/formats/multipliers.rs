//! NVFP4's scale for a whole matrix, or for each matrix of a stack. These few values are read when
//! a model is opened, so that no band needs another read for them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use super::file::{ModelFile, excerpt, problem};
use super::stored::{Inventory, MAX_TENSORS, StoredTensor};
use super::{Tensor, WeightType};
use queuellm_base::error::Result;

/// Turns a stored value into the number that multiplies the weights.
pub type Meaning = fn(f32) -> f32;

/// A tensor of multipliers that is not read yet.
struct Unread {
    values: Range<u64>,
    meaning: Meaning,
    /// The codes that it belongs to.
    file: usize,
    codes: Range<u64>,
}

#[derive(Default)]
pub struct Multipliers {
    /// By the file that holds the values.
    unread: BTreeMap<usize, Vec<Unread>>,
    count: u64,
    /// By the file and the offset of a matrix's codes: where they end, and its multiplier.
    by_matrix: BTreeMap<(usize, u64), (u64, f32)>,
}

impl Inventory {
    /// Takes tensor `name`, if there is one, as the multipliers of some codes in `file`.
    pub fn take_multipliers(
        &mut self,
        name: &str,
        meaning: Meaning,
        file: usize,
        codes: &StoredTensor,
    ) -> Result<bool> {
        let Some((own_file, tensor)) = self.tensors.remove(name) else { return Ok(false) };
        let (path, count) = (&self.files[own_file], (tensor.bytes.end - tensor.bytes.start) / 4);
        let matrices = if codes.shape.len() == 3 { codes.shape[0] } else { 1 };
        if tensor.ty != Ok(WeightType::F32) || count == 0 || count != 1 && count != matrices {
            return Err(problem!(
                path,
                "tensor `{}` must be one F32 value, or one for each matrix of `{}`",
                excerpt(name),
                excerpt(&codes.name)
            ));
        }
        self.multipliers.count += count;
        if self.multipliers.count > MAX_TENSORS as u64 {
            return Err(problem!(path, "takes the model past the limit of {MAX_TENSORS} matrices"));
        }
        let unread = Unread { values: tensor.bytes, meaning, file, codes: codes.bytes.clone() };
        self.multipliers.unread.entry(own_file).or_default().push(unread);
        Ok(true)
    }
}

impl Multipliers {
    pub fn read(&mut self, files: &[PathBuf]) -> Result<()> {
        for (file, tensors) in std::mem::take(&mut self.unread) {
            let ranges = Vec::from_iter(tensors.iter().map(|tensor| tensor.values.clone()));
            let mut tensors = tensors.iter();
            ModelFile::open(&files[file])?.read_scattered(&ranges, |bytes| {
                let Some(Unread { meaning, file, codes, .. }) = tensors.next() else { return };
                let values = bytes.as_chunks().0;
                let each = (codes.end - codes.start) / values.len() as u64;
                for (index, &value) in (0..).zip(values) {
                    let (start, value) = (codes.start + index * each, f32::from_le_bytes(value));
                    self.by_matrix.insert((*file, start), (start + each, meaning(value)));
                }
            })?;
        }
        Ok(())
    }

    /// The multiplier of a matrix, or of some of its rows. None if they span matrices that have
    /// one each.
    pub fn of(&self, Tensor { file, offset, ty, rows, cols, .. }: Tensor) -> Option<f32> {
        let before = self.by_matrix.range((file, 0)..=(file, offset)).next_back();
        match before {
            Some((_, &(end, multiplier))) if offset < end => {
                (offset + (rows * ty.row_bytes(cols)) as u64 <= end).then_some(multiplier)
            }
            _ => Some(1.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_matrix_of_a_stack_has_its_own() {
        let path = queuellm_base::in_checkout("integration/fixtures/quant/F32.blocks");
        let stored = std::fs::read(&path).unwrap();
        let value = |index: usize| f32::from_le_bytes(stored.as_chunks().0[index]);
        let tensor = |ty, shape: &[u64], bytes| {
            let (name, factors) = (String::new(), Default::default());
            StoredTensor { name, shape: shape.to_vec(), ty: Ok(ty), bytes, factors }
        };
        let mut inventory = Inventory { files: vec![path], ..Inventory::default() };
        inventory.insert("scale".into(), 0, tensor(WeightType::F32, &[3], 4..16)).unwrap();
        let (ty, start) = (WeightType::NVFP4, 100);
        let codes = tensor(ty, &[3, 2, 64], start..start + 6 * 36);
        assert!(inventory.take_multipliers("scale", f32::recip, 0, &codes).unwrap());
        inventory.multipliers.read(&inventory.files).unwrap();

        let factors = Default::default();
        let stack = Tensor { file: 0, offset: start, ty, rows: 7, cols: 64, factors };
        let of = |rows| inventory.multipliers.of(stack.slice(rows));
        assert_eq!([of(0..2), of(3..4), of(4..6)], [1, 2, 3].map(|at| Some(value(at).recip())));
        assert_eq!([of(1..3), of(6..7)], [None, Some(1.0)]);
    }
}
