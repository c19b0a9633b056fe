//! A model whose every setting and tensor has been found and checked, with no weight read yet.

use std::path::Path;
use std::rc::Rc;

use super::config::ModelConfig;
use super::dry_run::{self, Trace};
use super::families::{self, Definition};
use super::loader::{Loader, Parts};
use super::pass::Network;
use queuellm_base::error::Result;
use queuellm_formats::{Checkpoint, Contents, Format, Settings, TextSource};
use queuellm_text::ChatFormats;

/// Refuses what can be refused without a look at the tensors.
pub fn check_settings(settings: &Settings) -> Result<()> {
    match settings.format {
        Format::Transformers => families::from_transformers(&settings.fields()).map(drop),
        Format::Gguf => families::architecture(&settings.fields()).map(drop),
    }
}

/// The same for every backend.
pub struct ModelSpec {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) config: ModelConfig,
    pub(crate) network: Rc<Network>,
    pub(crate) parts: Parts,
    pub(crate) trace: Trace,
    chat_formats: ChatFormats,
}

impl ModelSpec {
    /// Opens a folder or a file.
    pub fn open(path: &Path) -> Result<(Self, TextSource)> {
        let (checkpoint, Contents { settings, mut tensors, text }) =
            Checkpoint::read(path, check_settings)?;
        let Definition { config, load } = match settings.format {
            Format::Transformers => families::from_transformers(&settings.fields())?,
            Format::Gguf => families::from_gguf(&settings.fields(), &mut tensors)?,
        };
        let mut loader = Loader::new(&config, settings.format, tensors);
        let network = Rc::new(load(&mut loader)?);
        let parts = loader.finish()?;
        let trace = dry_run::trace(&network, &parts)?;
        let chat_formats = families::chat_formats(&settings)?;
        Ok((Self { checkpoint, config, network, parts, trace, chat_formats }, text))
    }

    pub fn chat_formats(&self) -> ChatFormats {
        self.chat_formats.clone()
    }
}
