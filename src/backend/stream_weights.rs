//! How [`Backend::weigh_streams`](super::Backend::weigh_streams) turns the sum of each stream of a row
//! into that stream's weight.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weighing {
    /// Over the row's streams.
    Softmax,
    /// `sigmoid(sign(sum) * sqrt(max(|sum|, LEAST_SUM)))`, of each stream alone.
    SigmoidOfRoot,
}

impl Weighing {
    pub const LEAST_SUM: f32 = 1e-6;
}
