//! A model whose every setting and tensor has been found and checked, with no weight read yet.

use std::path::Path;
use std::rc::Rc;

use super::config::ModelConfig;
use super::dry_run::{self, Trace};
use super::families::{self, Definition};
use super::head_file::{self, HeadFile, refuse_head_file};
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
    /// The checkpoint's draft head, or why it cannot be used.
    draft_head: Option<Result<Box<Self>>>,
}

impl ModelSpec {
    /// Opens a folder or a file.
    pub fn open(path: &Path) -> Result<(Self, TextSource)> {
        Self::open_with(path, None)
    }

    /// The same, with a draft head from a file of its own in place of any that the model has.
    pub fn open_with(path: &Path, head_file: Option<HeadFile>) -> Result<(Self, TextSource)> {
        let (checkpoint, Contents { settings, mut tensors, text }) =
            Checkpoint::read(path, check_settings)?;
        refuse_head_file(&checkpoint, &settings, &tensors)?;
        let Definition { config, load } = match settings.format {
            Format::Transformers => families::from_transformers(&settings.fields())?,
            Format::Gguf => families::from_gguf(&settings.fields(), &mut tensors)?,
        };
        let mut loader = Loader::new(&config, settings.format, tensors, &text);
        let (head_checkpoint, head_tensors) =
            head_file.map(|file| file.for_model(&settings, &config)).transpose()?.unzip();
        loader.head_tensors = head_tensors;
        let network = Rc::new(load(&mut loader)?);
        let head = loader.head.take();
        let parts = loader.finish()?;
        let trace = dry_run::trace(&network, &parts, 0)?;
        let chat_formats = families::chat_formats(&settings)?;

        let head_spec = |(network, parts): (Network, Parts)| {
            Ok(Box::new(Self {
                checkpoint: head_checkpoint.as_ref().unwrap_or(&checkpoint).clone(),
                config: ModelConfig { layers: network.layers.len(), ..config.clone() },
                trace: dry_run::trace(&network, &parts, trace.state_width)?,
                network: Rc::new(network),
                parts,
                chat_formats: chat_formats.clone(),
                draft_head: None,
            }))
        };
        let draft_head = match (head.map(|head| head.and_then(head_spec)), &head_checkpoint) {
            (None, Some(file)) => return Err(head_file::unsupported(file)),
            (Some(Err(error)), Some(_)) => return Err(error),
            (head, _) => head,
        };
        Ok((Self { checkpoint, config, network, parts, trace, chat_formats, draft_head }, text))
    }

    /// The checkpoint's draft head, or why it cannot be used. None if it has none.
    pub fn take_draft_head(&mut self) -> Option<Result<Box<Self>>> {
        self.draft_head.take()
    }

    pub fn chat_formats(&self) -> ChatFormats {
        self.chat_formats.clone()
    }
}
