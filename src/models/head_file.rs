//! A draft head in a GGUF of its own, as llama.cpp's converter writes it with `--mtp`.

use std::path::Path;

use super::config::gguf::PREDICTION_LAYERS;
use super::config::{MAX_LAYERS, ModelConfig};
use super::families;
use super::loader::PREDICTION_NORM;
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_formats::file::shown;
use queuellm_formats::{Checkpoint, Contents, Format, Settings, Tensors, TextSource};

pub struct HeadFile {
    checkpoint: Checkpoint,
    tensors: Tensors,
    place: Place,
}

/// The architecture of the model that a head belongs to, and its number of layers.
#[derive(PartialEq)]
struct Place {
    architecture: String,
    layers: usize,
}

impl Place {
    /// None unless the settings are a GGUF's with a prediction layer.
    fn of(settings: &Settings) -> Option<Self> {
        let architecture = architecture(settings)?;
        let fields = settings.fields();
        let own = fields.nested(&architecture).ok()??;
        let [blocks, predicting] =
            ["block_count", PREDICTION_LAYERS].map(|key| own.count(key, MAX_LAYERS).ok()?);
        Some(Self { architecture, layers: blocks?.checked_sub(predicting?)? })
    }

    fn is_all_of(&self, tensors: &Tensors) -> bool {
        tensors.has(&format!("blk.{}.{}", self.layers, PREDICTION_NORM[1]))
            && !tensors.has_any("blk.0.")
    }
}

fn architecture(settings: &Settings) -> Option<String> {
    let fields = settings.fields();
    let found = (settings.format == Format::Gguf).then(|| families::architecture(&fields));
    Some(found?.ok()?.name.to_owned())
}

impl HeadFile {
    /// None if the file is anything else. What is wrong with it shows when it is opened as a model.
    pub fn open(path: &Path) -> Option<(Self, TextSource)> {
        let predicts = |settings: &Settings| {
            Place::of(settings).map(drop).ok_or_else(|| bad_input!("it has no draft head"))
        };
        let (checkpoint, Contents { settings, tensors, text }) =
            Checkpoint::read(path, predicts).ok()?;
        let place = Place::of(&settings).filter(|place| place.is_all_of(&tensors))?;
        Some((Self { checkpoint, tensors, place }, text))
    }

    /// Refuses a model of another kind. The shapes of the head's tensors are checked as they load.
    pub(crate) fn for_model(
        self,
        settings: &Settings,
        config: &ModelConfig,
    ) -> Result<(Checkpoint, Tensors)> {
        let Place { architecture: name, layers } = &self.place;
        let model =
            architecture(settings).map(|it| Place { architecture: it, layers: config.layers });
        if model.as_ref() != Some(&self.place) {
            return Err(bad_input!(
                "{}: is the draft head of a {name} GGUF with {layers} layers, which the model is not",
                shown(&self.checkpoint.files[0])
            ));
        }
        Ok((self.checkpoint, self.tensors))
    }
}

/// Explains a head that is given as the model.
pub(crate) fn refuse_head_file(
    checkpoint: &Checkpoint,
    settings: &Settings,
    tensors: &Tensors,
) -> Result<()> {
    match Place::of(settings).is_some_and(|place| place.is_all_of(tensors)) {
        true => Err(bad_input!(
            "{}: holds only a draft head; give it as --draft, with its model as --model",
            shown(&checkpoint.files[0])
        )),
        false => Ok(()),
    }
}

pub(crate) fn unsupported(checkpoint: &Checkpoint) -> Error {
    let path = shown(&checkpoint.files[0]);
    bad_input!("{path}: is a draft head, and those of this architecture are not supported")
}
