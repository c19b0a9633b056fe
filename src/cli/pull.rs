//! `queuellm pull`: downloads a model into the Hugging Face cache.

use std::process::ExitCode;

use super::output;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::Bytes;
use queuellm_base::show::quoted;
use queuellm_config::PULL_CHECKS;
use queuellm_hub::{Cached, Hub, ModelId};

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id: owner/name, with @REVISION for a branch, tag or commit, and :QUANT for one
    /// of several GGUF files
    model: String,
    /// Move the id to its newest commit even if the model is cached, and replace missing files
    #[arg(long)]
    update: bool,
}

pub fn run(Args { model, update }: Args) -> Result<ExitCode> {
    let id = ModelId::parse(&model).ok_or_else(|| {
        bad_input!("{} is not a Hugging Face id (owner/name[@REVISION][:QUANT])", quoted(&model))
    })?;
    let hub = Hub::from_environment()?;
    let cached = if update { None } else { hub.cached(&id)? };
    let path = match cached {
        Some(Cached { path, bytes }) => {
            output::note(format_args!(
                "{id}, with {} of weights, is already cached at {}",
                Bytes(bytes),
                path.display()
            ));
            path
        }
        None => hub.download(&id, update, PULL_CHECKS)?,
    };
    output::print_line(path.display())?;
    Ok(ExitCode::SUCCESS)
}
