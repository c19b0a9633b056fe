//! Each draft head's logits against transformers or llama.cpp, and heads that cannot be used.

use std::fs;
use std::rc::Rc;
use std::sync::Arc;

use half::f16;

use super::{fixture, open};
use crate::{
    Batch, Capacity, DraftHeadBuilder, HeadFile, Model, ModelBuilder, ModelSpec, Workspace,
};
use queuellm_backend::cpu::Cpu;
use queuellm_backend::{Backend, KvType};
use queuellm_base::memory::Ledger;
use queuellm_cache::{LayerCaches, OpenPages, Slots};
use queuellm_io::{IoChoice, Streamer, StreamerSettings, WeightFiles};

/// The rows that a reference has of the head's guesses from its own states.
const CHAINED_ROWS: usize = 4;

/// The states and the logits after each token of one sequence, which `begin` starts.
fn forward<B: Backend>(
    model: &Model<B>,
    tokens: &[u32],
    begin: impl FnOnce(&Batch, &mut Workspace<B>),
) -> [Vec<f32>; 2] {
    let (backend, capacity) = (model.backend(), Capacity::default().plus(tokens.len()));
    let mut work = Workspace::new(&**backend, model.widths, capacity).unwrap();
    let mut kv = OpenPages::new(Rc::clone(backend), model.kv.clone());
    kv.grow(Slots::plain(tokens.len())).unwrap();
    let mut batch = Batch::default();
    batch.begin_sequence(0);
    tokens.iter().for_each(|&token| batch.push_token(token, true));
    begin(&batch, &mut work);
    for layer in 0..model.config.layers {
        let pages = [(&batch.segments[0], &mut kv)];
        let mut caches = LayerCaches::new(&**backend, &model.kv, layer, pages);
        model.layer(layer, &mut caches, &mut work).unwrap();
    }
    let (logits, mut states) = (model.logits(&batch, &mut work).unwrap().to_vec(), Vec::new());
    model.read_states(&batch.logit_rows, &mut work, &mut |state| states.extend(state)).unwrap();
    [states, logits]
}

/// A row of logits for each row of the reference. Everything is streamed with no memory to spare.
fn guesses<B: Backend>(backend: &Rc<B>, name: &str, tokens: &[u32]) -> Vec<Vec<f32>> {
    let own_file = HeadFile::open(&fixture(&format!("mtp-{name}"))).map(|(file, _)| file);
    let (mut spec, _) = ModelSpec::open_with(&fixture(name), own_file).unwrap();
    let head = spec.take_draft_head().expect("it has a head").unwrap();
    let target = ModelBuilder::exact(Rc::clone(backend), spec, KvType::F16);
    let builder = DraftHeadBuilder::new(&target, *head, KvType::F16);
    let files = Arc::new(WeightFiles::of(&target.checkpoint, IoChoice::Auto, None).unwrap());
    let allocator = backend.buffer_allocator();
    let settings =
        StreamerSettings { allocator, read_ahead: None, device: None, checks_reads: true };
    let streamer = Streamer::start(target.plan.clone(), files.clone(), Ledger::new(0), settings);
    let streamer = streamer.unwrap();
    let model = target.build(&files, streamer.clone()).unwrap();
    let head_files = WeightFiles::of(&builder.model.checkpoint, IoChoice::Auto, None).unwrap();
    let head = builder.build(&Arc::new(head_files), &streamer).unwrap();

    let [states, _] = forward(&model, tokens, |batch, work| model.begin(batch, work).unwrap());
    let step = |states: &[f32], tokens: &[u32]| {
        let states = &states[..tokens.len() * builder.state_width];
        forward(&head.model, tokens, |batch, work| head.begin(batch, states, work).unwrap())
    };
    let [states, first] = step(&states, &tokens[1..]);
    let [_, second] = step(&states, &tokens[2..]);
    streamer.close();
    let vocab = target.config.vocab;
    let chained = &second[second.len() - CHAINED_ROWS * vocab..];
    first.chunks(vocab).chain(chained.chunks(vocab)).map(Vec::from).collect()
}

/// Each head that has a reference, in its folder and in its GGUF.
pub fn check_every_head<B: Backend>(backend: &Rc<B>, tolerance: f32) {
    let folder = queuellm_base::in_checkout("integration/fixtures/reference");
    let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name());
    let names = files.filter_map(|file| Some(file.to_str()?.strip_suffix(".head")?.to_owned()));
    let names = Vec::from_iter(names);
    assert!(names.len() >= 6, "{names:?}");
    for name in names {
        let read = |suffix| fs::read(folder.join(format!("{name}.{suffix}"))).unwrap();
        let case: serde_json::Value = serde_json::from_slice(&read("json")).unwrap();
        let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
        let widen = |&bytes| f16::from_le_bytes(bytes).to_f32();
        let expected = Vec::from_iter(read("head").as_chunks().0.iter().map(widen));
        let gguf = Some(format!("{name}.gguf")).filter(|gguf| fixture(gguf).exists());
        for form in gguf.iter().chain([&name]) {
            let actual = guesses(backend, form, &tokens);
            assert_eq!(actual.len() * actual[0].len(), expected.len());
            for (row, (actual, expected)) in
                actual.iter().zip(expected.chunks(actual[0].len())).enumerate()
            {
                let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
                let error = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
                assert!(error < tolerance, "the head of {form}, in row {row}: {error}");
            }
        }
    }
}

#[test]
fn every_head_matches_transformers() {
    check_every_head(&Rc::new(Cpu::new(1, None).unwrap()), 0.004);
}

#[test]
fn a_head_that_is_incomplete_is_left_out_with_the_reason() {
    let error = open(&fixture("deepseek_v3")).take_draft_head().unwrap().err().unwrap();
    assert!(error.to_string().contains("`model.layers.3.hnorm.weight` is missing"), "{error}");
    for name in ["llama", "deepseek_v3.gguf", "qwen3_next.mlx", "reciter.gguf"] {
        assert!(open(&fixture(name)).take_draft_head().is_none(), "{name}");
    }
}
