//! Which of the dense bands are in memory, and which to read next. No threads and no I/O.
//!
//! A band is either resident, in a buffer of its own, or in one of the ring's buffers. A cyclic scan
//! defeats LRU, so resident weights are a fixed subset, and a ring buffer is taken from the band that is needed
//! furthest in the future: normally the one just used.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::ReadPlan;
use queuellm_base::error::Error;
use queuellm_base::memory::Region;

/// Ring buffers that the budget always has: one being computed and two being read.
pub const RESERVED_RING: usize = 3;
pub const DEFAULT_RING: usize = 12;
const LARGEST_RING: usize = 1024;
/// How many later shards are searched for one whose disk has nothing to do.
const SHARDS_SEARCHED: usize = 16;

/// How many buffers the ring may have, given the most bytes to hold ahead of compute.
pub fn ring_limit(plan: &ReadPlan, read_ahead: Option<u64>) -> usize {
    read_ahead.map_or(DEFAULT_RING, |bytes| {
        (bytes / plan.buffer_len() as u64).min(LARGEST_RING as u64) as usize + 1
    })
}

/// The spare memory that a full ring takes.
pub fn extra_ring_bytes(plan: &ReadPlan, ring_limit: usize) -> u64 {
    ring_limit.saturating_sub(RESERVED_RING) as u64 * Region::footprint(plan.buffer_len())
}

