//! Which pieces of experts are in memory, and which to read next. No threads and no I/O.
//!
//! Reading ahead and caching share one set of buffers. A piece stays where it was read until its
//! buffer is wanted, and the least popular go first, so caching never costs a copy.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::{Layout, footprint};
use super::popularity::Popularity;
use super::{Demand, ExpertTraffic};
use crate::error::{Error, Result};
use crate::stream::{ReadPlan, Supply};

/// A piece that was just read counts for this much of its popularity. Otherwise noise would swap
/// it for one that is as good, and that the same pass may be about to need.
const NEWCOMER: f32 = 0.75;
/// How many of the least popular pieces are searched for a buffer that fits.
const VICTIMS_SEARCHED: usize = 8;

struct Entry<Buffer> {
    /// `None` while it is being read.
    buffer: Option<Arc<Buffer>>,
    buffer_len: usize,
    /// When it was read, until it is used or given up on.
    fresh: Option<Range<Instant>>,
    /// The bits of its popularity, which sort as the number does.
    worth: u32,
}

/// A read to carry out.
pub struct Fetch<Buffer> {
    pub piece: usize,
    pub bands: Range<usize>,
    /// A buffer to refill. Without one, allocate `buffer_len` bytes.
    pub buffer: Option<Buffer>,
    pub buffer_len: usize,
}

/// What a read may take a buffer from.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reach {
    Idle,
    Expected,
    Requested,
}

pub struct ExpertCache<Buffer> {
    layout: Layout,
    popularity: Popularity,
    entries: FxHashMap<usize, Entry<Buffer>>,
    /// Pieces that a device holds, which are not read.
    elsewhere: FxHashSet<usize>,
    /// The memory of the entries.
    held_bytes: u64,
    /// Pieces in memory that nothing is waiting for, by worth.
    idle: BTreeSet<(u32, usize)>,
    /// What the layer under way has yet to compute, and the part of that which awaits a reader.
    requested: BTreeSet<usize>,
    unread: BTreeSet<usize>,
    /// What the next layer will probably request, likeliest first, and how many have had their turn.
    expected: Vec<usize>,
    guessed: usize,
    /// The piece that compute is using or waiting for, and why it could not be read.
    current: Option<usize>,
    failure: Option<Error>,
    /// Pieces that are being read or are fresh. Only up to `window` of them may evict others.
    ahead: usize,
    window: usize,
    supply: Supply,
}

