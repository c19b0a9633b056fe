//! Attention over paged keys and values: one algebra for prompts, single rows and trees.
//!
//! A *query* is one head of one row. Those of a sequence that share a KV head are cut into *units*,
//! which threads take. A unit goes through the context a *block* at a time, in *tiles* of queries.

mod gather;
mod kernels;
mod page;
mod reader;
mod softmax;
mod tile;
mod unit;
mod view;

use std::ops::Range;

pub use gather::gather;
pub use page::{MAX_HEAD_DIM, move_slots, page_bytes, store};
pub use reader::transpose;
use tile::QUERIES;
pub use unit::scratch_bytes;
use unit::{Unit, share};

use super::Cpu;
use super::pool::Pool;
use super::simd::Simd;
use super::storage::Rows;
use crate::{AttentionShape, PAGE_SLOTS, SOFTMAX_STATE, SPAN_PAGES, Span};

pub fn attend<S: Simd>(
    s: S,
    pool: &Pool,
    shape: AttentionShape,
    (q, sinks): (&Rows, Option<&Rows>),
    spans: &[Span<'_, Cpu>],
    state: &mut Rows,
    out: &mut Rows,
) {
    assert_eq!(q.cols, shape.heads * shape.head_dim);
    spans.iter().for_each(|span| span.check(shape));
    let mut rows = Vec::from_iter(spans.iter().map(|span| span.segment.rows.clone()));
    rows.sort_unstable_by_key(|rows| (rows.start, rows.end));
    assert!(rows.is_sorted_by(|a, b| a.end <= b.start), "two spans share a row");
    out.reshape(q.rows, shape.heads * shape.value_dim());
    state.reshape(q.rows, shape.heads * SOFTMAX_STATE);
    let (state, out) = (&*state, &*out);

    let (mut cuts, mut pairs) = (Vec::new(), 0);
    for span in spans {
        let queries = span.segment.rows.len() * (shape.heads / shape.kv_heads);
        let units = unit_count(shape, queries, shape.kv_heads * spans.len(), pool.threads());
        // Whole tiles are the fastest, so units end with one unless that would make them unequal.
        let grain = if queries >= 4 * QUERIES * units { QUERIES } else { 1 };
        cuts.extend((0..units).map(|unit| {
            let Range { start, end } = share(queries.div_ceil(grain), unit, units);
            (span, start * grain..queries.min(end * grain))
        }));
        pairs += span.segment.rows.len() * (span.pages.len() + 1) * PAGE_SLOTS;
    }
    let (units, cycles) = (shape.kv_heads * cuts.len(), pairs * q.cols / 4);
    let parts = part_count(units, spans, pool.threads());
    // No wave has more units than there are, so it never has two parts of one.
    let wave = if parts == 1 { units.max(1) } else { pool.threads() };
    for first in (0..units * parts).step_by(wave) {
        pool.run(wave, cycles, &|index, scratch| {
            let (part, unit) = ((first + index) / units, (first + index) % units);
            let (kv_head, (span, queries)) = (unit / cuts.len(), cuts[unit % cuts.len()].clone());
            let span = &part_of(span, part, parts);
            let unit = Unit { s, shape, span, kv_head, queries, q, sinks, state, out };
            // SAFETY: `state` and `out` are borrowed exclusively, and every query is in one unit.
            unsafe { unit.attend(scratch) };
        });
    }
}

/// Three long units would leave one of two threads idle half the time. Cut into two parts each, they
/// make three even waves, in which one thread continues the softmax of another, as between spans.
fn part_count(units: usize, spans: &[Span<'_, Cpu>], threads: usize) -> usize {
    const FEWEST_BLOCKS: usize = 4;
    let parts =
        (1..threads).find(|parts| (units * parts).is_multiple_of(threads)).unwrap_or(threads);
    let is_long = |span| committed_blocks(span) >= parts * FEWEST_BLOCKS;
    if (threads..4 * threads).contains(&units) && spans.iter().all(is_long) { parts } else { 1 }
}

/// The whole blocks of a span that come before the tree.
fn committed_blocks(span: &Span<'_, Cpu>) -> usize {
    span.pages.len().min(span.segment.committed / PAGE_SLOTS - span.first_page) / SPAN_PAGES
}

fn part_of<'a>(span: &Span<'a, Cpu>, part: usize, parts: usize) -> Span<'a, Cpu> {
    let (blocks, is_last) = (share(committed_blocks(span), part, parts), part + 1 == parts);
    let end = if is_last { span.pages.len() } else { blocks.end * SPAN_PAGES };
    Span {
        segment: span.segment,
        first_page: span.first_page + blocks.start * SPAN_PAGES,
        pages: &span.pages[blocks.start * SPAN_PAGES..end],
        opens: span.opens && part == 0,
        closes: span.closes && is_last,
    }
}

/// How many units one KV head's queries make, if there are `alike` such heads in the job.
fn unit_count(shape: AttentionShape, queries: usize, alike: usize, threads: usize) -> usize {
    // With fewer queries, a unit takes as long as the reading of its keys, which each unit repeats.
    const FEWEST_QUERIES: usize = 4;
    let uneven = |units: usize| units < 4 * threads && !units.is_multiple_of(threads);
    let mut units = queries.div_ceil(unit::most_queries(shape));
    while uneven(units * alike) && queries >= (units + 1) * FEWEST_QUERIES {
        units += 1;
    }
    units
}
