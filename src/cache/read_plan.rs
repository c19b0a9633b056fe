//! A pass's view of the sealed pages: which are in memory, and the reads that bring the rest.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::block_table::BlockId;
use super::index::Key;
use super::reader::{Reader, Sector, Shard};
use super::sectors::SECTOR_BYTES;
use super::{Block, KvCache, KvLayout, Pool};
use queuellm_backend::Backend;
use queuellm_base::error::Result;

/// One read in every layer of a group, and the sequences that share it.
pub(crate) struct KvRead {
    /// The page after its shard.
    pub end: usize,
    pub sequences: Vec<usize>,
    pages: Shard,
    keys: Vec<Key>,
}

/// What reading pages has taken.
#[derive(Debug, Clone, Copy, Default)]
pub struct ReadStats {
    pub bytes: u64,
    pub stall: Duration,
}

/// A sequence's sealed pages from `first` on, where they are in memory.
struct SealedPages<B: Backend> {
    first: usize,
    blocks: Vec<Option<Block<B>>>,
    /// Only for entries, whose reads are not planned.
    keys: Vec<Key>,
}

impl<B: Backend> SealedPages<B> {
    fn is_streamed(&self) -> bool {
        self.blocks.iter().any(Option::is_none)
    }
}

struct GroupPlan<B: Backend> {
    sequences: Vec<SealedPages<B>>,
    /// In the order of their pages.
    reads: Vec<KvRead>,
}

impl<B: Backend> GroupPlan<B> {
    fn new(pool: &Pool<B>, group: usize, caches: &[&KvCache<B>]) -> Self {
        let (sizes, entry) =
            (&pool.layout.groups()[group], |key| &pool.blocks[BlockId { key, group }]);
        let (size, mut reads, mut sequences) = (sizes.shard_pages(), BTreeMap::new(), Vec::new());
        for (sequence, cache) in caches.iter().enumerate() {
            let seen = sizes.sealed_pages(cache.len());
            let keys = &cache.sealed[seen.clone()];
            let blocks = Vec::from_iter(keys.iter().map(|&key| entry(key).block.clone()));
            if sizes.spec.entries().is_some() {
                sequences.push(SealedPages { first: seen.start, blocks, keys: keys.to_vec() });
                continue;
            }
            let streamed = seen.clone().filter(|page| blocks[page - seen.start].is_none());
            for pages in Vec::from_iter(streamed).chunk_by(|a, b| a / size == b / size) {
                let keys: Vec<_> = pages.iter().map(|&page| cache.sealed[page]).collect();
                // A key stands for all the pages before it too.
                let read = reads.entry((pages[0], keys[keys.len() - 1])).or_insert_with(|| {
                    // A page that this pass has found damaged is not read again. Its rows are void.
                    let located = pages.iter().zip(keys).filter_map(|(page, key)| {
                        Some(((page % size, entry(key).location.clone()?), key))
                    });
                    let end = (pages[0] / size + 1) * size;
                    let (pages, keys): (Vec<_>, _) = located.unzip();
                    KvRead { end, sequences: Vec::new(), pages: pages.into(), keys }
                });
                read.sequences.push(sequence);
            }
            sequences.push(SealedPages { first: seen.start, blocks, keys: Vec::new() });
        }
        Self { sequences, reads: reads.into_values().collect() }
    }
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
        let SealedPages { first, blocks, .. } = &self.groups[group].sequences[sequence];
        blocks[page - first].as_ref()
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
        let (pool, SealedPages { first, keys, .. }) =
            (self.pool.borrow(), &self.groups[group].sequences[sequence]);
        let per_page = self.layout.groups()[group].saved_bytes / SECTOR_BYTES;
        let located = sectors.iter().map(|&(page, index)| {
            // A page that this pass has found damaged is not read again. Its rows are void.
            let location =
                pool.blocks[BlockId { key: keys[page - first], group }].location.as_ref()?;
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
        let SealedPages { first, keys, .. } = &self.groups[group].sequences[sequence];
        for &index in &fetched.damaged {
            self.pool.borrow_mut().condemn(BlockId { key: keys[sectors[index].0 - first], group });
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
