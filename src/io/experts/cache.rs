//! Which bands of experts are in memory, and which to read next. No threads and no I/O.
//!
//! Reading ahead and caching share one set of buffers. A band stays where it was read until its
//! buffer is wanted, so caching never costs a copy. As in Belady's rule, the band to go is the one
//! whose next use is furthest off, which is estimated from its popularity.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::footprints::{Footprints, footprint};
use super::popularity::Popularity;
use super::prefault::{Prefaulted, SMALL_CACHE};
use super::{Demand, ExpertTraffic, Guess};
use crate::weight_cache::BandRead;
use crate::{LoadStats, ReadPlan};
use queuellm_base::error::{Error, Result};

/// In a pass of several rows, a band that was just read counts as only this popular. Otherwise noise
/// would let it displace a cached band that is as popular, and that the same pass may be about to need.
const NEW_BAND_DISCOUNT: f32 = 0.75;
/// An expert for which a wide pass has so many rows on average is nearly always chosen.
const LIKELY_ROWS: f32 = 2.0;
/// How many of the least popular bands are searched for a buffer that fits.
const VICTIMS_SEARCHED: usize = 24;
/// What a mixture adds to the clock.
const TICKS: u64 = 16;
/// A large cache may read ahead into one buffer in this many.
const AHEAD_SHARE: usize = 16;

struct CachedBand<Buffer> {
    /// `None` while it is being read.
    buffer: Option<Arc<Buffer>>,
    buffer_len: usize,
    /// When it was read, until it is used or counted as wasted.
    unused_read: Option<Range<Instant>>,
    /// When it will probably be used next, by the cache's clock.
    due: Reverse<u64>,
}

/// The bands whose buffers a read may take.
#[derive(Clone, Copy, PartialEq)]
enum Evictable {
    Idle,
    /// Also those that were guessed, and then those that were requested.
    Requested,
}

pub struct ExpertCache<Buffer> {
    plan: Arc<ReadPlan>,
    footprints: Footprints,
    popularity: Popularity,
    entries: FxHashMap<usize, CachedBand<Buffer>>,
    /// Bands that a device holds, which are not read.
    on_device: FxHashSet<usize>,
    /// The memory of the entries.
    entry_bytes: u64,
    prefaulted: Prefaulted<Buffer>,
    /// Counts the routers that have run.
    clock: u64,
    /// See [`NEW_BAND_DISCOUNT`].
    new_discount: f32,
    /// Bands in memory that nothing is waiting for, the last to be due first.
    idle: BTreeSet<(Reverse<u64>, usize)>,
    /// What the layer under way has yet to compute, and the part of that whose reads have not begun.
    requested: BTreeSet<usize>,
    unread: BTreeSet<usize>,
    /// What later layers will probably request, with the chance of it, in the order of reading.
    expected: VecDeque<(usize, f32)>,
    /// Those that were read, until their own layer makes its request.
    guessed: Vec<usize>,
    /// What to read before the first pass, the most popular last.
    warm_up: Vec<usize>,
    /// The band that compute is using or waiting for, and why it could not be read.
    current: Option<usize>,
    failure: Option<Error>,
    /// Bands that are being read, or are read and not yet used. Only `window` of them may evict others.
    ahead: usize,
    window: usize,
    /// The pass has so many rows that popularity says what the next layer will request.
    is_wide: bool,
    stats: LoadStats,
}

impl<Buffer> ExpertCache<Buffer> {
    pub fn new(plan: Arc<ReadPlan>, window: usize) -> Self {
        Self {
            footprints: Footprints::of(&plan),
            popularity: Popularity::new(&plan),
            plan,
            entries: FxHashMap::default(),
            on_device: FxHashSet::default(),
            entry_bytes: 0,
            prefaulted: Prefaulted::default(),
            clock: 0,
            new_discount: 1.0,
            idle: BTreeSet::new(),
            requested: BTreeSet::new(),
            unread: BTreeSet::new(),
            expected: VecDeque::new(),
            guessed: Vec::new(),
            warm_up: Vec::new(),
            current: None,
            failure: None,
            ahead: 0,
            window,
            is_wide: false,
            stats: LoadStats::default(),
        }
    }

