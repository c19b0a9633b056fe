//! A pass's view of the sealed pages: which are in memory, and the reads that bring the rest.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::catalog::{Catalog, Key};
use super::reader::{Reader, Shard};
use super::{Attending, Block, KvCache, KvLayout, Pool};
use queuellm_backend::{AttentionShape, Backend, Segment};
use queuellm_base::error::Result;

/// One read in every layer of some window, and the sequences that share it.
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

pub struct KvReadPlan<B: Backend> {
    pool: Rc<RefCell<Pool<B>>>,
    layout: KvLayout,
    /// For each sequence, its sealed pages, where they are in memory.
    pub(crate) held: Vec<Vec<Option<Block<B>>>>,
    /// For each window that a layer has, its reads in the order of their pages.
    pub(crate) kv_reads: Vec<KvRead>,
    /// Which of those each layer makes.
    layers: Vec<Range<usize>>,
    reader: Option<Reader<B>>,
    /// The layer of the next read to order, and how many of that layer's are ordered.
    ordered: (usize, usize),
    stats: ReadStats,
}

impl<B: Backend> KvReadPlan<B> {
    /// Starts reading for a pass that goes on from `layer`. There is a shape for every layer.
    pub fn begin<'a>(
        pool: &Rc<RefCell<Pool<B>>>,
        shapes: &[AttentionShape],
        sequences: impl Iterator<Item = (&'a Segment, &'a KvCache<B>)>,
        layer: usize,
    ) -> Result<Self> {
        let mut shared = pool.borrow_mut();
        let (layout, catalog) = (shared.layout, &shared.catalog);
        let sequences: Vec<_> = sequences.collect();
        let blocks = |(_, cache): &(_, &KvCache<B>)| -> Vec<_> {
            cache.sealed.iter().map(|&key| catalog[key].block.clone()).collect()
        };
        let held: Vec<_> = sequences.iter().map(blocks).collect();
        let (mut kv_reads, mut by_window) = (Vec::new(), BTreeMap::new());
        let layers = shapes.iter().map(|&AttentionShape { window, .. }| {
            let plan = || {
                let first = kv_reads.len();
                kv_reads.extend(Self::plan(layout, catalog, window, &sequences, &held));
                first..kv_reads.len()
            };
            by_window.entry(window).or_insert_with(plan).clone()
        });
        let layers = layers.collect();
        let reader = (!kv_reads.is_empty()).then(|| shared.lend_reader()).transpose()?;
        let (pool, ordered, stats) = (Rc::clone(pool), (layer, 0), ReadStats::default());
        let mut read_plan = Self { pool, layout, held, kv_reads, layers, reader, ordered, stats };
        read_plan.order_more();
        Ok(read_plan)
    }

    /// The reads that a layer with this window needs.
    fn plan(
        layout: KvLayout,
        catalog: &Catalog<B>,
        window: Option<usize>,
        sequences: &[(&Segment, &KvCache<B>)],
        held: &[Vec<Option<Block<B>>>],
    ) -> Vec<KvRead> {
        let (size, mut kv_reads) = (layout.shard_pages(), BTreeMap::new());
        for (sequence, ((segment, cache), blocks)) in sequences.iter().zip(held).enumerate() {
            let seen = segment.pages_seen(window).start..blocks.len();
            let streamed: Vec<_> = seen.filter(|&page| blocks[page].is_none()).collect();
            for pages in streamed.chunk_by(|a, b| a / size == b / size) {
                let keys: Vec<_> = pages.iter().map(|&page| cache.sealed[page]).collect();
                // A key stands for all the pages before it too.
                let kv_read =
                    kv_reads.entry((pages[0], keys[keys.len() - 1])).or_insert_with(|| {
                        // A page that this pass has found damaged is not read again. Its rows are void.
                        let placed = pages.iter().zip(keys).filter_map(|(page, key)| {
                            Some(((page % size, catalog[key].place.clone()?), key))
                        });
                        let end = (pages[0] / size + 1) * size;
                        let (pages, keys): (Vec<_>, _) = placed.unzip();
                        KvRead { end, sequences: Vec::new(), pages: pages.into(), keys }
                    });
                kv_read.sequences.push(sequence);
            }
        }
        kv_reads.into_values().collect()
    }

    pub(crate) fn reads_of(&self, layer: usize) -> Range<usize> {
        self.layers[layer].clone()
    }

    /// The next layer's caches. The sequences are those that the plan began with.
    pub fn layer<'a>(
        &'a mut self,
        backend: &'a B,
        layer: usize,
        sequences: impl Iterator<Item = (&'a Segment, &'a mut KvCache<B>)>,
    ) -> Attending<'a, B> {
        let open = sequences.map(|(segment, cache)| (segment, &mut cache.open));
        Attending::new(backend, self.layout, layer, open).after(self)
    }

    pub fn take_stats(&mut self) -> ReadStats {
        std::mem::take(&mut self.stats)
    }

    /// Waits for a read's pages. The pass goes on over damaged ones, and their users are rewound.
    pub(crate) fn receive(&mut self, kv_read: usize) -> Result<B::Buffer> {
        let began = Instant::now();
        let fetched = self.reader.as_mut().expect("reads have a reader").receive()?;
        let KvRead { pages, keys, .. } = &self.kv_reads[kv_read];
        self.stats.stall += began.elapsed();
        self.stats.bytes += (pages.len() * self.layout.saved_bytes) as u64;
        for ((position, _), &key) in pages.iter().zip(keys) {
            if fetched.damaged.contains(position) {
                self.pool.borrow_mut().condemn(key);
            }
        }
        Ok(fetched.buffer)
    }

    pub(crate) fn recycle(&mut self, buffer: B::Buffer) {
        self.reader.as_mut().expect("reads have a reader").recycle(buffer);
        self.order_more();
    }

    fn order_more(&mut self) {
        let (Some(reader), (layer, count)) = (&mut self.reader, &mut self.ordered) else { return };
        while let Some(kv_reads) = self.layers.get(*layer) {
            match self.kv_reads[kv_reads.clone()].get(*count) {
                None => (*layer, *count) = (*layer + 1, 0),
                Some(kv_read) if reader.order(&kv_read.pages, *layer) => *count += 1,
                Some(_) => break,
            }
        }
    }
}

impl<B: Backend> Drop for KvReadPlan<B> {
    fn drop(&mut self) {
        if let Some(mut reader) = self.reader.take() {
            reader.drain();
            self.pool.borrow_mut().return_reader(reader);
        }
    }
}
