//! Pages of KV and of recurrent state, cut from large buffers.
//!
//! A launch can be given few buffers, so a *chunk* holds many slabs of one kind. Metal keeps all of a
//! buffer in memory, so slabs move to fill gaps, and a kind never has more than a chunk's worth of them.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut, Range, RangeInclusive};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::memory::{Memory, View};
use super::queue::Progress;
use crate::CacheSpec;
use queuellm_base::error::Result;

/// A chunk should have so many slabs, or more if they are small.
const WANTED_SLABS: RangeInclusive<usize> = 64..=1024;
const WANTED_BYTES: usize = 4 << 20;

pub struct Page {
    slab: Arc<Slab>,
    index: usize,
}

struct Slab {
    pool: Pool,
    id: usize,
}

#[derive(Clone)]
pub struct Pool(Arc<Mutex<Chunks>>);

/// Where every slab is. None moves while this is borrowed.
pub struct Chunks {
    progress: Arc<Progress>,
    /// What kinds that are yet to come may leave in gaps.
    slack_bytes: usize,
    kinds: Table<Kind>,
    chunks: Table<Chunk>,
    slabs: Table<Place>,
}

struct Kind {
    spec: CacheSpec,
    pages: usize,
    page_bytes: usize,
    /// Also the slabs in a chunk, so that a slab which comes and goes does not take a chunk with it.
    most_gaps: usize,
    slabs: usize,
    gaps: Vec<Place>,
}

impl Kind {
    fn per_chunk(&self) -> usize {
        self.most_gaps.max(1)
    }

    fn slab_bytes(&self) -> usize {
        self.pages * self.page_bytes
    }
}

struct Chunk {
    kind: usize,
    memory: Memory,
    slabs: Vec<Option<usize>>,
    /// The slots from this one on have never been used.
    fresh: usize,
}

#[derive(Clone, Copy)]
struct Place {
    chunk: usize,
    slot: usize,
}

