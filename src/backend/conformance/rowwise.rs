//! Checks of the operations that work a row at a time.

use super::{Random, assert_close, assert_same_bits, dot, download, upload};
use crate::{Activation, Backend, HeadPart};
use queuellm_formats::RopePairing;

const WIDTHS: [usize; 4] = [1, 7, 50, 577];
/// The limits are low enough to matter for values from -1 to 1.
pub const ACTIVATIONS: [Activation; 9] = [
    Activation::Identity,
    Activation::Silu,
    Activation::GeluTanh,
    Activation::Sigmoid,
    Activation::Situ { cap: 0.8, up_cap: Some(0.6) },
    Activation::Situ { cap: 1.5, up_cap: None },
    Activation::ClampedSwiglu { limit: 0.7, sharpness: 1.702 },
    Activation::SoftCap(1.5),
    Activation::ClampedSilu { limit: 0.7 },
];

pub fn rms_norm(backend: &impl Backend, x: &[f32], weight: &[f32]) -> Vec<f32> {
    let (cols, mut out) = (weight.len(), backend.new_rows(x.len()).unwrap());
    backend.rms_norm(&upload(backend, x, cols), &upload(backend, weight, cols), 0.01, &mut out);
    download(backend, out)
}

fn gate(
    backend: &impl Backend,
    x: &[f32],
    activation: Activation,
    up: Option<&[f32]>,
    cols: usize,
) -> Vec<f32> {
    let mut x = upload(backend, x, cols);
    backend.gate(&mut x, activation, up.map(|up| upload(backend, up, cols)).as_ref());
    download(backend, x)
}

pub fn swiglu(backend: &impl Backend, x: &[f32], up: &[f32], cols: usize) -> Vec<f32> {
    gate(backend, x, Activation::Silu, Some(up), cols)
}

/// Rotates rows of three heads.
pub fn rope(
    backend: &impl Backend,
    x: &[f32],
    angles: &[f32],
    head_dim: usize,
    pairing: RopePairing,
) -> Vec<f32> {
    let mut x = upload(backend, x, 3 * head_dim);
    backend.rope(&mut x, &upload(backend, angles, head_dim), head_dim, pairing);
    download(backend, x)
}

pub fn rms_norm_matches_f64(backend: &impl Backend) {
    WIDTHS.into_iter().for_each(|cols| norm_matches_f64(backend, cols, 1e-6));
}

pub fn norm_matches_f64(backend: &impl Backend, cols: usize, tolerance: f64) {
    let mut random = Random::new(1);
    let (x, weight) = (random.floats(3 * cols), random.floats(cols));
    let mut expected = Vec::new();
    for row in x.chunks(cols) {
        let rms = (dot(row, row) / cols as f64 + 0.01).sqrt();
        expected.extend(row.iter().zip(&weight).map(|(x, w)| f64::from(x * w) / rms));
    }
    assert_close(&rms_norm(backend, &x, &weight), &expected, tolerance, "rms_norm");
}

pub fn rope_matches_f64(backend: &impl Backend) {
    let mut random = Random::new(2);
    for pairing in [RopePairing::Halves, RopePairing::Adjacent] {
        for dim in [2, 10, 64, 86] {
            let (x, angles) = (random.floats(2 * 3 * dim), random.floats(2 * dim));
            let mut expected = vec![0.0; x.len()];
            for (head, pair) in (0..6).flat_map(|head| (0..dim / 2).map(move |pair| (head, pair))) {
                let [a, b] = match pairing {
                    RopePairing::Halves => [pair, pair + dim / 2],
                    RopePairing::Adjacent => [2 * pair, 2 * pair + 1],
                }
                .map(|i| head * dim + i);
                let [cos, sin] = [pair, pair + dim / 2].map(|i| angles[head / 3 * dim + i]);
                expected[a] = dot(&[x[a], x[b]], &[cos, -sin]);
                expected[b] = dot(&[x[a], x[b]], &[sin, cos]);
            }
            assert_close(&rope(backend, &x, &angles, dim, pairing), &expected, 1e-6, "rope");
        }
    }
}

