//! A prompt's log-probabilities, kept with its pages so that reuse can report them too.

use queuellm_text::TokenId;

/// A token and its log-probability.
pub type Score = (TokenId, f32);

/// The scores of consecutive positions, from the start of a page.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Scores {
    /// Entries for each position: its own token, and then the likeliest tokens, best first.
    pub width: usize,
    pub entries: Vec<Score>,
}

impl Scores {
    pub fn positions(&self) -> usize {
        self.entries.len().checked_div(self.width).unwrap_or(0)
    }

    /// The positions that have at least `width` entries.
    pub fn positions_with(&self, width: usize) -> usize {
        if self.width >= width { self.positions() } else { 0 }
    }

    pub fn at(&self, position: usize) -> &[Score] {
        &self.entries[position * self.width..][..self.width]
    }

    /// Whether these say all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.positions_with(other.width) >= other.positions()
    }

    /// Takes the first positions away.
    pub fn take(&mut self, positions: usize) -> Self {
        let entries = self.entries.drain(..self.positions().min(positions) * self.width).collect();
        Self { width: self.width, entries }
    }

    pub fn bytes(&self) -> u64 {
        size_of_val(&self.entries[..]) as u64
    }
}
