//! Moves bands between the streamer and a device's memory.
//!
//! A band is made resident by the copy that a pass needed anyway. From then on the host neither reads nor holds it.

use std::ops::DerefMut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Streamer, Visit};
use crate::device::{DeviceWeights, Offer};
use crate::{DeviceMemory, HeldBand};
use queuellm_base::error::Result;
use queuellm_base::memory::SpareUser;

/// Sorting the resident experts takes as long as some layers do, so it is done once in so many passes.
const RANKING_PASSES: u64 = 16;

/// Only the thread that computes uses it. Its lock comes before the streamer's.
pub struct DeviceTier<Buffer> {
    resident: Mutex<DeviceWeights<Buffer>>,
    streamer: Weak<Streamer<Buffer>>,
    passes: AtomicU64,
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> Streamer<Buffer> {
    pub(super) fn add_tier(self: &Arc<Self>, memory: DeviceMemory<Buffer>) {
        let ledger = Arc::clone(&memory.ledger);
        let resident = Mutex::new(DeviceWeights::new(&self.plan, memory));
        let tier = DeviceTier { resident, streamer: Arc::downgrade(self), passes: 0.into() };
        let tier = self.tier.get_or_init(|| Arc::new(tier));
        ledger.lend_spare_to(Arc::downgrade(tier) as _);
        tier.fit_spare();
    }

    /// Call it before each pass.
    pub(super) fn rank_device_experts(&self) {
        let Some(tier) = self.tier.get() else { return };
        let passes = tier.passes.fetch_add(1, Relaxed);
        if !passes.is_power_of_two() && !passes.is_multiple_of(RANKING_PASSES) {
            return;
        }
        let popularity = self.state.lock().experts.lasting_shares();
        if let Some((shares, rows)) = popularity {
            tier.resident.lock().rank(&self.plan, &shares, rows);
        }
    }

    /// The weights that a device holds now.
    pub(super) fn device_bytes(&self) -> u64 {
        self.tier.get().map_or(0, |tier| tier.resident.lock().weight_bytes)
    }

    /// What a pass would read of the dense weights with no spare host memory, once the device has its share.
    pub fn host_cycle_bytes(&self) -> u64 {
        // Nothing tells the tier when the device's spare memory grows.
        self.tier.get().iter().for_each(|tier| tier.fit_spare());
        self.plan.cycle_bytes().saturating_sub(self.state.lock().weight_cache.offloaded_bytes)
    }

    pub(super) fn on_device(&self, band: usize) -> Option<(Arc<Buffer>, usize)> {
        self.tier.get()?.resident.lock().get(band)
    }

    pub(super) fn visit_through(
        &self,
        band: usize,
        visit: &mut Visit<'_, Buffer>,
        held: Option<&mut Option<HeldBand<Buffer>>>,
    ) -> Result<()> {
        let Some(tier) = self.tier.get() else { return self.visit_on_host(band, visit, held) };
        if let Some((buffer, start)) = self.on_device(band) {
            self.state.lock().stats.count(self.plan.bands[band].bytes(), None);
            return visit(&buffer, start);
        }
        let mut copied = None;
        let mut copy_or_visit = |buffer: &Buffer, start| {
            let mut resident = tier.resident.lock();
            if let Offer::Taken { instead_of } = resident.offer(&self.plan, band, buffer, start)? {
                copied = resident.get(band).zip(Some(instead_of));
                return Ok(());
            }
            drop(resident);
            visit(buffer, start)
        };
        self.visit_on_host(band, &mut copy_or_visit, held)?;
        let Some(((buffer, start), displaced)) = copied else { return Ok(()) };
        // Before the visit, whose allocations may evict the band again.
        let mut state = self.state.lock();
        displaced.into_iter().for_each(|band| state.experts.return_from_device(band));
        if band >= self.plan.first_expert_band() {
            state.experts.move_to_device(band)
        } else {
            state.weight_cache.move_to_device(band)
        }
        self.submit_reads(&mut state);
        drop(state);
        visit(&buffer, start)
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> SpareUser for DeviceTier<Buffer> {
    fn fit_spare(&self) {
        let Some(streamer) = self.streamer.upgrade() else { return };
        let mut resident = self.resident.lock();
        while let Some(band) = resident.evict_one(&streamer.plan) {
            let mut state = streamer.state.lock();
            match band < streamer.plan.cycle {
                true => state.weight_cache.return_from_device(band),
                false => state.experts.return_from_device(band),
            }
        }
        let mut state = streamer.state.lock();
        state.weight_cache.offloaded_bytes = resident.offloaded_bytes();
        streamer.submit_reads(&mut state);
    }
}