pub fn a_partial_rope_leaves_the_rest_of_each_head(backend: &impl Backend) {
    let mut random = Random::new(8);
    for pairing in [RopePairing::Halves, RopePairing::Adjacent] {
        for (dims, head_dim) in [(2, 3), (6, 22), (64, 192)] {
            let (mut expected, angles) = (random.floats(2 * 3 * head_dim), random.floats(2 * dims));
            let mut x = upload(backend, &expected, 3 * head_dim);
            backend.rope(&mut x, &upload(backend, &angles, dims), head_dim, pairing);
            let parts = expected.chunks(head_dim).flat_map(|head| &head[..dims]).copied();
            let rotated = rope(backend, &Vec::from_iter(parts), &angles, dims, pairing);
            for (head, rotated) in expected.chunks_mut(head_dim).zip(rotated.chunks(dims)) {
                head[..dims].copy_from_slice(rotated);
            }
            assert_same_bits(&download(backend, x), &expected, "partial rope");
        }
    }
}

fn gated_in_f64(activation: Activation, x: f64, up: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Identity => x * up,
        Activation::Silu => x * sigmoid(x) * up,
        Activation::GeluTanh => {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh()) * up
        }
        Activation::Sigmoid => sigmoid(x) * up,
        Activation::Situ { cap, up_cap } => {
            let capped = |x: f64, cap: f32| f64::from(cap) * (x / f64::from(cap)).tanh();
            capped(x, cap) * sigmoid(x) * up_cap.map_or(up, |cap| capped(up, cap))
        }
        Activation::ClampedSwiglu { limit, sharpness } => {
            let (limit, x) = (f64::from(limit), x.min(limit.into()));
            x * sigmoid(f64::from(sharpness) * x) * (up.clamp(-limit, limit) + 1.0)
        }
        Activation::ClampedSilu { limit } => {
            let (limit, x) = (f64::from(limit), x.min(limit.into()));
            x * sigmoid(x) * up.clamp(-limit, limit)
        }
        Activation::SoftCap(cap) => f64::from(cap) * (x / f64::from(cap)).tanh() * up,
    }
}

pub fn every_activation_matches_f64(backend: &impl Backend) {
    let mut random = Random::new(3);
    for (cols, size) in WIDTHS.into_iter().zip([1e4, 200.0, 1.0, 20.0]) {
        let x: Vec<_> = random.floats(3 * cols).iter().map(|x| x * size).collect();
        let ups = random.floats(3 * cols);
        for up in [Some(&ups[..]), Some(&ups[..cols]), None] {
            for activation in ACTIVATIONS {
                let factors = up.unwrap_or(&[1.0]).iter().cycle();
                let gated = |(&x, &up): (&f32, &f32)| gated_in_f64(activation, x.into(), up.into());
                let expected: Vec<_> = x.iter().zip(factors).map(gated).collect();
                let actual = gate(backend, &x, activation, up, cols);
                assert_close(&actual, &expected, 5e-7, &format!("{activation:?}"));
            }
        }
    }
}

pub fn add_and_gather_are_exact(backend: &impl Backend) {
    let mut random = Random::new(4);
    for cols in WIDTHS {
        let (x, y) = (random.floats(40 * cols), random.floats(40 * cols));
        let (mut sum, mut picked) =
            (upload(backend, &x, cols), backend.new_rows(3 * cols).unwrap());
        backend.add(&mut sum, &upload(backend, &y, cols));
        backend.gather(&sum, &[39, 0, 39], &mut picked);
        let expected: Vec<_> = x.iter().zip(&y).map(|(x, y)| x + y).collect();
        assert_same_bits(&download(backend, sum), &expected, "add");
        let expected = [39, 0, 39].map(|row| &expected[row * cols..][..cols]).concat();
        assert_same_bits(&download(backend, picked), &expected, "gather");
    }
}

pub fn a_bias_is_added_to_every_row(backend: &impl Backend) {
    let mut random = Random::new(6);
    for cols in WIDTHS {
        let (x, bias) = (random.floats(5 * cols), random.floats(cols));
        let mut sum = upload(backend, &x, cols);
        backend.add(&mut sum, &upload(backend, &bias, cols));
        let expected: Vec<_> = x.iter().zip(bias.iter().cycle()).map(|(x, y)| x + y).collect();
        assert_same_bits(&download(backend, sum), &expected, "add");
    }
}

pub fn rows_are_copied_beside_each_other(backend: &impl Backend) {
    let mut random = Random::new(8);
    for cols in WIDTHS {
        let values = random.floats(9 * cols);
        let mut all = backend.new_rows(values.len()).unwrap();
        for rows in [5..9, 0..1, 1..5] {
            let part = upload(backend, &values[rows.start * cols..rows.end * cols], cols);
            backend.copy_rows(&part, rows.start, (9, &mut all));
        }
        assert_same_bits(&download(backend, all), &values, "copy_rows");
    }
}

