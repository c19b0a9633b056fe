//! GGUF and safetensors checkpoints, read in place as settings and tensors. What those mean is up
//! to a model's family, which this module does not know.

pub mod fields;
pub mod file;
mod fingerprint;
pub mod gguf;
pub mod locate;
pub mod metadata;
mod multipliers;
pub mod safetensors;
mod sampling;
mod shards;
mod stored;
mod tensor;
mod tensors;
mod weight_type;

use std::path::{Path, PathBuf};

pub use fields::Fields;
pub use gguf::ROPE_DIVISORS;
pub use sampling::SamplingDefaults;
pub use stored::MAX_TENSORS;
pub use tensor::{Factors, FileOffset, Integers, RopePairing, Tensor};
pub use tensors::Tensors;
pub use weight_type::{E8M0, Float, ScaleGrid, UE4M3, WeightType, decoder};

use self::locate::{Location, locate};
use queuellm_base::disk::Stamp;
use queuellm_base::error::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// A folder of `config.json` and safetensors.
    Transformers,
    Gguf,
}

/// Where a checkpoint keeps its tokenizer and chat template.
pub enum TextSource {
    Folder(PathBuf),
    Gguf(metadata::Metadata),
}

/// What `config.json` says. Of a GGUF, three sections of keys: `general`, `tokenizer.ggml`, and the
/// one that is named for its architecture.
pub struct Settings {
    pub format: Format,
    path: PathBuf,
    object: fields::Object,
}

impl Settings {
    pub fn fields(&self) -> Fields<'_> {
        Fields::new(&self.path, "", &self.object)
    }
}

/// Refuses a model by its settings alone.
pub type SettingsCheck = fn(&Settings) -> Result<()>;

/// What is needed only while a model loads.
pub struct Contents {
    pub settings: Settings,
    pub tensors: Tensors,
    pub text: TextSource,
}

#[derive(Clone)]
pub struct Checkpoint {
    pub files: Vec<PathBuf>,
    /// Of each file, from before its header was read.
    pub stamps: Vec<Stamp>,
    pub sampling: SamplingDefaults,
    /// Hex digest of the config, the tokenizer, the headers and samples of every tensor.
    pub fingerprint: String,
}

impl Checkpoint {
    /// Opens a folder or a file, and checks that it is whole. `check` comes before the other shards
    /// are read, so that nobody is told to mend a model that would not run anyway.
    pub fn read(path: &Path, check: SettingsCheck) -> Result<(Self, Contents)> {
        match locate(path)? {
            Location::Gguf(file) => gguf::open(&file, check),
            Location::Safetensors { folder, chosen } => {
                safetensors::open(&folder, chosen.as_deref(), check)
            }
        }
    }

    /// Opens a checkpoint of any family, for its files and its tokenizer.
    pub fn open(path: &Path) -> Result<(Self, TextSource)> {
        Self::read(path, |_| Ok(())).map(|(checkpoint, contents)| (checkpoint, contents.text))
    }
}
