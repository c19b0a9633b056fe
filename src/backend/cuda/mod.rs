//! The CUDA backend. `docs/cuda.md` explains its path for weights, its memory and its arithmetic.

mod attention;
mod buffer;
mod decoders;
mod device;
mod driver;
mod entries;
mod heads;
mod kernels;
mod launches;
mod pool;
mod product;
mod product_group;
mod recurrent;
mod ring;
mod rows;
mod rowwise;
mod slab;
mod staging;
mod stream_weights;
mod streams;
#[cfg(test)]
pub mod tests;
mod tiling;
mod variants;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use buffer::{Buffer, HostMemory, ResidentBand};
use device::{Device, Memory, Scratch};
use driver::Context;
use kernels::{Kernels, PTX};
use pool::Pool;
use product::Operand;
use ring::DeviceRing;
use rows::Rows;
use slab::Page;
use staging::Staging;

use super::conformance::Operations;
use super::{
    Activation, AttentionShape, Backend, Band, CacheSpec, ConvolutionShape, DeltaShape, EntryRef,
    EntryShape, Gather, HeadPart, HeadProduct, KvType, PoolShape, Recurrence, Segment, Sinkhorn,
    Span, StreamUpdate, Weighing,
};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::{Arena, Bytes, GIB, MIB, system};
use queuellm_formats::{RopePairing, WeightType};
use queuellm_io::DeviceMemory;

/// Goes up whenever any output changes by a bit, so that stored state is not reused across it.
const KERNEL_VERSION: u32 = 2;
/// Large enough that a copy and a launch cost nothing beside it, and that it fills a large GPU.
const BAND_BYTES: usize = 32 << 20;
/// What the default budget leaves to the driver and to a desktop.
const LEFT_FREE: u64 = 384 * MIB;
/// How much the driver's heap may grow after the start, when it was measured.
const DRIVER_GROWTH: u64 = 32 * MIB;
/// An allowance for the driver's context, where that is in the host's memory and yet not in the process's.
const CONTEXT_BYTES: u64 = 256 * MIB;

pub struct Cuda {
    kernels: Arc<Kernels>,
    pool: Arc<Pool>,
    ring: RefCell<DeviceRing>,
    staging: RefCell<Staging>,
    sums: RefCell<Scratch>,
    expanded: RefCell<Scratch>,
    decoders: RefCell<decoders::Decoders>,
    attention: RefCell<attention::Workspace>,
    device: Arc<Device>,
}

impl Cuda {
    /// The device memory that it needs for itself: the ring, kernels' scratch, tables, and what it recycles.
    pub const SCRATCH_BYTES: u64 =
        (ring::RING_BYTES + product::SCRATCH_BYTES + tiling::SCRATCH_BYTES) as u64
            + 2 * MIB
            + device::RECYCLED_BYTES
            + pool::SPARE_BYTES;

