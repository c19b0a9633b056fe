//! The CPU backend. `docs/kernels.md` explains its layouts and its arithmetic.
#![allow(unsafe_code)]
#![allow(clippy::needless_range_loop, reason = "tiles index several arrays of registers at once")]

mod attention;
mod convolution;
mod entries;
mod heads;
mod isa;
mod pool;
mod product;
mod recurrent;
mod rowwise;
mod simd;
mod slab;
mod storage;
mod stream_weights;
mod streams;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

pub use isa::Isa;
use isa::{Detected, with_simd};
use pool::Pool;
use product::Operand;
use slab::Page;
use storage::Rows;

use super::{
    Activation, AttentionShape, Backend, Band, CacheSpec, ConvolutionShape, DeltaShape, EntryRef,
    EntryShape, Gather, HeadPart, HeadProduct, KvType, PoolShape, Recurrence, Segment, Sinkhorn,
    Span, StreamUpdate, Weighing,
};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::{Arena, Region};
use queuellm_formats::{RopePairing, WeightType};

/// Goes up whenever any output changes by a bit, so that stored state is not reused across it.
const KERNEL_VERSION: u32 = 1;
/// More than a thread touches of its stack, and of its scratch memory in a product.
const THREAD_BYTES: usize = 320 << 10;

pub struct Cpu {
    isa: Detected,
    pool: Pool,
    buffers: Arc<Arena>,
}

impl Cpu {
    /// Computes on `threads` threads, the caller's included, with `isa` or else the fastest one.
    pub fn new(threads: usize, isa: Option<Isa>) -> Result<Self> {
        Ok(Self { isa: Detected::new(isa)?, pool: Pool::new(threads)?, buffers: Arc::default() })
    }
}

impl Backend for Cpu {
    type Buffer = Region;
    type Rows = Rows;
    type Operand = Operand;
    type Page = Page;

    const NAME: &str = "cpu";
    const BAND_BYTES: usize = 4 << 20;
    const TILE_ROWS: usize = 384;

    fn numerics_id(&self, kv_type: KvType) -> String {
        format!("cpu-{}-kv{}-v{KERNEL_VERSION}", self.isa.name(), kv_type.name())
    }

    fn set_thread_share(&self, share: f64) -> f64 {
        let threads = self.pool.threads();
        let woken = ((share * threads as f64).ceil() as usize).clamp(1, threads);
        self.pool.wake_at_most(woken - 1);
        woken as f64 / threads as f64
    }

    fn buffer_allocator(&self) -> Box<dyn Fn(usize) -> Result<Region> + Send + Sync> {
        let buffers = Arc::clone(&self.buffers);
        Box::new(move |len| buffers.region(len))
    }

    fn new_rows(&self, capacity: usize) -> Result<Rows> {
        Rows::new(capacity)
    }

    fn new_operand(&self, max_rows: usize, max_cols: usize) -> Result<Operand> {
        Operand::new(max_rows, max_cols)
    }

    fn new_pages(&self, spec: CacheSpec, count: usize) -> Result<Vec<Page>> {
        let (head_dim, most) =
            (spec.attention().map_or(0, |it| it.head_dim), attention::MAX_HEAD_DIM);
        if head_dim > most {
            return Err(bad_input!("head_dim is {head_dim}; the most is {most}"));
        }
        Page::slab(self.saved_page_bytes(spec), count)
    }

    fn operand_bytes(&self, max_rows: usize, max_cols: usize) -> u64 {
        Region::footprint(max_rows * Operand::row_bytes(max_cols))
    }

    fn slab_bytes(&self, spec: CacheSpec, count: usize) -> u64 {
        Region::footprint(count * self.saved_page_bytes(spec))
    }

    fn overhead_bytes(&self, spec: CacheSpec) -> u64 {
        let scratch = match spec {
            CacheSpec::Attention(shape) => attention::scratch_bytes(shape),
            CacheSpec::Entries(shape) => {
                shape.attention().map_or(0, attention::scratch_bytes)
                    + entries::scratch_bytes(shape)
            }
            CacheSpec::Recurrent(shape) => recurrent::state_bytes(shape) / shape.value_heads,
        };
        self.pool.threads() as u64 * Region::footprint(THREAD_BYTES + scratch)
            + Arena::OVERHEAD_BYTES
    }

    fn upload(&self, values: &[f32], cols: usize, out: &mut Rows) {
        out.reshape(values.len() / cols, cols).copy_from_slice(values);
    }

