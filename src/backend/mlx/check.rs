//! At each start, compares the variants of kernels that the common checks are too small to reach with
//! those that they do reach. Each variant is compiled apart, so each could be wrong alone.

use super::Mlx;
use super::memory::Buffer;
use crate::conformance::attention::{Cache, tokens};
use crate::conformance::products::Matrix;
use crate::conformance::{Operations, Random, assert_same_bits, download, upload};
use crate::{AttentionShape, Backend, Band, HeadPart, HeadProduct};
use queuellm_formats::WeightType;

/// With these, a launch is always enough for the GPU, and never.
const BUSY_GROUPS: [usize; 2] = [1, 1 << 20];

impl Mlx {
    pub(super) fn compare_variants(&self, model: &Operations) {
        let plain = model.products.iter().map(|&(ty, ..)| (ty, false));
        let by_heads = model.head_products.iter().map(|&((ty, ..), map)| (ty, map.transposed));
        let products = distinct(plain.chain(by_heads));
        products.into_iter().for_each(|(ty, transposed)| self.compare_products(ty, transposed));

        let shapes = model
            .caches
            .iter()
            .filter_map(|it| it.attention().or(it.entries().and_then(|it| it.attention())));
        // No kernel is compiled for a number of heads, or for a window.
        let shapes =
            shapes.map(|shape| AttentionShape { heads: 1, kv_heads: 1, window: None, ..shape });
        distinct(shapes).into_iter().for_each(|shape| self.compare_attention(shape));
    }

    fn with_busy_groups<T>(&self, groups: usize, work: impl FnOnce() -> T) -> T {
        self.busy_groups.set(groups);
        let result = work();
        self.busy_groups.set(self.tuning.busy_groups);
        result
    }

    /// Gives `work` a copy of a band, whose parts each begin so far past a multiple of 16.
    pub(super) fn at_offset(
        &self,
        band: &Band<'_, Buffer>,
        offset: usize,
        work: impl FnOnce(Band<'_, Buffer>),
    ) {
        let room = (offset + band.buffer.len()).next_multiple_of(16);
        let mut buffer = self.buffer_allocator()(3 * room).unwrap();
        let [start, scales, biases] = [0, 1, 2].map(|part| part * room + offset);
        for (part, to) in band.parts(0..band.rows.len()).into_iter().zip([start, scales, biases]) {
            buffer[to..][..part.len()].copy_from_slice(&band.buffer[part]);
        }
        work(Band { buffer: &buffer, start, scales, biases, rows: band.rows.clone(), ..*band });
    }

    /// The common checks put every band at an odd address.
    fn compare_products(&self, ty: WeightType, transposed: bool) {
        const TOKENS: usize = 33;
        const ROWS: usize = 20;
        let random = &mut Random::new(1);
        let matrix = Matrix::random(ty, ROWS, 256, random);
        let [rows, cols] = [ROWS, matrix.cols].map(HeadPart::whole);
        let (from, to) = if transposed { (rows, cols) } else { (cols, rows) };
        let x = upload(self, &random.floats(TOKENS * from.len), from.len);
        // MLX's own files may have a tensor anywhere.
        let offsets: &[usize] =
            if matches!(ty, WeightType::Affine { .. }) { &[0, 1, 2] } else { &[0] };
        matrix.each_band(self, ROWS, |band| {
            let multiply = |offset, groups| {
                let mut out = self.new_rows(TOKENS * to.len).unwrap();
                let map = HeadProduct { from, weights: rows, to, transposed };
                self.at_offset(&band, offset, |band| {
                    self.with_busy_groups(groups, || self.head_product(&x, band, map, &mut out));
                });
                download(self, out)
            };
            let expected = multiply(1, BUSY_GROUPS[1]);
            for (&offset, groups) in
                offsets.iter().flat_map(|it| BUSY_GROUPS.map(|groups| (it, groups)))
            {
                let what = format!("a product of {ty:?} at {offset}, for {groups} threadgroups");
                assert_same_bits(&multiply(offset, groups), &expected, &what);
            }
        });
    }

    /// Tiles of each size, with their blocks taken in turn and shared out.
    fn compare_attention(&self, shape: AttentionShape) {
        const POSITIONS: usize = 200;
        let (tokens, mut cache) =
            (tokens(shape, POSITIONS, &mut Random::new(2)), Cache::new(self, shape));
        cache.fill(&tokens);
        let mut last_rows = |rows: usize, groups| {
            self.with_busy_groups(groups, || {
                cache.extend(POSITIONS - rows, &tokens[POSITIONS - rows..])
            })
        };
        let expected = last_rows(32, BUSY_GROUPS[0]);
        for (rows, groups) in
            [8, 16, 32].into_iter().flat_map(|it| BUSY_GROUPS.map(|groups| (it, groups)))
        {
            let (actual, what) = (
                last_rows(rows, groups),
                format!("attention of {rows} rows, for {groups} threadgroups"),
            );
            assert_same_bits(&actual, &expected[expected.len() - actual.len()..], &what);
        }
    }
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut kept, item| {
        kept.extend((!kept.contains(&item)).then_some(item));
        kept
    })
}
