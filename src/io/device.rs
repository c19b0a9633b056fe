//! Which bands stay in a device's own memory. No threads and no I/O: only the decisions.
//!
//! The dense weights go first, in the reverse of the host's residency order, so that the bands on the
//! device, those on the host and those that are streamed are each spread evenly along the pass. Experts
//! fill the rest as they are first used, and then give way to those that are clearly more popular.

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
    /// What the device takes of the host's memory budget, if it has no memory of its own.
    pub host_bytes: u64,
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
    /// In the place of a packed copy whose parts have the same lengths.
    Over(&'a Buffer),
}

/// What became of a band that was offered to a device.
#[derive(Debug, PartialEq)]
pub enum Offer {
    Declined,
    Taken { instead_of: Option<usize> },
}

/// A band that leaves the device must be read from the disk again. So another takes its place only if its
/// share of the rows is so many times as large, and larger by so many standard errors.
const LEAST_GAIN: f32 = 1.25;
const LEAST_ERRORS: f32 = 3.0;

/// The experts' popularity as it was a few passes ago.
#[derive(Default)]
struct Ranking {
    /// For each band of an expert.
    shares: Vec<f32>,
    /// How many rows they are averages of.
    rows: f32,
    /// By the lengths of their parts: resident bands and their indices, the least popular last.
    victims: FxHashMap<[usize; 3], Vec<(usize, usize)>>,
}

