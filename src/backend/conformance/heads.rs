//! Checks of the operations that treat a row as a run of heads.

use super::products::{Matrix, every_type};
use super::{Random, assert_same_bits, dot, download, rowwise, upload};
use crate::{Backend, HeadPart, HeadProduct};
use queuellm_formats::WeightType;

const HEADS: usize = 3;
/// What the columns that an operation must not touch begin with.
const UNTOUCHED: f32 = 7.5;

/// A product whose every part lies in the middle of its head.
pub struct Case {
    matrix: Matrix,
    map: HeadProduct,
}

impl Case {
    pub fn random(ty: WeightType, transposed: bool, random: &mut Random) -> Self {
        // Where the type allows it, one orientation has whole vectors and the other does not.
        let cols = if transposed == (ty == WeightType::F32) { 70 } else { 144 };
        let weights = HeadPart { stride: 50, start: 6, len: 37 };
        let matrix = Matrix::random(ty, HEADS * weights.stride, cols, random);
        let padded = |len| HeadPart { stride: len + 5, start: 2, len };
        let (short, long) = (padded(weights.len), padded(matrix.cols));
        let (from, to) = if transposed { (short, long) } else { (long, short) };
        Self { matrix, map: HeadProduct { from, weights, to, transposed } }
    }

    /// As a model has it: whole vectors, at offsets of whole vectors.
    fn aligned(transposed: bool, random: &mut Random) -> Self {
        let weights = HeadPart { stride: 104, start: 8, len: 96 };
        let matrix = Matrix::random(WeightType::Q8_0, HEADS * weights.stride, 160, random);
        let [short, long] = [96, 160].map(|len| HeadPart { stride: len + 12, start: 4, len });
        let (from, to) = if transposed { (short, long) } else { (long, short) };
        Self { matrix, map: HeadProduct { from, weights, to, transposed } }
    }

    pub fn input(&self, rows: usize, random: &mut Random) -> Vec<f32> {
        random.floats(rows * HEADS * self.map.from.stride)
    }

    pub fn multiply(&self, backend: &impl Backend, x: &[f32], band_rows: usize) -> Vec<f32> {
        let [cols, out_cols] = [self.map.from, self.map.to].map(|part| HEADS * part.stride);
        let mut out = upload(backend, &vec![UNTOUCHED; x.len() / cols * out_cols], out_cols);
        let x = upload(backend, x, cols);
        self.matrix.each_band(backend, band_rows, |band| {
            backend.head_product(&x, band, self.map, &mut out);
        });
        download(backend, out)
    }
}

fn cases(random: &mut Random) -> Vec<(String, Case)> {
    let kinds = every_type().flat_map(|ty| [(ty, false), (ty, true)]);
    kinds.map(|kind| (format!("{kind:?}"), Case::random(kind.0, kind.1, random))).collect()
}

pub fn small_head_products_match_f64(backend: &impl Backend) {
    let random = &mut Random::new(25);
    let cases = [false, true].map(|transposed| {
        (format!("transposed: {transposed}"), Case::random(WeightType::Q8_0, transposed, random))
    });
    check_against_f64(backend, &cases, random);
}

/// Three of a model's heads, or of its transposed experts, cut to 128 rows of weights if they have many.
pub fn shape_matches_f64(
    backend: &impl Backend,
    (ty, cols): (WeightType, usize),
    mut map: HeadProduct,
) {
    let random = &mut Random::new(26);
    if map.weights.stride > 512 {
        map.weights = HeadPart::whole(128);
        *(if map.transposed { &mut map.from } else { &mut map.to }) = map.weights;
    }
    let matrix = Matrix::random(ty, HEADS * map.weights.stride, cols, random);
    check_against_f64(backend, &[(format!("{map:?}"), Case { matrix, map })], random);
}

pub fn head_products_match_f64(backend: &impl Backend) {
    let random = &mut Random::new(21);
    check_against_f64(backend, &cases(random), random);
}

