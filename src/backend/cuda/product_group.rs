//! Products that share an operand and a launch, such as those of a layer's experts.

use std::ops::Range;

use super::driver::{Address, Grid, Stream};
use super::kernels::{DecoderTables, Kernels, MOST_PRODUCTS, Product, Products, THREADS};
use queuellm_base::error::Result;

/// The sums of slices, before they are added. In tests it is so small that some products do not fit.
const SUMS_BYTES: usize = if cfg!(test) { 128 << 10 } else { 16 << 20 };
/// One for each tile whose slices run side by side. They begin as zeros, and each launch leaves them so.
pub const COUNTERS: usize = 4096;
/// The counters, and then the sums.
pub const SCRATCH_BYTES: usize = SUMS_BYTES;
/// The rows and the tokens of the smallest tile, which alone can decode every type itself.
pub const SMALLEST_SIDE: usize = 32;
/// The values in a tile of weights, and in a full one of activations.
const TILE_VALUES: usize = 32 * THREADS;

/// What the products of a launch have in common.
#[derive(Clone, Copy, PartialEq)]
pub struct Shared {
    pub x: Address,
    pub scales: Address,
    pub padded_cols: usize,
    pub scratch: Address,
    /// Set for weights that threads cannot load as whole runs.
    pub decoder: Option<DecoderTables>,
}

pub struct ProductGroup {
    shared: Shared,
    products: Vec<Product>,
}

impl Product {
    /// The tokens, and the bytes of the first of them, that it writes.
    fn written(&self) -> [Range<u64>; 2] {
        let first = u64::from(self.first_token);
        [
            first..first + u64::from(self.tokens),
            self.out..self.out + 4 * u64::from(self.weights.rows),
        ]
    }

    fn extent(&self) -> Range<Address> {
        let [tokens, bytes] = self.written();
        let stride = 4 * u64::from(self.out_cols);
        bytes.start + tokens.start * stride..bytes.end + (tokens.end - 1) * stride
    }

    fn may_overwrite(&self, other: &Self) -> bool {
        let overlap = |a: &Range<u64>, b: &Range<u64>| a.start < b.end && b.start < a.end;
        let ([_, own], [_, theirs]) = (self.written(), other.written());
        let span = own.end.max(theirs.end) - own.start.min(theirs.start);
        let is_beside = self.out_cols == other.out_cols
            && span <= 4 * u64::from(self.out_cols)
            && !overlap(&own, &theirs);
        overlap(&self.extent(), &other.extent()) && !is_beside
    }

    fn tiles(&self, side: usize) -> [usize; 2] {
        [self.tokens, self.weights.rows].map(|count| (count as usize).div_ceil(side))
    }
}

impl ProductGroup {
    pub fn new(shared: Shared) -> Self {
        Self { shared, products: Vec::with_capacity(MOST_PRODUCTS) }
    }

    pub fn can_take(&self, shared: Shared, product: &Product) -> bool {
        shared == self.shared
            && self.products.len() < MOST_PRODUCTS
            && !self.products.iter().any(|earlier| product.may_overwrite(earlier))
    }

    pub fn add(&mut self, product: Product) {
        self.products.push(product);
    }

    pub fn launch(self, kernels: &Kernels, stream: &Stream) -> Result<()> {
        let Self { shared: Shared { x, scales, padded_cols, scratch, decoder }, mut products } =
            self;
        let slices = |product: &Product| padded_cols.div_ceil(product.slice_cols as usize);
        let sums_bytes = |product: &Product| match slices(product) {
            1 => 0,
            slices => 4 * slices * product.tokens as usize * product.weights.rows as usize,
        };
        let tiles = |product: &Product, side| product.tiles(side).iter().product::<usize>();
        let sum = |count: &dyn Fn(&Product) -> usize| products.iter().map(count).sum::<usize>();
        let most =
            |count: &dyn Fn(&Product) -> usize| products.iter().map(count).fold(0, usize::max);
        let (multiprocessors, tokens) = (stream.multiprocessors(), most(&|it| it.tokens as usize));

        // A block goes through all slices of its tile, unless that would leave too few blocks.
        let splits = |side| {
            4 * COUNTERS + sum(&sums_bytes) <= SUMS_BYTES
                && sum(&|it| tiles(it, side)) < COUNTERS.min(4 * multiprocessors)
        };
        // The largest tile that is over half full of tokens, and that leaves few multiprocessors idle.
        let suits = |side: usize| {
            let splits = splits(side);
            let blocks = sum(&|it| tiles(it, side) * if splits { slices(it) } else { 1 });
            2 * tokens > side && 4 * blocks >= 3 * multiprocessors
        };
        let (side, kernel) = match decoder {
            Some(_) => (SMALLEST_SIDE, &kernels.product_any),
            None => [(128, &kernels.product_128), (64, &kernels.product_64)]
                .into_iter()
                .find(|&(side, _)| suits(side))
                .unwrap_or((SMALLEST_SIDE, &kernels.product_32)),
        };
        let splits = if splits(side) { most(&slices).next_power_of_two() } else { 1 };
        let blocks =
            [tokens.div_ceil(side), most(&|it| it.tiles(side)[1]), splits * products.len()];

        let (mut counter, mut sums) = (scratch, scratch + 4 * COUNTERS as u64);
        for product in products.iter_mut().filter(|it| splits > 1 && slices(it) > 1) {
            (product.counters, product.sums) = (counter, sums);
            counter += 4 * tiles(product, side) as u64;
            sums += sums_bytes(product) as u64;
        }
        // A warp has a quarter of the tokens. Leaving out those of idle warps lets more blocks run.
        let x_tile_bytes = 2 * tokens.next_multiple_of(side / 4).min(side) * (TILE_VALUES / side);
        let grid =
            Grid { blocks, threads: THREADS, shared_bytes: 2 * (TILE_VALUES + x_tile_bytes) };
        let all = Products {
            products: std::array::from_fn(|index| products[index.min(products.len() - 1)]),
            x,
            scales,
            decoder: decoder.unwrap_or_default(),
            padded_cols: padded_cols as u32,
            slice_bits: splits.ilog2(),
            x_tile_bytes: x_tile_bytes as u32,
        };
        kernel.launch_on(stream, grid, all)
    }
}
