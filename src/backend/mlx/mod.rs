//! The MLX backend. `docs/mlx.md` explains its path for weights, its memory and its arithmetic.

mod attention;
mod buffer;
mod convolution;
mod decoder;
mod device;
mod entries;
mod error;
mod gguf;
mod ops;
mod product;
mod queue;
mod recurrent;
mod rows;
mod stream_weights;
mod streams;
#[cfg(test)]
mod tests;
mod weights;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use attention::Grid;
use attention::page::{self, Page};
use buffer::Buffer;
use device::Device;
use product::Operand;
use queue::{Progress, Queue, WINDOW_STEPS};
use rows::Rows;

use super::{
    Activation, AttentionShape, Backend, Band, CacheSpec, ConvolutionShape, DeltaShape, EntryRef,
    EntryShape, Gather, HeadPart, HeadProduct, KvType, PageRef, PoolShape, Recurrence, Segment,
    Sinkhorn, Span, StreamUpdate, Weighing,
};
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::memory::{MIB, Region, system};
use queuellm_formats::{RopePairing, WeightType};

/// Goes up whenever any output changes by a bit, so that stored state is not reused across it.
const KERNEL_VERSION: u32 = 1;

/// The sizes in which work is given to a device. They decide the bits.
#[derive(Clone, Copy)]
struct Tiling {
    /// The rows of every product.
    rows: usize,
    /// The queries that share a head of keys in a tile of attention, and the most tiles in a call.
    queries: usize,
    most_units: usize,
    /// What unpacking a slab of weights, or a call of attention, may allocate.
    step_bytes: usize,
    /// What a product may allocate when MLX splits its sums.
    partial_sums_bytes: usize,
    /// The freed memory that MLX may keep.
    cache_bytes: usize,
    /// How much the driver's or the allocator's own memory may grow after the start.
    growth_bytes: u64,
}

impl Tiling {
    /// The rows are a tile of Metal's matrix kernels. A new buffer is costly there, hence the cache.
    const METAL: Self = Self {
        rows: 32,
        queries: 64,
        most_units: 16,
        step_bytes: 64 << 20,
        partial_sums_bytes: 4 << 20,
        cache_bytes: 128 << 20,
        growth_bytes: 64 * MIB,
    };
    /// There every row of padding costs its full time.
    const CPU: Self = Self {
        rows: 2,
        queries: 4,
        most_units: 4,
        step_bytes: 2 << 20,
        partial_sums_bytes: 0,
        cache_bytes: 0,
        growth_bytes: 4 * MIB,
    };
}

pub struct Mlx {
    device: Device,
    tiling: Tiling,
    queue: RefCell<Queue>,
    progress: Arc<Progress>,
}

impl Mlx {
    /// Computes on Metal, or on Linux on MLX's CPU device, for the calling thread. An
    /// [`Error::Input`] says why this machine cannot.
    pub fn open() -> Result<Self> {
        let device = Device::open()?;
        let tiling = if device.is_metal { Tiling::METAL } else { Tiling::CPU };
        Ok(Self::new(device, tiling)?)
    }

    fn new(device: Device, tiling: Tiling) -> error::Result<Self> {
        mlx_rs::memory::set_cache_limit(tiling.cache_bytes)?;
        if let Some(bytes) = device.working_set {
            // Otherwise Metal may have to wire the weights again in each pass.
            mlx_rs::memory::set_wired_limit(bytes as usize)?;
        }
        let progress = Arc::default();
        Ok(Self {
            device,
            tiling,
            queue: Queue::new(&progress, tiling.step_bytes)?.into(),
            progress,
        })
    }

    /// The device, as a bug report should name it.
    pub fn describe(&self) -> &str {
        &self.device.name
    }

    /// Does nothing once anything has failed.
    fn attempt(&self, work: impl FnOnce(&mut Queue) -> error::Result<()>) -> Result<()> {
        self.progress.health()?;
        let outcome = work(&mut self.queue.borrow_mut()).map_err(Error::from);
        outcome.inspect_err(|error| self.progress.fail(error.clone()))
    }

    /// A failure shows at the next fence or download.
    fn queue(&self, work: impl FnOnce(&mut Queue) -> error::Result<()>) {
        let _ = self.attempt(work);
    }

    /// Starts work that reads buffers at once, since whoever refills one will wait for it.
    fn start_reading<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        work: impl FnOnce(&mut Queue) -> error::Result<()>,
    ) {
        self.queue(work);
        for buffer in buffers {
            self.queue(|queue| queue.send().map(drop));
            buffer.hold_for(self.queue.borrow().sent());
        }
    }
}

/// What an array may take: MLX's cache hands out buffers that are up to a page too large.
fn footprint(len: usize) -> u64 {
    Region::footprint(len) + Region::footprint(1)
}

impl Backend for Mlx {
    type Buffer = Buffer;
    type Rows = Rows;
    type Operand = Operand;
    type Page = Page;

