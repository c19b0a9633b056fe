//! Goes through a forward pass without computing, to learn what a real one needs.
//!
//! A panic here is a mistake in a family's code: the tensors' shapes have been checked already.

use std::cell::RefCell;
use std::ops::Range;

use super::loader::Parts;
use super::pass::{
    BUFFERS, Buffer, COLLAPSED, EXPERT, HIDDEN, Mixture, Network, Ngrams, Norm, Pass, Pooling,
    RESIDUAL, Recurrence, Rope, STREAM_WEIGHTS, Sparse, Vector, Weight,
};
use queuellm_backend::conformance::Operations;
use queuellm_backend::{
    Activation, AttentionShape, CacheSpec, EntryShape, HeadPart, HeadProduct, Sinkhorn,
    StreamUpdate, Weighing,
};
use queuellm_base::error::Result;
use queuellm_cache::{Candidates, Selector, SparseSizes};

/// Which of a pass's rows a matrix multiplies, and how.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    EveryRow,
    ByHeads(HeadProduct),
    /// Those that chose its expert.
    Routed,
    Logits,
}

/// What a dry run found.
#[derive(Default)]
pub struct Trace {
    /// The matrices that every pass uses, in the order of use.
    pub cycle: Vec<(Weight, Role)>,
    /// In the order of use, and the first of each layer.
    pub caches: Vec<CacheSpec>,
    pub first_caches: Vec<usize>,
    pub sparse: SparseSizes,
    /// The most values that a row of each buffer holds.
    pub widest: [usize; BUFFERS],
    /// The same, in a routed expert.
    pub widest_routed: [usize; BUFFERS],
    /// The values in a row of [`Network::state`].
    pub state_width: usize,
    /// The widths of the norms, and whether streams are used. The builder adds the rest.
    pub operations: Operations,
    /// The matrices that are multiplied by heads, those of one routed expert included.
    pub by_heads: Vec<(Weight, HeadProduct)>,
    /// The widest input to any product.
    pub operand: usize,
    /// For each mixture, where its experts can be predicted from, if the layer before has a mixture too.
    pub predicted_through: Vec<Option<RouterInput>>,
    /// For each mixture, the buffers that its layer fills before it and reads after it.
    pub carried: Vec<Vec<Buffer>>,
    /// The most values in a row of each buffer that a pass in tiles holds for all its rows.
    pub widest_of_all_rows: [usize; BUFFERS],
    /// Where each layer's matrices end in `cycle`. Those of the head follow.
    pub layer_ends: Vec<usize>,
}

/// The residual, or the sum of its streams, and the norm of it that came last before a router.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RouterInput {
    pub source: Buffer,
    pub norm: Option<Norm>,
}

impl Trace {
    pub fn attention(&self) -> impl Iterator<Item = AttentionShape> {
        self.caches
            .iter()
            .filter_map(|spec| spec.attention().or_else(|| spec.entries()?.attention()))
    }
}

/// A draft head begins with a state so wide in [`HIDDEN`]. A model begins with none.
pub fn trace(network: &Network, parts: &Parts, state_width: usize) -> Result<Trace> {
    let mut run = DryRun {
        parts,
        trace: Trace::default(),
        role: Role::EveryRow,
        widths: CurrentWidths::default(),
        router_input: None,
        mixture_layer: None,
        selector: None,
    };
    let residual = network.streams * parts.matrices[network.embedding.0].cols;
    run.set(RESIDUAL, residual);
    run.set(HIDDEN, state_width);
    run.set(STREAM_WEIGHTS, network.stream_weights.len());
    run.hold_for_all_rows(STREAM_WEIGHTS, network.stream_weights.len());
    for layer in &network.layers {
        run.trace.first_caches.push(run.trace.caches.len());
        layer(&mut run)?;
        run.end_layer();
    }
    run.set(HIDDEN, residual);
    let (cycle, state) = (run.trace.cycle.len(), (network.state)(&mut run)?);
    assert_eq!(run.trace.cycle.len(), cycle, "a draft head's input takes no product");
    run.trace.state_width = run.widths[state.0];
    run.role = Role::Logits;
    (network.head)(&mut run)?;
    // These two change places when rows leave a pass.
    run.set(RESIDUAL, run.trace.widest[HIDDEN.0]);
    Ok(run.trace)
}

