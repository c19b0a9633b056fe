//! The memory that the buffers of experts take. Each holds one band.

use crate::ReadPlan;
use queuellm_base::memory::Region;

/// Buffers that the budget always has: one being computed and two being read.
const RESERVED_BUFFERS: u64 = 3;

/// A buffer, with the cache's record of it.
pub fn footprint(buffer_len: usize) -> u64 {
    Region::footprint(buffer_len) + 256
}

/// All are zero for a dense model.
#[derive(Clone, Copy)]
pub struct Footprints {
    largest: u64,
    /// Of the buffers that need no spare memory.
    pub reserved: u64,
    /// Of every expert.
    pub total: u64,
}

impl Footprints {
    pub fn of(plan: &ReadPlan) -> Self {
        let bands = plan.bands[plan.first_expert_band()..].iter();
        let each = bands.map(|band| footprint(band.buffer_len()));
        let largest = each.clone().max().unwrap_or(0);
        Self { largest, reserved: RESERVED_BUFFERS * largest, total: each.sum() }
    }

    /// How many buffers for reads under way take the memory that the dense ring does.
    pub fn window(self, plan: &ReadPlan, ring_limit: usize) -> usize {
        self.buffers_in(ring_limit as u64 * footprint(plan.buffer_len()))
    }

    /// The same in a [wide](ReadPlan::is_wide) pass, whose reads go on while a layer attends, and while a
    /// popular expert is computed.
    pub fn wide_window(self, plan: &ReadPlan, ring_limit: usize) -> usize {
        const LAYER_SHARE: usize = 4;
        let bands = plan.mixtures.iter().map(|mixture| mixture.bands().len()).fold(0, usize::max);
        self.window(plan, ring_limit).max(bands / LAYER_SHARE)
    }

    /// How many buffers are sure to fit.
    pub fn buffers_in(self, bytes: u64) -> usize {
        bytes.checked_div(self.largest).unwrap_or(0) as usize
    }

    /// The spare memory in which so many buffers are sure to fit.
    pub fn spare_for(self, buffers: usize) -> u64 {
        (buffers as u64 * self.largest).saturating_sub(self.reserved)
    }
}
