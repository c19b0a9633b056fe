//! Whether a request should join the batch now. No answer takes longer to find in a larger batch.

use queuellm_backend::PAGE_SLOTS;
use queuellm_cache::KvLayout;
use queuellm_models::Capacity;

use super::width::LEAST_WIDTH;
use super::{KvGrowth, KvState, SequenceState, Snapshot, Width};

/// Rows that admission leaves room for, so that a large batch does not slow prefill to a crawl.
const PREFILL_ROWS: usize = 32;
/// Admission keeps this share of the budget free for queued requests and grammars.
const HEADROOM_SHARE: u64 = 16;
/// A wide batch has a spare page for one sequence in so many, for prompts and draft trees.
const SPARE_PAGE_SHARE: usize = 8;
/// However long they are, it takes so many prompts to keep another out of a wide batch.
const LEAST_PROMPTS: usize = 8;

/// The least workspace for a batch of this size.
pub fn batch_slots(batch_size: usize) -> Capacity {
    Capacity { rows: if batch_size > 1 { PREFILL_ROWS } else { 0 }, logit_rows: 0 }.plus(batch_size)
}

/// A request that is next in the queue, or that was preempted.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    /// As in [`SequenceState`].
    pub length: usize,
    pub final_slots: usize,
    /// The whole pages that it could take from a running sequence.
    pub shared_pages: usize,
    /// What it has yet to reserve on the host, beside its KV.
    pub host_bytes: u64,
    /// The KV that must be in memory for it to finish alone.
    pub least_kv_bytes: u64,
}

/// What admission needs to know of the running sequences, in place of [`Snapshot::running`].
#[derive(Debug, Clone, Copy, Default)]
pub struct BatchTotals {
    pub sequences: usize,
    /// The tokens that have not been through the model.
    pub pending_rows: usize,
    /// The rows that the next pass has for prompts, and how many of them are spoken for.
    prompt_rows: usize,
    claimed_rows: usize,
    /// A page after the tokens that are known, and once every answer has its full length.
    soon: KvGrowth,
    at_the_end: KvGrowth,
}

impl BatchTotals {
    pub fn new(prompt_rows: usize) -> Self {
        Self { prompt_rows, ..Self::default() }
    }

    pub fn add(&mut self, layout: &KvLayout, sequence: &SequenceState) {
        self.sequences += 1;
        self.pending_rows += sequence.pending();
        if !sequence.is_decoding {
            self.claimed_rows += sequence.pending().min(self.prompt_rows.div_ceil(LEAST_PROMPTS));
        }
        self.soon.add(layout, sequence, sequence.length + PAGE_SLOTS);
        self.at_the_end.add(layout, sequence, sequence.final_slots);
    }

    /// A prompt that the next pass has no rows for would only hold memory.
    pub fn has_rows_for_a_prompt(&self) -> bool {
        self.sequences < LEAST_WIDTH || self.claimed_rows < self.prompt_rows
    }
}

impl Snapshot<'_> {
    /// Within the width, yes if everyone's KV will fit in memory. Otherwise only if there is room for its
    /// prompt, and reading its KV in each pass costs clearly less than sharing that pass saves.
    pub fn is_worth_admitting(
        &self,
        batch: &BatchTotals,
        width: Width,
        candidate: &Candidate,
    ) -> bool {
        let (others, KvState { usage, layout, .. }) = (batch.sequences, self.kv);
        if others == 0 {
            return true;
        }
        let shared = candidate.shared_pages as u64 * layout.full_page_bytes();
        let own = |slots: usize| layout.bytes(slots) - shared;
        let free = self.free_bytes.saturating_sub(self.workspace.bytes(batch_slots(others + 1)));

        let at_the_end = batch.at_the_end.bytes(usage) + own(candidate.final_slots);
        if others >= width.at_a_cost {
            let weights = self.weight_bytes + self.experts.absent_bytes as u64;
            return others < width.for_free && at_the_end + weights <= free;
        }
        if at_the_end <= free {
            return true;
        }
        let soon = batch.soon.bytes(usage) + own(candidate.length + PAGE_SLOTS);
        // What is open cannot spill, and a page boundary must not stall everyone at once.
        let spare_pages = others.min(LEAST_WIDTH).max(others / SPARE_PAGE_SHARE) as u64;
        let open =
            (others as u64 + 1) * layout.least_open_bytes() + spare_pages * layout.page_bytes();
        let fits = soon <= free.saturating_add(usage.spill_capacity) && open <= free;
        // A few rows share hardly any experts, so a batch may pay only once it is wider.
        let most = width.at_a_cost.min((free / layout.least_open_bytes()) as usize).max(others);
        let mut widths =
            std::iter::successors(Some(others), |&it| (it < most).then(|| most.min(2 * it)));
        fits && widths.any(|width| {
            let shared =
                self.weight_bytes + self.experts.shared_bytes(width) + self.kv.spilled_bytes;
            2 * width as u64 * own(candidate.final_slots) <= shared
        })
    }

    /// Whether spilling and dropping draft caches could make room for it. An idle engine always tries.
    pub fn has_memory_for(&self, batch: &BatchTotals, candidate: &Candidate) -> bool {
        let (others, usage) = (batch.sequences, self.kv.usage);
        let slots = batch_slots(others + 1);
        let on_host = candidate.host_bytes + self.budget / HEADROOM_SHARE;
        let open = (others as u64 + 1) * self.kv.layout.least_open_bytes();
        let unspillable = usage.resident - usage.spillable + open;
        let kv = unspillable.max(candidate.least_kv_bytes).max(self.kv.floor_bytes);
        let wanted = self.workspace.bytes(slots) + kv + if self.is_on_device { 0 } else { on_host };
        let fits = wanted <= self.free_bytes + self.draft_held_bytes;
        others == 0 || fits && self.workspace.suits_host(slots, on_host)
    }
}
