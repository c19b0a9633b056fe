//! Cuts attention into tiles of queries, and the positions of long tiles into pieces that fill the GPU.
//!
//! None of these choices changes a bit of the result: `kernels/softmax.cuh` says why.

use std::cmp::Reverse;
use std::ops::Range;

use super::kernels::WARP;
use crate::{AttentionShape, PAGE_SLOTS, SPAN_PAGES, Segment};

/// For the partial results of split rows. One row of 64 heads of 128 fills it at 61,000 positions, and
/// longer contexts take more launches.
pub const SCRATCH_BYTES: usize = 32 << 20;
/// The positions in a block. Spans are cut between blocks.
const BLOCK: usize = 64;
const _: () = assert!(BLOCK == SPAN_PAGES * PAGE_SLOTS);
/// The queries of a warp, and the most in a tile.
const WARP_QUERIES: usize = 16;
const TILE_QUERIES: usize = 64;
/// The dimensions of keys or values in one stage, of which shared memory holds two.
pub const STAGE_DIMS: usize = 128;
const STAGES_BYTES: usize = 2 * BLOCK * STAGE_DIMS * size_of::<u16>();
/// Wider values are summed in slices.
const SLICE_DIMS: usize = 512;
/// The floats in which a partial result has the softmax state of every slice.
const PARTIAL_STATES: usize = 8;
/// As many slices as those have room for.
pub const MAX_HEAD_DIM: usize = PARTIAL_STATES / 2 * SLICE_DIMS;
/// Pieces for each multiprocessor, so that all are busy until near the end.
const PIECES_EACH: usize = 4;

/// What the work must fit.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub multiprocessors: usize,
    pub shared_bytes: usize,
    /// For the partial results of one launch.
    pub partial_bytes: usize,
    /// A tile of so few blocks is never split.
    pub unsplit_blocks: usize,
}

impl Limits {
    pub const fn new(multiprocessors: usize, shared_bytes: usize) -> Self {
        // Four blocks take less time than a second launch.
        Self { multiprocessors, shared_bytes, partial_bytes: SCRATCH_BYTES, unsplit_blocks: 4 }
    }
}

/// The shape of a tile: some heads of one KV head, in some rows.
#[derive(Debug, Clone, Copy)]
pub struct TileShape {
    pub heads: usize,
    rows: usize,
    /// The tiles side by side that a KV head's group makes.
    pub head_sets: usize,
    pub slices: usize,
    pub query_bytes: usize,
    /// The floats in one head's partial result for one block.
    pub partial_cols: usize,
}

impl TileShape {
    fn new(shape: AttentionShape, shared_bytes: usize) -> Self {
        let (group, query_bytes) =
            (shape.heads / shape.kv_heads, (2 * shape.head_dim).next_multiple_of(128));
        let fitting = ((shared_bytes - STAGES_BYTES) / query_bytes).min(TILE_QUERIES);
        let queries =
            if fitting < WARP_QUERIES { fitting } else { fitting - fitting % WARP_QUERIES };
        let even = group.div_ceil(group.div_ceil(queries));
        let heads = even.next_multiple_of(WARP_QUERIES).min(queries).min(group);
        Self {
            heads,
            rows: queries / heads,
            head_sets: group.div_ceil(heads),
            slices: shape.value_dim().div_ceil(SLICE_DIMS),
            query_bytes,
            partial_cols: PARTIAL_STATES + shape.value_dim().next_multiple_of(8),
        }
    }
}

/// The threads that join one head's partial results.
pub fn joining_threads(shape: AttentionShape) -> usize {
    shape.value_dim().min(SLICE_DIMS).next_multiple_of(WARP)
}

/// What tiling needs to know of a [`Span`](crate::Span).
pub struct SpanOutline<'a> {
    pub segment: &'a Segment,
    pub pages: Range<usize>,
    /// Where the address of its first page is in the table of pages.
    pub first_address: usize,
    pub opens: bool,
    pub closes: bool,
}

/// A row of a span.
struct Row {
    index: usize,
    slot: usize,
    position: usize,
    /// The positions that it sees in the span.
    seen: Range<usize>,
}

