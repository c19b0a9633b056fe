//! Checks of the gated delta rule.

use super::{Random, assert_close, assert_same_bits, download, upload};
use crate::{Backend, CacheSpec, DeltaShape, Recurrence, Step, Walk};

/// Odd sizes with shared keys, in both orders; a decay for each channel, without a floor and with one;
/// the published head; and the longest keys and convolution.
fn shapes() -> [DeltaShape; 6] {
    let odd = DeltaShape {
        key_heads: 2,
        value_heads: 6,
        key_dim: 19,
        value_dim: 70,
        taps: 4,
        decay_per_channel: false,
        tiled_keys: false,
        decay_floor: None,
    };
    [
        odd,
        DeltaShape { tiled_keys: true, key_dim: 40, value_dim: 5, taps: 2, ..odd },
        DeltaShape { decay_per_channel: true, value_heads: 2, taps: 3, ..odd },
        DeltaShape { decay_per_channel: true, value_heads: 2, decay_floor: Some(-5.0), ..odd },
        DeltaShape { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 128, ..odd },
        DeltaShape {
            value_heads: 2,
            key_dim: DeltaShape::MOST_DIM,
            value_dim: 35,
            taps: DeltaShape::MOST_TAPS,
            ..odd
        },
    ]
}

struct Case<'a, B: Backend> {
    backend: &'a B,
    shape: DeltaShape,
    parameters: Vec<f32>,
    inputs: Vec<f32>,
    rows: B::Rows,
}

const TOKENS: usize = 13;

impl<'a, B: Backend> Case<'a, B> {
    fn new(backend: &'a B, shape: DeltaShape) -> Self {
        let mut random = Random::new(shape.input_width() as u64);
        let mut parameters = random.floats(shape.parameters_len());
        let rates = &mut parameters[shape.taps * shape.channels()..][..shape.decays()];
        rates.iter_mut().for_each(|rate| *rate = -rate.abs());
        let mut inputs = random.floats(TOKENS * shape.input_width());
        inputs.iter_mut().for_each(|value| *value *= 3.0);
        // Gates far beyond where an exponential overflows.
        for (token, extreme) in [(5, 200.0), (6, -200.0)] {
            let row = &mut inputs[token * shape.input_width()..][..shape.input_width()];
            (row[shape.channels()], row[shape.input_width() - 1]) = (extreme, extreme);
        }
        let rows = upload(backend, &inputs, shape.input_width());
        Self { backend, shape, parameters, inputs, rows }
    }

    /// A state that holds rubbish.
    fn state(&self) -> B::Page {
        let spec = CacheSpec::Recurrent(self.shape);
        let mut page = self.backend.new_pages(spec, 2).unwrap().remove(1);
        self.backend
            .load_page(&vec![0xff; self.backend.saved_page_bytes(spec)], &mut page)
            .unwrap();
        page
    }

