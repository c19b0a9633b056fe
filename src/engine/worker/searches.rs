//! Gives the requests' searches their rows in the next pass.

use queuellm_backend::Backend;
use queuellm_cache::KvLayout;
use queuellm_models::Capacity;

use super::Worker;
use crate::lookahead::CERTAIN;
use crate::scheduler::{MOST_ROWS, largest};
use crate::sequence::Sequence;

/// No row is worth less than this chance of being needed, however cheap it seems.
const LEAST_CHANCE: f64 = 0.003;
/// Searches may have so many rows if no answer is held up by them.
const UNHURRIED_ROWS: usize = 4096;
/// The part of a pass of one row that more rows do not repeat, at the least.
const OVERHEAD_SHARE: f64 = 0.75;

impl<B: Backend> Worker<B> {
    /// Every search that the pass reaches gets the row that its last token would have had. Returns how
    /// many more they get, and what those and the rows of earlier passes add to the open blocks.
    pub(super) fn schedule_searches(&mut self, base: Capacity, open_bytes: u64) -> (usize, u64) {
        if self.requests.running.iter().all(|sequence| sequence.lookahead.is_none()) {
            return (0, 0);
        }
        if self.shared.ledger.has_waiters() {
            self.trim_searches();
        }
        let mut most = self.most_search_rows(base, open_bytes);
        // Rows of earlier passes are not worth more memory than they leave for new ones.
        if self.kept_search_rows() > most {
            let open = |all: &[Sequence<B>]| {
                all.iter().map(|it| it.kv.open().bytes_for(it.next_slot())).sum::<u64>()
            };
            let before = open(&self.requests.running);
            self.trim_searches();
            if open(&self.requests.running) < before {
                most = self.most_search_rows(base, open_bytes);
            }
        }
        let most = most.min(self.unhurried_rows(base));

        let (read_bytes, cost_model) = (self.memory.read_bytes(), &self.runner.cost_model);
        let added = |rows: usize| {
            let seconds = |rows| cost_model.seconds(base.rows + rows, read_bytes);
            (seconds(rows + 1) - seconds(rows)).max(0.0)
        };
        // A row that turns out to be needed saves its request a pass, which all requests share.
        let pass =
            OVERHEAD_SHARE * cost_model.seconds(1, read_bytes) / self.requests.running.len() as f64;
        let fixed = self.speculator.as_ref().map_or(Some(0), |it| it.fixed_nodes());
        let least_chance = |rows: usize| match fixed {
            Some(0) => CERTAIN,
            Some(_) => LEAST_CHANCE as f32,
            None => (added(rows) / (added(rows) + pass)).max(LEAST_CHANCE) as f32,
        };
        for sequence in self.requests.running.iter_mut().filter(|it| it.rows == it.pending()) {
            if let Some((search, mut context)) = sequence.search(&self.shared.processor) {
                search.schedule(&mut context, 1 + most, least_chance(0));
            }
        }
        let chances = Vec::from_iter(extra_rows(&self.requests.running).iter().map(|it| it.0));
        let certain = chances.partition_point(|&chance| chance == CERTAIN);
        let most = most.min(chances.len()).min(certain + fixed.unwrap_or(MOST_ROWS));
        let rows = (0..most).take_while(|&rows| chances[rows] >= least_chance(rows)).count();
        self.limit_searches(rows);
        (rows, self.search_bytes(rows))
    }

    /// What the trees add to the open blocks, with so many rows beyond each one's first.
    fn search_bytes(&self, rows: usize) -> u64 {
        let (layout, nodes) = (&self.shared.costs.kv, self.kept_search_rows() + rows);
        KvLayout::pages(nodes) as u64 * layout.page_bytes() + nodes as u64 * layout.node_bytes()
    }

    fn kept_search_rows(&self) -> usize {
        let searches = self.requests.running.iter().filter_map(|it| it.lookahead.as_ref());
        searches.map(|search| search.rows.computed()).sum()
    }

    fn most_search_rows(&self, base: Capacity, open_bytes: u64) -> usize {
        let snapshot = self.snapshot();
        let budget = snapshot.pass_budget();
        let fits =
            |rows| snapshot.fits(budget, base.plus(rows), open_bytes + self.search_bytes(rows), 0);
        largest(0, MOST_ROWS, fits)
    }

    /// What prompts have left of the rows that they may have.
    fn unhurried_rows(&self, base: Capacity) -> usize {
        let running = &self.requests.running;
        let decoding = running.iter().filter(|sequence| sequence.is_at_its_tip()).count();
        let is_alone = decoding == 0 && self.policy.prefill_chunk.is_none();
        let rows = self.prompt_rows(decoding).max(usize::from(is_alone) * UNHURRIED_ROWS);
        rows.saturating_sub(base.rows - decoding)
    }

    /// Leaves the searches the likeliest `rows` of their rows, beside each one's first.
    pub(super) fn limit_searches(&mut self, rows: usize) {
        let running = &mut self.requests.running;
        let mut counts = vec![1; running.len()];
        extra_rows(running).iter().take(rows).for_each(|&(_, sequence)| counts[sequence] += 1);
        for (sequence, count) in running.iter_mut().zip(counts) {
            let count = if sequence.rows == sequence.pending() { count } else { 0 };
            sequence.lookahead.iter_mut().for_each(|search| search.rows.limit(count));
        }
    }

    fn trim_searches(&mut self) {
        let searches = self.requests.running.iter_mut().filter_map(|it| it.lookahead.as_mut());
        searches.for_each(|search| search.trim());
    }
}

/// The scheduled rows beyond each search's first, with their sequences: the likeliest first, and then
/// the oldest request's.
fn extra_rows<B: Backend>(running: &[Sequence<B>]) -> Vec<(f32, usize)> {
    let searches =
        running.iter().enumerate().filter_map(|(at, it)| Some((at, it.lookahead.as_ref()?)));
    let mut rows = Vec::from_iter(
        searches.flat_map(|(at, search)| search.rows.chances().skip(1).map(move |it| (it, at))),
    );
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    rows
}
