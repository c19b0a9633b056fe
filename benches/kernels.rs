//! Rates of the CPU kernels. Products run over weights far larger than the caches.
//!
//! `cargo bench --features bench --bench kernels -- [KEY=A,B,...]...`, with the keys of [`DEFAULTS`].

use std::hint::black_box;
use std::time::Instant;

use queuellm_backend::cpu::{Cpu, Isa};
use queuellm_backend::{
    AttentionShape, Backend, Band, HeadPart, HeadProduct, KvType, PAGE_SLOTS, PageRef,
    SOFTMAX_STATE, Segment, Span,
};
use queuellm_base::memory::Region;
use queuellm_formats::WeightType;

const DEFAULTS: [(&str, &str); 10] = [
    ("op", "memory,product,heads,attention"),
    ("isa", "Avx512,Avx2,Neon"),
    ("type", "BF16,Q8_0,Q4_0,Q4_K,Q6_K,FP8,MLX4g64,MLX8g64"),
    ("shape", "2048x2048"),
    ("rows", "1,4,16,64,256"),
    ("threads", "2"),
    // The MiB of weights that products cycle through, and of pages that attention does.
    ("weights", "256"),
    // Query heads, KV heads and the size of a head; for latent attention, as in 128x1x576x512, of a value.
    ("heads", "32x32x64"),
    ("kv", "F16"),
    ("context", "256,4000"),
];

const SAMPLE_SECONDS: f64 = 0.004;
const SAMPLES: usize = 8;

fn option(key: &str) -> Vec<String> {
    let given =
        std::env::args().find_map(|arg| Some(arg.strip_prefix(key)?.strip_prefix('=')?.to_owned()));
    let default = || DEFAULTS.iter().find(|(name, _)| *name == key).unwrap().1.to_owned();
    given.unwrap_or_else(default).split(',').map(str::to_owned).collect()
}

fn numbers(key: &str) -> Vec<usize> {
    option(key).iter().map(|text| sizes::<1>(text)[0]).collect()
}

fn sizes<const N: usize>(text: &str) -> [usize; N] {
    let sizes: Vec<_> = text.split('x').flat_map(str::parse).collect();
    sizes.try_into().unwrap_or_else(|_| panic!("{text:?} should be {N} numbers joined by x"))
}

fn chosen<T: Copy>(key: &str, all: &[T], name_of: fn(&T) -> String) -> Vec<T> {
    let names = option(key);
    let wanted = |item: &T| names.iter().any(|name| name == "all" || *name == name_of(item));
    all.iter().copied().filter(wanted).collect()
}

/// The seconds that a call takes in the best of a few samples, since noise only ever adds.
fn seconds(mut call: impl FnMut()) -> f64 {
    let samples = [(); SAMPLES].map(|()| {
        let (start, mut calls) = (Instant::now(), 0.0);
        while start.elapsed().as_secs_f64() < SAMPLE_SECONDS {
            call();
            calls += 1.0;
        }
        start.elapsed().as_secs_f64() / calls
    });
    samples.into_iter().fold(f64::INFINITY, f64::min)
}

fn activations(cpu: &Cpu, rows: usize, cols: usize) -> <Cpu as Backend>::Rows {
    let values: Vec<_> = (0..rows * cols).map(|i| (i * i % 1009) as f32 / 504.0 - 1.0).collect();
    let mut out = cpu.new_rows(values.len()).unwrap();
    cpu.upload(&values, cols, &mut out);
    out
}

