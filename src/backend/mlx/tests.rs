//! These run on Metal on a Mac, and on MLX's CPU device on Linux.

use std::fs;
use std::process::Command;

use mlx_rs::{Array, memory};
use sha2::{Digest, Sha256};

use super::weights::Weights;
use super::*;
use crate::conformance::attention::{Cache, shapes, tokens, usual_shapes};
use crate::conformance::heads::Case;
use crate::conformance::products::{Matrix, every_type, first_types};
use crate::conformance::{self, Random, assert_same_bits, conformance_tests, rowwise};
use queuellm_formats::{Checkpoint, Factors, Tensor};
use queuellm_io::{Extents, IoChoice, WeightFiles};

/// The cache's limit belongs to the process, so it stays the device's own.
fn open_with(tiling: Tiling) -> Mlx {
    let cache_bytes = Mlx::open().unwrap().tiling.cache_bytes;
    Mlx::new(Device::open().unwrap(), Tiling { cache_bytes, ..tiling }).unwrap()
}

/// Metal's sizes, and sizes so small that the checks have many tiles and slabs.
fn backends() -> [Mlx; 2] {
    [Tiling::METAL, Tiling { step_bytes: 300 << 10, ..Tiling::CPU }].map(open_with)
}

conformance_tests!(backends());

/// A sum could hide one wrong weight within the tolerance.
#[test]
fn every_weight_is_decoded_in_its_place() {
    let (mlx, random) = (Mlx::open().unwrap(), &mut Random::new(1));
    for (ty, cols) in every_type().flat_map(|ty| [(ty, 77), (ty, 512)]) {
        let matrix = Matrix::random(ty, 6, cols, random);
        let mut actual = Vec::new();
        matrix.each_band(&mlx, 6, |band| {
            for rows in [0..2, 2..6] {
                let values = Weights::unpack(&band, rows).unwrap().into_values().unwrap();
                actual.extend(values.contiguous().unwrap().to_vec_exact::<f32>().unwrap());
            }
        });
        let expected = matrix.values();
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.chunks(16).zip(expected.chunks(16)) {
            let largest = expected.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
            let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-6 * largest;
            assert!(actual.iter().zip(expected).all(is_close), "{ty:?}: {actual:?}, {expected:?}");
        }
    }
}

#[test]
fn the_array_that_is_multiplied_points_at_the_bytes_that_were_read() {
    let mlx = Mlx::open().unwrap();
    for name in ["llama", "llama-mlx"] {
        let folder = queuellm_base::in_checkout("integration/fixtures/models");
        let (checkpoint, mut contents) = Checkpoint::read(&folder.join(name), |_| Ok(())).unwrap();
        let size = |key| contents.settings.fields().required_count(key, 1 << 20).unwrap();
        let (rows, cols) = (size("intermediate_size"), size("hidden_size"));
        let mut tensor =
            contents.tensors.take("model.layers.0.mlp.up_proj.weight", &[rows, cols]).unwrap();
        // The copy's weights lie at a multiple of four, whatever the length of the header.
        let (copy, file) =
            (tempfile::NamedTempFile::new().unwrap(), &checkpoint.files[tensor.file]);
        let (bytes, cut) = (fs::read(file).unwrap(), tensor.offset % 4);
        fs::write(&copy, &bytes[cut as usize..]).unwrap();
        tensor.offset -= cut;

        let files = WeightFiles::open(&[copy.path().into()], IoChoice::Auto, None).unwrap();
        let extents = Extents::of(tensor, 0..rows);
        let mut buffer = mlx.buffer_allocator()(extents.buffer_len()).unwrap();
        files.read_band(extents, &mut buffer, false).unwrap();
        let band = Band::new(&buffer, extents.start(), tensor, 0..rows);
        let [read, ..] = band.parts(3..rows).map(|part| &buffer[part]);
        assert_eq!(read, &bytes[(cut + tensor.slice(3..rows).offset) as usize..][..read.len()]);
        let multiplied = match Weights::unpack(&band, 3..rows).unwrap() {
            Weights::Dense(values) if name == "llama" => values.as_slice::<f32>().as_ptr().addr(),
            Weights::Dense(_) => panic!("MLX's own format was unpacked"),
            Weights::Affine { codes, .. } => codes.as_slice::<u32>().as_ptr().addr(),
        };
        assert_eq!(multiplied, read.as_ptr().addr(), "{name}");
    }
}

