//! Checks of `prepare` and `product`.

use std::ops::Range;

use super::{MatrixShape, Random, assert_same_bits, dot, download, upload};
use crate::blocks::{dequantize, dequantize_parts};
use crate::{Backend, Band};
use queuellm_formats::{Factors, Float, ScaleGrid, Tensor, WeightType};
use queuellm_io::{Extents, Placing};

pub fn every_type() -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().chain(WeightType::SCALED)
}

/// The types that the first version of each backend's kernels had, whose bits are recorded together.
#[cfg(test)]
pub fn first_types() -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().take(15).chain(WeightType::SCALED.into_iter().take(10))
}

pub struct Matrix {
    ty: WeightType,
    rows: usize,
    pub cols: usize,
    /// The codes, the scales and the biases.
    parts: [Vec<u8>; 3],
}

/// Rows that come before a matrix in its first FP8 block, so that even a small one has two.
const SKIPPED: usize = 125;

/// Numbers of either sign that differ by up to 16 times. Powers of two are `exact` in any product.
fn random_factors(float: Float, bytes: usize, exact: bool, random: &mut Random) -> Vec<u8> {
    let one = |_| {
        let fraction = if exact { 1.0 } else { 1.0 + random.below(1000) as f32 / 1000.0 };
        let value = [0.25, -0.125, 0.5, 0.031_25][random.below(4)] * fraction;
        match float {
            Float::F32 => value.to_le_bytes().to_vec(),
            Float::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
            Float::BF16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
            Float::E8M0 => vec![(value.to_bits() >> 23) as u8],
            Float::UE4M3 => vec![((value.abs().to_bits() >> 20) - ((127 - 7) << 3)) as u8],
        }
    };
    (0..bytes / float.bytes()).flat_map(one).collect()
}

/// Blocks of random bytes, chosen so that their weights are well within the range of f16.
fn random_blocks(ty: WeightType, random: &mut Random) -> Vec<Vec<u8>> {
    let (values, size) = ty.block();
    let usable = |block: &Vec<u8>| {
        let mut decoded = vec![0.0; values];
        dequantize(ty, block, &mut decoded);
        decoded.iter().all(|w| w.abs() < 1e3) && decoded.iter().any(|w| w.abs() > 1e-2)
    };
    let blocks = std::iter::repeat_with(|| (0..size).map(|_| random.below(256) as u8).collect());
    blocks.filter(usable).take((2048 / values).min(128)).collect()
}

impl Matrix {
    /// Random blocks. The width is rounded up to whole ones.
    pub fn random(ty: WeightType, rows: usize, cols: usize, random: &mut Random) -> Self {
        if let Some(ScaleGrid { float, .. }) = ty.scale_grid() {
            let (cols, is_fp8) =
                (cols.next_multiple_of(ty.block().0), matches!(ty, WeightType::FP8(_)));
            let [codes, scales, biases] = ty.part_bytes(ty.factor_row(SKIPPED).1, rows, cols);
            let number = |code: u8| if is_fp8 && code & 0x7f == 0x7f { 0 } else { code };
            let codes = (0..codes).map(|_| number(random.below(256) as u8)).collect();
            let [scales, biases] =
                [scales, biases].map(|len| random_factors(float, len, is_fp8, random));
            return Self { ty, rows, cols, parts: [codes, scales, biases] };
        }
        Self::of_blocks(ty, rows, cols, &random_blocks(ty, random), random)
    }

    /// Random picks among `blocks`.
    pub fn of_blocks(
        ty: WeightType,
        rows: usize,
        cols: usize,
        blocks: &[Vec<u8>],
        random: &mut Random,
    ) -> Self {
        let values = ty.block().0;
        let picks = (0..rows * cols.div_ceil(values)).map(|_| &blocks[random.below(blocks.len())]);
        Self {
            ty,
            rows,
            cols: cols.next_multiple_of(values),
            parts: [picks.flatten().copied().collect(), Vec::new(), Vec::new()],
        }
    }

    /// As if each part were a file of its own, with a header of three bytes.
    pub fn tensor(&self) -> Tensor {
        let Self { ty, rows, cols, .. } = *self;
        let mut factors = Factors { skipped: ty.factor_row(SKIPPED).1, ..Factors::default() };
        (factors.scales.offset, factors.biases.offset) = (3, 3);
        if matches!(ty, WeightType::NVFP4 | WeightType::FP4(ScaleGrid::NV)) {
            factors.multiplier = 0.37;
        }
        Tensor { file: 0, offset: 3, ty, rows, cols, factors }
    }

    fn parts_of(&self, rows: Range<usize>) -> [&[u8]; 3] {
        let parts = self.tensor().slice(rows).parts();
        std::array::from_fn(|i| match parts[i] {
            (_, 0) => &[],
            (place, len) => &self.parts[i][place.offset as usize - 3..][..len],
        })
    }

