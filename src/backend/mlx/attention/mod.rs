//! Attention for all the sequences of a layer, in as few launches as Metal's buffer arguments allow.
//!
//! The kernel finds a position in the slot of the same number. So a tree's last blocks are first
//! copied, for each path, into position order.

mod grid;
pub mod page;
mod tile;

use std::collections::BTreeMap;
use std::ops::Range;

use super::Mlx;
use super::copy::Order;
use super::launch::Bindings;
use super::memory::View;
use super::rows::Rows;
use crate::{AttentionShape, PAGE_SLOTS, PageRef, SPAN_PAGES, Span};
use grid::{Grid, OPERANDS, STATE_VALUES, Work};
use page::Layout;
use queuellm_base::error::Result;
use tile::{BLOCK, Branch, Tile};

/// In one launch, which bounds the host's list of moves.
const MOST_BRANCHES: usize = 128;

/// A span's pages.
struct Context<'a> {
    first_page: usize,
    pages: Vec<View<'a>>,
}

impl<'a> Context<'a> {
    fn of_blocks(&self, blocks: Range<usize>) -> &[View<'a>] {
        let index = |block: usize| (block * SPAN_PAGES - self.first_page).min(self.pages.len());
        &self.pages[index(blocks.start)..index(blocks.end)]
    }
}

/// What a tree needs of scratch memory, at the least.
pub fn least_scratch_bytes(shape: AttentionShape) -> usize {
    SPAN_PAGES * Layout::new(shape).page_bytes()
}

impl Mlx {
    pub(super) fn attend_spans(
        &self,
        shape: AttentionShape,
        q: &Rows,
        sinks: Option<&Rows>,
        spans: &[Span<'_, Self>],
        [state, out]: [&mut Rows; 2],
    ) -> Result<()> {
        spans.iter().for_each(|span| span.check(shape));
        assert_eq!(q.cols, shape.heads * shape.head_dim);
        state.reshape(q.rows, shape.heads * STATE_VALUES);
        out.reshape(q.rows, shape.heads * shape.value_dim());
        let (pool, len) = (self.pool.lock(), Layout::new(shape).page_bytes());
        let contexts = Vec::from_iter(spans.iter().map(|span| {
            let pages = span.pages.iter().map(|page| match *page {
                PageRef::Held(page) => pool.view(page).part(0..len),
                PageRef::Read { buffer, start } => buffer.0.all().part(start..start + len),
            });
            Context { first_page: span.first_page, pages: pages.collect() }
        }));

        // Prompts and decoding sequences have tiles of different sizes.
        let grid = Grid { mlx: self, shape, q, sinks, state, out, matrices: 1 };
        let (mut by_size, mut branches) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (span, context) in spans.iter().zip(&contexts) {
            let grid = grid.for_rows(span.segment.rows.len());
            let (tiles, own) = tile::divide(span, shape.window, grid.tile_rows());
            by_size.entry(grid.matrices).or_default().push((context, tiles));
            branches.extend(own.into_iter().map(|branch| (context, branch)));
        }
        for (matrices, sequences) in by_size {
            attend_in_place(Grid { matrices, ..grid }, sequences)?;
        }
        let rows = branches.iter().map(|(_, branch)| branch.tile.rows.len()).max();
        rows.map_or(Ok(()), |rows| attend_branches(grid.for_rows(rows), &branches))
    }
}

/// A sequence on its way through its blocks.
struct Visit<'a> {
    context: &'a Context<'a>,
    tiles: Vec<Tile>,
    rows: usize,
    /// The blocks that the next launch takes, and the end of them all.
    next: Range<usize>,
    end: usize,
}

