//! Widens MLX's codes of 2, 3, 5 and 6 bits, since the kernels know only those of 4 and 8.

use queuellm_formats::WeightType;

/// Whether the kernels need this type's codes widened.
pub fn is_odd(ty: WeightType) -> bool {
    matches!(ty, WeightType::Affine { bits, .. } if bits != 4 && bits != 8)
}

/// Gives each code of an odd width a byte, and puts it at the top.
pub fn widen(ty: WeightType, codes: &[u8], out: &mut [u8]) {
    match ty {
        WeightType::Affine { bits: 2, .. } => widen_by::<2>(codes, out),
        WeightType::Affine { bits: 3, .. } => widen_by::<3>(codes, out),
        WeightType::Affine { bits: 5, .. } => widen_by::<5>(codes, out),
        WeightType::Affine { bits: 6, .. } => widen_by::<6>(codes, out),
        _ => unreachable!("{ty:?} has no odd width"),
    }
}

fn widen_by<const BITS: usize>(codes: &[u8], out: &mut [u8]) {
    for (eight, out) in codes.as_chunks::<BITS>().0.iter().zip(out.as_chunks_mut().0) {
        let mut bytes = [0; 8];
        bytes[..BITS].copy_from_slice(eight);
        let mut word = u64::from_le_bytes(bytes);
        // Halves move apart, then quarters, then eighths.
        for (count, places) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)] {
            let low = ((1 << (count * BITS)) - 1) * places;
            word = word & low | (word >> (count * BITS) & low) << (8 * count);
        }
        *out = (word << (8 - BITS)).to_le_bytes();
    }
}