impl<Buffer> ExpertCache<Buffer> {
    pub fn new(plan: &ReadPlan, layout: Layout, window: usize) -> Self {
        Self {
            layout,
            popularity: Popularity::new(plan),
            entries: FxHashMap::default(),
            elsewhere: FxHashSet::default(),
            held_bytes: 0,
            idle: BTreeSet::new(),
            requested: BTreeSet::new(),
            unread: BTreeSet::new(),
            expected: Vec::new(),
            guessed: 0,
            current: None,
            failure: None,
            ahead: 0,
            window,
            supply: Supply::default(),
        }
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    pub fn traffic(&self) -> ExpertTraffic {
        self.popularity.traffic()
    }

    pub fn take_supply(&mut self) -> Supply {
        std::mem::take(&mut self.supply)
    }

    pub fn lacks_any(&self, mixture: usize) -> bool {
        self.popularity.absent_bytes(mixture) > 0
    }

    pub fn has(&self, mixture: usize, expert: usize) -> bool {
        self.layout
            .of_expert(mixture, expert)
            .all(|piece| self.is_ready(piece) || self.elsewhere.contains(&piece))
    }

    pub fn has_reads(&self) -> bool {
        !self.unread.is_empty() || self.guessed < self.expected.len()
    }

    /// Replaces whatever was requested or expected with a router's choices.
    pub fn request(&mut self, mixture: usize, rows: usize, demands: &[Demand]) {
        let earlier = self.withdraw();
        let mut missed = 0;
        for demand in demands {
            for piece in self.layout.of_expert(mixture, demand.expert) {
                if self.elsewhere.contains(&piece) {
                    continue;
                }
                if !self.is_ready(piece) || self.entries[&piece].fresh.is_some() {
                    missed += demand.rows * self.layout.pieces[piece].bytes;
                }
                self.add_request(piece);
            }
        }
        earlier.into_iter().for_each(|piece| self.let_go(piece));

        self.popularity.record(mixture, rows, demands, missed as f64 / rows.max(1) as f64);
        for (expert, share) in self.popularity.shares(mixture).iter().enumerate() {
            for piece in self.layout.of_expert(mixture, expert) {
                let Some(entry) = self.entries.get_mut(&piece) else { continue };
                let is_new = entry.buffer.is_none() || entry.fresh.is_some();
                let was_idle = self.idle.remove(&(entry.worth, piece));
                entry.worth = (share * if is_new { NEWCOMER } else { 1.0 }).to_bits();
                if was_idle {
                    self.idle.insert((entry.worth, piece));
                }
            }
        }
    }

    /// Names the experts that the next request will probably have, likeliest first.
    pub fn expect(&mut self, mixture: usize, experts: &[usize]) {
        let pieces = experts.iter().flat_map(|&expert| self.layout.of_expert(mixture, expert));
        // The other half of the window is for what was not foreseen, which may be needed sooner.
        let absent = pieces
            .filter(|piece| !self.entries.contains_key(piece) && !self.elsewhere.contains(piece));
        let expected = absent.take(self.window / 2).collect();
        self.guessed = 0;
        for piece in std::mem::replace(&mut self.expected, expected) {
            self.let_go(piece);
        }
    }

    /// Forgets what was requested or expected, after a pass that may have ended early.
    pub fn cancel(&mut self) {
        self.withdraw().into_iter().for_each(|piece| self.let_go(piece));
    }

    fn withdraw(&mut self) -> Vec<usize> {
        self.unread.clear();
        self.guessed = 0;
        std::mem::take(&mut self.requested).into_iter().chain(self.expected.drain(..)).collect()
    }

    fn add_request(&mut self, piece: usize) {
        self.requested.insert(piece);
        match self.entries.get(&piece) {
            Some(entry) => self.idle.remove(&(entry.worth, piece)),
            None => self.unread.insert(piece),
        };
    }

    /// Begins the use of a band, whether or not it was requested. Returns its piece's first band,
    /// and whether a reader is needed.
    pub fn begin_use(&mut self, band: usize) -> (usize, bool) {
        let piece = self.layout.of_band(band);
        self.current = Some(piece);
        self.add_request(piece);
        (self.layout.pieces[piece].bands.start, !self.entries.contains_key(&piece))
    }

    /// The buffer of the band in use, once its read has ended.
    pub fn poll(&mut self, band: usize) -> Option<Result<Arc<Buffer>>> {
        if let Some(failure) = self.failure.take() {
            return Some(Err(failure));
        }
        let piece = self.current?;
        let entry = self.entries.get_mut(&piece)?;
        let buffer = Arc::clone(entry.buffer.as_ref()?);
        let (piece, fresh) = (&self.layout.pieces[piece], entry.fresh.take());
        if fresh.is_some() {
            self.ahead -= 1;
            self.supply.expert_bytes += piece.bytes as u64;
        }
        if fresh.is_some() || band == piece.bands.start {
            self.supply.count(piece.bytes, fresh);
        }
        Some(Ok(buffer))
    }

    /// Ends the use of a band, however that went. True if its piece is done with.
    pub fn end_use(&mut self, band: usize) -> bool {
        let Some(piece) = self.current.take() else { return false };
        self.failure = None;
        let is_done = band + 1 == self.layout.pieces[piece].bands.end;
        if is_done {
            self.requested.remove(&piece);
            self.unread.remove(&piece);
            self.let_go(piece);
        }
        is_done
    }

    /// The bands of the piece that holds a band.
    pub fn piece_bands(&self, band: usize) -> Range<usize> {
        self.layout.pieces[self.layout.of_band(band)].bands.clone()
    }

    /// Forgets a piece that is not in use, now that a device has taken it.
    pub fn send_away(&mut self, band: usize) {
        let piece = self.layout.of_band(band);
        self.requested.remove(&piece);
        self.expected.retain(|&other| other != piece);
        self.evict(piece);
        self.elsewhere.insert(piece);
        let sent = &self.layout.pieces[piece];
        self.popularity.note_arrival(sent.mixture, sent.bytes);
    }

    pub fn take_back(&mut self, band: usize) {
        let piece = self.layout.of_band(band);
        self.elsewhere.remove(&piece);
        let returned = &self.layout.pieces[piece];
        self.popularity.note_departure(returned.mixture, returned.bytes);
    }

    /// Offers a piece for eviction, unless it is still being read or waited for.
    fn let_go(&mut self, piece: usize) {
        if self.is_ready(piece)
            && !self.requested.contains(&piece)
            && !self.expected.contains(&piece)
        {
            self.write_off(piece);
            self.idle.insert((self.entries[&piece].worth, piece));
        }
    }

    /// Counts a piece that was read in vain.
    fn write_off(&mut self, piece: usize) {
        if let Some(read) = self.entries.get_mut(&piece).and_then(|entry| entry.fresh.take()) {
            let bytes = self.layout.pieces[piece].bytes;
            self.ahead -= 1;
            self.supply.expert_bytes += bytes as u64;
            self.supply.wasted_bytes += bytes as u64;
            self.supply.count(bytes, Some(read));
        }
    }

    /// Takes in the outcome of a [`Fetch`]. Only a failure that compute is waiting for is kept: any
    /// other piece is read again when its turn comes.
    pub fn finish(&mut self, piece: usize, outcome: Result<Buffer>, read: Range<Instant>) {
        match outcome {
            Ok(buffer) => {
                let entry = self.entries.get_mut(&piece).expect("a read keeps its entry");
                (entry.buffer, entry.fresh) = (Some(Arc::new(buffer)), Some(read));
                self.let_go(piece);
            }
            Err(error) => {
                self.ahead -= 1;
                self.evict(piece);
                self.unread.remove(&piece);
                if self.current == Some(piece) {
                    self.failure = Some(error);
                }
            }
        }
    }

    /// Frees buffers down to the firm ones and `spare`. False if some are busy and must be awaited.
    pub fn shrink_to(&mut self, spare: u64) -> bool {
        self.free_down_to(self.layout.firm_buffer_bytes() + spare, Reach::Requested)
    }

    fn free_down_to(&mut self, limit: u64, reach: Reach) -> bool {
        while self.held_bytes > limit {
            let Some(victim) = self.victims(reach).next() else { return false };
            self.evict(victim);
        }
        true
    }

    /// The pieces that may be evicted, cheapest first.
    fn victims(&self, reach: Reach) -> impl Iterator<Item = usize> {
        let expected = self.expected.iter().rev().take_while(move |_| reach >= Reach::Expected);
        let requested = self.requested.iter().rev().take_while(move |_| reach >= Reach::Requested);
        let is_free = |piece: &usize| self.is_ready(*piece) && self.current != Some(*piece);
        let wanted = expected.chain(requested).copied().filter(is_free);
        self.idle.iter().map(|&(_, piece)| piece).chain(wanted)
    }

    fn evict(&mut self, piece: usize) -> Option<Buffer> {
        self.write_off(piece);
        let entry = self.entries.remove(&piece)?;
        self.idle.remove(&(entry.worth, piece));
        self.held_bytes -= footprint(entry.buffer_len);
        let evicted = &self.layout.pieces[piece];
        self.popularity.note_departure(evicted.mixture, evicted.bytes);
        if self.requested.contains(&piece) {
            self.unread.insert(piece);
        }
        entry.buffer.and_then(Arc::into_inner)
    }

    fn is_ready(&self, piece: usize) -> bool {
        self.entries.get(&piece).is_some_and(|entry| entry.buffer.is_some())
    }

    /// The next read that a router has asked for, if there is memory for it.
    pub fn next_demanded(&mut self, spare: u64) -> Option<Fetch<Buffer>> {
        match self.current.filter(|piece| self.unread.contains(piece)) {
            Some(awaited) => self.start(awaited, spare, Reach::Requested),
            None => self.start(*self.unread.first()?, spare, Reach::Expected),
        }
    }

    /// The next read of an expected piece, if no requested one is waiting.
    pub fn next_guessed(&mut self, spare: u64) -> Option<Fetch<Buffer>> {
        let buffers =
            (self.layout.firm_buffer_bytes() + spare).checked_div(self.layout.largest_footprint)?;
        while self.entries.contains_key(self.expected.get(self.guessed)?) {
            self.guessed += 1;
        }
        if !self.unread.is_empty() || self.guessed as u64 >= buffers / 2 {
            return None;
        }
        let fetch = self.start(self.expected[self.guessed], spare, Reach::Idle)?;
        self.guessed += 1;
        Some(fetch)
    }

    fn start(&mut self, piece: usize, spare: u64, reach: Reach) -> Option<Fetch<Buffer>> {
        let limit = self.layout.firm_buffer_bytes() + spare;
        let (mut buffer, mut buffer_len) = (None, self.layout.pieces[piece].buffer_len);
        if self.held_bytes + footprint(buffer_len) > limit {
            if self.ahead >= self.window && reach < Reach::Requested {
                return None;
            }
            // Fresh memory must be faulted in, which takes longer than the read.
            if let Some(victim) = self.best_fit(buffer_len).filter(|_| self.held_bytes <= limit) {
                buffer_len = self.entries[&victim].buffer_len;
                buffer = self.evict(victim);
            } else if !self.free_down_to(limit - footprint(buffer_len), reach) {
                return None;
            }
        }
        let started = &self.layout.pieces[piece];
        let share = self.popularity.shares(started.mixture)[started.expert];
        let worth = (share * NEWCOMER).to_bits();
        self.entries.insert(piece, Entry { buffer: None, buffer_len, fresh: None, worth });
        self.held_bytes += footprint(buffer_len);
        self.popularity.note_arrival(started.mixture, started.bytes);
        self.unread.remove(&piece);
        self.ahead += 1;
        Some(Fetch { piece, bands: started.bands.clone(), buffer, buffer_len })
    }

    /// Of the least popular pieces, the first whose buffer is long enough and not much longer, or
    /// else the first that is long enough.
    fn best_fit(&self, buffer_len: usize) -> Option<usize> {
        let lens = self.victims(Reach::Idle).map(|piece| (piece, self.entries[&piece].buffer_len));
        let fitting = lens.take(VICTIMS_SEARCHED).filter(|&(_, len)| len >= buffer_len);
        fitting.min_by_key(|&(_, len)| len > buffer_len + buffer_len / 16).map(|(piece, _)| piece)
    }
}
