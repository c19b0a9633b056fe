//! A causal convolution of each channel over a sequence's tokens, which may skip some of them.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConvolutionShape {
    pub channels: usize,
    /// How many tokens it sees, the current one included.
    pub taps: usize,
    /// How far apart they are.
    pub dilation: usize,
}

impl ConvolutionShape {
    /// A limit that keeps a channel's history in a GPU thread's own memory.
    pub const MOST_REACH: usize = 64;

    /// How many earlier tokens it must remember.
    pub fn reach(self) -> usize {
        (self.taps - 1) * self.dilation
    }

    /// The floats that it keeps at the start of a page: each earlier token's input, the oldest first.
    pub fn state_len(self) -> usize {
        self.reach() * self.channels
    }
}
