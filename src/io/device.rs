//! Which bands stay in a device's own memory. No threads and no I/O: only the decisions.
//!
//! The dense weights go first, in the reverse of the host's residency order, so that the bands on the
//! device, those on the host and those that are streamed are each spread evenly along the pass. Experts
//! fill the rest as they are first used.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::ReadPlan;
use super::weight_cache::residency_order;
use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, Region};

/// The memory of a backend that has its own.
pub struct DeviceMemory<Buffer> {
    /// What the backend allocates, it reserves here. Resident weights borrow the rest.
    pub ledger: Arc<Ledger>,
    /// The most that the backend's own temporary buffers take.
    pub scratch_bytes: u64,
    /// What a copy of some parts takes, with [`Placing::Alone`].
    pub footprint: fn(&[Range<usize>]) -> u64,
    pub copy: CopyToDevice<Buffer>,
}

/// Copies ascending parts of a buffer to the device. The copy stands for the buffer in products with
/// those parts. It comes with the bytes that it took; there is none if the device is full.
pub type CopyToDevice<Buffer> =
    fn(&Buffer, &[Range<usize>], Placing<'_, Buffer>) -> Result<Option<(Buffer, u64)>>;

pub enum Placing<'a, Buffer> {
    Alone,
    /// Right after another such copy, which must outlive it, or else at the start of a new allocation
    /// of at most `free_bytes`. Small copies waste less memory this way.
    Packed {
        after: Option<&'a Buffer>,
        free_bytes: u64,
    },
}

struct ResidentBand<Buffer> {
    band: usize,
    bytes: u64,
    buffer: Arc<Buffer>,
}

pub struct DeviceWeights<Buffer> {
    memory: DeviceMemory<Buffer>,
    /// For each band of the cycle, the spare memory at which it is resident.
    thresholds: Vec<u64>,
    /// The thresholds in ascending order, each with the host memory that the bands so far would take.
    offloaded: Vec<(u64, u64)>,
    /// Each resident band's buffer, and its start there.
    bands: FxHashMap<usize, (Arc<Buffer>, usize)>,
    dense: BTreeSet<(u64, usize)>,
    /// In the order in which they were copied.
    experts: Vec<ResidentBand<Buffer>>,
    expert_bytes: u64,
    /// Spare memory that the device turned out not to have.
    refused_bytes: u64,
    /// The weights that it holds.
    pub weight_bytes: u64,
}

fn parts(plan: &ReadPlan, band: usize, start: usize) -> impl Iterator<Item = Range<usize>> {
    plan.bands[band].parts().into_iter().map(move |part| start + part.start..start + part.end)
}

impl<Buffer> DeviceWeights<Buffer> {
    pub fn new(plan: &ReadPlan, memory: DeviceMemory<Buffer>) -> Self {
        let (mut thresholds, mut totals) = (vec![0; plan.cycle], (0, 0));
        let offloaded = residency_order(plan.cycle).into_iter().rev().map(|band| {
            totals.0 += (memory.footprint)(&plan.bands[band].parts());
            totals.1 += Region::footprint(plan.bands[band].buffer_len());
            thresholds[band] = totals.0;
            totals
        });
        Self {
            offloaded: offloaded.collect(),
            thresholds,
            memory,
            bands: FxHashMap::default(),
            dense: BTreeSet::new(),
            experts: Vec::new(),
            expert_bytes: 0,
            refused_bytes: 0,
            weight_bytes: 0,
        }
    }

    fn spare(&self) -> u64 {
        self.memory.ledger.spare().saturating_sub(self.refused_bytes)
    }

    /// The host memory that the dense bands on the device, and those bound for it, no longer need.
    pub fn offloaded_bytes(&self) -> u64 {
        let spare = self.spare();
        let count = self.offloaded.partition_point(|&(threshold, _)| threshold <= spare);
        self.offloaded[..count].last().map_or(0, |&(_, bytes)| bytes)
    }

    pub fn get(&self, band: usize) -> Option<(Arc<Buffer>, usize)> {
        self.bands.get(&band).cloned()
    }

    /// What experts may hold.
    fn expert_share(&self) -> u64 {
        self.spare().saturating_sub(self.offloaded.last().map_or(0, |&(all, _)| all))
    }

    /// Copies a band, which lies at `start` in `buffer`, if it belongs on the device.
    pub fn offer(
        &mut self,
        plan: &ReadPlan,
        band: usize,
        buffer: &Buffer,
        start: usize,
    ) -> Result<bool> {
        let threshold = self.thresholds.get(band).copied();
        let placing = match threshold {
            Some(threshold) if threshold > self.spare() => return Ok(false),
            Some(_) => Placing::Alone,
            None => Placing::Packed {
                after: self.experts.last().map(|resident_band| &*resident_band.buffer),
                free_bytes: self.expert_share().saturating_sub(self.expert_bytes),
            },
        };
        let all: Vec<_> = parts(plan, band, start).collect();
        let Some((copy, bytes)) = (self.memory.copy)(buffer, &all, placing)? else {
            // Shrink the device's share, so that the host keeps these bands resident instead.
            if threshold.is_some() {
                let bytes =
                    |&(_, band): &(u64, usize)| (self.memory.footprint)(&plan.bands[band].parts());
                self.refused_bytes +=
                    self.spare().saturating_sub(self.dense.iter().map(bytes).sum());
            }
            return Ok(false);
        };
        let buffer = Arc::new(copy);
        self.bands.insert(band, (Arc::clone(&buffer), start));
        self.weight_bytes += plan.bands[band].bytes() as u64;
        match threshold {
            Some(threshold) => drop(self.dense.insert((threshold, band))),
            None => {
                self.expert_bytes += bytes;
                self.experts.push(ResidentBand { band, bytes, buffer });
            }
        }
        Ok(true)
    }

    /// Drops a resident band that the spare memory no longer covers, and says which band it held.
    pub fn evict_one(&mut self, plan: &ReadPlan) -> Option<usize> {
        let band = if self.expert_bytes > self.expert_share() {
            let ResidentBand { band, bytes, .. } = self.experts.pop()?;
            self.expert_bytes -= bytes;
            band
        } else {
            self.dense.last().filter(|&&(threshold, _)| threshold > self.spare())?;
            self.dense.pop_last()?.1
        };
        self.bands.remove(&band);
        self.weight_bytes -= plan.bands[band].bytes() as u64;
        Some(band)
    }
}
