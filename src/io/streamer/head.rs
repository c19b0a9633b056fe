//! The weights of a draft head. They have a streamer of their own, which exists only while the head
//! is in use, and shares the spare memory with the model's. The embedding and the output matrix are
//! the model's, and come from its streamer.

use std::ops::{DerefMut, Range};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Reading, State, Streamer, Visit, most_reads};
use crate::experts::ExpertCache;
use crate::memory_split::MemorySplit;
use crate::weight_cache::{Slot, WeightCache, ring_limit};
use crate::{Allocator, BandSource, Demand, Forecast, Matrix, ReadPlan, WeightFiles};
use queuellm_base::error::Result;
use queuellm_base::memory::SpareUser;

/// A head is one layer, so a few bands of read-ahead keep the disk busy.
const READ_AHEAD_BANDS: u64 = 5;

/// Whom a streamer shares the spare memory with.
pub(super) enum Sharing<Buffer> {
    Alone,
    WithHead(MemorySplit, Weak<Streamer<Buffer>>),
    WithModel(MemorySplit),
}

impl<Buffer> Sharing<Buffer> {
    pub(super) fn own_part(&self, own: MemorySplit, spare: u64) -> u64 {
        match *self {
            Self::Alone => spare,
            Self::WithHead(head, _) => spare - own.lent_to(head, spare),
            Self::WithModel(model) => model.lent_to(own, spare),
        }
    }
}

/// Which of a head's bands are its own, and which of the model's the others are.
#[derive(Clone)]
pub struct HeadPlan {
    pub own: Arc<ReadPlan>,
    /// The borrowed bands as the head numbers them, and each one's number in the model.
    borrowed: Range<usize>,
    in_model: Vec<usize>,
    /// The output matrix, as the model numbers it.
    output: Range<usize>,
}

impl HeadPlan {
    /// `whole` is the plan of the head as a model of its own. Each pair is a matrix of that plan, and
    /// the same matrix in the model's.
    pub fn new(whole: &ReadPlan, output: [Matrix; 2], embedding: [Matrix; 2]) -> Self {
        let borrowed = output[0].band_ids().start..whole.first_expert_band();
        let table =
            embedding[1].band_ids().filter(|_| embedding[0].band_ids().start >= whole.cycle);
        let in_model = Vec::from_iter(output[1].band_ids().chain(table));
        assert_eq!(in_model.len(), borrowed.len(), "a head ends with the model's output matrix");
        let mut own = whole.clone();
        own.bands.drain(borrowed.clone());
        own.cycle = borrowed.start;
        for bands in own.mixtures.iter_mut().flat_map(|mixture| &mut mixture.experts) {
            *bands = bands.start - borrowed.len()..bands.end - borrowed.len();
        }
        Self { own: Arc::new(own), borrowed, in_model, output: output[1].band_ids() }
    }

    fn read_ahead(&self) -> Option<u64> {
        Some(READ_AHEAD_BANDS * self.own.buffer_len() as u64)
    }

    fn split(&self) -> MemorySplit {
        MemorySplit::new(&self.own, ring_limit(&self.own, self.read_ahead()))
    }
}

/// The source of a head's bands, numbered as in its whole plan.
pub struct HeadBands<Buffer> {
    plan: HeadPlan,
    own: Arc<Streamer<Buffer>>,
    model: Arc<Streamer<Buffer>>,
}

impl<Buffer> Clone for HeadBands<Buffer> {
    fn clone(&self) -> Self {
        Self { plan: self.plan.clone(), own: self.own.clone(), model: self.model.clone() }
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> Streamer<Buffer> {
    /// Starts streaming a head beside this model, until [`HeadBands::close`]. The caller has reserved
    /// [`Streamer::reserved_bytes`] for the head's own plan.
    pub fn start_head(
        self: &Arc<Self>,
        plan: &HeadPlan,
        files: Arc<WeightFiles>,
        allocator: Allocator<Buffer>,
    ) -> Result<HeadBands<Buffer>> {
        let reading = Reading {
            read_ahead: plan.read_ahead(),
            most_reads: most_reads(&plan.own),
            is_checked: self.checksums.is_some(),
        };
        let own = Self::new(plan.own.clone(), files, self.ledger.clone(), allocator, reading)?;
        own.state.lock().sharing = Sharing::WithModel(self.split);
        self.state.lock().sharing = Sharing::WithHead(own.split, Arc::downgrade(&own));
        self.fit_spare();
        Ok(HeadBands { plan: plan.clone(), own, model: Arc::clone(self) })
    }

    /// What the head's own weights would be like once they are warm.
    pub fn forecast_head<'a>(&self, plan: &'a HeadPlan) -> Forecast<'a> {
        let spare = self.split.lent_to(plan.split(), self.ledger.spare());
        Forecast::new(&plan.own, spare, plan.read_ahead(), false)
    }

