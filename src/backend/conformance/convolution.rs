//! Checks of the dilated convolution.

use super::{Random, assert_close, assert_same_bits, download, upload};
use crate::{Backend, CacheSpec, ConvolutionShape, DeltaShape, Recurrence, Step, Walk};

const SHAPES: [ConvolutionShape; 3] = [
    ConvolutionShape { channels: 531, taps: 4, dilation: 3 },
    ConvolutionShape { channels: 7, taps: 2, dilation: 1 },
    ConvolutionShape { channels: 64, taps: 3, dilation: 2 },
];
const TOKENS: usize = 23;

/// A recurrent layer whose page has room for the convolution's state.
fn lender(shape: ConvolutionShape) -> CacheSpec {
    CacheSpec::Recurrent(DeltaShape {
        key_heads: 1,
        value_heads: shape.state_len().div_ceil(50 * 50).max(1),
        key_dim: 50,
        value_dim: 50,
        taps: 2,
        decay_per_channel: false,
        tiled_keys: false,
        decay_floor: None,
    })
}

struct Case<'a, B: Backend> {
    backend: &'a B,
    shape: ConvolutionShape,
    weights: Vec<f32>,
    inputs: Vec<f32>,
    rows: B::Rows,
}

impl<'a, B: Backend> Case<'a, B> {
    fn new(backend: &'a B, shape: ConvolutionShape) -> Self {
        let mut random = Random::new(shape.channels as u64);
        let [weights, inputs] =
            [shape.taps, TOKENS].map(|rows| random.floats(rows * shape.channels));
        Self { backend, shape, weights, rows: upload(backend, &inputs, shape.channels), inputs }
    }

    /// A state that holds rubbish.
    fn state(&self) -> B::Page {
        let mut page = self.backend.new_pages(lender(self.shape), 2).unwrap().remove(1);
        let rubbish = vec![0xff; self.backend.saved_page_bytes(lender(self.shape))];
        self.backend.load_page(&rubbish, &mut page).unwrap();
        page
    }

    /// These tokens, with outputs from row `first` on.
    fn walk(&self, tokens: &[usize], first: usize, is_first: bool) -> Walk<'_, B> {
        let step = |(&row, output)| Step { input: &self.rows, row, output: Some(output) };
        Walk { steps: tokens.iter().zip(first..).map(step).collect(), is_first, is_committed: true }
    }

    fn run(&self, sequences: &mut [Recurrence<'_, B>], out: Option<(usize, &mut B::Rows)>) {
        let weights = upload(self.backend, &self.weights, self.weights.len());
        self.backend.convolve(self.shape, &weights, sequences, out);
    }

    /// The outputs of one sequence, in one walk.
    fn alone(&self, tokens: &[usize]) -> Vec<f32> {
        let mut out = self.backend.new_rows(tokens.len() * self.shape.channels).unwrap();
        let walks = vec![self.walk(tokens, 0, true)];
        let sequence = Recurrence { state: &mut self.state(), walks };
        self.run(&mut [sequence], Some((tokens.len(), &mut out)));
        download(self.backend, out)
    }
}

pub fn a_convolution_matches_f64<B: Backend>(backend: &B) {
    SHAPES.into_iter().for_each(|shape| shape_matches_f64(backend, shape, 1e-6));
}

pub fn shape_matches_f64<B: Backend>(backend: &B, shape: ConvolutionShape, tolerance: f64) {
    let ConvolutionShape { channels, taps, dilation } = shape;
    let case = Case::new(backend, shape);
    let expected = Vec::from_iter((0..TOKENS * channels).map(|at| {
        let term = |age: usize| {
            let input = case.inputs[at.checked_sub(age * dilation * channels)?];
            let weight = case.weights[(taps - 1 - age) * channels + at % channels];
            Some(f64::from(input) * f64::from(weight))
        };
        let sum: f64 = (0..taps).filter_map(term).sum();
        sum / (1.0 + (-sum).exp())
    }));
    let actual = case.alone(&Vec::from_iter(0..TOKENS));
    assert_close(&actual, &expected, tolerance, &format!("{shape:?}"));
}

pub fn a_convolution_does_not_depend_on_chunks_branches_or_copies<B: Backend>(backend: &B) {
    for shape in SHAPES {
        let (case, width) = (Case::new(backend, shape), shape.channels);
        let branch =
            |tokens, first| Walk { is_committed: false, ..case.walk(tokens, first, false) };
        let (mut state, mut other) = (case.state(), case.state());
        let mut out = backend.new_rows(21 * width).unwrap();
        let walks = vec![case.walk(&[0, 1, 2], 0, true), branch(&[7, 8], 3), branch(&[9], 5)];
        let beside = Recurrence { state: &mut other, walks: vec![case.walk(&[3, 2], 6, true)] };
        case.run(&mut [beside, Recurrence { state: &mut state, walks }], Some((21, &mut out)));

        // The first branch is accepted, and then the state moves to another page.
        let mut accepted = case.walk(&[7, 8], 0, false);
        accepted.steps.iter_mut().for_each(|step| step.output = None);
        case.run(&mut [Recurrence { state: &mut state, walks: vec![accepted] }], None);
        backend.copy_page(&state, &mut other);
        let rest = Vec::from_iter(10..TOKENS);
        let walks = vec![case.walk(&rest[..11], 8, false), case.walk(&rest[11..], 19, false)];
        case.run(&mut [Recurrence { state: &mut other, walks }], Some((21, &mut out)));

        let whole = case.alone(&[&[0, 1, 2, 7, 8], &rest[..]].concat());
        let (start, end) = whole.split_at(5 * width);
        let expected = [start, &case.alone(&[0, 1, 2, 9])[3 * width..], &case.alone(&[3, 2]), end];
        assert_same_bits(&download(backend, out), &expected.concat(), &format!("{shape:?}"));
    }
}
