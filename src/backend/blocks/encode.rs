//! Round-to-nearest quantisation, quick enough to apply to a draft model as it loads.

use half::f16;

use crate::checkpoint::WeightType;

/// Fills `out` with `values` as whole blocks of `ty`, which is Q8_0 or Q4_0.
pub fn quantize(ty: WeightType, values: &[f32], out: &mut [u8]) {
    assert!(values.len().is_multiple_of(32) && out.len() == ty.row_bytes(values.len()));
    let blocks = values.as_chunks().0.iter();
    match ty {
        WeightType::Q8_0 => blocks.zip(out.as_chunks_mut().0).for_each(|(v, out)| q8_0(v, out)),
        WeightType::Q4_0 => blocks.zip(out.as_chunks_mut().0).for_each(|(v, out)| q4_0(v, out)),
        _ => panic!("there is no quantiser for {ty:?}"),
    }
}

fn q8_0(values: &[f32; 32], out: &mut [u8; 34]) {
    let inverse = store_scale(extreme(values).abs() / 127.0, out);
    out[2..].copy_from_slice(&codes(values, inverse, -127.0, 127.0));
}

fn q4_0(values: &[f32; 32], out: &mut [u8; 18]) {
    // The range is lopsided, so the sign of the scale puts the extreme value on its longer side.
    let inverse = store_scale(extreme(values) / -8.0, out);
    let codes = codes(values, inverse, -8.0, 7.0);
    for i in 0..16 {
        out[2 + i] = codes[i].wrapping_add(8) & 15 | codes[16 + i].wrapping_add(8) << 4;
    }
}

/// The value of the greatest magnitude.
fn extreme(values: &[f32; 32]) -> f32 {
    let (mut low, mut high) = ([0f32; 4], [0f32; 4]);
    for four in values.as_chunks::<4>().0 {
        for i in 0..4 {
            low[i] = if four[i] < low[i] { four[i] } else { low[i] };
            high[i] = if four[i] > high[i] { four[i] } else { high[i] };
        }
    }
    let (low, high) = (low.into_iter().fold(0.0, f32::min), high.into_iter().fold(0.0, f32::max));
    if -low > high { low } else { high }
}

/// Opens a block with its scale, and returns the inverse of the scale as it was stored.
fn store_scale(scale: f32, out: &mut [u8]) -> f32 {
    let stored = f16::from_f32(scale);
    out[..2].copy_from_slice(&stored.to_le_bytes());
    if stored == f16::ZERO { 0.0 } else { stored.to_f32().recip() }
}

/// The nearest integers in two's complement.
fn codes(values: &[f32; 32], inverse: f32, low: f32, high: f32) -> [u8; 32] {
    // Adding 1.5 * 2^23 leaves the integer in the low bits. Unlike `round`, it vectorises anywhere.
    values.map(|value| ((value * inverse).clamp(low, high) + 12_582_912.0).to_bits() as u8)
}