/// Gives the device enough to do that what is queued next has to wait. The arrays must be kept.
fn keep_busy() -> [Array; 2] {
    let square = Array::from_slice(&vec![1f32; 320 * 320], &[320, 320]);
    let product = square.matmul(&square).unwrap();
    mlx_rs::transforms::async_eval([&product]).unwrap();
    [square, product]
}

#[test]
fn a_buffer_is_refilled_only_after_its_product() {
    let mlx = Mlx::open().unwrap();
    let mut buffer = mlx.buffer_allocator()(4).unwrap();
    buffer.copy_from_slice(&2f32.to_le_bytes());
    let (mut operand, mut out) = (mlx.new_operand(1, 1).unwrap(), mlx.new_rows(1).unwrap());
    mlx.prepare(&conformance::upload(&mlx, &[1.0], 1), WeightType::F32, &mut operand);
    let (ty, factors) = (WeightType::F32, Factors::default());
    let tensor = Tensor { file: 0, offset: 0, ty, rows: 1, cols: 1, factors };
    let _busy = keep_busy();
    mlx.product(&operand, Band::new(&buffer, 0, tensor, 0..1), 1, &mut out);
    mlx.fence(&buffer).unwrap();
    // As a reader does.
    std::thread::scope(|scope| drop(scope.spawn(|| buffer.copy_from_slice(&3f32.to_le_bytes()))));
    assert_eq!(conformance::download(&mlx, out), [2.0]);
}

/// MLX counts memory for the whole process, so a test that reads its counters needs its own.
fn is_alone(test: &str) -> bool {
    if std::env::var_os("TEST_IS_ALONE").is_some() {
        return true;
    }
    let name = format!("mlx::tests::{test}");
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--exact", &name]).env("TEST_IS_ALONE", "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains(" 1 passed"), "{report}");
    false
}

/// The most that MLX holds during some work, beyond what it held before.
fn peak_of(mlx: &Mlx, work: impl FnOnce()) -> usize {
    mlx.finish().unwrap();
    let _busy = keep_busy();
    let before = memory::active_memory().unwrap();
    memory::reset_peak_memory().unwrap();
    work();
    mlx.finish().unwrap();
    memory::peak_memory().unwrap().saturating_sub(before)
}

#[test]
fn no_step_allocates_more_than_it_reserves() {
    if !is_alone("no_step_allocates_more_than_it_reserves") {
        return;
    }
    let (mlx, random) = (Mlx::open().unwrap(), &mut Random::new(2));
    let check = |what: &str, work: &mut dyn FnMut()| {
        let before = mlx.queue.borrow().reserved;
        let peak = peak_of(&mlx, work);
        let reserved = mlx.queue.borrow().reserved - before;
        // The rest is indices and constants.
        assert!(peak > 0 && peak <= reserved + (16 << 10), "{what} took {peak} of {reserved}");
    };
    let rows = |rows: usize, cols| conformance::upload(&mlx, &vec![0.5; rows * cols], cols);
    let (mut operand, mut out) = (Operand::default(), mlx.new_rows(1 << 20).unwrap());
    mlx.prepare(&rows(1, 1024), WeightType::F32, &mut operand);
    for ty in every_type() {
        Matrix::random(ty, 64, 1024, random).each_band(&mlx, 64, |band| {
            let (what, mut band) = (format!("{ty:?}"), Some(band));
            check(&what, &mut || mlx.product(&operand, band.take().unwrap(), 64, &mut out));
        });
    }

    let (mut x, y, weight, angles) = (rows(128, 1024), rows(128, 1024), rows(1, 64), rows(128, 64));
    let ([_, part], all) = (HeadPart::split(16, 48), Vec::from_iter(0..128));
    check("rms_norm", &mut || mlx.rms_norm(&y, &weight, 0.1, &mut out));
    check("copy_heads", &mut || mlx.copy_heads(&y, part, HeadPart::whole(48), &mut out));
    check("gather", &mut || mlx.gather(&y, &all, &mut out));
    for activation in rowwise::ACTIVATIONS {
        // While another array shares its values, `x` cannot be reused for the result.
        let _shared = x.values.clone();
        check(&format!("{activation:?}"), &mut || mlx.gate(&mut x, activation, Some(&y)));
    }
    check("add", &mut || mlx.add(&mut x, &y));
    let shape = crate::Sinkhorn { streams: 4, iterations: 20, eps: 1e-6 };
    let (mut weights, parameters) =
        (rows(128, shape.width()), [rows(1, 3), rows(1, shape.width())]);
    let result = rows(128, 256);
    check("sinkhorn", &mut || mlx.sinkhorn(&mut weights, shape, parameters.each_ref()));
    check("sum_streams", &mut || mlx.sum_streams(&y, 4, Some(&weights), &mut out));
    check("add_to_streams", &mut || mlx.add_to_streams(&mut x, &result, &weights, shape.update()));
    check("scatter_add", &mut || mlx.scatter_add(&mut x, &y, &all, &[0.5; 128]));
    for pairing in [RopePairing::Halves, RopePairing::Adjacent] {
        check("rope", &mut || mlx.rope(&mut x, &angles, 64, pairing));
        check("partial rope", &mut || mlx.rope(&mut x, &angles, 128, pairing));
    }
    for shape in usual_shapes() {
        let (tokens, mut cache) = (tokens(shape, 256, random), Cache::new(&mlx, shape));
        check("store", &mut || cache.fill(&tokens[..255]));
        check("attend", &mut || drop(cache.extend(255, &tokens[255..])));
    }
}

