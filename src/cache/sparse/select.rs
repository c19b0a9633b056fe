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

/// The keys that a row may select, of those that it sees. A *block* is a run of `size` keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Candidates {
    All,
    /// All, and it also chooses so many blocks for later selections: its newest, and those whose best
    /// keys score highest. They must be sure to hold as many keys as a row selects.
    Choose {
        size: usize,
        blocks: usize,
    },
    /// Those in the blocks that it chose last.
    Chosen {
        size: usize,
    },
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

/// One row's choices, to which keys are offered in their order.
struct Choice<'a> {
    keys: Best,
    block_size: usize,
    /// The blocks that it must select within. Unset for all.
    within: Option<&'a [u32]>,
    /// If it chooses blocks: the best of those that have ended, and the number and score of the newest.
    blocks: Option<(Best, usize, f32)>,
}

impl<'a> Choice<'a> {
    /// `None` for a row that keeps all of the keys that it sees.
    fn new(
        seen: usize,
        keep: usize,
        candidates: Candidates,
        chosen: &'a Selection,
    ) -> Option<Self> {
        let (block_size, within, blocks) = match candidates {
            Candidates::All => (1, None, None),
            Candidates::Choose { size, blocks } => {
                (size, None, (seen > blocks * size).then_some(blocks))
            }
            Candidates::Chosen { size } => (size, chosen.as_deref(), None),
        };
        let blocks = blocks.map(|blocks| (Best::new(blocks), 0, f32::NEG_INFINITY));
        (seen > keep).then(|| Self { keys: Best::new(keep), block_size, within, blocks })
    }

    fn offer(&mut self, number: usize, score: f32) {
        let block = || number / self.block_size;
        if self.within.is_none_or(|within| within.binary_search(&(block() as u32)).is_ok()) {
            self.keys.offer(number, score);
        }
        if let Some((ended, newest, best)) = &mut self.blocks {
            if block() != *newest {
                ended.offer(*newest, *best);
                (*newest, *best) = (block(), score);
            }
            *best = best.max(score);
        }
    }

    /// Its keys, and its blocks.
    fn finish(self) -> (Selection, Selection) {
        let blocks = self.blocks.map(|(mut ended, newest, _)| {
            ended.offer(newest, f32::INFINITY);
            ended.finish()
        });
        (Some(self.keys.finish()), blocks)
    }
}

/// The numbers of those of the first `count` keys that any of the rows may select, ascending.
fn wanted_keys(
    choices: &[Option<Choice>],
    count: usize,
) -> impl Iterator<Item = usize> + Clone + use<> {
    let (mut is_wanted, mut size) = (vec![false], count.max(1));
    match Option::<Vec<_>>::from_iter(
        choices.iter().flatten().map(|it| Some((it.within?, it.block_size))),
    ) {
        None => is_wanted[0] = true,
        Some(lists) => {
            for (blocks, block_size) in lists {
                size = block_size;
                is_wanted.resize(is_wanted.len().max(blocks[blocks.len() - 1] as usize + 1), false);
                blocks.iter().for_each(|&block| is_wanted[block as usize] = true);
            }
        }
    }
    let blocks = is_wanted.into_iter().enumerate().filter(|(_, is_wanted)| *is_wanted);
    blocks.flat_map(move |(block, _)| block * size..count.min((block + 1) * size))
}

