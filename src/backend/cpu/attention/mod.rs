//! Attention over paged keys and values: one algebra for prompts, single rows and trees.

mod page;
mod tile;
mod view;

pub use page::{Page, move_slots};
pub use tile::scratch_bytes;
use tile::{QUERIES, Tile};
use view::Tree;

use super::pool::Pool;
use super::simd::{Simd, with_count};
use super::storage::Rows;
use crate::backend::{AttentionShape, PAGE_SLOTS, Segment};

type Sequence<'a, 'b> = (&'a Segment, &'b mut [Page]);

pub fn attend<S: Simd>(
    s: S,
    pool: &Pool,
    shape: AttentionShape,
    [q, k, v]: [&Rows; 3],
    sequences: &mut [Sequence],
    out: &mut Rows,
) {
    assert_eq!(q.cols, shape.heads * shape.head_dim);
    for (index, (segment, _)) in sequences.iter().enumerate() {
        let rows = &segment.rows;
        let apart =
            |(other, _): &Sequence| other.rows.end <= rows.start || rows.end <= other.rows.start;
        assert!(sequences[..index].iter().all(apart), "two sequences share a row");
    }
    store(s, pool, shape, [k, v], sequences);
    out.reshape(q.rows, q.cols);
    let (sequences, out) = (&*sequences, &*out);

    // A query is one head of one row. Those of a sequence that share a KV head are cut into tiles.
    let group = shape.heads / shape.kv_heads;
    let tiles = |segment: &Segment| (segment.rows.len() * group).div_ceil(QUERIES);
    let (mut each_head, mut pairs) = (0, 0);
    for (segment, _) in sequences {
        each_head += tiles(segment);
        pairs += segment.rows.len() * (segment.first_slot + segment.rows.len() + PAGE_SLOTS);
    }
    pool.run(shape.kv_heads * each_head, pairs * q.cols / 4, &|unit, scratch| {
        let (kv_head, mut index, mut sequence) = (unit / each_head, unit % each_head, 0);
        while index >= tiles(sequences[sequence].0) {
            index -= tiles(sequences[sequence].0);
            sequence += 1;
        }
        let (segment, ref pages) = sequences[sequence];
        let tile = Tile { s, shape, kv_head, pages, tree: Tree::new(segment) };
        let count = QUERIES.min(segment.rows.len() * group - index * QUERIES);
        with_count!(COUNT = count, QUERIES, {
            tile.attend::<COUNT>(
                scratch,
                std::array::from_fn(|i| {
                    let query = index * QUERIES + i;
                    let (row, head) = (query / group, kv_head * group + query % group);
                    let cols = head * shape.head_dim..(head + 1) * shape.head_dim;
                    tile::Query {
                        slot: segment.first_slot + row,
                        values: &q.row(segment.rows.start + row)[cols.clone()],
                        // SAFETY: `out` is borrowed exclusively, and every query is in one unit.
                        out: unsafe { out.part(segment.rows.start + row, cols) },
                    }
                }),
            );
        });
    });
}

fn store<S: Simd>(
    s: S,
    pool: &Pool,
    shape: AttentionShape,
    [k, v]: [&Rows; 2],
    sequences: &mut [Sequence],
) {
    let sequences = &*sequences;
    pool.run(shape.kv_heads, 8 * k.rows * k.cols, &|head, _| {
        let cols = head * shape.head_dim..(head + 1) * shape.head_dim;
        s.enter(
            #[inline(always)]
            || {
                for (segment, pages) in sequences {
                    for (row, slot) in segment.rows.clone().zip(segment.first_slot..) {
                        let pair = [&k.row(row)[cols.clone()], &v.row(row)[cols.clone()]];
                        let page = &pages[slot / PAGE_SLOTS];
                        // SAFETY: the pages are borrowed exclusively, and each unit has its own head.
                        unsafe { page.store(s, shape, head, slot % PAGE_SLOTS, pair) };
                    }
                }
            },
        );
    });
}
