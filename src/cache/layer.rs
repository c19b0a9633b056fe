//! One layer's caches, as a model sees them during a pass.

use std::ops::Range;
use std::rc::Rc;

use super::{KvLayout, KvReadPlan, OpenPages, Tile};
use queuellm_backend::{AttentionShape, Backend, PageRef, Rule, Segment, Span};
use queuellm_base::error::Result;

pub struct LayerCaches<'a, B: Backend> {
    pub(crate) backend: &'a B,
    pub(crate) layout: &'a KvLayout,
    layer: usize,
    /// The one that the layer's next operation uses.
    pub(crate) next_cache: usize,
    /// Each sequence's rows in the pass, and its open pages.
    pub(crate) sequences: Vec<(&'a Segment, &'a mut OpenPages<B>)>,
    pub(crate) read_plan: Option<&'a mut KvReadPlan<B>>,
    later: Option<LaterTiles<'a, B>>,
}

/// The tiles that have yet to go through the layer.
struct LaterTiles<'a, B: Backend> {
    tiles: std::slice::Iter<'a, Tile>,
    read_plans: std::slice::IterMut<'a, KvReadPlan<B>>,
    /// Of the sequences that have been in no tile yet, and how many have.
    pages: std::vec::IntoIter<&'a mut OpenPages<B>>,
    begun: usize,
}

impl<'a, B: Backend> LayerCaches<'a, B> {
    /// For sequences whose pages are all open.
    pub fn new(
        backend: &'a B,
        layout: &'a KvLayout,
        layer: usize,
        sequences: impl IntoIterator<Item = (&'a Segment, &'a mut OpenPages<B>)>,
    ) -> Self {
        let sequences = sequences.into_iter().collect();
        let next_cache = layout.first_cache(layer);
        Self { backend, layout, layer, next_cache, sequences, read_plan: None, later: None }
    }

    /// For a pass in tiles, each with its plan unless all pages are open. It is at no tile until
    /// [`LayerCaches::next_tile`].
    pub fn in_tiles(
        backend: &'a B,
        layout: &'a KvLayout,
        layer: usize,
        (tiles, read_plans): (&'a [Tile], &'a mut [KvReadPlan<B>]),
        pages: impl IntoIterator<Item = &'a mut OpenPages<B>>,
    ) -> Self {
        let (tiles, read_plans) = (tiles.iter(), read_plans.iter_mut());
        let later =
            LaterTiles { tiles, read_plans, pages: Vec::from_iter(pages).into_iter(), begun: 0 };
        Self { later: Some(later), ..Self::new(backend, layout, layer, []) }
    }

    pub fn has_tiles(&self) -> bool {
        self.later.is_some()
    }

    /// Moves on to a tile, begins to read its spilled pages, and returns its rows.
    pub fn next_tile(&mut self) -> Result<Option<Range<usize>>> {
        if let Some(done) = self.read_plan.take() {
            done.stop();
        }
        let Some(later) = &mut self.later else { return Ok(None) };
        let Some(tile) = later.tiles.next() else { return Ok(None) };
        let begun = std::mem::replace(&mut later.begun, tile.sequences.end);
        let continued = self.sequences.pop().filter(|_| tile.sequences.start < begun);
        let pages = continued.map(|(_, pages)| pages).into_iter().chain(&mut later.pages);
        self.sequences = tile.segments.iter().zip(pages).collect();
        self.next_cache = self.layout.first_cache(self.layer);
        self.read_plan = later.read_plans.next();
        if let Some(read_plan) = &mut self.read_plan {
            read_plan.start(self.layer..self.layer + 1)?;
        }
        Ok(Some(tile.rows.clone()))
    }

    /// With the sealed pages that come before the open ones.
    pub fn after(self, read_plan: &'a mut KvReadPlan<B>) -> Self {
        Self { read_plan: Some(read_plan), ..self }
    }

    /// The group of the layer's next cache, and its place in that.
    fn take_cache(&mut self) -> (usize, usize) {
        self.next_cache += 1;
        self.layout.caches()[self.next_cache - 1]
    }

