//! A checkpoint's tensors, which a model takes one by one. Each is checked as it is taken.

use std::path::{Path, PathBuf};

use super::file::{ModelFile, excerpt, problem};
use super::stored::{Inventory, StoredTensor, integer_bytes};
use super::{FileOffset, Integers, Tensor, WeightType};
use queuellm_base::error::{Error, Result};

/// The tensors that nobody has taken yet.
pub struct Tensors {
    /// The folder, or the first file.
    model: PathBuf,
    inventory: Inventory,
}

impl Tensors {
    pub(crate) fn new(model: &Path, inventory: Inventory) -> Self {
        Self { model: model.to_owned(), inventory }
    }

    pub fn has(&self, name: &str) -> bool {
        self.inventory.tensors.contains_key(name)
    }

    /// Whether the name of any tensor begins so.
    pub fn has_any(&self, prefix: &str) -> bool {
        let next = self.inventory.tensors.range(prefix.to_owned()..).next();
        next.is_some_and(|(name, _)| name.starts_with(prefix))
    }

    /// The type and the number of dimensions, where files differ in how they store a tensor.
    pub fn peek(&self, name: &str) -> Option<(WeightType, usize)> {
        let (_, tensor) = self.inventory.tensors.get(name)?;
        Some((*tensor.ty.as_ref().ok()?, tensor.shape.len()))
    }

    /// Empty if there is no such tensor.
    pub fn shape(&self, name: &str) -> &[u64] {
        self.inventory.tensors.get(name).map_or(&[], |(_, tensor)| &tensor.shape)
    }

