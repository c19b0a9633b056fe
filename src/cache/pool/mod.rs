//! All of a model's pages: the memory and the disk that they take, and who shares them.

mod eviction;
mod sharing;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use eviction::EvictionCosts;
pub use sharing::Sealed;

use super::catalog::{Catalog, Key};
use super::file::{Place, sweep_unfinished};
use super::kept::{self, Kept, format};
use super::open::new_block;
use super::reader::Reader;
use super::spill::Spill;
use super::{KvLayout, KvSettings};
use eviction::EvictionPolicy;
use queuellm_backend::Backend;
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::memory::{Ledger, Region, Reservation};
use queuellm_io::WeightFiles;

/// Expired files are looked for ten times in their lifetime, within these bounds.
const EXPIRY_CHECKS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(600)];

/// How much the pool holds, in blocks: one page of every layer.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    /// In memory, full, and in use.
    pub resident: usize,
    /// How many of those could leave memory.
    pub spillable: usize,
    /// In use and on the disk alone, so that every pass reads them.
    pub streamed: usize,
    /// How many more the spill file could take, once it has lost the idle ones.
    pub spill_room: usize,
}

pub struct Pool<B: Backend> {
    pub(super) backend: Rc<B>,
    pub(super) layout: KvLayout,
    pub(super) catalog: Catalog<B>,
    /// What comes before every first page. Unset if sequences do not share.
    root: Option<Key>,
    spill: Spill,
    kept: Kept,
    /// Unset without a state directory.
    expiry_check_due: Option<Instant>,
    meter: Arc<WeightFiles>,
    reader: Option<Reader<B>>,
    /// One saved page.
    staging: Region,
    /// The blocks that sequences hold open.
    open: usize,
    /// Blocks that stay promised, so that any one request can finish alone.
    floor: usize,
    sequences_made: u64,
    has_lost_pages: bool,
    /// Where the last damaged page began.
    pub(super) last_loss: String,
    has_warned_of_keeping: bool,
    policy: EvictionPolicy,
    block_memory: Reservation,
    /// For scores, and for the entries of idle pages. Requests pay for those of busy ones.
    catalog_memory: Reservation,
    /// Promised for good, and claimed while there is a reader.
    buffer_memory: Reservation,
}

impl<B: Backend> Pool<B> {
    /// `identity` names the model and the numerics. The ledger must have room for
    /// [`KvLayout::buffer_bytes`].
    pub fn new(
        backend: Rc<B>,
        layout: KvLayout,
        settings: &KvSettings,
        identity: &str,
        meter: Arc<WeightFiles>,
        ledger: &Arc<Ledger>,
    ) -> Result<Rc<RefCell<Self>>> {
        let folder = settings.state_dir.as_ref().map(|folder| folder.join("kv"));
        folder.iter().for_each(|folder| sweep_unfinished(folder));
        let quota = if folder.is_some() { settings.prefix_quota() } else { 0 };
        let (folder, direct) = (folder.unwrap_or_default(), meter.is_direct());
        let mut buffer_memory = (ledger.promise(layout.buffer_bytes()))
            .map_err(|shortfall| failed!("cannot start the KV cache: {shortfall}"))?;
        buffer_memory.claim(layout.saved_bytes as u64);
        let identity = format!("{identity} format {}", format::VERSION);
        Ok(Rc::new(RefCell::new(Self {
            backend,
            layout,
            catalog: Catalog::new(),
            root: (!settings.no_prefix_reuse).then(|| Key::root(&identity)),
            spill: Spill::new(folder.clone(), direct, layout, settings.spill_quota()),
            kept: Kept { folder, direct, layout, quota, expiry: settings.prefix_expiry() },
            expiry_check_due: settings.state_dir.as_ref().map(|_| Instant::now()),
            meter,
            reader: None,
            staging: Region::new(layout.saved_bytes)?,
            open: 0,
            floor: 0,
            sequences_made: 0,
            has_lost_pages: false,
            last_loss: String::new(),
            has_warned_of_keeping: false,
            policy: EvictionPolicy::new(ledger.limit()),
            block_memory: ledger.empty(),
            catalog_memory: ledger.empty(),
            buffer_memory,
        })))
    }

    /// Counts blocks in another ledger, before there are any.
    pub fn hold_blocks_in(&mut self, ledger: &Arc<Ledger>) {
        (self.policy, self.block_memory) = (EvictionPolicy::new(ledger.limit()), ledger.empty());
    }