impl Row {
    fn all_of(span: &SpanOutline, window: Option<usize>) -> impl Iterator<Item = Self> {
        let Segment { ref rows, first_slot, committed, ref parents } = *span.segment;
        let mut of_nodes: Vec<usize> = Vec::with_capacity(parents.len());
        for &parent in parents {
            // A tree with no committed prefix has a root whose parent wraps around.
            let above = (parent as usize).checked_sub(committed).and_then(|it| of_nodes.get(it));
            of_nodes.push(above.map_or(committed, |position| position + 1));
        }
        let held = span.pages.start * PAGE_SLOTS..span.pages.end * PAGE_SLOTS;
        rows.clone().zip(first_slot..).map(move |(index, slot)| {
            let position = slot.checked_sub(committed).map_or(slot, |node| of_nodes[node]);
            let earliest = window.map_or(0, |window| (position + 1).saturating_sub(window));
            Self { index, slot, position, seen: overlap(&(earliest..position + 1), &held) }
        })
    }

    fn seen_in(&self, blocks: &Range<usize>) -> Range<usize> {
        overlap(&self.seen, &(blocks.start * BLOCK..blocks.end * BLOCK))
    }
}

/// It is `0..0` if it is empty.
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|it| !it.is_empty()).unwrap_or(0..0)
}

/// The least range that holds all of these that are not empty.
fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let both = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
    ranges.filter(|range| !range.is_empty()).reduce(both).unwrap_or(0..0)
}

fn blocks_of(positions: Range<usize>) -> Range<usize> {
    positions.start / BLOCK..positions.end.div_ceil(BLOCK)
}

fn parent(segment: &Segment, slot: usize) -> usize {
    let node = slot.checked_sub(segment.committed);
    node.map_or(slot.wrapping_sub(1), |node| segment.parents[node] as usize)
}

struct Tile<'a> {
    span: &'a SpanOutline<'a>,
    rows: &'a [Row],
    blocks: Range<usize>,
}

/// One launch on some tiles, and then one that joins the partial results of some rows.
#[derive(Debug)]
pub struct Round {
    pub tiles: Range<usize>,
    pub split_rows: Range<usize>,
}

/// The tables of `kernels/attention.cuh`, and the launches that go through them.
pub struct Tiling {
    pub shape: TileShape,
    /// Each is a `QueryRow`, a `KeyRange` or a `QueryTile`.
    pub rows: Vec<[u32; 5]>,
    pub ranges: Vec<[u32; 9]>,
    pub tiles: Vec<[u32; 5]>,
    /// The slots of trees' positions.
    pub paths: Vec<u32>,
    pub rounds: Vec<Round>,
    pub shared_bytes: usize,
    pub partial_bytes: usize,
}

impl Tiling {
    pub fn new(attention: AttentionShape, spans: &[SpanOutline], limits: Limits) -> Self {
        let shape = TileShape::new(attention, limits.shared_bytes);
        let rows = spans.iter().map(|span| Vec::from_iter(Row::all_of(span, attention.window)));
        let rows = Vec::from_iter(rows);
        let tiles = spans.iter().zip(&rows).flat_map(|(span, rows)| {
            rows.chunks(shape.rows).map(move |rows| Tile {
                span,
                rows,
                blocks: blocks_of(hull(rows.iter().map(|it| it.seen.clone()))),
            })
        });
        let mut tiles = Vec::from_iter(tiles);
        // The GPU starts them in this order, and so ends with short ones.
        tiles.sort_by_key(|tile| Reverse(tile.blocks.len()));
        let most_rows = tiles.iter().map(|tile| tile.rows.len()).fold(0, usize::max);
        let mut tiling = Self {
            shape,
            rows: Vec::new(),
            ranges: Vec::new(),
            tiles: Vec::new(),
            paths: Vec::new(),
            rounds: Vec::new(),
            shared_bytes: STAGES_BYTES + most_rows * shape.heads * shape.query_bytes,
            partial_bytes: 0,
        };

        let copies = attention.kv_heads * shape.head_sets * shape.slices;
        let work = copies * tiles.iter().map(|tile| tile.blocks.len()).sum::<usize>();
        let row_bytes = size_of::<f32>() * attention.heads * shape.partial_cols;
        let room = limits.partial_bytes / row_bytes;
        // A tile is split if it would outlast the whole launch, even if that were all split and so moved more bytes.
        let is_long = |tile: &Tile| {
            let value_dims = attention.value_dim().min(SLICE_DIMS);
            let read = size_of::<u16>() * BLOCK * (attention.head_dim + value_dims);
            let partial = 2 * size_of::<f32>() * tile.rows.len() * shape.heads * value_dims;
            tile.blocks.len() > limits.unsplit_blocks
                && tile.rows.len() <= room
                && tile.blocks.len() * limits.multiprocessors * read > work * (read + partial)
        };
        let (long, short): (Vec<_>, Vec<_>) = tiles.into_iter().partition(is_long);
        for tile in &short {
            let first_row = tiling.add_rows(tile, &tile.blocks, 0);
            tiling.add_tile(tile, first_row, tile.blocks.clone(), false);
        }
        let pieces = (PIECES_EACH * limits.multiprocessors).div_ceil(copies);
        tiling.partial_bytes = row_bytes * tiling.add_rounds(&long, room, pieces);
        tiling
    }

