//! What a forward pass is written in: operations on named buffers, with handles for weights.
//!
//! The same code runs twice over. A [dry run](super::dry_run) follows only the widths, and so learns
//! the size of each buffer, the order of reading and each layer's cache. A [run](super::run) computes.

use std::ops::Range;

use queuellm_backend::{
    Activation, AttentionShape, HeadPart, HeadProduct, PoolShape, Sinkhorn, StreamUpdate, Weighing,
};
use queuellm_base::error::Result;
use queuellm_cache::{Candidates, Selector, SparseKeys};
use queuellm_formats::RopePairing;

/// Activations, with a row for each row of the pass. An operation sets the width of its output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buffer(pub(crate) usize);

/// The residual stream: in most models, the only buffer that lasts from one layer to the next.
pub const RESIDUAL: Buffer = Buffer(0);
/// What goes into attention or a feed-forward, and what comes out of it.
pub const HIDDEN: Buffer = Buffer(1);
/// Queries and what they attend to; then a feed-forward's gate and its other half.
pub const INTERMEDIATE: [Buffer; 2] = [Buffer(2), Buffer(3)];
pub const KEYS: Buffer = Buffer(4);
pub const VALUES: Buffer = Buffer(5);
/// The rows that go into one expert, and what comes out of it.
pub(crate) const EXPERT: Buffer = Buffer(6);
/// Has only the rows that want logits.
pub const LOGITS: Buffer = Buffer(7);
/// Where a residual has several streams: what a block reads of them, and the weights by which it
/// reads and writes them. Both last until the block's result is added.
pub const COLLAPSED: Buffer = Buffer(8);
pub const STREAM_WEIGHTS: Buffer = Buffer(9);
/// An indexer's queries, its keys and the weights of its heads. Attention leaves them alone.
pub const INDEX: [Buffer; 3] = [Buffer(10), Buffer(11), Buffer(12)];
pub(crate) const BUFFERS: usize = 13;

/// A matrix that a pass multiplies by once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Weight(pub(crate) usize);

/// A norm's weights, a bias, or a stack of biases with a row for each expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Vector(pub(crate) usize);

/// An RMS norm, of each head that is as wide as its weights.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Norm {
    pub weight: Vector,
    pub eps: f32,
}

/// A table of rotary angles, and the values that they turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rope {
    pub(crate) table: usize,
    pub(crate) pairing: RopePairing,
    /// The table turns the first values of each head that is so wide.
    pub(crate) head_dim: usize,
}

/// A layer's router and experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mixture(pub(crate) usize);

/// A table with rows for n-grams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ngrams(pub(crate) usize);

/// A recurrent layer's shape and parameters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Recurrence(pub(crate) usize);

/// How each run of tokens becomes one vector: see [`PoolShape`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pooling {
    pub tokens: usize,
    pub overlaps: bool,
    /// Added to the gates. It has a row for each token of a pool.
    pub bias: Option<Vector>,
}

impl Pooling {
    pub(crate) fn shape(self, input_width: usize, is_gated: bool) -> PoolShape {
        let Self { tokens, overlaps, .. } = self;
        PoolShape { width: input_width >> usize::from(overlaps), tokens, overlaps, is_gated }
    }
}

/// What a row of sparse attention attends to.
pub type Sparse = SparseKeys<Buffer>;

