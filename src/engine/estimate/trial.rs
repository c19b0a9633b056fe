//! Times the backend on one band of each kind of matrix that a model has, and on its attention.

use std::slice;
use std::time::{Duration, Instant};

use crate::cost_model::Curve;
use queuellm_backend::{
    AttentionShape, Backend, Band, CacheSpec, DeltaShape, EntryPurpose, EntryRef, EntryShape,
    PAGE_SLOTS, PageRef, Recurrence, SOFTMAX_STATE, Segment, Span, Step, Walk,
};
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;
use queuellm_io::{Extents, Matrix, Mixture};
use queuellm_models::{Capacity, ModelBuilder, Role};

/// Rows of activations to try. Kernels change their ways among the first few.
const ROWS: [usize; 7] = [1, 2, 4, 8, 16, 48, 128];
/// Enough weights, or KV, that they come from memory and not from a cache.
const COLD_BYTES: u64 = 128 * MIB;
pub const QUICK: Sampling =
    Sampling { samples: 5, duration: Duration::from_millis(4), most_calls: 64 };
/// Rows that any budget has room for.
const USUAL_ROWS: usize = 8;
const CONTEXT: usize = 512;
const MOST_SEQUENCES: usize = 16;

/// Matrices that take the same time.
#[derive(Clone, Copy)]
struct Kind {
    role: Role,
    matrix: Matrix,
    count: usize,
}

/// Seconds of compute.
pub struct Trial {
    /// For all of a kind's matrices, against the rows that each multiplies.
    products: Vec<(Role, Curve)>,
    /// The share of rows that an expert gets.
    routed_share: f64,
    /// For each group of layers, the most positions that a row sees, and the time for each of them
    /// against a sequence's rows. Recurrent state counts as one position.
    caches: Vec<(usize, Curve)>,
}

/// The same rows from each of several sequences.
#[derive(Clone, Copy)]
pub struct Load {
    pub sequences: usize,
    pub rows_each: usize,
    /// The positions that a row sees, on average.
    pub context: usize,
    /// How many of those rows want logits.
    pub logits_each: usize,
}

impl Load {
    pub fn capacity(loads: &[Self]) -> Capacity {
        Capacity {
            rows: loads.iter().map(|it| it.sequences * it.rows_each).sum(),
            logit_rows: loads.iter().map(|it| it.sequences * it.logits_each).sum(),
        }
    }
}

/// A model's kinds of matrix, with weights to stand for theirs.
pub struct Bench<'a, B: Backend> {
    backend: &'a B,
    kinds: Vec<Kind>,
    /// The counts of [`ROWS`] that memory allows.
    rows: Vec<usize>,
    weights: B::Buffer,
    /// Where the next band begins.
    cursor: usize,
}

impl<'a, B: Backend> Bench<'a, B> {
    /// Takes no more than about `free_bytes` bytes.
    pub fn new(backend: &'a B, model: &ModelBuilder<B>, free_bytes: u64) -> Result<Self> {
        let mut kinds: Vec<Kind> = Vec::new();
        for (matrix, role) in model.products() {
            let key = |Matrix { ty, rows, cols, .. }| (ty, rows, cols);
            match kinds.iter_mut().find(|kind| kind.role == role && key(kind.matrix) == key(matrix))
            {
                Some(kind) => kind.count += 1,
                None => kinds.push(Kind { role, matrix, count: 1 }),
            }
        }
        let workspace = |rows| model.workspace_bytes(Capacity { rows, logit_rows: 0 });
        let rows = ROWS
            .into_iter()
            .filter(|&rows| rows <= USUAL_ROWS || workspace(rows) <= free_bytes / 2);
        let cold_bytes = COLD_BYTES.min(free_bytes / 2).min(model.plan.total_bytes()) as usize;
        let mut weights = backend.buffer_allocator()(cold_bytes.max(model.plan.buffer_len()))?;
        fill_with_weights(&mut weights);
        Ok(Self { backend, kinds, rows: rows.collect(), weights, cursor: 0 })
    }

