//! The CUDA backend beside its baselines, on a real GPU: products against cuBLAS, and streamed layers
//! against the bus and the disk.
//!
//! `cargo bench --features bench --bench gpu -- [KEY=VALUE]...`, with the keys of [`DEFAULTS`].
#![allow(unsafe_code)]

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use cudarc::cublas::{self, sys as blas};
use cudarc::driver::result as driver;
use queuellm_backend::cuda::Cuda;
use queuellm_backend::{
    Activation, AttentionShape, Backend, Band, PAGE_SLOTS, PageRef, SOFTMAX_STATE, Segment, Span,
};
use queuellm_base::memory::Ledger;
use queuellm_formats::{Factors, Tensor, WeightType};
use queuellm_io::{
    BandSource, DeviceMemory, IoChoice, Matrix, Placing, ReadPlan, Streamer, StreamerSettings,
    WeightFiles,
};

/// Llama-70B's shape. `dir` gets a file of `layers` layers at 4 bits, about 480 MB each.
const DEFAULTS: [(&str, &str); 5] =
    [("hidden", "8192"), ("feed_forward", "28672"), ("layers", "8"), ("rows", "256"), ("dir", ".")];
const HEAD_DIM: usize = 128;
const QUERIES_PER_KEY: usize = 8;

type Buffer = <Cuda as Backend>::Buffer;
type Rows = <Cuda as Backend>::Rows;
type Operand = <Cuda as Backend>::Operand;

fn option(key: &str) -> String {
    let given =
        std::env::args().find_map(|arg| Some(arg.strip_prefix(key)?.strip_prefix('=')?.into()));
    given.unwrap_or_else(|| DEFAULTS.iter().find(|(name, _)| *name == key).unwrap().1.into())
}

fn number(key: &str) -> usize {
    option(key).parse().unwrap_or_else(|_| panic!("{key} should be a number"))
}

/// The median of five calls, after one that warms up.
fn seconds(mut call: impl FnMut()) -> f64 {
    let mut samples = [(); 6].map(|()| {
        let start = Instant::now();
        call();
        start.elapsed().as_secs_f64()
    });
    samples[1..].sort_by(f64::total_cmp);
    samples[3]
}

/// Varied bytes, since a GPU draws less power and runs faster on zeros. Any two are a small f16.
fn noise(len: usize) -> Vec<u8> {
    let byte = |i: usize| (i.wrapping_mul(0x9e37_79b9) >> 11) as u8;
    (0..len).map(|i| if i % 2 == 0 { byte(i) } else { byte(i) & 0x83 | 0x14 }).collect()
}

fn activations(cuda: &Cuda, rows: usize, cols: usize) -> Rows {
    let values: Vec<_> =
        noise(rows * cols).into_iter().map(|byte| f32::from(byte) / 128.0 - 1.0).collect();
    let mut out = cuda.new_rows(values.len()).unwrap();
    cuda.upload(&values, cols, &mut out);
    out
}

fn tensor(ty: WeightType, rows: usize, cols: usize, offset: u64) -> Tensor {
    Tensor { file: 0, offset, ty, rows, cols, factors: Factors::default() }
}

/// One product of a whole F16 matrix, summed in f32. None without cuBLAS.
fn cublas_seconds(tokens: usize, rows: usize, cols: usize, repeats: usize) -> Option<f64> {
    use blas::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
    use blas::cudaDataType::{CUDA_R_16F, CUDA_R_32F};
    // SAFETY: the backend has made its context current, and each matrix has the size that is named.
    unsafe {
        let handle = blas::is_culib_present().then(|| cublas::result::create_handle().unwrap())?;
        let [w, x, out] = [2 * rows * cols, 2 * tokens * cols, 4 * tokens * rows].map(|len| {
            let address = driver::malloc_sync(len).unwrap();
            driver::memcpy_htod_sync(address, &noise(len)).unwrap();
            address
        });
        let ([m, n, k], [one, zero]) = ([rows, tokens, cols].map(|size| size as i32), [1f32, 0f32]);
        let (sums, algorithm) = (
            blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        );
        let time = seconds(|| {
            for _ in 0..repeats {
                #[rustfmt::skip]
                cublas::result::gemm_ex(
                    handle, CUBLAS_OP_T, CUBLAS_OP_N, m, n, k, (&raw const one).cast(),
                    w as _, CUDA_R_16F, k, x as _, CUDA_R_16F, k, (&raw const zero).cast(),
                    out as _, CUDA_R_32F, m, sums, algorithm,
                ).unwrap();
            }
            driver::ctx::synchronize().unwrap();
        });
        [w, x, out].into_iter().for_each(|address| driver::free_sync(address).unwrap());
        cublas::result::destroy_handle(handle).unwrap();
        Some(time / repeats as f64)
    }
}

