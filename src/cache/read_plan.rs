//! Makes the reads that bring a pass its spilled pages, ahead of the layers that need them.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::block_table::BlockId;
use super::reader::{Reader, Sector};
use super::sealed_pages::{GroupPlan, KvRead, Place, SealedPages};
use super::sectors::SECTOR_BYTES;
use super::{Block, KvCache, KvLayout, Pool};
use queuellm_backend::Backend;
use queuellm_base::error::Result;

/// What reading pages has taken.
#[derive(Debug, Clone, Copy, Default)]
pub struct ReadStats {
    pub bytes: u64,
    pub stall: Duration,
}

pub struct KvReadPlan<B: Backend> {
    pool: Rc<RefCell<Pool<B>>>,
    layout: KvLayout,
    groups: Vec<GroupPlan<B>>,
    reader: Option<Reader<B>>,
    /// The cache of the next read to submit, and how many of that cache's are submitted.
    submitted: (usize, usize),
    /// The cache before which it stops reading ahead.
    end_cache: usize,
    stats: ReadStats,
}

impl<B: Backend> KvReadPlan<B> {
    /// Starts reading for a pass that goes on from `layer`.
    pub fn begin<'a>(
        pool: &Rc<RefCell<Pool<B>>>,
        caches: impl Iterator<Item = &'a KvCache<B>>,
        layer: usize,
    ) -> Result<Self> {
        let mut read_plan = Self::new(pool, caches);
        read_plan.start(layer..usize::MAX).map(|()| read_plan)
    }

    /// One that reads nothing until it is started.
    pub fn new<'a>(
        pool: &Rc<RefCell<Pool<B>>>,
        caches: impl Iterator<Item = &'a KvCache<B>>,
    ) -> Self {
        let (shared, caches) = (pool.borrow(), Vec::from_iter(caches));
        let layout = shared.layout.clone();
        let groups =
            (0..layout.groups().len()).map(|group| GroupPlan::new(&shared, group, &caches));
        let (pool, groups, stats) = (Rc::clone(pool), groups.collect(), ReadStats::default());
        Self { pool, layout, groups, reader: None, submitted: (0, 0), end_cache: 0, stats }
    }

    /// Takes the pool's reader, if it has use for it, until [`KvReadPlan::stop`].
    pub(crate) fn start(&mut self, layers: Range<usize>) -> Result<()> {
        if self.groups.iter().flat_map(|group| &group.sequences).any(SealedPages::is_streamed) {
            self.reader = Some(self.pool.borrow_mut().lend_reader()?);
        }
        self.submitted = (self.layout.first_cache(layers.start), 0);
        self.end_cache = self.layout.first_cache(layers.end);
        self.submit_more();
        Ok(())
    }

    pub(crate) fn stop(&mut self) {
        if let Some(mut reader) = self.reader.take() {
            reader.drain();
            self.pool.borrow_mut().return_reader(reader);
        }
    }

    pub fn take_stats(&mut self) -> ReadStats {
        std::mem::take(&mut self.stats)
    }

    /// Those that each layer of the group makes.
    pub(crate) fn reads(&self, group: usize) -> &[KvRead] {
        &self.groups[group].reads
    }

    pub(crate) fn resident(&self, group: usize, sequence: usize, page: usize) -> Option<&Block<B>> {
        match self.groups[group].sequences[sequence].place(page) {
            Place::Resident(block) => Some(block),
            Place::Read(_) => None,
        }
    }

    pub(crate) fn sealed(&self, group: usize) -> &[SealedPages<B>] {
        &self.groups[group].sequences
    }

    /// Waits for a read's pages. The pass goes on over damaged ones, and their users are rewound.
    pub(crate) fn receive(&mut self, group: usize, index: usize) -> Result<B::Buffer> {
        let began = Instant::now();
        let fetched = self.reader().shards.receive()?;
        let KvRead { pages, keys, .. } = &self.groups[group].reads[index];
        self.stats.stall += began.elapsed();
        self.stats.bytes += (pages.len() * self.layout.groups()[group].saved_bytes) as u64;
        for ((position, _), &key) in pages.iter().zip(keys) {
            if fetched.damaged.contains(position) {
                self.pool.borrow_mut().condemn(BlockId { key, group });
            }
        }
        Ok(fetched.buffer)
    }

    pub(crate) fn recycle(&mut self, buffer: B::Buffer) {
        self.reader().shards.recycle(buffer);
        self.submit_more();
    }

    /// Whether any of a sequence's pages in the group is not in memory.
    pub(crate) fn is_streamed(&self, group: usize, sequence: usize) -> bool {
        self.groups[group].sequences[sequence].is_streamed()
    }

    /// Starts to read sectors of one cache of a sequence, each given as its page and its index in that.
    pub(crate) fn order_sectors(
        &mut self,
        (group, layer): (usize, usize),
        sequence: usize,
        sectors: &[(usize, usize)],
    ) {
        let (pool, sealed) = (self.pool.borrow(), &self.groups[group].sequences[sequence]);
        let per_page = self.layout.groups()[group].saved_bytes / SECTOR_BYTES;
        let located = sectors.iter().map(|&(page, index)| {
            // A page that this pass has found damaged is not read again. Its rows are void.
            let location =
                pool.blocks[BlockId { key: sealed.key(page), group }].location.as_ref()?;
            Some(Sector {
                file: location.file.clone(),
                offset: location.offset_of(layer) + (index * SECTOR_BYTES) as u64,
                checksum: location.checksums[layer * per_page + index],
            })
        });
        let located = Vec::from_iter(located);
        drop(pool);
        assert!(self.reader().sectors.order_sectors(located), "every buffer for sectors is in use");
    }

    /// Waits for the oldest read of sectors, which were these.
    pub(crate) fn receive_sectors(
        &mut self,
        group: usize,
        sequence: usize,
        sectors: &[(usize, usize)],
    ) -> Result<B::Buffer> {
        let began = Instant::now();
        let fetched = self.reader().sectors.receive()?;
        self.stats.stall += began.elapsed();
        self.stats.bytes += (sectors.len() * SECTOR_BYTES) as u64;
        let sealed = &self.groups[group].sequences[sequence];
        for &index in &fetched.damaged {
            self.pool.borrow_mut().condemn(BlockId { key: sealed.key(sectors[index].0), group });
        }
        Ok(fetched.buffer)
    }

    pub(crate) fn recycle_sectors(&mut self, buffer: B::Buffer) {
        self.reader().sectors.recycle(buffer);
    }

    fn reader(&mut self) -> &mut Reader<B> {
        self.reader.as_mut().expect("reads have a reader")
    }

    fn submit_more(&mut self) {
        let (Some(reader), (cache, count)) = (&mut self.reader, &mut self.submitted) else {
            return;
        };
        while *cache < self.end_cache
            && let Some(&(group, in_group)) = self.layout.caches().get(*cache)
        {
            let page_bytes = self.layout.groups()[group].saved_bytes;
            match self.groups[group].reads.get(*count) {
                None => (*cache, *count) = (*cache + 1, 0),
                Some(read) if reader.shards.order_shard(&read.pages, in_group, page_bytes) => {
                    *count += 1
                }
                Some(_) => break,
            }
        }
    }
}

impl<B: Backend> Drop for KvReadPlan<B> {
    fn drop(&mut self) {
        self.stop();
    }
}
