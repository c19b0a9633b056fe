//! These run on the test driver, or with `TEST_REAL_GPU=1` on the machine's GPU.
#![allow(unsafe_code)]

#[path = "../../../integration/gpu/mod.rs"]
mod gpu;

mod attention;

use std::os::unix::ffi::OsStrExt;

use sha2::{Digest, Sha256};

use super::*;
use crate::conformance::attention::{Cache, shapes, tokens};
use crate::conformance::products::{Matrix, every_type, first_types};
use crate::conformance::{self, Random, assert_same_bits, conformance_tests, rowwise};
use queuellm_formats::{Factors, Tensor};

fn open_with(budget: Option<u64>) -> Cuda {
    gpu::load_driver();
    Cuda::open(budget).unwrap()
}

pub fn open() -> Cuda {
    open_with(None)
}

fn backends() -> [Cuda; 1] {
    [open()]
}

conformance_tests!(
    #[ignore = "needs g++ or a GPU"]
    backends()
);

#[test]
fn the_ptx_was_made_from_these_kernels() {
    let folder = queuellm_base::in_checkout("src/backend/cuda/kernels");
    let mut hash = Sha256::new();
    for path in gpu::files_in(&folder) {
        if path.extension().is_some_and(|ending| ending.as_bytes().starts_with(b"cu")) {
            hash.update(std::fs::read(path).unwrap());
        }
    }
    let hash: String = hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    for (_, ptx) in PTX {
        assert!(ptx.lines().next().unwrap().ends_with(&hash), "run kernels/compile.py");
    }
}