    /// Some rows, from its fourth byte on.
    fn buffer<B: Backend>(&self, backend: &B, rows: Range<usize>) -> B::Buffer {
        let extents = Extents::of(self.tensor(), rows.clone());
        let mut buffer = backend.buffer_allocator()(3 + extents.span()).unwrap();
        // What lies between the parts must not matter, and this is NaN in every type.
        buffer.fill(0xff);
        for (place, bytes) in extents.parts().into_iter().zip(self.parts_of(rows)) {
            buffer[3..][place].copy_from_slice(bytes);
        }
        buffer
    }

    /// The same for all rows, in the device's own memory if it has any.
    pub fn resident<B: Backend>(&self, backend: &B) -> B::Buffer {
        let (buffer, all) = (self.buffer(backend, 0..self.rows), 0..self.rows);
        let Some(device) = backend.device_memory() else { return buffer };
        let parts = Band::new(&(), 3, self.tensor(), all.clone()).parts(all);
        (device.copy)(&buffer, &parts, Placing::Alone).unwrap().expect("the GPU is out of memory").0
    }

    /// Hands over bands of `band_rows` that each begin at an odd address.
    pub fn each_band<B: Backend>(
        &self,
        backend: &B,
        band_rows: usize,
        mut visit: impl FnMut(Band<'_, B::Buffer>),
    ) {
        for first in (0..self.rows).step_by(band_rows) {
            let rows = first..self.rows.min(first + band_rows);
            let buffer = self.buffer(backend, rows.clone());
            visit(Band::new(&buffer, 3, self.tensor(), rows));
            backend.fence(&buffer).unwrap();
        }
    }

    pub fn values(&self) -> Vec<f32> {
        (0..self.rows).flat_map(|row| self.row(row)).collect()
    }

    fn row(&self, row: usize) -> Vec<f32> {
        let (mut weights, multiplier) = (vec![0.0; self.cols], self.tensor().factors.multiplier);
        dequantize_parts(self.ty, self.parts_of(row..row + 1), multiplier, &mut weights);
        weights
    }

    /// `x` times the transpose, in bands of `band_rows`.
    pub fn multiply<B: Backend>(&self, backend: &B, x: &[f32], band_rows: usize) -> Vec<f32> {
        let rows = x.len() / self.cols;
        let mut operand = backend.new_operand(rows, self.cols).unwrap();
        // An operand is reused, so what it held before must not matter.
        let stale = upload(backend, &vec![f32::NAN; x.len()], self.cols);
        backend.prepare(&stale, WeightType::F32, &mut operand);
        backend.prepare(&upload(backend, x, self.cols), self.ty, &mut operand);
        let mut out = upload(backend, &vec![f32::NAN; rows * self.rows], self.rows);
        self.each_band(backend, band_rows, |band| {
            backend.product(&operand, band, self.rows, &mut out)
        });
        download(backend, out)
    }

    /// The tolerance is relative to the product of the two rows' lengths.
    pub fn check<B: Backend>(&self, backend: &B, x: &[f32], tolerance: f64) {
        let tolerance = tolerance + B::WEIGHT_ROUNDING;
        let Self { ty, rows, cols, .. } = *self;
        let weights = self.values();
        for (x, out) in x.chunks(cols).zip(self.multiply(backend, x, rows).chunks(rows)) {
            for (w, &actual) in weights.chunks(cols).zip(out) {
                let (expected, size) = (dot(w, x), (dot(w, w) * dot(x, x)).sqrt());
                let close = (f64::from(actual) - expected).abs() <= tolerance * size;
                assert!(close, "{ty:?}, {rows} by {cols}: {actual} is not {expected}");
            }
        }
    }
}

/// Values that neither 8 bits a block nor bf16 would round, so that a tolerance can be tight.
fn representable(count: usize, random: &mut Random) -> Vec<f32> {
    let code = |i| if i % 32 == 5 { 127.0 } else { random.below(255) as f32 - 127.0 };
    (0..count).map(code).map(|code| code / 64.0).collect()
}

/// One row and many, since those are apt to be different kernels.
pub fn small_products_match_f64(backend: &impl Backend) {
    let random = &mut Random::new(6);
    for ty in every_type() {
        let matrix = Matrix::random(ty, 9, 256, random);
        for rows in [1, 17] {
            matrix.check(backend, &random.floats(rows * matrix.cols), 4e-3);
        }
    }
}

pub fn products_match_f64(backend: &impl Backend) {
    let random = &mut Random::new(1);
    for ty in every_type() {
        for (rows, weight_rows, cols) in [(1, 1, 1), (2, 19, 77), (7, 5, 570), (1, 35, 1061)] {
            let matrix = Matrix::random(ty, weight_rows, cols, random);
            matrix.check(backend, &representable(rows * matrix.cols, random), 2e-6);
            let uneven = random.floats(rows * matrix.cols).into_iter().enumerate();
            let uneven: Vec<_> = uneven.map(|(i, x)| x * (1 + i / 32 % 3) as f32).collect();
            matrix.check(backend, &uneven, 4e-3);
        }
    }
}

pub fn products_do_not_overflow_at_the_extremes(backend: &impl Backend) {
    for ty in WeightType::ALL.into_iter().filter(|ty| ty.block().0 > 1) {
        let mut bytes = Vec::new();
        for fill in [0x00, 0xff, 0x7f, 0x80] {
            let mut block = vec![fill; ty.block().1];
            // Every f16 factor becomes 1.
            let factors: &[usize] = match ty {
                WeightType::Q4_1 | WeightType::Q5_1 | WeightType::Q4_K | WeightType::Q5_K => {
                    &[0, 2]
                }
                WeightType::Q2_K => &[80, 82],
                WeightType::Q3_K => &[108],
                WeightType::Q6_K => &[208],
                WeightType::IQ1_M | WeightType::MXFP4 | WeightType::NVFP4 => &[],
                _ => &[0],
            };
            match ty {
                // Its f16 is the top four bits of each of the last four words.
                WeightType::IQ1_M => {
                    (49..56).step_by(2).zip([0, 0, 0xc0, 0x30]).for_each(|(at, bits)| {
                        block[at] = fill & 15 | bits;
                    })
                }
                WeightType::MXFP4 => block[0] = 127,
                WeightType::NVFP4 => block[..4].fill(0x38),
                _ => {}
            }
            factors.iter().for_each(|&at| block[at..at + 2].copy_from_slice(&[0, 0x3c]));
            if ty == WeightType::Q6_K {
                block[192..208].fill(0x80);
            }
            bytes.extend(block.repeat(256 / ty.block().0));
        }
        let x = [[1.0; 256], [-1.0; 256], [0.0; 256]];
        let parts = [bytes, Vec::new(), Vec::new()];
        Matrix { ty, rows: 4, cols: 256, parts }.check(backend, x.as_flattened(), 2e-6);
    }
    for ty in WeightType::SCALED.into_iter().filter(|ty| ty.block().0 > 1) {
        let mut matrix = Matrix::random(ty, 2, 256, &mut Random::new(4));
        matrix.parts[0] = [0x00, 0xff].map(|fill| vec![fill; ty.row_bytes(256)]).concat();
        matrix.check(backend, [[1.0; 256], [-1.0; 256]].as_flattened(), 1e-4);
    }
}

/// A weight is its code times its scale, or the nearest bf16 to that, subnormal codes included.
pub fn every_fp8_code_takes_its_scale<B: Backend>(backend: &B) {
    let (ty, cols) = (WeightType::SCALED[0], 254);
    let codes: Vec<u8> = (0..=255).filter(|code| code & 0x7f != 0x7f).collect();
    let scales = random_factors(Float::F32, 16, false, &mut Random::new(5));
    let matrix = Matrix { ty, rows: 4, cols, parts: [codes.repeat(4), scales, Vec::new()] };
    let identity: Vec<_> = (0..cols * cols).map(|i| f32::from(i / cols == i % cols)).collect();
    let (transposed, mut weights) = (matrix.multiply(backend, &identity, 4), vec![0.0; cols]);
    for row in 0..4 {
        dequantize_parts(ty, matrix.parts_of(row..row + 1), 1.0, &mut weights);
        let rounded: Vec<_> = weights.iter().map(|&w| half::bf16::from_f32(w).to_f32()).collect();
        let actual: Vec<_> = transposed[row..].iter().step_by(4).copied().collect();
        let is_near = |(&a, &w): (&f32, &f32)| {
            f64::from(a - w).abs() <= B::WEIGHT_ROUNDING * f64::from(w).abs()
        };
        let are_near = actual.iter().zip(&weights).all(is_near);
        assert!(are_near || actual == rounded, "{actual:?} is not {weights:?}");
    }
}

pub fn products_do_not_depend_on_rows_or_bands<B: Backend>(backend: &B) {
    let random = &mut Random::new(2);
    for ty in every_type() {
        for (counts, weight_rows, cols) in
            [(&[2, 3, 4, 5, 6][..], 5, 290), (&[13], 37, 1061), (&[197], 2, 40)]
        {
            let matrix = Matrix::random(ty, weight_rows, cols, random);
            let x = random.floats(counts[counts.len() - 1] * matrix.cols);
            let one_by_one =
                x.chunks(matrix.cols).flat_map(|row| matrix.multiply(backend, row, 17));
            let one_by_one: Vec<_> = one_by_one.collect();
            let band_rows = if B::BANDS_DECIDE_BITS { 17 } else { weight_rows };
            for &rows in counts {
                let together = matrix.multiply(backend, &x[..rows * matrix.cols], band_rows);
                let what = format!("{ty:?}, {rows} rows");
                assert_same_bits(&together, &one_by_one[..rows * weight_rows], &what);
            }
        }
    }
}

pub fn a_nan_stays_in_its_row_of_a_product(backend: &impl Backend) {
    let random = &mut Random::new(3);
    for ty in every_type() {
        let matrix = Matrix::random(ty, 3, 45, random);
        let mut x = random.floats(3 * matrix.cols);
        x[matrix.cols] = f32::NAN;
        let nans = matrix.multiply(backend, &x, 3).into_iter().map(f32::is_nan);
        assert!(nans.eq((0..9).map(|i| i / 3 == 1)), "{ty:?}");
    }
}

/// Of a matrix that is too large to multiply on the host, some rows are compared with the reference. All
/// must give the same bits in passes of each of these numbers of rows, which repeat three.
pub fn shape_matches_f64<B: Backend>(backend: &B, (ty, rows, cols): MatrixShape, counts: &[usize]) {
    const MOST_BYTES: usize = 8 << 20;
    let (random, rows) = (&mut Random::new(7), rows.min(MOST_BYTES.div_ceil(ty.row_bytes(cols))));
    let matrix = Matrix::random(ty, rows, cols, random);
    let (cols, three) = (matrix.cols, random.floats(3 * matrix.cols));
    let first = matrix.multiply(backend, &three, rows);
    // Rounding errors cancel, so beside the rows' lengths they shrink as the rows grow.
    let tolerance = (4e-3 + B::WEIGHT_ROUNDING) * (256.0 / cols as f64).sqrt().min(1.0);
    for row in (0..rows).rev().step_by((rows / 16) | 1) {
        let w = matrix.row(row);
        for (x, out) in three.chunks(cols).zip(first.chunks(rows)) {
            let (actual, expected, size) = (out[row], dot(&w, x), (dot(&w, &w) * dot(x, x)).sqrt());
            let close = (f64::from(actual) - expected).abs() <= tolerance * size;
            assert!(close, "row {row} gives {actual}, not {expected}");
        }
    }
    for &count in counts {
        let repeated = |values: &[f32], width| {
            Vec::from_iter(values.iter().copied().cycle().take(count * width))
        };
        let together = matrix.multiply(backend, &repeated(&three, cols), rows);
        assert_same_bits(&together, &repeated(&first, rows), &format!("{count} rows"));
    }
}

/// As a layer's experts are multiplied: each by its own rows of one operand, and then added in order.
pub fn grouped_products_are_those_made_alone<B: Backend>(backend: &B) {
    const ROWS: usize = 37;
    const COLS: usize = 1536;
    let random = &mut Random::new(8);
    let types = [WeightType::BF16, WeightType::Q4_K, WeightType::MXFP4];
    let experts = types.map(|ty| Matrix::random(ty, ROWS, COLS, random));
    let (x, weights) = (random.floats(6 * COLS), random.floats(6));
    let parts = if B::GROUP_ROWS > 0 { &[0..1, 1..4, 4..6][..] } else { &[0..6; 1] };
    let (mut operand, mut out) =
        (backend.new_operand(6, COLS).unwrap(), backend.new_rows(6 * ROWS).unwrap());
    backend.prepare(&upload(backend, &x, COLS), types[0], &mut operand);
    let (mut expected, mut resident) = (Vec::new(), Vec::new());
    for (matrix, rows) in experts.iter().zip(parts) {
        expected.extend(matrix.multiply(backend, &x[rows.start * COLS..rows.end * COLS], ROWS));
        resident.push(matrix.resident(backend));
    }
    for ((matrix, rows), buffer) in experts.iter().zip(parts).zip(&resident) {
        let band = Band::new(buffer, 3, matrix.tensor(), 0..ROWS);
        backend.product_of_rows((&operand, rows.clone()), band, ROWS, &mut out);
    }
    let rows = if B::GROUP_ROWS > 0 { [1, 0, 1, 5, 1, 5] } else { [0, 1, 2, 3, 4, 5] };
    let mut sums = random.floats(6 * ROWS);
    let mut sum = upload(backend, &sums, ROWS);
    backend.scatter_add(&mut sum, &out, &rows, &weights);
    for (at, term) in expected.iter().enumerate() {
        sums[rows[at / ROWS] * ROWS + at % ROWS] += weights[at / ROWS] * term;
    }
    assert_same_bits(&download(backend, out), &expected, "products of some rows");
    assert_same_bits(&download(backend, sum), &sums, "their sum");
}
