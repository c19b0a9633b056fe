//! Follows a type's [`Decoder`](queuellm_formats::decoder::Decoder) along one row.

use half::f16;

use super::factor;
use queuellm_formats::WeightType;
use queuellm_formats::decoder::{Field, LOW_HALVES};

/// The most columns that are decoded at a time. They are whole blocks of any type.
pub const DECODED_COLS: usize = 256;

/// The codes of `cols` columns from `first` on, and for every 16 of them the number that multiplies
/// their levels.
///
/// # Panics
/// If the type has no decoder.
#[inline]
pub fn decoded(
    ty: WeightType,
    [row, apart, _]: [&[u8]; 3],
    multiplier: f32,
    first: usize,
    cols: usize,
) -> ([u8; DECODED_COLS], [f32; DECODED_COLS / 16]) {
    let (decoder, (values, bytes)) = (ty.decoder().expect("a decoder"), ty.block());
    let (mut codes, mut scales) = ([0; DECODED_COLS], [0.0; DECODED_COLS / 16]);
    let blocks = row[ty.row_bytes(first)..][..ty.row_bytes(cols)].chunks_exact(bytes);
    for (block, start) in blocks.zip((0..).step_by(values)) {
        for (eight, out) in codes[start..][..values].chunks_exact_mut(8).enumerate() {
            let word = decoder.codes(block, eight);
            out[..4].copy_from_slice(&(word & LOW_HALVES).to_le_bytes());
            out[4..].copy_from_slice(&(word >> 4 & LOW_HALVES).to_le_bytes());
        }
        let mut common = decoder.unit * multiplier;
        if !decoder.block_scale.is_empty() {
            let bits = Field::read_all(decoder.block_scale, block, 0);
            common *= f16::from_bits(bits as u16).to_f32_const();
        }
        for col in (0..values).step_by(16) {
            let mut scale = common;
            if decoder.group.is_present() {
                let group = col >> decoder.group_cols.trailing_zeros();
                scale *= decoder.group_scales[decoder.group.read(block, group)];
            }
            if let Some(grid) = ty.scale_grid() {
                scale *= factor(grid.float, apart, (first + start + col) >> grid.col_shift);
            }
            scales[(start + col) / 16] = scale;
        }
    }
    (codes, scales)
}
