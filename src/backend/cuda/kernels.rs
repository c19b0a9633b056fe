//! The embedded kernels, and the struct that each takes. `kernels/*.cuh` explain the fields.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use super::device::Device;
use super::driver::{Address, Context, Function, Grid, Module, Stream};
use queuellm_base::error::Result;
use queuellm_formats::decoder::{INDEX_FIELDS, SCALE_FIELDS};

/// PTX for each generation of instructions, newest first, with the compute capability that it needs.
pub const PTX: [(u32, &str); 2] =
    [(80, include_str!("ptx/sm_80.ptx")), (75, include_str!("ptx/sm_75.ptx"))];

pub const WARP: usize = 32;
/// The size of a block, unless a kernel has reason for another.
pub const THREADS: usize = 256;

pub struct Kernel<Arguments>(Function, PhantomData<Arguments>);

impl<Arguments> Kernel<Arguments> {
    pub fn launch(&self, device: &Device, grid: Grid, arguments: Arguments) -> Result<()> {
        self.launch_on(device.compute()?, grid, arguments)
    }

    /// Ahead of the work that is [pending](super::launches::Pending).
    pub fn launch_on(&self, stream: &Stream, grid: Grid, arguments: Arguments) -> Result<()> {
        const { assert!(size_of::<Arguments>() <= 4096, "every GPU takes this much") };
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        // SAFETY: `Kernels` pairs each function with its struct, and owns the module.
        Ok(unsafe { stream.launch(&self.0, grid, &arguments) }?)
    }
}

impl Grid {
    /// A thread for each column of each row.
    pub fn each_value(rows: usize, cols: usize) -> Self {
        let threads = cols.next_multiple_of(WARP).clamp(WARP, THREADS);
        Self { blocks: [rows, cols.div_ceil(threads), 1], threads, shared_bytes: 0 }
    }

    /// A thread for each of so many items.
    pub fn each_item(items: usize) -> Self {
        let Self { blocks: [_, blocks, _], threads, .. } = Self::each_value(1, items);
        Self { blocks: [blocks, 1, 1], threads, shared_bytes: 0 }
    }

    /// A block for each row, which reduces it. Its size depends on the width alone.
    pub fn each_row(rows: usize, cols: usize) -> Self {
        let warps = cols.div_ceil(4 * WARP).clamp(1, 32);
        Self { blocks: [rows, 1, 1], threads: warps * WARP, shared_bytes: 4 * warps }
    }
}

macro_rules! kernels {
    ($($name:ident($arguments:ty)),+ $(,)?) => {
        pub struct Kernels {
            $(pub $name: Kernel<$arguments>,)+
            _module: Module,
        }

        impl Kernels {
            pub fn load(context: &Arc<Context>, ptx: &str) -> Result<Self> {
                let module = Module::load(context, ptx)?;
                $(let $name = Kernel(module.function(stringify!($name))?, PhantomData);)+
                Ok(Self { $($name,)+ _module: module })
            }
        }
    };
}

kernels!(
    row_ops(RowOps),
    sinkhorn(Balancing),
    sum_streams(Streams),
    add_to_streams(Streams),
    copy_words(Words),
    expand_runs(Expansion),
    expand_any(Decoding),
    product_any(Products),
    product_32(Products),
    product_64(Products),
    product_128(Products),
    head_product(HeadProduct),
    head_product_transposed(HeadProduct),
    move_slots(Moves),
    attend_128(Attention),
    attend_512(Attention),
    join_blocks(AttentionResults),
    write_entries(EntryWrites),
    copy_entries(EntryCopies),
    gather_entries(EntryGathers),
    score_entries(EntryScores),
    pool_entries(EntryPools),
    delta_rule(DeltaRule),
    convolve(Convolution),
    keep_inputs(Walks),
    weigh_streams(StreamWeighing),
);

