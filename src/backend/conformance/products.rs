//! Checks of `prepare` and `product`.

use super::{Random, assert_same_bits, dot, download, upload};
use crate::backend::blocks::dequantize;
use crate::backend::blocks::tests::fixture;
use crate::backend::{Backend, Band};
use crate::checkpoint::WeightType;

pub struct Matrix {
    ty: WeightType,
    rows: usize,
    pub cols: usize,
    bytes: Vec<u8>,
}

impl Matrix {
    /// Random blocks. The width is rounded up to whole ones.
    pub fn random(ty: WeightType, rows: usize, cols: usize, random: &mut Random) -> Self {
        let (blocks, (values, size)) = (fixture(ty, "blocks"), ty.block());
        let usable = |block: &&[u8]| {
            let mut decoded = vec![0.0; values];
            dequantize(ty, block, &mut decoded);
            decoded.iter().all(|value| value.abs() < 1e9 && (*value == 0.0 || value.abs() > 1e-20))
        };
        let blocks: Vec<_> = blocks.chunks(size).filter(usable).collect();
        let picks = (0..rows * cols.div_ceil(values)).map(|_| blocks[random.below(blocks.len())]);
        Self {
            ty,
            rows,
            cols: cols.next_multiple_of(values),
            bytes: picks.flatten().copied().collect(),
        }
    }

    /// `x` times the transpose, in bands of `band_rows` that each begin at an odd address.
    pub fn multiply<B: Backend>(&self, backend: &B, x: &[f32], band_rows: usize) -> Vec<f32> {
        let (rows, row_bytes) = (x.len() / self.cols, self.ty.row_bytes(self.cols));
        let mut operand = backend.new_operand(rows, self.cols).unwrap();
        // An operand is reused, so what it held before must not matter.
        let stale = upload(backend, &vec![f32::NAN; x.len()], self.cols);
        backend.prepare(&stale, WeightType::F32, &mut operand);
        backend.prepare(&upload(backend, x, self.cols), self.ty, &mut operand);
        let mut out = upload(backend, &vec![f32::NAN; rows * self.rows], self.rows);
        for (index, bytes) in self.bytes.chunks(band_rows * row_bytes).enumerate() {
            let mut buffer = backend.buffer_allocator()(bytes.len() + 3).unwrap();
            buffer[3..].copy_from_slice(bytes);
            let rows = index * band_rows..index * band_rows + bytes.len() / row_bytes;
            let band = Band { buffer: &buffer, start: 3, ty: self.ty, rows, cols: self.cols };
            backend.product(&operand, band, self.rows, &mut out);
            backend.fence(&buffer).unwrap();
        }
        download(backend, out)
    }

    /// The tolerance is relative to the product of the two rows' lengths.
    fn check(&self, backend: &impl Backend, x: &[f32], tolerance: f64) {
        let Self { ty, rows, cols, .. } = *self;
        let mut weights = vec![0.0; rows * cols];
        dequantize(ty, &self.bytes, &mut weights);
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

pub fn products_match_f64(backend: &impl Backend) {
    let random = &mut Random::new(1);
    for ty in WeightType::ALL {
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
                _ => &[0],
            };
            factors.iter().for_each(|&at| block[at..at + 2].copy_from_slice(&[0, 0x3c]));
            if ty == WeightType::Q6_K {
                block[192..208].fill(0x80);
            }
            bytes.extend(block.repeat(256 / ty.block().0));
        }
        let x = [[1.0; 256], [-1.0; 256], [0.0; 256]];
        Matrix { ty, rows: 4, cols: 256, bytes }.check(backend, x.as_flattened(), 2e-6);
    }
}

pub fn products_do_not_depend_on_rows_or_bands(backend: &impl Backend) {
    let random = &mut Random::new(2);
    for ty in WeightType::ALL {
        for (counts, weight_rows, cols) in
            [(&[2, 3, 4, 5, 6][..], 5, 290), (&[13], 37, 1061), (&[197], 2, 40)]
        {
            let matrix = Matrix::random(ty, weight_rows, cols, random);
            let x = random.floats(counts[counts.len() - 1] * matrix.cols);
            let one_by_one =
                x.chunks(matrix.cols).flat_map(|row| matrix.multiply(backend, row, 17));
            let one_by_one: Vec<_> = one_by_one.collect();
            for &rows in counts {
                let together = matrix.multiply(backend, &x[..rows * matrix.cols], weight_rows);
                let what = format!("{ty:?}, {rows} rows");
                assert_same_bits(&together, &one_by_one[..rows * weight_rows], &what);
            }
        }
    }
}

pub fn a_nan_stays_in_its_row_of_a_product(backend: &impl Backend) {
    let random = &mut Random::new(3);
    for ty in WeightType::ALL {
        let matrix = Matrix::random(ty, 3, 45, random);
        let mut x = random.floats(3 * matrix.cols);
        x[matrix.cols] = f32::NAN;
        let nans = matrix.multiply(backend, &x, 3).into_iter().map(f32::is_nan);
        assert!(nans.eq((0..9).map(|i| i / 3 == 1)), "{ty:?}");
    }
}
