//! How often each expert is chosen, and what that leaves for a row to read.

use super::{Demand, ExpertTraffic};
use crate::ReadPlan;

/// Real routers repeat themselves, so the chance that the next row chooses an expert is a mix of three
/// averages: over the last pass, the last few passes, and the topic. Each has its weight, and the
/// passes or rows that it remembers. These did best on the traces that `replay.rs` uses.
const LAST_WEIGHT: f32 = 0.1;
const RECENT: (f32, f32) = (0.4, 8.0);
const TOPIC: (f32, f32) = (0.5, 64.0);
/// The average that is stored for the next start remembers this many rows.
const LASTING_ROWS: f32 = 4096.0;
/// A pass counts for at most this many rows, so that one long prompt does not outweigh all else.
/// The first guess, that all experts are alike, counts for as many.
const PASS_ROWS: f32 = 16.0;
/// Stored shares count for this many rows.
const STORED_ROWS: f32 = 256.0;
/// Keeps the shares of experts that nothing chooses from going subnormal.
const LEAST_SHARE: f32 = 1e-6;
/// Misses are averaged over about this many passes.
const MEMORY_PASSES: f64 = 8.0;

/// The share of rows that choose an expert. Counts would favour the layer that was counted last, and
/// so evict what a pass of many rows is about to need.
#[derive(Clone, Copy)]
struct Shares {
    last: f32,
    recent: f32,
    topic: f32,
    lasting: f32,
}

impl Shares {
    fn all(share: f32) -> Self {
        Self { last: share, recent: share, topic: share, lasting: share }
    }
}

struct LayerPopularity {
    shares: Vec<Shares>,
    /// What the averages have seen, up to [`LASTING_ROWS`].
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
            shares: vec![Shares::all(mixture.even_share() as f32); mixture.experts.len()],
            rows: PASS_ROWS,
            even: mixture.even_share(),
            absent_bytes: plan.bytes_of(mixture.bands()),
        });
        let routed_share = 1.0 - plan.cycle_bytes() as f64 / plan.touched_bytes(1).max(1) as f64;
        Self { mixtures: mixtures.collect(), missed: (0.0, 0.0), routed_share }
    }

    /// That the next row chooses the expert.
    pub fn chance(&self, mixture: usize, expert: usize) -> f32 {
        let Shares { last, recent, topic, .. } = self.mixtures[mixture].shares[expert];
        LAST_WEIGHT * last + RECENT.0 * recent + TOPIC.0 * topic
    }

    /// Every expert's share in the long run, mixture after mixture, and how many rows that stands for.
    /// None until a router has run.
    pub fn lasting_shares(&self) -> Option<(Vec<f32>, f32)> {
        let shares = self.mixtures.iter().flat_map(|it| &it.shares).map(|it| it.lasting);
        self.mixtures
            .last()
            .filter(|last| last.rows > PASS_ROWS)
            .map(|it| (shares.collect(), it.rows))
    }

    /// Starts from an earlier run's [`Popularity::lasting_shares`].
    pub fn restore(&mut self, stored: &[f32]) {
        self.mixtures.iter_mut().for_each(|mixture| mixture.rows = STORED_ROWS);
        let shares = self.mixtures.iter_mut().flat_map(|mixture| &mut mixture.shares);
        shares.zip(stored).for_each(|(own, share)| *own = Shares::all(share.max(LEAST_SHARE)));
    }

    pub fn lacks_any(&self) -> bool {
        self.mixtures.iter().any(|mixture| mixture.absent_bytes > 0)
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

        let weight = PASS_ROWS.min(rows as f32);
        let [topic_step, lasting_step] =
            [TOPIC.1, LASTING_ROWS].map(|memory| weight / (memory.min(mixture.rows) + weight));
        mixture.shares.iter_mut().for_each(|shares| shares.last = LEAST_SHARE);
        for demand in demands {
            mixture.shares[demand.expert].last = demand.rows as f32 / rows as f32;
        }
        for Shares { last, recent, topic, lasting } in &mut mixture.shares {
            *recent += (*last - *recent) / RECENT.1;
            *topic += (*last - *topic) * topic_step;
            *lasting += (*last - *lasting) * lasting_step;
        }
        mixture.rows = LASTING_ROWS.min(mixture.rows + weight);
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