    pub fn held_bytes(&self) -> u64 {
        self.entry_bytes + self.prefaulted.bytes()
    }

    pub fn lasting_shares(&self) -> Option<(Vec<f32>, f32)> {
        self.popularity.lasting_shares()
    }

    /// Starts from an earlier run's shares. `warms_up` also reads the most popular experts.
    pub fn restore(&mut self, shares: &[f32], warms_up: bool) {
        self.popularity.restore(shares);
        let experts = self.plan.mixtures.iter().flat_map(|mixture| &mixture.experts);
        let mut experts = Vec::from_iter(shares.iter().zip(experts).filter(|_| warms_up));
        experts.sort_by(|a, b| a.0.total_cmp(b.0));
        self.warm_up = experts.into_iter().flat_map(|(_, bands)| bands.clone()).collect();
    }

    /// What was read for that is no pass's.
    pub fn end_warm_up(&mut self) {
        self.warm_up = Vec::new();
        if self.clock == 0 {
            self.stats = LoadStats::default();
        }
    }

    pub fn set_window(&mut self, window: usize, is_wide: bool) {
        (self.window, self.is_wide) = (window, is_wide);
    }

    pub fn traffic(&self) -> ExpertTraffic {
        self.popularity.traffic()
    }

    pub fn take_stats(&mut self) -> LoadStats {
        std::mem::take(&mut self.stats)
    }

    /// Whether a prediction from the residual would be of any use.
    pub fn lacks_any(&self, mixture: usize) -> bool {
        !self.is_wide && self.popularity.absent_bytes(mixture) > 0
    }

    pub fn has(&self, mixture: usize, expert: usize) -> bool {
        self.bands(mixture, expert)
            .all(|band| self.is_ready(band) || self.on_device.contains(&band))
    }

    pub fn has_reads(&self) -> bool {
        !self.unread.is_empty() || !self.expected.is_empty()
    }

    /// Replaces whatever was requested, or expected of this mixture, with its router's choices.
    pub fn request(&mut self, mixture: usize, rows: usize, demands: &[Demand]) {
        let earlier = self.clear_requests(self.plan.mixtures[mixture].bands().end);
        let mut missed = 0;
        for demand in demands {
            for band in self.bands(mixture, demand.expert) {
                if self.on_device.contains(&band) {
                    continue;
                }
                if !self.is_ready(band) || self.entries[&band].unused_read.is_some() {
                    missed += demand.rows * self.bytes(band);
                }
                self.add_request(band);
            }
        }
        earlier.into_iter().for_each(|band| self.make_evictable(band));

        self.popularity.record(mixture, rows, demands, missed as f64 / rows.max(1) as f64);
        self.clock += TICKS;
        self.new_discount = if rows > 1 { NEW_BAND_DISCOUNT } else { 1.0 };
        // While every expert is in memory, none competes with another.
        if self.popularity.lacks_any() {
            self.reschedule(mixture);
        }
        if let Some(next) = self.plan.mixtures.get(mixture + 1).filter(|_| self.is_wide) {
            let is_likely = |&expert: &usize| {
                self.popularity.chance(mixture + 1, expert) * rows as f32 >= LIKELY_ROWS
            };
            let likely = (0..next.experts.len()).filter(is_likely);
            let guess = |expert| Guess { mixture: mixture + 1, expert, chance: 1.0 };
            self.expect(&Vec::from_iter(likely.map(guess)));
        }
    }

    fn reschedule(&mut self, mixture: usize) {
        for expert in 0..self.plan.mixtures[mixture].experts.len() {
            let chance = self.popularity.chance(mixture, expert);
            let dues = [chance, chance * self.new_discount].map(|chance| self.due(chance));
            for band in self.bands(mixture, expert) {
                let Some(entry) = self.entries.get_mut(&band) else { continue };
                let is_new = entry.buffer.is_none() || entry.unused_read.is_some();
                let was_idle = self.idle.remove(&(entry.due, band));
                entry.due = dues[usize::from(is_new)];
                if was_idle {
                    self.idle.insert((entry.due, band));
                }
            }
        }
    }

