//! The operations that a model is written in, on activations that stay on the device.
//!
//! Every output element is a function of its own row's inputs alone. Its reduction order never
//! depends on the number of rows, the thread or where a key is stored.

mod activation;
mod attention;
mod band;
pub mod blocks;
mod cache_spec;
pub mod conformance;
mod convolution;
pub mod cpu;
pub mod cuda;
mod entries;
mod heads;
#[cfg(mlx)]
pub mod mlx;
mod recurrent;
mod stream_weights;
mod streams;

use std::ops::{DerefMut, Range};
use std::time::Duration;

pub use activation::Activation;
pub use attention::{
    AttentionShape, KvType, PAGE_SLOTS, PageRef, Q8_GROUP, SOFTMAX_STATE, SPAN_PAGES, Segment, Span,
};
pub use band::Band;
pub use cache_spec::CacheSpec;
pub use convolution::ConvolutionShape;
pub use entries::{EntryPurpose, EntryRef, EntryShape, Gather, PoolShape};
pub use heads::{HeadPart, HeadProduct};
use queuellm_base::error::Result;
use queuellm_base::memory::{Region, system};
use queuellm_formats::{RopePairing, WeightType};
use queuellm_io::DeviceMemory;
pub use recurrent::{DeltaShape, L2_EPSILON, Recurrence, Rule, Step, Walk};
pub use stream_weights::Weighing;
pub use streams::{MOST_STREAMS, Sinkhorn, StreamUpdate};

#[cfg(not(mlx))]
pub const NO_MLX: &str =
    "this build has no MLX, which needs Apple Silicon or the cargo feature mlx";

