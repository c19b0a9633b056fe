//! Attention over pages that are open, resident or spilled, and that sequences may share.
//!
//! A row's softmax is carried from span to span in the order of its pages, so its bits are the same
//! however those are cut into spans, and whichever rows attend beside it.

use std::ops::Range;

use super::LayerCaches;
use super::sealed_pages::{Place, SealedPages};
use queuellm_backend::{AttentionShape, Backend, PAGE_SLOTS, PageRef, SPAN_PAGES, Segment, Span};
use queuellm_base::error::Result;

/// Some pages of a sequence, or that several sequences in a row have in common.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Part {
    sequences: Range<usize>,
    pages: Range<usize>,
}

/// One call of [`LayerCaches::attend`].
struct Attention<'a, B: Backend> {
    backend: &'a B,
    shape: AttentionShape,
    q: &'a B::Rows,
    sinks: Option<&'a B::Rows>,
    softmax: &'a mut B::Rows,
    out: &'a mut B::Rows,
    /// The cache's place in its group's blocks, and the bytes of its saved page.
    layer: usize,
    saved_bytes: usize,
    /// Each one's rows, the index of its first open page, and its open pages.
    sequences: Vec<(&'a Segment, usize, &'a mut [B::Page])>,
    /// Each one's first page that it has not attended to.
    next_page: Vec<usize>,
}

impl<B: Backend> LayerCaches<'_, B> {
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
        let next_page = sequences.iter().map(|it| it.0.pages_seen(shape.window).start).collect();
        let (saved_bytes, all) = (self.layout.groups()[group].saved_bytes, 0..sequences.len());
        let mut attention = Attention {
            backend,
            shape,
            q,
            sinks,
            softmax,
            out,
            layer,
            saved_bytes,
            sequences,
            next_page,
        };

        if let Some(read_plan) = &mut self.read_plan {
            let sealed = read_plan.sealed(group);
            let resident = Vec::from_iter(sealed.iter().map(SealedPages::resident_end).enumerate());
            attention.cascade(&resident, sealed, None);
            // Each read takes its sequences as far as its end.
            for index in 0..read_plan.reads(group).len() {
                let buffer = read_plan.receive(group, index)?;
                let (read, sealed) = (&read_plan.reads(group)[index], read_plan.sealed(group));
                let ends = Vec::from_iter(read.sequences.iter().map(|&at| (at, read.end)));
                attention.cascade(&ends, sealed, Some(&buffer));
                attention.advance(ends, sealed, Some(&buffer));
                backend.fence(&buffer)?;
                read_plan.recycle(buffer);
            }
        }
        let sealed = self.read_plan.as_ref().map_or(&[][..], |plan| plan.sealed(group));
        attention.advance(all.map(|sequence| (sequence, usize::MAX)), sealed, None);
        Ok(())
    }
}

