//! Divides the free budget among the workspace, KV, the draft model and read-ahead. Resident weights
//! get whatever is left.

use queuellm_base::memory::MIB;
use queuellm_models::Capacity;

use super::{KvGrowth, Snapshot};

/// The share of the budget that is left free for requests that arrive in mid-pass.
const ARRIVALS_SHARE: u64 = 64;
/// What KV that overflows anyway leaves for reading weights ahead, and at most what share.
const READ_AHEAD_BYTES: u64 = 32 * MIB;
const READ_AHEAD_SHARE: u64 = 6;
/// Experts are read ahead while attention runs, which takes about as long as this share of them.
const EXPERTS_AHEAD_SHARE: u64 = 128;
/// What a pass's rows may take by spilling KV: if that overflows anyway, and if it would not.
const PASS_SHARES: [f64; 2] = [2.0 / 3.0, 0.25];

/// What the next pass may take.
#[derive(Debug, Clone, Copy)]
pub struct PassBudget {
    /// For its workspace and the open blocks together.
    total: u64,
    workspace: u64,
    host_headroom: u64,
}

impl PassBudget {
    /// What the open blocks leave for the workspace.
    pub fn beside(self, open_bytes: u64) -> u64 {
        self.workspace.min(self.total.saturating_sub(open_bytes))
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
        let mut growth = KvGrowth::default();
        self.running.iter().for_each(|it| growth.add(self.kv.layout, it, it.length));
        self.kv.usage.streamed > 0 || growth.bytes(self.kv.usage) > self.free_bytes
    }

    /// What the workspace and KV leave alone if they can.
    pub fn headroom(&self) -> u64 {
        let experts = self.experts.bytes(self.running.len()) / EXPERTS_AHEAD_SHARE;
        let read_ahead = READ_AHEAD_BYTES.max(experts).min(self.free_bytes / READ_AHEAD_SHARE);
        self.arrivals_bytes() + self.draft_wanted_bytes + u64::from(self.overflows()) * read_ahead
    }

    /// What they may take.
    pub fn usable_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub(self.headroom())
    }

    /// It always holds one row and one open block for each sequence.
    pub fn pass_budget(&self) -> PassBudget {
        let (usage, usable) = (self.kv.usage, self.usable_bytes());
        let beside = |bytes: u64| usable.saturating_sub(bytes);
        let least = self.workspace.bytes(Capacity::default().plus(self.running.len()));
        let taken = least + self.running.len() as u64 * self.kv.layout.least_open_bytes();
        let share = PASS_SHARES[usize::from(!self.overflows())];
        let share = taken + (beside(taken) as f64 * share) as u64;
        let total = beside(usage.resident).max(share.min(beside(usage.resident - usage.spillable)));
        PassBudget {
            total: total.max(taken),
            workspace: usable.saturating_sub(self.kv.floor_bytes).max(least),
            host_headroom: self.host_arrivals_bytes(),
        }
    }

    /// Whether a workspace and `others` fit beside the open blocks.
    pub fn fits(&self, budget: PassBudget, needed: Capacity, open_bytes: u64, others: u64) -> bool {
        self.workspace.bytes(needed) + others <= budget.beside(open_bytes)
            && self.workspace.suits_host(needed, budget.host_headroom)
    }
}