/// Sequences join a launch a block at a time, in turn, for as long as its buffers and its time allow. That suits both
/// pages that were allocated along one sequence, and those that were allocated across a batch.
fn attend_in_place(grid: Grid<'_>, sequences: Vec<(&Context<'_>, Vec<Tile>)>) -> Result<()> {
    let mut visits = Vec::from_iter(sequences.into_iter().map(|(context, tiles)| {
        let blocks = tiles.iter().map(|tile| tile.blocks.clone()).filter(|it| !it.is_empty());
        let blocks = blocks.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let first = context.first_page / SPAN_PAGES;
        let Range { start, end } = blocks.unwrap_or(first..first);
        let rows = tiles.iter().map(|tile| tile.rows.len()).sum();
        Visit { context, tiles, rows, next: start..start, end }
    }));
    while !visits.is_empty() {
        let (mut bindings, mut growing) = (Bindings::beside(OPERANDS), Vec::from_iter(&mut visits));
        let (shape, most_flops, mut flops) = (grid.shape, grid.mlx.tuning.most_flops, 0);
        while !growing.is_empty() {
            growing.retain_mut(|Visit { context, rows, next, end, .. }| {
                let pages = || context.of_blocks(next.end..next.end + 1).iter().copied();
                let grows = next.end < *end && flops < most_flops && bindings.admit(pages());
                let each_row = 2 * BLOCK * shape.heads * (shape.head_dim + shape.value_dim());
                flops += usize::from(grows) * *rows * each_row;
                next.end += usize::from(grows);
                grows
            });
        }
        let (mut work, mut pages) = (Vec::new(), Vec::new());
        visits.retain_mut(|Visit { context, tiles, next, end, .. }| {
            let now = std::mem::replace(next, next.end..next.end);
            let (first, is_done) = (pages.len(), now.end == *end);
            pages.extend(context.of_blocks(now.clone()));
            for tile in tiles.iter() {
                if let Some(tile) = tile.within(now.clone()) {
                    let index =
                        |block: usize| (first + SPAN_PAGES * (block - now.start)).min(pages.len());
                    work.push(Work {
                        pages: index(tile.blocks.start)..index(tile.blocks.end),
                        tile,
                    });
                } else if is_done && tile.blocks.is_empty() {
                    work.push(Work { tile: tile.clone(), pages: 0..0 });
                }
            }
            !is_done
        });
        // The longest go first, so that none is left to run alone at the end.
        work.sort_by_key(|it| std::cmp::Reverse(it.tile.blocks.len()));
        grid.attend(&work, &pages)?;
        if flops > most_flops / 8 {
            grid.mlx.progress.end_batch();
        }
    }
    Ok(())
}

/// Every branch's first block, then every second block, and so on, as many at once as scratch holds.
fn attend_branches(grid: Grid<'_>, branches: &[(&Context<'_>, Branch)]) -> Result<()> {
    let (layout, block_bytes) = (Layout::new(grid.shape), least_scratch_bytes(grid.shape));
    let (scratch, len) = (grid.mlx.scratch(block_bytes)?, layout.page_bytes());
    let longest = branches.iter().map(|(_, branch)| branch.tile.blocks.len()).fold(0, usize::max);
    for depth in 0..longest {
        let parts = Vec::from_iter(branches.iter().filter_map(|(context, branch)| {
            let block = branch.tile.blocks.start + depth;
            Some((context, branch, branch.tile.within(block..block + 1)?))
        }));
        for parts in parts.chunks((scratch.all().len / block_bytes).min(MOST_BRANCHES)) {
            let (mut work, mut pages, mut moves) = (Vec::new(), Vec::new(), Vec::new());
            for (context, branch, tile) in parts {
                let (first, start, end) = (pages.len(), tile.blocks.start * BLOCK, branch.end());
                for start in (start..end.min(start + BLOCK)).step_by(PAGE_SLOTS) {
                    let copy = scratch.all().part(pages.len() * len..(pages.len() + 1) * len);
                    // Slots that no row sees are filled too, since scratch may hold anything.
                    moves.extend((start..start + PAGE_SLOTS).map(|position| {
                        let slot = branch.slot(position.min(end - 1));
                        let page = context.pages[slot / PAGE_SLOTS - context.first_page];
                        [layout.slot(page, slot), layout.slot(copy, position)]
                    }));
                    pages.push(copy);
                }
                work.push(Work { tile: tile.clone(), pages: first..pages.len() });
            }
            grid.mlx.copy_scattered(&moves, Order::Any);
            grid.attend_whole(&work, &pages);
        }
    }
    Ok(())
}