    /// Why this machine plainly has no GPU, if so.
    pub fn absence() -> Option<&'static str> {
        Context::absence()
    }

    /// Takes up to `budget` of the GPU's memory, and by default nearly all that is free. An
    /// [`Error::Input`](queuellm_base::error::Error) says why this machine has no GPU to use.
    pub fn open(budget: Option<u64>) -> Result<Self> {
        Self::open_within(None, budget)
    }

    /// The same, where a GPU that has no memory of its own takes its default share of `memory`.
    pub fn open_within(memory: Option<u64>, budget: Option<u64>) -> Result<Self> {
        let context = Context::open().map_err(|cause| bad_input!("{cause}"))?;
        let Context { ref name, capability, .. } = *context;
        let Some((_, ptx)) = PTX.iter().find(|&&(needed, _)| needed <= capability) else {
            let (major, minor) = (capability / 10, capability % 10);
            return Err(bad_input!(
                "{name} has compute capability {major}.{minor}, and 7.5 is needed"
            ));
        };
        let kernels = Arc::new(Kernels::load(&context, ptx)?);
        let budget = match (budget, context.free_bytes()?) {
            // What such a GPU calls free leaves out the page cache.
            _ if context.is_integrated => budget.unwrap_or_else(|| {
                let memory = memory.unwrap_or_else(system::default_budget);
                let share = memory - (memory / 4).max(GIB.min(memory / 2));
                share.saturating_sub(CONTEXT_BYTES) / MIB * MIB
            }),
            (None, free) => free - LEFT_FREE.min(free / 4),
            (Some(budget), free) if budget <= free => budget,
            (Some(budget), free) => {
                let (budget, free) = (Bytes(budget), Bytes(free));
                return Err(bad_input!(
                    "--gpu-memory is {budget}, but {name} has only {free} free"
                ));
            }
        };
        let device = Device::new(context, Arc::clone(&kernels), budget)?;
        Ok(Self {
            kernels,
            pool: Pool::new(&device),
            ring: DeviceRing::new(&device).into(),
            staging: Staging::new(&device)?.into(),
            sums: RefCell::default(),
            expanded: RefCell::default(),
            decoders: RefCell::default(),
            attention: attention::Workspace::new(&device.context).into(),
            device,
        })
    }

    /// The GPU, as a bug report should name it.
    pub fn describe(&self) -> String {
        let Context { ref name, capability, driver_version: version, .. } = *self.device.context;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let kind = if self.device.context.is_integrated { ", integrated" } else { "" };
        format!("{name} (sm_{capability}, CUDA {major}.{minor}{kind})")
    }

    /// A failure shows at the next fence or download.
    fn queue(&self, work: impl FnOnce() -> Result<()>) {
        let _ = self.device.attempt(work);
    }
}

impl Backend for Cuda {
    type Buffer = Buffer;
    type Rows = Rows;
    type Operand = Operand;
    type Page = Page;

    const NAME: &str = "cuda";
    const BAND_BYTES: usize = BAND_BYTES;
    const TILE_ROWS: usize = 4096;
    const GROUP_ROWS: usize = 512;
    const WEIGHT_ROUNDING: f64 = 1.0 / 1024.0;
    const ATTENTION_ROUNDING: f64 = 1.0 / 2048.0;

    fn numerics_id(&self, kv_type: KvType) -> String {
        let capability = self.device.context.capability;
        format!("cuda-sm{capability}-kv{}-v{KERNEL_VERSION}", kv_type.name())
    }

    fn device_memory(&self) -> Option<DeviceMemory<Buffer>> {
        let Device { context, ledger, .. } = &*self.device;
        Some(DeviceMemory {
            host_bytes: if context.is_integrated { ledger.limit() + CONTEXT_BYTES } else { 0 },
            ledger: Arc::clone(ledger),
            scratch_bytes: Self::SCRATCH_BYTES,
            footprint: ResidentBand::footprint,
            copy: ResidentBand::copy,
        })
    }

    fn check_variants(&self, model: &Operations) {
        self.compare_variants(model);
    }

    fn finish(&self) -> Result<Duration> {
        self.device.settle();
        self.device.attempt(|| self.ring.borrow_mut().take_busy())
    }

    fn buffer_allocator(&self) -> Box<dyn Fn(usize) -> Result<Buffer> + Send + Sync> {
        let (device, arena) = (Arc::clone(&self.device), Arena::default());
        Box::new(move |len| HostMemory::new(&device, arena.region(len)?).map(Buffer::Host))
    }

    fn new_rows(&self, capacity: usize) -> Result<Rows> {
        Rows::new(&self.device, capacity)
    }

    fn new_operand(&self, max_rows: usize, max_cols: usize) -> Result<Operand> {
        Operand::new(&self.device, max_rows, max_cols)
    }

