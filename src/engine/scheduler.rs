//! Shares a pass's rows among the requests' own tokens. Draft tokens get what is left.

use queuellm_cache::KvLayout;
use queuellm_models::Capacity;

/// Rows beyond which products gain no more efficiency, unless the disk hides them.
const EFFICIENT_ROWS: usize = 512;
/// Prompt rows that ride every pass, however much they slow those who are decoding.
const LEAST_PREFILL_ROWS: usize = 16;
/// How much longer a pass may get for the sake of prompts, while others are decoding.
const PREFILL_SLOWDOWN: f64 = 2.0;
pub const MOST_ROWS: usize = 8192;

/// One request's tokens that wait to go through the model.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    pub pending: usize,
    /// The slots of its last KV page that are taken.
    pub filled: usize,
    pub decoding: bool,
    /// Every row wants logits, not just the last.
    pub scoring: bool,
}

/// How many rows each request gets. All get at least one, for which `fits` must leave room.
/// That is asked about a workspace, and the KV pages that its rows fill.
pub fn share_rows(
    demands: &[Demand],
    prefill_chunk: Option<usize>,
    seconds: impl Fn(usize) -> f64,
    fits: impl Fn(Capacity, usize) -> bool,
) -> Vec<usize> {
    let decoding = demands.iter().filter(|demand| demand.decoding).count();
    let most = match prefill_chunk {
        Some(chunk) => decoding + chunk.min(MOST_ROWS),
        None => {
            let (slowdown, least) = if decoding > 0 {
                (PREFILL_SLOWDOWN, LEAST_PREFILL_ROWS)
            } else {
                (1.5, EFFICIENT_ROWS)
            };
            let patience = slowdown * seconds(decoding.max(1));
            largest(decoding + least, MOST_ROWS, |rows| seconds(rows) <= patience)
        }
    };
    // Every prompt gets the same number of rows, or all that it has. So a short one is never stuck
    // behind a long one, and a long one always moves.
    let capped = |cap: usize| demands.iter().map(move |demand| demand.pending.min(cap));
    let cap = largest(1, MOST_ROWS, |cap| {
        let needed = capacity(demands, capped(cap));
        let slots = demands.iter().zip(capped(cap)).map(|(demand, rows)| demand.filled + rows);
        needed.rows <= most && fits(needed, slots.map(KvLayout::pages).sum())
    });
    capped(cap).collect()
}

/// What a pass with these rows needs.
pub fn capacity(demands: &[Demand], rows: impl Iterator<Item = usize>) -> Capacity {
    demands.iter().zip(rows).fold(Capacity::default(), |sum, (demand, rows)| {
        let logit_rows = if demand.scoring { rows } else { usize::from(rows == demand.pending) };
        Capacity { rows: sum.rows + rows, logit_rows: sum.logit_rows + logit_rows }
    })
}

/// The largest value up to `high` that passes a test which fails from some point on; at least `low`.
pub fn largest(mut low: usize, mut high: usize, passes: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = (low + high).div_ceil(2);
        (low, high) = if passes(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}

#[cfg(test)]
mod tests {
    use super::*;

    const DECODING: Demand = Demand { pending: 1, filled: 5, decoding: true, scoring: false };

    fn prompt(pending: usize) -> Demand {
        Demand { pending, filled: 5, decoding: false, scoring: false }
    }

    #[test]
    fn a_long_prompt_does_not_starve_those_decoding() {
        let compute_bound = |rows| 30.0 + rows as f64;
        let demands = [prompt(5000), DECODING, prompt(10)];
        assert_eq!(share_rows(&demands, None, compute_bound, |_, _| true), [21, 1, 10]);
        assert_eq!(share_rows(&demands[..1], None, compute_bound, |_, _| true), [EFFICIENT_ROWS]);
    }

    #[test]
    fn prompts_take_the_rows_that_the_disk_hides() {
        let disk_bound = |rows: usize| rows.max(1000) as f64;
        assert_eq!(share_rows(&[prompt(5000), DECODING], None, disk_bound, |_, _| true), [1999, 1]);
        assert_eq!(share_rows(&[prompt(5000), DECODING], Some(7), disk_bound, |_, _| true), [7, 1]);
    }

    #[test]
    fn scoring_is_limited_by_the_room_for_logits() {
        let demands = [Demand { scoring: true, ..prompt(300) }, DECODING];
        assert_eq!(share_rows(&demands, None, |_| 1.0, |needed, _| needed.logit_rows <= 9), [8, 1]);
    }

    #[test]
    fn prefill_is_limited_by_the_room_for_pages() {
        let rows = share_rows(&[prompt(300), DECODING], None, |_| 1.0, |_, pages| pages <= 4);
        assert_eq!(rows, [3 * 32 - 5, 1]);
    }
}