/// A sum could hide one wrong weight within the tolerance.
#[test]
#[ignore = "needs g++ or a GPU"]
fn every_weight_is_decoded_in_its_place() {
    let (cuda, random) = (open(), &mut Random::new(1));
    for (ty, cols) in every_type().flat_map(|ty| [(ty, 77), (ty, 512)]) {
        let matrix = Matrix::random(ty, 5, cols, random);
        let cols = matrix.cols;
        let identity: Vec<_> = (0..cols * cols).map(|i| f32::from(i / cols == i % cols)).collect();
        let (transposed, weights) = (matrix.multiply(&cuda, &identity, 5), matrix.values());
        for (row, weights) in weights.chunks(cols).enumerate() {
            for (col, &expected) in weights.iter().enumerate() {
                let run = weights[col / 32 * 32..].iter().take(32);
                let largest = run.fold(0.0, |largest, weight| weight.abs().max(largest));
                let actual = transposed[5 * col + row];
                let is_close = (actual - expected).abs() <= largest / 512.0;
                assert!(is_close, "{ty:?}, row {row}, column {col}: {actual} is not {expected}");
            }
        }
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn tiles_slices_and_pieces_change_no_bit() {
    let (cuda, random) = (open(), &mut Random::new(2));
    let fp8 = WeightType::SCALED[0];
    for (ty, rows, cols) in
        [(WeightType::Q6_K, 133, 3328), (WeightType::F32, 70, 1300), (fp8, 300, 333)]
    {
        let matrix = Matrix::random(ty, rows, cols, random);
        let x = random.floats(150 * cols);
        matrix.check(&cuda, &x[..2 * cols], 1e-3);
        let narrow: Vec<_> =
            x.chunks(31 * cols).flat_map(|x| matrix.multiply(&cuda, x, 32)).collect();
        for tokens in [1, 50, 150] {
            let together = matrix.multiply(&cuda, &x[..tokens * cols], rows);
            assert_same_bits(
                &together,
                &narrow[..tokens * rows],
                &format!("{ty:?}, {tokens} rows"),
            );
        }
    }
}

/// Forty matrices of uneven rows and tokens are more than a launch takes, and need several slices.
#[test]
#[ignore = "needs g++ or a GPU"]
fn resident_products_share_launches_and_keep_their_bits() {
    let (cuda, random) = (open(), &mut Random::new(7));
    for (ty, count, most_tokens) in
        [(WeightType::BF16, 40, 2), (WeightType::Q8_0, 3, 70), (WeightType::F32, 2, 3)]
    {
        let (rows, cols) = (33, 2560);
        let experts = Vec::from_iter((0..count).map(|_| Matrix::random(ty, rows, cols, random)));
        let resident = Vec::from_iter(experts.iter().map(|matrix| matrix.resident(&cuda)));
        let mut ends = vec![0];
        (0..count).for_each(|at| ends.push(ends[at] + if at == 1 { most_tokens } else { 1 }));
        let (tokens, x) = (ends[count], random.floats(ends[count] * cols));
        let mut operand = cuda.new_operand(tokens, cols).unwrap();
        let mut out = cuda.new_rows(tokens * rows).unwrap();
        cuda.prepare(&conformance::upload(&cuda, &x, cols), ty, &mut operand);
        let alone = experts.iter().zip(ends.windows(2));
        let alone =
            alone.flat_map(|(it, own)| it.multiply(&cuda, &x[own[0] * cols..own[1] * cols], rows));
        let alone = Vec::from_iter(alone);
        cuda.finish().unwrap();

        let before = gpu::counts();
        for ((matrix, buffer), own) in experts.iter().zip(&resident).zip(ends.windows(2)) {
            let band = Band::new(buffer, 3, matrix.tensor(), 0..rows);
            cuda.product_of_rows((&operand, own[0]..own[1]), band, rows, &mut out);
        }
        assert_same_bits(&conformance::download(&cuda, out), &alone, &format!("{ty:?}"));
        if let (Some(before), Some(after)) = (before, gpu::counts()) {
            assert_eq!(after.launches - before.launches, count.div_ceil(32) as u64);
        }
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn a_band_takes_anothers_place_only_after_the_products_with_that() {
    let (cuda, random) = (open(), &mut Random::new(8));
    let [old, new] = [(); 2].map(|()| Matrix::random(WeightType::Q8_0, 3, 64, random));
    let (x, mut operand) = (random.floats(64), cuda.new_operand(1, 64).unwrap());
    cuda.prepare(&conformance::upload(&cuda, &x, 64), WeightType::Q8_0, &mut operand);
    let multiply = |buffer: &Buffer| {
        let mut out = cuda.new_rows(3).unwrap();
        cuda.product(&operand, Band::new(buffer, 3, old.tensor(), 0..3), 3, &mut out);
        out
    };
    let place = old.resident(&cuda);
    let mut results = vec![multiply(&place)];
    new.each_band(&cuda, 3, |band| {
        let copy =
            ResidentBand::copy(band.buffer, &band.parts(0..3), queuellm_io::Placing::Over(&place));
        results.push(multiply(&copy.unwrap().unwrap().0));
    });
    for (result, matrix) in results.into_iter().zip([old, new]) {
        assert_eq!(conformance::download(&cuda, result), matrix.multiply(&cuda, &x, 3));
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn activations_beyond_the_range_of_f16_are_scaled() {
    let (cuda, random) = (open(), &mut Random::new(3));
    let matrix = Matrix::random(WeightType::Q8_0, 3, 96, random);
    let rows = [1e-30, 1e-6, 7e4, 1e30]
        .map(|size| random.floats(96).iter().map(|x| x * size).collect::<Vec<_>>());
    matrix.check(&cuda, &rows.concat(), 1e-3);
}

/// Multiplies 1 by a weight of 2, and has `refill` make the weight 3 before the result is fetched.
fn product_across(refill: impl FnOnce(&mut HostMemory, &[u8])) -> f32 {
    let cuda = open();
    let mut buffer = cuda.buffer_allocator()(4).unwrap();
    buffer.copy_from_slice(&2f32.to_le_bytes());
    let (mut operand, mut out) = (cuda.new_operand(1, 1).unwrap(), cuda.new_rows(1).unwrap());
    cuda.prepare(&conformance::upload(&cuda, &[1.0], 1), WeightType::F32, &mut operand);
    let (ty, factors) = (WeightType::F32, Factors::default());
    let tensor = Tensor { file: 0, offset: 0, ty, rows: 1, cols: 1, factors };
    cuda.product(&operand, Band::new(&buffer, 0, tensor, 0..1), 1, &mut out);
    let Buffer::Host(host) = &mut buffer else { unreachable!() };
    refill(host, &3f32.to_le_bytes());
    conformance::download(&cuda, out)[0]
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn a_buffer_is_refilled_only_after_its_copy() {
    assert_eq!(product_across(|buffer, bytes| buffer.copy_from_slice(bytes)), 2.0);
    if !gpu::is_real() {
        let hasty = product_across(|buffer, bytes| buffer.without_waiting().copy_from_slice(bytes));
        assert_eq!(hasty, 3.0, "the test driver must expose the race");
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn an_upload_may_be_larger_than_the_staging_buffers() {
    let cuda = open();
    let values = Random::new(4).floats(staging::STAGING_BYTES as usize / 4 + 1001);
    let rows = conformance::upload(&cuda, &values, 1);
    assert_same_bits(&conformance::download(&cuda, rows), &values, "a large upload");
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn a_full_budget_refuses_an_allocation_and_spoils_nothing() {
    let cuda = open_with(Some(4 * MIB));
    drop([(); 3].map(|()| cuda.new_rows(1 << 18).unwrap()));
    let most = cuda.new_rows(1 << 20).unwrap();
    let refusal = cuda.new_rows(1).err().unwrap().to_string();
    assert!(refusal.contains("out of memory") && refusal.contains("--gpu-memory 4"), "{refusal}");
    drop(most);
    assert_eq!(conformance::download(&cuda, conformance::upload(&cuda, &[5.0], 1)), [5.0]);
}

/// A real GPU rounds its sums in its own way, so only the test driver's bits are recorded.
#[test]
#[ignore = "needs g++ or a GPU"]
fn a_kernel_version_names_one_set_of_bits() {
    let (cuda, random, mut hash) = (open(), &mut Random::new(5), Sha256::new());
    let mut add =
        |values: Vec<f32>| values.iter().for_each(|value| hash.update(value.to_le_bytes()));
    for ty in first_types() {
        let matrix = Matrix::random(ty, 3, 5000, random);
        add(matrix.multiply(&cuda, &random.floats(matrix.cols), 3));
    }
    for shape in shapes() {
        add(Cache::new(&cuda, shape).extend(0, &tokens(shape, 40, random)));
    }
    let (x, y) = (random.floats(4 * 258), random.floats(4 * 258));
    add(rowwise::rms_norm(&cuda, &x, &y[..258]));
    add(rowwise::swiglu(&cuda, &x, &y, 258));
    add(rowwise::rope(&cuda, &x, &y[..4 * 86], 86, RopePairing::Halves));
    let hash = u64::from_be_bytes(*hash.finalize().first_chunk().unwrap());
    let is_recorded = (KERNEL_VERSION, hash) == (2, 0xf631_0daa_81d5_4921);
    assert!(is_recorded || gpu::is_real(), "raise KERNEL_VERSION and record {hash:#x}");
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn a_kernel_version_names_the_bits_of_the_later_types_too() {
    let (cuda, random, mut hash) = (open(), &mut Random::new(6), Sha256::new());
    for ty in every_type().filter(|&ty| first_types().all(|first| first != ty)) {
        let matrix = Matrix::random(ty, 3, 5000, random);
        let values = matrix.multiply(&cuda, &random.floats(matrix.cols), 3);
        values.iter().for_each(|value| hash.update(value.to_le_bytes()));
    }
    let hash = u64::from_be_bytes(*hash.finalize().first_chunk().unwrap());
    let is_recorded = (KERNEL_VERSION, hash) == (2, 0xd3da_8924_ee1e_1ae8);
    assert!(is_recorded || gpu::is_real(), "raise KERNEL_VERSION and record {hash:#x}");
}
