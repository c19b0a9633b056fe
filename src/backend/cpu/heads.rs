//! Products in which every head has a small matrix of its own.
//!
//! A few rows of weights are decoded to f32 at a time, so any type serves, in either orientation.

use std::ops::Range;

use super::pool::Pool;
use super::simd::{Simd, with_count};
use super::storage::{Rows, as_bytes};
use crate::blocks::DECODED_COLS;
use crate::{Band, HeadProduct, blocks};
use queuellm_base::memory::Region;
use queuellm_formats::WeightType;

/// Weights that are decoded together, and stay in the first-level cache.
const TILE_VALUES: usize = 4096;
/// Rows of activations that share one decoding, and those that share each load.
const BLOCK_ROWS: usize = 96;
const TILE_ROWS: usize = 3;

pub fn multiply<S: Simd>(
    s: S,
    pool: &Pool,
    x: &Rows,
    band: Band<'_, Region>,
    map: HeadProduct,
    out: &mut Rows,
) {
    let HeadProduct { from, weights, to, transposed } = map;
    let (heads, cols) = (from.heads_in(x.cols), band.cols);
    let sides = if transposed { (weights.len, cols) } else { (cols, weights.len) };
    assert!(sides == (from.len, to.len) && band.rows.end <= heads * weights.stride);
    out.reshape(x.rows, heads * to.stride);
    let (out, band) = (&*out, &band);
    let in_band = band.rows.start / weights.stride..band.rows.end.div_ceil(weights.stride);
    let (blocks, tile_weights) = (x.rows.div_ceil(BLOCK_ROWS), (TILE_VALUES / cols / 4).max(1) * 4);
    let cycles = in_band.len() * weights.len * cols * (x.rows + 8) / 16;
    pool.run(in_band.len() * blocks, cycles, &|unit, scratch| {
        let (head, first_row) = (in_band.start + unit / blocks, unit % blocks * BLOCK_ROWS);
        let (own, end_row) = (weights.of(head), x.rows.min(first_row + BLOCK_ROWS));
        let present = own.start.max(band.rows.start)..own.end.min(band.rows.end);
        for first in present.clone().step_by(tile_weights) {
            let count = tile_weights.min(present.end - first);
            let [in_band, within] =
                [band.rows.start, own.start].map(|base| first - base..first - base + count);
            let tile = scratch.get_mut::<f32>(0..count * cols);
            decode(s, band, in_band, tile);
            let (x_cols, out_cols) = match transposed {
                true => (part_of(from.of(head), &within), to.of(head)),
                false => (from.of(head), part_of(to.of(head), &within)),
            };
            for row in (first_row..end_row).step_by(TILE_ROWS) {
                with_count!(ROWS = TILE_ROWS.min(end_row - row), TILE_ROWS, {
                    let x: [_; ROWS] = std::array::from_fn(|i| &x.row(row + i)[x_cols.clone()]);
                    // SAFETY: `out` is borrowed exclusively, and no other unit has this head of
                    // these rows.
                    let out =
                        std::array::from_fn(|i| unsafe { out.part(row + i, out_cols.clone()) });
                    s.enter(
                        #[inline(always)]
                        || match transposed {
                            true => accumulate(s, x, tile, within.start == 0, out),
                            false => dots(s, x, tile, out),
                        },
                    )
                });
            }
        }
    });
}

fn part_of(whole: Range<usize>, part: &Range<usize>) -> Range<usize> {
    whole.start + part.start..whole.start + part.end
}

/// Fills the tile with some rows, which count from the band's first.
fn decode<S: Simd>(s: S, band: &Band<'_, Region>, rows: Range<usize>, tile: &mut [f32]) {
    let Band { ty, cols, .. } = *band;
    let parts = |rows| band.parts(rows).map(|part| &band.buffer[part]);
    match ty {
        WeightType::F16 if cols.is_multiple_of(S::LANES) => {
            let [codes, ..] = parts(rows);
            s.enter(
                #[inline(always)]
                || {
                    for (out, codes) in
                        tile.chunks_exact_mut(S::LANES).zip(codes.chunks_exact(2 * S::LANES))
                    {
                        s.store(s.load_f16(codes), out);
                    }
                },
            );
        }
        WeightType::FP8(grid) if cols.is_multiple_of(S::LANES) => {
            for (row, out) in rows.zip(tile.chunks_mut(cols)) {
                let [codes, scales, _] = parts(row..row + 1);
                let scales = blocks::factors(grid.float, scales);
                s.enter(
                    #[inline(always)]
                    || {
                        for ((out, codes), scale) in
                            out.chunks_mut(grid.cols()).zip(codes.chunks(grid.cols())).zip(scales)
                        {
                            for (out, codes) in
                                out.chunks_exact_mut(S::LANES).zip(codes.chunks_exact(S::LANES))
                            {
                                // SAFETY: the chunk is as long as the read.
                                let small = unsafe { s.read_e4m3(codes.as_ptr()) };
                                s.store(s.mul(small, s.splat(256.0 * scale)), out);
                            }
                        }
                    },
                );
            }
        }
        WeightType::FP8(_) => {
            rows.zip(tile.chunks_mut(cols)).for_each(|(row, out)| band.dequantize_row(row, out));
        }
        _ if ty.decoder().is_some() => {
            for (row, out) in rows.zip(tile.chunks_mut(cols)) {
                let parts = parts(row..row + 1);
                s.enter(
                    #[inline(always)]
                    || follow_decoder(s, ty, parts, band.multiplier, out),
                );
            }
        }
        // In every other type, rows side by side are stored as one long row would be.
        _ => {
            let parts = parts(rows);
            s.enter(
                #[inline(always)]
                || blocks::dequantize_inline(ty, parts, tile),
            );
        }
    }
}