fn products(cuda: &Cuda, device: &DeviceMemory<Buffer>) {
    const REPEATS: usize = 4;
    let (hidden, feed_forward) = (number("hidden"), number("feed_forward"));
    println!("Products with weights on the GPU. Target: half of cuBLAS's FP16 rate for many rows.");
    for (rows, cols) in [(feed_forward, hidden), (hidden, feed_forward)] {
        let counts = [1, number("rows").div_ceil(8), number("rows"), 4 * number("rows")];
        let baselines = counts.map(|tokens| cublas_seconds(tokens, rows, cols, REPEATS));
        for ty in [WeightType::Q4_K, WeightType::Q6_K, WeightType::Q8_0, WeightType::BF16] {
            let matrix = ReadPlan::new(Cuda::BAND_BYTES).add(tensor(ty, rows, cols, 0));
            let pin = |(_, rows): (usize, Range<usize>)| {
                let len = rows.len() * ty.row_bytes(cols);
                let mut host = cuda.buffer_allocator()(len).unwrap();
                host.copy_from_slice(&noise(len));
                if ty == WeightType::BF16 {
                    // As they are, they would round to zero.
                    host.iter_mut().skip(1).step_by(2).for_each(|high| *high |= 0x28);
                }
                let copy = (device.copy)(&host, &[0..len, 0..0], Placing::Alone).unwrap();
                (copy.expect("the GPU is too small").0, rows)
            };
            let bands: Vec<_> = matrix.bands().map(pin).collect();
            for (tokens, baseline) in counts.into_iter().zip(baselines) {
                let (x, mut out) =
                    (activations(cuda, tokens, cols), cuda.new_rows(tokens * rows).unwrap());
                let mut operand = cuda.new_operand(tokens, cols).unwrap();
                let time = seconds(|| {
                    for _ in 0..REPEATS {
                        cuda.prepare(&x, ty, &mut operand);
                        for (pin, own) in &bands {
                            cuda.product(
                                &operand,
                                Band::of(matrix, own.clone(), pin, 0),
                                rows,
                                &mut out,
                            );
                        }
                    }
                    cuda.finish().unwrap();
                }) / REPEATS as f64;
                let (flops, bytes) = (2 * tokens * rows * cols, rows * ty.row_bytes(cols));
                let ratio = baseline
                    .map_or("no cuBLAS".into(), |theirs| format!("{:.2} of cuBLAS", theirs / time));
                let (teraflops, gigabytes) =
                    (flops as f64 / time / 1e12, bytes as f64 / time / 1e9);
                println!(
                    "{:<5} {rows}x{cols} {tokens:>5} rows: {teraflops:6.1} TFLOPS, {gigabytes:5.0} GB/s, {ratio}",
                    ty.to_string()
                );
            }
        }
    }
}

/// A prompt's way through layers of the Llama family.
struct Layers<'a> {
    cuda: &'a Cuda,
    weights: &'a dyn BandSource<Buffer>,
    operand: Operand,
}

impl Layers<'_> {
    fn project(&mut self, x: &Rows, matrix: Matrix, out: &mut Rows) {
        self.cuda.prepare(x, matrix.ty, &mut self.operand);
        for (band, rows) in matrix.bands() {
            let mut multiply = |buffer: &Buffer, start| {
                self.cuda.product(
                    &self.operand,
                    Band::of(matrix, rows.clone(), buffer, start),
                    matrix.rows,
                    out,
                );
                self.cuda.fence(buffer)
            };
            self.weights.visit(band, &mut multiply).unwrap();
        }
    }

    fn seconds(&mut self, layers: &[[Matrix; 7]], tokens: usize) -> f64 {
        let (cuda, hidden, heads) = (self.cuda, number("hidden"), number("hidden") / HEAD_DIM);
        let shape = AttentionShape::new(heads, heads.div_ceil(QUERIES_PER_KEY), HEAD_DIM);
        let (mut residual, norm) =
            (activations(cuda, tokens, hidden), activations(cuda, 1, hidden));
        let widest = number("feed_forward").max(hidden).max(heads * SOFTMAX_STATE);
        let [mut x, mut a, mut b, mut k, mut v, mut state] =
            [(); 6].map(|()| cuda.new_rows(tokens * widest).unwrap());
        let mut pages: Vec<_> =
            (0..tokens.div_ceil(PAGE_SLOTS)).map(|_| cuda.new_page(shape).unwrap()).collect();
        let segment =
            Segment { rows: 0..tokens, first_slot: 0, committed: tokens, parents: Vec::new() };
        seconds(|| {
            for &[query, key, value, output, gate, up, down] in layers {
                cuda.rms_norm(&residual, &norm, 1e-5, &mut x);
                [(query, &mut a), (key, &mut k), (value, &mut v)]
                    .into_iter()
                    .for_each(|(w, out)| self.project(&x, w, out));
                cuda.store(shape, [&k, &v], &mut [(&segment, 0, &mut pages)]);
                let held: Vec<_> = pages.iter().map(PageRef::Held).collect();
                let span = Span {
                    segment: &segment,
                    first_page: 0,
                    pages: &held,
                    opens: true,
                    closes: true,
                };
                cuda.attend(shape, &a, None, &[span], &mut state, &mut b);
                self.project(&b, output, &mut x);
                cuda.add(&mut residual, &x);
                cuda.rms_norm(&residual, &norm, 1e-5, &mut x);
                [(gate, &mut a), (up, &mut b)]
                    .into_iter()
                    .for_each(|(w, out)| self.project(&x, w, out));
                cuda.gate(&mut a, Activation::Silu, Some(&b));
                self.project(&a, down, &mut x);
                cuda.add(&mut residual, &x);
            }
            cuda.finish().unwrap();
        })
    }
}

