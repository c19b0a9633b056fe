//! One layer's caches, as a model sees them during a pass.

use std::ops::Range;
use std::rc::Rc;

use super::{KvLayout, KvReadPlan, OpenPages, Tile};
use queuellm_backend::{Backend, Rule, Segment};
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
    pub(crate) fn take_cache(&mut self) -> (usize, usize) {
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
}