    fn download<'a>(&self, rows: &'a mut Rows) -> Result<&'a [f32]> {
        Ok(rows.values())
    }

    fn fence(&self, _buffer: &Region) -> Result<()> {
        Ok(())
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        with_simd!(s = self.isa, rowwise::rms_norm(s, &self.pool, x, weight, eps, out));
    }

    fn center(&self, x: &mut Rows) {
        with_simd!(s = self.isa, rowwise::center(s, &self.pool, x));
    }

    fn prepare(&self, x: &Rows, ty: WeightType, out: &mut Operand) {
        out.prepare(self.isa, &self.pool, x, ty);
    }

    fn product(&self, x: &Operand, band: Band<'_, Region>, out_cols: usize, out: &mut Rows) {
        product::multiply(self.isa, &self.pool, x, band, out_cols, out);
    }

    fn head_product(&self, x: &Rows, band: Band<'_, Region>, map: HeadProduct, out: &mut Rows) {
        with_simd!(s = self.isa, heads::multiply(s, &self.pool, x, band, map, out));
    }

    fn copy_heads(&self, x: &Rows, from: HeadPart, to: HeadPart, out: &mut Rows) {
        with_simd!(s = self.isa, rowwise::copy_heads(s, &self.pool, x, from, to, out));
    }

    fn rope(&self, x: &mut Rows, angles: &Rows, head_dim: usize, pairing: RopePairing) {
        with_simd!(s = self.isa, rowwise::rope(s, &self.pool, x, angles, head_dim, pairing));
    }

    fn store(
        &self,
        shape: AttentionShape,
        kv: [&Rows; 2],
        sequences: &mut [(&Segment, usize, &mut [Page])],
    ) {
        with_simd!(s = self.isa, attention::store(s, &self.pool, shape, kv, sequences));
    }

    fn attend(
        &self,
        shape: AttentionShape,
        q: &Rows,
        sinks: Option<&Rows>,
        spans: &[Span<'_, Self>],
        state: &mut Rows,
        out: &mut Rows,
    ) {
        with_simd!(
            s = self.isa,
            attention::attend(s, &self.pool, shape, (q, sinks), spans, state, out)
        );
    }

    fn move_slots(&self, shape: AttentionShape, pages: &mut [Page], moves: &[(usize, usize)]) {
        attention::move_slots(&self.pool, shape, pages, moves);
    }

    fn write_entries(
        &self,
        shape: EntryShape,
        parts: &[&Rows],
        writes: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        entries::write(&self.pool, shape, parts, writes, pages);
    }

    fn copy_entries(
        &self,
        shape: EntryShape,
        from: Option<&[Page]>,
        moves: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        entries::copy(shape, from, moves, pages);
    }

    fn gather_entries(&self, shape: EntryShape, gathers: &mut [Gather<'_, Self>]) {
        with_simd!(s = self.isa, attention::gather(s, &self.pool, shape, gathers));
    }

    fn score_entries(
        &self,
        shape: EntryShape,
        queries: (&Rows, Option<&Rows>),
        rows: Range<usize>,
        keys: &[EntryRef<'_, Self>],
        out: &mut Rows,
    ) {
        with_simd!(s = self.isa, entries::score(s, &self.pool, shape, queries, rows, keys, out));
    }

    fn pool_entries(
        &self,
        shape: PoolShape,
        bias: Option<&Rows>,
        pools: &[(usize, &[EntryRef<'_, Self>])],
        out: (usize, &mut Rows),
    ) {
        with_simd!(s = self.isa, entries::pool(s, &self.pool, shape, bias, pools, out));
    }

    fn delta_rule(
        &self,
        shape: DeltaShape,
        parameters: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        with_simd!(
            s = self.isa,
            recurrent::delta_rule(s, &self.pool, shape, parameters, sequences, out)
        );
    }

    fn convolve(
        &self,
        shape: ConvolutionShape,
        weights: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        with_simd!(
            s = self.isa,
            convolution::convolve(s, &self.pool, shape, weights, sequences, out)
        );
    }

    fn weigh_streams(&self, x: &Rows, streams: usize, how: Weighing, out: &mut Rows) {
        with_simd!(s = self.isa, stream_weights::weigh(s, &self.pool, x, streams, how, out));
    }

    fn saved_page_bytes(&self, spec: CacheSpec) -> usize {
        match spec {
            CacheSpec::Attention(shape) => attention::page_bytes(shape),
            CacheSpec::Entries(shape) => shape.page_bytes(),
            CacheSpec::Recurrent(shape) => recurrent::state_bytes(shape),
        }
    }

    fn save_page(&self, page: &Page, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(page.bytes());
        Ok(())
    }

    fn load_page(&self, saved: &[u8], page: &mut Page) -> Result<()> {
        page.bytes_mut().copy_from_slice(saved);
        Ok(())
    }

    fn copy_page(&self, from: &Page, to: &mut Page) {
        to.bytes_mut().copy_from_slice(from.bytes());
    }

    fn gate(&self, x: &mut Rows, activation: Activation, up: Option<&Rows>) {
        with_simd!(s = self.isa, rowwise::gate(s, &self.pool, x, activation, up));
    }

    fn sinkhorn(&self, x: &mut Rows, shape: Sinkhorn, parameters: [&Rows; 2]) {
        with_simd!(s = self.isa, streams::sinkhorn(s, &self.pool, x, shape, parameters));
    }

    fn sum_streams(&self, x: &Rows, streams: usize, weights: Option<&Rows>, out: &mut Rows) {
        with_simd!(s = self.isa, streams::sum(s, &self.pool, x, streams, weights, out));
    }

    fn add_to_streams(&self, x: &mut Rows, y: &Rows, weights: &Rows, update: StreamUpdate) {
        with_simd!(s = self.isa, streams::add(s, &self.pool, x, y, weights, update));
    }

    fn add(&self, x: &mut Rows, y: &Rows) {
        with_simd!(s = self.isa, rowwise::add(s, &self.pool, x, y));
    }

    fn scatter_add(&self, x: &mut Rows, y: &Rows, rows: &[usize], weights: &[f32]) {
        with_simd!(s = self.isa, rowwise::scatter_add(s, &self.pool, x, y, rows, weights));
    }

    fn copy_rows(&self, x: &Rows, first: usize, (rows, out): (usize, &mut Rows)) {
        let values = x.values();
        out.reshape(rows, x.cols)[first * x.cols..][..values.len()].copy_from_slice(values);
    }

    fn gather(&self, x: &Rows, rows: &[usize], out: &mut Rows) {
        with_simd!(s = self.isa, rowwise::gather(s, &self.pool, x, rows, out));
    }
}
