use super::{dequantize, dequantize_parts, quantize};
use crate::conformance::Random;
use queuellm_formats::{Float, WeightType};

/// Random blocks of a type, or what the `gguf` package makes of them.
pub fn fixture(ty: WeightType, extension: &str) -> Vec<u8> {
    let root = queuellm_base::in_checkout("").display().to_string();
    std::fs::read(format!("{root}/integration/fixtures/quant/{ty}.{extension}")).unwrap()
}

#[test]
fn every_type_decodes_as_the_gguf_package_does() {
    for ty in WeightType::ALL {
        let expected = fixture(ty, "f32");
        let mut values = vec![0.0; expected.len() / 4];
        dequantize(ty, &fixture(ty, "blocks"), &mut values);
        for (i, (value, expected)) in values.iter().zip(expected.as_chunks().0).enumerate() {
            assert_eq!(value.to_bits(), u32::from_le_bytes(*expected), "{ty:?}, value {i}");
        }
    }
}

#[test]
fn fp8_decodes_as_torch_does_and_affine_as_mlx_does() {
    for ty in WeightType::SCALED.into_iter().filter(|&ty| ty != WeightType::FP8(Float::BF16)) {
        let (stored, expected) = (fixture(ty, "blocks"), fixture(ty, "f32"));
        let mut values = vec![0.0; expected.len() / 4];
        let (codes, factors) = stored.split_at(ty.row_bytes(values.len()));
        let (scales, biases) = factors.split_at(ty.factor_row_bytes(values.len()));
        dequantize_parts(ty, [codes, scales, biases], &mut values);
        for (i, (value, &expected)) in values.iter().zip(expected.as_chunks().0).enumerate() {
            let expected = f32::from_le_bytes(expected);
            // MLX may fuse the multiplication and the addition.
            let slack = if matches!(ty, WeightType::FP8(_)) { 0.0 } else { 5e-7 };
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
