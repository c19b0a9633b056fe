//! Attention over paged keys and values: one algebra for prompts, single rows and trees.
//!
//! A *query* is one head of one row. Those of a sequence that share a KV head are cut into *units*,
//! which threads take. A unit goes through the context a *block* at a time, in *tiles* of queries.

mod page;
mod reader;
mod tile;
mod unit;
mod view;

pub use page::{Page, move_slots, store};
use unit::Unit;
pub use unit::scratch_bytes;

use super::Cpu;
use super::pool::Pool;
use super::simd::Simd;
use super::storage::Rows;
use crate::backend::{AttentionShape, CARRY, PAGE_SLOTS, Span};

pub fn attend<S: Simd>(
    s: S,
    pool: &Pool,
    shape: AttentionShape,
    q: &Rows,
    spans: &[Span<'_, Cpu>],
    carry: &mut Rows,
    out: &mut Rows,
) {
    assert_eq!(q.cols, shape.heads * shape.head_dim);
    for (index, span) in spans.iter().enumerate() {
        span.check(shape);
        let rows = &span.segment.rows;
        let apart = |other: &Span<Cpu>| {
            other.segment.rows.end <= rows.start || rows.end <= other.segment.rows.start
        };
        assert!(spans[..index].iter().all(apart), "two spans share a row");
    }
    out.reshape(q.rows, shape.heads * shape.value_dim());
    carry.reshape(q.rows, shape.heads * CARRY);
    let (carry, out) = (&*carry, &*out);

    let (mut cuts, mut pairs) = (Vec::new(), 0);
    for span in spans {
        let queries = span.segment.rows.len() * (shape.heads / shape.kv_heads);
        let units = unit_count(shape, queries, shape.kv_heads * spans.len(), pool.threads());
        cuts.extend((0..units).map(|unit| (span, unit::share(queries, unit, units))));
        pairs += span.segment.rows.len() * (span.pages.len() + 1) * PAGE_SLOTS;
    }
    pool.run(shape.kv_heads * cuts.len(), pairs * q.cols / 4, &|unit, scratch| {
        let (kv_head, (span, queries)) = (unit / cuts.len(), cuts[unit % cuts.len()].clone());
        // SAFETY: `carry` and `out` are borrowed exclusively, and every query is in one unit.
        unsafe { Unit { s, shape, span, kv_head, queries, q, carry, out }.attend(scratch) };
    });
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