    const NAME: &str = "mlx";
    const BAND_BYTES: usize = if cfg!(target_os = "macos") { 32 << 20 } else { 4 << 20 };
    const TILE_ROWS: usize = 1024;
    const BUFFER_PADDING: u64 = Buffer::PADDING;
    const BANDS_DECIDE_BITS: bool = true;

    fn numerics_id(&self, kv_type: KvType) -> String {
        format!("mlx-{}-kv{}-v{KERNEL_VERSION}", self.device.identity, kv_type.name())
    }

    fn default_budget(&self) -> u64 {
        system::default_budget().min(self.device.working_set.unwrap_or(u64::MAX))
    }

    fn finish(&self) -> Result<Duration> {
        self.attempt(Queue::drain).map(|()| self.progress.take_busy())
    }

    fn buffer_allocator(&self) -> Box<dyn Fn(usize) -> Result<Buffer> + Send + Sync> {
        let progress = Arc::clone(&self.progress);
        Box::new(move |len| Ok(Buffer::new(len, &progress)?))
    }

    fn new_rows(&self, capacity: usize) -> Result<Rows> {
        Ok(Rows::new(capacity))
    }

    fn new_operand(&self, _max_rows: usize, _max_cols: usize) -> Result<Operand> {
        Ok(Operand::default())
    }

    /// An array is replaced whenever it is written to, so pages cannot share one.
    fn new_pages(&self, spec: CacheSpec, count: usize) -> Result<Vec<Page>> {
        let new = |_| match spec {
            CacheSpec::Entries(shape) => Ok(entries::page_of(&vec![0; shape.page_bytes()])),
            _ => Ok(Page::new(self.saved_page_bytes(spec))?),
        };
        (0..count).map(new).collect()
    }

    fn rows_bytes(&self, capacity: usize) -> u64 {
        rows::COPIES as u64 * footprint(4 * capacity)
    }

    /// Its tiles keep their rows alive after those are replaced.
    fn operand_bytes(&self, max_rows: usize, max_cols: usize) -> u64 {
        footprint(4 * max_rows * max_cols) + footprint(4 * self.tiling.rows * max_cols)
    }

    fn slab_bytes(&self, spec: CacheSpec, count: usize) -> u64 {
        count as u64 * footprint(self.saved_page_bytes(spec))
    }

    /// The window, a step whose results outlast it, and the cache, which may take a step too many.
    fn overhead_bytes(&self, spec: CacheSpec) -> u64 {
        let Tiling { step_bytes, cache_bytes, growth_bytes, .. } = self.tiling;
        let step = step_bytes.max(match spec {
            CacheSpec::Attention(shape) => Grid::new(shape, self.tiling).call_bytes(),
            CacheSpec::Entries(shape) => {
                shape.attention().map_or(0, |shape| Grid::new(shape, self.tiling).call_bytes())
            }
            CacheSpec::Recurrent(shape) => recurrent::step_bytes(shape),
        });
        ((WINDOW_STEPS + 1) * step + cache_bytes + cache_bytes.min(step)) as u64 + growth_bytes
    }

    fn upload(&self, values: &[f32], cols: usize, out: &mut Rows) {
        self.queue(|queue| out.upload(queue, values, cols));
    }

