//! `queuellm list` and `queuellm rm`: the cached models and the state that take up the disk.

pub mod list;
pub mod remove;
mod state;

use std::path::PathBuf;

use clap::ValueHint::DirPath;

use queuellm_base::error::Result;
use queuellm_config::{EngineFlags, Settings};

#[derive(clap::Args)]
struct StateArgs {
    /// The state directory [default: ~/.local/state/queuellm]
    #[arg(long, value_name = "DIR", value_hint = DirPath)]
    state_dir: Option<String>,

    /// A TOML file of settings, for its state_dir
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl StateArgs {
    fn folder(&self) -> Result<PathBuf> {
        Settings::load(&EngineFlags::locating(self.config.clone(), self.state_dir.clone()))?
            .state_dir()
    }
}
