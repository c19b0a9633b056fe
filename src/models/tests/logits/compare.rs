//! Runs a fixture, and measures how far its logits are from a reference's.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use crate::tests::open;
use crate::tiles::Tiling;
use crate::{Batch, Capacity, ModelBuilder, Workspace};
use queuellm_backend::conformance::check_model;
use queuellm_backend::cpu::{Cpu, Isa};
use queuellm_backend::{Backend, KvType};
use queuellm_base::memory::Ledger;
use queuellm_cache::{LayerCaches, OpenPages, Slots, Tile};
use queuellm_io::{IoChoice, Streamer, StreamerSettings, WeightFiles};

/// Keys and values are rounded to 16 bits.
pub const FLOAT: f32 = 0.004;
/// Activations may be rounded to BF16 too.
pub const BF16: f32 = 0.03;
/// Activations are rounded to 8 bits.
pub const QUANTIZED: f32 = 0.08;

/// They hold no memory, so any pass that is wider takes them.
pub const SMALL_TILES: Tiling = Tiling { rows: 7, logit_rows: 3, layer_bytes: 0, head_bytes: 0 };

/// The logits after each token, with `chunk` tokens in a pass. One at a time, the weights are
/// streamed with no memory to spare. So they are in tiles, if those are [`SMALL_TILES`].
fn logits_of<B: Backend>(
    backend: &B,
    builder: ModelBuilder<B>,
    tokens: &[u32],
    chunk: usize,
) -> Vec<f32> {
    let files = WeightFiles::open(&builder.checkpoint.files, IoChoice::Auto, None).unwrap();
    let (files, ledger) = (Arc::new(files), Ledger::new(0));
    let streamer = (chunk == 1 || builder.widths.tiling.rows == SMALL_TILES.rows).then(|| {
        let allocator = backend.buffer_allocator();
        let settings =
            StreamerSettings { allocator, read_ahead: None, device: None, checks_reads: true };
        Streamer::start(builder.plan.clone(), files.clone(), ledger, settings).unwrap()
    });
    let model = match streamer.clone() {
        Some(streamer) => builder.build(&files, streamer).unwrap(),
        None => builder.build(&files, builder.load_resident(&files).unwrap()).unwrap(),
    };
    let capacity = Capacity::default().plus(chunk);
    let mut work = Workspace::new(&**model.backend(), model.widths, capacity).unwrap();
    let mut kv = OpenPages::new(Rc::clone(model.backend()), model.kv.clone());
    kv.grow(Slots::plain(tokens.len())).unwrap();
    let mut logits = Vec::new();
    for new in tokens.chunks(chunk) {
        let mut batch = Batch::default();
        batch.begin_sequence(kv.len());
        batch.recall(&tokens[..kv.len()], &[]);
        new.iter().for_each(|&token| batch.push_token(token, true));
        model.begin(&batch, &mut work).unwrap();
        streamer.iter().for_each(|streamer| _ = streamer.take_stats());
        let tiles = work.tile_rows().map(|rows| Tile::all(&batch.segments, rows));
        for layer in 0..model.config.layers {
            let mut caches = match &tiles {
                Some(tiles) => {
                    LayerCaches::in_tiles(backend, &model.kv, layer, (tiles, &mut []), [&mut kv])
                }
                None => {
                    LayerCaches::new(backend, &model.kv, layer, [(&batch.segments[0], &mut kv)])
                }
            };
            model.layer(layer, &mut caches, &mut work).unwrap();
        }
        kv.commit(new.len());
        let take = |_, tile: &[f32]| {
            logits.extend(tile);
            Ok(())
        };
        model.each_logits(&batch, &mut work, take).unwrap();
    }
    if let Some(streamer) = streamer {
        let passes = tokens.len().div_ceil(chunk) as u64;
        assert!(files.bytes_read() > passes * builder.plan.cycle_bytes() / 4);
        if chunk > 1 {
            assert!(work.tile_rows().is_some() && work.logit_rows() < chunk);
            let stats = streamer.take_stats();
            let visited =
                stats.read_bytes + stats.resident_bytes - stats.wasted_bytes - stats.table_bytes;
            assert!(visited <= builder.plan.total_bytes(), "a band was visited twice");
        }
        streamer.close();
    }
    logits
}