    /// Takes each sequence's state through its rows of `input`.
    pub fn recur(
        &mut self,
        rule: impl Into<Rule>,
        parameters: &Rc<B::Rows>,
        input: &B::Rows,
        out: &mut B::Rows,
    ) {
        let (rule, (_, layer)) = (rule.into(), self.take_cache());
        let rows = self.sequences.iter().map(|(segment, _)| segment.rows.end).fold(0, usize::max);
        let work = self.sequences.iter_mut().map(|(segment, open)| {
            let state = open.state.as_mut().expect("a recurrent layer has a state");
            state.begin(self.backend, (layer, rule, parameters), (segment, input), (rows, out))
        });
        let mut work = Vec::from_iter(work);
        rule.apply(self.backend, parameters, &mut work, Some((rows, out)));
    }

    /// Stores the rows' keys and values, and then attends. Latent attention ignores `v`.
    pub fn attend(
        &mut self,
        shape: AttentionShape,
        [q, k, v]: [&B::Rows; 3],
        sinks: Option<&B::Rows>,
        softmax: &mut B::Rows,
        out: &mut B::Rows,
    ) -> Result<()> {
        let (backend, (group, layer)) = (self.backend, self.take_cache());
        let sequences = self.sequences.iter_mut().map(|(segment, open)| {
            let (first_open, pages) = open.pages((group, layer));
            (*segment, first_open, pages)
        });
        let mut sequences = Vec::from_iter(sequences);
        backend.store(shape, [k, v], &mut sequences);
        let seen = |sequence: usize| sequences[sequence].0.pages_seen(shape.window);
        let mut unseen = Vec::from_iter((0..sequences.len()).map(seen));

        // Attends over some pages of some sequences. Those that are not in memory are in `buffer`.
        let sizes = &self.layout.groups()[group];
        let mut attend_to = |parts: &[(usize, Range<usize>)],
                             read_plan: Option<&KvReadPlan<B>>,
                             buffer: Option<&B::Buffer>| {
            let page = |sequence: usize, index: usize| {
                let (_, first_open, open) = &sequences[sequence];
                if let Some(index) = index.checked_sub(*first_open) {
                    return PageRef::Held(&open[index]);
                }
                match read_plan.expect("sealed pages have a plan").resident(group, sequence, index)
                {
                    Some(block) => PageRef::Held(&block[layer]),
                    None => PageRef::Read {
                        buffer: buffer.expect("a page that is not resident has a read"),
                        start: index % sizes.shard_pages() * sizes.saved_bytes,
                    },
                }
            };
            let lists = parts.iter().map(|(sequence, pages)| {
                pages.clone().map(|index| page(*sequence, index)).collect::<Vec<_>>()
            });
            let lists: Vec<_> = lists.collect();
            let spans = parts.iter().zip(&lists).map(|((sequence, range), pages)| {
                let (segment, seen) = (sequences[*sequence].0, seen(*sequence));
                let (opens, closes) = (range.start == seen.start, range.end == seen.end);
                Span { segment, first_page: range.start, pages, opens, closes }
            });
            if !parts.is_empty() {
                backend.attend(shape, q, sinks, &spans.collect::<Vec<_>>(), softmax, out);
            }
        };

        // Each read takes its sequences as far as the end of its shard.
        if let Some(read_plan) = &mut self.read_plan {
            for index in 0..read_plan.reads(group).len() {
                let buffer = read_plan.receive(group, index)?;
                let read = &read_plan.reads(group)[index];
                let parts = read.sequences.iter().map(|&sequence| {
                    let (pages, first_open) = (&mut unseen[sequence], sequences[sequence].1);
                    let end = if read.end > first_open { pages.end } else { read.end };
                    (sequence, std::mem::replace(&mut pages.start, end)..end)
                });
                attend_to(&parts.collect::<Vec<_>>(), Some(read_plan), Some(&buffer));
                backend.fence(&buffer)?;
                read_plan.recycle(buffer);
            }
        }
        let rest = unseen.into_iter().enumerate().filter(|(_, pages)| !pages.is_empty());
        attend_to(&rest.collect::<Vec<_>>(), self.read_plan.as_deref(), None);
        Ok(())
    }
}
