//! Whether a request should join the batch now.

use queuellm_backend::PAGE_SLOTS;
use queuellm_cache::{LEAST_SHARED_TOKENS, common_prefix};
use queuellm_models::Capacity;
use queuellm_text::TokenId;

use super::{SequenceState, Snapshot};

/// Rows that admission leaves room for, so that a large batch does not slow prefill to a crawl.
const PREFILL_ROWS: usize = 32;
/// Admission keeps this share of the budget free for queued requests and grammars.
const HEADROOM_SHARE: u64 = 16;
/// So long a prefix is waited for even when computing it twice would seem free.
const ALWAYS_AWAITED_TOKENS: usize = 256;

/// The least workspace for a batch of this size.
pub fn batch_slots(batch_size: usize) -> Capacity {
    Capacity { rows: if batch_size > 1 { PREFILL_ROWS } else { 0 }, logit_rows: 0 }.plus(batch_size)
}

/// A request that is next in the queue, or that was preempted.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    /// As in [`SequenceState`].
    pub shareable: &'a [TokenId],
    pub length: usize,
    pub final_slots: usize,
    pub score_width: usize,
    /// What it has yet to reserve on the host, beside its KV.
    pub host_bytes: u64,
    /// The KV that must be in memory for it to finish alone.
    pub least_kv_bytes: u64,
}

impl Candidate<'_> {
    /// The whole pages that it could take from a running sequence.
    fn pages_shared_with(&self, other: &SequenceState<'_>) -> usize {
        // Its last token is computed in any case, for the logits.
        let usable = &self.shareable[..self.shareable.len().saturating_sub(1)];
        let has_scores = other.score_width >= self.score_width;
        if has_scores { common_prefix(usable, other.shareable) / PAGE_SLOTS } else { 0 }
    }
}

impl Snapshot<'_> {
    /// Yes if everyone's KV will fit in memory. Otherwise only if there is room for its prompt, and
    /// reading its KV in each pass costs clearly less than sharing that pass saves.
    pub fn is_worth_admitting(&self, candidate: &Candidate<'_>) -> bool {
        let (others, usage) = (self.running.len(), self.kv.usage);
        let Some(shared) = self.running.iter().map(|it| candidate.pages_shared_with(it)).max()
        else {
            return true;
        };
        let layout = self.kv.layout;
        let own = |slots: usize| layout.bytes(slots) - shared as u64 * layout.full_page_bytes();
        let free = self.free_bytes.saturating_sub(self.workspace.bytes(batch_slots(others + 1)));

        let at_the_end = self.kv_bytes_at(|sequence| sequence.final_slots);
        if at_the_end + own(candidate.final_slots) <= free {
            return true;
        }
        let soon = self.kv_bytes_at(|sequence| sequence.length + PAGE_SLOTS)
            + own(candidate.length + PAGE_SLOTS);
        // What is open cannot spill, and a page boundary must not stall everyone at once.
        let open =
            (others as u64 + 1) * layout.least_open_bytes() + others as u64 * layout.page_bytes();
        let fits = soon <= free.saturating_add(usage.spill_capacity) && open <= free;
        let reads = 2 * others as u64 * own(candidate.final_slots);
        fits && reads <= self.weight_bytes + self.kv.spilled_bytes
    }

    /// Whether spilling and dropping draft caches could make room for it. An idle engine always tries.
    pub fn has_memory_for(&self, candidate: &Candidate<'_>) -> bool {
        let (others, usage) = (self.running.len(), self.kv.usage);
        let slots = batch_slots(others + 1);
        let on_host = candidate.host_bytes + self.budget / HEADROOM_SHARE;
        let open = (others as u64 + 1) * self.kv.layout.least_open_bytes();
        let unspillable = usage.resident - usage.spillable + open;
        let kv = unspillable.max(candidate.least_kv_bytes).max(self.kv.floor_bytes);
        let wanted = self.workspace.bytes(slots) + kv + if self.is_on_device { 0 } else { on_host };
        let fits = wanted <= self.free_bytes + self.draft_held_bytes;
        others == 0 || fits && self.workspace.suits_host(slots, on_host)
    }

    /// The running sequence that is about to compute the most of its first tokens, and where those end.
    pub fn leader_of(&self, candidate: &Candidate<'_>) -> Option<(usize, usize)> {
        let leaders = self.running.iter().enumerate().filter(|(_, leader)| leader.pending() > 1);
        let coming = leaders.map(|(index, leader)| {
            let shared = candidate.pages_shared_with(leader);
            (shared.saturating_sub(leader.computed / PAGE_SLOTS), index, shared * PAGE_SLOTS)
        });
        coming.max().filter(|&(pages, ..)| pages > 0).map(|(_, index, end)| (index, end))
    }

    pub(super) fn coming_tokens(&self, candidate: &Candidate<'_>) -> usize {
        let computed = |leader: usize| self.running[leader].computed / PAGE_SLOTS * PAGE_SLOTS;
        self.leader_of(candidate).map_or(0, |(leader, end)| end - computed(leader))
    }

    /// Whether it should wait for those tokens. That costs a pass, which is more than free rows do.
    pub fn should_await_prefix(
        &self,
        candidate: &Candidate<'_>,
        pass_seconds: impl Fn(usize) -> f64,
    ) -> bool {
        let coming = self.coming_tokens(candidate);
        let rows: usize = self.running.iter().map(SequenceState::pending).sum();
        let rows_are_free = pass_seconds(rows + coming) < 1.1 * pass_seconds(rows);
        coming >= ALWAYS_AWAITED_TOKENS || coming >= LEAST_SHARED_TOKENS && !rows_are_free
    }
}