fn part_lens(plan: &ReadPlan, band: usize) -> [usize; 3] {
    plan.bands[band].parts().map(|part| part.len())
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
    /// In the order of their places.
    experts: Vec<ResidentBand<Buffer>>,
    expert_bytes: u64,
    ranking: Ranking,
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
            ranking: Ranking::default(),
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

    /// Takes in each expert's share of so many rows, mixture after mixture.
    pub fn rank(&mut self, plan: &ReadPlan, shares: &[f32], rows: f32) {
        let experts = plan.mixtures.iter().flat_map(|mixture| &mixture.experts).zip(shares);
        let shares = experts.flat_map(|(bands, &share)| std::iter::repeat_n(share, bands.len()));
        let (shares, first) = (Vec::from_iter(shares), plan.first_expert_band());
        let mut held = Vec::from_iter(self.experts.iter().map(|it| it.band).zip(0..));
        held.retain(|&(band, _)| band >= first);
        held.sort_by(|a, b| shares[b.0 - first].total_cmp(&shares[a.0 - first]));
        self.ranking = Ranking { shares, rows, victims: FxHashMap::default() };
        for victim in held {
            self.ranking.victims.entry(part_lens(plan, victim.0)).or_default().push(victim);
        }
    }

    /// The index of the resident band whose place this one deserves.
    fn victim_of(&mut self, plan: &ReadPlan, band: usize) -> Option<usize> {
        let Ranking { shares, rows, victims } = &mut self.ranking;
        let share = |band: usize| shares.get(band.checked_sub(plan.first_expert_band())?).copied();
        let (own, victims) = (share(band)?, victims.get_mut(&part_lens(plan, band))?);
        let has_left = |&mut (band, index): &mut (usize, usize)| {
            self.experts.get(index).is_none_or(|resident| resident.band != band)
        };
        while victims.pop_if(has_left).is_some() {}
        let &(victim, index) = victims.last()?;
        let least = share(victim)?;
        let error = ((own + least) / *rows).sqrt();
        (own > LEAST_GAIN * least && own - least > LEAST_ERRORS * error).then_some(index)
    }

    fn replace_expert(
        &mut self,
        plan: &ReadPlan,
        band: usize,
        buffer: &Buffer,
        start: usize,
    ) -> Result<Offer> {
        let Some(index) = self.victim_of(plan, band) else { return Ok(Offer::Declined) };
        let (place, all) = (&mut self.experts[index], Vec::from_iter(parts(plan, band, start)));
        let Some((copy, _)) = (self.memory.copy)(buffer, &all, Placing::Over(&place.buffer))?
        else {
            return Ok(Offer::Declined);
        };
        let victim = std::mem::replace(&mut place.band, band);
        place.buffer = Arc::new(copy);
        self.bands.remove(&victim);
        self.bands.insert(band, (Arc::clone(&place.buffer), start));
        Ok(Offer::Taken { instead_of: Some(victim) })
    }

    /// Copies a band, which lies at `start` in `buffer`, if it belongs on the device.
    pub fn offer(
        &mut self,
        plan: &ReadPlan,
        band: usize,
        buffer: &Buffer,
        start: usize,
    ) -> Result<Offer> {
        let threshold = self.thresholds.get(band).copied();
        let placing = match threshold {
            Some(threshold) if threshold > self.spare() => return Ok(Offer::Declined),
            Some(_) => Placing::Alone,
            None => Placing::Packed {
                after: self.experts.last().map(|resident_band| &*resident_band.buffer),
                free_bytes: self.expert_share().saturating_sub(self.expert_bytes),
            },
        };
        let all: Vec<_> = parts(plan, band, start).collect();
        let Some((copy, bytes)) = (self.memory.copy)(buffer, &all, placing)? else {
            if threshold.is_none() {
                return self.replace_expert(plan, band, buffer, start);
            }
            // Shrink the device's share, so that the host keeps these bands resident instead.
            let bytes =
                |&(_, band): &(u64, usize)| (self.memory.footprint)(&plan.bands[band].parts());
            self.refused_bytes += self.spare().saturating_sub(self.dense.iter().map(bytes).sum());
            return Ok(Offer::Declined);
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
        Ok(Offer::Taken { instead_of: None })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mixture;
    use queuellm_formats::{Tensor, WeightType};

    /// Two mixtures of four experts, and a device with room for four, which the first mixture has filled.
    fn filled() -> (ReadPlan, DeviceWeights<()>) {
        let mut plan = ReadPlan::new(1 << 16);
        for band in 0..8 {
            let (ty, factors) = (WeightType::F32, Default::default());
            plan.add_table(Tensor {
                file: 0,
                offset: 4096 * band,
                ty,
                rows: 4,
                cols: 256,
                factors,
            });
        }
        let mixture = |first| Mixture {
            experts: (first..first + 4).map(|band| band..band + 1).collect(),
            used: 1,
        };
        plan.mixtures = vec![mixture(0), mixture(4)];
        let memory = DeviceMemory {
            ledger: Ledger::new(4),
            host_bytes: 0,
            scratch_bytes: 0,
            footprint: |_| 1,
            copy: |_, _, placing| match placing {
                Placing::Packed { free_bytes: 0, .. } => Ok(None),
                _ => Ok(Some(((), 1))),
            },
        };
        let mut device = DeviceWeights::new(&plan, memory);
        assert_eq!(held_after_a_pass(&plan, &mut device), [0, 1, 2, 3]);
        (plan, device)
    }

    fn held_after_a_pass(plan: &ReadPlan, device: &mut DeviceWeights<()>) -> Vec<usize> {
        for band in 0..8 {
            if device.get(band).is_none() {
                device.offer(plan, band, &(), 0).unwrap();
            }
        }
        (0..8).filter(|&band| device.get(band).is_some()).collect()
    }

    const SHARES: [f32; 8] = [0.05, 0.6, 0.1, 0.25, 0.27, 0.01, 0.42, 0.3];

    #[test]
    fn popular_experts_take_the_places_of_the_first_ones_used() {
        let (plan, mut device) = filled();
        device.rank(&plan, &SHARES, 1000.0);
        // The last is too little more popular than the fourth.
        assert_eq!(held_after_a_pass(&plan, &mut device), [1, 3, 4, 6]);
        device.rank(&plan, &SHARES, 4000.0);
        assert_eq!(held_after_a_pass(&plan, &mut device), [1, 3, 4, 6]);

        let _most = device.memory.ledger.reserve(2).unwrap();
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| device.evict_one(&plan))), [3, 6]);
        assert_eq!(device.offer(&plan, 6, &(), 0), Ok(Offer::Taken { instead_of: Some(4) }));
        assert_eq!(held_after_a_pass(&plan, &mut device), [1, 6]);
        assert_eq!(device.weight_bytes, 2 * 4096);
    }

    #[test]
    fn a_few_rows_move_nothing() {
        let (plan, mut device) = filled();
        device.rank(&plan, &SHARES, 20.0);
        assert_eq!(held_after_a_pass(&plan, &mut device), [0, 1, 2, 3]);
    }
}
