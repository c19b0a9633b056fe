//! Moves bands between the streamer and a device's pins.
//!
//! A band is pinned by the copy that a pass needed anyway. From then on the host neither reads nor holds it.

use std::ops::DerefMut;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Streamer, Visit};
use crate::DeviceMemory;
use crate::device::DevicePins;
use queuellm_base::error::Result;
use queuellm_base::memory::SpareUser;

/// Only the thread that computes uses it. Its lock comes before the streamer's.
pub struct Tier<Buffer> {
    pins: Mutex<DevicePins<Buffer>>,
    streamer: Weak<Streamer<Buffer>>,
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> Streamer<Buffer> {
    pub(super) fn add_tier(self: &Arc<Self>, memory: DeviceMemory<Buffer>) {
        let ledger = Arc::clone(&memory.ledger);
        let pins = Mutex::new(DevicePins::new(&self.plan, memory));
        let tier =
            self.tier.get_or_init(|| Arc::new(Tier { pins, streamer: Arc::downgrade(self) }));
        ledger.lend_spare_to(Arc::downgrade(tier) as _);
        tier.fit_spare();
    }

    /// The weights that a device holds now.
    pub(super) fn device_bytes(&self) -> u64 {
        self.tier.get().map_or(0, |tier| tier.pins.lock().weight_bytes)
    }

    /// What a pass would read of the trunk with no spare host memory, once the device has its share.
    pub fn host_cycle_bytes(&self) -> u64 {
        // Nothing tells the tier when the device's spare memory grows.
        self.tier.get().iter().for_each(|tier| tier.fit_spare());
        self.plan.cycle_bytes().saturating_sub(self.state.lock().shelf.relief_bytes)
    }

    pub(super) fn on_device(&self, band: usize) -> Option<(Arc<Buffer>, usize)> {
        self.tier.get()?.pins.lock().get(band)
    }

    pub(super) fn visit_through(
        &self,
        tier: &Tier<Buffer>,
        band: usize,
        visit: &mut Visit<'_, Buffer>,
    ) -> Result<()> {
        if let Some((buffer, start)) = self.on_device(band) {
            self.state.lock().supply.count(self.plan.bands[band].bytes(), None);
            return visit(&buffer, start);
        }
        let mut pinned = None;
        self.visit_on_host(band, &mut |buffer, start| {
            let mut pins = tier.pins.lock();
            if pins.offer(&self.plan, band, buffer, start)? {
                pinned = pins.get(band);
                return Ok(());
            }
            drop(pins);
            visit(buffer, start)
        })?;
        let Some((buffer, start)) = pinned else { return Ok(()) };
        // Before the visit, whose allocations may evict the pin again.
        let mut state = self.state.lock();
        if band >= self.plan.first_expert_band() {
            state.experts.send_away(band)
        } else {
            state.shelf.send_away(band)
        }
        drop(state);
        self.wanted.notify_one();
        visit(&buffer, start)
    }
}

impl<Buffer: Send + Sync> SpareUser for Tier<Buffer> {
    fn fit_spare(&self) {
        let Some(streamer) = self.streamer.upgrade() else { return };
        let mut pins = self.pins.lock();
        while let Some(band) = pins.evict_one(&streamer.plan) {
            let mut state = streamer.state.lock();
            match band < streamer.plan.cycle {
                true => state.shelf.take_back(band),
                false => state.experts.take_back(band),
            }
            streamer.wanted.notify_one();
        }
        let relief = pins.relief_bytes();
        if std::mem::replace(&mut streamer.state.lock().shelf.relief_bytes, relief) != relief {
            streamer.wanted.notify_one();
        }
    }
}