    /// What a head would have to read of the output matrix.
    pub fn absent_output_bytes(&self, plan: &HeadPlan) -> u64 {
        let on_host =
            Vec::from_iter(plan.output.clone().filter(|&it| self.on_device(it).is_none()));
        let slots = &self.state.lock().weight_cache.slots;
        let absent = on_host.into_iter().filter(|&band| matches!(slots[band], Slot::Absent));
        absent.map(|band| self.plan.bands[band].bytes() as u64).sum()
    }

    pub(super) fn head(&self) -> Option<Arc<Self>> {
        match &self.state.lock().sharing {
            Sharing::WithHead(_, head) => head.upgrade(),
            _ => None,
        }
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> HeadBands<Buffer> {
    /// Returns how long compute has waited since the last call. The bytes that were read meanwhile
    /// count for the model's next pass, and that wait does not.
    pub fn take_stall(&self) -> Duration {
        let stats = self.own.take_stats().join(self.model.take_stats());
        self.model.state.lock().stats.read_bytes = stats.read_bytes;
        stats.stall
    }

    /// Points both streamers at their starts, after a step that ended early.
    pub fn rewind(&self) {
        self.own.rewind();
        self.model.rewind();
    }

    /// The spare memory that the head's weights hold.
    pub fn resident_bytes(&self) -> u64 {
        self.own.resident_bytes()
    }

    /// Waits for the reads under way, frees every buffer, and gives the spare memory back to the model.
    pub fn close(&self) {
        let mut state = self.own.state.lock();
        // Without its threads it starts no read, but those that are queued still need them.
        if let Some(_threads) = state.threads.take() {
            self.own.progress.notify_all();
            self.own.prefault_wanted.notify_all();
            let is_busy = |it: &mut State<_>| it.reads > 0 || it.experts.is_prefaulting();
            self.own.progress.wait_while(&mut state, is_busy);
            state.weight_cache = WeightCache::new(&self.own.plan, 0);
            state.experts = ExpertCache::new(Arc::clone(&self.own.plan), 0);
        }
        drop(state);
        self.model.state.lock().sharing = Sharing::Alone;
    }

    fn locate(&self, band: usize) -> (&Arc<Streamer<Buffer>>, usize) {
        let HeadPlan { borrowed, in_model, .. } = &self.plan;
        match band.checked_sub(borrowed.start).map(|index| in_model.get(index)) {
            None => (&self.own, band),
            Some(Some(&band)) => (&self.model, band),
            Some(None) => (&self.own, band - borrowed.len()),
        }
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> BandSource<Buffer>
    for HeadBands<Buffer>
{
    fn visit(&self, band: usize, visit: &mut Visit<'_, Buffer>) -> Result<()> {
        let (streamer, band) = self.locate(band);
        streamer.visit(band, visit)
    }

    fn peek(&self, band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let (streamer, band) = self.locate(band);
        streamer.peek(band, bytes, visit)
    }

    fn visit_if_loaded(&self, band: usize, visit: &mut Visit<'_, Buffer>) -> Result<bool> {
        let (streamer, band) = self.locate(band);
        streamer.visit_if_loaded(band, visit)
    }

    fn request_experts(&self, mixture: usize, rows: usize, demands: &[Demand]) {
        self.own.request_experts(mixture, rows, demands);
    }

    fn has_expert(&self, mixture: usize, expert: usize) -> bool {
        self.own.has_expert(mixture, expert)
    }
}
