//! Every page that will not change again, named by the tokens up to its end.
//!
//! The names make a tree of prefixes. A page is *busy* while a sequence uses it, and then *idle* until
//! it is used again or forgotten.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use sha2::{Digest, Sha256};

use super::Block;
use super::file::Place;
use super::scores::Scores;
use queuellm_backend::{AttentionShape, Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_io::WeightFiles;
use queuellm_text::TokenId;

/// A hash of the model, the numerics and all of a sequence's tokens up to the end of a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// What comes before the first page of every sequence that may be shared under `identity`.
    pub fn root(identity: &str) -> Self {
        Self::finish(Sha256::new_with_prefix(identity))
    }

    pub fn then(self, tokens: &[TokenId]) -> Self {
        let mut hash = Sha256::new_with_prefix(self.0);
        tokens.iter().for_each(|token| hash.update(token.to_le_bytes()));
        Self::finish(hash)
    }

    fn finish(hash: Sha256) -> Self {
        let digest = hash.finalize();
        Self(std::array::from_fn(|index| digest[index]))
    }
}

/// When an idle page is due to go, and then its turn among those that are due together: a sequence's
/// pages go from the last to the first, so that what is left is still a prefix.
pub type Rank = (u64, Reverse<usize>);

pub struct Entry<B: Backend> {
    pub parent: Key,
    /// Which page of its sequences it is.
    pub index: usize,
    /// Fewer than a page holds, if a sequence ended here.
    pub tokens: Rc<[TokenId]>,
    pub scores: Scores,
    pub block: Option<Block<B>>,
    pub place: Option<Place>,
    /// Counts the sequences, up to the one that computed it.
    pub maker: u64,
    pub users: u32,
    pub was_reused: bool,
    /// Only requests that keep nothing have had it, so it goes with the last of them.
    pub is_private: bool,
    /// Of meaning while it is idle.
    pub rank: Rank,
}

impl<B: Backend> Entry<B> {
    /// A page with one user, that is nowhere yet.
    pub fn new(parent: Key, index: usize, tokens: Rc<[TokenId]>, maker: u64) -> Self {
        Self {
            parent,
            index,
            tokens,
            scores: Scores::default(),
            block: None,
            place: None,
            maker,
            users: 1,
            was_reused: false,
            is_private: false,
            rank: Rank::default(),
        }
    }

    /// Its only copy was damaged.
    pub fn is_lost(&self) -> bool {
        self.block.is_none() && self.place.is_none()
    }

    /// Fills `buffer` with one layer's page as it is saved. False if there is no sound copy.
    pub fn save(
        &self,
        backend: &B,
        shape: AttentionShape,
        layer: usize,
        meter: &WeightFiles,
        buffer: &mut [u8],
    ) -> Result<bool> {
        let Some(block) = &self.block else {
            let read =
                |place: &Place| meter.metered(buffer.len(), true, || place.read(layer, buffer));
            return Ok(self.place.as_ref().is_some_and(read));
        };
        let (page, padding) = buffer.split_at_mut(backend.saved_page_bytes(shape));
        padding.fill(0);
        backend.save_page(shape, &block[layer], page).map(|()| true)
    }

    /// Busy pages leave memory in this order: those that need no write; then the youngest sequence's,
    /// from its start, so that reads are long and a sliding window never makes them.
    fn spill_turn(&self, key: Key) -> SpillTurn {
        (self.place.is_none(), Reverse(self.maker), self.index, key)
    }
}

type SpillTurn = (bool, Reverse<u64>, usize, Key);

/// An entry in the catalog's trees, and in a sequence's and a pass's lists.
pub fn entry_bytes(layers: usize) -> u64 {
    (768 + size_of::<TokenId>() * PAGE_SLOTS + size_of::<u64>() * layers) as u64
}

/// How many pages are in each state.
#[derive(Debug, Clone, Copy, Default)]
pub struct Census {
    pub busy_resident: usize,
    /// Of those, the ones that are on the disk too.
    pub busy_saved: usize,
    /// Busy and not resident, so that every pass reads them.
    pub streamed: usize,
    pub idle: usize,
    pub idle_resident: usize,
    pub idle_spilled: usize,
    pub score_bytes: usize,
}

