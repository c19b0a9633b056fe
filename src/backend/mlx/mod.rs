//! The MLX backend: our own Metal kernels, which MLX compiles and launches, over our own memory.
//! `docs/mlx.md` explains its launches, its memory and its arithmetic.

mod attention;
mod check;
mod copy;
mod counts;
mod decoder;
mod device;
mod dispatch;
mod entries;
mod error;
mod kernel;
mod launch;
mod memory;
mod pool;
mod product;
mod queue;
mod recurrent;
mod rows;
mod streams;
#[cfg(test)]
mod tests;
mod walks;
mod weights;

use std::cell::{Cell, Ref, RefCell};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use attention::page::Layout;
pub use counts::{Counts, Launches};
pub use device::relax_gpu_watchdog;
use device::{Device, Tuning};
use kernel::Kernel;
use launch::Launch;
use memory::{Buffer, Memory};
use pool::{Page, Pool};
use queue::{Progress, Queue};
use rows::Rows;

use super::conformance::{Operations, Random};
use super::{
    Activation, AttentionShape, Backend, Band, CacheSpec, ConvolutionShape, DeltaShape,
    EntryPurpose, EntryRef, EntryShape, Gather, HeadPart, HeadProduct, KvType, PoolShape,
    Recurrence, Segment, Sinkhorn, Span, StreamUpdate, Weighing,
};
use queuellm_base::error::Result;
use queuellm_base::memory::{Region, system};
use queuellm_formats::{RopePairing, WeightType};

/// Goes up whenever any output changes by a bit, so that stored state is not reused across it.
const KERNEL_VERSION: u32 = 2;

pub struct Mlx {
    device: Device,
    tuning: Tuning,
    /// The tuning's, but for a moment in the check at the start.
    busy_groups: Cell<usize>,
    progress: Arc<Progress>,
    queue: Queue,
    pool: Pool,
    scratch: RefCell<Option<Memory>>,
    tables: RefCell<weights::Tables>,
    /// Set if launches are only counted. Results are then drawn from the generator.
    counting: Option<RefCell<(Counts, Random)>>,
}

impl Mlx {
    /// Computes on Metal, or on Linux in the emulator. An [`Error::Input`](queuellm_base::error::Error)
    /// says why this machine cannot.
    pub fn open() -> Result<Self> {
        Self::open_with(false)
    }

    /// With `wires_memory`, Metal keeps our buffers wired between passes. That is faster for a model
    /// that fits in memory, but has been reported to panic macOS when buffers come and go.
    pub fn open_with(wires_memory: bool) -> Result<Self> {
        let device = Device::open()?;
        device.configure(wires_memory)?;
        let tuning = device.tuning();
        Self::new(device, tuning)
    }

    /// One that counts the launches that Metal would get, and runs none. Its results are noise, so that
    /// routers choose every expert.
    pub fn counting() -> Result<Self> {
        let counting = Some(RefCell::new((Counts::default(), Random::new(0))));
        Ok(Self { counting, ..Self::new(Device::open()?, Tuning::METAL)? })
    }

    /// What has been counted since the last call.
    pub fn take_counts(&self) -> Counts {
        self.counting.as_ref().map(|it| std::mem::take(&mut it.borrow_mut().0)).unwrap_or_default()
    }

    fn new(device: Device, tuning: Tuning) -> Result<Self> {
        let progress = Arc::default();
        Ok(Self {
            queue: Queue::new(&progress, tuning.window_bytes, device.most_buffers())?,
            pool: Pool::new(&progress, tuning.slack_bytes),
            device,
            tuning,
            busy_groups: tuning.busy_groups.into(),
            progress,
            scratch: RefCell::default(),
            tables: RefCell::default(),
            counting: None,
        })
    }

    /// The device, as a bug report should name it.
    pub fn describe(&self) -> &str {
        &self.device.name
    }

    fn launch(&self, kernel: impl Into<Kernel>) -> Launch {
        Launch::new(kernel.into(), self.counting.is_some() || !self.device.is_metal)
    }

    /// A failure shows at the next fence or download.
    fn submit(&self, mut launch: Launch, groups: [usize; 3], threads: usize) {
        (launch.groups, launch.threads) = (groups, threads);
        match &self.counting {
            _ if groups.contains(&0) => {}
            Some(counting) => counting.borrow_mut().0.add(&launch),
            None => self.queue.submit(launch),
        }
    }

    /// So does one on the host.
    fn note(&self, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| self.progress.fail(error));
    }

    /// Memory that keeps nothing from one operation to the next.
    fn scratch(&self, least_bytes: usize) -> Result<Ref<'_, Memory>> {
        if self.scratch.borrow().as_ref().is_none_or(|scratch| scratch.all().len < least_bytes) {
            self.scratch.take();
            let len = least_bytes.max(self.tuning.scratch_bytes);
            self.scratch.replace(Some(Memory::new(len, &self.progress)?));
        }
        Ok(Ref::map(self.scratch.borrow(), |scratch| scratch.as_ref().expect("it was just made")))
    }
}