    /// Multiplies by the kind that has the most weights, and returns the seconds for all of that kind.
    pub fn work_for(&mut self, duration: Duration) -> Result<f64> {
        let size = |kind: &&Kind| kind.count as u64 * kind.matrix.tensor.bytes();
        let kind = *self.kinds.iter().max_by_key(size).expect("a model has a head");
        self.seconds(kind, USUAL_ROWS, Sampling { samples: 1, duration, most_calls: u32::MAX })
    }

    fn curve(&mut self, kind: Kind) -> Result<Curve> {
        let points =
            self.rows.clone().into_iter().map(|rows| Ok((rows, self.seconds(kind, rows, QUICK)?)));
        Ok(Curve::through(points.collect::<Result<Vec<_>>>()?))
    }

    /// For all the matrices of a kind.
    fn seconds(&mut self, kind: Kind, rows: usize, sampling: Sampling) -> Result<f64> {
        let Matrix { ty, cols, tensor, .. } = kind.matrix;
        let (backend, weights, cursor) = (self.backend, &self.weights, &mut self.cursor);
        let height = kind.matrix.bands().next().map_or(0, |(_, rows)| rows.len());
        let extents = Extents::of(tensor, 0..height);
        let mut next_band = || {
            if *cursor + extents.buffer_len() > weights.len() {
                *cursor = 0;
            }
            let start = std::mem::replace(cursor, *cursor + extents.buffer_len()) + extents.start();
            Band::new(weights, start, tensor, 0..height)
        };
        let (once, each_band) = if let Role::ByHeads(map) = kind.role {
            let heads = height.div_ceil(map.weights.stride);
            let x = activations(backend, rows, heads * map.from.stride)?;
            let out = &mut activations(backend, rows, heads * map.to.stride)?;
            (
                0.0,
                sampling
                    .time(backend, out, |out| backend.head_product(&x, next_band(), map, out))?,
            )
        } else {
            let x = activations(backend, rows, cols)?;
            let out = &mut activations(backend, rows, height)?;
            let mut operand = backend.new_operand(rows, cols)?;
            let prepare = QUICK.time(backend, out, |_| backend.prepare(&x, ty, &mut operand))?;
            let product = |out: &mut _| backend.product(&operand, next_band(), height, out);
            (prepare, sampling.time(backend, out, product)?)
        };
        Ok(kind.count as f64 * (once + each_band * kind.matrix.rows as f64 / height as f64))
    }
}

impl Trial {
    pub fn run<B: Backend>(mut bench: Bench<B>, model: &ModelBuilder<B>) -> Result<Self> {
        let curves =
            bench.kinds.clone().into_iter().map(|kind| Ok((kind.role, bench.curve(kind)?)));
        let products = curves.collect::<Result<_>>()?;
        let Bench { backend, rows, weights, .. } = bench;
        let cold_bytes = weights.len();
        drop(weights);

        let caches = model.kv.groups().iter().map(|group| {
            let (positions, pages) = match group.spec {
                CacheSpec::Attention(shape) => {
                    (shape.window.unwrap_or(usize::MAX), CONTEXT / PAGE_SLOTS)
                }
                CacheSpec::Entries(shape) => (positions_seen(shape), CONTEXT / PAGE_SLOTS),
                CacheSpec::Recurrent(_) => (1, 1),
            };
            let sequences = cold_bytes / (pages * backend.slab_bytes(group.spec, 1) as usize);
            let loads = [
                (sequences.clamp(1, MOST_SEQUENCES), 1),
                (1, rows[rows.len() - 1].min(PAGE_SLOTS)),
            ];
            let [one, many] = loads.map(|(sequences, rows)| {
                let seconds = match group.spec {
                    CacheSpec::Attention(shape) => {
                        attention_seconds(backend, shape, sequences, rows)
                    }
                    CacheSpec::Entries(shape) => entry_seconds(backend, shape, sequences, rows),
                    CacheSpec::Recurrent(shape) => {
                        recurrence_seconds(backend, shape, sequences, rows)
                    }
                };
                seconds.map(|seconds| (rows, group.layers as f64 * seconds))
            });
            Ok((positions, Curve::through([one?, many?])))
        });
        Ok(Self {
            products,
            routed_share: model.plan.mixtures.first().map_or(0.0, Mixture::even_share),
            caches: caches.collect::<Result<_>>()?,
        })
    }

