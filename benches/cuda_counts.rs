//! Counts what the CUDA backend asks of the driver for a model that is wholly on the GPU, as JSON.
//!
//! The models' and the backend's own code runs, on the test driver with no kernel executed. Every band of
//! one length is the same memory there, so any model fits. `device_counts.py` runs this.

#[path = "../integration/gpu/mod.rs"]
mod gpu;

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Value, json};

use queuellm_backend::cuda::Cuda;
use queuellm_backend::{Backend, KvType};
use queuellm_base::error::Result;
use queuellm_cache::{LayerCaches, OpenPages, Slots};
use queuellm_io::{BandSource, IoChoice, Placing, ReadPlan, WeightFiles};
use queuellm_models::{Batch, Capacity, Model, ModelBuilder, ModelSpec, Workspace};

type Buffer = <Cuda as Backend>::Buffer;

const PROMPT: usize = 4096;
const KV_BYTES: u64 = 60_000_000_000;

/// For each band, a copy on the device.
struct OnDevice(Vec<Rc<Buffer>>);

impl OnDevice {
    fn new(cuda: &Cuda, plan: &ReadPlan) -> Result<Self> {
        let (host, mut copies) = (cuda.buffer_allocator()(plan.buffer_len())?, HashMap::new());
        let copy = cuda.device_memory().expect("a GPU has memory").copy;
        let each = plan.bands.iter().map(|band| {
            let new = |parts: &[Range<usize>; 3]| {
                Rc::new(copy(&host, parts, Placing::Alone).unwrap().expect("there is room").0)
            };
            Rc::clone(copies.entry(band.parts()).or_insert_with_key(new))
        });
        Ok(Self(each.collect()))
    }
}

impl BandSource<Buffer> for OnDevice {
    fn visit(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>,
    ) -> Result<()> {
        visit(&self.0[band], 0)
    }

    fn peek(&self, _band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        visit(&vec![0; bytes.len()]);
        Ok(())
    }
}

fn counted(work: impl FnOnce() -> Result<()>) -> Result<Value> {
    let counts = || gpu::counts().expect("only the test driver counts");
    let (before, (), after) = (counts(), work()?, counts());
    Ok(json!({
        "launches": after.launches - before.launches,
        "allocations": after.allocations - before.allocations,
        "copies": after.copies - before.copies,
        "copied_bytes": after.copied_bytes - before.copied_bytes,
    }))
}

/// Counts a pass that gives a sequence so many more tokens, and wants the last one's logits.
fn pass(model: &Model<Cuda>, kv: &mut OpenPages<Cuda>, tokens: usize) -> Result<Value> {
    let cuda = &**model.backend();
    let mut work = Workspace::new(cuda, model.widths, Capacity { rows: tokens, logit_rows: 1 })?;
    let mut batch = Batch::default();
    batch.begin_sequence(kv.len());
    (1..=tokens).for_each(|count| batch.push_token(count as u32, count == tokens));
    let counts = counted(|| {
        model.begin(&batch, &mut work)?;
        for layer in 0..model.config.layers {
            let mut caches =
                LayerCaches::new(cuda, &model.kv, layer, [(&batch.segments[0], &mut *kv)]);
            model.layer(layer, &mut caches, &mut work)?;
        }
        model.logits(&batch, &mut work).map(drop)
    });
    kv.commit(tokens);
    counts
}

fn count(folder: &Path) -> Result<Value> {
    let cuda = Rc::new(Cuda::open(None)?);
    let builder = ModelBuilder::exact(Rc::clone(&cuda), ModelSpec::open(folder)?.0, KvType::F16);
    let files = Arc::new(WeightFiles::open(&builder.checkpoint.files, IoChoice::Auto, None)?);
    let model = builder.build(&files, OnDevice::new(&cuda, &builder.plan)?)?;
    let mut kv = OpenPages::new(Rc::clone(&cuda), model.kv.clone());
    kv.grow(Slots::plain(PROMPT + 1))?;
    let (prompt, token) = (pass(&model, &mut kv, PROMPT)?, pass(&model, &mut kv, 1)?);

    let groups = Vec::from_iter(model.kv.groups().iter().filter(|group| !group.is_recurrent()));
    let (block_bytes, mut blocks) =
        (groups.iter().map(|it| it.block_bytes).sum::<u64>(), Vec::new());
    let kv = counted(|| {
        for group in (0..KV_BYTES.div_ceil(block_bytes)).flat_map(|_| &groups) {
            blocks.push(cuda.new_pages(group.spec, group.layers)?);
        }
        Ok(())
    })?;
    Ok(json!({ "prompt": prompt, "token": token, "kv": kv }))
}

fn main() -> Result<()> {
    gpu::load_driver();
    for folder in std::env::args().skip(1).filter(|argument| argument != "--bench") {
        println!("{}", count(Path::new(&folder))?);
    }
    Ok(())
}