    fn new_pages(&self, spec: CacheSpec, count: usize) -> Result<Vec<Page>> {
        let (head_dim, most) = (spec.attention().map_or(0, |it| it.head_dim), tiling::MAX_HEAD_DIM);
        if head_dim > most {
            return Err(bad_input!("head_dim is {head_dim}; the most is {most}"));
        }
        Page::slab(&self.pool, self.saved_page_bytes(spec), count)
    }

    fn rows_bytes(&self, capacity: usize) -> u64 {
        Memory::footprint(4 * capacity)
    }

    fn operand_bytes(&self, max_rows: usize, max_cols: usize) -> u64 {
        Memory::footprint(Operand::len(max_rows, max_cols))
    }

    fn slab_bytes(&self, spec: CacheSpec, count: usize) -> u64 {
        Page::slab_bytes(self.saved_page_bytes(spec), count)
    }

    fn overhead_bytes(&self, _spec: CacheSpec) -> u64 {
        staging::STAGING_BYTES + DRIVER_GROWTH + 3 * Arena::OVERHEAD_BYTES
    }

    fn upload(&self, values: &[f32], cols: usize, out: &mut Rows) {
        let to = out.reshape(values.len() / cols, cols);
        self.queue(|| self.staging.borrow_mut().send(values, f32::to_ne_bytes, to));
    }