/// A device. Work may be queued; [`Backend::download`] waits for it.
pub trait Backend: Sized + Send + 'static {
    /// Page-aligned host memory that the streamer fills with weights.
    type Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static;
    /// A matrix of f32 with a fixed capacity. An operation sets the shape of its output.
    type Rows: Send;
    /// Activations in the form that products with one weight type consume.
    type Operand: Send;
    /// Keys and values of one layer for [`PAGE_SLOTS`] slots, or its recurrent state.
    type Page: Send;

    /// As `--backend` spells it.
    const NAME: &str;
    /// The most bytes of weights in one band.
    const BAND_BYTES: usize;
    /// A wide pass goes through a layer in tiles of so many rows, at which products are at full speed.
    const TILE_ROWS: usize;
    /// Several experts may take up to so many rows, or a tile's, through [`Backend::product_of_rows`] together.
    /// Unless this is zero, one operand serves weights of every type.
    const GROUP_ROWS: usize = 0;
    /// How far a product may round each weight, relative to its neighbours' size.
    const WEIGHT_ROUNDING: f64 = 0.0;
    /// How far attention may round each query and each softmax weight, relative to its size.
    const ATTENTION_ROUNDING: f64 = 0.0;
    /// What a buffer may take beyond [`Region::footprint`].
    const BUFFER_PADDING: u64 = 0;
    /// Whether a product's bits depend on where its bands are cut, which is the same in every run.
    const BANDS_DECIDE_BITS: bool = false;

    /// Names everything that decides the bits: backend, instruction set, KV type, kernel version.
    fn numerics_id(&self, kv_type: KvType) -> String;

    /// The memory budget when none is given.
    fn default_budget(&self) -> u64 {
        system::default_budget()
    }

    /// What can be used of a budget that was given. A backend warns if that is less.
    fn usable_budget(&self, given: u64) -> u64 {
        given
    }

    /// Panics, as a check in [`conformance`] does, if kernels that the model may need and that those checks
    /// do not reach give other bits than the ones that they do.
    fn check_variants(&self, _model: &conformance::Operations) {}

    /// Says what share of its speed the work ahead needs, from zero to one, so that a backend may
    /// leave the rest of the machine to the disk. Returns the share that it will use.
    fn set_thread_share(&self, _share: f64) -> f64 {
        1.0
    }

    /// The memory in which a device holds activations, pages and resident weights, if that is not the host's.
    fn device_memory(&self) -> Option<DeviceMemory<Self::Buffer>> {
        None
    }

    /// Waits for queued work. Returns how long the device has worked on streamed bytes since the last
    /// call, which it may have done while its caller waited for the disk.
    fn finish(&self) -> Result<Duration> {
        Ok(Duration::ZERO)
    }

    /// Makes buffers for the streamer's threads.
    fn buffer_allocator(&self) -> Box<dyn Fn(usize) -> Result<Self::Buffer> + Send + Sync>;
    fn new_rows(&self, capacity: usize) -> Result<Self::Rows>;
    fn new_operand(&self, max_rows: usize, max_cols: usize) -> Result<Self::Operand>;
    /// A slab: one page for each of `count` like layers. Its memory is freed with the last of them.
    fn new_pages(&self, spec: CacheSpec, count: usize) -> Result<Vec<Self::Page>>;
    fn new_page(&self, shape: AttentionShape) -> Result<Self::Page> {
        Ok(self.new_pages(CacheSpec::Attention(shape), 1)?.remove(0))
    }
    fn rows_bytes(&self, capacity: usize) -> u64 {
        Region::footprint(4 * capacity)
    }
    fn operand_bytes(&self, max_rows: usize, max_cols: usize) -> u64;
    fn slab_bytes(&self, spec: CacheSpec, count: usize) -> u64;
    /// An upper bound on the backend's own host memory (stacks, scratch) for such a layer.
    fn overhead_bytes(&self, spec: CacheSpec) -> u64;

    fn upload(&self, values: &[f32], cols: usize, out: &mut Self::Rows);
    /// The values in row-major order, once all queued work is done.
    fn download<'a>(&self, rows: &'a mut Self::Rows) -> Result<&'a [f32]>;
    /// Reports any failure so far, before a buffer is refilled. The buffer itself waits for the work
    /// that reads it, whenever it is changed or dropped.
    fn fence(&self, buffer: &Self::Buffer) -> Result<()>;

    /// `out[r] = x[r] / rms(x[r]) * weight`, for each head as wide as `weight`, which has one row.
    fn rms_norm(&self, x: &Self::Rows, weight: &Self::Rows, eps: f32, out: &mut Self::Rows);
    /// Subtracts each row's mean from it.
    fn center(&self, x: &mut Self::Rows);
    /// Readies `x` for products with weights of type `ty`.
    fn prepare(&self, x: &Self::Rows, ty: WeightType, out: &mut Self::Operand);
    /// Fills columns `band.rows` of `out`, which is `out_cols` wide, with `x` times the band's transpose.
    /// A matrix's bands come in order, and `out` is read only after the last.
    fn product(
        &self,
        x: &Self::Operand,
        band: Band<'_, Self::Buffer>,
        out_cols: usize,
        out: &mut Self::Rows,
    );
    /// The same for some rows of `x`, and those of `out`. Without [`Backend::GROUP_ROWS`], that is all of them.
    fn product_of_rows(
        &self,
        (x, _rows): (&Self::Operand, Range<usize>),
        band: Band<'_, Self::Buffer>,
        out_cols: usize,
        out: &mut Self::Rows,
    ) {
        self.product(x, band, out_cols, out);
    }
    /// Does a band's share of a product by heads, with `x` unrounded. A matrix's bands come in
    /// order, and may end within a head. Columns of `out` outside `map.to` keep their values.
    fn head_product(
        &self,
        x: &Self::Rows,
        band: Band<'_, Self::Buffer>,
        map: HeadProduct,
        out: &mut Self::Rows,
    );
    /// Copies a part of every head. Columns of `out` outside `to` keep their values.
    fn copy_heads(&self, x: &Self::Rows, from: HeadPart, to: HeadPart, out: &mut Self::Rows);
    /// Rotates the first values of every head of `x`: as many as a row of `angles` has, which holds
    /// the cosines and then the sines.
    fn rope(&self, x: &mut Self::Rows, angles: &Self::Rows, head_dim: usize, pairing: RopePairing);
    /// Stores each segment's keys and values in its pages, which begin with the sequence's page of
    /// the given number. Latent attention ignores the values.
    fn store(
        &self,
        shape: AttentionShape,
        kv: [&Self::Rows; 2],
        sequences: &mut [(&Segment, usize, &mut [Self::Page])],
    );
    /// Attends over one span of each of some sequences, and leaves the others' rows as they are.
    /// Until a span closes, its rows of `out` and of `state` ([`SOFTMAX_STATE`] values for each head) hold
    /// the softmax so far. The bits do not depend on where a context is cut.
    /// `sinks` is one row, with a score for each head that joins its softmax and has no value.
    fn attend(
        &self,
        shape: AttentionShape,
        q: &Self::Rows,
        sinks: Option<&Self::Rows>,
        spans: &[Span<'_, Self>],
        state: &mut Self::Rows,
        out: &mut Self::Rows,
    );
    /// Copies slots as `(from, to)`, in order, to put an accepted path where its positions belong.
    fn move_slots(&self, shape: AttentionShape, pages: &mut [Self::Page], moves: &[(usize, usize)]);
    /// For each `(row, place)`, makes that row of the parts, side by side, the entry at that place.
    /// Places ascend.
    fn write_entries(
        &self,
        shape: EntryShape,
        parts: &[&Self::Rows],
        writes: &[(usize, usize)],
        pages: &mut [Self::Page],
    );
    /// Copies entries by their places as `(from, to)`, in order: from other pages of 32, or within `pages`.
    fn copy_entries(
        &self,
        shape: EntryShape,
        from: Option<&[Self::Page]>,
        moves: &[(usize, usize)],
        pages: &mut [Self::Page],
    );
    /// Fills slots of pages that have the shape [`EntryShape::attention`], and leaves the other slots.
    fn gather_entries(&self, shape: EntryShape, gathers: &mut [Gather<'_, Self>]);
    /// `out[i][j]` is the sum over heads `h` of `weights[r][h] * max(0, q[r][h] · keys[j])`, for
    /// the `i`th row `r` of `rows`. No weights stand for ones. The keys have 16 bits.
    fn score_entries(
        &self,
        shape: EntryShape,
        queries: (&Self::Rows, Option<&Self::Rows>),
        rows: Range<usize>,
        keys: &[EntryRef<'_, Self>],
        out: &mut Self::Rows,
    );
    /// Makes some rows of `out`, ascending, the pools of their inputs. `out` gets so many rows, of which the
    /// others keep their values. `bias` is added to the gates, and has a row for each token of a pool.
    fn pool_entries(
        &self,
        shape: PoolShape,
        bias: Option<&Self::Rows>,
        pools: &[(usize, &[EntryRef<'_, Self>])],
        out: (usize, &mut Self::Rows),
    );
    /// Takes each sequence's state through its walks: see [`DeltaShape`]. `out` gets so many rows, of
    /// which those that no step names keep their values.
    fn delta_rule(
        &self,
        shape: DeltaShape,
        parameters: &Self::Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Self::Rows)>,
    );
    /// As [`Backend::delta_rule`], for the SiLU of a convolution. `weights` has one row: each tap's, from
    /// the oldest on. A state is a page of any recurrent layer that has room for it.
    fn convolve(
        &self,
        shape: ConvolutionShape,
        weights: &Self::Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Self::Rows)>,
    );
    /// Cuts each row of `x` into so many streams, and gives `out` a weight for each, from its sum.
    fn weigh_streams(&self, x: &Self::Rows, streams: usize, how: Weighing, out: &mut Self::Rows);
    /// The length of a saved page: a multiple of 64. Its form belongs to the numerics id.
    fn saved_page_bytes(&self, spec: CacheSpec) -> usize;
    /// Fills `out` with a page, once all queued work on it is done.
    fn save_page(&self, page: &Self::Page, out: &mut [u8]) -> Result<()>;
    fn load_page(&self, saved: &[u8], page: &mut Self::Page) -> Result<()>;
    fn copy_page(&self, from: &Self::Page, to: &mut Self::Page);
    /// `x = activation(x) * up`. An `up` of one row serves every row, and none stands for ones.
    fn gate(&self, x: &mut Self::Rows, activation: Activation, up: Option<&Self::Rows>);
    /// Replaces each row of logits with a hyper-connection's weights, given the scales and the biases.
    fn sinkhorn(&self, x: &mut Self::Rows, shape: Sinkhorn, parameters: [&Self::Rows; 2]);
    /// The sum of a row's streams, each times one of its first `weights`, or else their mean.
    fn sum_streams(
        &self,
        x: &Self::Rows,
        streams: usize,
        weights: Option<&Self::Rows>,
        out: &mut Self::Rows,
    );
    /// Mixes the streams of each row of `x`, and adds a multiple of its row of `y` to each.
    fn add_to_streams(
        &self,
        x: &mut Self::Rows,
        y: &Self::Rows,
        weights: &Self::Rows,
        update: StreamUpdate,
    );
    /// `x += y`. A `y` of one row is added to every row.
    fn add(&self, x: &mut Self::Rows, y: &Self::Rows);
    /// `x[rows[i]] += weights[i] * y[i]`, with the product rounded first. `rows` strictly ascend,
    /// unless the backend has [`Backend::GROUP_ROWS`]: a row that is named again then gets its terms in order.
    fn scatter_add(&self, x: &mut Self::Rows, y: &Self::Rows, rows: &[usize], weights: &[f32]);
    /// `out[first + i] = x[i]`. `out` gets so many rows, and the others keep their values if its shape
    /// stays the same.
    fn copy_rows(&self, x: &Self::Rows, first: usize, out: (usize, &mut Self::Rows));
    /// `out[i] = x[rows[i]]`.
    fn gather(&self, x: &Self::Rows, rows: &[usize], out: &mut Self::Rows);
}
