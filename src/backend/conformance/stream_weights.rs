//! Checks of the weights that come from each stream's sum.

use super::{Random, assert_close, assert_same_bits, download, upload};
use crate::{Backend, Weighing};

pub fn stream_weights_match_f64_whatever_the_other_rows(backend: &impl Backend) {
    let mut random = Random::new(11);
    for (streams, width) in [(1, 5), (3, 1), (9, 577), (37, 50)] {
        let cols = streams * width;
        let mut x = random.floats(40 * cols);
        // Sums of zero, sums below the least, and sums whose exponentials overflow.
        for (row, size) in x.chunks_mut(cols).zip([0.0, 1e-9]) {
            row.iter_mut().for_each(|value| *value *= size);
        }
        x[2 * cols] = 1e4;
        let sums = x.chunks(width).map(|stream| stream.iter().copied().map(f64::from).sum());
        let sums: Vec<f64> = sums.collect();
        for how in [Weighing::Softmax, Weighing::SigmoidOfRoot] {
            let weigh = |x: &[f32]| {
                let mut out = backend.new_rows(x.len() / width).unwrap();
                backend.weigh_streams(&upload(backend, x, cols), streams, how, &mut out);
                download(backend, out)
            };
            let weight = |sum: f64, row: &[f64]| match how {
                Weighing::Softmax => {
                    row.iter().map(|other| (other - sum).exp()).sum::<f64>().recip()
                }
                Weighing::SigmoidOfRoot if sum == 0.0 => 0.5,
                Weighing::SigmoidOfRoot => {
                    1.0 / (1.0 + (-sum.abs().max(1e-6).sqrt() * sum.signum()).exp())
                }
            };
            let rows = sums.chunks(streams);
            let expected = rows.flat_map(|row| row.iter().map(|&sum| weight(sum, row)));
            let (all, what) = (weigh(&x), format!("{how:?} of {streams} streams"));
            assert_close(&all, &Vec::from_iter(expected), 1e-5, &what);
            assert_same_bits(&weigh(&x[39 * cols..]), &all[39 * streams..], &what);
        }
    }
}
