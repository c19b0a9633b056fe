//! Decides who is admitted, how memory is divided, and how many rows each sequence gets in a pass.
//!
//! Every decision is a function of a [`Snapshot`], which is plain numbers. The worker takes one from
//! the running engine and applies the decision, and `plan` makes one up for a simulated job.

mod admission;
mod memory;
mod rows;
#[cfg(test)]
mod tests;

pub use admission::{Candidate, batch_slots};
use queuellm_cache::{KvLayout, Usage};
use queuellm_models::Capacity;
use queuellm_text::TokenId;
pub use rows::{MOST_ROWS, largest};

/// What the activations of a pass take.
pub trait WorkspaceCosts {
    fn bytes(&self, capacity: Capacity) -> u64;

    /// Whether the host has room for its part of a workspace on a device, and for `others` beside it.
    fn suits_host(&self, capacity: Capacity, others: u64) -> bool;
}

pub struct Snapshot<'a> {
    /// Oldest first.
    pub running: Vec<SequenceState<'a>>,
    pub max_batch: usize,
    /// `--memory`.
    pub budget: u64,
    /// What the workspace and KV could hold together, on the device if they are there.
    pub free_bytes: u64,
    pub is_on_device: bool,
    pub workspace: &'a dyn WorkspaceCosts,
    pub kv: KvState<'a>,
    /// The weights that a pass would read with no spare memory.
    pub weight_bytes: u64,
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
pub struct SequenceState<'a> {
    /// The tokens that others may share. Empty if prefixes are not shared.
    pub shareable: &'a [TokenId],
    /// Its prompt and its output so far, and how many of those have been through the model.
    pub length: usize,
    pub computed: usize,
    /// The KV slots that its reserved output will fill.
    pub final_slots: usize,
    /// The entries in each of its prompt's scores.
    pub score_width: usize,
    /// It has output, and only its last token is still to compute.
    pub is_decoding: bool,
    /// Every row wants logits, not just the last.
    pub is_scoring: bool,
}

impl SequenceState<'_> {
    pub fn pending(&self) -> usize {
        self.length - self.computed
    }
}

impl Snapshot<'_> {
    /// The most KV in memory, if none spills, until each sequence holds its `slots`.
    fn kv_bytes_at(&self, slots: impl Fn(&SequenceState<'_>) -> usize) -> u64 {
        let (layout, mut growing, mut apart) = (self.kv.layout, self.kv.usage.resident, 0);
        for sequence in &self.running {
            let slots = slots(sequence).max(sequence.computed);
            growing += layout.growth_bytes(sequence.computed, slots);
            apart += layout.bytes(slots);
        }
        // The first overcounts windows that move on, and the second pages that are shared.
        growing.min(apart)
    }
}
