//! Round-to-nearest quantisation, quick enough to apply to a draft model as it loads.

use half::f16;

use queuellm_formats::WeightType;

/// Fills `out` with `values` as whole blocks of Q8_0.
pub fn quantize(values: &[f32], out: &mut [u8]) {
    assert!(
        values.len().is_multiple_of(32) && out.len() == WeightType::Q8_0.row_bytes(values.len())
    );
    values.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(v, out)| q8_0(v, out));
}

fn q8_0(values: &[f32; 32], out: &mut [u8; 34]) {
    let inverse = store_scale(extreme(values).abs() / 127.0, out);
    out[2..].copy_from_slice(&codes(values, inverse));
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
fn codes(values: &[f32; 32], inverse: f32) -> [u8; 32] {
    // Adding 1.5 * 2^23 leaves the integer in the low bits. Unlike `round`, it vectorises anywhere.
    values.map(|value| ((value * inverse).clamp(-127.0, 127.0) + 12_582_912.0).to_bits() as u8)
}
