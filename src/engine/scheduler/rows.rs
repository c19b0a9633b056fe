//! Shares a pass's rows among the requests' own tokens. Draft tokens get what is left.

use queuellm_models::Capacity;

use super::{SequenceState, Snapshot};

/// Rows beyond which products gain no more efficiency, unless the disk hides them.
const EFFICIENT_ROWS: usize = 512;
/// Prompt rows that every pass has, however much they slow those who are decoding.
const LEAST_PREFILL_ROWS: usize = 16;
/// How much longer a pass may get for the sake of prompts, while others are decoding.
const PREFILL_SLOWDOWN: f64 = 2.0;
pub const MOST_ROWS: usize = 8192;

impl Snapshot<'_> {
    /// How many rows each sequence gets: at least one. `seconds` is the time of a pass with so many.
    pub fn share_rows(
        &self,
        prefill_chunk: Option<usize>,
        seconds: impl Fn(usize) -> f64,
    ) -> Vec<usize> {
        let decoding = self.running.iter().filter(|sequence| sequence.is_decoding).count();
        let most = match prefill_chunk {
            Some(chunk) => decoding + chunk.min(MOST_ROWS),
            None => {
                let (slowdown, least) = match decoding {
                    0 => (1.5, EFFICIENT_ROWS),
                    _ => (PREFILL_SLOWDOWN, LEAST_PREFILL_ROWS),
                };
                let patience = slowdown * seconds(decoding.max(1));
                largest(decoding + least, MOST_ROWS, |rows| seconds(rows) <= patience)
            }
        };
        // Every prompt gets the same number of rows, or all that it has. So a short one is never stuck
        // behind a long one, and a long one always moves.
        let capped =
            |cap: usize| Vec::from_iter(self.running.iter().map(|it| it.pending().min(cap)));
        let budget = self.pass_budget();
        capped(largest(1, MOST_ROWS, |cap| {
            let rows = capped(cap);
            let needed = self.capacity(&rows);
            needed.rows <= most && self.fits(budget, needed, self.open_bytes(&rows), 0)
        }))
    }

    /// The workspace that a pass with these rows needs.
    pub fn capacity(&self, rows: &[usize]) -> Capacity {
        self.running.iter().zip(rows).fold(Capacity::default(), |sum, (sequence, &rows)| {
            let is_last = rows == sequence.pending();
            let logit_rows = if sequence.is_scoring { rows } else { usize::from(is_last) };
            Capacity { rows: sum.rows + rows, logit_rows: sum.logit_rows + logit_rows }
        })
    }

    /// The KV and the recurrent state that these rows write to.
    pub fn open_bytes(&self, rows: &[usize]) -> u64 {
        let bytes = |(it, rows): (&SequenceState<'_>, &usize)| {
            self.kv.layout.open_bytes(it.computed, it.computed + rows)
        };
        self.running.iter().zip(rows).map(bytes).sum()
    }
}

/// The largest value up to `high` that passes a test which fails from some point on; at least `low`.
pub fn largest(mut low: usize, mut high: usize, passes: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = (low + high).div_ceil(2);
        (low, high) = if passes(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}
