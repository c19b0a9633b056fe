//! How many requests share a pass, and how many rows it may have.

use super::largest;

/// So many requests may share a pass on any model, and none of them waits for rows.
pub(super) const LEAST_WIDTH: usize = 64;
/// With so many rows each, routed experts are no longer bound by memory bandwidth.
const ROWS_FOR_EACH_EXPERT: f64 = 16.0;
/// A pass that takes this many times its compute has little left to gain from more rows.
const HIDDEN_READS: f64 = 1.05;
/// Prompt rows that a pass has whatever they cost: beside answers that somebody is waiting for, and
/// otherwise, which is where products gain no more efficiency.
const LEAST_PROMPT_ROWS: [usize; 2] = [16, 512];
pub const MOST_PROMPT_ROWS: usize = 1 << 16;

/// What the user and the command have settled.
#[derive(Debug, Clone, Copy)]
pub struct Policy {
    pub max_batch: usize,
    /// The user chose `max_batch`, so nothing but memory keeps the batch below it.
    pub fills_max_batch: bool,
    /// Nobody waits for tokens as they come, so only throughput counts.
    pub is_offline: bool,
    pub prefill_chunk: Option<usize>,
    /// The rows at which the backend's products reach their full speed.
    pub tile_rows: usize,
    /// The share of rows that a routed expert gets. It is one for a dense model.
    pub routed_share: f64,
}

/// The seconds of a pass with so many rows.
pub struct PassTimes<'a> {
    pub compute: &'a dyn Fn(usize) -> f64,
    /// With its reads of weights, of the experts that those rows choose, and of spilled KV.
    pub total: &'a dyn Fn(usize) -> f64,
}

/// How many requests are worth running at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Width {
    /// If their KV takes memory from weights, or spills.
    pub at_a_cost: usize,
    /// If it fits beside all of the weights.
    pub for_free: usize,
}

impl Policy {
    /// `requests` counts those that run and those that wait.
    pub fn width(&self, requests: usize, times: &PassTimes) -> Width {
        let Self { max_batch, .. } = *self;
        if self.fills_max_batch {
            return Width { at_a_cost: max_batch, for_free: max_batch };
        }
        let waits_for_reads = |rows| (times.total)(rows) > HIDDEN_READS * (times.compute)(rows);
        let mut at_a_cost = largest(LEAST_WIDTH, max_batch, waits_for_reads);
        if at_a_cost > LEAST_WIDTH && requests > at_a_cost {
            // A few that are left over would need as many passes again, each nearly as long.
            at_a_cost = requests.div_ceil(requests / at_a_cost);
        }
        let for_experts = (ROWS_FOR_EACH_EXPERT / self.routed_share) as usize;
        let for_free = for_experts.max(usize::from(self.is_offline) * self.tile_rows);
        Width { at_a_cost: at_a_cost.min(max_batch), for_free: for_free.min(max_batch) }
    }

    /// The rows that prompts may have beside so many that decode. `seconds` is the time of a pass with
    /// so many rows in all.
    pub fn prompt_rows(&self, decoding: usize, seconds: impl Fn(usize) -> f64) -> usize {
        if let Some(chunk) = self.prefill_chunk {
            return chunk.min(MOST_PROMPT_ROWS);
        }
        // A job ends a whole answer after its last prompt does, so its prompts hurry.
        let (slowdown, least) = match (self.is_offline, decoding) {
            (true, _) => (4.0, LEAST_PROMPT_ROWS[1]),
            (false, 0) => (1.5, LEAST_PROMPT_ROWS[1]),
            (false, _) => (2.0, LEAST_PROMPT_ROWS[0]),
        };
        let patience = slowdown * seconds(decoding.max(1));
        largest(least, MOST_PROMPT_ROWS, |rows| seconds(decoding + rows) <= patience)
    }
}
