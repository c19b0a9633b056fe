//! The activations of a pass, and what they cost.

use std::cell::RefCell;
use std::rc::Rc;

use super::dry_run::Trace;
use super::layers::Experts;
use super::loader::Parts;
use super::mixture::{EARLY_EXPERTS, EARLY_ROWS};
use super::pass::{BUFFERS, EXPERT, LOGITS, RESIDUAL};
use queuellm_backend::{Backend, SOFTMAX_STATE};
use queuellm_base::error::Result;
use queuellm_base::memory::Region;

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

/// The values in one row of each activation, as a dry run found them.
#[derive(Debug, Clone, Copy)]
pub struct Widths {
    buffers: [usize; BUFFERS],
    /// The widest input to any product.
    operand: usize,
    softmax: usize,
    /// The widest table of rotary angles, and how many tables there are.
    angles: usize,
    rope_tables: usize,
    /// On the host: a router's choices, and its scores.
    routes: usize,
    scores: usize,
}

impl Widths {
    pub(crate) fn of(trace: &Trace, parts: &Parts) -> Self {
        /// An expert's id and weight, in lists that grow by doubling.
        const ROUTE_VALUES: usize = 8;
        let routes = |experts: &Rc<Experts>| {
            (experts.config.used + usize::from(experts.shared_gate.is_some())) * ROUTE_VALUES
        };
        let routers = || parts.mixtures.iter().map(|experts| experts.config);
        Self {
            buffers: trace.widest,
            operand: trace.operand,
            softmax: trace.attention().map(|shape| shape.heads * SOFTMAX_STATE).fold(0, usize::max),
            angles: parts.ropes.iter().map(|rope| rope.dims).fold(0, usize::max),
            rope_tables: parts.ropes.len(),
            routes: parts.mixtures.iter().map(routes).fold(0, usize::max),
            scores: routers().map(|router| router.count).fold(0, usize::max),
        }
    }

    /// The memory of a [`Workspace`], with the batch that describes its rows.
    pub fn workspace_bytes(self, backend: &impl Backend, capacity: Capacity) -> u64 {
        let rows = capacity.rows;
        let others = [self.softmax, self.routes, self.staging()].into_iter();
        let others = others.chain(std::iter::repeat_n(self.angles, self.rope_tables));
        let values = self.buffer_values(capacity).chain(others.map(|width| width * rows));
        values.map(|values| backend.rows_bytes(values)).sum::<u64>()
            + backend.operand_bytes(rows, self.operand)
            + (rows * BATCH_ROW_BYTES) as u64
    }

    /// What the host needs beside a workspace on a device: embeddings on their way there, and logits
    /// and routers' scores on their way back, in buffers that grow by doubling.
    pub fn host_bytes(self, Capacity { rows, logit_rows }: Capacity) -> u64 {
        let Self { routes, scores, .. } = self;
        let values = [self.staging(), routes, 2 * scores, 2 * scores].map(|width| width * rows);
        let buffers = values.into_iter().chain([self.buffers[LOGITS.0] * logit_rows]);
        buffers.map(|values| Region::footprint(4 * values)).sum::<u64>()
            + (rows * BATCH_ROW_BYTES) as u64
    }

    /// The size of each of [`Workspace::buffers`].
    fn buffer_values(self, Capacity { rows, logit_rows }: Capacity) -> impl Iterator<Item = usize> {
        let mut named = self.buffers.map(|width| width * rows);
        named[LOGITS.0] = self.buffers[LOGITS.0] * logit_rows;
        let expert = self.buffers[EXPERT.0];
        let early = if expert > 0 { EARLY_EXPERTS } else { 0 };
        named.into_iter().chain(std::iter::repeat_n(expert * rows.min(EARLY_ROWS), early))
    }

    fn staging(self) -> usize {
        self.buffers[RESIDUAL.0].max(self.angles)
    }
}

pub struct Workspace<B: Backend> {
    /// The named buffers, and then those for the results of experts computed before their turn.
    pub(crate) buffers: Vec<RefCell<B::Rows>>,
    /// How many rows the pass has.
    pub(crate) rows: usize,
    /// Attention's state between the spans of a context.
    pub(crate) softmax: B::Rows,
    /// For each table of rotary angles, those of each row's position.
    pub(crate) angles: Vec<B::Rows>,
    pub(crate) operand: B::Operand,
    /// Host values on their way to the device.
    pub(crate) staging: Vec<f32>,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &B, widths: Widths, capacity: Capacity) -> Result<Self> {
        let rows = |width: usize| backend.new_rows(width * capacity.rows);
        let buffers = widths.buffer_values(capacity).map(|values| backend.new_rows(values));
        Ok(Self {
            buffers: buffers.map(|rows| rows.map(RefCell::new)).collect::<Result<_>>()?,
            rows: 0,
            softmax: rows(widths.softmax)?,
            angles: (0..widths.rope_tables).map(|_| rows(widths.angles)).collect::<Result<_>>()?,
            operand: backend.new_operand(capacity.rows, widths.operand)?,
            staging: Vec::with_capacity(widths.staging() * capacity.rows),
        })
    }
}