    /// A pass's compute, and the part of it that is routed experts.
    pub fn seconds(&self, loads: &[Load]) -> (f64, f64) {
        let Capacity { rows, logit_rows } = Load::capacity(loads);
        let cache_seconds = |(positions, curve): &(usize, Curve)| {
            let seconds = |load: &Load| {
                (load.sequences * load.context.min(*positions)) as f64
                    * curve.seconds(load.rows_each)
            };
            loads.iter().map(seconds).sum::<f64>()
        };
        let (mut dense, mut routed) = (self.caches.iter().map(cache_seconds).sum::<f64>(), 0.0);
        let chosen = 1.0 - (1.0 - self.routed_share).powf(rows as f64);
        for (role, curve) in &self.products {
            match role {
                Role::EveryRow | Role::ByHeads(_) => dense += curve.seconds(rows),
                Role::Logits if logit_rows > 0 => dense += curve.seconds(logit_rows),
                Role::Logits => {}
                Role::Routed => {
                    routed += chosen * curve.at(rows as f64 * self.routed_share / chosen)
                }
            }
        }
        (dense + routed, routed)
    }
}

/// For one layer, one sequence and one position of its context.
fn attention_seconds<B: Backend>(
    backend: &B,
    shape: AttentionShape,
    sequences: usize,
    rows: usize,
) -> Result<f64> {
    let shape = AttentionShape { window: None, ..shape };
    let chain = |rows: std::ops::Range<usize>, first_slot| Segment {
        committed: first_slot + rows.len(),
        rows,
        first_slot,
        parents: Vec::new(),
    };
    let (kv, whole) = (
        activations(backend, PAGE_SLOTS, shape.kv_heads * shape.head_dim)?,
        chain(0..PAGE_SLOTS, 0),
    );
    let mut pages = Vec::new();
    for _ in 0..sequences * CONTEXT / PAGE_SLOTS {
        let mut page = backend.new_page(shape)?;
        backend.store(shape, [&kv, &kv], &mut [(&whole, 0, slice::from_mut(&mut page))]);
        pages.push(page);
    }
    let pages: Vec<PageRef<B>> = pages.iter().map(PageRef::Held).collect();
    let segments: Vec<_> =
        (0..sequences).map(|i| chain(i * rows..(i + 1) * rows, CONTEXT - rows)).collect();
    let spans = segments.iter().zip(pages.chunks(CONTEXT / PAGE_SLOTS));
    let spans: Vec<_> = spans
        .map(|(segment, pages)| Span { segment, first_page: 0, pages, opens: true, closes: true })
        .collect();
    let [q, state, out] = [shape.head_dim, SOFTMAX_STATE, shape.value_dim()]
        .map(|width| activations(backend, sequences * rows, shape.heads * width));
    let (q, mut state) = (q?, state?);
    let seconds = QUICK
        .time(backend, &mut out?, |out| backend.attend(shape, &q, None, &spans, &mut state, out))?;
    Ok(seconds / (sequences * CONTEXT) as f64)
}

/// The context beyond which a row's work on these entries stops growing.
fn positions_seen(shape: EntryShape) -> usize {
    match shape.purpose {
        EntryPurpose::Attended { most: Some(most), .. } => most * shape.pool,
        _ => shape.window.unwrap_or(usize::MAX),
    }
}

