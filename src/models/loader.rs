//! What a family asks for its tensors. Asking is the check of a checkpoint's layout: a tensor that
//! is missing or misshapen is refused at once, and one that nobody asked for at the end.

use std::rc::Rc;

use super::config::{ModelConfig, RopeConfig};
use super::layers::Experts;
use super::pass::{Layer, Mixture, Norm, Rope, Vector, Weight};
use queuellm_base::error::Result;
use queuellm_formats::{Format, Tensor, Tensors};

/// A tensor's name in a transformers folder, and in a GGUF. Within a layer, it follows the layer's
/// prefix: `model.layers.3.` or `blk.3.`.
pub type Name<'a> = [&'a str; 2];

pub struct StoredVector {
    pub tensor: Tensor,
    /// What its values are multiplied by as they are read.
    pub scale: f32,
}

/// What the handles of a network stand for.
#[derive(Default)]
pub struct Parts {
    pub matrices: Vec<Tensor>,
    pub vectors: Vec<StoredVector>,
    pub ropes: Vec<RopeConfig>,
    pub mixtures: Vec<Rc<Experts>>,
}

pub struct Loader<'a> {
    pub config: &'a ModelConfig,
    pub format: Format,
    tensors: Tensors,
    /// The layer that names are within.
    layer: Option<usize>,
    parts: Parts,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(config: &'a ModelConfig, format: Format, tensors: Tensors) -> Self {
        Self { config, format, tensors, layer: None, parts: Parts::default() }
    }

    pub(crate) fn finish(self) -> Result<Parts> {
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

    pub fn in_layer<T>(&mut self, index: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.layer.replace(index);
        let result = work(self);
        self.layer = outer;
        result
    }

    pub fn has(&self, name: Name) -> bool {
        self.tensors.has(&self.full(name))
    }

    /// Passes over the tensors whose names begin so, which must not change the arithmetic.
    pub fn discard(&mut self, prefix: Name) {
        self.tensors.discard(&self.full(prefix));
    }

    /// A tensor of this shape, outermost first. All dimensions but the last become rows.
    pub fn tensor(&mut self, name: Name, shape: &[usize]) -> Result<Tensor> {
        self.tensors.take(&self.full(name), shape)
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
        let tensor = self.tensor(name, &[len])?;
        self.parts.vectors.push(StoredVector { tensor, scale: 1.0 });
        Ok(Vector(self.parts.vectors.len() - 1))
    }

    /// Multiplies a vector's values, once, as they are read.
    pub fn scale(&mut self, vector: Vector, factor: f32) {
        self.parts.vectors[vector.0].scale *= factor;
    }

    /// A norm with the config's epsilon.
    pub fn norm(&mut self, name: Name, len: usize) -> Result<Norm> {
        Ok(Norm { weight: self.vector(name, len)?, eps: self.config.norm_eps })
    }

    /// Layers with the same settings share a table of angles.
    pub fn rope(&mut self, config: &RopeConfig) -> Rope {
        let ropes = &mut self.parts.ropes;
        let table = ropes.iter().position(|known| known == config).unwrap_or_else(|| {
            ropes.push(config.clone());
            ropes.len() - 1
        });
        Rope { table, pairing: config.pairing }
    }

    pub fn mixture(&mut self, experts: Experts) -> Mixture {
        self.parts.mixtures.push(Rc::new(experts));
        Mixture(self.parts.mixtures.len() - 1)
    }

    fn full(&self, [transformers, gguf]: Name) -> String {
        match (self.format, self.layer) {
            (Format::Transformers, None) => transformers.to_owned(),
            (Format::Transformers, Some(layer)) => format!("model.layers.{layer}.{transformers}"),
            (Format::Gguf, None) => gguf.to_owned(),
            (Format::Gguf, Some(layer)) => format!("blk.{layer}.{gguf}"),
        }
    }
}