impl Backend for Mlx {
    type Buffer = Buffer;
    type Rows = Rows;
    /// A copy, since a product may go to the rows that it comes from.
    type Operand = Rows;
    type Page = Page;

    const NAME: &str = "mlx";
    const BAND_BYTES: usize = 32 << 20;
    const TILE_ROWS: usize = 1024;
    const GROUP_ROWS: usize = 512;
    /// The objects by which we, MLX and Metal know a buffer.
    const BUFFER_PADDING: u64 = 1 << 10;
    /// In a transposed product by heads, a band's rows are summed eight at a time from its first.
    const BANDS_DECIDE_BITS: bool = true;

    fn numerics_id(&self, kv_type: KvType) -> String {
        format!("mlx-{}-kv{}-v{KERNEL_VERSION}", self.device.identity, kv_type.name())
    }

    fn default_budget(&self) -> u64 {
        system::default_budget().min(self.device.most_bytes())
    }

    fn usable_budget(&self, given: u64) -> u64 {
        self.device.warning_for(given).inspect(|warning| tracing::warn!("{warning}"));
        given.min(self.device.most_bytes())
    }

    fn check_variants(&self, model: &Operations) {
        self.compare_variants(model);
    }

    fn finish(&self) -> Result<Duration> {
        self.progress.drain().map(|()| self.progress.take_busy())
    }

    fn buffer_allocator(&self) -> Box<dyn Fn(usize) -> Result<Buffer> + Send + Sync> {
        let progress = Arc::clone(&self.progress);
        Box::new(move |len| Memory::new(len, &progress).map(Buffer))
    }

    fn new_rows(&self, capacity: usize) -> Result<Rows> {
        Ok(Rows { memory: Memory::new(4 * capacity, &self.progress)?, rows: 0, cols: 0 })
    }

    fn new_operand(&self, max_rows: usize, max_cols: usize) -> Result<Rows> {
        self.new_rows(max_rows * max_cols)
    }

    fn new_pages(&self, spec: CacheSpec, count: usize) -> Result<Vec<Page>> {
        self.pool.pages(spec, count, self.saved_page_bytes(spec))
    }

    fn rows_bytes(&self, capacity: usize) -> u64 {
        Region::footprint(4 * capacity) + Self::BUFFER_PADDING
    }

    fn operand_bytes(&self, max_rows: usize, max_cols: usize) -> u64 {
        self.rows_bytes(max_rows * max_cols)
    }

    fn slab_bytes(&self, spec: CacheSpec, count: usize) -> u64 {
        Region::footprint(count * self.saved_page_bytes(spec)) + Self::BUFFER_PADDING
    }

    fn overhead_bytes(&self, spec: CacheSpec) -> u64 {
        // A long branch of a recurrent layer takes a spare page.
        let (least_scratch, spare) = match spec {
            CacheSpec::Attention(shape) => (attention::least_scratch_bytes(shape), 0),
            CacheSpec::Entries(shape) if shape.purpose == EntryPurpose::Staged => {
                (shape.window.unwrap_or(0) * shape.entry_bytes(), 0)
            }
            CacheSpec::Entries(_) => (0, 0),
            CacheSpec::Recurrent(shape) => {
                (recurrent::least_scratch_bytes(shape), recurrent::state_bytes(shape))
            }
        };
        let Tuning { slack_bytes, scratch_bytes, window_bytes, growth_bytes, .. } = self.tuning;
        let own = slack_bytes + scratch_bytes.max(least_scratch) + spare;
        Region::footprint(own) + (window_bytes + growth_bytes) as u64
    }

    fn upload(&self, values: &[f32], cols: usize, out: &mut Rows) {
        out.reshape(values.len() / cols, cols);
        out.values().copy_from_slice(values);
    }