    /// These tokens, with outputs from row `first` on.
    fn walk(&self, tokens: &[usize], first: usize, is_first: bool) -> Walk<'_, B> {
        let step = |(&row, output)| Step { input: &self.rows, row, output: Some(output) };
        Walk { steps: tokens.iter().zip(first..).map(step).collect(), is_first, is_committed: true }
    }

    fn run(&self, sequences: &mut [Recurrence<'_, B>], out: Option<(usize, &mut B::Rows)>) {
        let parameters = upload(self.backend, &self.parameters, self.parameters.len());
        self.backend.delta_rule(self.shape, &parameters, sequences, out);
    }

    fn output_rows(&self, count: usize) -> B::Rows {
        self.backend.new_rows(count * self.shape.output_width()).unwrap()
    }

    /// The outputs of one sequence, in one walk.
    fn alone(&self, tokens: &[usize]) -> Vec<f32> {
        let (mut out, walks) = (self.output_rows(tokens.len()), vec![self.walk(tokens, 0, true)]);
        self.run(
            &mut [Recurrence { state: &mut self.state(), walks }],
            Some((tokens.len(), &mut out)),
        );
        download(self.backend, out)
    }

    fn reference(&self) -> Vec<f64> {
        let shape @ DeltaShape { key_dim, value_dim, taps, .. } = self.shape;
        let (channels, decays) = (shape.channels(), shape.decays());
        let input = |token: usize, col| f64::from(self.inputs[token * shape.input_width() + col]);
        let parameter = |at: usize| f64::from(self.parameters[at]);
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let mut states = vec![vec![vec![0.0; key_dim]; value_dim]; shape.value_heads];
        let mut out = Vec::new();
        for (token, head) in (0..TOKENS).flat_map(|t| (0..shape.value_heads).map(move |h| (t, h))) {
            let convolved = |channel: usize| {
                let term = |age| {
                    input(token - age, channel) * parameter((taps - 1 - age) * channels + channel)
                };
                let sum: f64 = (0..taps.min(token + 1)).map(term).sum();
                sum * sigmoid(sum)
            };
            let unit = |first: usize| {
                let x = Vec::from_iter((first..first + key_dim).map(convolved));
                let length = (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
                Vec::from_iter(x.iter().map(|x| x / length))
            };
            let key_head = match shape.tiled_keys {
                true => head % shape.key_heads,
                false => head * shape.key_heads / shape.value_heads,
            };
            let (q, k) = (unit(key_head * key_dim), unit((shape.key_heads + key_head) * key_dim));
            let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
            for (col, column) in states[head].iter_mut().enumerate() {
                for (row, value) in column.iter_mut().enumerate() {
                    let at = if shape.decay_per_channel { head * key_dim + row } else { head };
                    let x = input(token, channels + at) + parameter(taps * channels + decays + at);
                    let rate = parameter(taps * channels + at);
                    *value *= match shape.decay_floor {
                        Some(floor) => (f64::from(floor) * sigmoid(-rate * x)).exp(),
                        None => (rate * x.exp().ln_1p()).exp(),
                    };
                }
                let v = convolved(2 * shape.key_heads * key_dim + head * value_dim + col);
                let delta = (v - dot(column, &k)) * sigmoid(input(token, channels + decays + head));
                column.iter_mut().zip(&k).for_each(|(value, k)| *value += k * delta);
                out.push(dot(column, &q) / (key_dim as f64).sqrt());
            }
        }
        out
    }
}

pub fn the_delta_rule_matches_f64<B: Backend>(backend: &B) {
    shapes().into_iter().for_each(|shape| shape_matches_f64(backend, shape, 2e-6));
}

pub fn shape_matches_f64<B: Backend>(backend: &B, shape: DeltaShape, tolerance: f64) {
    let case = Case::new(backend, shape);
    let actual = case.alone(&Vec::from_iter(0..TOKENS));
    assert_close(&actual, &case.reference(), tolerance, &format!("{shape:?}"));
}

pub fn a_state_does_not_depend_on_chunks_branches_or_copies<B: Backend>(backend: &B) {
    for shape in shapes() {
        let (case, width) = (Case::new(backend, shape), shape.output_width());
        let branch =
            |tokens, first| Walk { is_committed: false, ..case.walk(tokens, first, false) };
        let (mut state, mut other, mut out) = (case.state(), case.state(), case.output_rows(12));
        let walks = vec![case.walk(&[0, 1], 0, true), branch(&[7, 8], 2), branch(&[9], 4)];
        let beside = Recurrence { state: &mut other, walks: vec![case.walk(&[3, 2], 5, true)] };
        case.run(&mut [beside, Recurrence { state: &mut state, walks }], Some((12, &mut out)));

        // The first branch is accepted, and then the state moves to other pages.
        let mut accepted = case.walk(&[7, 8], 0, false);
        accepted.steps.iter_mut().for_each(|step| step.output = None);
        case.run(&mut [Recurrence { state: &mut state, walks: vec![accepted] }], None);
        backend.copy_page(&state, &mut other);
        let mut saved = vec![0; backend.saved_page_bytes(CacheSpec::Recurrent(shape))];
        backend.save_page(&other, &mut saved).unwrap();
        let mut loaded = case.state();
        backend.load_page(&saved, &mut loaded).unwrap();
        let walks = vec![case.walk(&[4], 7, false), case.walk(&[5, 6, 10, 11], 8, false)];
        case.run(&mut [Recurrence { state: &mut loaded, walks }], Some((12, &mut out)));

        let whole = case.alone(&[0, 1, 7, 8, 4, 5, 6, 10, 11]);
        let (start, rest) = whole.split_at(4 * width);
        let expected = [start, &case.alone(&[0, 1, 9])[2 * width..], &case.alone(&[3, 2]), rest];
        assert_same_bits(&download(backend, out), &expected.concat(), &format!("{shape:?}"));
    }
}

/// A backend may take a prompt's steps in batches.
pub fn a_long_walk_gives_what_single_steps_do<B: Backend>(backend: &B) {
    let tokens = Vec::from_iter((0..35).map(|step| step * 5 % TOKENS));
    for shape in [shapes()[1], shapes()[2]] {
        let case = Case::new(backend, shape);
        let (mut state, mut out) = (case.state(), case.output_rows(tokens.len()));
        for (step, &token) in tokens.iter().enumerate() {
            let walks = vec![case.walk(&[token], step, step == 0)];
            case.run(
                &mut [Recurrence { state: &mut state, walks }],
                Some((tokens.len(), &mut out)),
            );
        }
        assert_same_bits(&case.alone(&tokens), &download(backend, out), &format!("{shape:?}"));
    }
}
