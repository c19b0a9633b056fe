//! How spare memory is shared between the dense weights and the experts, and what a pass then reads.
//!
//! The dense weights are all but the routed experts. A pass needs all of the dense weights and only some
//! of the experts, so the dense weights become resident first. Before that, the experts get enough
//! buffers to keep the disk busy.

use super::ReadPlan;
use super::experts::{Footprints, Routing};
use super::weight_cache::{extra_ring_bytes, ring_limit};
use queuellm_base::memory::Region;

/// The spare memory that each use could take.
#[derive(Clone, Copy)]
pub struct MemorySplit {
    /// For an ordinary pass, and for a wide one.
    expert_windows: [u64; 2],
    ring: u64,
    resident: u64,
    experts: u64,
}

/// Neither shrinks as the spare memory grows.
pub struct Shares {
    pub dense: u64,
    pub experts: u64,
}

impl MemorySplit {
    pub fn new(plan: &ReadPlan, ring_limit: usize) -> Self {
        let experts = Footprints::of(plan);
        let cycle = plan.bands[..plan.cycle].iter();
        Self {
            expert_windows: [
                experts.window(plan, ring_limit),
                experts.wide_window(plan, ring_limit),
            ]
            .map(|buffers| experts.spare_for(buffers)),
            ring: extra_ring_bytes(plan, ring_limit),
            resident: cycle.map(|band| Region::footprint(band.buffer_len())).sum(),
            experts: experts.total.saturating_sub(experts.reserved),
        }
    }

    /// The split when a device holds `bytes` of the dense weights.
    pub fn without_offloaded(self, bytes: u64) -> Self {
        Self { resident: self.resident.saturating_sub(bytes), ..self }
    }

    /// The spare memory that goes to a draft head. Its dense weights may be used several times for
    /// each pass, so they come first. Its experts count as the model's do. Neither this nor what it
    /// leaves shrinks as the spare memory grows.
    pub fn lent_to(self, head: Self, spare: u64) -> u64 {
        let dense = (head.expert_windows[0] + head.ring + head.resident).min(spare / 2);
        let for_experts = (spare - dense).saturating_sub(self.ring + self.resident);
        let share = head.experts as f64 / (head.experts + self.experts).max(1) as f64;
        dense + head.experts.min((share * for_experts as f64) as u64)
    }

    /// What is left when the experts all fit goes to the dense weights, for their lookup tables.
    pub fn of(self, spare: u64, is_wide: bool) -> Shares {
        let most = if is_wide { spare - self.ring.min(spare / 2) } else { spare / 2 };
        let window = self.expert_windows[usize::from(is_wide)].min(most);
        let experts = window.max(spare.saturating_sub(self.ring + self.resident)).min(self.experts);
        Shares { dense: spare - experts, experts }
    }
}

/// What a streamer would do with some spare memory, once it is warm.
pub struct Forecast<'a> {
    plan: &'a ReadPlan,
    /// Without it, routing is taken to be even, which is the worst case for a cache.
    routing: Option<&'a Routing>,
    pub read_ahead_bytes: u64,
    pub resident_bytes: u64,
    pub expert_cache_bytes: u64,
    /// The share of the dense weights, and of the experts, that is not in memory.
    absent: [f64; 2],
}

impl<'a> Forecast<'a> {
    pub fn new(plan: &'a ReadPlan, spare: u64, read_ahead: Option<u64>, is_wide: bool) -> Self {
        let Footprints { reserved, total, .. } = Footprints::of(plan);
        let split = MemorySplit::new(plan, ring_limit(plan, read_ahead));
        let Shares { dense, experts } = split.of(spare, is_wide);
        let read_ahead_bytes = dense.min(split.ring);
        let tables = plan.bytes_of(plan.cycle..plan.first_expert_band());
        let resident_bytes = (dense - read_ahead_bytes).min(split.resident + tables);
        let absent = |held: u64, all: u64| all.saturating_sub(held) as f64 / all.max(1) as f64;
        let absent = [absent(resident_bytes, split.resident), absent(experts + reserved, total)];
        let expert_cache_bytes = experts;
        Self { plan, routing: None, read_ahead_bytes, resident_bytes, expert_cache_bytes, absent }
    }

    pub fn with_routing(self, routing: Option<&'a Routing>) -> Self {
        Self { routing, ..self }
    }

    /// The bytes that a pass reads: the streamed dense weights, and each uncached expert that a row chooses.
    pub fn pass_bytes(&self, rows: usize) -> u64 {
        let dense = self.plan.cycle_bytes();
        let experts = match self.routing {
            Some(routing) => routing.bytes(self.absent[1], rows),
            None => self.absent[1] * (self.plan.touched_bytes(rows) - dense) as f64,
        };
        (self.absent[0] * dense as f64 + experts) as u64
    }
}