/// The bands of a cycle, by multiples of the golden ratio. Every stretch of this order is spread evenly
/// along the pass, so the disk has work to do while resident bands are computed.
pub fn residency_order(cycle: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..cycle).collect();
    order.sort_by_key(|&band| (band as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    order
}

pub enum Slot<Buffer> {
    Absent,
    Reading,
    /// `unused_read` is when it was read, until its first use.
    Ready {
        buffer: Arc<Buffer>,
        unused_read: Option<Range<Instant>>,
    },
    Failed(Error),
}

/// A read that a cache has decided on.
pub struct BandRead<Buffer> {
    pub band: usize,
    /// A buffer to refill. Without one, allocate `buffer_len` bytes.
    pub buffer: Option<Buffer>,
    pub buffer_len: usize,
}

pub struct WeightCache<Buffer> {
    pub slots: Vec<Slot<Buffer>>,
    /// The band that compute is using, or will use next.
    pub cursor: usize,
    pub in_use: bool,
    /// A band that compute is using ahead of its turn.
    pub used_out_of_turn: Option<usize>,
    /// See [`ReadPlan::disk_changes`].
    pub disk_changes: Vec<usize>,
    /// The host memory that is saved by the bands that a device holds, or is going to hold.
    pub offloaded_bytes: u64,
    /// Bands that a device holds, which are not read.
    on_device: BTreeSet<usize>,
    /// The spare memory at which the whole cycle is resident.
    cycle_threshold: u64,
    cycle: usize,
    buffer_lens: Vec<usize>,
    absent: BTreeSet<usize>,
    /// The spare memory at which each band becomes resident.
    thresholds: Vec<u64>,
    /// Resident bands, by threshold.
    resident: BTreeSet<(u64, usize)>,
    resident_bytes: u64,
    /// The bands that hold ring buffers.
    ring: Vec<usize>,
    ring_limit: usize,
    ring_buffer_len: usize,
}

impl<Buffer> WeightCache<Buffer> {
    pub fn new(plan: &ReadPlan, ring_limit: usize) -> Self {
        let dense = &plan.bands[..plan.first_expert_band()];
        let buffer_lens: Vec<_> = dense.iter().map(|band| band.buffer_len()).collect();
        let order =
            [residency_order(plan.cycle), (plan.cycle..buffer_lens.len()).collect()].concat();
        let mut thresholds = vec![0; order.len()];
        let ring_buffer_len = plan.buffer_len();
        let mut total = extra_ring_bytes(plan, ring_limit);
        for band in order {
            total += Region::footprint(buffer_lens[band]);
            thresholds[band] = total;
        }
        Self {
            slots: buffer_lens.iter().map(|_| Slot::Absent).collect(),
            cursor: 0,
            in_use: false,
            used_out_of_turn: None,
            disk_changes: Vec::new(),
            offloaded_bytes: 0,
            on_device: BTreeSet::new(),
            cycle_threshold: thresholds[..plan.cycle].iter().copied().max().unwrap_or(0),
            cycle: plan.cycle,
            absent: (0..buffer_lens.len()).collect(),
            buffer_lens,
            thresholds,
            resident: BTreeSet::new(),
            resident_bytes: 0,
            ring: Vec::new(),
            ring_limit,
            ring_buffer_len,
        }
    }

    pub fn resident_bytes(&self) -> u64 {
        self.resident_bytes
    }

    /// Memory held beyond the reserved part of the ring.
    pub fn borrowed_bytes(&self) -> u64 {
        let extra_buffers = self.ring.len().saturating_sub(RESERVED_RING) as u64;
        self.resident_bytes + extra_buffers * Region::footprint(self.ring_buffer_len)
    }

    pub fn has_absent(&self) -> bool {
        !self.absent.is_empty()
    }

    /// Picks the next read that there is memory for, and whose disk `can_take` it, and marks its band
    /// as being read.
    pub fn next_read(
        &mut self,
        spare: u64,
        can_take: impl Fn(usize) -> bool,
    ) -> Option<BandRead<Buffer>> {
        let ahead = self.absent.range(self.cursor..self.cycle);
        let read = match ahead.chain(self.absent.range(..self.cursor)).next() {
            Some(&band) if can_take(band) => {
                self.make_resident(band, spare).or_else(|| self.put_in_ring(band, spare))
            }
            Some(&band) => self.in_later_shard(band, spare, can_take),
            None => {
                let table_band = self.absent.first().copied().filter(|&band| can_take(band))?;
                self.make_resident(table_band, spare)
            }
        }?;
        self.absent.remove(&read.band);
        self.slots[read.band] = Slot::Reading;
        Some(read)
    }

    /// A read for another disk than that of the `next` band, which is busy.
    fn in_later_shard(
        &mut self,
        next: usize,
        spare: u64,
        can_take: impl Fn(usize) -> bool,
    ) -> Option<BandRead<Buffer>> {
        let (before, after) =
            self.disk_changes.split_at(self.disk_changes.partition_point(|&band| band <= next));
        let wrapped = self.disk_changes.first().map(|_| &0);
        let starts = after.iter().chain(wrapped).chain(before).take(SHARDS_SEARCHED);
        let mut firsts = starts.filter_map(|&start| self.absent.range(start..self.cycle).next());
        let band = *firsts.find(|&&band| can_take(band))?;

        // The disk that compute waits for keeps a usual ring, or it would take these buffers back.
        let is_unused = |band: &&usize| match self.slots[**band] {
            Slot::Ready { ref unused_read, .. } => unused_read.is_some(),
            _ => true,
        };
        let free = spare.saturating_sub(self.borrowed_bytes());
        let buffers = self.ring.len() + (free / Region::footprint(self.ring_buffer_len)) as usize;
        let is_allowed = self.ring.iter().filter(is_unused).count() + DEFAULT_RING
            <= buffers.min(self.ring_limit);
        self.make_resident(band, spare)
            .or_else(|| is_allowed.then(|| self.put_in_ring(band, spare))?)
    }

    fn make_resident(&mut self, band: usize, spare: u64) -> Option<BandRead<Buffer>> {
        let (threshold, buffer_len) = (self.thresholds[band], self.buffer_lens[band]);
        let bytes = Region::footprint(buffer_len);
        let is_due = match band < self.cycle {
            true => threshold <= spare.min(self.cycle_threshold - self.offloaded_bytes),
            false => threshold - self.offloaded_bytes <= spare,
        };
        (is_due && self.borrowed_bytes() + bytes <= spare).then(|| {
            self.resident.insert((threshold, band));
            self.resident_bytes += bytes;
            BandRead { band, buffer: None, buffer_len }
        })
    }

    fn put_in_ring(&mut self, band: usize, spare: u64) -> Option<BandRead<Buffer>> {
        let buffer_len = self.ring_buffer_len;
        let affordable = self.ring.len() < RESERVED_RING
            || self.borrowed_bytes() + Region::footprint(buffer_len) <= spare;
        let buffer = if self.ring.len() < self.ring_limit && affordable {
            None
        } else {
            let victim = self.furthest_in_ring()?;
            if self.distance(victim) < self.distance(band) {
                return None;
            }
            self.evict(victim)
        };
        self.ring.push(band);
        Some(BandRead { band, buffer, buffer_len })
    }

    /// Frees resident weights, and then ring buffers, down to `spare`. False if some are busy and must be awaited.
    pub fn shrink_to(&mut self, spare: u64) -> bool {
        while self.borrowed_bytes() > spare {
            let resident_band =
                self.resident.iter().rev().map(|&(_, band)| band).find(|&band| self.is_idle(band));
            let extra = || self.furthest_in_ring().filter(|_| self.ring.len() > RESERVED_RING);
            let Some(victim) = resident_band.or_else(extra) else { return false };
            self.evict(victim);
        }
        true
    }

    /// Makes a band absent, and returns its buffer.
    pub fn evict(&mut self, band: usize) -> Option<Buffer> {
        self.ring.retain(|&holder| holder != band);
        if self.resident.remove(&(self.thresholds[band], band)) {
            self.resident_bytes -= Region::footprint(self.buffer_lens[band]);
        }
        if !self.on_device.contains(&band) {
            self.absent.insert(band);
        }
        match std::mem::replace(&mut self.slots[band], Slot::Absent) {
            Slot::Ready { buffer, .. } => Arc::into_inner(buffer),
            _ => None,
        }
    }

    /// Stops reading a band that a device has taken. A ring buffer stays, to be refilled.
    pub fn move_to_device(&mut self, band: usize) {
        self.on_device.insert(band);
        self.absent.remove(&band);
        if !self.ring.contains(&band) && !matches!(self.slots[band], Slot::Reading) {
            self.evict(band);
        }
    }

    pub fn return_from_device(&mut self, band: usize) {
        if self.on_device.remove(&band) && matches!(self.slots[band], Slot::Absent) {
            self.absent.insert(band);
        }
    }

    fn furthest_in_ring(&self) -> Option<usize> {
        let idle = self.ring.iter().copied().filter(|&band| self.is_idle(band));
        idle.max_by_key(|&band| self.distance(band))
    }

    fn is_idle(&self, band: usize) -> bool {
        let in_use = self.in_use && band == self.cursor || self.used_out_of_turn == Some(band);
        !(in_use || matches!(self.slots[band], Slot::Reading))
    }

    /// How many bands come before this one is needed.
    fn distance(&self, band: usize) -> usize {
        match self.on_device.contains(&band) {
            true => self.cycle,
            false => (band + self.cycle - self.cursor) % self.cycle,
        }
    }
}

#[test]
fn shards_on_two_disks_are_read_at_once() {
    const SHARD: usize = 80;
    let (mut plan, ty) = (ReadPlan::new(1 << 16), queuellm_formats::WeightType::F32);
    for file in 0..4 {
        let (rows, factors) = (64 * SHARD, Default::default());
        plan.add(queuellm_formats::Tensor { file, offset: 0, ty, rows, cols: 256, factors });
    }
    // In each step a disk reads one band, and compute uses all that it can.
    let steps_of_three_passes = |disk_changes: Vec<usize>| {
        let (ring, disk) = (DEFAULT_RING + SHARD / 2, |band: usize| band / SHARD % 2);
        let mut cache = WeightCache { disk_changes, ..WeightCache::new(&plan, ring) };
        let (mut steps, mut reads, mut used) = (0, 0, 0);
        while used < 3 * plan.cycle {
            let (mut reading, spare) = ([None; 2], extra_ring_bytes(&plan, ring));
            while let Some(read) = cache.next_read(spare, |band| reading[disk(band)].is_none()) {
                reading[disk(read.band)] = Some(read.band);
            }
            for band in reading.into_iter().flatten() {
                let unused_read = Some(Instant::now()..Instant::now());
                (cache.slots[band], reads) =
                    (Slot::Ready { buffer: ().into(), unused_read }, reads + 1);
            }
            while let Slot::Ready { unused_read, .. } = &mut cache.slots[cache.cursor] {
                (*unused_read, used) = (None, used + 1);
                cache.cursor = used % plan.cycle;
            }
            steps += 1;
        }
        assert!(reads <= used + ring, "{reads} reads for {used} bands");
        steps
    };
    assert!(steps_of_three_passes(Vec::new()) > 10 * SHARD);
    let steps = steps_of_three_passes(plan.disk_changes(|file| file % 2));
    assert!(steps < 7 * SHARD, "{steps}");
}