/// As [`attention_seconds`]. Gathering and pooling take little beside attention and scoring.
fn entry_seconds<B: Backend>(
    backend: &B,
    shape: EntryShape,
    sequences: usize,
    rows: usize,
) -> Result<f64> {
    let pool = shape.pool;
    let seconds = match shape.purpose {
        EntryPurpose::Attended { shape, .. } => {
            attention_seconds(backend, shape, sequences.div_ceil(pool), rows)?
        }
        EntryPurpose::Staged => 0.0,
        EntryPurpose::Scored { heads } => {
            let mut pages = backend.new_pages(CacheSpec::Entries(shape), 1)?;
            backend.write_entries(
                shape,
                &[&activations(backend, 1, shape.width)?],
                &[(0, 0)],
                &mut pages,
            );
            let keys = [EntryRef::Held { page: &pages[0], start: 0 }; CONTEXT];
            let q = activations(backend, rows, heads * shape.width)?;
            let score = |out: &mut _| backend.score_entries(shape, (&q, None), 0..rows, &keys, out);
            QUICK.time(backend, &mut activations(backend, rows, CONTEXT)?, score)? / CONTEXT as f64
        }
    };
    Ok(seconds / pool as f64)
}

/// For one layer and one sequence.
fn recurrence_seconds<B: Backend>(
    backend: &B,
    shape: DeltaShape,
    sequences: usize,
    rows: usize,
) -> Result<f64> {
    let (total, mut states) =
        (sequences * rows, backend.new_pages(CacheSpec::Recurrent(shape), sequences)?);
    let input = &activations(backend, total, shape.input_width())?;
    // With zeros, nothing decays into denormal numbers.
    let mut parameters = backend.new_rows(shape.parameters_len())?;
    backend.upload(&vec![0.0; shape.parameters_len()], shape.parameters_len(), &mut parameters);
    let work = states.iter_mut().enumerate().map(|(index, state)| {
        let steps =
            (index * rows..(index + 1) * rows).map(|row| Step { input, row, output: Some(row) });
        Recurrence {
            state,
            walks: vec![Walk { steps: steps.collect(), is_first: true, is_committed: true }],
        }
    });
    let (mut work, mut out) =
        (Vec::from_iter(work), activations(backend, total, shape.output_width())?);
    let step = |out: &mut _| backend.delta_rule(shape, &parameters, &mut work, Some((total, out)));
    Ok(QUICK.time(backend, &mut out, step)? / sequences as f64)
}

/// These bytes are ordinary numbers in every type: no NaN, and nothing subnormal.
pub fn fill_with_weights(bytes: &mut [u8]) {
    let pattern: Vec<u8> = (0..4095).map(|i| 0x30 + (i % 13) as u8).collect();
    for chunk in bytes.chunks_mut(pattern.len()) {
        chunk.copy_from_slice(&pattern[..chunk.len()]);
    }
}

pub fn activations<B: Backend>(backend: &B, rows: usize, cols: usize) -> Result<B::Rows> {
    let row: Vec<_> = (0..cols).map(|i| (i * i % 1009) as f32 / 504.0 - 1.0).collect();
    let mut out = backend.new_rows(rows * cols)?;
    backend.upload(&row.repeat(rows), cols, &mut out);
    Ok(out)
}

#[derive(Clone, Copy)]
pub struct Sampling {
    samples: usize,
    duration: Duration,
    /// Keeps a tiny model's trial short.
    most_calls: u32,
}

impl Sampling {
    /// The seconds that a call takes in the middle one of the samples.
    pub fn time<B: Backend>(
        self,
        backend: &B,
        out: &mut B::Rows,
        mut call: impl FnMut(&mut B::Rows),
    ) -> Result<f64> {
        let mut samples = vec![0.0; self.samples];
        for sample in &mut samples {
            let (started, mut calls) = (Instant::now(), 0);
            while calls == 0 || calls < self.most_calls && started.elapsed() < self.duration {
                call(out);
                calls += 1;
            }
            backend.download(out)?;
            *sample = started.elapsed().as_secs_f64() / f64::from(calls);
        }
        samples.sort_by(f64::total_cmp);
        Ok(samples[self.samples / 2])
    }
}
