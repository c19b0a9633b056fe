//! A pass's view of the sealed pages: which are in memory, and the reads that bring the rest.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::catalog::Key;
use super::reader::{Reader, Shard};
use super::{Attending, KvCache, KvLayout, Pool, Stack};
use queuellm_backend::{Backend, Segment};
use queuellm_base::error::Result;

/// One read in every layer, and the sequences that share it.
pub(crate) struct Visit {
    /// The page after its shard.
    pub end: usize,
    pub sequences: Vec<usize>,
    pages: Shard,
    keys: Vec<Key>,
}

/// What reading pages has taken.
#[derive(Debug, Clone, Copy, Default)]
pub struct Effort {
    pub bytes: u64,
    pub stall: Duration,
}

pub struct Sweep<B: Backend> {
    pool: Rc<RefCell<Pool<B>>>,
    layout: KvLayout,
    /// For each sequence, its sealed pages, where they are in memory.
    pub(crate) held: Vec<Vec<Option<Stack<B>>>>,
    /// In the order of their pages.
    pub(crate) visits: Vec<Visit>,
    reader: Option<Reader<B>>,
    /// Counts the visits of all layers, up to the next one to order.
    ordered: usize,
    effort: Effort,
}

impl<B: Backend> Sweep<B> {
    /// Starts reading for a pass that goes on from `layer`.
    pub fn begin<'a>(
        pool: &Rc<RefCell<Pool<B>>>,
        sequences: impl Iterator<Item = (&'a Segment, &'a KvCache<B>)>,
        layer: usize,
    ) -> Result<Self> {
        let mut shared = pool.borrow_mut();
        let (layout, catalog) = (shared.layout, &shared.catalog);
        let (mut held, mut visits) = (Vec::new(), BTreeMap::new());
        for (sequence, (segment, cache)) in sequences.enumerate() {
            let stacks: Vec<_> =
                cache.sealed.iter().map(|&key| catalog[key].stack.clone()).collect();
            let seen = segment.pages_seen(layout.shape.window).start..stacks.len();
            let streamed: Vec<_> = seen.filter(|&page| stacks[page].is_none()).collect();
            let size = layout.shard_pages();
            for pages in streamed.chunk_by(|a, b| a / size == b / size) {
                let keys: Vec<_> = pages.iter().map(|&page| cache.sealed[page]).collect();
                // A key stands for all the pages before it too.
                let visit = visits.entry((pages[0], keys[keys.len() - 1])).or_insert_with(|| {
                    // A page that this pass has found damaged is not read again. Its rows are void.
                    let placed = pages.iter().zip(keys).filter_map(|(page, key)| {
                        Some(((page % size, catalog[key].place.clone()?), key))
                    });
                    let end = (pages[0] / size + 1) * size;
                    let (pages, keys): (Vec<_>, _) = placed.unzip();
                    Visit { end, sequences: Vec::new(), pages: pages.into(), keys }
                });
                visit.sequences.push(sequence);
            }
            held.push(stacks);
        }
        let reader = (!visits.is_empty()).then(|| shared.lend_reader()).transpose()?;
        let (ordered, visits) = (layer * visits.len(), visits.into_values().collect());
        let (pool, effort) = (Rc::clone(pool), Effort::default());
        let mut sweep = Self { pool, layout, held, visits, reader, ordered, effort };
        sweep.order_more();
        Ok(sweep)
    }

    /// The next layer's caches. The sequences are those that the sweep began with.
    pub fn layer<'a>(
        &'a mut self,
        backend: &'a B,
        layer: usize,
        sequences: impl Iterator<Item = (&'a Segment, &'a mut KvCache<B>)>,
    ) -> Attending<'a, B> {
        let open = sequences.map(|(segment, cache)| (segment, &mut cache.open));
        Attending::new(backend, self.layout, layer, open).after(self)
    }

    pub fn take_effort(&mut self) -> Effort {
        std::mem::take(&mut self.effort)
    }

    /// Waits for a visit's pages. The pass goes on over damaged ones, and their users are rewound.
    pub(crate) fn receive(&mut self, visit: usize) -> Result<B::Buffer> {
        let began = Instant::now();
        let fetched = self.reader.as_mut().expect("visits have a reader").receive()?;
        let Visit { pages, keys, .. } = &self.visits[visit];
        self.effort.stall += began.elapsed();
        self.effort.bytes += (pages.len() * self.layout.saved_bytes) as u64;
        for ((position, _), &key) in pages.iter().zip(keys) {
            if fetched.damaged.contains(position) {
                self.pool.borrow_mut().condemn(key);
            }
        }
        Ok(fetched.buffer)
    }

    pub(crate) fn recycle(&mut self, buffer: B::Buffer) {
        self.reader.as_mut().expect("visits have a reader").recycle(buffer);
        self.order_more();
    }

    fn order_more(&mut self) {
        let (Some(reader), count) = (&mut self.reader, self.visits.len()) else { return };
        while self.ordered < self.layout.layers * count
            && reader.order(&self.visits[self.ordered % count].pages, self.ordered / count)
        {
            self.ordered += 1;
        }
    }
}

impl<B: Backend> Drop for Sweep<B> {
    fn drop(&mut self) {
        if let Some(mut reader) = self.reader.take() {
            reader.drain();
            self.pool.borrow_mut().return_reader(reader);
        }
    }
}
