use super::{dequantize, quantize};
use crate::backend::conformance::Random;
use crate::checkpoint::WeightType;

/// Random blocks of a type, or what the `gguf` package makes of them.
pub fn fixture(ty: WeightType, extension: &str) -> Vec<u8> {
    let root = env!("CARGO_MANIFEST_DIR");
    std::fs::read(format!("{root}/integration/fixtures/quant/{ty:?}.{extension}")).unwrap()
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
fn quantising_picks_the_nearest_level() {
    let mut values = Random::new(1).floats(32 * 50);
    values[..32].fill(0.0);
    for (ty, steps) in [(WeightType::Q8_0, 127.0), (WeightType::Q4_0, 8.0)] {
        let (mut bytes, mut back) = (vec![0; ty.row_bytes(values.len())], vec![0.0; values.len()]);
        quantize(ty, &values, &mut bytes);
        dequantize(ty, &bytes, &mut back);
        for (block, back) in values.chunks(32).zip(back.chunks(32)) {
            let step = block.iter().fold(0f32, |most, value| most.max(value.abs())) / steps;
            for (value, back) in block.iter().zip(back) {
                // Q4_0 has no eighth level on the side opposite to its extreme.
                let clipped = ty == WeightType::Q4_0 && value.abs() > 7.49 * step;
                let limit = if clipped { 1.01 } else { 0.505 } * step;
                assert!((value - back).abs() <= limit, "{ty:?}: {value} became {back}");
            }
        }
    }
}
