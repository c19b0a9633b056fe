//! What a family asks for its tensors. Asking is the check of a checkpoint's layout: a tensor that
//! is missing or misshapen is refused at once, and one that nobody asked for at the end.

use std::rc::Rc;

use super::config::{ModelConfig, RopeConfig};
use super::layers::{Experts, StoredRecurrence};
use super::ngram::StoredTable;
use super::pass::{Layer, Mixture, Network, Ngrams, Norm, Recurrence, Rope, Vector, Weight};
use queuellm_base::error::{Error, Result};
use queuellm_formats::safetensors::DRAFT_HEAD_PREFIX;
use queuellm_formats::{FileOffset, Format, Integers, Tensor, Tensors, TextSource, WeightType};

/// A tensor's name in a transformers folder, and in a GGUF. Within a layer, it follows the layer's
/// prefix: `model.layers.3.` or `blk.3.`. It is empty in a format that has no such tensor.
pub type Name<'a> = [&'a str; 2];

/// Only a multi-token prediction layer has this.
pub const PREDICTION_NORM: Name = ["enorm.weight", "nextn.enorm.weight"];

pub struct StoredVector {
    /// None stands for zeros, and a single value for `cols` of itself.
    pub tensor: Option<Tensor>,
    pub cols: usize,
    /// A value is held as `stored * scale + offset`.
    pub scale: f32,
    pub offset: f32,
    /// A tensor that multiplies it, value by value.
    pub factors: Option<Tensor>,
}

impl StoredVector {
    pub fn len(&self) -> usize {
        self.cols * self.tensor.map_or(1, |tensor| tensor.rows)
    }

    /// What the model holds, given the tensor's values.
    pub fn values(&self, mut stored: Vec<f32>) -> Vec<f32> {
        stored.resize(self.len(), stored.first().copied().unwrap_or(0.0));
        stored.iter_mut().for_each(|value| *value *= self.scale);
        // Adding zero would change the sign of a negative zero.
        if self.offset != 0.0 {
            stored.iter_mut().for_each(|value| *value += self.offset);
        }
        stored
    }
}

/// What the handles of a network stand for.
#[derive(Default)]
pub struct Parts {
    pub matrices: Vec<Tensor>,
    pub vectors: Vec<StoredVector>,
    pub ropes: Vec<RopeConfig>,
    pub mixtures: Vec<Rc<Experts>>,
    pub recurrences: Vec<StoredRecurrence>,
    pub tables: Vec<StoredTable>,
}

