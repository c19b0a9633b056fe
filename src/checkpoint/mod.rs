//! GGUF and safetensors checkpoints, read in place as one tensor index and one config.

pub mod metadata;
mod weight_type;

use std::path::{Path, PathBuf};

pub use weight_type::WeightType;

use crate::error::Result;

/// Where a tensor lies. A vector has one row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tensor {
    /// Index into [`Checkpoint::files`].
    pub file: usize,
    pub offset: u64,
    pub ty: WeightType,
    pub rows: usize,
    pub cols: usize,
}

/// Which two values of a head rotate together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RopePairing {
    /// `i` with `i + head_dim / 2`, as transformers stores Llama.
    Halves,
    /// `2i` with `2i + 1`, as GGUF stores it.
    Adjacent,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ModelConfig {
    pub layers: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Rows of the embedding, which may be more than the tokenizer has.
    pub vocab: usize,
    pub context: usize,
    pub norm_eps: f32,
    /// How many positions a token sees, its own included.
    pub sliding_window: Option<usize>,
    /// Radians for each position, for each pair of a head, with any scaling applied.
    pub rope_frequencies: Vec<f32>,
    pub rope_pairing: RopePairing,
    /// The embedding is also the output head.
    pub tied_head: bool,
}

/// The sampling settings that a model ships with.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

/// Where a checkpoint keeps its tokenizer and chat template.
pub enum TextSource {
    Folder(PathBuf),
    Gguf(metadata::Metadata),
}

pub struct Checkpoint {
    pub files: Vec<PathBuf>,
    pub config: ModelConfig,
    pub sampling: SamplingDefaults,
    /// Hex digest of the config, the tokenizer, the headers and samples of every tensor.
    pub fingerprint: String,
}

impl Checkpoint {
    /// Opens a folder or a file, and checks that it is whole.
    pub fn open(path: &Path) -> Result<(Self, TextSource)> {
        todo!()
    }

    /// The tensor that transformers calls `name`, which must have this shape.
    pub fn tensor(&self, name: &str, rows: usize, cols: usize) -> Result<Tensor> {
        todo!()
    }
}

/// The local path of a `--model` value. A hub id is downloaded unless it is cached.
pub fn resolve(model: &str) -> Result<PathBuf> {
    Ok(PathBuf::from(model))
}