impl Pool {
    /// All gaps together take at most `slack_bytes`.
    pub fn new(progress: &Arc<Progress>, slack_bytes: usize) -> Self {
        let (progress, (kinds, chunks, slabs)) = (Arc::clone(progress), Default::default());
        Self(Arc::new(Mutex::new(Chunks { progress, slack_bytes, kinds, chunks, slabs })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Chunks> {
        self.0.lock()
    }

    /// A slab of zeroed pages.
    pub fn pages(&self, spec: CacheSpec, pages: usize, page_bytes: usize) -> Result<Vec<Page>> {
        let id = self.lock().allocate(spec, pages, page_bytes)?;
        let slab = Arc::new(Slab { pool: self.clone(), id });
        Ok(Vec::from_iter((0..pages).map(|index| Page { slab: Arc::clone(&slab), index })))
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.pool.lock().free(self.id);
    }
}

impl Chunks {
    pub fn view(&self, page: &Page) -> View<'_> {
        let (chunk, bytes) = self.locate(page);
        self.chunks[chunk].memory.all().part(bytes)
    }

    /// A page, once the GPU has finished with it.
    pub fn bytes(&mut self, page: &Page) -> &mut [u8] {
        let (chunk, bytes) = self.locate(page);
        &mut self.chunks[chunk].memory.bytes()[bytes]
    }

    fn locate(&self, page: &Page) -> (usize, Range<usize>) {
        let Place { chunk, slot } = self.slabs[page.slab.id];
        let kind = &self.kinds[self.chunks[chunk].kind];
        let start = slot * kind.slab_bytes() + page.index * kind.page_bytes;
        (chunk, start..start + kind.page_bytes)
    }

    fn allocate(&mut self, spec: CacheSpec, pages: usize, page_bytes: usize) -> Result<usize> {
        let (len, is_own) = (pages * page_bytes, |it: &Kind| (it.spec, it.pages) == (spec, pages));
        let known = self.kinds.items.iter().position(|kind| kind.as_ref().is_some_and(is_own));
        let index = known.unwrap_or_else(|| {
            let wanted =
                (WANTED_BYTES / len.max(1)).clamp(*WANTED_SLABS.start(), *WANTED_SLABS.end());
            // Half of what is left, so that there is some for every kind.
            let most_gaps = wanted.min(self.slack_bytes / 2 / len.max(1));
            self.slack_bytes -= most_gaps * len;
            self.kinds.add(Kind { spec, pages, page_bytes, most_gaps, slabs: 0, gaps: Vec::new() })
        });
        let per_chunk = self.kinds[index].per_chunk();
        if self.kinds[index].gaps.is_empty() {
            let memory = Memory::new(per_chunk * len, &self.progress);
            let memory = memory.inspect_err(|_| self.forget_if_unused(index))?;
            let slabs = vec![None; per_chunk];
            let chunk = self.chunks.add(Chunk { kind: index, memory, slabs, fresh: 0 });
            self.kinds[index].gaps.extend((0..per_chunk).rev().map(|slot| Place { chunk, slot }));
        }
        self.kinds[index].slabs += 1;
        let place = self.kinds[index].gaps.pop().expect("a chunk has a slot");
        let id = self.slabs.add(place);
        let chunk = self.occupy(place, id);
        if let Some(chunk) = chunk {
            chunk.bytes()[place.slot * len..][..len].fill(0);
        }
        Ok(id)
    }

    /// Returns the chunk's memory if the slot has been used before.
    fn occupy(&mut self, place: Place, slab: usize) -> Option<&mut Memory> {
        self.slabs[slab] = place;
        let chunk = &mut self.chunks[place.chunk];
        chunk.slabs[place.slot] = Some(slab);
        let fresh = chunk.fresh;
        chunk.fresh = fresh.max(place.slot + 1);
        (place.slot < fresh).then_some(&mut chunk.memory)
    }

    fn free(&mut self, slab: usize) {
        let place = self.slabs.remove(slab);
        self.chunks[place.chunk].slabs[place.slot] = None;
        let index = self.chunks[place.chunk].kind;
        let kind = &mut self.kinds[index];
        kind.slabs -= 1;
        kind.gaps.push(place);
        let most_gaps = if kind.slabs == 0 { 0 } else { kind.most_gaps };
        while self.kinds[index].gaps.len() > most_gaps {
            self.free_a_chunk(index);
        }
        self.forget_if_unused(index);
    }

    /// There are a chunk's worth of gaps, so the other chunks have room for the emptiest one's slabs.
    fn free_a_chunk(&mut self, kind: usize) {
        let (mut gaps, len) =
            (std::mem::take(&mut self.kinds[kind].gaps), self.kinds[kind].slab_bytes());
        gaps.sort_unstable_by_key(|gap| Reverse((gap.chunk, gap.slot)));
        let emptiest = gaps.chunk_by(|a, b| a.chunk == b.chunk).max_by_key(|gaps| gaps.len());
        let emptiest = emptiest.expect("there is a gap")[0].chunk;
        gaps.retain(|gap| gap.chunk != emptiest);
        let Chunk { mut memory, slabs, .. } = self.chunks.remove(emptiest);
        for (slot, slab) in slabs.into_iter().enumerate().filter_map(|(at, slab)| Some((at, slab?)))
        {
            let to = gaps.pop().expect("there is room");
            self.occupy(to, slab);
            let to = &mut self.chunks[to.chunk].memory.bytes()[to.slot * len..][..len];
            to.copy_from_slice(&memory.bytes()[slot * len..][..len]);
        }
        self.kinds[kind].gaps = gaps;
    }

    fn forget_if_unused(&mut self, kind: usize) {
        if self.kinds[kind].slabs == 0 {
            let kind = self.kinds.remove(kind);
            self.slack_bytes += kind.most_gaps * kind.slab_bytes();
        }
    }

    /// The size of each chunk.
    #[cfg(test)]
    pub fn sizes(&self) -> Vec<usize> {
        self.chunks.items.iter().flatten().map(|chunk| chunk.memory.all().len).collect()
    }
}

/// Items that keep their index until they are removed.
struct Table<T> {
    items: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { items: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Table<T> {
    fn add(&mut self, item: T) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.items.push(None);
            self.items.len() - 1
        });
        self.items[index] = Some(item);
        index
    }

    fn remove(&mut self, index: usize) -> T {
        self.vacant.push(index);
        self.items[index].take().expect("an item is removed once")
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        self.items[index].as_ref().expect("the item is there")
    }
}

impl<T> IndexMut<usize> for Table<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.items[index].as_mut().expect("the item is there")
    }
}