/// Times what a model does for each matrix: `prepare`, and a `product` for each band.
fn product(cpu: &Cpu, weights: &Region, ty: WeightType, [height, cols]: [usize; 2], rows: usize) {
    let (x, mut out) = (activations(cpu, rows, cols), activations(cpu, rows, height));
    let mut operand = cpu.new_operand(rows, cols).unwrap();
    let size = |rows| ty.part_bytes(0, rows, cols).iter().sum::<usize>();
    let (band_rows, mut matrices) = (Cpu::BAND_BYTES / ty.row_bytes(cols), 0);
    let time = seconds(|| {
        // Files promise no more than this alignment.
        let mut start = 32 + matrices % (weights.len() / size(height) - 1) * size(height);
        matrices += 1;
        cpu.prepare(&x, ty, &mut operand);
        for first in (0..height).step_by(band_rows) {
            let rows = first..height.min(first + band_rows);
            let [codes, scale_bytes, bias_bytes] = ty.part_bytes(0, rows.len(), cols);
            let (scales, biases) = (start + codes, start + codes + scale_bytes);
            let band = Band {
                buffer: weights,
                start,
                ty,
                rows,
                cols,
                scales,
                biases,
                skipped: 0,
                multiplier: 1.0,
            };
            cpu.product(&operand, band, height, &mut out);
            start = biases + bias_bytes;
        }
        black_box(&mut out);
    });
    let (bytes, flops) = (size(height) as f64, (2 * rows * height * cols) as f64);
    print!(" | {rows:>3}: {:5.1} GB/s {:4.0} GFLOP/s", bytes / time / 1e9, flops / time / 1e9);
}

/// Times latent attention's product by heads, at DeepSeek's sizes.
fn heads(cpu: &Cpu, weights: &Region, ty: WeightType, transposed: bool, rows: usize) {
    const HEADS: usize = 16;
    let (height, cols, mut matrices) = (128, 512, 0);
    let [short, long] = [height, cols].map(HeadPart::whole);
    let (from, to) = if transposed { (short, long) } else { (long, short) };
    let map = HeadProduct { from, weights: short, to, transposed };
    let [x, mut out] = [from, to].map(|part| activations(cpu, rows, HEADS * part.len));
    let [codes, scale_bytes, bias_bytes] = ty.part_bytes(0, HEADS * height, cols);
    let size = codes + scale_bytes + bias_bytes;
    let time = seconds(|| {
        let start = 32 + matrices % (weights.len() / size - 1) * size;
        matrices += 1;
        let (rows, scales, biases) =
            (0..HEADS * height, start + codes, start + codes + scale_bytes);
        let band = Band {
            buffer: weights,
            start,
            ty,
            rows,
            cols,
            scales,
            biases,
            skipped: 0,
            multiplier: 1.0,
        };
        cpu.head_product(&x, band, map, &mut out);
    });
    let (bytes, flops) = (size as f64, (2 * rows * HEADS * height * cols) as f64);
    print!(" | {rows:>3}: {:5.1} GB/s {:4.0} GFLOP/s", bytes / time / 1e9, flops / time / 1e9);
}

/// Times a plain read of every cache line: the most that one row can hope for.
fn memory(bytes: &[u8], threads: usize) {
    let read = |part: &[u8]| black_box(part.iter().step_by(64).fold(0, |all, byte| all ^ byte));
    let time = seconds(|| {
        std::thread::scope(|scope| {
            bytes
                .chunks(bytes.len() / threads)
                .for_each(|part| _ = scope.spawn(move || read(part)));
        });
    });
    println!("memory {:5.1} GB/s", bytes.len() as f64 / time / 1e9);
}

fn attention_shape(text: &str, kv_type: KvType) -> AttentionShape {
    let (plain, latent) = match text.rsplit_once('x') {
        Some((plain, latent)) if plain.matches('x').count() == 2 => {
            (plain, Some(sizes::<1>(latent)[0]))
        }
        _ => (text, None),
    };
    let [heads, kv_heads, head_dim] = sizes(plain);
    AttentionShape { latent, kv_type, ..AttentionShape::new(heads, kv_heads, head_dim) }
}

/// Enough layers' pages to outgrow the caches, each with room for `slots`, which are filled.
fn layers(cpu: &Cpu, shape: AttentionShape, slots: usize) -> Vec<Vec<<Cpu as Backend>::Page>> {
    let kv = activations(cpu, PAGE_SLOTS, shape.kv_heads * shape.head_dim);
    let all =
        Segment { rows: 0..PAGE_SLOTS, first_slot: 0, committed: PAGE_SLOTS, parents: Vec::new() };
    let page = |_| {
        let mut page = cpu.new_page(shape).unwrap();
        cpu.store(shape, [&kv, &kv], &mut [(&all, 0, std::slice::from_mut(&mut page))]);
        page
    };
    let pages = slots.div_ceil(PAGE_SLOTS);
    let count = (numbers("weights")[0] << 20)
        .div_ceil(pages * cpu.saved_page_bytes(queuellm_backend::CacheSpec::Attention(shape)));
    (0..count).map(|_| (0..pages).map(page).collect()).collect()
}