impl<B: Backend> LayerCaches<'_, B> {
    /// Stores the keys of the rows that end a pool, and selects for every row among those that it sees.
    /// Without `keys`, those are the latest that any layer stored. `queries` come with any weights of their heads.
    pub fn select(
        &mut self,
        (selector, candidates): (Selector, Candidates),
        queries: (&B::Rows, Option<&B::Rows>),
        keys: Option<&B::Rows>,
        scratch: &mut SparseScratch<B>,
    ) -> Result<()> {
        let cache = match keys {
            Some(keys) => self.store_entries(&[keys]),
            None => self.latest_entries(|it| matches!(it.purpose, EntryPurpose::Scored { .. })),
        };
        for sequence in 0..self.sequences.len() {
            let (selections, blocks) =
                self.select_for(sequence, cache, (selector, candidates), queries, scratch)?;
            let (segment, open) = &mut self.sequences[sequence];
            let first = segment.first_slot - open.len();
            let record = |all: &mut Vec<Selection>, own: Vec<Selection>| {
                all.resize(all.len().max(first + own.len()), None);
                all.splice(first..first + own.len(), own);
            };
            record(&mut open.selections, selections);
            if let Candidates::Choose { .. } = candidates {
                record(&mut open.candidate_blocks, blocks);
            }
        }
        Ok(())
    }

    /// Each row's keys, and its blocks.
    fn select_for(
        &mut self,
        sequence: usize,
        Entries { own, drafts }: Entries,
        (Selector { pool, keep, .. }, candidates): (Selector, Candidates),
        queries: (&B::Rows, Option<&B::Rows>),
        scratch: &mut SparseScratch<B>,
    ) -> Result<(Vec<Selection>, Vec<Selection>)> {
        let (backend, segment) = (self.backend, self.sequences[sequence].0);
        let views = Vec::from_iter(View::of_rows(segment));
        let must_choose = |view: &View| view.len() / pool > keep;
        let first = views.iter().position(must_choose).unwrap_or(views.len());
        let (mut selections, views) = ((vec![None; first], vec![None; first]), &views[first..]);
        let rows = segment.rows.start + first..segment.rows.end;
        let last_slot = |view: &View, number: usize| view.slot((number + 1) * pool - 1);
        let mut pages = self.pages_of(sequence);
        let open = pages.open;
        let choices =
            views.iter().zip(segment.first_slot + first - open.len()..).map(|(view, at)| {
                let chosen = open.candidate_blocks.get(at).unwrap_or(&None);
                Choice::new(view.len() / pool, keep, candidates, chosen)
            });
        let mut best = Vec::from_iter(choices);

        let count = views.iter().map(|view| view.in_place / pool).fold(0, usize::max);
        let mut numbers = wanted_keys(&best, count);
        let places = numbers.clone().map(|number| own.shape.place((number + 1) * pool - 1));
        pages.visit(own, places, SCORED_KEYS, |_, keys| {
            backend.score_entries(own.shape, queries, rows.clone(), keys, scratch.scores());
            let scores = backend.download(scratch.scores())?.chunks(keys.len());
            let numbers = Vec::from_iter(numbers.by_ref().take(keys.len()));
            for ((view, best), scores) in views.iter().zip(&mut best).zip(scores) {
                let Some(best) = best else { continue };
                let seen = numbers.partition_point(|&number| number < view.in_place / pool);
                numbers[..seen].iter().zip(scores).for_each(|(&it, &score)| best.offer(it, score));
            }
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
        selections
            .extend(best.into_iter().map(|best| best.map(Choice::finish).unwrap_or_default()));
        Ok(selections)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_backend::conformance::Random;

    #[test]
    fn a_later_selection_scores_only_the_best_blocks_and_the_newest() {
        let offered = |candidates, chosen: &Selection, scores: [f32; 11]| {
            let mut choice = Choice::new(scores.len(), 3, candidates, chosen).unwrap();
            scores.into_iter().enumerate().for_each(|(number, score)| choice.offer(number, score));
            choice.finish()
        };
        // The first block has the greater sum, and the second the greater key.
        let scores = [4.0, 4.0, 4.0, -9.0, 5.0, -9.0, 3.0, 0.0, 0.0, -9.0, -9.0];
        let (keys, blocks) = offered(Candidates::Choose { size: 3, blocks: 2 }, &None, scores);
        assert_eq!((keys.as_deref(), blocks.as_deref()), (Some(&[0, 1, 4][..]), Some(&[1, 3][..])));

        let within = Candidates::Chosen { size: 3 };
        let scores = [9.0, 9.0, 9.0, 1.0, 0.0, 2.0, 9.0, 9.0, 9.0, 0.0, 3.0];
        assert_eq!(offered(within, &blocks, scores), (Some([3, 5, 10].into()), None));
        let wanted = wanted_keys(&[None, Choice::new(11, 3, within, &blocks)], 11);
        assert_eq!(Vec::from_iter(wanted), [3, 4, 5, 9, 10]);
    }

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
