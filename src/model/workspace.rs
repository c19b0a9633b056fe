//! The activations of a pass, and what they cost.

use crate::backend::{Backend, CARRY};
use crate::checkpoint::ModelConfig;
use crate::error::Result;
use crate::memory::Region;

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
    /// The widest input to any product.
    pub wide: usize,
    kv: usize,
    carry: usize,
    head: usize,
    pub vocab: usize,
}

impl Widths {
    pub fn of(config: &ModelConfig) -> Self {
        Self {
            hidden: config.hidden,
            wide: config.feed_forward.max(config.heads * config.head_dim).max(config.hidden),
            kv: config.kv_heads * config.head_dim,
            carry: config.heads * CARRY,
            head: config.head_dim,
            vocab: config.vocab,
        }
    }

    /// The memory of a [`Workspace`], with the batch that describes its rows.
    pub fn workspace_bytes(self, backend: &impl Backend, capacity: Capacity) -> u64 {
        const BATCH_ROW_BYTES: usize = 128;
        let Self { hidden, wide, kv, carry, head, vocab } = self;
        let Capacity { rows, logit_rows } = capacity;
        let values =
            [hidden, hidden, wide, wide, kv, kv, carry, head, hidden.max(head)].map(|w| w * rows);
        let matrices = values.into_iter().chain([vocab * logit_rows]);
        matrices.map(|values| Region::footprint(4 * values)).sum::<u64>()
            + backend.operand_bytes(rows, wide)
            + (rows * BATCH_ROW_BYTES) as u64
    }
}

pub struct Workspace<B: Backend> {
    /// The residual stream.
    pub(super) hidden: B::Rows,
    /// What goes into a block, and what comes out of it.
    pub(super) narrow: B::Rows,
    /// Queries and what they attend to; then the feed-forward's gate and its other half.
    pub(super) wide: [B::Rows; 2],
    pub(super) keys: B::Rows,
    pub(super) values: B::Rows,
    /// Attention's softmax between the spans of a context.
    pub(super) carry: B::Rows,
    pub(super) angles: B::Rows,
    pub(super) logits: B::Rows,
    pub(super) operand: B::Operand,
    /// Host values on their way to the device.
    pub(super) staging: Vec<f32>,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &B, widths: Widths, capacity: Capacity) -> Result<Self> {
        let rows = |width: usize| backend.new_rows(width * capacity.rows);
        Ok(Self {
            hidden: rows(widths.hidden)?,
            narrow: rows(widths.hidden)?,
            wide: [rows(widths.wide)?, rows(widths.wide)?],
            keys: rows(widths.kv)?,
            values: rows(widths.kv)?,
            carry: rows(widths.carry)?,
            angles: rows(widths.head)?,
            logits: backend.new_rows(widths.vocab * capacity.logit_rows)?,
            operand: backend.new_operand(capacity.rows, widths.wide)?,
            staging: Vec::with_capacity(widths.hidden.max(widths.head) * capacity.rows),
        })
    }
}