    /// Splits tiles into about so many `pieces` for each round, which has `room` for the partial results
    /// of so many blocks of rows. Returns the most of that room that a round takes.
    fn add_rounds(&mut self, tiles: &[Tile], room: usize, pieces: usize) -> usize {
        let (mut rounds, mut taken, mut most) = (vec![Vec::new()], 0, 0);
        for tile in tiles {
            let mut rest = tile.blocks.clone();
            while !rest.is_empty() {
                if taken + tile.rows.len() > room {
                    rounds.push(Vec::new());
                    taken = 0;
                }
                let end = rest.end.min(rest.start + (room - taken) / tile.rows.len());
                rounds.last_mut().expect("there is one").push((tile, rest.start..end, taken));
                taken += (end - rest.start) * tile.rows.len();
                (rest.start, most) = (end, most.max(taken));
            }
        }
        for parts in rounds {
            let first_tile = self.rounds.last().map_or(0, |round| round.tiles.end);
            let first_split = self.rows.len();
            let blocks: usize = parts.iter().map(|(_, blocks, _)| blocks.len()).sum();
            for (tile, own, first_partial) in parts {
                let (first_row, step) =
                    (self.add_rows(tile, &own, first_partial), blocks.div_ceil(pieces));
                for first in own.clone().step_by(step) {
                    self.add_tile(tile, first_row, first..own.end.min(first + step), true);
                }
            }
            let (tiles, split_rows) = (first_tile..self.tiles.len(), first_split..self.rows.len());
            self.rounds.push(Round { tiles, split_rows });
        }
        most
    }

    /// Lists a tile's rows for a launch that takes them through `blocks`. Returns the index of the first.
    fn add_rows(&mut self, tile: &Tile, blocks: &Range<usize>, first_partial: usize) -> usize {
        let opens = tile.span.opens && blocks.start == tile.blocks.start;
        let closes = tile.span.closes && blocks.end == tile.blocks.end;
        let flags = usize::from(opens) | usize::from(closes) << 1;
        self.rows.extend(tile.rows.iter().enumerate().map(|(index, row)| {
            let partials = (first_partial + index * blocks.len()).wrapping_sub(blocks.start);
            let seen = row.seen_in(blocks);
            [row.index, flags, seen.start, seen.end, partials].map(|word| word as u32)
        }));
        self.rows.len() - tile.rows.len()
    }

    /// The rows share the blocks of committed positions. After those, each chain of rows has its own keys.
    fn add_tile(
        &mut self,
        tile: &Tile,
        first_row: usize,
        mut blocks: Range<usize>,
        is_split: bool,
    ) {
        let (segment, first_range) = (tile.span.segment, self.ranges.len());
        let chains = tile.rows.chunk_by(|row, next| parent(segment, next.slot) == row.slot);
        if chains.clone().nth(1).is_some() {
            let shared_end = (segment.committed / BLOCK).clamp(blocks.start, blocks.end);
            self.add_range(tile.span, first_row, tile.rows, &(blocks.start..shared_end));
            blocks.start = shared_end;
        }
        let mut end_row = first_row;
        for chain in chains {
            self.add_range(tile.span, end_row, chain, &blocks);
            end_row += chain.len();
        }
        let tile = [first_row, end_row, first_range, self.ranges.len(), is_split.into()];
        self.tiles.push(tile.map(|word| word as u32));
    }

