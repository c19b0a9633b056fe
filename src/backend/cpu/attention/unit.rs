//! Some queries of one KV head, through one span: where their state comes from, and where it goes.

use std::array::from_fn;
use std::ops::Range;

use super::kernels::{BLOCK, Scores};
use super::page::{Layout, MAX_HEAD_DIM};
use super::reader::{Reader, scratch_halves};
use super::softmax::Softmax;
use super::tile::{Lookahead, QUERIES, Tile};
use super::view::{Tree, View};
use crate::cpu::Cpu;
use crate::cpu::pool::SCRATCH_BYTES;
use crate::cpu::simd::{MAX_LANES, Simd, with_count};
use crate::cpu::storage::{Rows, Storage};
use crate::{AttentionShape, PAGE_SLOTS, SOFTMAX_STATE, Span};

/// So many queries share each block that is fetched or unpacked.
const MOST_QUERIES: usize = 8 * QUERIES;
/// What the queries of a unit and their sums may take of the second-level cache.
const STATE_BYTES: usize = 160 << 10;

const _: () = assert!(2 * QUERIES * MAX_HEAD_DIM * size_of::<f32>() <= STATE_BYTES);
const _: () = assert!(STATE_BYTES + 2 * BLOCK * MAX_HEAD_DIM * size_of::<u16>() <= SCRATCH_BYTES);
const _: () = assert!(size_of::<Softmax>() == SOFTMAX_STATE * size_of::<f32>());

/// The length of a query's weighted sum of values, in whole vectors.
fn sum_width(shape: AttentionShape) -> usize {
    shape.value_dim().next_multiple_of(MAX_LANES)
}

fn query_bytes(shape: AttentionShape) -> usize {
    (shape.head_dim + sum_width(shape)) * size_of::<f32>()
}

pub fn most_queries(shape: AttentionShape) -> usize {
    (STATE_BYTES / query_bytes(shape) / QUERIES * QUERIES).clamp(QUERIES, MOST_QUERIES)
}

pub fn scratch_bytes(shape: AttentionShape) -> usize {
    let [keys, values] = scratch_halves(shape);
    (keys + values) * size_of::<u16>() + most_queries(shape) * query_bytes(shape)
}

/// One of `parts` nearly equal parts of `0..count`.
pub fn share(count: usize, part: usize, parts: usize) -> Range<usize> {
    count * part / parts..count * (part + 1) / parts
}

#[repr(align(64))]
struct Aligned(Scores<QUERIES>);

pub struct Unit<'a, S> {
    pub s: S,
    pub shape: AttentionShape,
    pub span: &'a Span<'a, Cpu>,
    pub kv_head: usize,
    /// Counted through the heads of the group, and then through the rows of the segment.
    pub queries: Range<usize>,
    pub q: &'a Rows,
    pub sinks: Option<&'a Rows>,
    pub state: &'a Rows,
    pub out: &'a Rows,
}

impl<S: Simd> Unit<'_, S> {
    /// # Safety
    /// Nothing else uses these queries' parts of `state` and `out` meanwhile.
    pub unsafe fn attend(&self, scratch: &mut Storage) {
        let Self { s, shape, span, .. } = *self;
        let (count, head_dim, width) = (self.queries.len(), shape.head_dim, sum_width(shape));
        let halves = scratch_halves(shape).iter().sum();
        let (unpacked, floats) = scratch.split_at::<u16, f32>(halves, count * (width + head_dim));
        let (sums, scaled) = floats.split_at_mut(count * width);
        let (tree, tiles) = (Tree::new(span.segment), count.div_ceil(QUERIES));
        let bounds: [_; MOST_QUERIES / QUERIES] = from_fn(|tile| share(count, tile, tiles));
        let mut views = [View::default(); MOST_QUERIES];
        let mut softmax = [Softmax::EMPTY; MOST_QUERIES];

        for tile in &bounds[..tiles] {
            let scaled = &mut scaled[tile.start * head_dim..tile.end * head_dim];
            for i in tile.clone() {
                let (row, head) = self.locate(i);
                let values = &self.q.row(row)[head * head_dim..][..head_dim];
                let dims = scaled.chunks_exact_mut(tile.len()).zip(values);
                dims.for_each(|(dim, value)| dim[i - tile.start] = value * shape.scale);
                let slot = span.segment.first_slot + row - span.segment.rows.start;
                views[i] = tree.view(slot, shape.window);
                if let Some(sinks) = self.sinks {
                    softmax[i] = Softmax::of_sink(sinks.row(0)[head]);
                }
            }
        }
        sums.fill(0.0);
        for i in (0..count).filter(|_| !span.opens) {
            // SAFETY: the caller has these queries to itself.
            let (state, out) = unsafe { self.so_far(i) };
            softmax[i] = Softmax::load(state);
            sums[i * width..][..out.len()].copy_from_slice(out);
        }

        let mut reader = Reader::new(s, shape, span, self.kv_head, unpacked);
        let lookahead = Lookahead::new(Layout::of(shape).head_bytes(), tiles, [head_dim, width]);
        let scores = &mut Aligned([[0.0; BLOCK]; QUERIES]).0;
        for base in self.positions(&views[..count]).step_by(BLOCK) {
            for (index, &Range { start, end }) in bounds[..tiles].iter().enumerate() {
                let mut tile = Tile { s, tree, reader: &mut reader, lookahead, base, index };
                with_count!(COUNT = end - start, QUERIES, {
                    tile.attend::<COUNT>(
                        scaled[start * head_dim..end * head_dim].as_chunks().0,
                        &views[start..end].as_chunks().0[0],
                        &mut softmax[start..end].as_chunks_mut().0[0],
                        &mut scores.as_chunks_mut().0[0],
                        &mut sums[start * width..end * width],
                    );
                });
            }
        }

        for (i, sums) in sums.chunks(width).enumerate() {
            // SAFETY: the caller has these queries to itself.
            let (state, out) = unsafe { self.so_far(i) };
            if span.closes {
                let inverse = softmax[i].total(s).recip();
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * inverse);
            } else {
                softmax[i].save(state);
                out.copy_from_slice(&sums[..out.len()]);
            }
        }
    }

    /// The positions in the span that any of the views sees, from the start of a block.
    fn positions(&self, views: &[View]) -> Range<usize> {
        let Span { first_page, pages, closes, .. } = *self.span;
        let start = views.iter().map(|view| view.start).min().unwrap_or(0) / BLOCK * BLOCK;
        let end = views.iter().map(|view| view.end).max().unwrap_or(0);
        let limit = if closes { end } else { (first_page + pages.len()) * PAGE_SLOTS };
        start.max(first_page * PAGE_SLOTS)..end.min(limit)
    }

    /// The row and the head of the unit's `i`th query.
    fn locate(&self, i: usize) -> (usize, usize) {
        let (query, group) = (self.queries.start + i, self.shape.heads / self.shape.kv_heads);
        (self.span.segment.rows.start + query / group, self.kv_head * group + query % group)
    }

    /// # Safety
    /// Nothing else uses this query's parts of `state` and `out` while the slices live.
    #[allow(clippy::mut_from_ref, reason = "threads fill disjoint parts")]
    unsafe fn so_far(&self, i: usize) -> (&mut [f32], &mut [f32]) {
        let (row, head) = self.locate(i);
        let cols = |width: usize| head * width..(head + 1) * width;
        // SAFETY: the caller vouches for it.
        unsafe {
            (
                self.state.part(row, cols(SOFTMAX_STATE)),
                self.out.part(row, cols(self.shape.value_dim())),
            )
        }
    }
}