/// No operation's output may be one of its inputs, unless it works in place.
pub trait Pass {
    fn norm(&mut self, x: Buffer, norm: Norm, out: Buffer);
    /// Subtracts each row's mean. A norm and a bias after that make a layer norm.
    fn center(&mut self, x: Buffer);
    /// Multiplies `x` by each matrix in turn, into the buffer beside it.
    fn project(&mut self, x: Buffer, products: &[(Weight, Buffer)]) -> Result<()>;
    /// The same, where each matrix takes only some rows of `x` and gives those of its buffer.
    fn project_rows(
        &mut self,
        x: Buffer,
        products: &[(Weight, Range<usize>, Buffer)],
    ) -> Result<()>;
    /// Multiplies each head of `x` by its own part of the matrix.
    fn project_heads(
        &mut self,
        x: Buffer,
        weight: Weight,
        map: HeadProduct,
        out: Buffer,
    ) -> Result<()>;
    /// Copies a part of every head. Columns of `out` outside `to` keep their values.
    fn copy_heads(&mut self, x: Buffer, from: HeadPart, to: HeadPart, out: Buffer);
    /// Rotates every head of `x` by its row's position.
    fn rope(&mut self, x: Buffer, rope: Rope);
    /// Stores the keys and values in a cache of their own, and attends.
    /// `sinks` has a score for each head, which joins its softmax and has no value.
    fn attend(
        &mut self,
        shape: AttentionShape,
        qkv: [Buffer; 3],
        sinks: Option<Vector>,
        out: Buffer,
    ) -> Result<()>;
    /// Gives each row that ends a pool that pool of `values`, weighted by the softmax of any `gates`.
    /// The other rows of `out` mean nothing.
    fn pool(
        &mut self,
        pooling: Pooling,
        values: Buffer,
        gates: Option<Buffer>,
        out: Buffer,
    ) -> Result<()>;
    /// Stores the keys of the rows that end a pool. Each row then selects those with the highest
    /// `Σ weights[h] × relu(q[h] · key)`, for all sparse attention until the next selection.
    fn select(
        &mut self,
        selector: Selector,
        q: Buffer,
        keys: Buffer,
        weights: Option<Buffer>,
    ) -> Result<()> {
        self.select_among((selector, Candidates::All), q, Some(keys), weights)
    }
    /// As [`Pass::select`], among some candidates. Without `keys`, it scores the latest that were stored.
    fn select_among(
        &mut self,
        choice: (Selector, Candidates),
        q: Buffer,
        keys: Option<Buffer>,
        weights: Option<Buffer>,
    ) -> Result<()>;
    /// As [`Pass::attend`], but only to `keys`.
    fn attend_sparse(
        &mut self,
        shape: AttentionShape,
        keys: Sparse,
        qkv: [Buffer; 3],
        sinks: Option<Vector>,
        out: Buffer,
    ) -> Result<()>;
    /// Takes the layer's recurrent state through the rows of `input`.
    fn recur(&mut self, recurrence: Recurrence, input: Buffer, out: Buffer);
    /// Gives each row the table's rows for the n-grams that end in its token.
    fn look_up(&mut self, table: Ngrams, out: Buffer) -> Result<()>;
    /// `x = activation(x) * up`, or with no `up` just `activation(x)`.
    fn gate(&mut self, x: Buffer, activation: Activation, up: Option<Buffer>);
    /// Multiplies every row of `x` by the vector, value by value.
    fn multiply(&mut self, x: Buffer, factors: Vector);
    /// Replaces each row of logits with a hyper-connection's weights, given the scales and the biases.
    fn sinkhorn(&mut self, x: Buffer, shape: Sinkhorn, parameters: [Vector; 2]);
    /// The sum of a row's streams, each times one of its first `weights`, or else their mean.
    fn sum_streams(&mut self, x: Buffer, streams: usize, weights: Option<Buffer>, out: Buffer);
    /// Mixes the streams of `x`, and adds a multiple of `y` to each.
    fn add_to_streams(&mut self, x: Buffer, y: Buffer, weights: Buffer, update: StreamUpdate);
    /// Cuts each row of `x` into so many streams, and gives `out` a weight for each, from its sum.
    fn weigh_streams(&mut self, x: Buffer, streams: usize, how: Weighing, out: Buffer);
    /// `x += y`.
    fn add(&mut self, x: Buffer, y: Buffer);
    /// `x += scale * y`.
    fn add_scaled(&mut self, x: Buffer, y: Buffer, scale: f32);
    fn add_bias(&mut self, x: Buffer, bias: Vector);
    /// Adds these rows of a stack to those of `x`, or one to them all. It overwrites `scratch`.
    fn add_stacked_bias(&mut self, x: Buffer, stack: Vector, rows: &[usize], scratch: Buffer);
    /// Routes each row by `routed_by`, and gives its experts the same row of `x`. Their weighted sum
    /// is added to `out` if that is [`RESIDUAL`], and otherwise replaces it. `out` may be `routed_by`.
    fn experts(
        &mut self,
        routed_by: Buffer,
        x: Buffer,
        mixture: Mixture,
        out: Buffer,
    ) -> Result<()>;

    /// Attends to every key, or only to those that `sparse` names.
    fn attend_to(
        &mut self,
        shape: AttentionShape,
        sparse: Option<Sparse>,
        qkv: [Buffer; 3],
        sinks: Option<Vector>,
        out: Buffer,
    ) -> Result<()> {
        match sparse {
            Some(keys) => self.attend_sparse(shape, keys, qkv, sinks, out),
            None => self.attend(shape, qkv, sinks, out),
        }
    }

    /// Routes each row of `x`, and adds its experts' results to [`RESIDUAL`].
    fn add_experts(&mut self, x: Buffer, mixture: Mixture) -> Result<()> {
        self.experts(x, x, mixture, RESIDUAL)
    }
}

/// One step of the forward pass, with the weights that it needs.
pub type Layer = Box<dyn Fn(&mut dyn Pass) -> Result<()>>;

/// See [`Network::state`].
pub type StateOf = Box<dyn Fn(&mut dyn Pass) -> Result<Buffer>>;

/// A model's forward pass.
pub struct Network {
    pub embedding: Weight,
    /// What an embedding is multiplied by on its way into [`RESIDUAL`].
    pub embedding_scale: f32,
    /// How many streams [`RESIDUAL`] has. Each begins as the embedding.
    pub streams: usize,
    /// Unless it is empty, [`STREAM_WEIGHTS`] lasts from layer to layer too, and begins as this row.
    pub stream_weights: Vec<f32>,
    pub layers: Vec<Layer>,
    /// Goes from [`HIDDEN`], which holds the last layer's residual, to [`LOGITS`].
    pub head: Layer,
    /// Goes from the same [`HIDDEN`] to what a draft head takes in, and says which buffer holds that.
    pub state: StateOf,
}

impl Network {
    /// The buffers that go from one layer to the next.
    pub(crate) fn lasting(&self) -> &'static [Buffer] {
        if self.stream_weights.is_empty() { &[RESIDUAL] } else { &[RESIDUAL, STREAM_WEIGHTS] }
    }
}
