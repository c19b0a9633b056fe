//! Divides the free budget among the workspace, KV, the draft model and read-ahead. Resident weights
//! get whatever is left.

use queuellm_base::memory::MIB;
use queuellm_models::Capacity;

use super::Snapshot;

/// The share of the budget that is left free for requests that arrive in mid-pass.
const ARRIVALS_SHARE: u64 = 64;
/// What KV that overflows anyway leaves for reading weights ahead, and at most what share.
const READ_AHEAD_BYTES: u64 = 32 * MIB;
const READ_AHEAD_SHARE: u64 = 6;
/// What a pass's rows may take by spilling KV: if that overflows anyway, and if it would not.
const PASS_SHARES: [f64; 2] = [2.0 / 3.0, 0.25];

/// What the next pass may take.
#[derive(Debug, Clone, Copy)]
pub struct PassBudget {
    /// For its workspace and the open blocks together.
    total: u64,
    workspace: u64,
    block_bytes: u64,
    host_headroom: u64,
}

impl PassBudget {
    /// What so many open blocks leave for the workspace.
    pub fn beside(self, blocks: usize) -> u64 {
        self.workspace.min(self.total.saturating_sub(blocks as u64 * self.block_bytes))
    }
}

impl Snapshot<'_> {
    /// What the workspace and KV leave for arrivals, which need none of a device's memory.
    pub fn arrivals_bytes(&self) -> u64 {
        if self.is_on_device { 0 } else { self.host_arrivals_bytes() }
    }

    fn host_arrivals_bytes(&self) -> u64 {
        if self.max_batch > 1 { self.budget / ARRIVALS_SHARE } else { 0 }
    }

    /// Whether the tokens that are known already outgrow memory.
    fn overflows(&self) -> bool {
        let blocks = self.kv.usage.resident + self.blocks_to_come(|sequence| sequence.length);
        self.kv.usage.streamed > 0 || self.kv_bytes(blocks) > self.free_bytes
    }

    /// What the workspace and KV leave alone if they can.
    pub fn headroom(&self) -> u64 {
        let read_ahead = READ_AHEAD_BYTES.min(self.free_bytes / READ_AHEAD_SHARE);
        self.arrivals_bytes() + self.draft_wanted_bytes + u64::from(self.overflows()) * read_ahead
    }

    /// What they may take.
    pub fn usable_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub(self.headroom())
    }

    /// It always holds one row and one open block for each sequence.
    pub fn pass_budget(&self) -> PassBudget {
        let (usage, usable) = (self.kv.usage, self.usable_bytes());
        let beside = |blocks: usize| usable.saturating_sub(self.kv_bytes(blocks));
        let share = (usable as f64 * PASS_SHARES[usize::from(!self.overflows())]) as u64;
        let total = beside(usage.resident).max(share.min(beside(usage.resident - usage.spillable)));
        let least = self.workspace.bytes(Capacity::default().plus(self.running.len()));
        PassBudget {
            total: total.max(least + self.kv_bytes(self.running.len())),
            workspace: usable.saturating_sub(self.kv.floor_bytes).max(least),
            block_bytes: self.kv.block_bytes,
            host_headroom: self.host_arrivals_bytes(),
        }
    }

    /// Whether a workspace and `others` fit beside so many open blocks.
    pub fn fits(&self, budget: PassBudget, needed: Capacity, blocks: usize, others: u64) -> bool {
        self.workspace.bytes(needed) + others <= budget.beside(blocks)
            && self.workspace.suits_host(needed, budget.host_headroom)
    }
}
