//! A residual of several *streams*, as hyper-connections have. A row holds them one after another.

/// The most streams that a row may have.
pub const MOST_STREAMS: usize = 8;

/// Turns a row of logits into the weights of a hyper-connection. With `n` streams, the row has three
/// parts, and each logit is first multiplied by its part's scale and has its own bias added:
///
/// ```text
/// n      for reading the streams    sigmoid(x) + eps
/// n      for writing to them        2 * sigmoid(x)
/// n * n  for mixing them            softmax of each row + eps; then columns and rows are divided
///                                   in turn by their sums + eps, beginning and ending with columns
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sinkhorn {
    pub streams: usize,
    /// How many times the columns are divided.
    pub iterations: usize,
    pub eps: f32,
}

impl Sinkhorn {
    /// One for each part of a row.
    pub const SCALES: usize = 3;

    pub fn width(self) -> usize {
        (2 + self.streams) * self.streams
    }

    /// Where a row has the weights for writing and for mixing.
    pub fn update(self) -> StreamUpdate {
        StreamUpdate { gates: self.streams, matrix: Some(2 * self.streams) }
    }
}

/// The columns at which a row of weights has those by which a block's result joins the streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StreamUpdate {
    /// How much of the result each stream receives.
    pub gates: usize,
    /// Entry `(i, j)` is how much of stream `i` goes to stream `j`. Without it, each stays as it is.
    pub matrix: Option<usize>,
}

impl StreamUpdate {
    /// How many streams rows of these widths have. Panics unless they fit together.
    pub fn streams(self, [residual, result, weights]: [usize; 3]) -> usize {
        let streams = residual / result;
        assert!(residual.is_multiple_of(result) && streams <= MOST_STREAMS);
        assert!(self.gates + streams <= weights);
        assert!(self.matrix.is_none_or(|matrix| matrix + streams * streams <= weights));
        streams
    }
}
