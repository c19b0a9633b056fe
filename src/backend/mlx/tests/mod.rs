//! These run on Metal on a Mac, and in the emulator on Linux.

#[cfg(not(target_os = "macos"))]
mod emulator;
mod memory;
mod schedules;

use std::fs;

use sha2::{Digest, Sha256};

use super::*;
use crate::conformance::attention::{Cache, shapes, tokens};
use crate::conformance::heads::Case;
use crate::conformance::products::{Matrix, every_type};
use crate::conformance::{self, assert_same_bits, conformance_tests, rowwise};
use queuellm_base::error::failed;
use queuellm_base::memory::GIB;

/// Every slab has a buffer of its own, scratch holds the least that it can, and any launch is enough
/// for the GPU. So work is cut wherever it can be, and never spread.
const CRAMPED: Tuning = Tuning {
    busy_groups: 1,
    most_flops: usize::MAX,
    slack_bytes: 0,
    scratch_bytes: 0,
    window_bytes: 0,
    growth_bytes: 0,
};

fn open_with(tuning: Tuning) -> Mlx {
    Mlx::new(Device::open().unwrap(), tuning).unwrap()
}

fn backends() -> [Mlx; 1] {
    [open_with(Tuning::METAL)]
}

conformance_tests!(backends());

/// A sum could hide one wrong weight within the tolerance. The conformance checks put every band at an
/// odd address, so here they lie as files have them.
#[test]
fn every_weight_is_decoded_in_its_place_at_any_alignment() {
    let (mlx, random) = (open_with(Tuning::METAL), &mut Random::new(1));
    let halfway = [WeightType::F32, WeightType::SCALED[2]].map(|ty| (ty, 2));
    for (ty, offset) in every_type().map(|ty| (ty, 0)).chain(halfway) {
        let matrix = Matrix::random(ty, 6, 260, random);
        let cols = matrix.cols;
        let identity = Vec::from_iter((0..cols * cols).map(|i| f32::from(i / cols == i % cols)));
        let (identity, mut out) =
            (conformance::upload(&mlx, &identity, cols), mlx.new_rows(6 * cols).unwrap());
        matrix.each_band(&mlx, 6, |band| {
            mlx.at_offset(&band, offset, |band| mlx.product(&identity, band, 6, &mut out));
        });
        let transposed = conformance::download(&mlx, out);
        for (at, &expected) in matrix.values().iter().enumerate() {
            let actual = transposed[at % cols * 6 + at / cols];
            // The reference rounds an affine code times its scale, before it adds the bias.
            let is_close =
                matches!(ty, WeightType::Affine { .. }) && (actual - expected).abs() < 2e-5;
            assert!(actual == expected || is_close, "{ty:?}: [{at}] is {actual}, not {expected}");
        }
    }
}

#[test]
fn a_failure_stays_and_leaves_nothing_waiting() {
    let (mlx, error) = (Mlx::open().unwrap(), failed!("the GPU is gone"));
    let [mut x, y] = [(); 2].map(|()| conformance::upload(&mlx, &[1.0], 1));
    mlx.note(Err(error.clone()));
    mlx.note(Err(failed!("a later one")));
    mlx.add(&mut x, &y);
    assert_eq!(mlx.download(&mut x), Err(error.clone()));
    assert_eq!(x.values(), [1.0]);
    assert_eq!(mlx.fence(&mlx.buffer_allocator()(1).unwrap()), Err(error));
}

#[test]
fn any_budget_is_held_within_the_working_set() {
    let mut mlx = Mlx::open().unwrap();
    assert_eq!(mlx.device.working_set.is_some(), mlx.device.is_metal);
    assert_eq!(mlx.device.resource_limit.is_some(), mlx.device.is_metal);
    mlx.device.working_set = Some(1000);
    assert_eq!(mlx.default_budget(), 900);

    mlx.device.working_set = Some(20 * GIB);
    assert_eq!([17, 18, 27].map(|it| mlx.usable_budget(it * GIB) / GIB), [17, 18, 18]);
    assert_eq!(mlx.device.warning_for(18 * GIB), None);
    let warning = mlx.device.warning_for(27 * GIB).unwrap();
    assert!(warning.contains("iogpu.wired_limit_mb=30720"), "{warning}");
}

#[test]
fn a_counting_backend_says_what_a_product_moves() {
    let (mlx, random) = (Mlx::counting().unwrap(), &mut Random::new(2));
    let (matrix, x) = (Matrix::random(WeightType::Q6_K, 40, 512, random), random.floats(512));
    matrix.multiply(&mlx, &x, 25);
    let Launches { count, bytes } = mlx.take_counts().by_kernel["multiply"];
    let tables = 2 * 4 * launch::ARGUMENT_WORDS as u64;
    assert_eq!((count, bytes), (2, 40 * 420 + 2 * 4 * 512 + 4 * 40 + tables));
}

#[test]
fn an_installed_library_is_found_through_a_link() {
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().canonicalize().unwrap().join(path);
    for folder in ["prefix/bin", "prefix/lib"] {
        fs::create_dir_all(at(folder)).unwrap();
    }
    fs::write(at("prefix/bin/queuellm"), "").unwrap();
    std::os::unix::fs::symlink(at("prefix/bin/queuellm"), at("link")).unwrap();
    assert_eq!(device::installed_library(&at("link")), None);
    for library in ["prefix/lib/mlx.metallib", "prefix/bin/mlx.metallib"].map(at) {
        fs::write(&library, "").unwrap();
        assert_eq!(device::installed_library(&at("link")), Some(library));
    }
}

/// A GPU rounds its sums in its own way, so only the emulator's bits are recorded.
#[test]
fn a_kernel_version_names_one_set_of_bits() {
    let (random, mut values) = (&mut Random::new(5), Vec::new());
    let mlx = Mlx::open().unwrap();
    for ty in every_type() {
        let matrix = Matrix::random(ty, 3, 700, random);
        values.extend(matrix.multiply(&mlx, &random.floats(matrix.cols), 3));
        let case = Case::random(ty, true, random);
        values.extend(case.multiply(&mlx, &case.input(1, random), 64));
    }
    for shape in shapes() {
        values.extend(Cache::new(&mlx, shape).extend(0, &tokens(shape, 70, random)));
    }
    let (x, y) = (random.floats(4 * 258), random.floats(4 * 258));
    values.extend(rowwise::rms_norm(&mlx, &x, &y[..258]));
    values.extend(rowwise::swiglu(&mlx, &x, &y, 258));
    values.extend(rowwise::rope(&mlx, &x, &y[..4 * 86], 86, RopePairing::Halves));
    values.extend(schedules::branches(&mlx));
    // Where bands are cut decides some bits.
    values.push(Mlx::BAND_BYTES as f32);
    let hash = Sha256::digest(Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes)));
    let hash = u64::from_be_bytes(*hash.first_chunk().unwrap());
    let is_recorded = (KERNEL_VERSION, hash) == (2, 0x7947_98c4_5d48_7af7);
    assert!(is_recorded || mlx.device.is_metal, "raise KERNEL_VERSION; record {hash:#x}");
}