/// Times rows that follow a context, as the nodes of a binary tree.
fn attention(
    cpu: &Cpu,
    shape: AttentionShape,
    layers: &mut [Vec<<Cpu as Backend>::Page>],
    context: usize,
    rows: usize,
) {
    let AttentionShape { heads, kv_heads, head_dim, .. } = shape;
    let [q, kv, mut state, mut out] =
        [heads * head_dim, kv_heads * head_dim, heads * SOFTMAX_STATE, heads * head_dim]
            .map(|cols| activations(cpu, rows, cols));
    let parents = (0..rows).map(|node| (context + node.div_ceil(2) - 1) as u32).collect();
    let segment = &Segment { rows: 0..rows, first_slot: context, committed: context, parents };
    let mut turns = (0..layers.len()).cycle();
    let time = seconds(|| {
        let pages = &mut layers[turns.next().unwrap()];
        cpu.store(shape, [&kv, &kv], &mut [(segment, 0, pages)]);
        let pages = &pages.iter().map(PageRef::Held).collect::<Vec<_>>();
        let span = Span { segment, first_page: 0, pages, opens: true, closes: true };
        cpu.attend(shape, &q, None, &[span], &mut state, &mut out);
    });
    let bytes = (context * cpu.saved_page_bytes(queuellm_backend::CacheSpec::Attention(shape))
        / PAGE_SLOTS) as f64;
    let flops = (2 * rows * context * heads * (head_dim + shape.value_dim())) as f64;
    print!(" | {rows:>3}: {:5.1} GB/s {:4.0} GFLOP/s", bytes / time / 1e9, flops / time / 1e9);
}

fn main() {
    let mut weights = Region::new(numbers("weights")[0] << 20).unwrap();
    // These bytes are ordinary numbers in every type: no NaN, and nothing subnormal.
    weights.iter_mut().enumerate().for_each(|(i, byte)| *byte = 0x30 + (i % 13) as u8);
    let types = [&WeightType::ALL[..], &WeightType::SCALED[1..]].concat();
    let types = chosen("type", &types, WeightType::to_string);
    let wants = |op: &str| option("op").iter().any(|name| name == op);
    for isa in chosen("isa", &Isa::ALL, |isa| format!("{isa:?}")) {
        for threads in numbers("threads") {
            let Ok(cpu) = Cpu::new(threads, Some(isa)) else { continue };
            println!("{}, {threads} threads, by rows of activations", cpu.numerics_id(KvType::F16));
            if wants("memory") {
                memory(&weights, threads);
            }
            for ty in types.iter().copied().filter(|_| wants("product")) {
                for shape in option("shape") {
                    print!("{:<8} {shape:>10}", ty.to_string());
                    for rows in numbers("rows") {
                        product(&cpu, &weights, ty, sizes(&shape), rows);
                    }
                    println!();
                }
            }
            for ty in types.iter().copied().filter(|_| wants("heads")) {
                for (name, transposed) in [("heads", false), ("transposed", true)] {
                    print!("{:<8} {name:>10}", ty.to_string());
                    for rows in numbers("rows") {
                        heads(&cpu, &weights, ty, transposed, rows);
                    }
                    println!();
                }
            }
            for heads in option("heads").into_iter().filter(|_| wants("attention")) {
                for kv_type in chosen("kv", &[KvType::F16, KvType::Q8], |kv| format!("{kv:?}")) {
                    for context in numbers("context") {
                        let (shape, all_rows) = (attention_shape(&heads, kv_type), numbers("rows"));
                        let mut layers =
                            layers(&cpu, shape, context + all_rows.iter().max().unwrap());
                        print!("{heads:<13} {:<3} at {context:>4}", kv_type.name());
                        for rows in all_rows {
                            attention(&cpu, shape, &mut layers, context, rows);
                        }
                        println!();
                    }
                }
            }
        }
    }
}
