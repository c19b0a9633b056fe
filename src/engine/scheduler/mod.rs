//! Decides who is admitted, how memory is divided, and how many rows each sequence gets in a pass.
//!
//! Every decision is a function of a [`Snapshot`], which is plain numbers. The worker takes one from
//! the running engine and applies the decision, and `plan` makes one up for a simulated job.

mod admission;
mod memory;
mod prefixes;
mod rows;
#[cfg(test)]
mod tests;
mod width;

pub use admission::{BatchTotals, Candidate, batch_slots};
pub use prefixes::{Leader, RunningPrompts, should_await_prefix};
use queuellm_cache::{KvLayout, Usage};
use queuellm_io::ExpertTraffic;
use queuellm_models::Capacity;
pub use rows::{MOST_ROWS, largest};
pub use width::{PassTimes, Policy, Width};

/// What the activations of a pass take.
pub trait WorkspaceCosts {
    fn bytes(&self, capacity: Capacity) -> u64;

    /// Whether the host has room for its part of a workspace on a device, and for `others` beside it.
    fn suits_host(&self, capacity: Capacity, others: u64) -> bool;
}

pub struct Snapshot<'a> {
    /// Oldest first.
    pub running: Vec<SequenceState>,
    pub max_batch: usize,
    /// `--memory`.
    pub budget: u64,
    /// What the workspace and KV could hold together, on the device if they are there.
    pub free_bytes: u64,
    pub is_on_device: bool,
    pub workspace: &'a dyn WorkspaceCosts,
    pub kv: KvState<'a>,
    /// What a pass would read with no spare memory: in any case, and of routed experts.
    pub weight_bytes: u64,
    pub experts: ExpertTraffic,
    /// What the draft model's caches hold, and what they have yet to take.
    pub draft_held_bytes: u64,
    pub draft_wanted_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct KvState<'a> {
    pub layout: &'a KvLayout,
    pub usage: Usage,
    /// Stays promised, so that any one request can finish alone.
    pub floor_bytes: u64,
    /// What a pass reads of spilled blocks.
    pub spilled_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct SequenceState {
    /// Its prompt and its output so far, and how many of those have been through the model.
    pub length: usize,
    pub computed: usize,
    /// The KV slots that its reserved output will fill.
    pub final_slots: usize,
    /// It has output, and only its last token is still to compute.
    pub is_decoding: bool,
    /// Every row wants logits, not just the last.
    pub is_scoring: bool,
}

impl SequenceState {
    pub fn pending(&self) -> usize {
        self.length - self.computed
    }
}

/// Two bounds on the KV in memory, if none spills, until each of some sequences holds so many slots.
#[derive(Debug, Clone, Copy, Default)]
struct KvGrowth {
    /// What they add to what is resident. It overcounts windows that move on.
    added: u64,
    /// What they would hold apart. It overcounts pages that are shared.
    apart: u64,
}

impl KvGrowth {
    fn add(&mut self, layout: &KvLayout, sequence: &SequenceState, slots: usize) {
        let slots = slots.max(sequence.computed);
        self.added += layout.growth_bytes(sequence.computed, slots);
        self.apart += layout.bytes(slots);
    }

    fn bytes(self, usage: Usage) -> u64 {
        self.apart.min(usage.resident + self.added)
    }
}