impl Census {
    fn count<B: Backend>(&mut self, entry: &Entry<B>, sign: isize) {
        let (is_busy, is_resident) = (entry.users > 0, entry.block.is_some());
        let is_spilled = entry.place.as_ref().is_some_and(Place::is_spill);
        for (sum, amount) in [
            (&mut self.busy_resident, isize::from(is_busy && is_resident)),
            (&mut self.busy_saved, isize::from(is_busy && is_resident && entry.place.is_some())),
            (&mut self.streamed, isize::from(is_busy && !is_resident)),
            (&mut self.idle, isize::from(!is_busy)),
            (&mut self.idle_resident, isize::from(!is_busy && is_resident)),
            (&mut self.idle_spilled, isize::from(!is_busy && is_spilled)),
            (&mut self.score_bytes, entry.scores.bytes() as isize),
        ] {
            *sum = sum.wrapping_add_signed(sign * amount);
        }
    }
}

pub struct Catalog<B: Backend> {
    entries: BTreeMap<Key, Box<Entry<B>>>,
    children: BTreeMap<(Key, Rc<[TokenId]>), Key>,
    idle: BTreeSet<(Rank, Key)>,
    busy_resident: BTreeSet<SpillTurn>,
    census: Census,
}

impl<B: Backend> Catalog<B> {
    pub fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            children: BTreeMap::new(),
            idle: BTreeSet::new(),
            busy_resident: BTreeSet::new(),
            census: Census::default(),
        }
    }

    pub fn census(&self) -> Census {
        self.census
    }

    pub fn get(&self, key: Key) -> Option<&Entry<B>> {
        self.entries.get(&key).map(Box::as_ref)
    }

    pub fn entries(&self) -> impl Iterator<Item = (Key, &Entry<B>)> {
        self.entries.iter().map(|(&key, entry)| (key, &**entry))
    }

    pub fn insert(&mut self, key: Key, entry: Entry<B>) {
        self.children.insert((entry.parent, Rc::clone(&entry.tokens)), key);
        self.enter(key, Box::new(entry));
    }

    /// Changes an entry, and forgets it if that leaves it idle and nowhere.
    pub fn update<T>(&mut self, key: Key, change: impl FnOnce(&mut Entry<B>) -> T) -> T {
        let mut entry = self.entries.remove(&key).expect("a page that is named is in the catalog");
        self.census.count(&entry, -1);
        self.idle.remove(&(entry.rank, key));
        self.busy_resident.remove(&entry.spill_turn(key));
        let outcome = change(&mut entry);
        if entry.users == 0 && entry.is_lost() {
            self.children.remove(&(entry.parent, entry.tokens));
        } else {
            self.enter(key, entry);
        }
        outcome
    }

    fn enter(&mut self, key: Key, entry: Box<Entry<B>>) {
        self.census.count(&entry, 1);
        if entry.users == 0 {
            self.idle.insert((entry.rank, key));
        } else if entry.block.is_some() {
            self.busy_resident.insert(entry.spill_turn(key));
        }
        self.entries.insert(key, entry);
    }

    /// The page after `parent` that begins with the most of `tokens`, and how many that is.
    pub fn closest_child(&self, parent: Key, tokens: &[TokenId]) -> Option<(Key, usize)> {
        let probe = (parent, Rc::from(tokens));
        let before = self.children.range(..&probe).next_back();
        let neighbours = before.into_iter().chain(self.children.range(&probe..).next());
        let siblings = neighbours.filter(|((other, _), _)| *other == parent);
        let matches = siblings.map(|((_, own), &key)| (key, common_prefix(own, tokens)));
        matches.max_by_key(|&(_, count)| count).filter(|&(_, count)| count > 0)
    }

    /// The idle page that is due first, among those that `is_wanted` accepts.
    pub fn first_idle(&self, is_wanted: impl Fn(&Entry<B>) -> bool) -> Option<Key> {
        self.idle.iter().map(|&(_, key)| key).find(|&key| is_wanted(&self[key]))
    }

    pub fn next_to_spill(&self) -> Option<Key> {
        self.busy_resident.first().map(|&(.., key)| key)
    }
}

impl<B: Backend> std::ops::Index<Key> for Catalog<B> {
    type Output = Entry<B>;

    fn index(&self, key: Key) -> &Entry<B> {
        &self.entries[&key]
    }
}

pub fn common_prefix(a: &[TokenId], b: &[TokenId]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
