//! Shares a pass's rows among the requests' own tokens. Draft tokens get what is left.

use queuellm_models::Capacity;

use super::{SequenceState, Snapshot};

/// The most draft tokens in a pass.
pub const MOST_ROWS: usize = 1 << 16;

impl Snapshot<'_> {
    pub fn decoding(&self) -> usize {
        self.running.iter().filter(|sequence| sequence.is_decoding).count()
    }

    /// How many rows each sequence gets: at least one. Prompts get `prompt_rows` if memory allows.
    ///
    /// Prompts finish in turn, since one that is half done holds memory and gives nothing. Half of the rows
    /// go to those with the least left, so that a short one is never stuck behind a long one, and the
    /// rest to the oldest, so that a long one always moves.
    pub fn share_rows(&self, prompt_rows: usize) -> Vec<usize> {
        let running = &self.running;
        let oldest = Vec::from_iter((0..running.len()).filter(|&at| running[at].pending() > 1));
        let mut shortest = oldest.clone();
        shortest.sort_by_key(|&at| running[at].pending());
        let share = |extra: usize| {
            let (mut rows, mut left) = (vec![1; running.len()], 0);
            for (order, part) in [(&shortest, extra / 2), (&oldest, extra.div_ceil(2))] {
                left += part;
                for &at in order {
                    let more = left.min(running[at].pending() - rows[at]);
                    (rows[at], left) = (rows[at] + more, left - more);
                }
            }
            rows
        };
        let wanted = oldest.iter().map(|&at| running[at].pending() - 1).sum::<usize>();
        let most = prompt_rows.saturating_sub(running.len() - self.decoding()).min(wanted);
        let budget = self.pass_budget();
        share(largest(0, most, |extra| {
            let rows = share(extra);
            self.fits(budget, self.capacity(&rows), self.open_bytes(&rows), 0)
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
        let bytes = |(it, rows): (&SequenceState, &usize)| {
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