    /// As [`Tensors::take`], for floats whose dimensions of one differ from file to file.
    pub fn take_squeezed(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let stored = Vec::from_iter(self.shape(name).iter().map(|&length| length as usize));
        let squeeze = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&it| it != 1));
        let is_alike = !stored.is_empty() && squeeze(&stored) == squeeze(shape);
        let tensor = self.take(name, if is_alike { &stored } else { shape })?;
        match tensor.ty.is_float() {
            true => Ok(tensor),
            false => Err(problem!(&self.model, "tensor `{name}` must be F32, F16 or BF16")),
        }
    }

    /// Takes a tensor, which must have this shape. All dimensions but the last become rows.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (file, stored) =
            self.inventory.tensors.remove(name).ok_or_else(|| self.missing(name))?;
        let ty = check(&self.inventory.files[file], &stored, shape)?;
        let cols = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / cols;
        Ok(Tensor { file, offset: stored.bytes.start, ty, rows, cols, factors: stored.factors })
    }

    /// Takes a table of integers, which must have this shape.
    pub fn take_integers(&mut self, name: &str, shape: &[usize]) -> Result<Integers> {
        let (file, stored) =
            self.inventory.tensors.remove(name).ok_or_else(|| self.missing(name))?;
        let (path, count) = (&self.inventory.files[file], shape.iter().product::<usize>());
        check_shape(path, &stored, shape)?;
        let size = stored.bytes.end - stored.bytes.start;
        match integer_bytes(&stored.ty).filter(|bytes| (bytes * count) as u64 == size) {
            Some(bytes) => Ok(Integers { file, offset: stored.bytes.start, count, bytes }),
            None => Err(problem!(path, "tensor `{name}` must be {count} I32 or I64 values")),
        }
    }

    /// Gives each tensor the name by which it will be taken. Messages still have the file's own.
    pub fn rename(&mut self, rename: impl Fn(String) -> String) -> Result<()> {
        let mut tensors = std::mem::take(&mut self.inventory.tensors).into_iter();
        tensors.try_for_each(|(name, (file, it))| self.inventory.insert(rename(name), file, it))
    }

    /// Gives a tensor, or rows that were cut from one, the multiplier that the file has for them.
    /// It waits until now because each matrix of a stack may have its own.
    pub fn finish_matrix(&self, matrix: &mut Tensor) -> Result<()> {
        matrix.factors.multiplier = self.inventory.multipliers.of(*matrix).ok_or_else(|| {
            problem!(
                &self.inventory.files[matrix.file],
                "has an NVFP4 tensor with a scale for each head, which is not supported"
            )
        })?;
        Ok(())
    }

    /// Takes and reads a tensor that is really a setting, if it is there.
    pub fn take_positive(&mut self, name: &str, count: usize) -> Result<Option<Vec<f32>>> {
        let Some((file, tensor)) = self.inventory.tensors.remove(name) else { return Ok(None) };
        let path = &self.inventory.files[file];
        let refusal = || problem!(path, "tensor `{name}` must be {count} F32 values above 0");
        if tensor.ty != Ok(WeightType::F32) || tensor.shape != [count as u64] {
            return Err(refusal());
        }
        let bytes = ModelFile::open(path)?.read(tensor.bytes)?;
        let values = bytes.as_chunks().0.iter().map(|value| f32::from_le_bytes(*value));
        values.map(|value| if value > 0.0 { Ok(Some(value)) } else { Err(refusal()) }).collect()
    }

    /// Takes a list of so many 64-bit integers, if it is there, and says where it lies.
    pub fn take_long_integers(&mut self, name: &str, count: usize) -> Result<Option<FileOffset>> {
        let Some((file, tensor)) = self.inventory.tensors.remove(name) else { return Ok(None) };
        let len = tensor.bytes.end - tensor.bytes.start;
        if tensor.ty != Err("I64".into())
            || tensor.shape != [count as u64]
            || len != 8 * count as u64
        {
            return Err(problem!(
                &self.inventory.files[file],
                "tensor `{name}` must be {count} I64 values"
            ));
        }
        Ok(Some(FileOffset { file, offset: tensor.bytes.start }))
    }

    /// Refuses tensors that do not go together.
    pub fn problem(&self, what: impl std::fmt::Display) -> Error {
        problem!(&self.model, "{what}")
    }

    /// The rows of a matrix, which may be at most `max`.
    pub fn rows(&self, name: &str, max: usize) -> Result<usize> {
        let (_, tensor) = self.inventory.tensors.get(name).ok_or_else(|| self.missing(name))?;
        match tensor.shape[..] {
            [rows, _] if (1..=max as u64).contains(&rows) => Ok(rows as usize),
            ref shape => Err(problem!(
                &self.model,
                "tensor `{name}` has shape {}, but must be a matrix of 1 to {max} rows",
                excerpt(&format!("{shape:?}"))
            )),
        }
    }

    /// Passes over the tensors whose names begin so.
    pub fn discard(&mut self, prefix: &str) {
        let from = self.inventory.tensors.range(prefix.to_owned()..).map(|(name, _)| name);
        let names: Vec<_> = from.take_while(|name| name.starts_with(prefix)).cloned().collect();
        names.iter().for_each(|name| drop(self.inventory.tensors.remove(name)));
    }

    /// A tensor left over is an error: a model of so many layers would run without it, and be wrong.
    pub fn finish(self, layers: usize) -> Result<()> {
        let Some((file, extra)) = self.inventory.tensors.values().next() else { return Ok(()) };
        Err(problem!(
            &self.inventory.files[*file],
            "tensor `{}` is not supported: a model of {layers} layers with this config has no use \
             for it",
            excerpt(&extra.name)
        ))
    }

    fn missing(&self, name: &str) -> Error {
        problem!(&self.model, "tensor `{name}` is missing")
    }
}

fn check(path: &Path, tensor: &StoredTensor, shape: &[usize]) -> Result<WeightType> {
    let name = excerpt(&tensor.name);
    let ty = tensor.ty.as_ref().map_err(|ty| {
        problem!(
            path,
            "tensor `{name}` has type {}, which is not supported; the supported types are F32, F16 \
             and BF16; FP8, FP4, INT4 and MLX's, if config.json declares them; and in GGUF also {}",
            excerpt(ty),
            quantised_types()
        )
    })?;
    check_shape(path, tensor, shape).map(|()| *ty)
}

fn check_shape(path: &Path, tensor: &StoredTensor, shape: &[usize]) -> Result<()> {
    if !tensor.shape.iter().copied().eq(shape.iter().map(|&length| length as u64)) {
        let (name, found) = (excerpt(&tensor.name), excerpt(&format!("{:?}", tensor.shape)));
        return Err(problem!(
            path,
            "tensor `{name}` has shape {found}, but the model's config implies {shape:?}"
        ));
    }
    Ok(())
}

fn quantised_types() -> String {
    let quantised = WeightType::ALL.iter().filter(|ty| ty.block().0 > 1);
    quantised.map(|ty| format!("{ty:?}")).collect::<Vec<_>>().join(", ")
}
