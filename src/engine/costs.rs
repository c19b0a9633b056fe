//! What a request takes from the memory budget at each stage of its life.

use super::lookahead::SearchCosts;
use super::validate::Job;
use super::{Scored, Step};
use queuellm_base::memory::{Bytes, MIB};
use queuellm_cache::KvLayout;

/// A request's own structures, its span and its stop-string matcher.
const REQUEST_BYTES: usize = 8 << 10;
/// A token in the history, and in the table of penalties, with their slack.
const HISTORY_TOKEN_BYTES: usize = 12;
const TABLE_TOKEN_BYTES: usize = 48;

#[derive(Clone)]
pub struct RequestCosts {
    /// Reserved for as long as the engine runs.
    pub fixed: u64,
    pub kv: KvLayout,
    pub spill_quota: u64,
    pub stores_prefixes: bool,
    /// The memory for KV on a device. Without one, KV is part of the budget.
    pub device_kv: Option<u64>,
    pub longest_token_bytes: usize,
}

impl RequestCosts {
    pub fn queued(&self, job: &Job) -> u64 {
        let stops: usize = job.params.stop.iter().map(String::len).sum();
        // The job, its handle and a journal each have a copy.
        let lists = 3 * job.params.steering_bytes();
        (REQUEST_BYTES + size_of_val(&job.prompt[..]) + 20 * stops + lists) as u64
    }

    /// The same, with saved output that it holds until it is admitted.
    pub fn waiting(&self, job: &Job) -> u64 {
        self.queued(job) + job.replay.as_ref().map_or(0, |replay| replay.bytes(job.top_logprobs()))
    }

    /// The slots that its reserved output fills. Its last token is never fed back.
    pub fn kv_slots(job: &Job) -> usize {
        job.prompt.len() + job.reserved_tokens.saturating_sub(1)
    }

    /// The KV that must be in memory for the request to finish, if it has the spill quota to itself.
    pub fn least_kv(&self, job: &Job) -> u64 {
        let [keeps, is_durable] =
            [job.keep_prefix, job.durable].map(|it| it && self.stores_prefixes);
        let retained = usize::from(keeps) * job.prompt.len();
        // A kept prefix and a checkpoint are each written from a snapshot of recurrent state.
        let snapshots = u64::from(keeps) + u64::from(is_durable);
        self.kv.least_resident_bytes(Self::kv_slots(job), retained, self.spill_quota)
            + snapshots * self.kv.state_bytes()
            + self.search_kv(job.search)
    }

    /// One path of a search, which cannot spill.
    pub fn search_kv(&self, SearchCosts { depth, .. }: SearchCosts) -> u64 {
        let nodes = (depth + usize::from(depth > 0)) as u64;
        KvLayout::pages(depth) as u64 * self.kv.page_bytes() + nodes * self.kv.node_bytes()
    }

    /// Names a request's size, and the quota too if a larger one would save memory.
    pub fn describe(&self, job: &Job) -> String {
        if self.kv.bytes(Self::kv_slots(job)).saturating_sub(self.kv.least_open_bytes())
            <= self.kv.freed_by_spilling(self.spill_quota)
        {
            return job.describe();
        }
        let (kv, quota) = (Bytes(self.kv.bytes(Self::kv_slots(job))), Bytes(self.spill_quota));
        format!("{} ({kv} of KV cache, with a spill quota of {quota})", job.describe())
    }

    /// What a running request holds beside its KV and its grammar.
    pub fn running(&self, job: &Job) -> u64 {
        let tokens = job.prompt.len() + job.reserved_tokens;
        let tabled = usize::from(job.sampler.penalizes()) * tokens;
        (HISTORY_TOKEN_BYTES * tokens + TABLE_TOKEN_BYTES * tabled) as u64
            + self.kv.bookkeeping_bytes(tokens)
            + job.search.bytes
    }

    /// All of its events, should its caller read none of them.
    pub fn output(&self, job: &Job) -> u64 {
        self.output_after(job, 0, 0)
    }

    /// The same, once so many tokens have turned out to spell `text_bytes`. Buffers grow by doubling.
    pub fn output_after(&self, job: &Job, tokens: usize, text_bytes: usize) -> u64 {
        let score = size_of::<Scored>() + 16 + 8 * job.top_logprobs();
        // Its id is in an event, and in the copy that an operator can fetch.
        let token = 2 * 4
            + usize::from(job.params.logprobs) * score
            + usize::from(job.durable) * size_of::<Step>();
        let longest = self.longest_token_bytes.max(job.call_token_bytes);
        let text = text_bytes + (job.reserved_tokens - tokens) * longest;
        let prompt_scores = usize::from(job.params.prompt_logprobs) * job.prompt.len() * score;
        2 * (job.reserved_tokens * token + text + prompt_scores) as u64 + job.search.output_bytes
    }

    /// What admitting a queued request takes, beside its grammar.
    pub fn admission(&self, job: &Job) -> u64 {
        let kv = if self.device_kv.is_some() { 0 } else { self.least_kv(job) };
        kv + self.running(job) + self.output(job)
    }

    /// Why a device could not finish the request, even alone.
    pub fn device_shortfall(&self, job: &Job) -> Option<String> {
        let lacking = self.least_kv(job).checked_sub(self.device_kv?).filter(|&bytes| bytes > 0)?;
        let (work, lacking) = (self.describe(job), Mebibytes::holding(lacking));
        Some(format!("{work} needs {lacking} more of --gpu-memory"))
    }

    pub fn total(&self, job: &Job) -> u64 {
        self.waiting(job) + self.admission(job) + job.search.held_bytes
    }

    /// A budget in which `bytes` fit. The baseline is measured, and varies a little between runs.
    pub fn smallest_budget(&self, bytes: u64) -> Mebibytes {
        Mebibytes((self.fixed + bytes).div_ceil(MIB) + 1)
    }
}

/// The end of a refusal, which names a budget that would do, or else one below which none would.
pub fn advice(budget: Mebibytes, is_lower_bound: bool) -> String {
    match is_lower_bound {
        true => {
            format!("the grammar stopped compiling where it needed {budget}, and may need more")
        }
        false => format!("the smallest that works is {budget}"),
    }
}

/// A budget to recommend. It is shown whole, so that it is never rounded down.
pub struct Mebibytes(u64);

impl Mebibytes {
    pub fn holding(bytes: u64) -> Self {
        Self(bytes.div_ceil(MIB))
    }

    pub fn bytes(self) -> u64 {
        self.0 * MIB
    }
}

impl std::fmt::Display for Mebibytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}MiB", self.0)
    }
}
