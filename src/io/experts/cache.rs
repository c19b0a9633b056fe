//! Which bands of experts are in memory, and which to read next. No threads and no I/O.
//!
//! Reading ahead and caching share one set of buffers. A band stays where it was read until its
//! buffer is wanted, and the least popular go first, so caching never costs a copy.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::footprints::{Footprints, footprint};
use super::popularity::Popularity;
use super::{Demand, ExpertTraffic};
use crate::weight_cache::BandRead;
use crate::{LoadStats, ReadPlan};
use queuellm_base::error::{Error, Result};

/// A band that was just read scores only this much of its popularity. Otherwise noise would let it
/// displace a cached band that is as popular, and that the same pass may be about to need.
const NEW_BAND_DISCOUNT: f32 = 0.75;
/// An expert for which a wide pass has so many rows on average is nearly always chosen.
const LIKELY_ROWS: f32 = 2.0;
/// How many of the least popular bands are searched for a buffer that fits.
const VICTIMS_SEARCHED: usize = 24;

struct CachedBand<Buffer> {
    /// `None` while it is being read.
    buffer: Option<Arc<Buffer>>,
    buffer_len: usize,
    /// When it was read, until it is used or counted as wasted.
    unused_read: Option<Range<Instant>>,
    /// The bits of its popularity, which sort as the number does.
    score: u32,
}