/// Fills `out` with one row of a type that has a decoder.
#[inline(always)]
fn follow_decoder<S: Simd>(
    s: S,
    ty: WeightType,
    parts: [&[u8]; 3],
    multiplier: f32,
    out: &mut [f32],
) {
    let levels = ty.decoder().expect("a decoder").levels;
    for (index, out) in out.chunks_mut(DECODED_COLS).enumerate() {
        let first = index * DECODED_COLS;
        let (codes, scales) = blocks::decoded(ty, parts, multiplier, first, out.len());
        for (word, out) in out.chunks_mut(4 * S::LANES).enumerate() {
            let col = word * 4 * S::LANES;
            let bytes = [s.look_up(levels, s.load_words(&codes[col..]))];
            for (i, out) in out.chunks_exact_mut(S::LANES).enumerate() {
                let scale = s.splat(scales[(col + i * S::LANES) / 16]);
                s.store(s.mul(s.load_i8(&as_bytes(&bytes)[i * S::LANES..]), scale), out);
            }
        }
    }
}

/// `out[r][i]` is the dot product of `x[r]` with row `i` of the tile.
#[inline(always)]
fn dots<S: Simd, const ROWS: usize>(
    s: S,
    x: [&[f32]; ROWS],
    tile: &[f32],
    out: [&mut [f32]; ROWS],
) {
    let (cols, count) = (x[0].len(), out[0].len());
    let whole = cols - cols % S::LANES;
    assert!(x.iter().all(|x| x.len() == cols));
    for first in (0..count).step_by(4) {
        let mut w = [tile; 4];
        for i in 0..4 {
            // A short tile repeats its last row.
            w[i] = &tile[(first + i).min(count - 1) * cols..][..cols];
        }
        let mut sums = [[s.splat(0.0); 4]; ROWS];
        let mut at = 0;
        while at < whole {
            for i in 0..4 {
                for row in 0..ROWS {
                    // SAFETY: all these rows have `cols` values.
                    let (w, x) = unsafe { (vector(s, w[i], at), vector(s, x[row], at)) };
                    sums[row][i] = s.mul_add(w, x, sums[row][i]);
                }
            }
            at += S::LANES;
        }
        for row in 0..ROWS {
            let mut sums = sums[row];
            if whole < cols {
                sums = add_tails(s, sums, w.map(|w| &w[whole..]), &x[row][whole..]);
            }
            match out[row][first..].first_chunk_mut() {
                Some(four) => *four = s.sums(sums),
                None => out[row][first..].copy_from_slice(&s.sums(sums)[..count - first]),
            }
        }
    }
}

#[cold]
fn add_tails<S: Simd>(s: S, sums: [S::Floats; 4], w: [&[f32]; 4], x: &[f32]) -> [S::Floats; 4] {
    std::array::from_fn(|i| s.mul_add(s.load_some(w[i]), s.load_some(x), sums[i]))
}

/// Adds the tile's rows to `out` one after another, each times its value of `x`. So where a head's
/// rows are cut into tiles and bands changes no bit.
#[inline(always)]
fn accumulate<S: Simd, const ROWS: usize>(
    s: S,
    x: [&[f32]; ROWS],
    tile: &[f32],
    opens: bool,
    mut out: [&mut [f32]; ROWS],
) {
    let (count, cols) = (x[0].len(), out[0].len());
    let whole = cols - cols % (4 * S::LANES);
    assert!(tile.len() == count * cols && x.iter().all(|x| x.len() == count));
    if opens {
        out.iter_mut().for_each(|out| out.fill(0.0));
    }
    for start in (0..whole).step_by(4 * S::LANES) {
        let mut sums = [[s.splat(0.0); 4]; ROWS];
        for row in 0..ROWS {
            let out = &out[row][start..][..4 * S::LANES];
            for i in 0..4 {
                sums[row][i] = s.load(&out[i * S::LANES..]);
            }
        }
        for index in 0..count {
            for i in 0..4 {
                // SAFETY: the tile has `count` rows, and the vector ends within `whole`.
                let w = unsafe { vector(s, tile, index * cols + start + i * S::LANES) };
                for row in 0..ROWS {
                    sums[row][i] = s.mul_add(w, s.splat(x[row][index]), sums[row][i]);
                }
            }
        }
        for row in 0..ROWS {
            let out = &mut out[row][start..][..4 * S::LANES];
            for i in 0..4 {
                s.store(sums[row][i], &mut out[i * S::LANES..]);
            }
        }
    }
    for start in (whole..cols).step_by(S::LANES) {
        for row in 0..ROWS {
            let mut sum = s.load_some(&out[row][start..]);
            for (weights, &x) in tile.chunks(cols).zip(x[row]) {
                sum = s.mul_add(s.load_some(&weights[start..]), s.splat(x), sum);
            }
            s.store_some(sum, &mut out[row][start..]);
        }
    }
}

/// # Safety
/// `values` has a whole vector from `at` on.
#[inline(always)]
unsafe fn vector<S: Simd>(s: S, values: &[f32], at: usize) -> S::Floats {
    // SAFETY: the caller vouches for the length.
    unsafe { s.read(values.as_ptr().add(at).cast()) }
}
