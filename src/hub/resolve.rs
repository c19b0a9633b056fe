//! Decides whether a `--model` value is a local path or a Hugging Face id.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Checks, Hub, ModelId, Outline};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::one_line;
use queuellm_formats::SettingsCheck;

/// The local path of a `--model` value. A hub id is downloaded unless it is cached or fails `checks`.
pub fn resolve_checked(model: &str, checks: Checks) -> Result<PathBuf> {
    find(model, |hub, id| hub.download(id, false, checks))
}

/// The same, for a model of any family.
pub fn resolve(model: &str) -> Result<PathBuf> {
    resolve_checked(model, Checks { settings: |_| Ok(()), model: |_| Ok(()) })
}

/// The same, but a model that is not here is refused.
pub fn resolve_local(model: &str) -> Result<PathBuf> {
    find(model, |_, id| Err(bad_input!("{id} is not downloaded; `queuellm pull {id}` fetches it")))
}

/// The same, but a model that would be downloaded is only outlined. Its path lasts as long as
/// `outline`, which receives it.
pub fn resolve_or_outline(
    model: &str,
    check: SettingsCheck,
    outline: &mut Option<Outline>,
) -> Result<PathBuf> {
    find(model, |hub, id| Ok(outline.insert(hub.outline(id, check)?).path.clone()))
}

fn find(model: &str, fetch: impl FnOnce(&Hub, &ModelId) -> Result<PathBuf>) -> Result<PathBuf> {
    let (path, shown) = (Path::new(model), one_line(model, 300));
    match path.symlink_metadata() {
        Ok(_) => return Ok(path.into()),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
        Err(error) => return Err(bad_input!("cannot open the model \"{shown}\": {error}")),
    }
    let missing = format!("model \"{shown}\" not found: there is no such file or folder");
    let Some(id) = ModelId::parse(model) else {
        return Err(bad_input!(
            "{missing}, and it is not a Hugging Face id (owner/name[@REVISION][:QUANT])"
        ));
    };
    let hub = Hub::from_environment()?;
    if let Some(cached) = hub.cached(&id)? {
        return Ok(cached.path);
    }
    // `models/lama` has the form of an id, but is a slip of the hand. It need not leave the machine.
    let names_a_file = model.ends_with(".gguf") || model.ends_with(".safetensors");
    if id.quant.is_none() && (names_a_file || path.parent().is_some_and(Path::is_dir)) {
        return Err(bad_input!("{missing}; if it is a Hugging Face id, run `queuellm pull {id}`"));
    }
    fetch(&hub, &id)
}
