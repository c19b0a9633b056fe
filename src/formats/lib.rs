//! GGUF and safetensors checkpoints, read in place as one tensor index and one config.

mod config;
pub mod fields;
pub mod file;
mod fingerprint;
pub mod gguf;
mod layout;
pub mod locate;
pub mod metadata;
pub mod random;
mod rope;
pub mod safetensors;
mod shards;
mod stored;
mod tensor;
#[cfg(test)]
mod tests;
mod weight_type;

use std::path::{Path, PathBuf};

pub use config::{
    ExpertsConfig, LatentConfig, ModelConfig, RopePairing, SamplingDefaults, Scoring,
};
pub use tensor::{Factors, Tensor};
pub use weight_type::{FP8_BLOCK, Float, WeightType};

use self::locate::{Location, locate};
use queuellm_base::disk::Stamp;
use queuellm_base::error::{Result, bad_input};

/// Where a checkpoint keeps its tokenizer and chat template.
pub enum TextSource {
    Folder(PathBuf),
    Gguf(metadata::Metadata),
}

pub struct Checkpoint {
    pub files: Vec<PathBuf>,
    /// Of each file, from before its header was read.
    pub stamps: Vec<Stamp>,
    pub config: ModelConfig,
    pub sampling: SamplingDefaults,
    /// Hex digest of the config, the tokenizer, the headers and samples of every tensor.
    pub fingerprint: String,
    /// A setting that the files lack, and that we supply.
    pub correction: Option<String>,
    tensors: layout::Index,
}

impl Checkpoint {
    /// Opens a folder or a file, and checks that it is whole.
    pub fn open(path: &Path) -> Result<(Self, TextSource)> {
        match locate(path)? {
            Location::Gguf(file) => gguf::open(&file),
            Location::Safetensors { folder, chosen } => {
                safetensors::open(&folder, chosen.as_deref())
            }
        }
    }

    /// The tensor that transformers calls `name`, which must have this shape.
    pub fn tensor(&self, name: &str, rows: usize, cols: usize) -> Result<Tensor> {
        let found = self.tensors.single.get(name).filter(|t| (t.rows, t.cols) == (rows, cols));
        found.copied().ok_or_else(|| bad_input!("the model has no {rows} x {cols} tensor `{name}`"))
    }

    /// One projection of each of a layer's routed experts, by a name such as
    /// `model.layers.3.mlp.experts.up_proj`.
    pub fn experts(&self, name: &str) -> Result<&[Tensor]> {
        let found = self.tensors.experts.get(name).map(Vec::as_slice);
        found.ok_or_else(|| bad_input!("the model has no experts `{name}`"))
    }
}