    pub fn usage(&self) -> Usage {
        let census = self.catalog.census();
        let reclaimable = if self.spill.fault.is_some() { 0 } else { census.idle_spilled };
        let spill_room = self.spill.room() + reclaimable;
        Usage {
            resident: census.busy_resident,
            spillable: census.busy_resident.min(census.busy_saved + spill_room),
            streamed: census.streamed,
            spill_room,
        }
    }

    /// The memory that is promised to blocks.
    pub fn held_bytes(&self) -> u64 {
        self.block_memory.bytes()
    }

    /// What it keeps promised, whatever it is asked to give up.
    pub fn floor_bytes(&self) -> u64 {
        self.floor as u64 * self.layout.block_bytes
    }

    pub fn resident_bytes(&self) -> u64 {
        self.live_blocks() as u64 * self.layout.block_bytes
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.spill.used() as u64 * self.layout.saved_block_bytes()
    }

    /// The most that a pass reads.
    pub fn streamed_bytes(&self) -> u64 {
        self.catalog.census().streamed as u64 * self.layout.saved_block_bytes()
    }

    /// Removes expired files if that is due, and says how soon to call again.
    pub fn expire(&mut self) -> Duration {
        let [soonest, latest] = EXPIRY_CHECKS;
        let expiry = Some(self.kept.expiry).filter(|expiry| !expiry.is_zero());
        let period = expiry.map_or(latest, |expiry| (expiry / 10).clamp(soonest, latest));
        if let Some(due) = self.expiry_check_due.as_mut().filter(|due| **due <= Instant::now()) {
            *due = Instant::now() + period;
            self.kept.remove_expired();
        }
        period
    }

    /// Why spilling has stopped.
    pub fn fault(&self) -> Option<Error> {
        self.spill.fault.clone()
    }

    /// Gives the disk another chance.
    pub fn clear_fault(&mut self) {
        self.spill.fault = None;
    }

    /// Whether a busy page has turned out damaged since the last call.
    pub fn take_losses(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_pages)
    }

    /// Numbers a new sequence, and gives the key that comes before its first page.
    pub(super) fn enrol(&mut self) -> (u64, Key) {
        self.sequences_made += 1;
        let own = || Key::root(&self.sequences_made.to_string());
        (self.sequences_made, self.root.unwrap_or_else(own))
    }

    pub(super) fn lend_reader(&mut self) -> Result<Reader<B>> {
        self.buffer_memory.claim(self.layout.buffer_bytes());
        let start = || Reader::start(&*self.backend, self.layout, &self.meter);
        self.reader.take().map_or_else(start, Ok)
    }

    pub(super) fn return_reader(&mut self, reader: Reader<B>) {
        self.reader = Some(reader).filter(Reader::is_whole);
    }

    /// Stops trusting a page's copy on the disk, and with it the rest of a kept file.
    pub(super) fn condemn(&mut self, key: Key) {
        let Some(place) = self.catalog.get(key).and_then(|entry| entry.place.clone()) else {
            return;
        };
        self.has_lost_pages = true;
        self.last_loss = format!("{} at offset {}", place.file.name(), place.offset);
        if place.is_spill() {
            tracing::warn!("a spilled KV page is damaged, and will be computed again");
            return self.set_place(key, None);
        }
        kept::discard(&place.file);
        let is_beside = |other: &Place| Arc::ptr_eq(&other.file, &place.file);
        let entries = self.catalog.entries();
        let doomed = entries.filter(|(_, entry)| entry.place.as_ref().is_some_and(is_beside));
        for key in doomed.map(|(key, _)| key).collect::<Vec<_>>() {
            self.set_place(key, None);
        }
    }

    fn set_place(&mut self, key: Key, place: Option<Place>) {
        let old = self.catalog.update(key, |entry| std::mem::replace(&mut entry.place, place));
        old.iter().filter(|old| old.is_spill()).for_each(|old| self.spill.free(old));
    }

    /// A new block with what a page holds, for which there must be room. `None` if it was damaged.
    fn copy_of(&mut self, key: Key) -> Result<Option<Vec<B::Page>>> {
        let shape = self.layout.shape;
        let mut block = new_block(&*self.backend, self.layout)?;
        for (layer, page) in block.iter_mut().enumerate() {
            let entry = &self.catalog[key];
            if !entry.save(&*self.backend, shape, layer, &self.meter, &mut self.staging)? {
                self.condemn(key);
                return Ok(None);
            }
            let saved = &self.staging[..self.backend.saved_page_bytes(shape)];
            self.backend.load_page(shape, saved, page)?;
        }
        Ok(Some(block))
    }

    fn live_blocks(&self) -> usize {
        let census = self.catalog.census();
        self.open + census.busy_resident + census.idle_resident
    }
}
