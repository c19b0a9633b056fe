use super::isa::Detected;
use super::{Cpu, Isa};
use crate::blocks::dequantize;
use crate::blocks::tests::{fixture, gguf_types};
use crate::conformance::attention::{Cache, rounded, shapes, tokens, usual_shapes};
use crate::conformance::products::{Matrix, every_type};
use crate::conformance::{Random, assert_same_bits, conformance_tests, heads, rowwise};
use crate::{AttentionShape, Backend, KvType};
use queuellm_formats::{RopePairing, WeightType};

/// Every set of kernels that this CPU can run.
fn backends(threads: usize) -> Vec<Cpu> {
    let mut all: Vec<_> = Isa::ALL.iter().flat_map(|&isa| Cpu::new(threads, Some(isa))).collect();
    match all[0].isa {
        #[cfg(target_arch = "x86_64")]
        Detected::Avx512(simd, Some(_)) => {
            all.push(Cpu { isa: Detected::Avx512(simd, None), ..Cpu::new(threads, None).unwrap() });
        }
        #[cfg(target_arch = "aarch64")]
        Detected::Neon(simd, Some(_)) => {
            all.push(Cpu { isa: Detected::Neon(simd, None), ..Cpu::new(threads, None).unwrap() });
        }
        _ => assert!(matches!(all[all.len() - 1].isa, Detected::Portable(_))),
    }
    all
}

conformance_tests!(backends(2));

/// The blocks of a type's fixture, without those whose products would leave the range of f32.
fn fixture_blocks(ty: WeightType) -> Vec<Vec<u8>> {
    let (values, size) = ty.block();
    let usable = |block: &&[u8]| {
        let mut decoded = vec![0.0; values];
        dequantize(ty, block, &mut decoded);
        decoded.iter().all(|value| value.abs() < 1e9 && (*value == 0.0 || value.abs() > 1e-20))
    };
    fixture(ty, "blocks").chunks(size).filter(usable).map(Vec::from).collect()
}

/// The results of every operation that rounds.
fn sample(cpu: &Cpu) -> Vec<f32> {
    let (random, mut out) = (&mut Random::new(9), Vec::new());
    for ty in gguf_types(false) {
        let matrix = Matrix::of_blocks(ty, 35, 2100, &fixture_blocks(ty), random);
        out.extend(matrix.multiply(cpu, &random.floats(4 * matrix.cols), 35));
    }
    for shape in shapes().into_iter().take(4) {
        out.extend(Cache::new(cpu, shape).extend(0, &tokens(shape, 70, random)));
    }
    let (x, y) = (random.floats(70 * 258), random.floats(70 * 258));
    out.extend(rowwise::rms_norm(cpu, &x, &y[..258]));
    out.extend(rowwise::swiglu(cpu, &x, &y, 258));
    out.extend(rowwise::rope(cpu, &x, &y[..70 * 86], 86, RopePairing::Halves));
    out
}

#[test]
fn threads_change_no_bit() {
    for (one, five) in backends(1).iter().zip(backends(5)) {
        assert_same_bits(&sample(one), &sample(&five), &one.numerics_id(KvType::F16));
    }
}

#[test]
fn a_numerics_id_names_one_set_of_bits() {
    const GOLDEN: [(&str, u64); 5] = [
        ("cpu-avx512bf16-kvf16-v1", 0xd701_e915_d0b8_7a8e),
        ("cpu-avx512-kvf16-v1", 0x15d7_d384_6f2d_f2e2),
        ("cpu-avx2-kvf16-v1", 0xa845_5cd7_cfcb_5ba8),
        ("cpu-neon-kvf16-v1", 0xd348_b8ea_b35f_39d4),
        ("cpu-portable-kvf16-v1", 0xf429_37dc_2708_2196),
    ];
    let hash = |cpu: &Cpu| {
        (cpu.numerics_id(KvType::F16), sample(cpu).into_iter().map(f32::to_bits).fold(0, mix))
    };
    let hashes: Vec<_> = backends(1).iter().map(hash).collect();
    assert!(
        hashes.iter().all(|(id, hash)| GOLDEN.contains(&(id, *hash))),
        "the arithmetic changed: raise KERNEL_VERSION and record {hashes:#x?}"
    );
}

/// Nothing in them is summed across lanes, so x86 is a reference for Arm.
#[test]
fn quantised_products_have_the_same_bits_wherever_multiplies_and_adds_are_fused() {
    let is_float = |ty| {
        matches!(ty, WeightType::F32 | WeightType::F16 | WeightType::BF16 | WeightType::FP8(_))
    };
    for cpu in backends(1).iter().filter(|cpu| !matches!(cpu.isa, Detected::Portable(_))) {
        let (random, mut hash) = (&mut Random::new(13), 0);
        for ty in gguf_types(false).filter(|&ty| !is_float(ty)) {
            let matrix = Matrix::of_blocks(ty, 19, 800, &fixture_blocks(ty), random);
            for rows in [1, 7] {
                let out = matrix.multiply(cpu, &random.floats(rows * matrix.cols), 19);
                hash = out.into_iter().map(f32::to_bits).fold(hash, mix);
            }
        }
        assert_eq!(hash, 0x587e_2f45_b978_565e, "{:?} gives {hash:#x}", cpu.isa);
    }
}

