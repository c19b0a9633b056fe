//! Opens the fixtures, whole and altered. `integration/bad_input.rs` covers damaged files.

mod config;
mod draft_head;
mod families;
mod layout;
mod logits;
mod mutation;
mod ngrams;
mod published;
mod window;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use super::ModelSpec;
use super::layers::ExpertsConfig;
use queuellm_base::error::Error;
use queuellm_formats::Tensor;

fn fixture(name: &str) -> PathBuf {
    queuellm_base::in_checkout("integration/fixtures/models").join(name)
}

fn copy(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

fn open(path: &Path) -> ModelSpec {
    ModelSpec::open(path).unwrap().0
}

impl ModelSpec {
    fn tensors(&self) -> impl Iterator<Item = Tensor> {
        let on_host = self.parts.mixtures.iter().flat_map(|experts| [experts.bias, experts.scales]);
        let vectors = self.parts.vectors.iter().map(|vector| vector.tensor);
        self.parts.matrices.iter().copied().chain(vectors.chain(on_host).flatten())
    }

    fn windows(&self) -> Vec<Option<usize>> {
        self.trace.attention().map(|shape| shape.window).collect()
    }

    fn routers(&self) -> Vec<ExpertsConfig> {
        self.parts.mixtures.iter().map(|experts| experts.config).collect()
    }

    fn frequencies(&self) -> Vec<f32> {
        self.config.rope.table().frequencies
    }

    fn has_tied_head(&self) -> bool {
        self.trace.cycle.last().unwrap().0 == self.network.embedding
    }
}

fn refusal(path: &Path) -> String {
    match ModelSpec::open(path) {
        Err(Error::Input(message)) => message,
        Err(other) => panic!("not reported as bad input: {other}"),
        Ok(_) => panic!("{} was accepted", path.display()),
    }
}

/// A copy of a fixture, with `changes` laid over one of its JSON files, or over its `text_config`.
fn with_json(name: &str, file: &str, changes: Value) -> TempDir {
    let folder = copy(name);
    let path = folder.path().join(file);
    let mut object: serde_json::Map<_, _> =
        serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let changes = changes.as_object().unwrap().clone();
    match object.get_mut("text_config").and_then(Value::as_object_mut) {
        Some(inner) => inner.extend(changes),
        None => object.extend(changes),
    }
    fs::write(path, Value::Object(object).to_string()).unwrap();
    folder
}
