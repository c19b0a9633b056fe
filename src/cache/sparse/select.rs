//! An indexer's choice of keys: the backend scores them, and the host keeps the best.

use std::collections::BTreeSet;

use super::scratch::{SCORED_KEYS, SparseScratch};
use super::view::View;
use super::{Entries, Selection};
use crate::LayerCaches;
use queuellm_backend::{Backend, EntryPurpose, EntryShape};
use queuellm_base::error::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Selector {
    pub heads: usize,
    /// How many tokens make one key.
    pub pool: usize,
    /// How many keys a row selects.
    pub keep: usize,
}

impl Selector {
    /// The cache of its keys, which have 16 bits whatever attention's have.
    pub fn keys(self, width: usize) -> EntryShape {
        EntryShape {
            pool: self.pool,
            ..EntryShape::new(width, EntryPurpose::Scored { heads: self.heads })
        }
    }
}

/// The best keys so far, in any order. Of two keys with one score, the earlier is the better.
struct Best {
    keep: usize,
    /// The lower a rank, the better. Its low half is the key's number.
    ranks: Vec<u64>,
    /// No key is kept whose rank is above this.
    limit: u64,
}

impl Best {
    fn new(keep: usize) -> Self {
        Self { keep, ranks: Vec::new(), limit: u64::MAX }
    }

    fn offer(&mut self, number: usize, score: f32) {
        // Adding zero makes a negative zero equal to a positive one.
        let bits = if score.is_nan() { f32::NEG_INFINITY } else { score + 0.0 }.to_bits();
        let descending = if bits >> 31 == 0 { !bits & u32::MAX >> 1 } else { bits };
        let rank = u64::from(descending) << 32 | number as u64;
        if rank <= self.limit {
            self.ranks.reserve_exact(self.keep + SCORED_KEYS - self.ranks.len());
            self.ranks.push(rank);
            if self.ranks.len() == self.keep + SCORED_KEYS {
                self.prune();
            }
        }
    }

    fn prune(&mut self) {
        self.limit = *self.ranks.select_nth_unstable(self.keep - 1).1;
        self.ranks.truncate(self.keep);
    }

    /// It must have been offered at least as many keys as it keeps.
    fn finish(mut self) -> Box<[u32]> {
        self.prune();
        let mut numbers = Box::<[u32]>::from_iter(self.ranks.iter().map(|&rank| rank as u32));
        numbers.sort_unstable();
        numbers
    }
}

impl<B: Backend> LayerCaches<'_, B> {
    /// Stores the keys of the rows that end a pool, and selects for every row among those that it sees.
    /// `queries` come with any weights of their heads.
    pub fn select(
        &mut self,
        selector: Selector,
        queries: (&B::Rows, Option<&B::Rows>),
        keys: &B::Rows,
        scratch: &mut SparseScratch<B>,
    ) -> Result<()> {
        let cache = self.store_entries(&[keys]);
        for sequence in 0..self.sequences.len() {
            let selections = self.select_for(sequence, cache, selector, queries, scratch)?;
            let (segment, open) = &mut self.sequences[sequence];
            let first = segment.first_slot - open.len();
            let len = open.selections.len().max(first + selections.len());
            open.selections.resize(len, None);
            open.selections.splice(first..first + selections.len(), selections);
        }
        Ok(())
    }

    fn select_for(
        &mut self,
        sequence: usize,
        Entries { own, drafts }: Entries,
        Selector { pool, keep, .. }: Selector,
        queries: (&B::Rows, Option<&B::Rows>),
        scratch: &mut SparseScratch<B>,
    ) -> Result<Vec<Selection>> {
        let (backend, segment) = (self.backend, self.sequences[sequence].0);
        let views = Vec::from_iter(View::of_rows(segment));
        let must_choose = |view: &View| view.len() / pool > keep;
        let first = views.iter().position(must_choose).unwrap_or(views.len());
        let (mut selections, views) = (vec![None; first], &views[first..]);
        let rows = segment.rows.start + first..segment.rows.end;
        let mut best =
            Vec::from_iter(views.iter().map(|view| must_choose(view).then(|| Best::new(keep))));
        let last_slot = |view: &View, number: usize| view.slot((number + 1) * pool - 1);
        let mut pages = self.pages_of(sequence);

        let count = views.iter().map(|view| view.in_place / pool).fold(0, usize::max);
        let (places, mut done) =
            ((0..count).map(|number| own.shape.place((number + 1) * pool - 1)), 0);
        pages.visit(own, places, SCORED_KEYS, |_, keys| {
            backend.score_entries(own.shape, queries, rows.clone(), keys, scratch.scores());
            let scores = backend.download(scratch.scores())?.chunks(keys.len());
            for ((view, best), scores) in views.iter().zip(&mut best).zip(scores) {
                let Some(best) = best else { continue };
                (done..view.in_place / pool)
                    .zip(scores)
                    .for_each(|(number, &score)| best.offer(number, score));
            }
            done += keys.len();
            Ok(())
        })?;

        let in_tree = |view: &View| view.in_place / pool..view.len() / pool;
        let slots =
            views.iter().flat_map(|view| in_tree(view).map(move |number| last_slot(view, number)));
        let slots = BTreeSet::from_iter(slots);
        pages.visit(drafts, slots.into_iter(), SCORED_KEYS, |slots, keys| {
            backend.score_entries(drafts.shape, queries, rows.clone(), keys, scratch.scores());
            let scores = backend.download(scratch.scores())?.chunks(keys.len());
            for ((view, best), scores) in views.iter().zip(&mut best).zip(scores) {
                let Some(best) = best else { continue };
                for number in in_tree(view) {
                    if let Ok(at) = slots.binary_search(&last_slot(view, number)) {
                        best.offer(number, scores[at]);
                    }
                }
            }
            Ok(())
        })?;
        selections.extend(best.into_iter().map(|best| best.map(Best::finish)));
        Ok(selections)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_backend::conformance::Random;

    #[test]
    fn the_best_keys_are_kept_and_ties_go_to_the_earlier_in_any_order_of_offers() {
        let random = &mut Random::new(1);
        let levels = [0.0, -0.0, 1.5, -1.5, 1e-40, -3.0, f32::INFINITY, f32::NEG_INFINITY];
        for (count, keep) in [(9, 8), (40, 1), (40, 23), (5000, 700), (5000, 3100), (5000, 4500)] {
            let scores = Vec::from_iter((0..count).map(|_| levels[random.below(levels.len())]));
            let mut expected = Vec::from_iter(0..count as u32);
            expected.sort_by(|&a, &b| scores[b as usize].partial_cmp(&scores[a as usize]).unwrap());
            expected.truncate(keep);
            expected.sort_unstable();
            for order in [Vec::from_iter(0..count), Vec::from_iter((0..count).rev())] {
                let mut best = Best::new(keep);
                order.into_iter().for_each(|number| best.offer(number, scores[number]));
                assert_eq!(*best.finish(), *expected, "{keep} of {count}");
            }
        }
    }
}