struct DryRun<'a> {
    parts: &'a Parts,
    trace: Trace,
    /// That of the products now being made.
    role: Role,
    widths: CurrentWidths,
    router_input: Option<RouterInput>,
    /// The latest layer that had a mixture.
    mixture_layer: Option<usize>,
    /// That of the latest selection.
    selector: Option<Selector>,
}

/// The width of each buffer as it is now. To look at one is to read the buffer.
#[derive(Default)]
struct CurrentWidths {
    widths: [usize; BUFFERS],
    /// Which have not been written since the layer's mixture, and which of those have been read.
    is_from_before_mixture: [bool; BUFFERS],
    carried: RefCell<[usize; BUFFERS]>,
}

impl std::ops::Index<usize> for CurrentWidths {
    type Output = usize;

    fn index(&self, buffer: usize) -> &usize {
        if self.is_from_before_mixture[buffer] {
            self.carried.borrow_mut()[buffer] = self.widths[buffer];
        }
        &self.widths[buffer]
    }
}

impl DryRun<'_> {
    fn hold_for_all_rows(&mut self, buffer: Buffer, width: usize) {
        let widest = &mut self.trace.widest_of_all_rows[buffer.0];
        *widest = width.max(*widest);
    }

    fn end_layer(&mut self) {
        self.trace.layer_ends.push(self.trace.cycle.len());
        self.hold_for_all_rows(RESIDUAL, self.widths[RESIDUAL.0]);
        self.widths.is_from_before_mixture.fill(false);
        for (buffer, width) in self.widths.carried.take().into_iter().enumerate() {
            if let Some(carried) = self.trace.carried.last_mut().filter(|_| width > 0) {
                carried.push(Buffer(buffer));
                self.hold_for_all_rows(Buffer(buffer), width);
            }
        }
    }

    fn set(&mut self, buffer: Buffer, width: usize) {
        self.widths.widths[buffer.0] = width;
        self.widths.is_from_before_mixture[buffer.0] = false;
        self.trace.widest[buffer.0] = self.trace.widest[buffer.0].max(width);
        if self.role == Role::Routed {
            self.trace.widest_routed[buffer.0] = self.trace.widest_routed[buffer.0].max(width);
        }
    }

    fn require(&self, buffer: Buffer, width: usize) {
        assert_eq!(self.widths[buffer.0], width, "{buffer:?} has the wrong width");
    }
}