    fn download<'a>(&self, rows: &'a mut Rows) -> Result<&'a [f32]> {
        self.attempt(Queue::drain)?;
        match rows.bytes() {
            0 => Ok(&[]),
            _ => rows.values.try_as_slice().map_err(|cause| failed!("MLX failed: {cause}")),
        }
    }

    /// It need not wait: whoever changes or drops a buffer does.
    fn fence(&self, _buffer: &Buffer) -> Result<()> {
        Ok(self.progress.health()?)
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        self.queue(|queue| out.normalize(queue, [x, weight], eps));
    }

    fn center(&self, x: &mut Rows) {
        self.queue(|queue| x.center(queue));
    }

    fn prepare(&self, x: &Rows, _ty: WeightType, out: &mut Operand) {
        self.queue(|queue| out.prepare(queue, self.tiling, x));
    }

    fn product(&self, x: &Operand, band: Band<'_, Buffer>, out_cols: usize, out: &mut Rows) {
        self.start_reading([band.buffer], |queue| {
            product::multiply(queue, self.tiling, x, &band, out_cols, out)
        });
    }

    fn head_product(&self, x: &Rows, band: Band<'_, Buffer>, map: HeadProduct, out: &mut Rows) {
        self.start_reading([band.buffer], |queue| {
            product::multiply_heads(queue, self.tiling, x, &band, map, out)
        });
    }

    fn copy_heads(&self, x: &Rows, from: HeadPart, to: HeadPart, out: &mut Rows) {
        self.queue(|queue| out.copy_heads(queue, x, [from, to]));
    }

    fn rope(&self, x: &mut Rows, angles: &Rows, head_dim: usize, pairing: RopePairing) {
        self.queue(|queue| x.rotate(queue, angles, head_dim, pairing));
    }

    fn store(
        &self,
        shape: AttentionShape,
        kv: [&Rows; 2],
        sequences: &mut [(&Segment, usize, &mut [Page])],
    ) {
        self.queue(|queue| page::store(queue, self.tiling, shape, kv, sequences));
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
        let buffers = spans.iter().flat_map(|span| span.pages).filter_map(|page| match *page {
            PageRef::Read { buffer, .. } => Some(buffer),
            PageRef::Held(_) => None,
        });
        let grid = Grid::new(shape, self.tiling);
        self.start_reading(buffers, |queue| grid.attend(queue, q, sinks, spans, [state, out]));
    }

    fn move_slots(&self, _shape: AttentionShape, pages: &mut [Page], moves: &[(usize, usize)]) {
        self.queue(|queue| page::move_slots(queue, pages, moves));
    }

    fn write_entries(
        &self,
        shape: EntryShape,
        parts: &[&Rows],
        writes: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        self.queue(|queue| entries::write(queue, shape, parts, writes, pages));
    }

    fn copy_entries(
        &self,
        shape: EntryShape,
        from: Option<&[Page]>,
        moves: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        self.queue(|queue| entries::copy(queue, shape, from, moves, pages));
    }

    fn gather_entries(&self, shape: EntryShape, gathers: &mut [Gather<'_, Self>]) {
        self.queue(|queue| entries::gather(queue, shape, gathers));
    }

    fn score_entries(
        &self,
        shape: EntryShape,
        queries: (&Rows, Option<&Rows>),
        rows: Range<usize>,
        keys: &[EntryRef<'_, Self>],
        out: &mut Rows,
    ) {
        self.queue(|queue| entries::score(queue, shape, queries, rows, keys, out));
    }

    fn pool_entries(
        &self,
        shape: PoolShape,
        bias: Option<&Rows>,
        pools: &[(usize, &[EntryRef<'_, Self>])],
        out: (usize, &mut Rows),
    ) {
        self.queue(|queue| entries::pool(queue, shape, bias, pools, out));
    }

    fn delta_rule(
        &self,
        shape: DeltaShape,
        parameters: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        self.queue(|queue| recurrent::delta_rule(queue, shape, parameters, sequences, out));
    }

    fn convolve(
        &self,
        shape: ConvolutionShape,
        weights: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        self.queue(|queue| convolution::convolve(queue, shape, weights, sequences, out));
    }

    fn weigh_streams(&self, x: &Rows, streams: usize, how: Weighing, out: &mut Rows) {
        self.queue(|queue| out.weigh_streams(queue, x, streams, how));
    }

    fn saved_page_bytes(&self, spec: CacheSpec) -> usize {
        match spec {
            CacheSpec::Attention(shape) => Page::len(shape),
            CacheSpec::Entries(shape) => shape.page_bytes(),
            CacheSpec::Recurrent(shape) => recurrent::state_bytes(shape),
        }
    }

    fn save_page(&self, page: &Page, out: &mut [u8]) -> Result<()> {
        self.attempt(|queue| page.save(queue, out))
    }

    fn load_page(&self, saved: &[u8], page: &mut Page) -> Result<()> {
        self.attempt(|queue| page.load(queue, saved))
    }

    fn copy_page(&self, from: &Page, to: &mut Page) {
        to.0 = from.0.clone();
    }

    fn gate(&self, x: &mut Rows, activation: Activation, up: Option<&Rows>) {
        self.queue(|queue| x.gate(queue, activation, up));
    }

    fn sinkhorn(&self, x: &mut Rows, shape: Sinkhorn, parameters: [&Rows; 2]) {
        self.queue(|queue| streams::sinkhorn(queue, x, shape, parameters));
    }

    fn sum_streams(&self, x: &Rows, streams: usize, weights: Option<&Rows>, out: &mut Rows) {
        self.queue(|queue| streams::sum(queue, x, streams, weights, out));
    }

    fn add_to_streams(&self, x: &mut Rows, y: &Rows, weights: &Rows, update: StreamUpdate) {
        self.queue(|queue| streams::add(queue, x, y, weights, update));
    }

    fn add(&self, x: &mut Rows, y: &Rows) {
        self.queue(|queue| x.add(queue, y));
    }

    fn scatter_add(&self, x: &mut Rows, y: &Rows, rows: &[usize], weights: &[f32]) {
        self.queue(|queue| x.scatter_add(queue, y, rows, weights));
    }

    fn copy_rows(&self, x: &Rows, first: usize, (rows, out): (usize, &mut Rows)) {
        self.queue(|queue| out.copy_rows(queue, x, first, rows));
    }

    fn gather(&self, x: &Rows, rows: &[usize], out: &mut Rows) {
        self.queue(|queue| out.gather(queue, x, rows));
    }
}
