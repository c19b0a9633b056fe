//! All of a model's blocks: the memory and the disk that they take, and who shares them.

mod eviction;
mod sharing;
mod storing;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use eviction::EvictionCosts;
pub use sharing::{Afterwards, Held, Reach};

use super::block_table::{BlockEntry, BlockId, BlockTable};
use super::file::{DiskLocation, sweep_unfinished};
use super::index::{Key, PrefixIndex};
use super::prefix_store::{self, PrefixStore, format};
use super::reader::Reader;
use super::sectors::SectorLayout;
use super::spill::Spill;
use super::{KvLayout, KvSettings};
use eviction::EvictionPolicy;
use queuellm_backend::Backend;
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::memory::{Ledger, Region, Reservation};
use queuellm_io::WeightFiles;

/// Expired files are looked for ten times in their lifetime, within these bounds.
const EXPIRY_CHECKS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(600)];

/// How much the pool's sealed blocks take, in bytes of memory.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// In memory, and in use.
    pub resident: u64,
    /// How much of that could leave memory.
    pub spillable: u64,
    /// On the disk alone, though every pass reads it.
    pub streamed: u64,
    /// How much more the spill quota could take, once it has lost the idle blocks.
    pub spill_capacity: u64,
}

pub struct Pool<B: Backend> {
    pub(super) backend: Rc<B>,
    pub(super) layout: KvLayout,
    pub(super) index: PrefixIndex,
    pub(super) blocks: BlockTable<B>,
    /// What comes before every first page. Unset if sequences do not share.
    root: Option<Key>,
    has_one_request: bool,
    spill: Spill,
    store: PrefixStore,
    /// Unset without a state directory.
    expiry_check_due: Option<Instant>,
    meter: Arc<WeightFiles>,
    reader: Option<Reader<B>>,
    /// One saved page.
    staging: Region,
    /// What sequences hold open.
    open_bytes: u64,
    /// Stays promised, so that any one request can finish alone.
    floor_bytes: u64,
    sequences_made: u64,
    has_lost_pages: bool,
    /// Where the last damaged page began.
    pub(super) last_loss: String,
    has_warned_of_storing: bool,
    policy: EvictionPolicy,
    block_memory: Reservation,
    /// For scores, and for the entries of idle pages. Requests pay for those of busy ones.
    index_memory: Reservation,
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
        let spill_folder = settings.spill_folder();
        let others = spill_folder.iter().filter(|_| spill_folder != folder);
        folder.iter().chain(others).for_each(|folder| sweep_unfinished(folder));
        let spill_folder = spill_folder.unwrap_or_default();
        let quota = if folder.is_some() { settings.prefix_quota() } else { 0 };
        let (folder, direct) = (folder.unwrap_or_default(), meter.is_direct());
        let mut buffer_memory = (ledger.promise(layout.buffer_bytes()))
            .map_err(|shortfall| failed!("cannot start the KV cache: {shortfall}"))?;
        buffer_memory.claim(layout.staging_bytes() as u64);
        let identity = format!("{identity} format {}", format::VERSION);
        Ok(Rc::new(RefCell::new(Self {
            backend,
            index: PrefixIndex::default(),
            blocks: BlockTable::new(layout.clone()),
            root: (!settings.no_prefix_reuse).then(|| Key::root(&identity)),
            has_one_request: settings.has_one_request,
            spill: Spill::new(&spill_folder, direct, &layout, settings.spill_quota()),
            store: PrefixStore::new(
                (folder, direct),
                layout.clone(),
                (quota, settings.prefix_expiry()),
                ledger,
            ),
            expiry_check_due: settings.state_dir.as_ref().map(|_| Instant::now()),
            meter,
            reader: None,
            staging: Region::new(layout.staging_bytes())?,
            layout,
            open_bytes: 0,
            floor_bytes: 0,
            sequences_made: 0,
            has_lost_pages: false,
            last_loss: String::new(),
            has_warned_of_storing: false,
            policy: EvictionPolicy::new(ledger.limit()),
            block_memory: ledger.empty(),
            index_memory: ledger.empty(),
            buffer_memory,
        })))
    }

    /// Counts blocks in another ledger, before there are any.
    pub fn hold_blocks_in(&mut self, ledger: &Arc<Ledger>) {
        (self.policy, self.block_memory) = (EvictionPolicy::new(ledger.limit()), ledger.empty());
    }

    pub fn usage(&self) -> Usage {
        let totals = self.blocks.totals();
        let spill_capacity = self.layout.freed_by_spilling(self.free_spill_bytes());
        Usage {
            resident: totals.busy_resident,
            spillable: totals.busy_resident.min(totals.busy_saved.saturating_add(spill_capacity)),
            streamed: totals.streamed,
            spill_capacity,
        }
    }

    /// The memory that is promised to blocks.
    pub fn held_bytes(&self) -> u64 {
        self.block_memory.bytes()
    }

    /// What it keeps promised, whatever it is asked to give up.
    pub fn floor_bytes(&self) -> u64 {
        self.floor_bytes
    }

    pub fn resident_bytes(&self) -> u64 {
        let totals = self.blocks.totals();
        self.open_bytes + totals.busy_resident + totals.idle_resident
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.spill.used_bytes()
    }

    /// The most that a pass reads.
    pub fn streamed_bytes(&self) -> u64 {
        self.blocks.totals().streamed_on_disk
    }

    /// Removes expired files if that is due, and says how soon to call again.
    pub fn expire(&mut self) -> Duration {
        let [soonest, latest] = EXPIRY_CHECKS;
        let expiry = Some(self.store.expiry).filter(|expiry| !expiry.is_zero());
        let period = expiry.map_or(latest, |expiry| (expiry / 10).clamp(soonest, latest));
        if let Some(due) = self.expiry_check_due.as_mut().filter(|due| **due <= Instant::now()) {
            *due = Instant::now() + period;
            self.store.remove_expired();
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
        let start = || Reader::start(&*self.backend, &self.layout, &self.meter);
        self.reader.take().map_or_else(start, Ok)
    }

    pub(super) fn return_reader(&mut self, reader: Reader<B>) {
        self.reader = Some(reader).filter(Reader::is_whole);
    }

    /// Changes an entry, and forgets it if that leaves it idle and nowhere.
    fn update<T>(&mut self, id: BlockId, change: impl FnOnce(&mut BlockEntry<B>) -> T) -> T {
        let mut entry = self.blocks.take(id);
        let outcome = change(&mut entry);
        if entry.users == 0 && entry.is_lost() {
            self.index.remove_block(id.key);
        } else {
            self.blocks.insert(id, entry);
        }
        outcome
    }

    /// Stops trusting a block's copy on the disk, and with it the rest of a stored prefix's file.
    pub(super) fn condemn(&mut self, id: BlockId) {
        let Some(location) = self.blocks.get(id).and_then(|entry| entry.location.clone()) else {
            return;
        };
        self.has_lost_pages = true;
        self.last_loss = format!("{} at offset {}", location.file.name(), location.offset);
        if location.is_spill() {
            tracing::warn!("a spilled KV page is damaged, and will be computed again");
            return self.set_location(id, None);
        }
        prefix_store::discard(&location.file);
        let is_beside = |other: &DiskLocation| Arc::ptr_eq(&other.file, &location.file);
        let entries = self.blocks.entries();
        let doomed = entries.filter(|(_, entry)| entry.location.as_ref().is_some_and(is_beside));
        for id in doomed.map(|(id, _)| id).collect::<Vec<_>>() {
            self.set_location(id, None);
        }
    }

    fn set_location(&mut self, id: BlockId, location: Option<DiskLocation>) {
        let old = self.update(id, |entry| std::mem::replace(&mut entry.location, location));
        old.iter().filter(|old| old.is_spill()).for_each(|old| self.spill.free(id.group, old));
    }

    /// New pages with what a block holds, whose memory must be counted. `None` if it was damaged.
    fn copy_of(&mut self, id: BlockId) -> Result<Option<Vec<B::Page>>> {
        let group = self.layout.groups()[id.group];
        let mut pages = self.backend.new_pages(group.spec, group.layers)?;
        for (layer, page) in pages.iter_mut().enumerate() {
            let (entry, buffer) = (&self.blocks[id], &mut self.staging[..group.saved_bytes]);
            if let Some(block) = &entry.block {
                self.backend.copy_page(&block[layer], page);
            } else if entry.save(&*self.backend, &group, layer, &self.meter, buffer)? {
                group
                    .spec
                    .entries()
                    .into_iter()
                    .for_each(|it| SectorLayout::of(it).close_up(buffer));
                self.backend
                    .load_page(&buffer[..self.backend.saved_page_bytes(group.spec)], page)?;
            } else {
                self.condemn(id);
                return Ok(None);
            }
        }
        Ok(Some(pages))
    }
}