#[test]
fn a_band_is_unpacked_within_the_window_and_then_freed() {
    if !is_alone("a_band_is_unpacked_within_the_window_and_then_freed") {
        return;
    }
    let mlx = open_with(Tiling { step_bytes: 512 << 10, ..Tiling::CPU });
    // As floats, it is eight windows.
    let matrix = Matrix::random(WeightType::Q6_K, 4096, 1024, &mut Random::new(3));
    let (mut operand, mut out) = (Operand::default(), mlx.new_rows(4096).unwrap());
    mlx.prepare(&conformance::upload(&mlx, &[1.0; 1024], 1024), WeightType::Q6_K, &mut operand);
    matrix.each_band(&mlx, 4096, |band| {
        let peak = peak_of(&mlx, || mlx.product(&operand, band, 4096, &mut out));
        assert!(peak <= (WINDOW_STEPS + 1) * mlx.tiling.step_bytes, "{peak}");
    });
    assert!(memory::cache_memory().unwrap() <= mlx.tiling.cache_bytes + mlx.tiling.step_bytes);
}

#[test]
fn slabs_and_tiles_of_a_large_product_keep_each_row_its_bits() {
    let random = &mut Random::new(4);
    for (mlx, ty) in backends().into_iter().zip([WeightType::Q4_K, WeightType::SCALED[0]]) {
        let matrix = Matrix::random(ty, 300, 256, random);
        let x = random.floats(35 * 256);
        matrix.check(&mlx, &x[..3 * 256], 2e-6);
        let together = matrix.multiply(&mlx, &x, 300);
        for row in [0, 31, 34] {
            let alone = matrix.multiply(&mlx, &x[row * 256..][..256], 300);
            assert_same_bits(&alone, &together[row * 300..][..300], &format!("{ty:?}, {row}"));
        }
    }
}

#[test]
fn a_failure_names_its_cause_and_stays() {
    let mlx = Mlx::open().unwrap();
    let [mut x, y] = [2, 3].map(|cols| conformance::upload(&mlx, &vec![1.0; cols], cols));
    mlx.add(&mut x, &y);
    let error = mlx.download(&mut x).unwrap_err();
    assert!(error.to_string().contains("broadcast"), "{error}");
    assert_eq!(mlx.fence(&mlx.buffer_allocator()(1).unwrap()), Err(error));
}

#[test]
fn the_default_budget_is_within_the_working_set() {
    let mut mlx = Mlx::open().unwrap();
    assert_eq!(mlx.device.working_set.is_some(), mlx.device.is_metal);
    mlx.device.working_set = Some(MIB);
    assert_eq!(mlx.default_budget(), MIB);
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

/// A GPU rounds its sums in its own way, so only the bits of one CPU device are recorded.
#[test]
fn a_kernel_version_names_one_set_of_bits() {
    let (random, mut values) = (&mut Random::new(5), Vec::new());
    let mlx = Mlx::open().unwrap();
    for ty in first_types() {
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
    // Metal's sizes decide its bits, though they may not decide these.
    let Tiling { rows, queries, most_units, step_bytes, .. } = Tiling::METAL;
    values.extend([rows, queries, most_units, step_bytes].map(|size| size as f32));
    let hash = Sha256::digest(Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes)));
    let hash = u64::from_be_bytes(*hash.first_chunk().unwrap());
    let is_recorded = (KERNEL_VERSION, hash) == (1, 0x560a_b22b_4707_4fdb);
    assert!(is_recorded || !cfg!(target_arch = "x86_64"), "raise KERNEL_VERSION; record {hash:#x}");
}
