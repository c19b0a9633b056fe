//! Routed experts, which are read when a router asks for them. `docs/experts.md` has the design.

mod cache;
mod footprints;
mod popularity;
mod prefault;
mod stored;

pub use cache::ExpertCache;
pub use footprints::Footprints;
pub use prefault::needs_prefaulting;
pub use stored::{PopularityFile, Routing};

/// An expert that a router has chosen.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    pub expert: usize,
    /// How many rows chose it.
    pub rows: usize,
}

/// An expert that a router which has yet to run may choose.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Guess {
    pub mixture: usize,
    pub expert: usize,
    pub chance: f32,
}

/// What a pass must read of the experts that are not in memory.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ExpertTraffic {
    /// All of those experts.
    pub absent_bytes: f64,
    /// What one row needs of them, on average.
    pub row_bytes: f64,
    /// The share of a row's weights that are routed experts, in memory or not.
    pub routed_share: f64,
}

impl ExpertTraffic {
    /// Rows share the experts that they have in common, so each adds less than the one before.
    /// Uneven routing makes them share more, so this errs on the high side.
    pub fn bytes(self, rows: usize) -> u64 {
        let spared = 1.0 - self.row_share();
        (self.absent_bytes * (1.0 - spared.powf(rows as f64))).round() as u64
    }

    /// The part of [`ExpertTraffic::bytes`] that the rows share: what is left if each is charged for what
    /// one more would add.
    pub fn shared_bytes(self, rows: usize) -> u64 {
        let added = self.row_bytes * (1.0 - self.row_share()).powf(rows as f64);
        self.bytes(rows).saturating_sub((rows as f64 * added) as u64)
    }

    /// The chance that a row needs a given byte of those experts.
    pub fn row_share(self) -> f64 {
        if self.absent_bytes > 0.0 { (self.row_bytes / self.absent_bytes).min(1.0) } else { 0.0 }
    }
}

#[cfg(test)]
mod replay;
#[cfg(test)]
mod tests;
