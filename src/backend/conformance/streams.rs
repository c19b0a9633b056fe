//! Checks of the operations of hyper-connections.

use super::{Random, assert_close, assert_same_bits, download, upload};
use crate::{Backend, Sinkhorn, StreamUpdate};

const SCALES: [f32; 3] = [0.7, -1.3, 4.0];

fn sinkhorn(backend: &impl Backend, x: &[f32], shape: Sinkhorn, biases: &[f32]) -> Vec<f32> {
    let (mut x, biases) =
        (upload(backend, x, shape.width()), upload(backend, biases, biases.len()));
    backend.sinkhorn(&mut x, shape, [&upload(backend, &SCALES, SCALES.len()), &biases]);
    download(backend, x)
}

fn sum(
    backend: &impl Backend,
    x: &[f32],
    [rows, streams]: [usize; 2],
    weights: Option<&[f32]>,
) -> Vec<f32> {
    let weights = weights.map(|weights| upload(backend, weights, weights.len() / rows));
    let mut out = backend.new_rows(x.len() / streams).unwrap();
    backend.sum_streams(&upload(backend, x, x.len() / rows), streams, weights.as_ref(), &mut out);
    download(backend, out)
}

fn add(backend: &impl Backend, inputs: [&[f32]; 3], rows: usize, update: StreamUpdate) -> Vec<f32> {
    let [mut x, y, weights] = inputs.map(|values| upload(backend, values, values.len() / rows));
    backend.add_to_streams(&mut x, &y, &weights, update);
    download(backend, x)
}

fn sinkhorn_in_f64(x: &[f32], shape: Sinkhorn, biases: &[f32]) -> Vec<f64> {
    let (n, eps) = (shape.streams, f64::from(shape.eps));
    let power = |col: usize, part: usize| {
        (f64::from(x[col]) * f64::from(SCALES[part]) + f64::from(biases[col])).exp()
    };
    let sigmoid = |col: usize, part: usize| 1.0 - 1.0 / (1.0 + power(col, part));
    let divided = |matrix: &[f64], eps: f64, line_of: &dyn Fn(usize) -> usize| {
        let sum = |at: usize| -> f64 {
            (0..n * n).filter(|&other| line_of(other) == line_of(at)).map(|it| matrix[it]).sum()
        };
        Vec::from_iter((0..n * n).map(|at| matrix[at] / (sum(at) + eps)))
    };
    let (row_of, column_of) = (|at: usize| at / n, |at: usize| at % n);
    let powers = Vec::from_iter((2 * n..shape.width()).map(|col| power(col, 2)));
    let softmax = Vec::from_iter(divided(&powers, 0.0, &row_of).iter().map(|it| it + eps));
    let mut matrix = divided(&softmax, eps, &column_of);
    for _ in 1..shape.iterations {
        matrix = divided(&divided(&matrix, eps, &row_of), eps, &column_of);
    }
    let reading = (0..n).map(|col| sigmoid(col, 0) + eps);
    reading.chain((n..2 * n).map(|col| 2.0 * sigmoid(col, 1))).chain(matrix).collect()
}

pub fn sinkhorn_matches_f64(backend: &impl Backend) {
    let mut random = Random::new(41);
    // The last logits are large enough to overflow a softmax that does not subtract the greatest.
    for (streams, iterations, eps, size) in
        [(1, 2, 0.1, 1.0), (3, 1, 0.01, 1.0), (4, 20, 1e-6, 2.0), (8, 3, 0.01, 30.0)]
    {
        let shape = Sinkhorn { streams, iterations, eps };
        let x = Vec::from_iter(random.floats(3 * shape.width()).iter().map(|x| x * size));
        let biases = random.floats(shape.width());
        let rows = x.chunks(shape.width()).flat_map(|row| sinkhorn_in_f64(row, shape, &biases));
        let expected = Vec::from_iter(rows);
        assert_close(&sinkhorn(backend, &x, shape, &biases), &expected, 1e-5, "sinkhorn");
    }
}

pub fn stream_sums_and_updates_match_f64(backend: &impl Backend) {
    let (mut random, rows) = (Random::new(42), 3);
    for (streams, cols) in [(1, 1), (3, 7), (4, 50), (8, 277)] {
        let width = 2 + streams + streams * streams;
        let [x, y, weights] = [streams * cols, cols, width].map(|it| random.floats(rows * it));
        let old = |row, stream, col| f64::from(x[(row * streams + stream) * cols + col]);
        let weight = |row: usize, col: usize| f64::from(weights[row * width + col]);

        for given in [Some(&weights[..]), None] {
            let share = |row, stream| given.map_or(1.0 / streams as f64, |_| weight(row, stream));
            let expected = Vec::from_iter((0..y.len()).map(|at| {
                (0..streams).map(|it| share(at / cols, it) * old(at / cols, it, at % cols)).sum()
            }));
            assert_close(&sum(backend, &x, [rows, streams], given), &expected, 1e-6, "sum_streams");
        }
        for matrix in [Some(2 + streams), None] {
            let expected = Vec::from_iter((0..x.len()).map(|at| {
                let (row, to, col) = (at / cols / streams, at / cols % streams, at % cols);
                let share = |from: usize| match matrix {
                    Some(matrix) => weight(row, matrix + from * streams + to),
                    None => f64::from(u8::from(from == to)),
                };
                let mixed: f64 = (0..streams).map(|from| share(from) * old(row, from, col)).sum();
                mixed + weight(row, 1 + to) * f64::from(y[row * cols + col])
            }));
            let actual = add(backend, [&x, &y, &weights], rows, StreamUpdate { gates: 1, matrix });
            assert_close(&actual, &expected, 1e-6, "add_to_streams");
        }
    }
}

pub fn streams_do_not_depend_on_other_rows(backend: &impl Backend) {
    let (mut random, all, cols) = (Random::new(43), 70, 37);
    let shape = Sinkhorn { streams: 4, iterations: 20, eps: 1e-6 };
    let inputs = [4 * cols, cols, shape.width()].map(|width| random.floats(all * width));
    let biases = random.floats(shape.width());
    let results = |rows: usize| {
        let [x, y, logits] = inputs.each_ref().map(|it| &it[it.len() / all * (all - rows)..]);
        let weights = sinkhorn(backend, logits, shape, &biases);
        let sums = sum(backend, x, [rows, shape.streams], Some(&weights));
        [add(backend, [x, y, &weights], rows, shape.update()), sums, weights]
    };
    for (alone, together) in results(1).iter().zip(results(all)) {
        assert_same_bits(alone, &together[together.len() - alone.len()..], "the last row");
    }
}