impl<B: Backend> Attention<'_, B> {
    fn seen(&self, sequence: usize) -> Range<usize> {
        self.sequences[sequence].0.pages_seen(self.shape.window)
    }

    /// Cascade attention: the rows of sequences that lie side by side go through the pages that those
    /// share as if they were one prompt's, so each key is fetched once. None goes past its end.
    fn cascade(
        &mut self,
        ends: &[(usize, usize)],
        sealed: &[SealedPages<B>],
        buffer: Option<&B::Buffer>,
    ) {
        while self.shape.window.is_none() {
            let shared = |sequence: usize| sealed[sequence].shared_with_previous;
            let parts = shared_parts(ends, &self.next_page, shared);
            if parts.is_empty() {
                break;
            }
            self.attend_to(&parts, sealed, buffer);
        }
    }

    /// Takes each sequence to a page, or to its last if that page is an open one.
    fn advance(
        &mut self,
        ends: impl IntoIterator<Item = (usize, usize)>,
        sealed: &[SealedPages<B>],
        buffer: Option<&B::Buffer>,
    ) {
        let parts = ends.into_iter().map(|(sequence, end)| {
            let end = if end > self.sequences[sequence].1 { self.seen(sequence).end } else { end };
            Part { sequences: sequence..sequence + 1, pages: self.next_page[sequence]..end }
        });
        let parts = Vec::from_iter(parts.filter(|part| !part.pages.is_empty()));
        if !parts.is_empty() {
            self.attend_to(&parts, sealed, buffer);
        }
    }

    /// The pages that are not in memory are in `buffer`.
    fn attend_to(&mut self, parts: &[Part], sealed: &[SealedPages<B>], buffer: Option<&B::Buffer>) {
        let sequences = &self.sequences;
        let page = |sequence: usize, index: usize| {
            let (_, first_open, open) = &sequences[sequence];
            if let Some(index) = index.checked_sub(*first_open) {
                return PageRef::Held(&open[index]);
            }
            match sealed[sequence].place(index) {
                Place::Resident(block) => PageRef::Held(&block[self.layer]),
                Place::Read(position) => PageRef::Read {
                    buffer: buffer.expect("a page that is not resident has a read"),
                    start: position * self.saved_bytes,
                },
            }
        };
        let lists = Vec::from_iter(parts.iter().map(|Part { sequences: members, pages }| {
            let joint = (members.len() > 1).then(|| {
                let [first, last] = [members.start, members.end - 1].map(|at| sequences[at].0);
                // Rows that come after the pages see all of them.
                let (rows, first_slot) = (first.rows.start..last.rows.end, pages.end * PAGE_SLOTS);
                Segment {
                    committed: first_slot + rows.len(),
                    rows,
                    first_slot,
                    parents: Vec::new(),
                }
            });
            (joint, Vec::from_iter(pages.clone().map(|index| page(members.start, index))))
        }));
        let spans = Vec::from_iter(parts.iter().zip(&lists).map(|(part, (joint, pages))| {
            let (first, range) = (part.sequences.start, &part.pages);
            let (segment, seen) = (joint.as_ref().unwrap_or(sequences[first].0), self.seen(first));
            let (opens, closes) = (range.start == seen.start, range.end == seen.end);
            Span { segment, first_page: range.start, pages, opens, closes }
        }));
        self.backend.attend(self.shape, self.q, self.sinks, &spans, self.softmax, self.out);
        for Part { sequences, pages } in parts {
            self.next_page[sequences.clone()].fill(pages.end);
        }
    }
}

/// The runs of sequences that are at the same page and have the next ones in common. `ends` has
/// sequences in ascending order, each with the page that it must not pass. `shared` gives the pages that
/// a sequence has in common with the one before it.
fn shared_parts(
    ends: &[(usize, usize)],
    next_page: &[usize],
    shared: impl Fn(usize) -> usize,
) -> Vec<Part> {
    let common_end = |(_, first_end): (usize, usize), (second, second_end): (usize, usize)| {
        shared(second).min(first_end).min(second_end) / SPAN_PAGES * SPAN_PAGES
    };
    let runs = ends.chunk_by(|&a, &b| {
        a.0 + 1 == b.0 && next_page[a.0] == next_page[b.0] && common_end(a, b) > next_page[a.0]
    });
    let part = |run: &[(usize, usize)]| {
        let (first, end) = (run[0].0, run.windows(2).map(|it| common_end(it[0], it[1])).min()?);
        Some(Part { sequences: first..first + run.len(), pages: next_page[first]..end })
    };
    runs.filter_map(part).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_prompt_is_shared_by_all_and_then_each_document_by_its_questions() {
        // Two documents with three and two questions, and a stranger.
        let (shared, ends) = ([0, 21, 20, 5, 12, 0], Vec::from_iter((0..6).map(|at| (at, 30))));
        let parts = |next_page: [usize; 6]| shared_parts(&ends, &next_page, |at| shared[at]);
        let part = |sequences, pages| Part { sequences, pages };
        assert_eq!(parts([0; 6]), [part(0..5, 0..4)]);
        assert_eq!(parts([4, 4, 4, 4, 4, 0]), [part(0..3, 4..20), part(3..5, 4..12)]);
        assert_eq!(parts([20, 20, 20, 12, 12, 0]), []);
        let apart = shared_parts(&[(0, 30), (2, 7), (3, 30)], &[0; 6], |at| shared[at]);
        assert_eq!(apart, [part(2..4, 0..4)]);
    }
}
