//! One layer's caches, as a model sees them during a pass.

use crate::backend::{AttentionShape, Backend, PageRef, Segment, Span};
use crate::error::Result;

use super::KvLayout;

pub struct Attending<'a, B: Backend> {
    backend: &'a B,
    shape: AttentionShape,
    /// Each sequence's place in the pass, with its pages from the first.
    sequences: Vec<(&'a Segment, usize, &'a mut [B::Page])>,
}

impl<'a, B: Backend> Attending<'a, B> {
    pub fn new(
        backend: &'a B,
        layout: KvLayout,
        sequences: impl IntoIterator<Item = (&'a Segment, &'a mut [B::Page])>,
    ) -> Self {
        let sequences = sequences.into_iter().map(|(segment, pages)| (segment, 0, pages)).collect();
        Self { backend, shape: layout.shape, sequences }
    }

    /// Stores the rows' keys and values, and then attends. Latent attention ignores `v`.
    pub fn attend(
        &mut self,
        [q, k, v]: [&B::Rows; 3],
        carry: &mut B::Rows,
        out: &mut B::Rows,
    ) -> Result<()> {
        self.backend.store(self.shape, [k, v], &mut self.sequences);
        let held = self.sequences.iter().map(|(segment, _, pages)| {
            let seen = segment.pages_seen(self.shape.window);
            (*segment, seen.start, pages[seen].iter().map(PageRef::Held).collect::<Vec<_>>())
        });
        let held: Vec<_> = held.collect();
        let spans = held.iter().map(|&(segment, first_page, ref pages)| Span {
            segment,
            first_page,
            pages,
            opens: true,
            closes: true,
        });
        self.backend.attend(self.shape, q, &spans.collect::<Vec<_>>(), carry, out);
        Ok(())
    }
}
