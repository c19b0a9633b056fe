use sha2::{Digest, Sha256};

use super::{dequantize, dequantize_parts, quantize};
use crate::conformance::Random;
use queuellm_formats::{ScaleGrid, WeightType};

/// Random blocks of a type, or what the `gguf` package makes of them.
pub fn fixture(ty: WeightType, extension: &str) -> Vec<u8> {
    read(&format!("{ty}.{extension}"))
}

fn read(name: &str) -> Vec<u8> {
    std::fs::read(queuellm_base::in_checkout("integration/fixtures/quant").join(name)).unwrap()
}

/// GGUF's types that have a decoder, or those that have none.
pub fn gguf_types(with_decoder: bool) -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().filter(move |ty| ty.decoder().is_some() == with_decoder)
}

/// `make_quant.py` decodes the same bytes.
#[test]
fn every_decoder_agrees_with_the_gguf_package_on_its_whole_codebook() {
    const BLOCKS: usize = 2048;
    let digests = String::from_utf8(read("digests.json")).unwrap();
    for ty in gguf_types(true) {
        let pieces = (0..BLOCKS * ty.block().1 / 32).map(|i| Sha256::digest(format!("{ty} {i}")));
        let mut values = vec![0.0; BLOCKS * ty.block().0];
        dequantize(ty, &pieces.flatten().collect::<Vec<_>>(), &mut values);
        let plain = |it: f32| if it.abs() < 2f32.powi(127) && it != 0.0 { it } else { 0.0 };
        let bytes = Vec::from_iter(values.into_iter().flat_map(|it| plain(it).to_le_bytes()));
        let digest = String::from_iter(Sha256::digest(bytes).iter().map(|it| format!("{it:02x}")));
        assert!(digests.contains(&format!(r#""{ty}": "{digest}""#)), "{ty} gives {digest}");
    }
}

#[test]
fn every_type_decodes_as_the_gguf_package_does() {
    for ty in gguf_types(false) {
        let expected = fixture(ty, "f32");
        let mut values = vec![0.0; expected.len() / 4];
        dequantize(ty, &fixture(ty, "blocks"), &mut values);
        for (i, (value, expected)) in values.iter().zip(expected.as_chunks().0).enumerate() {
            assert_eq!(value.to_bits(), u32::from_le_bytes(*expected), "{ty:?}, value {i}");
        }
    }
}

#[test]
fn types_with_scales_apart_decode_as_their_libraries_do() {
    // The second differs from the first only in the type of its scales.
    let named = WeightType::SCALED.into_iter().filter(|&ty| ty != WeightType::SCALED[1]);
    let from_mlx = [ScaleGrid::MX, ScaleGrid::NV].map(|grid| (WeightType::FP4(grid), "mlx."));
    for (ty, source) in named.map(|ty| (ty, "")).chain(from_mlx) {
        let [stored, expected] = ["blocks", "f32"].map(|it| fixture(ty, &format!("{source}{it}")));
        let mut values = vec![0.0; expected.len() / 4];
        let (codes, factors) = stored.split_at(ty.row_bytes(values.len()));
        let (scales, biases) = factors.split_at(ty.factor_row_bytes(values.len()));
        dequantize_parts(ty, [codes, scales, biases], 1.0, &mut values);
        for (i, (value, &expected)) in values.iter().zip(expected.as_chunks().0).enumerate() {
            let expected = f32::from_le_bytes(expected);
            // MLX may fuse the multiplication and the addition.
            let slack = if matches!(ty, WeightType::Affine { .. }) { 5e-7 } else { 0.0 };
            let agrees = (value - expected).abs() <= slack || value.is_nan() && expected.is_nan();
            assert!(agrees, "{ty}, value {i}: {value} is not {expected}");
        }
    }
}

#[test]
fn quantising_picks_the_nearest_level() {
    let mut values = Random::new(1).floats(32 * 50);
    values[..32].fill(0.0);
    let ty = WeightType::Q8_0;
    let (mut bytes, mut back) = (vec![0; ty.row_bytes(values.len())], vec![0.0; values.len()]);
    quantize(&values, &mut bytes);
    dequantize(ty, &bytes, &mut back);
    for (block, back) in values.chunks(32).zip(back.chunks(32)) {
        let step = block.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0;
        for (value, back) in block.iter().zip(back) {
            assert!((value - back).abs() <= 0.505 * step, "{value} became {back}");
        }
    }
}