    /// An expert that each pass has this chance of using will be used in 1 / chance passes.
    fn due(&self, chance: f32) -> Reverse<u64> {
        let pass = TICKS * self.plan.mixtures.len() as u64;
        Reverse(self.clock + (pass as f32 / chance) as u64)
    }

    /// Names the experts that later requests will probably have, in the order in which to read them.
    pub fn expect(&mut self, guesses: &[Guess]) {
        self.expected.clear();
        for &Guess { mixture, expert, chance } in guesses {
            for band in self.bands(mixture, expert) {
                if !self.entries.contains_key(&band) && !self.on_device.contains(&band) {
                    self.expected.push_back((band, chance));
                }
            }
        }
    }

    /// Forgets what was requested or expected, after a pass that may have ended early.
    pub fn cancel(&mut self) {
        self.clear_requests(usize::MAX).into_iter().for_each(|band| self.make_evictable(band));
    }

    /// Forgets what was requested, and the guesses before the band `end`. Returns those that were begun.
    fn clear_requests(&mut self, end: usize) -> Vec<usize> {
        self.unread.clear();
        self.expected.retain(|&(band, _)| band >= end);
        let guessed = self.guessed.extract_if(.., |band| *band < end);
        std::mem::take(&mut self.requested).into_iter().chain(guessed).collect()
    }

    fn add_request(&mut self, band: usize) {
        self.requested.insert(band);
        match self.entries.get(&band) {
            Some(entry) => self.idle.remove(&(entry.due, band)),
            None => self.unread.insert(band),
        };
    }

    /// Begins the use of a band, whether or not it was requested. True if it has yet to be read.
    pub fn begin_use(&mut self, band: usize) -> bool {
        self.current = Some(band);
        self.add_request(band);
        !self.entries.contains_key(&band)
    }

    /// The buffer of the band in use, once its read has ended.
    pub fn poll(&mut self) -> Option<Result<Arc<Buffer>>> {
        if let Some(failure) = self.failure.take() {
            return Some(Err(failure));
        }
        let band = self.current?;
        let entry = self.entries.get_mut(&band)?;
        let buffer = Arc::clone(entry.buffer.as_ref()?);
        let (bytes, unused_read) = (self.plan.bands[band].bytes(), entry.unused_read.take());
        if unused_read.is_some() {
            self.ahead -= 1;
            self.stats.expert_bytes += bytes as u64;
        }
        self.stats.used_expert_bytes += bytes as u64;
        self.stats.count(bytes, unused_read);
        Some(Ok(buffer))
    }

    /// Ends the use of a band, however that went.
    pub fn end_use(&mut self) {
        let Some(band) = self.current.take() else { return };
        self.failure = None;
        self.requested.remove(&band);
        self.unread.remove(&band);
        self.make_evictable(band);
    }

    /// Forgets a band that is not in use, now that a device has taken it.
    pub fn move_to_device(&mut self, band: usize) {
        self.requested.remove(&band);
        self.expected.retain(|&(other, _)| other != band);
        self.evict(band);
        self.on_device.insert(band);
        self.popularity.note_arrival(self.owner(band).0, self.bytes(band));
    }

    pub fn return_from_device(&mut self, band: usize) {
        self.on_device.remove(&band);
        self.popularity.note_departure(self.owner(band).0, self.bytes(band));
    }

    fn bands(&self, mixture: usize, expert: usize) -> Range<usize> {
        self.plan.mixtures[mixture].experts[expert].clone()
    }

    /// The mixture and the expert that a band belongs to.
    fn owner(&self, band: usize) -> (usize, usize) {
        let mixtures = &self.plan.mixtures;
        let mixture = mixtures.partition_point(|mixture| mixture.bands().end <= band);
        (mixture, mixtures[mixture].experts.partition_point(|expert| expert.end <= band))
    }

    fn bytes(&self, band: usize) -> usize {
        self.plan.bands[band].bytes()
    }

    /// Offers a band for eviction, unless it is still being read or waited for.
    fn make_evictable(&mut self, band: usize) {
        if self.is_ready(band) && !self.requested.contains(&band) && !self.guessed.contains(&band) {
            self.count_as_wasted(band);
            self.idle.insert((self.entries[&band].due, band));
        }
    }

