//! One layer's caches, as a model sees them during a pass.

use std::ops::Range;

use super::{KvLayout, KvReadPlan, OpenPages};
use queuellm_backend::{AttentionShape, Backend, PageRef, Segment, Span};
use queuellm_base::error::Result;

pub struct Attending<'a, B: Backend> {
    backend: &'a B,
    layout: KvLayout,
    layer: usize,
    /// Each sequence's place in the pass, the index of its first open page, and its open pages.
    sequences: Vec<(&'a Segment, usize, &'a mut [B::Page])>,
    read_plan: Option<&'a mut KvReadPlan<B>>,
}

impl<'a, B: Backend> Attending<'a, B> {
    /// For sequences whose pages are all open.
    pub fn new(
        backend: &'a B,
        layout: KvLayout,
        layer: usize,
        sequences: impl IntoIterator<Item = (&'a Segment, &'a mut OpenPages<B>)>,
    ) -> Self {
        let sequences = sequences.into_iter().map(|(segment, open)| {
            let (first_page, pages) = open.layer(layer);
            (segment, first_page, pages)
        });
        Self { backend, layout, layer, sequences: sequences.collect(), read_plan: None }
    }

    /// With the sealed pages that come before the open ones.
    pub(crate) fn after(self, read_plan: &'a mut KvReadPlan<B>) -> Self {
        Self { read_plan: Some(read_plan), ..self }
    }

    /// Stores the rows' keys and values, and then attends. Latent attention ignores `v`.
    pub fn attend(
        &mut self,
        shape: AttentionShape,
        [q, k, v]: [&B::Rows; 3],
        sinks: Option<&B::Rows>,
        carry: &mut B::Rows,
        out: &mut B::Rows,
    ) -> Result<()> {
        self.backend.store(shape, [k, v], &mut self.sequences);
        let mut unseen: Vec<_> =
            self.sequences.iter().map(|(segment, ..)| segment.pages_seen(shape.window)).collect();

        // Each read takes its sequences as far as the end of its shard.
        let kv_reads =
            self.read_plan.as_ref().map_or(0..0, |read_plan| read_plan.reads_of(self.layer));
        for kv_read in kv_reads {
            let read_plan = self.read_plan.as_mut().expect("it has the reads");
            let buffer = read_plan.receive(kv_read)?;
            let end = read_plan.kv_reads[kv_read].end;
            let parts = read_plan.kv_reads[kv_read].sequences.iter().map(|&sequence| {
                let (pages, first_open) = (&mut unseen[sequence], self.sequences[sequence].1);
                let end = if end > first_open { pages.end } else { end };
                (sequence, std::mem::replace(&mut pages.start, end)..end)
            });
            let parts: Vec<_> = parts.collect();
            self.attend_to(shape, &parts, Some(&buffer), (q, sinks), carry, out);
            self.backend.fence(&buffer)?;
            self.read_plan.as_mut().expect("it gave the buffer").recycle(buffer);
        }
        let rest = unseen.into_iter().enumerate().filter(|(_, pages)| !pages.is_empty());
        self.attend_to(shape, &rest.collect::<Vec<_>>(), None, (q, sinks), carry, out);
        Ok(())
    }

    /// Attends over some pages of some sequences. Those that are not in memory are in `buffer`.
    fn attend_to(
        &self,
        shape: AttentionShape,
        parts: &[(usize, Range<usize>)],
        buffer: Option<&B::Buffer>,
        (q, sinks): (&B::Rows, Option<&B::Rows>),
        carry: &mut B::Rows,
        out: &mut B::Rows,
    ) {
        let page = |sequence: usize, index: usize| {
            let (_, first_open, open) = &self.sequences[sequence];
            let sealed =
                self.read_plan.as_ref().and_then(|read_plan| read_plan.held[sequence].get(index));
            match sealed {
                None => PageRef::Held(&open[index - first_open]),
                Some(Some(block)) => PageRef::Held(&block[self.layer]),
                Some(None) => PageRef::Read {
                    buffer: buffer.expect("a page that is not held has a read"),
                    start: index % self.layout.shard_pages() * self.layout.saved_bytes,
                },
            }
        };
        let lists = parts.iter().map(|(sequence, pages)| {
            pages.clone().map(|index| page(*sequence, index)).collect::<Vec<_>>()
        });
        let lists: Vec<_> = lists.collect();
        let spans = parts.iter().zip(&lists).map(|((sequence, range), pages)| {
            let segment = self.sequences[*sequence].0;
            let seen = segment.pages_seen(shape.window);
            let (opens, closes) = (range.start == seen.start, range.end == seen.end);
            Span { segment, first_page: range.start, pages, opens, closes }
        });
        if !parts.is_empty() {
            self.backend.attend(shape, q, sinks, &spans.collect::<Vec<_>>(), carry, out);
        }
    }
}