pub fn scatter_add_is_exact(backend: &impl Backend) {
    let (mut random, rows) = (Random::new(7), [1, 2, 8]);
    for cols in WIDTHS {
        let (mut expected, y) = (random.floats(10 * cols), random.floats(3 * cols));
        let (mut sum, weights) = (upload(backend, &expected, cols), random.floats(3));
        backend.scatter_add(&mut sum, &upload(backend, &y, cols), &rows, &weights);
        for (at, y) in y.iter().enumerate() {
            expected[rows[at / cols] * cols + at % cols] += weights[at / cols] * y;
        }
        assert_same_bits(&download(backend, sum), &expected, "scatter_add");
    }
}

pub fn rowwise_results_do_not_depend_on_other_rows(backend: &impl Backend) {
    let (mut random, rows, cols) = (Random::new(5), 70, 3 * 86);
    let (x, y) = (random.floats(rows * cols), random.floats(rows * cols));
    let results = |first: usize| {
        let (x, angles) = (&x[first * cols..], &y[first * 86..rows * 86]);
        let gated = ACTIVATIONS.map(|it| gate(backend, x, it, Some(&y[first * cols..]), cols));
        let normed = rms_norm(backend, x, &y[..cols]);
        [&gated[..], &[normed, rope(backend, x, angles, 86, RopePairing::Adjacent)]].concat()
    };
    for (alone, together) in results(rows - 1).iter().zip(results(0)) {
        assert_same_bits(alone, &together[(rows - 1) * cols..], "the last row");
    }
}

pub fn centering_matches_f64<B: Backend>(backend: &B) {
    for cols in [1, 24, 131] {
        let values =
            Vec::from_iter(Random::new(3).floats(5 * cols).iter().map(|value| value + 2.0));
        let center = |values: &[f32]| {
            let mut x = upload(backend, values, cols);
            backend.center(&mut x);
            download(backend, x)
        };
        let expected = values.chunks(cols).flat_map(|row| {
            let mean = row.iter().copied().map(f64::from).sum::<f64>() / cols as f64;
            row.iter().map(move |&value| f64::from(value) - mean)
        });
        let together = center(&values);
        assert_close(&together, &Vec::from_iter(expected), 1e-5, "centred rows");
        assert_same_bits(&center(&values[4 * cols..]), &together[4 * cols..], "a row alone");
    }
}

/// A backend may fuse operations that follow each other, also where one needs other rows of the last's result.
pub fn a_run_of_operations_is_the_same_as_each_alone<B: Backend>(backend: &B) {
    const COLS: usize = 600;
    for (seed, rows) in [1, 2, 5, 5, 5, 5].into_iter().enumerate() {
        let run = |waits: bool| {
            let random = &mut Random::new(seed as u64);
            let mut buffers = [(); 3].map(|()| upload(backend, &random.floats(rows * COLS), COLS));
            let norms = [COLS, 150, 20].map(|cols| upload(backend, &random.floats(cols), cols));
            for _ in 0..40 {
                buffers.rotate_left(random.below(3));
                let [x, y, z] = &mut buffers;
                match random.below(7) {
                    0 => backend.rms_norm(x, &norms[random.below(3)], 0.01, y),
                    1 => backend.add(x, y),
                    2 => backend.gate(x, Activation::Sigmoid, Some(y)),
                    3 => backend.center(x),
                    4 => {
                        backend.gather(x, &Vec::from_iter((0..rows).map(|_| random.below(rows))), y)
                    }
                    5 => {
                        backend.gather(x, &[random.below(rows)], z);
                        backend.scatter_add(y, z, &[random.below(rows)], &[0.5]);
                        backend.copy_rows(y, 0, (rows, z));
                    }
                    _ => {
                        let ([_, part], whole) = (HeadPart::split(100, 200), HeadPart::whole(200));
                        backend.copy_heads(x, part, whole, z);
                        backend.copy_heads(z, whole, part, y);
                        backend.copy_rows(y, 0, (rows, z));
                    }
                }
                if waits {
                    backend.download(x).unwrap();
                }
            }
            buffers.map(|rows| download(backend, rows)).concat()
        };
        assert_same_bits(&run(false), &run(true), &format!("{rows} rows, seed {seed}"));
    }
}