    /// Counts a band that was read in vain.
    fn count_as_wasted(&mut self, band: usize) {
        if let Some(read) = self.entries.get_mut(&band).and_then(|entry| entry.unused_read.take()) {
            let bytes = self.bytes(band);
            self.ahead -= 1;
            self.stats.expert_bytes += bytes as u64;
            self.stats.wasted_bytes += bytes as u64;
            self.stats.count(bytes, Some(read));
        }
    }

    /// Takes in the outcome of a [`BandRead`]. Only a failure that compute is waiting for is saved: any
    /// other band is read again when its turn comes.
    pub fn finish(&mut self, band: usize, outcome: Result<Buffer>, read: Range<Instant>) {
        match outcome {
            Ok(buffer) => {
                let entry = self.entries.get_mut(&band).expect("a read keeps its entry");
                (entry.buffer, entry.unused_read) = (Some(Arc::new(buffer)), Some(read));
                self.make_evictable(band);
            }
            Err(error) => {
                self.ahead -= 1;
                self.evict(band);
                self.unread.remove(&band);
                if self.current == Some(band) {
                    self.failure = Some(error);
                }
            }
        }
    }

    /// Frees buffers down to the reserved ones and `spare`. False if some are busy and must be awaited.
    pub fn shrink_to(&mut self, spare: u64) -> bool {
        self.free_down_to(self.footprints.reserved + spare, Evictable::Requested)
    }

    fn free_down_to(&mut self, limit: u64, evictable: Evictable) -> bool {
        while self.held_bytes() > limit {
            if self.prefaulted.take(0).is_none() {
                let Some(victim) = self.victims(evictable).next() else { return false };
                self.evict(victim);
            }
        }
        true
    }

    /// The bands that may be evicted, cheapest first.
    fn victims(&self, evictable: Evictable) -> impl Iterator<Item = usize> {
        let wanted = self.guessed.iter().rev().chain(self.requested.iter().rev()).copied();
        let is_free = |band: &usize| self.is_ready(*band) && self.current != Some(*band);
        let wanted = wanted.take_while(move |_| evictable == Evictable::Requested).filter(is_free);
        self.idle.iter().map(|&(_, band)| band).chain(wanted)
    }

    fn evict(&mut self, band: usize) -> Option<Buffer> {
        self.count_as_wasted(band);
        let entry = self.entries.remove(&band)?;
        self.idle.remove(&(entry.due, band));
        self.guessed.retain(|&other| other != band);
        self.entry_bytes -= footprint(entry.buffer_len);
        self.popularity.note_departure(self.owner(band).0, self.bytes(band));
        if self.requested.contains(&band) {
            self.unread.insert(band);
        }
        entry.buffer.and_then(Arc::into_inner)
    }

    fn is_ready(&self, band: usize) -> bool {
        self.entries.get(&band).is_some_and(|entry| entry.buffer.is_some())
    }

    /// The next read that a router has asked for, if there is memory for it and its disk `can_take` it.
    pub fn next_requested(
        &mut self,
        spare: u64,
        can_take: impl Fn(usize) -> bool,
    ) -> Option<BandRead<Buffer>> {
        match self.current.filter(|band| self.unread.contains(band)) {
            Some(awaited) => self.start(awaited, spare, Evictable::Requested),
            None => {
                let band = self.unread.first().copied().filter(|&band| can_take(band))?;
                self.start(band, spare, Evictable::Idle)
            }
        }
    }

    /// The next read of an expected band, once the requested ones have all begun. `can_take` is given
    /// the band and its chance.
    pub fn next_predicted(
        &mut self,
        spare: u64,
        can_take: impl Fn(usize, f32) -> bool,
    ) -> Option<BandRead<Buffer>> {
        while self.entries.contains_key(&self.expected.front()?.0) {
            self.expected.pop_front();
        }
        let buffers = self.footprints.buffers_in(self.footprints.reserved + spare);
        // The rest is for experts that were not predicted, which may be needed sooner.
        let most = match self.is_wide {
            true => self.window.min(buffers - buffers / 4),
            false => self.window(spare).min(buffers) / 2,
        };
        let (band, chance) = self.expected[0];
        if self.guessed.len() >= most || !self.unread.is_empty() || !can_take(band, chance) {
            return None;
        }
        let read = self.start(band, spare, Evictable::Idle)?;
        self.expected.pop_front();
        self.guessed.push(band);
        Some(read)
    }