pub struct Loader<'a> {
    pub config: &'a ModelConfig,
    pub format: Format,
    /// For a family whose arithmetic depends on its vocabulary.
    pub text: &'a TextSource,
    /// What [`Loader::norm`] adds to the stored weights: 1 where a norm multiplies by `1 + w`.
    pub norm_offset: f32,
    tensors: Tensors,
    /// The layer that names are within.
    layer: Option<usize>,
    /// What takes the place of that layer's prefix in a folder.
    folder_prefix: Option<&'static str>,
    parts: Parts,
    /// The tensors of a draft head that has a file of its own.
    pub(crate) head_tensors: Option<Tensors>,
    /// The checkpoint's draft head, or why it cannot be used.
    pub(crate) head: Option<Result<(Network, Parts)>>,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(
        config: &'a ModelConfig,
        format: Format,
        tensors: Tensors,
        text: &'a TextSource,
    ) -> Self {
        Self {
            config,
            format,
            text,
            norm_offset: 0.0,
            tensors,
            layer: None,
            folder_prefix: None,
            parts: Parts::default(),
            head_tensors: None,
            head: None,
        }
    }

    pub(crate) fn finish(mut self) -> Result<Parts> {
        // Answers need nothing of a draft head, or of the prediction layers that may follow it.
        self.tensors.discard(DRAFT_HEAD_PREFIX);
        for next in self.config.layers.. {
            if self.in_layer(next, |loader| loader.has(PREDICTION_NORM)) {
                self.in_layer(next, |loader| loader.discard(["", ""]));
            } else if next > self.config.layers {
                break;
            }
        }
        let shards = self.parts.tables.iter_mut().flat_map(|table| &mut table.shards);
        let mut matrices = self.parts.matrices.iter_mut().chain(shards);
        matrices.try_for_each(|it| self.tensors.finish_matrix(it))?;
        self.tensors.finish(self.config.layers).map(|()| self.parts)
    }

    /// Loads each layer, by its index.
    pub fn layers(
        &mut self,
        load: impl Fn(&mut Self, usize) -> Result<Layer>,
    ) -> Result<Vec<Layer>> {
        let layers = 0..self.config.layers;
        layers.map(|index| self.in_layer(index, |loader| load(loader, index))).collect()
    }

    /// Loads the checkpoint's draft head, if it has `marker`, as a network with handles of its own.
    /// `load` is given the head's handles for the `shared` embedding and output matrix. Its one layer
    /// finds the embedding in `RESIDUAL`, and in `HIDDEN` the [state](Network::state) of the token
    /// before. A head that fails to load is left out.
    ///
    /// Names are within the layer after the last, or in a folder within `folder_prefix`.
    pub fn draft_head(
        &mut self,
        (folder_prefix, marker): (Option<&'static str>, Name),
        shared: [Weight; 2],
        load: impl FnOnce(&mut Self, [Weight; 2]) -> Result<Network>,
    ) {
        let mut tensors = shared.map(|weight| self.parts.matrices[weight.0]);
        let finished = tensors.iter_mut().try_for_each(|it| self.tensors.finish_matrix(it));
        let model_parts = std::mem::take(&mut self.parts);
        let model_tensors =
            self.head_tensors.take().map(|own| std::mem::replace(&mut self.tensors, own));
        self.head = self.in_layer(self.config.layers, |loader| {
            loader.within(folder_prefix, |loader| {
                loader.has(marker).then(|| {
                    let is_tied = shared[0] == shared[1];
                    let embedding = loader.weight(tensors[0]);
                    let output = if is_tied { embedding } else { loader.weight(tensors[1]) };
                    let network = finished.and_then(|()| load(loader, [embedding, output]));
                    loader.discard(["", ""]);
                    let mut parts = std::mem::take(&mut loader.parts);
                    let mut own = parts.matrices[output.0 + 1..].iter_mut();
                    own.try_for_each(|matrix| loader.tensors.finish_matrix(matrix))?;
                    Ok((network?, parts))
                })
            })
        });
        self.parts = model_parts;
        model_tensors.into_iter().for_each(|tensors| self.tensors = tensors);
    }

    /// In a folder, has names follow `folder_prefix` in place of their layer's prefix.
    pub fn within<T>(
        &mut self,
        folder_prefix: Option<&'static str>,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let outer = std::mem::replace(&mut self.folder_prefix, folder_prefix);
        let result = work(self);
        self.folder_prefix = outer;
        result
    }

    pub fn in_layer<T>(&mut self, index: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.layer.replace(index);
        let result = work(self);
        self.layer = outer;
        result
    }

    pub fn outside_layers<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.layer.take();
        let result = work(self);
        self.layer = outer;
        result
    }

    /// Whether this format has such a tensor at all.
    pub fn is_named(&self, name: Name) -> bool {
        !name[usize::from(self.format == Format::Gguf)].is_empty()
    }

    pub fn has(&self, name: Name) -> bool {
        self.tensors.has(&self.full(name))
    }

    /// A tensor's type and its number of dimensions, if it is there and can be read.
    pub fn peek(&self, name: Name) -> Option<(WeightType, usize)> {
        self.tensors.peek(&self.full(name))
    }

    /// Empty if there is no such tensor.
    pub fn shape(&self, name: Name) -> Vec<u64> {
        self.tensors.shape(&self.full(name)).to_vec()
    }

    /// Passes over the tensors whose names begin so, which must not change the arithmetic.
    pub fn discard(&mut self, prefix: Name) {
        self.tensors.discard(&self.full(prefix));
    }

    /// A tensor of this shape, outermost first. All dimensions but the last become rows.
    pub fn tensor(&mut self, name: Name, shape: &[usize]) -> Result<Tensor> {
        self.tensors.take(&self.full(name), shape)
    }

    /// A tensor of floats with this shape, but for any dimensions of one.
    pub fn squeezed(&mut self, name: Name, shape: &[usize]) -> Result<Tensor> {
        self.tensors.take_squeezed(&self.full(name), shape)
    }

    pub fn integers(&mut self, name: Name, shape: &[usize]) -> Result<Integers> {
        self.tensors.take_integers(&self.full(name), shape)
    }

    /// For a family whose folders differ in what they call its tensors.
    pub fn rename(&mut self, rename: impl Fn(String) -> String) -> Result<()> {
        self.tensors.rename(rename)
    }

    /// Makes a matrix of a tensor, or of some of its rows.
    pub fn weight(&mut self, tensor: Tensor) -> Weight {
        self.parts.matrices.push(tensor);
        Weight(self.parts.matrices.len() - 1)
    }

    pub fn matrix(&mut self, name: Name, shape: &[usize]) -> Result<Weight> {
        self.tensor(name, shape).map(|tensor| self.weight(tensor))
    }

    pub fn vector(&mut self, name: Name, len: usize) -> Result<Vector> {
        self.tensor(name, &[len]).map(|tensor| self.add_vector(Some(tensor), len, 0.0))
    }

    /// A vector for each of `rows` experts.
    pub fn stacked_vectors(&mut self, name: Name, [rows, len]: [usize; 2]) -> Result<Vector> {
        self.tensor(name, &[rows, len]).map(|tensor| self.add_vector(Some(tensor), len, 0.0))
    }

    /// Such a stack as one long vector.
    pub fn joined_vectors(&mut self, name: Name, [rows, len]: [usize; 2]) -> Result<Vector> {
        let (tensor, cols) = (self.tensor(name, &[rows, len])?, rows * len);
        if tensor.parts()[1].1 > 0 {
            let (name, ty) = (self.full(name), tensor.ty);
            return Err(
                self.problem(format_args!("tensor `{name}` is {ty}, but must not be quantised"))
            );
        }
        Ok(self.add_vector(Some(Tensor { rows: 1, cols, ..tensor }), cols, 0.0))
    }

    /// A tensor of one value, as a vector of `len` copies.
    pub fn scalar(&mut self, name: Name, len: usize) -> Result<Vector> {
        self.tensor(name, &[1]).map(|tensor| self.add_vector(Some(tensor), len, 0.0))
    }

    /// A vector of `len` copies of a value.
    pub fn constant(&mut self, len: usize, value: f32) -> Vector {
        self.add_vector(None, len, value)
    }

    fn add_vector(&mut self, tensor: Option<Tensor>, cols: usize, offset: f32) -> Vector {
        self.parts.vectors.push(StoredVector { tensor, cols, scale: 1.0, offset, factors: None });
        Vector(self.parts.vectors.len() - 1)
    }

    /// Multiplies a vector's values, once, as they are read.
    pub fn scale(&mut self, vector: Vector, factor: f32) {
        self.parts.vectors[vector.0].scale *= factor;
    }

    /// Multiplies a vector by a tensor of as many floats, once, as they are read.
    pub fn multiply_by(&mut self, vector: Vector, factors: Tensor) {
        self.parts.vectors[vector.0].factors = Some(factors);
    }

    /// A norm with the config's epsilon.
    pub fn norm(&mut self, name: Name, len: usize) -> Result<Norm> {
        let tensor = self.tensor(name, &[len])?;
        let weight = self.add_vector(Some(tensor), len, self.norm_offset);
        Ok(Norm { weight, eps: self.config.norm_eps })
    }

    /// A norm with the config's epsilon, and no weights.
    pub fn unweighted_norm(&mut self, len: usize) -> Norm {
        Norm { weight: self.constant(len, 1.0), eps: self.config.norm_eps }
    }

    /// For heads of `head_dim` values. Layers with the same settings share a table of angles.
    pub fn rope(&mut self, config: &RopeConfig, head_dim: usize) -> Rope {
        let ropes = &mut self.parts.ropes;
        let table = ropes.iter().position(|known| known == config).unwrap_or_else(|| {
            ropes.push(config.clone());
            ropes.len() - 1
        });
        Rope { table, pairing: config.pairing, head_dim }
    }

    /// The same rotation by the position that is `lag` before a row's own, such as the first of a pool.
    pub fn lagged(&mut self, rope: Rope, lag: usize) -> Rope {
        let config = RopeConfig { lag, ..self.parts.ropes[rope.table].clone() };
        Rope { table: self.rope(&config, rope.head_dim).table, ..rope }
    }

    pub fn mixture(&mut self, experts: Experts) -> Mixture {
        self.parts.mixtures.push(Rc::new(experts));
        Mixture(self.parts.mixtures.len() - 1)
    }

    pub fn recurrence(&mut self, stored: StoredRecurrence) -> Recurrence {
        self.parts.recurrences.push(stored);
        Recurrence(self.parts.recurrences.len() - 1)
    }

    pub fn ngrams(&mut self, table: StoredTable) -> Ngrams {
        self.parts.tables.push(table);
        Ngrams(self.parts.tables.len() - 1)
    }

    /// Where a list of so many 64-bit integers lies, if the file has it.
    pub fn long_integers(&mut self, name: Name, count: usize) -> Result<Option<FileOffset>> {
        self.tensors.take_long_integers(&self.full(name), count)
    }

    /// Refuses tensors that do not go together.
    pub fn problem(&self, what: impl std::fmt::Display) -> Error {
        self.tensors.problem(what)
    }

    fn full(&self, [transformers, gguf]: Name) -> String {
        match (self.format, self.layer) {
            (Format::Transformers, None) => transformers.to_owned(),
            (Format::Transformers, Some(layer)) => match self.folder_prefix {
                Some(prefix) => format!("{prefix}{transformers}"),
                None => format!("model.layers.{layer}.{transformers}"),
            },
            (Format::Gguf, None) => gguf.to_owned(),
            (Format::Gguf, Some(layer)) => format!("blk.{layer}.{gguf}"),
        }
    }
}
