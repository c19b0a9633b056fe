//! The activations of a pass, and what they cost.

use super::experts::{EARLY_EXPERTS, EARLY_ROWS};
use queuellm_backend::{Backend, CARRY};
use queuellm_base::error::Result;
use queuellm_base::memory::Region;
use queuellm_formats::{LatentConfig, ModelConfig};

const BATCH_ROW_BYTES: usize = 128;

/// How many rows a pass may have, and how many of them may want logits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Capacity {
    pub rows: usize,
    pub logit_rows: usize,
}

impl Capacity {
    /// The least capacity that holds both.
    pub fn union(self, other: Self) -> Self {
        Self { rows: self.rows.max(other.rows), logit_rows: self.logit_rows.max(other.logit_rows) }
    }

    /// With `count` more rows that want logits.
    pub fn plus(self, count: usize) -> Self {
        Self { rows: self.rows + count, logit_rows: self.logit_rows + count }
    }
}

/// The values in one row of each activation.
#[derive(Debug, Clone, Copy)]
pub struct Widths {
    hidden: usize,
    wide: usize,
    /// The widest input to any product.
    pub operand: usize,
    keys: usize,
    values: usize,
    carry: usize,
    angles: usize,
    picked: usize,
    /// On the host: a router's choices.
    routes: usize,
    /// A router's scores.
    scores: usize,
    pub vocab: usize,
}

impl Widths {
    pub fn of(config: &ModelConfig) -> Self {
        /// An expert's id and weight, in lists that grow by doubling.
        const ROUTE_VALUES: usize = 8;
        let ModelConfig { hidden, heads, head_dim, .. } = *config;
        let (queries, kv) = (heads * head_dim, config.kv_heads * head_dim);
        let (keys, values, attention_operand, attention_wide) = match config.latent {
            None => (kv, kv, queries, queries),
            Some(LatentConfig { query_rank, rank, rotary, value, .. }) => {
                let operand = (heads * value).max(query_rank.unwrap_or(0));
                (
                    rank + rotary,
                    rank.max(heads * rotary),
                    operand,
                    queries.max(heads * (rank + rotary)),
                )
            }
        };
        let feed_forward = |layer| match config.experts_in(layer) {
            Some(experts) => experts.width.max(experts.shared_width).max(experts.count),
            None => config.feed_forward,
        };
        let operand =
            (0..config.layers).map(feed_forward).fold(hidden.max(attention_operand), usize::max);
        Self {
            hidden,
            wide: operand.max(attention_wide),
            operand,
            keys,
            values,
            carry: heads * CARRY,
            angles: 2 * config.rope_frequencies.len(),
            picked: config.experts.as_ref().map_or(0, |_| hidden),
            routes: config.experts.as_ref().map_or(0, |experts| experts.used * ROUTE_VALUES),
            scores: config.experts.as_ref().map_or(0, |experts| experts.count),
            vocab: config.vocab,
        }
    }

    /// The memory of a [`Workspace`], with the batch that describes its rows.
    pub fn workspace_bytes(self, backend: &impl Backend, capacity: Capacity) -> u64 {
        let Self {
            hidden, wide, operand, keys, values, carry, angles, picked, routes, vocab, ..
        } = self;
        let Capacity { rows, logit_rows } = capacity;
        let staging = hidden.max(angles);
        let widths =
            [hidden, hidden, wide, wide, keys, values, carry, angles, picked, routes, staging];
        let matrices = widths.into_iter().map(|width| width * rows).chain([vocab * logit_rows]);
        let early = [picked * rows.min(EARLY_ROWS); EARLY_EXPERTS];
        matrices.chain(early).map(|values| backend.rows_bytes(values)).sum::<u64>()
            + backend.operand_bytes(rows, operand)
            + (rows * BATCH_ROW_BYTES) as u64
    }

    /// What the host needs beside a workspace on a device: embeddings on their way there, and logits
    /// and routers' scores on their way back, in buffers that grow by doubling.
    pub fn host_bytes(self, Capacity { rows, logit_rows }: Capacity) -> u64 {
        let Self { hidden, angles, routes, scores, vocab, .. } = self;
        let values = [hidden.max(angles), routes, 2 * scores, 2 * scores].map(|width| width * rows);
        let buffers = values.into_iter().chain([vocab * logit_rows]);
        buffers.map(|values| Region::footprint(4 * values)).sum::<u64>()
            + (rows * BATCH_ROW_BYTES) as u64
    }
}

pub struct Workspace<B: Backend> {
    /// The residual stream.
    pub(crate) hidden: B::Rows,
    /// What goes into a block, and what comes out of it.
    pub(crate) narrow: B::Rows,
    /// Queries and what they attend to; then the feed-forward's gate and its other half.
    pub(crate) wide: [B::Rows; 2],
    pub(crate) keys: B::Rows,
    /// For latent attention, which has no values, the part of each head that is being worked on.
    pub(crate) values: B::Rows,
    /// Attention's softmax between the spans of a context.
    pub(crate) carry: B::Rows,
    pub(crate) angles: B::Rows,
    /// The rows that go into one expert, and what comes out of it.
    pub(crate) picked: B::Rows,
    /// The results of experts that were computed before their turn. A dense model has none.
    pub(crate) early: Vec<B::Rows>,
    pub(crate) logits: B::Rows,
    pub(crate) operand: B::Operand,
    /// Host values on their way to the device.
    pub(crate) staging: Vec<f32>,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &B, widths: Widths, capacity: Capacity) -> Result<Self> {
        let rows = |width: usize| backend.new_rows(width * capacity.rows);
        let early = (0..EARLY_EXPERTS).filter(|_| widths.picked > 0);
        let early = early.map(|_| backend.new_rows(widths.picked * capacity.rows.min(EARLY_ROWS)));
        Ok(Self {
            hidden: rows(widths.hidden)?,
            narrow: rows(widths.hidden)?,
            wide: [rows(widths.wide)?, rows(widths.wide)?],
            keys: rows(widths.keys)?,
            values: rows(widths.values)?,
            carry: rows(widths.carry)?,
            angles: rows(widths.angles)?,
            picked: rows(widths.picked)?,
            early: early.collect::<Result<_>>()?,
            logits: backend.new_rows(widths.vocab * capacity.logit_rows)?,
            operand: backend.new_operand(capacity.rows, widths.operand)?,
            staging: Vec::with_capacity(widths.hidden.max(widths.angles) * capacity.rows),
        })
    }
}