#[repr(u32)]
#[derive(Clone, Copy, Default)]
pub enum Operation {
    #[default]
    Norm,
    Center,
    Rope,
    Gate,
    Add,
    Prepare,
    Copy,
    Gather,
    ScatterAdd,
    WriteWords,
    Store,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RowOp {
    pub x: Address,
    pub y: Address,
    pub out: Address,
    pub operation: Operation,
    pub rows: u32,
    pub cols: u32,
    pub sizes: [u32; 4],
    pub first_word: u32,
    pub numbers: [f32; 2],
}

pub const MOST_ROW_OPS: usize = 12;
pub const TABLE_WORDS: usize = 256;

#[repr(C)]
pub struct RowOps {
    pub ops: [RowOp; MOST_ROW_OPS],
    pub count: u32,
    pub words: [u32; TABLE_WORDS],
}

#[repr(C)]
pub struct Balancing {
    pub x: Address,
    pub scales: Address,
    pub biases: Address,
    pub rows: u32,
    pub streams: u32,
    pub iterations: u32,
    pub eps: f32,
}

#[repr(C)]
pub struct Streams {
    pub x: Address,
    pub y: Address,
    pub weights: Address,
    pub cols: u32,
    pub streams: u32,
    pub weight_cols: u32,
    pub gates: u32,
    pub matrix: u32,
}

#[repr(C)]
pub struct Words {
    pub from: Address,
    pub to: Address,
    pub count: u32,
}

#[repr(u32)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "named as the formats name them")]
pub enum Format {
    F32,
    F16,
    BF16,
    FP8,
    Affine4,
    Affine8,
    Q4_K,
    Q5_K,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    Affine,
    E8M0,
    UE4M3,
    Decoded,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Weights {
    /// Codes, scales and biases.
    pub parts: [Address; 3],
    pub format: Format,
    pub rows: u32,
    pub cols: u32,
    pub row_bytes: u32,
    pub factors: Format,
    pub row_factors: u32,
    pub col_shift: u32,
    pub row_shift: u32,
    pub bits: u32,
    pub skipped: u32,
    pub unit: f32,
}

#[repr(C)]
pub struct Expansion {
    pub weights: Weights,
    pub out: Address,
    pub out_cols: u32,
}

const _: () = assert!(INDEX_FIELDS == 3 && SCALE_FIELDS == 4, "as decoder.cuh has them");

#[repr(C)]
pub struct Decoding {
    pub expansion: Expansion,
    pub decoder: DecoderTables,
}

/// The kernels' `Decoder`. A field is its width, and the place of its starts.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct DecoderTables {
    pub tables: Address,
    pub block_values: u32,
    pub block_bytes: u32,
    pub index_cols: u32,
    pub group_cols: u32,
    pub codebook: u32,
    pub group_scales: u32,
    pub ue4m3: u32,
    pub index: [[u32; 2]; INDEX_FIELDS],
    pub block_scale: [[u32; 2]; SCALE_FIELDS],
    pub signs: [u32; 2],
    pub group: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Product {
    pub weights: Weights,
    pub out: Address,
    pub sums: Address,
    pub counters: Address,
    pub first_token: u32,
    pub tokens: u32,
    pub slice_cols: u32,
    pub out_cols: u32,
}

pub const MOST_PRODUCTS: usize = 32;

#[repr(C)]
pub struct Products {
    pub products: [Product; MOST_PRODUCTS],
    pub x: Address,
    pub scales: Address,
    pub decoder: DecoderTables,
    pub padded_cols: u32,
    pub slice_bits: u32,
    pub x_tile_bytes: u32,
}

/// A stride, a start and a length.
pub type HeadPart = [u32; 3];

#[repr(C)]
pub struct HeadProduct {
    pub x: Address,
    pub weights: Address,
    pub out: Address,
    pub from: HeadPart,
    pub weight_rows: HeadPart,
    pub to: HeadPart,
    pub tokens: u32,
    pub x_cols: u32,
    pub weight_cols: u32,
    pub out_cols: u32,
    pub first_row: u32,
    pub end_row: u32,
    pub is_aligned: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PageLayout {
    pub head_dim: u32,
    pub units: u32,
    pub parts: u32,
    pub part_bytes: u32,
    pub number_bytes: u32,
}

#[repr(C)]
pub struct Moves {
    pub slots: Address,
    pub layout: PageLayout,
    pub count: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct AttentionResults {
    pub rows: Address,
    pub sinks: Address,
    pub state: Address,
    pub out: Address,
    pub partials: Address,
    pub heads: u32,
    pub value_dim: u32,
    pub state_cols: u32,
    pub partial_cols: u32,
}

#[repr(C)]
pub struct Attention {
    pub results: AttentionResults,
    pub q: Address,
    pub tiles: Address,
    pub ranges: Address,
    pub pages: Address,
    pub paths: Address,
    pub layout: PageLayout,
    pub group: u32,
    pub head_sets: u32,
    pub tile_heads: u32,
    pub query_bytes: u32,
    pub scale: f32,
}

#[repr(C)]
pub struct EntryWrites {
    pub parts: [Address; 2],
    pub slots: Address,
    pub first_cols: u32,
    pub width: u32,
    pub scales_start: u32,
}

#[repr(C)]
pub struct EntryCopies {
    pub entries: Address,
    pub count: u32,
    pub words: u32,
}

#[repr(C)]
pub struct EntryGathers {
    pub entries: Address,
    pub slots: Address,
    pub layout: PageLayout,
    pub count: u32,
    pub heads: u32,
    pub scales_start: u32,
}

#[repr(C)]
pub struct EntryScores {
    pub q: Address,
    pub weights: Address,
    pub keys: Address,
    pub out: Address,
    pub heads: u32,
    pub dim: u32,
    pub count: u32,
    pub first_row: u32,
    pub rows: u32,
    pub is_aligned: u32,
}

#[repr(C)]
pub struct EntryPools {
    pub entries: Address,
    pub pools: Address,
    pub bias: Address,
    pub out: Address,
    pub width: u32,
    pub input_width: u32,
    pub tokens: u32,
    pub is_gated: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Walks {
    pub sequences: Address,
    pub inputs: Address,
    pub steps: Address,
    pub channels: u32,
    pub reach: u32,
}

#[repr(C)]
pub struct DeltaRule {
    pub walks: Walks,
    pub parameters: Address,
    pub out: Address,
    pub key_heads: u32,
    pub key_dim: u32,
    pub value_dim: u32,
    pub head_decays: u32,
    pub tiled_keys: u32,
    pub lanes: u32,
    pub matrix_start: u32,
    pub batch: u32,
    pub epsilon: f32,
    pub decay_floor: f32,
}

#[repr(C)]
pub struct Convolution {
    pub walks: Walks,
    pub weights: Address,
    pub out: Address,
    pub taps: u32,
    pub dilation: u32,
}

#[repr(C)]
pub struct StreamWeighing {
    pub x: Address,
    pub out: Address,
    pub streams: u32,
    pub width: u32,
    pub is_softmax: u32,
    pub least_sum: f32,
}
