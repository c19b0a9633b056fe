//! Which rows of an n-gram table a pass reads, and when.

use std::rc::Rc;
use std::sync::Arc;

use super::{fixture, open};
use crate::{Batch, Capacity, Model, ModelBuilder, Workspace};
use queuellm_backend::KvType;
use queuellm_backend::cpu::Cpu;
use queuellm_base::disk::ALIGNMENT;
use queuellm_cache::{LayerCaches, OpenPages, Slots};
use queuellm_io::{IoChoice, WeightFiles};

const ROWS: usize = 60;

/// All but the table is resident. A token needs four rows of it.
fn flash_next() -> (Model<Cpu>, Workspace<Cpu>, Arc<WeightFiles>) {
    let cpu = Rc::new(Cpu::new(1, None).unwrap());
    let builder = ModelBuilder::exact(Rc::clone(&cpu), open(&fixture("qwen4_exp")), KvType::F16);
    let files = Arc::new(WeightFiles::of(&builder.checkpoint, IoChoice::Auto, None).unwrap());
    let model = builder.build(&files, builder.load_resident(&files).unwrap()).unwrap();
    let work = Workspace::new(&*cpu, model.widths, Capacity::default().plus(ROWS)).unwrap();
    (model, work, files)
}

fn batch_of(sequences: &[&[u32]]) -> Batch {
    let mut batch = Batch::default();
    for tokens in sequences {
        batch.begin_sequence(0);
        tokens.iter().for_each(|&token| batch.push_token(token, true));
    }
    batch
}

/// The logits of a pass over one sequence, which has begun.
fn finish(model: &Model<Cpu>, batch: &Batch, work: &mut Workspace<Cpu>) -> Vec<f32> {
    let cpu = model.backend();
    let mut kv = OpenPages::new(Rc::clone(cpu), model.kv.clone());
    kv.grow(Slots::plain(batch.tokens.len())).unwrap();
    for layer in 0..model.config.layers {
        let mut caches =
            LayerCaches::new(&**cpu, &model.kv, layer, [(&batch.segments[0], &mut kv)]);
        model.layer(layer, &mut caches, work).unwrap();
    }
    model.logits(batch, work).unwrap().to_vec()
}

#[test]
fn each_distinct_row_is_read_once_and_before_any_layer_runs() {
    let ((model, mut work, files), batch) = (flash_next(), batch_of(&[&[7; ROWS]]));
    let before = files.bytes_read();
    model.begin(&batch, &mut work).unwrap();
    let read = work.lookups[0].fill(0..1, &mut Vec::new()).unwrap().read_bytes;
    // Two bigrams and three trigrams, with two heads for each. A row may cross a block's end.
    assert!((8..=12).contains(&(read / ALIGNMENT as u64)), "{read}");
    finish(&model, &batch, &mut work);
    assert_eq!(files.bytes_read() - before, read);
}

#[test]
fn rows_that_stay_in_a_pass_keep_their_ngrams() {
    let ((model, mut work, _), tokens) = (flash_next(), Vec::from_iter(100..112));
    let batch = batch_of(&[&tokens]);
    model.begin(&batch, &mut work).unwrap();
    let alone = finish(&model, &batch, &mut work);

    model.begin(&batch_of(&[&[7, 8, 9], &tokens]), &mut work).unwrap();
    model.keep_rows(&Vec::from_iter(3..15), &batch, &mut work);
    assert!(finish(&model, &batch, &mut work) == alone);
}