/// The bands whose buffers a read may take. Each variant includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Evictable {
    Idle,
    Expected,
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
    held_bytes: u64,
    /// Bands in memory that nothing is waiting for, by score.
    idle: BTreeSet<(u32, usize)>,
    /// What the layer under way has yet to compute, and the part of that whose reads have not begun.
    requested: BTreeSet<usize>,
    unread: BTreeSet<usize>,
    /// What the next layer will probably request, likeliest first, and how many of those have
    /// been started or found in memory.
    expected: Vec<usize>,
    guessed: usize,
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
            is_wide: false,
            stats: LoadStats::default(),
        }
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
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
        !self.unread.is_empty() || self.guessed < self.expected.len()
    }

    /// Replaces whatever was requested or expected with a router's choices.
    pub fn request(&mut self, mixture: usize, rows: usize, demands: &[Demand]) {
        let earlier = self.clear_requests();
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
        for (expert, share) in self.popularity.shares(mixture).iter().enumerate() {
            for band in self.bands(mixture, expert) {
                let Some(entry) = self.entries.get_mut(&band) else { continue };
                let is_new = entry.buffer.is_none() || entry.unused_read.is_some();
                let was_idle = self.idle.remove(&(entry.score, band));
                entry.score = (share * if is_new { NEW_BAND_DISCOUNT } else { 1.0 }).to_bits();
                if was_idle {
                    self.idle.insert((entry.score, band));
                }
            }
        }
        if self.is_wide && mixture + 1 < self.plan.mixtures.len() {
            let shares = self.popularity.shares(mixture + 1).iter().enumerate();
            let likely = shares.filter(|&(_, share)| share * rows as f32 >= LIKELY_ROWS);
            self.expect(mixture + 1, &Vec::from_iter(likely.map(|(expert, _)| expert)));
        }
    }

    /// Names the experts that the next request will probably have, likeliest first.
    pub fn expect(&mut self, mixture: usize, experts: &[usize]) {
        let bands = experts.iter().flat_map(|&expert| self.bands(mixture, expert));
        // The other half of the window is for experts that were not predicted, which may be needed sooner.
        let absent =
            bands.filter(|band| !self.entries.contains_key(band) && !self.on_device.contains(band));
        let expected = absent.take(self.window / if self.is_wide { 1 } else { 2 }).collect();
        self.guessed = 0;
        for band in std::mem::replace(&mut self.expected, expected) {
            self.make_evictable(band);
        }
    }

    /// Forgets what was requested or expected, after a pass that may have ended early.
    pub fn cancel(&mut self) {
        self.clear_requests().into_iter().for_each(|band| self.make_evictable(band));
    }

    fn clear_requests(&mut self) -> Vec<usize> {
        self.unread.clear();
        self.guessed = 0;
        std::mem::take(&mut self.requested).into_iter().chain(self.expected.drain(..)).collect()
    }

    fn add_request(&mut self, band: usize) {
        self.requested.insert(band);
        match self.entries.get(&band) {
            Some(entry) => self.idle.remove(&(entry.score, band)),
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
        self.expected.retain(|&other| other != band);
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
        if self.is_ready(band) && !self.requested.contains(&band) && !self.expected.contains(&band)
        {
            self.count_as_wasted(band);
            self.idle.insert((self.entries[&band].score, band));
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
        while self.held_bytes > limit {
            let Some(victim) = self.victims(evictable).next() else { return false };
            self.evict(victim);
        }
        true
    }

    /// The bands that may be evicted, cheapest first.
    fn victims(&self, evictable: Evictable) -> impl Iterator<Item = usize> {
        let expected =
            self.expected.iter().rev().take_while(move |_| evictable >= Evictable::Expected);
        let requested =
            self.requested.iter().rev().take_while(move |_| evictable >= Evictable::Requested);
        let is_free = |band: &usize| self.is_ready(*band) && self.current != Some(*band);
        let wanted = expected.chain(requested).copied().filter(is_free);
        self.idle.iter().map(|&(_, band)| band).chain(wanted)
    }

    fn evict(&mut self, band: usize) -> Option<Buffer> {
        self.count_as_wasted(band);
        let entry = self.entries.remove(&band)?;
        self.idle.remove(&(entry.score, band));
        self.held_bytes -= footprint(entry.buffer_len);
        self.popularity.note_departure(self.owner(band).0, self.bytes(band));
        if self.requested.contains(&band) {
            self.unread.insert(band);
        }
        entry.buffer.and_then(Arc::into_inner)
    }

    fn is_ready(&self, band: usize) -> bool {
        self.entries.get(&band).is_some_and(|entry| entry.buffer.is_some())
    }

    /// The next read that a router has asked for, if there is memory for it.
    pub fn next_requested(&mut self, spare: u64) -> Option<BandRead<Buffer>> {
        match self.current.filter(|band| self.unread.contains(band)) {
            Some(awaited) => self.start(awaited, spare, Evictable::Requested),
            None => self.start(*self.unread.first()?, spare, Evictable::Expected),
        }
    }

    /// The next read of an expected band, once the requested ones are all in memory: a guess that shared
    /// the disk with them would delay them.
    pub fn next_predicted(&mut self, spare: u64) -> Option<BandRead<Buffer>> {
        while self.entries.contains_key(self.expected.get(self.guessed)?) {
            self.guessed += 1;
        }
        let buffers = self.footprints.buffers_in(self.footprints.reserved + spare);
        let has_requested = match self.is_wide {
            true => self.unread.is_empty(),
            false => self.requested.iter().all(|&band| self.is_ready(band)),
        };
        let most = if self.is_wide { buffers - buffers / 4 } else { buffers / 2 };
        if self.guessed >= most || !has_requested {
            return None;
        }
        let read = self.start(self.expected[self.guessed], spare, Evictable::Idle)?;
        self.guessed += 1;
        Some(read)
    }

    fn start(&mut self, band: usize, spare: u64, evictable: Evictable) -> Option<BandRead<Buffer>> {
        let limit = self.footprints.reserved + spare;
        let (mut buffer, mut buffer_len) = (None, self.plan.bands[band].buffer_len());
        if self.held_bytes + footprint(buffer_len) > limit {
            if self.ahead >= self.window && evictable < Evictable::Requested {
                return None;
            }
            // Fresh memory must be faulted in, which takes longer than the read.
            if let Some(victim) = self.best_fit(buffer_len).filter(|_| self.held_bytes <= limit) {
                buffer_len = self.entries[&victim].buffer_len;
                buffer = self.evict(victim);
            } else if !self.free_down_to(limit - footprint(buffer_len), evictable) {
                return None;
            }
        }
        let (mixture, expert) = self.owner(band);
        let score = (self.popularity.shares(mixture)[expert] * NEW_BAND_DISCOUNT).to_bits();
        self.entries
            .insert(band, CachedBand { buffer: None, buffer_len, unused_read: None, score });
        self.held_bytes += footprint(buffer_len);
        self.popularity.note_arrival(mixture, self.bytes(band));
        self.unread.remove(&band);
        self.ahead += 1;
        Some(BandRead { band, buffer, buffer_len })
    }

    /// Of the least popular bands, the first whose buffer is long enough and not much longer, or
    /// else the first that is long enough.
    fn best_fit(&self, buffer_len: usize) -> Option<usize> {
        let lens = self.victims(Evictable::Idle).map(|band| (band, self.entries[&band].buffer_len));
        let fitting = lens.take(VICTIMS_SEARCHED).filter(|&(_, len)| len >= buffer_len);
        fitting.min_by_key(|&(_, len)| len > buffer_len + buffer_len / 16).map(|(band, _)| band)
    }
}