    fn download<'a>(&self, rows: &'a mut Rows) -> Result<&'a [f32]> {
        self.progress.drain()?;
        let values = rows.values();
        if let Some(counting) = &self.counting {
            values.copy_from_slice(&counting.borrow_mut().1.floats(values.len()));
        }
        Ok(values)
    }

    /// It need not wait: whoever changes or drops a buffer does.
    fn fence(&self, _buffer: &Buffer) -> Result<()> {
        self.progress.health()
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        self.normalize(x, weight, eps, out);
    }

    fn center(&self, x: &mut Rows) {
        self.subtract_means(x);
    }

    fn prepare(&self, x: &Rows, _ty: WeightType, out: &mut Rows) {
        self.copy_into(x, 0, x.rows, out);
    }

    fn product(&self, x: &Rows, band: Band<'_, Buffer>, out_cols: usize, out: &mut Rows) {
        self.product_of_rows((x, 0..x.rows), band, out_cols, out);
    }

    fn product_of_rows(
        &self,
        x: (&Rows, Range<usize>),
        band: Band<'_, Buffer>,
        out_cols: usize,
        out: &mut Rows,
    ) {
        let (from, all) = (HeadPart::whole(x.0.cols), HeadPart::whole(out_cols));
        let one_head = HeadProduct { from, weights: all, to: all, transposed: false };
        self.note(self.multiply(x, &band, one_head, out));
    }

    fn head_product(&self, x: &Rows, band: Band<'_, Buffer>, map: HeadProduct, out: &mut Rows) {
        self.note(self.multiply((x, 0..x.rows), &band, map, out));
    }

    fn copy_heads(&self, x: &Rows, from: HeadPart, to: HeadPart, out: &mut Rows) {
        self.copy_parts(x, [from, to], out);
    }

    fn rope(&self, x: &mut Rows, angles: &Rows, head_dim: usize, pairing: RopePairing) {
        self.rotate(x, angles, head_dim, pairing);
    }

    fn store(
        &self,
        shape: AttentionShape,
        kv: [&Rows; 2],
        sequences: &mut [(&Segment, usize, &mut [Page])],
    ) {
        self.store_rows(shape, kv, sequences);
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
        self.note(self.attend_spans(shape, q, sinks, spans, [state, out]));
    }

    fn move_slots(&self, shape: AttentionShape, pages: &mut [Page], moves: &[(usize, usize)]) {
        self.copy_slots(shape, pages, moves);
    }

    fn write_entries(
        &self,
        shape: EntryShape,
        parts: &[&Rows],
        writes: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        self.write(shape, parts, writes, pages);
    }

    fn copy_entries(
        &self,
        shape: EntryShape,
        from: Option<&[Page]>,
        moves: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        self.move_entries(shape, from, moves, pages);
    }

    fn gather_entries(&self, shape: EntryShape, gathers: &mut [Gather<'_, Self>]) {
        self.gather_into_slots(shape, gathers);
    }

    fn score_entries(
        &self,
        shape: EntryShape,
        queries: (&Rows, Option<&Rows>),
        rows: Range<usize>,
        keys: &[EntryRef<'_, Self>],
        out: &mut Rows,
    ) {
        self.score(shape, queries, rows, keys, out);
    }

    fn pool_entries(
        &self,
        shape: PoolShape,
        bias: Option<&Rows>,
        pools: &[(usize, &[EntryRef<'_, Self>])],
        out: (usize, &mut Rows),
    ) {
        self.note(self.pool_all(shape, bias, pools, out));
    }

    fn delta_rule(
        &self,
        shape: DeltaShape,
        parameters: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        self.note(self.walk_delta_rule(shape, parameters, sequences, out));
    }

    fn convolve(
        &self,
        shape: ConvolutionShape,
        weights: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        self.note(self.convolve_walks(shape, weights, sequences, out));
    }

    fn weigh_streams(&self, x: &Rows, streams: usize, how: Weighing, out: &mut Rows) {
        self.weigh(x, streams, how, out);
    }

    fn saved_page_bytes(&self, spec: CacheSpec) -> usize {
        match spec {
            CacheSpec::Attention(shape) => Layout::new(shape).page_bytes(),
            CacheSpec::Entries(shape) => shape.page_bytes(),
            CacheSpec::Recurrent(shape) => recurrent::state_bytes(shape),
        }
    }

    fn save_page(&self, page: &Page, out: &mut [u8]) -> Result<()> {
        self.progress.drain()?;
        out.copy_from_slice(self.pool.lock().bytes(page));
        Ok(())
    }

    fn load_page(&self, saved: &[u8], page: &mut Page) -> Result<()> {
        self.pool.lock().bytes(page).copy_from_slice(saved);
        self.progress.health()
    }

    fn copy_page(&self, from: &Page, to: &mut Page) {
        let pool = self.pool.lock();
        self.copy(pool.view(from), pool.view(to));
    }

    fn gate(&self, x: &mut Rows, activation: Activation, up: Option<&Rows>) {
        self.activate(x, activation, up);
    }

    fn sinkhorn(&self, x: &mut Rows, shape: Sinkhorn, parameters: [&Rows; 2]) {
        self.balance(x, shape, parameters);
    }

    fn sum_streams(&self, x: &Rows, streams: usize, weights: Option<&Rows>, out: &mut Rows) {
        self.sum(x, streams, weights, out);
    }

    fn add_to_streams(&self, x: &mut Rows, y: &Rows, weights: &Rows, update: StreamUpdate) {
        self.mix(x, [y, weights], update);
    }

    fn add(&self, x: &mut Rows, y: &Rows) {
        self.add_all(x, y);
    }

    fn scatter_add(&self, x: &mut Rows, y: &Rows, rows: &[usize], weights: &[f32]) {
        self.add_to_rows(x, y, rows, weights);
    }

    fn copy_rows(&self, x: &Rows, first: usize, (rows, out): (usize, &mut Rows)) {
        self.copy_into(x, first, rows, out);
    }

    fn gather(&self, x: &Rows, rows: &[usize], out: &mut Rows) {
        self.pick_rows(x, rows, out);
    }
}