impl Pass for DryRun<'_> {
    fn norm(&mut self, x: Buffer, norm: Norm, out: Buffer) {
        self.trace.operations.norm_widths.push(self.parts.vectors[norm.weight.0].cols);
        if x == RESIDUAL || x == COLLAPSED {
            self.router_input = Some(RouterInput { source: x, norm: Some(norm) });
        }
        self.set(out, self.widths[x.0]);
    }

    fn center(&mut self, x: Buffer) {
        self.set(x, self.widths[x.0]);
    }

    fn project(&mut self, x: Buffer, products: &[(Weight, Buffer)]) -> Result<()> {
        for &(weight, out) in products {
            let matrix = self.parts.matrices[weight.0];
            self.require(x, matrix.cols);
            self.set(out, matrix.rows);
            self.trace.operand = self.trace.operand.max(matrix.cols);
            self.trace.cycle.extend((self.role != Role::Routed).then_some((weight, self.role)));
        }
        Ok(())
    }

    fn project_rows(
        &mut self,
        x: Buffer,
        products: &[(Weight, Range<usize>, Buffer)],
    ) -> Result<()> {
        products.iter().try_for_each(|&(weight, _, out)| self.project(x, &[(weight, out)]))
    }

    fn project_heads(
        &mut self,
        x: Buffer,
        weight: Weight,
        map: HeadProduct,
        out: Buffer,
    ) -> Result<()> {
        self.copy_heads(x, map.from, map.to, out);
        self.trace.by_heads.push((weight, map));
        self.trace
            .cycle
            .extend((self.role != Role::Routed).then_some((weight, Role::ByHeads(map))));
        Ok(())
    }

    fn copy_heads(&mut self, x: Buffer, from: HeadPart, to: HeadPart, out: Buffer) {
        self.set(out, from.heads_in(self.widths[x.0]) * to.stride);
    }

    fn rope(&mut self, _x: Buffer, _rope: Rope) {}

    fn attend(
        &mut self,
        shape: AttentionShape,
        [q, k, _]: [Buffer; 3],
        _sinks: Option<Vector>,
        out: Buffer,
    ) -> Result<()> {
        self.require(q, shape.heads * shape.head_dim);
        self.require(k, shape.kv_heads * shape.head_dim);
        self.set(out, shape.heads * shape.value_dim());
        self.trace.caches.push(CacheSpec::Attention(shape));
        Ok(())
    }

    fn pool(
        &mut self,
        pooling: Pooling,
        values: Buffer,
        gates: Option<Buffer>,
        out: Buffer,
    ) -> Result<()> {
        let shape = pooling.shape(self.widths[values.0], gates.is_some());
        self.require(gates.unwrap_or(values), shape.input_width());
        self.set(out, shape.width);
        self.trace.caches.push(CacheSpec::Entries(shape.inputs()));
        Ok(())
    }

    fn select_among(
        &mut self,
        (selector, candidates): (Selector, Candidates),
        q: Buffer,
        keys: Option<Buffer>,
        weights: Option<Buffer>,
    ) -> Result<()> {
        weights.into_iter().for_each(|weights| self.require(weights, selector.heads));
        match keys.map(|keys| self.widths[keys.0]) {
            Some(width) => {
                self.require(q, selector.heads * width);
                self.trace.caches.push(CacheSpec::Entries(selector.keys(width)));
            }
            None => assert_eq!(self.selector, Some(selector), "no such keys have been stored"),
        }
        if let Candidates::Choose { blocks, .. } = candidates {
            self.trace.sparse.blocks = self.trace.sparse.blocks.max(blocks);
        }
        self.trace.sparse.keep = self.trace.sparse.keep.max(selector.keep);
        self.selector = Some(selector);
        Ok(())
    }

    fn attend_sparse(
        &mut self,
        shape: AttentionShape,
        keys: Sparse,
        [q, k, v]: [Buffer; 3],
        _sinks: Option<Vector>,
        out: Buffer,
    ) -> Result<()> {
        self.require(q, shape.heads * shape.head_dim);
        [k, v].into_iter().for_each(|it| self.require(it, shape.kv_heads * shape.head_dim));
        let (pool, is_selected) = match keys {
            Sparse::Tokens { pool } | Sparse::Shared { pool } => (pool, true),
            Sparse::Compressed { entries, pool, is_selected } => {
                self.require(entries, EntryShape::attended(shape, None).width);
                (pool, is_selected)
            }
        };
        let keep = self.selector.filter(|selector| selector.pool == pool).map(|it| it.keep);
        assert!(keep.is_some() || !is_selected, "no indexer has selected pools of {pool}");
        for entries in keys.caches(shape, keep.unwrap_or(0)) {
            self.trace.sparse.add(CacheSpec::Entries(entries));
            self.trace.caches.push(CacheSpec::Entries(entries));
        }
        self.set(out, shape.heads * shape.value_dim());
        Ok(())
    }

    fn recur(&mut self, recurrence: Recurrence, input: Buffer, out: Buffer) {
        let stored = &self.parts.recurrences[recurrence.0];
        let [input_width, output_width, _] = stored.rule.widths();
        self.require(input, input_width);
        self.set(out, output_width);
        self.trace.caches.push(CacheSpec::Recurrent(stored.shape));
    }

    fn look_up(&mut self, table: Ngrams, out: Buffer) -> Result<()> {
        self.set(out, self.parts.tables[table.0].width());
        Ok(())
    }

    fn gate(&mut self, x: Buffer, _activation: Activation, up: Option<Buffer>) {
        self.require(x, self.widths[up.unwrap_or(x).0]);
    }

    fn multiply(&mut self, x: Buffer, factors: Vector) {
        self.add_bias(x, factors);
    }

    fn sinkhorn(&mut self, x: Buffer, shape: Sinkhorn, _parameters: [Vector; 2]) {
        self.require(x, shape.width());
    }

    fn sum_streams(&mut self, x: Buffer, streams: usize, weights: Option<Buffer>, out: Buffer) {
        assert!(weights.is_none_or(|weights| self.widths[weights.0] >= streams));
        self.trace.operations.has_streams = true;
        self.router_input = Some(RouterInput { source: out, norm: None });
        self.set(out, self.widths[x.0] / streams);
    }

    fn add_to_streams(&mut self, x: Buffer, y: Buffer, weights: Buffer, update: StreamUpdate) {
        update.streams([x, y, weights].map(|buffer| self.widths[buffer.0]));
    }

    fn weigh_streams(&mut self, x: Buffer, streams: usize, _how: Weighing, out: Buffer) {
        assert!(self.widths[x.0].is_multiple_of(streams), "{x:?} is not {streams} streams");
        self.trace.operations.weighs_streams = true;
        self.set(out, streams);
    }

    fn add(&mut self, x: Buffer, y: Buffer) {
        self.require(x, self.widths[y.0]);
    }

    fn add_scaled(&mut self, x: Buffer, y: Buffer, _scale: f32) {
        self.add(x, y);
    }

    fn add_bias(&mut self, x: Buffer, bias: Vector) {
        self.require(x, self.parts.vectors[bias.0].cols);
    }

    fn add_stacked_bias(&mut self, x: Buffer, stack: Vector, _rows: &[usize], scratch: Buffer) {
        self.add_bias(x, stack);
        self.set(scratch, self.widths[x.0]);
    }

    fn experts(
        &mut self,
        routed_by: Buffer,
        x: Buffer,
        mixture: Mixture,
        out: Buffer,
    ) -> Result<()> {
        assert_eq!(mixture.0, self.trace.predicted_through.len(), "mixtures run as they load");
        let (experts, layer) = (&self.parts.mixtures[mixture.0], self.trace.first_caches.len());
        let follows_one = self.mixture_layer.replace(layer).is_some_and(|last| last + 1 == layer);
        self.trace.predicted_through.push(self.router_input.filter(|_| follows_one));

        experts.score(self, routed_by)?;
        self.set(out, self.widths[x.0]);
        // A prediction puts a router's input there.
        self.set(EXPERT, self.parts.matrices[experts.router.0].cols);
        self.set(EXPERT, self.widths[x.0]);
        if let Some(shared) = experts.shared {
            shared.forward(self, EXPERT)?;
        }
        // The routed experts are all of one size.
        let role = std::mem::replace(&mut self.role, Role::Routed);
        experts.routed.forward(self, &[(0, 1)], EXPERT)?;
        self.role = role;

        assert!(!self.widths.is_from_before_mixture.contains(&true), "a layer has one mixture");
        [x, out].into_iter().for_each(|it| self.hold_for_all_rows(it, self.widths[it.0]));
        self.widths.is_from_before_mixture.fill(true);
        self.trace.carried.push(Vec::new());
        Ok(())
    }
}
