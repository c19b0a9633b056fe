use super::isa::Detected;
use super::{Cpu, Isa};
use crate::backend::conformance::attention::{Cache, shapes, tokens};
use crate::backend::conformance::products::Matrix;
use crate::backend::conformance::{Random, assert_same_bits, conformance_tests, rowwise};
use crate::backend::{Backend, KvType};
use crate::checkpoint::{RopePairing, WeightType};

/// Every set of kernels that this CPU can run.
fn backends(threads: usize) -> Vec<Cpu> {
    let mut all: Vec<_> = Isa::ALL.iter().flat_map(|&isa| Cpu::new(threads, Some(isa))).collect();
    match all[0].isa {
        #[cfg(target_arch = "x86_64")]
        Detected::Avx512(simd, Some(_)) => {
            all.push(Cpu { isa: Detected::Avx512(simd, None), ..Cpu::new(threads, None).unwrap() });
        }
        _ => assert!(matches!(all[all.len() - 1].isa, Detected::Portable(_))),
    }
    all
}

conformance_tests!(backends(2));

/// The results of every operation that rounds.
fn sample(cpu: &Cpu) -> Vec<f32> {
    let (random, mut out) = (&mut Random::new(9), Vec::new());
    for ty in WeightType::ALL {
        let matrix = Matrix::random(ty, 35, 2100, random);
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
    const GOLDEN: [(&str, u64); 4] = [
        ("cpu-avx512bf16-kvf16-v1", 0xd701_e915_d0b8_7a8e),
        ("cpu-avx512-kvf16-v1", 0x15d7_d384_6f2d_f2e2),
        ("cpu-avx2-kvf16-v1", 0xa845_5cd7_cfcb_5ba8),
        ("cpu-portable-kvf16-v1", 0xf429_37dc_2708_2196),
    ];
    let hash = |cpu: &Cpu| {
        let mix = |hash: u64, value: &f32| {
            (hash ^ u64::from(value.to_bits())).wrapping_mul(0x100_0000_01b3)
        };
        (cpu.numerics_id(KvType::F16), sample(cpu).iter().fold(0, mix))
    };
    let hashes: Vec<_> = backends(1).iter().map(hash).collect();
    assert!(
        hashes.iter().all(|(id, hash)| GOLDEN.contains(&(id, *hash))),
        "the arithmetic changed: raise KERNEL_VERSION and record {hashes:#x?}"
    );
}
