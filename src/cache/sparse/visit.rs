//! Finds a sequence's entries, and reads the sectors of those that are not in memory.

use std::collections::VecDeque;

use super::EntryCache;
use crate::reader::SECTOR_READS;
use crate::sectors::{SECTOR_BYTES, SectorLayout};
use crate::{KvLayout, KvReadPlan, OpenPages};
use queuellm_backend::{Backend, EntryRef};
use queuellm_base::error::Result;

/// One sequence's pages, open and sealed.
pub struct SequencePages<'a, B: Backend> {
    pub backend: &'a B,
    pub layout: &'a KvLayout,
    pub open: &'a OpenPages<B>,
    pub read_plan: Option<&'a mut KvReadPlan<B>>,
    pub sequence: usize,
}

/// Entries that are at hand together.
#[derive(Default)]
struct Batch {
    places: Vec<usize>,
    /// Where each begins in its page, or in the buffer that the sectors are read into.
    starts: Vec<usize>,
    /// Each as its page, and its index in that.
    sectors: Vec<(usize, usize)>,
}

impl<B: Backend> SequencePages<'_, B> {
    pub fn is_streamed(&self, cache: EntryCache) -> bool {
        self.read_plan.as_ref().is_some_and(|plan| plan.is_streamed(cache.at.0, self.sequence))
    }

    /// Calls `work` on the entries at some places, which ascend, up to `most` at a time.
    pub fn visit(
        &mut self,
        cache: EntryCache,
        places: impl Iterator<Item = usize>,
        most: usize,
        mut work: impl FnMut(&[usize], &[EntryRef<'_, B>]) -> Result<()>,
    ) -> Result<()> {
        let (mut places, mut batches, sequence) =
            (places.peekable(), VecDeque::new(), self.sequence);
        let most_sectors = self.layout.sector_read_bytes() / SECTOR_BYTES;
        let ahead = if self.is_streamed(cache) { SECTOR_READS } else { 1 };
        loop {
            while batches.len() < ahead && places.peek().is_some() {
                let mut batch = Batch::default();
                while batch.places.len() < most
                    && places
                        .next_if(|&place| self.add(cache, place, most_sectors, &mut batch))
                        .is_some()
                {}
                if !batch.sectors.is_empty() {
                    self.plan().order_sectors(cache.at, sequence, &batch.sectors);
                }
                batches.push_back(batch);
            }
            let Some(Batch { places, starts, sectors }) = batches.pop_front() else {
                return Ok(());
            };
            let buffer = (!sectors.is_empty())
                .then(|| self.plan().receive_sectors(cache.at.0, sequence, &sectors));
            let buffer = buffer.transpose()?;
            let entries = places.iter().zip(starts).map(|(&place, start)| {
                match self.resident(cache, place) {
                    Some(page) => EntryRef::Held { page, start },
                    None => {
                        EntryRef::Read { buffer: buffer.as_ref().expect("it has been read"), start }
                    }
                }
            });
            work(&places, &Vec::from_iter(entries))?;
            if let Some(buffer) = buffer {
                self.backend.fence(&buffer)?;
                self.plan().recycle_sectors(buffer);
            }
        }
    }

    /// False if the batch has no room for the entry's sectors.
    fn add(&self, cache: EntryCache, place: usize, most_sectors: usize, batch: &mut Batch) -> bool {
        let (page, bytes) = cache.shape.locate(place);
        let mut start = bytes.start;
        if self.resident(cache, place).is_none() {
            let saved = SectorLayout::of(cache.shape).bytes(place % cache.shape.per_page());
            let needed = saved.start / SECTOR_BYTES..saved.end.div_ceil(SECTOR_BYTES);
            let shared = usize::from(batch.sectors.last() == Some(&(page, needed.start)));
            let first = batch.sectors.len() - shared;
            if first + needed.len() > most_sectors {
                return false;
            }
            batch.sectors.extend(needed.skip(shared).map(|index| (page, index)));
            start = first * SECTOR_BYTES + saved.start % SECTOR_BYTES;
        }
        batch.places.push(place);
        batch.starts.push(start);
        true
    }

    fn resident(&self, EntryCache { shape, at }: EntryCache, place: usize) -> Option<&B::Page> {
        let (page, (first_open, open)) = (place / shape.per_page(), self.open.held_pages(at));
        if let Some(index) = page.checked_sub(first_open) {
            return Some(&open[index]);
        }
        let read_plan = self.read_plan.as_ref().expect("sealed pages have a plan");
        read_plan.resident(at.0, self.sequence, page).map(|block| &block[at.1])
    }

    fn plan(&mut self) -> &mut KvReadPlan<B> {
        self.read_plan.as_mut().expect("sealed pages have a plan")
    }
}

impl<B: Backend> crate::LayerCaches<'_, B> {
    pub(super) fn pages_of(&mut self, sequence: usize) -> SequencePages<'_, B> {
        let (open, read_plan) = (&*self.sequences[sequence].1, self.read_plan.as_deref_mut());
        SequencePages { backend: self.backend, layout: self.layout, open, read_plan, sequence }
    }
}
