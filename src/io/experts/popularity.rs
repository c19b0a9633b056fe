//! How often each expert is chosen, and what that leaves for a row to read.

use super::{Demand, ExpertTraffic};
use crate::ReadPlan;

/// A share is an average over about this many rows: enough to smooth out chance, and few
/// enough to follow a change of topic.
const MEMORY_ROWS: f32 = 256.0;
/// The first guess, that all experts are alike, weighs as much as this many rows.
const PRIOR_ROWS: f32 = 16.0;
/// Misses are averaged over about this many passes.
const MEMORY_PASSES: f64 = 8.0;

struct LayerPopularity {
    /// The share of rows that choose each expert. Counts would favour the layer that was counted
    /// last, and so evict what a pass of many rows is about to need.
    shares: Vec<f32>,
    rows: f32,
    /// Every expert's share if routing were even.
    even: f64,
    absent_bytes: u64,
}

pub struct Popularity {
    mixtures: Vec<LayerPopularity>,
    /// The bytes that a row has lately missed, and would have missed with even routing. An
    /// estimate from the shares would be too low, since the cache holds experts that were popular by chance.
    missed: (f64, f64),
    routed_share: f64,
}

impl Popularity {
    pub fn new(plan: &ReadPlan) -> Self {
        let mixtures = plan.mixtures.iter().map(|mixture| LayerPopularity {
            shares: vec![mixture.even_share() as f32; mixture.experts.len()],
            rows: PRIOR_ROWS,
            even: mixture.even_share(),
            absent_bytes: plan.bytes_of(mixture.bands()),
        });
        let routed_share = 1.0 - plan.cycle_bytes() as f64 / plan.touched_bytes(1).max(1) as f64;
        Self { mixtures: mixtures.collect(), missed: (0.0, 0.0), routed_share }
    }

    pub fn shares(&self, mixture: usize) -> &[f32] {
        &self.mixtures[mixture].shares
    }

    pub fn absent_bytes(&self, mixture: usize) -> u64 {
        self.mixtures[mixture].absent_bytes
    }

    pub fn note_arrival(&mut self, mixture: usize, bytes: usize) {
        self.mixtures[mixture].absent_bytes -= bytes as u64;
    }

    pub fn note_departure(&mut self, mixture: usize, bytes: usize) {
        self.mixtures[mixture].absent_bytes += bytes as u64;
    }

    /// Learns from the choices of `rows` rows, each of which missed `missed_bytes` on average.
    pub fn record(&mut self, mixture: usize, rows: usize, demands: &[Demand], missed_bytes: f64) {
        let fade = 1.0 - 1.0 / (MEMORY_PASSES * self.mixtures.len() as f64);
        let mixture = &mut self.mixtures[mixture];
        let even_bytes = mixture.even * mixture.absent_bytes as f64;
        self.missed = (fade * self.missed.0 + missed_bytes, fade * self.missed.1 + even_bytes);

        let total = mixture.rows + rows as f32;
        let old_weight = mixture.rows / total;
        // The floor keeps the shares of experts that nothing chooses from going subnormal.
        mixture.shares.iter_mut().for_each(|share| *share = (*share * old_weight).max(1e-9));
        demands
            .iter()
            .for_each(|demand| mixture.shares[demand.expert] += demand.rows as f32 / total);
        mixture.rows = total.min(MEMORY_ROWS);
    }

    pub fn traffic(&self) -> ExpertTraffic {
        let (missed, even) = self.missed;
        let skew = if even > 1.0 { missed / even } else { 1.0 };
        let mut traffic = ExpertTraffic { routed_share: self.routed_share, ..Default::default() };
        for mixture in &self.mixtures {
            traffic.absent_bytes += mixture.absent_bytes as f64;
            traffic.row_bytes += skew * mixture.even * mixture.absent_bytes as f64;
        }
        traffic
    }
}