    /// The next read of a popular expert before the first pass, while memory is free.
    pub fn next_to_warm_up(
        &mut self,
        spare: u64,
        can_take: impl Fn(usize) -> bool,
    ) -> Option<BandRead<Buffer>> {
        let band = self.warm_up.last().copied().filter(|&band| can_take(band))?;
        let buffer_len = self.plan.bands[band].buffer_len();
        if footprint(buffer_len) > self.free_bytes(spare) {
            return None;
        }
        self.warm_up.pop();
        Some(self.add_entry(BandRead { band, buffer: None, buffer_len }))
    }

    pub fn wants_prefaulting(&self) -> bool {
        self.prefaulted.is_wanted()
    }

    pub fn is_prefaulting(&self) -> bool {
        self.prefaulted.is_busy()
    }

    /// The length of a buffer to allocate and touch, and then give to [`ExpertCache::add_prefaulted`].
    pub fn next_to_prefault(&mut self, spare: u64) -> Option<usize> {
        self.prefaulted.begin(self.free_bytes(spare))
    }

    pub fn add_prefaulted(&mut self, len: usize, buffer: Option<Buffer>) {
        self.prefaulted.finish(len, buffer);
    }

    fn free_bytes(&self, spare: u64) -> u64 {
        (self.footprints.reserved + spare).saturating_sub(self.held_bytes())
    }

    fn window(&self, spare: u64) -> usize {
        self.window.max(self.footprints.buffers_in(spare) / AHEAD_SHARE)
    }

    fn start(&mut self, band: usize, spare: u64, evictable: Evictable) -> Option<BandRead<Buffer>> {
        let limit = self.footprints.reserved + spare;
        let buffer_len = self.plan.bands[band].buffer_len();
        let fresh = BandRead { band, buffer: None, buffer_len };
        let can_grow = footprint(buffer_len) <= self.free_bytes(spare);
        // If every expert fits, each is read only once.
        if can_grow && (self.entry_bytes < SMALL_CACHE || limit >= self.footprints.total) {
            return Some(self.add_entry(fresh));
        }
        if self.ahead >= self.window(spare) && evictable == Evictable::Idle {
            return None;
        }
        let is_refilled = !can_grow || self.prefaulted.want(buffer_len);
        let read = if let Some((buffer_len, buffer)) = self.prefaulted.take(buffer_len) {
            BandRead { band, buffer: Some(buffer), buffer_len }
        } else if let Some(victim) =
            self.best_fit(buffer_len).filter(|_| is_refilled && self.held_bytes() <= limit)
        {
            let buffer_len = self.entries[&victim].buffer_len;
            BandRead { band, buffer: self.evict(victim), buffer_len }
        } else {
            self.free_down_to(limit - footprint(buffer_len), evictable).then_some(fresh)?
        };
        Some(self.add_entry(read))
    }

    fn add_entry(&mut self, read: BandRead<Buffer>) -> BandRead<Buffer> {
        let BandRead { band, buffer_len, .. } = read;
        let (mixture, expert) = self.owner(band);
        let due = self.due(self.popularity.chance(mixture, expert) * self.new_discount);
        self.entries.insert(band, CachedBand { buffer: None, buffer_len, unused_read: None, due });
        self.entry_bytes += footprint(buffer_len);
        self.popularity.note_arrival(mixture, self.bytes(band));
        self.unread.remove(&band);
        self.ahead += 1;
        read
    }

    /// Of the least popular bands, the first whose buffer is long enough and not much longer, or
    /// else the first that is long enough.
    fn best_fit(&self, buffer_len: usize) -> Option<usize> {
        let lens = self.victims(Evictable::Idle).map(|band| (band, self.entries[&band].buffer_len));
        let fitting = lens.take(VICTIMS_SEARCHED).filter(|&(_, len)| len >= buffer_len);
        fitting.min_by_key(|&(_, len)| len > buffer_len + buffer_len / 16).map(|(band, _)| band)
    }
}