#[test]
fn types_with_a_decoder_keep_their_bits_on_any_threads_and_instruction_set() {
    for cpu in [1, 5].into_iter().flat_map(backends) {
        let (random, mut hash) = (&mut Random::new(14), 0);
        for ty in every_type().filter(|ty| ty.decoder().is_some()) {
            let matrix = Matrix::random(ty, 35, 544, random);
            for rows in [1, 7] {
                let out = matrix.multiply(&cpu, &random.floats(rows * matrix.cols), 35);
                hash = out.into_iter().map(f32::to_bits).fold(hash, mix);
            }
        }
        let golden = if matches!(cpu.isa, Detected::Portable(_)) {
            0x116b_81e6_dbe4_e147
        } else {
            0x1244_dbf5_b130_e6e6
        };
        assert_eq!(hash, golden, "raise KERNEL_VERSION: {:?} gives {hash:#x}", cpu.isa);
    }
}

/// Otherwise every test here would pass on the portable kernels alone.
#[test]
#[cfg(target_arch = "aarch64")]
fn arm_gets_neon_with_dot_products_where_it_has_them() {
    let has_them = std::arch::is_aarch64_feature_detected!("dotprod");
    let isa = Detected::new(None).unwrap();
    assert!(matches!(isa, Detected::Neon(_, sdot) if sdot.is_some() == has_them), "{isa:?}");
}

/// The AVX-512 ids have no hash here yet: record them on a machine that has the instructions.
#[test]
fn products_by_heads_keep_their_bits_on_any_threads() {
    const GOLDEN: [(&str, u64); 3] = [
        ("cpu-avx2-", 0xb86f_a355_f16f_42f2),
        ("cpu-neon-", 0x3f0a_ef71_ed4e_6111),
        ("cpu-portable-", 0x0a47_8b32_0cfe_4ba0),
    ];
    let hash = |cpu: &Cpu| {
        let (random, mut hash) = (&mut Random::new(12), 0);
        for ty in [WeightType::F16, WeightType::Q4_K, WeightType::SCALED[0]] {
            for transposed in [false, true] {
                let case = heads::Case::random(ty, transposed, random);
                let out = case.multiply(cpu, &case.input(8, random), 150);
                hash = out.into_iter().map(f32::to_bits).fold(hash, mix);
            }
        }
        (cpu.numerics_id(KvType::F16), hash)
    };
    let [one, five] = [1, 5].map(|threads| backends(threads).iter().map(hash).collect::<Vec<_>>());
    assert_eq!(one, five);
    for (name, golden) in GOLDEN {
        let kept = one.iter().all(|(id, hash)| !id.starts_with(name) || *hash == golden);
        assert!(kept, "the arithmetic changed: raise KERNEL_VERSION and record {one:#x?}");
    }
}

/// So the hashes above hold the ids of 8-bit pages, and latent attention, to their bits too.
#[test]
fn every_kind_of_page_has_the_arithmetic_of_plain_f16() {
    for shape in shapes().into_iter().skip(4).chain(usual_shapes().into_iter().skip(1)) {
        let tokens = tokens(shape, 68, &mut Random::new(10));
        let stored = |part: &Vec<f32>| -> Vec<f32> {
            part.chunks(shape.head_dim).flat_map(|head| rounded(shape.kv_type, head)).collect()
        };
        let as_plain = tokens.iter().map(|[query, key, value]| {
            [query.clone(), stored(key), stored(if shape.latent.is_some() { key } else { value })]
        });
        let as_plain: Vec<_> = as_plain.collect();
        let plain = AttentionShape { latent: None, kv_type: KvType::F16, ..shape };
        for cpu in backends(2) {
            let [actual, wide] = [(shape, &tokens), (plain, &as_plain)].map(|(shape, tokens)| {
                let mut cache = Cache::new(&cpu, shape);
                cache.fill(&tokens[..66]);
                cache.extend(66, &tokens[66..])
            });
            let heads = wide.chunks(shape.head_dim).flat_map(|head| &head[..shape.value_dim()]);
            assert_same_bits(&actual, &heads.copied().collect::<Vec<_>>(), &format!("{shape:?}"));
        }
    }
}

/// Saved pages outlive the process, under the numerics id.
#[test]
fn a_numerics_id_names_one_form_of_saved_page() {
    for cpu in backends(1) {
        let mut hash = 0;
        for shape in shapes() {
            let mut cache = Cache::new(&cpu, shape);
            cache.fill(&tokens(shape, 30, &mut Random::new(11)));
            let bytes = cache.pages[0].bytes().iter();
            hash = bytes.fold(hash, |hash, &byte| mix(hash, byte.into()));
        }
        assert_eq!(hash, 0xd4cc_9d39_0881_e26e, "raise KERNEL_VERSION and record {hash:#x}");
    }
}

fn mix(hash: u64, bits: u32) -> u64 {
    (hash ^ u64::from(bits)).wrapping_mul(0x100_0000_01b3)
}
