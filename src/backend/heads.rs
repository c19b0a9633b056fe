//! How an operation is told which part of each head to work on.

use std::ops::Range;

/// The same part of every head: `len` values, or rows of weights, from `start` in each `stride`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HeadPart {
    pub stride: usize,
    pub start: usize,
    pub len: usize,
}

impl HeadPart {
    pub fn whole(len: usize) -> Self {
        Self { stride: len, start: 0, len }
    }

    /// A head of these two lengths, as its first part and its second.
    pub fn split(first: usize, second: usize) -> [Self; 2] {
        let stride = first + second;
        [Self { stride, start: 0, len: first }, Self { stride, start: first, len: second }]
    }

    pub fn of(self, head: usize) -> Range<usize> {
        let start = head * self.stride + self.start;
        start..start + self.len
    }

    pub fn heads_in(self, cols: usize) -> usize {
        assert!(cols.is_multiple_of(self.stride) && self.start + self.len <= self.stride);
        cols / self.stride
    }
}

/// For each head, `out[to] = x[from]` times the transpose of that head's `weights` rows; or, if
/// `transposed`, times the rows as they are, summed in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HeadProduct {
    pub from: HeadPart,
    pub weights: HeadPart,
    pub to: HeadPart,
    pub transposed: bool,
}