    /// Any positions of a tree in `blocks` are those of the last row's ancestors.
    fn add_range(&mut self, span: &SpanOutline, first: usize, rows: &[Row], blocks: &Range<usize>) {
        let seen = rows.iter().map(|row| row.seen_in(blocks)).filter(|seen| !seen.is_empty());
        let Some(common) = seen.clone().reduce(|a, b| overlap(&a, &b)) else { return };
        let (any, last) = (hull(seen), &rows[rows.len() - 1]);
        // A row that is in the slot of its position has all of its ancestors in theirs.
        let in_place = if last.slot == last.position { any.end } else { span.segment.committed };
        let looked_up = overlap(&any, &(in_place..any.end));
        let start = self.paths.len();
        if !looked_up.is_empty() {
            let slots =
                std::iter::successors(Some(last.slot), |&it| Some(parent(span.segment, it)));
            let slots = slots.skip(last.position + 1 - looked_up.end).take(looked_up.len());
            self.paths.extend(slots.map(|slot| slot as u32));
            self.paths[start..].reverse();
        }
        let (pages, path) = (
            span.first_address.wrapping_sub(span.pages.start),
            start.wrapping_sub(looked_up.start),
        );
        let (end, Range { start: common_first, end: common_end }) = (first + rows.len(), common);
        let range =
            [first, end, any.start, any.end, common_first, common_end, in_place, pages, path];
        self.ranges.push(range.map(|word| word as u32));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: Limits = Limits::new(132, 227 << 10);

    /// Each sequence has so many new rows, and then so many positions.
    fn tiling(shape: AttentionShape, sequences: &[(usize, usize)], limits: Limits) -> Tiling {
        let segments = Vec::from_iter(sequences.iter().map(|&(rows, committed)| Segment {
            rows: 0..rows,
            first_slot: committed - rows,
            committed,
            parents: Vec::new(),
        }));
        let spans = segments.iter().map(|segment| {
            let pages = segment.pages_seen(None);
            SpanOutline { segment, pages, first_address: 0, opens: true, closes: true }
        });
        let tiling = Tiling::new(shape, &Vec::from_iter(spans), limits);
        assert!(tiling.partial_bytes <= limits.partial_bytes);
        assert!(tiling.shared_bytes <= limits.shared_bytes);
        tiling
    }

    fn launches(tiling: &Tiling) -> usize {
        tiling.rounds.iter().map(|round| 1 + usize::from(!round.split_rows.is_empty())).sum()
    }

    #[test]
    fn one_row_fills_the_gpu_in_two_launches_and_a_prompt_in_one() {
        let qwen = AttentionShape::new(64, 4, 128);
        let row = tiling(qwen, &[(1, 32_768)], H100);
        assert_eq!((launches(&row), 4 * row.tiles.len()), (2, 512));
        assert_eq!(launches(&tiling(qwen, &[(1, 256)], H100)), 1);
        let prompt = tiling(qwen, &[(4096, 32_768)], H100);
        assert_eq!((launches(&prompt), prompt.tiles.len(), prompt.partial_bytes), (1, 1024, 0));
    }

    #[test]
    fn only_the_long_sequence_of_a_batch_is_split() {
        let sequences = [vec![(1, 1000); 255], vec![(1, 50_000)]].concat();
        let batch = tiling(AttentionShape::new(64, 8, 128), &sequences, H100);
        assert_eq!((batch.rounds.len(), batch.rounds[0].split_rows.len()), (1, 1));
    }

    #[test]
    fn wide_heads_keep_within_scratch_and_shared_memory() {
        let deepseek = AttentionShape { latent: Some(512), ..AttentionShape::new(128, 1, 576) };
        for (shared_kib, heads) in [(64, 16), (99, 48), (227, 64)] {
            let limits = Limits { shared_bytes: shared_kib << 10, ..H100 };
            let row = tiling(deepseek, &[(1, 32_000)], limits);
            assert_eq!((row.shape.heads, row.rounds.len()), (heads, 4));
            tiling(AttentionShape::new(4096, 2, MAX_HEAD_DIM), &[(3, 1000)], limits);
        }
    }
}
