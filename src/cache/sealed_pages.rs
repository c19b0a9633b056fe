//! Where a pass finds one group's sealed pages: in memory, or in which of its reads.

use std::collections::BTreeMap;

use super::block_table::BlockId;
use super::index::Key;
use super::reader::Shard;
use super::{Block, KvCache, Pool};
use queuellm_backend::{Backend, SPAN_PAGES};

pub(crate) enum Place<B: Backend> {
    Resident(Block<B>),
    /// Its position in the buffer of its read. Entries have none, since their reads are not planned.
    Read(usize),
}

/// A sequence's sealed pages from `first` on.
pub(crate) struct SealedPages<B: Backend> {
    first: usize,
    places: Vec<Place<B>>,
    /// Only for entries.
    keys: Vec<Key>,
    /// How many pages it begins with that the sequence before it in the pass has too.
    pub shared_with_previous: usize,
}

impl<B: Backend> SealedPages<B> {
    pub fn place(&self, page: usize) -> &Place<B> {
        &self.places[page - self.first]
    }

    pub fn key(&self, page: usize) -> Key {
        self.keys[page - self.first]
    }

    /// The first page that is not in memory, or not sealed.
    pub fn resident_end(&self) -> usize {
        self.first + self.places.iter().take_while(|it| matches!(it, Place::Resident(_))).count()
    }

    pub fn is_streamed(&self) -> bool {
        self.resident_end() < self.first + self.places.len()
    }
}

/// One read in every layer of a group: a shard of a long sequence, or the pages of many short ones.
pub(crate) struct KvRead {
    /// With it, its sequences have all of their pages before this one.
    pub end: usize,
    /// Ascending.
    pub sequences: Vec<usize>,
    pub pages: Shard,
    pub keys: Vec<Key>,
}

pub(crate) struct GroupPlan<B: Backend> {
    pub sequences: Vec<SealedPages<B>>,
    /// In the order of their ends.
    pub reads: Vec<KvRead>,
}

/// A sequence, and its spilled pages that go in one read.
type Wanted = (usize, Vec<usize>);

impl<B: Backend> GroupPlan<B> {
    pub fn new(pool: &Pool<B>, group: usize, caches: &[&KvCache<B>]) -> Self {
        let sizes = &pool.layout.groups()[group];
        let entry = |key| &pool.blocks[BlockId { key, group }];
        let mut plan = Self { sequences: Vec::new(), reads: Vec::new() };
        // By their end and their last key, which stands for all the pages before it too.
        let mut wanted: BTreeMap<(usize, Key), Vec<Wanted>> = BTreeMap::new();
        for (sequence, cache) in caches.iter().enumerate() {
            let seen = sizes.sealed_pages(cache.len());
            let keys = &cache.sealed[seen.clone()];
            let place = |&key| entry(key).block.clone().map_or(Place::Read(0), Place::Resident);
            let previous = caches[..sequence].last().map_or(&[][..], |it| &it.sealed);
            let sealed = SealedPages {
                first: seen.start,
                places: keys.iter().map(place).collect(),
                keys: if sizes.spec.entries().is_some() { keys.to_vec() } else { Vec::new() },
                shared_with_previous: std::iter::zip(previous, &cache.sealed)
                    .take_while(|(a, b)| a == b)
                    .count(),
            };
            if sizes.spec.entries().is_none() && sealed.is_streamed() {
                // Shared pages end a read, or it would have to be repeated for each of their readers.
                let shared = keys.iter().take_while(|&&key| entry(key).readers > 1).count();
                let shared_end = (seen.start + shared) / SPAN_PAGES * SPAN_PAGES;
                let end = |page: usize| {
                    let shard_end = (page + 1).next_multiple_of(sizes.shard_pages());
                    if page < shared_end { shard_end.min(shared_end) } else { shard_end }
                };
                let spilled = seen.filter(|&page| matches!(sealed.place(page), Place::Read(_)));
                for pages in Vec::from_iter(spilled).chunk_by(|&a, &b| end(a) == end(b)) {
                    let last = cache.sealed[pages[pages.len() - 1]];
                    wanted.entry((end(pages[0]), last)).or_default().push((sequence, pages.into()));
                }
            }
            plan.sequences.push(sealed);
        }

        let mut wanted = Vec::from_iter(wanted.into_iter().map(|((end, _), alike)| (end, alike)));
        wanted.sort_by_key(|(end, alike)| (*end, alike[0].0));
        let mut wanted = wanted.into_iter().peekable();
        while let Some(&(end, _)) = wanted.peek() {
            let (mut positions, mut sequences) = (BTreeMap::new(), Vec::new());
            let keys_of = |(sequence, pages): &Wanted| {
                Vec::from_iter(pages.iter().map(|&page| caches[*sequence].sealed[page]))
            };
            while let Some((_, alike)) = wanted.next_if(|(its_end, alike)| {
                let keys = alike.iter().map(keys_of).max_by_key(Vec::len).unwrap_or_default();
                let new = keys.iter().filter(|key| !positions.contains_key(*key)).count();
                *its_end == end && positions.len() + new <= sizes.shard_pages()
            }) {
                for (sequence, pages) in alike {
                    let sealed = &mut plan.sequences[sequence];
                    for page in pages {
                        let next = positions.len();
                        let position =
                            positions.entry(caches[sequence].sealed[page]).or_insert(next);
                        sealed.places[page - sealed.first] = Place::Read(*position);
                    }
                    sequences.push(sequence);
                }
            }
            sequences.sort_unstable();
            let mut positions = Vec::from_iter(positions);
            positions.sort_unstable_by_key(|&(_, position)| position);
            // A page that this pass has found damaged is not read again. Its rows are void.
            let located = positions.into_iter().filter_map(|(key, position)| {
                Some(((position, entry(key).location.clone()?), key))
            });
            let (pages, keys): (Vec<_>, _) = located.unzip();
            plan.reads.push(KvRead { end, sequences, pages: pages.into(), keys });
        }
        plan
    }
}