    fn download<'a>(&self, rows: &'a mut Rows) -> Result<&'a [f32]> {
        rows.download(&self.device)
    }

    /// It need not wait: whoever changes or drops a buffer does.
    fn fence(&self, _buffer: &Buffer) -> Result<()> {
        self.device.health()
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        self.queue(|| self.normalize(x, weight, eps, out));
    }

    fn center(&self, x: &mut Rows) {
        self.queue(|| self.subtract_means(x));
    }

    fn prepare(&self, x: &Rows, _ty: WeightType, out: &mut Operand) {
        self.queue(|| self.prepare_operand(x, out));
    }

    fn product(&self, x: &Operand, band: Band<'_, Buffer>, out_cols: usize, out: &mut Rows) {
        self.product_of_rows((x, x.all_rows()), band, out_cols, out);
    }

    fn product_of_rows(
        &self,
        x: (&Operand, Range<usize>),
        band: Band<'_, Buffer>,
        out_cols: usize,
        out: &mut Rows,
    ) {
        self.queue(|| self.multiply(x, &band, out_cols, out));
    }

    fn head_product(&self, x: &Rows, band: Band<'_, Buffer>, map: HeadProduct, out: &mut Rows) {
        self.queue(|| self.multiply_heads(x, &band, map, out));
    }

    fn copy_heads(&self, x: &Rows, from: HeadPart, to: HeadPart, out: &mut Rows) {
        let out = out.reshape(x.rows, from.heads_in(x.cols) * to.stride);
        self.queue(|| self.copy_parts(x, [from, to], out));
    }

    fn rope(&self, x: &mut Rows, angles: &Rows, head_dim: usize, pairing: RopePairing) {
        self.queue(|| self.rotate(x, angles, head_dim, pairing));
    }

    fn store(
        &self,
        shape: AttentionShape,
        kv: [&Rows; 2],
        sequences: &mut [(&Segment, usize, &mut [Page])],
    ) {
        self.queue(|| self.store_slots(shape, kv, sequences));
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
        self.queue(|| self.attend_spans(shape, q, sinks, spans, [state, out]));
    }

    fn move_slots(&self, shape: AttentionShape, pages: &mut [Page], moves: &[(usize, usize)]) {
        self.queue(|| self.copy_slots(shape, pages, moves));
    }

    fn write_entries(
        &self,
        shape: EntryShape,
        parts: &[&Rows],
        writes: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        self.queue(|| self.encode_entries(shape, parts, writes, pages));
    }

    fn copy_entries(
        &self,
        shape: EntryShape,
        from: Option<&[Page]>,
        moves: &[(usize, usize)],
        pages: &mut [Page],
    ) {
        self.queue(|| self.move_entries(shape, from, moves, pages));
    }

    fn gather_entries(&self, shape: EntryShape, gathers: &mut [Gather<'_, Self>]) {
        self.queue(|| self.fill_slots(shape, gathers));
    }

    fn score_entries(
        &self,
        shape: EntryShape,
        queries: (&Rows, Option<&Rows>),
        rows: Range<usize>,
        keys: &[EntryRef<'_, Self>],
        out: &mut Rows,
    ) {
        self.queue(|| self.score_keys(shape, queries, rows, keys, out));
    }

    fn pool_entries(
        &self,
        shape: PoolShape,
        bias: Option<&Rows>,
        pools: &[(usize, &[EntryRef<'_, Self>])],
        out: (usize, &mut Rows),
    ) {
        self.queue(|| self.pool_inputs(shape, bias, pools, out));
    }

    fn delta_rule(
        &self,
        shape: DeltaShape,
        parameters: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        self.queue(|| self.recur(shape, parameters, sequences, out));
    }

    fn convolve(
        &self,
        shape: ConvolutionShape,
        weights: &Rows,
        sequences: &mut [Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) {
        self.queue(|| self.convolve_walks(shape, weights, sequences, out));
    }

    fn weigh_streams(&self, x: &Rows, streams: usize, how: Weighing, out: &mut Rows) {
        self.queue(|| self.weigh(x, streams, how, out));
    }

    fn saved_page_bytes(&self, spec: CacheSpec) -> usize {
        match spec {
            CacheSpec::Attention(shape) => attention::page_len(shape),
            CacheSpec::Entries(shape) => shape.page_bytes(),
            CacheSpec::Recurrent(shape) => recurrent::state_bytes(shape),
        }
    }

    fn save_page(&self, page: &Page, out: &mut [u8]) -> Result<()> {
        assert_eq!(out.len(), page.len);
        self.device.attempt(|| Ok(self.device.compute()?.read(page.address(), out)?))
    }

    fn load_page(&self, saved: &[u8], page: &mut Page) -> Result<()> {
        assert_eq!(saved.len(), page.len);
        self.device.attempt(|| Ok(self.device.compute()?.write(saved, page.address())?))
    }

    fn copy_page(&self, from: &Page, to: &mut Page) {
        assert_eq!(from.len, to.len);
        self.queue(|| self.device.copy(from.address(), to.address(), from.len));
    }

    fn gate(&self, x: &mut Rows, activation: Activation, up: Option<&Rows>) {
        self.queue(|| self.activate(x, activation, up));
    }

    fn sinkhorn(&self, x: &mut Rows, shape: Sinkhorn, parameters: [&Rows; 2]) {
        self.queue(|| self.balance_streams(x, shape, parameters));
    }

    fn sum_streams(&self, x: &Rows, streams: usize, weights: Option<&Rows>, out: &mut Rows) {
        self.queue(|| self.collapse_streams(x, streams, weights, out));
    }

    fn add_to_streams(&self, x: &mut Rows, y: &Rows, weights: &Rows, update: StreamUpdate) {
        self.queue(|| self.update_streams(x, y, weights, update));
    }

    fn add(&self, x: &mut Rows, y: &Rows) {
        self.queue(|| self.add_rows(x, y));
    }

    fn scatter_add(&self, x: &mut Rows, y: &Rows, rows: &[usize], weights: &[f32]) {
        self.queue(|| self.add_to_rows(x, y, rows, weights));
    }

    fn copy_rows(&self, x: &Rows, first: usize, (rows, out): (usize, &mut Rows)) {
        assert!(first + x.rows <= rows);
        let out = out.reshape(rows, x.cols) + (4 * first * x.cols) as u64;
        self.queue(|| self.copy_parts(x, [HeadPart::whole(x.cols); 2], out));
    }

    fn gather(&self, x: &Rows, rows: &[usize], out: &mut Rows) {
        self.queue(|| self.gather_rows(x, rows, out));
    }
}