/// Bare copies of a band from locked memory, in seconds a byte.
fn bus_seconds(cuda: &Cuda, len: usize) -> f64 {
    const COPIES: usize = 16;
    let host = cuda.buffer_allocator()(len).unwrap();
    // SAFETY: both buffers have `len` bytes, and outlive the copies.
    unsafe {
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking).unwrap();
        let address = driver::malloc_sync(len).unwrap();
        let time = seconds(|| {
            (0..COPIES).for_each(|_| driver::memcpy_htod_async(address, &host, stream).unwrap());
            driver::stream::synchronize(stream).unwrap();
        });
        driver::free_sync(address).unwrap();
        time / (COPIES * len) as f64
    }
}

/// Bare reads of every band, on four threads.
fn disk_seconds(cuda: &Cuda, files: &WeightFiles, plan: &ReadPlan) -> f64 {
    let mut buffers = [(); 4].map(|()| cuda.buffer_allocator()(plan.buffer_len()).unwrap());
    seconds(|| {
        std::thread::scope(|scope| {
            for (first, buffer) in buffers.iter_mut().enumerate() {
                let bands = plan.bands.iter().skip(first).step_by(4);
                scope.spawn(move || {
                    bands.for_each(|&band| files.read_band(band, buffer, false).unwrap())
                });
            }
        });
    })
}

fn streaming(cuda: &Cuda) {
    let (hidden, feed_forward, ty) = (number("hidden"), number("feed_forward"), WeightType::Q4_K);
    let keys = (hidden / HEAD_DIM).div_ceil(QUERIES_PER_KEY) * HEAD_DIM;
    let [square, narrow, wide] = [hidden, keys, feed_forward].map(|rows| (rows, hidden));
    let shapes = [square, narrow, narrow, square, wide, wide, (hidden, feed_forward)];
    let mut file = tempfile::NamedTempFile::new_in(option("dir")).unwrap();
    let (mut plan, bytes) =
        (ReadPlan::new(Cuda::BAND_BYTES), noise(feed_forward.max(hidden) * ty.row_bytes(hidden)));
    let mut write = |(rows, cols): (usize, usize)| {
        file.write_all(&bytes[..rows * ty.row_bytes(cols)]).unwrap();
        plan.add(tensor(ty, rows, cols, plan.total_bytes()))
    };
    let layers: Vec<_> = (0..number("layers")).map(|_| shapes.map(&mut write)).collect();
    queuellm_base::disk::sync_all(file.as_file()).unwrap();
    let files = Arc::new(WeightFiles::open(&[file.path().into()], IoChoice::Auto, None).unwrap());

    let total = plan.total_bytes() as f64;
    let (bus, disk) =
        (total * bus_seconds(cuda, plan.buffer_len()), disk_seconds(cuda, &files, &plan));
    println!(
        "\nStreamed layers. Target: at most 1.1 times the slower of disk and bus, for one row and for many."
    );
    println!("bus {:.1} GB/s, disk {:.1} GB/s", total / bus / 1e9, total / disk / 1e9);
    // Nine buffers join the three that the streamer always has.
    let ring = 9 * plan.buffer_len() as u64;
    for (source, spare, floor) in [("RAM", u64::MAX, bus), ("disk", ring, bus.max(disk))] {
        let settings = StreamerSettings {
            allocator: cuda.buffer_allocator(),
            read_ahead: None,
            device: None,
            checks_reads: true,
        };
        let streamer =
            Streamer::start(plan.clone(), files.clone(), Ledger::new(spare), settings).unwrap();
        for tokens in [1, number("rows")] {
            let operand = cuda.new_operand(tokens, feed_forward.max(hidden)).unwrap();
            let time = Layers { cuda, weights: &streamer, operand }.seconds(&layers, tokens);
            println!(
                "from {source:<4} {tokens:>5} rows: {time:.3} s a pass, {:.2} times",
                time / floor
            );
        }
        streamer.close();
    }
}

fn main() {
    let cuda = match Cuda::open(None) {
        Ok(cuda) => cuda,
        Err(cause) => return println!("skipped: {cause}"),
    };
    println!("{}\n", cuda.describe());
    products(&cuda, &cuda.device_memory().unwrap());
    streaming(&cuda);
}