/// `tolerance` bounds each position's error, relative to the size of its logits.
pub fn check(name: &str, tolerance: f32) {
    check_forms(name, &[], tolerance);
}

pub fn fixtures() -> PathBuf {
    queuellm_base::in_checkout("integration/fixtures")
}

/// `others` are more files that hold the same weights.
pub fn check_forms(name: &str, others: &[&str], tolerance: f32) {
    // The check at the start must raise no false alarm at any family's shapes.
    let (cpu, model) = (Rc::new(Cpu::new(1, None).unwrap()), Reference::read(name).model);
    let builder = ModelBuilder::exact(Rc::clone(&cpu), open(&fixtures().join(model)), KvType::Q8);
    check_model(&*cpu, &builder.operations()).unwrap();

    let others = others.iter().map(|&other| (Some(other), None));
    for (form, isa) in Isa::ALL.map(|isa| (None, Some(isa))).into_iter().chain(others) {
        if let Ok(cpu) = Cpu::new(1, isa) {
            check_on(&Rc::new(cpu), name, form, tolerance);
        }
    }
}

pub struct Reference {
    /// Under `fixtures()`.
    model: String,
    pub tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl Reference {
    pub fn read(name: &str) -> Self {
        let read =
            |suffix| std::fs::read(fixtures().join(format!("reference/{name}.{suffix}"))).unwrap();
        let case: serde_json::Value = serde_json::from_slice(&read("json")).unwrap();
        Self {
            model: case["model"].as_str().unwrap().into(),
            tokens: serde_json::from_value(case["tokens"].clone()).unwrap(),
            logits: read("logits").as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        }
    }

    /// What a model makes of the same tokens.
    pub fn run<B: Backend>(&self, backend: &Rc<B>, model: &Path, chunk: usize) -> Vec<f32> {
        let builder = ModelBuilder::exact(Rc::clone(backend), open(model), KvType::F16);
        logits_of(&**backend, builder, &self.tokens, chunk)
    }

    /// At each position, relative to the size of its logits.
    pub fn errors(&self, actual: &[f32]) -> Vec<f32> {
        assert_eq!(actual.len(), self.logits.len());
        let vocab = actual.len() / self.tokens.len();
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
        let relative = |(actual, expected): (&[f32], &[f32])| {
            let error = squares(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
            (error / squares(&mut expected.iter().copied())).sqrt()
        };
        actual.chunks(vocab).zip(self.logits.chunks(vocab)).map(relative).collect()
    }
}

/// Compares the model that a reference was made from, or another `form` of it.
pub fn check_on<B: Backend>(backend: &Rc<B>, name: &str, form: Option<&str>, tolerance: f32) {
    let reference = Reference::read(name);
    let model = form.map_or(reference.model.clone(), |form| format!("models/{form}"));
    let what = format!("{model} on {}", backend.numerics_id(KvType::F16));
    let run = |chunk| reference.run(backend, &fixtures().join(&model), chunk);
    let actual = run(reference.tokens.len());
    for (position, error) in reference.errors(&actual).into_iter().enumerate() {
        assert!(error < tolerance, "{what} at position {position}: {error}");
    }
    assert!(actual == run(1), "{what}: one row at a time");
    let mut builder =
        ModelBuilder::exact(Rc::clone(backend), open(&fixtures().join(&model)), KvType::F16);
    builder.widths.tiling = SMALL_TILES;
    let tokens = &reference.tokens;
    assert!(actual == logits_of(&**backend, builder, tokens, tokens.len()), "{what}: in tiles");
}

/// How far a model is from the reference of this name, at its worst position.
pub fn worst_error(name: &str, model: &Path) -> f32 {
    let (cpu, reference) = (Rc::new(Cpu::new(1, None).unwrap()), Reference::read(name));
    let actual = reference.run(&cpu, model, reference.tokens.len());
    reference.errors(&actual).into_iter().fold(0.0, f32::max)
}
