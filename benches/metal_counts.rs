//! Prints, as JSON, what the MLX backend would launch on Metal. No kernel runs and no weight is read.
//! `metal_counts.py` explains the counts.
//!
//! ```text
//! metal_counts product TYPE ROWS COLS    one token times a matrix
//! metal_counts prompt MODEL TOKENS       a prompt in one pass
//! metal_counts decode MODEL SEQUENCES POSITIONS
//! ```

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use queuellm_backend::mlx::Mlx;
use queuellm_backend::{Backend, Band, KvType, PAGE_SLOTS};
use queuellm_base::error::{Result, bad_input};
use queuellm_cache::{LayerCaches, OpenPages, Slots, Tile};
use queuellm_formats::{Factors, Tensor, WeightType};
use queuellm_io::{BandSource, IoChoice, ReadPlan, WeightFiles};
use queuellm_models::{Batch, Capacity, ModelBuilder, ModelSpec, Workspace};
use serde_json::{Map, json};

type Buffer = <Mlx as Backend>::Buffer;

/// One buffer of zeros stands for every band.
struct Zeros(Buffer);

impl BandSource<Buffer> for Zeros {
    fn visit(&self, _: usize, visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>) -> Result<()> {
        visit(&self.0, 0)
    }

    fn peek(&self, _: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        visit(&self.0[bytes]);
        Ok(())
    }
}

/// Returns the number of bands.
fn product(mlx: &Mlx, ty: WeightType, rows: usize, cols: usize) -> Result<usize> {
    let mut plan = ReadPlan::new(Mlx::BAND_BYTES);
    let matrix =
        plan.add(Tensor { file: 0, offset: 0, ty, rows, cols, factors: Factors::default() });
    let (buffer, mut operand) =
        (mlx.buffer_allocator()(plan.buffer_len())?, mlx.new_operand(1, cols)?);
    let (mut x, mut out) = (mlx.new_rows(cols)?, mlx.new_rows(rows)?);
    mlx.upload(&vec![0.0; cols], cols, &mut x);
    mlx.prepare(&x, ty, &mut operand);
    for (_, own) in matrix.bands() {
        mlx.product(&operand, Band::of(matrix, own, &buffer, 0), rows, &mut out);
    }
    Ok(plan.bands.len())
}

/// One pass, in which each sequence has `stored` positions and `new` rows. Returns the number of bands.
fn pass(mlx: &Rc<Mlx>, model: &str, sequences: usize, [stored, new]: [usize; 2]) -> Result<usize> {
    let builder =
        ModelBuilder::exact(Rc::clone(mlx), ModelSpec::open(Path::new(model))?.0, KvType::F16);
    let files = Arc::new(WeightFiles::of(&builder.checkpoint, IoChoice::Auto, None)?);
    let model = builder.build(&files, Zeros(mlx.buffer_allocator()(builder.plan.buffer_len())?))?;

    // Sequences that decode together take their pages in turn.
    let mut caches =
        Vec::from_iter((0..sequences).map(|_| OpenPages::new(Rc::clone(mlx), model.kv.clone())));
    for pages in 1..=(stored + new).div_ceil(PAGE_SLOTS) {
        caches.iter_mut().try_for_each(|cache| cache.grow(Slots::plain(pages * PAGE_SLOTS)))?;
    }
    let mut batch = Batch::default();
    for cache in &mut caches {
        cache.commit(stored);
        batch.begin_sequence(stored);
        (1..=new).for_each(|count| batch.push_token(0, count == new));
    }

    let capacity = Capacity { rows: sequences * new, logit_rows: sequences };
    let mut work = Workspace::new(&**mlx, model.widths, capacity)?;
    model.begin(&batch, &mut work)?;
    let tiles = work.tile_rows().map(|rows| Tile::all(&batch.segments, rows));
    for layer in 0..model.config.layers {
        let mut caches = match &tiles {
            Some(tiles) => {
                LayerCaches::in_tiles(&**mlx, &model.kv, layer, (tiles, &mut []), &mut caches)
            }
            None => {
                LayerCaches::new(&**mlx, &model.kv, layer, batch.segments.iter().zip(&mut caches))
            }
        };
        model.layer(layer, &mut caches, &mut work)?;
    }
    model.each_logits(&batch, &mut work, |_, _| Ok(()))?;
    Ok(builder.plan.bands.len())
}

fn main() -> Result<()> {
    let (mlx, arguments) = (Rc::new(Mlx::counting()?), Vec::from_iter(std::env::args().skip(1)));
    let number = |text: &str| match text.parse() {
        Ok(number @ 1..) => Ok(number),
        _ => Err(bad_input!("{text} is not a count")),
    };
    let bands = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["product", name, rows, cols] => {
            let ty = WeightType::ALL.into_iter().find(|ty| ty.to_string() == name);
            let ty = ty.ok_or_else(|| bad_input!("{name} is not a weight type"))?;
            product(&mlx, ty, number(rows)?, number(cols)?)?
        }
        ["prompt", model, tokens] => pass(&mlx, model, 1, [0, number(tokens)?])?,
        ["decode", model, sequences, positions] => {
            pass(&mlx, model, number(sequences)?, [number(positions)? - 1, 1])?
        }
        _ => return Err(bad_input!("run benches/device_counts.py")),
    };
    let counts = mlx.take_counts();
    let kernels = counts
        .by_kernel
        .iter()
        .map(|(name, own)| (name.to_string(), json!({"launches": own.count, "bytes": own.bytes})));
    println!(
        "{}",
        json!({"kernels": Map::from_iter(kernels), "buffers": counts.buffers(), "bands": bands})
    );
    Ok(())
}