fn check_against_f64<B: Backend>(backend: &B, cases: &[(String, Case)], random: &mut Random) {
    // Otherwise the next check shows that bands which end within a head are right too.
    let cuts: &[usize] = if B::BANDS_DECIDE_BITS { &[150, 23] } else { &[150] };
    for ((what, case), &band_rows) in cases.iter().flat_map(|it| cuts.iter().map(move |c| (it, c)))
    {
        let (HeadProduct { from, weights, to, transposed }, cols) = (case.map, case.matrix.cols);
        let (values, x) = (case.matrix.values(), case.input(2, random));
        let out = case.multiply(backend, &x, band_rows);
        assert_eq!(out.len(), 2 * HEADS * to.stride);
        for (at, &actual) in out.iter().enumerate() {
            let (head, index) = (at / to.stride, (at % to.stride).wrapping_sub(to.start));
            if index >= to.len {
                assert_eq!(actual, UNTOUCHED, "{what}: [{at}]");
                continue;
            }
            let own = &values[weights.of(head % HEADS).start * cols..][..weights.len * cols];
            let w: Vec<f32> = match transposed {
                true => own.iter().copied().skip(index).step_by(cols).collect(),
                false => own[index * cols..][..cols].to_vec(),
            };
            let x = &x[from.of(head)];
            let error = (f64::from(actual) - dot(x, &w)).abs();
            let tolerance = 2e-6 + B::WEIGHT_ROUNDING;
            assert!(
                error <= tolerance * (dot(x, x) * dot(&w, &w)).sqrt(),
                "{what}: [{at}] {error}"
            );
        }
    }
}

pub fn head_products_do_not_depend_on_rows_or_bands<B: Backend>(backend: &B) {
    let random = &mut Random::new(22);
    for (index, (what, case)) in cases(random).into_iter().enumerate() {
        let rows = if index < 2 { 101 } else { 3 };
        let mut x = case.input(rows, random);
        x[case.map.from.start] = f32::NAN;
        let whole = case.multiply(backend, &x, 150);
        for band_rows in [7, 64] {
            let cut = B::BANDS_DECIDE_BITS.then(|| case.multiply(backend, &x, band_rows));
            let together = cut.as_ref().unwrap_or(&whole);
            let alone = case.multiply(backend, &x[x.len() / rows * (rows - 1)..], band_rows);
            assert_same_bits(&alone, &together[together.len() - alone.len()..], &what);
        }
    }
}

pub fn aligned_head_products_match_f64_whatever_the_rows(backend: &impl Backend) {
    const ROWS: usize = 67;
    let random = &mut Random::new(26);
    for transposed in [false, true] {
        let cases = [(format!("transposed: {transposed}"), Case::aligned(transposed, random))];
        check_against_f64(backend, &cases, random);
        let [(what, case)] = cases;
        let x = case.input(ROWS, random);
        let together = case.multiply(backend, &x, 150);
        let rows =
            Vec::from_iter(x.chunks(x.len() / ROWS).zip(together.chunks(together.len() / ROWS)));
        for (x, expected) in [9, 30, 66].map(|row| rows[row]) {
            assert_same_bits(&case.multiply(backend, x, 150), expected, &what);
        }
        // A power of two changes no rounding, even beyond the range of f16.
        for size in [2f32.powi(-40), 2f32.powi(40)] {
            let x = Vec::from_iter(rows[0].0.iter().map(|x| x * size));
            let resize = |&out: &f32| if out == UNTOUCHED { out } else { out * size };
            let expected = Vec::from_iter(rows[0].1.iter().map(resize));
            assert_same_bits(&case.multiply(backend, &x, 150), &expected, &what);
        }
    }
}

pub fn copy_heads_is_exact(backend: &impl Backend) {
    let from = HeadPart { stride: 40, start: 3, len: 21 };
    let to = HeadPart { stride: 30, start: 8, len: 21 };
    let x = Random::new(23).floats(5 * HEADS * from.stride);
    let mut expected = vec![UNTOUCHED; 5 * HEADS * to.stride];
    let mut out = upload(backend, &expected, HEADS * to.stride);
    backend.copy_heads(&upload(backend, &x, HEADS * from.stride), from, to, &mut out);
    for head in 0..5 * HEADS {
        expected[to.of(head)].copy_from_slice(&x[from.of(head)]);
    }
    assert_same_bits(&download(backend, out), &expected, "copy_heads");
}

pub fn a_head_is_normalised_as_a_row_would_be(backend: &impl Backend) {
    let mut random = Random::new(24);
    let (x, weight) = (random.floats(4 * HEADS * 21), random.floats(21));
    let mut out = backend.new_rows(x.len()).unwrap();
    let (heads, weight_row) = (upload(backend, &x, HEADS * 21), upload(backend, &weight, 21));
    backend.rms_norm(&heads, &weight_row, 0.01, &mut out);
    assert_same_bits(&download(backend, out), &rowwise::rms_norm(backend, &x, &weight), "heads");
}
