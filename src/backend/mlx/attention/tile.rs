//! Divides the rows of a span into tiles: rows that find the same slot at every position they see.

use std::ops::Range;
use std::rc::Rc;

use crate::mlx::Mlx;
use crate::{PAGE_SLOTS, SPAN_PAGES, Span};

/// The positions whose keys are scored together. A span is never cut inside them.
pub const BLOCK: usize = SPAN_PAGES * PAGE_SLOTS;

#[derive(Clone)]
pub struct Tile {
    /// Each row of the pass, with the positions that it sees.
    pub rows: Rc<[(usize, Range<usize>)]>,
    pub blocks: Range<usize>,
    /// Whether these blocks are the rows' first, and whether they are their last.
    pub opens: bool,
    pub closes: bool,
}

impl Tile {
    /// Its work among some blocks, if it has any.
    pub fn within(&self, blocks: Range<usize>) -> Option<Self> {
        let blocks = blocks.start.max(self.blocks.start)..blocks.end.min(self.blocks.end);
        (!blocks.is_empty()).then(|| Self {
            rows: Rc::clone(&self.rows),
            opens: self.opens && blocks.start == self.blocks.start,
            closes: self.closes && blocks.end == self.blocks.end,
            blocks,
        })
    }
}

/// Rows on one path through a tree, from the block in which the tree begins.
pub struct Branch {
    pub tile: Tile,
    committed: usize,
    /// The slots at the positions from the committed prefix's end on.
    path: Rc<[usize]>,
}

impl Branch {
    /// The end of the positions that any of its rows sees.
    pub fn end(&self) -> usize {
        self.tile.rows.iter().map(|(_, seen)| seen.end).fold(0, usize::max)
    }

    pub fn slot(&self, position: usize) -> usize {
        position.checked_sub(self.committed).map_or(position, |depth| self.path[depth])
    }
}

/// Tiles of up to `most` rows, over the blocks whose slots are their positions, and then the branches.
/// A tile has no blocks only if it must open or close its rows all the same.
pub fn divide(
    span: &Span<'_, Mlx>,
    window: Option<usize>,
    most: usize,
) -> (Vec<Tile>, Vec<Branch>) {
    let (segment, first) = (span.segment, span.segment.first_slot);
    let end = first + segment.rows.len();
    // A chain lies where its positions belong.
    let mut links = (segment.committed..).zip(&segment.parents).skip(1);
    let is_chain = links.all(|(slot, &parent)| parent as usize == slot - 1);
    let committed = if is_chain { end } else { segment.committed };

    let parent = |&slot: &usize| {
        let parent = segment.parents[slot - committed] as usize;
        (committed..slot).contains(&parent).then_some(parent)
    };
    let mut depths = Vec::new();
    for slot in committed..end {
        depths.push(parent(&slot).map_or(0, |parent| depths[parent - committed] + 1));
    }
    let row = |&slot: &usize| {
        let end = 1 + slot.checked_sub(committed).map_or(slot, |node| committed + depths[node]);
        let start = window.map_or(0, |window| end.saturating_sub(window));
        (segment.rows.start + slot - first, start..end)
    };
    let tile = |slots: &[usize], within: Range<usize>, [opens, closes]: [bool; 2]| {
        let rows: Rc<[_]> = slots.iter().map(row).collect();
        let start = rows.iter().map(|(_, seen)| seen.start / BLOCK).min().unwrap_or(0);
        let end = rows.iter().map(|(_, seen)| seen.end.div_ceil(BLOCK)).max().unwrap_or(0);
        Tile { rows, blocks: start.max(within.start)..end.min(within.end), opens, closes }
    };

    let pages = span.first_page..span.first_page + span.pages.len();
    let blocks = pages.start / SPAN_PAGES..pages.end.div_ceil(SPAN_PAGES);
    // Only the last span reaches the tree.
    let tree = if span.closes { committed.clamp(first, end)..end } else { end..end };
    let mut tiles = Vec::new();
    for slots in Vec::from_iter(first..tree.start).chunks(most) {
        tiles.push(tile(slots, blocks.clone(), [span.opens, span.closes]));
    }
    for slots in Vec::from_iter(tree.clone()).chunks(most) {
        tiles.push(tile(slots, blocks.start..committed / BLOCK, [span.opens, false]));
    }
    tiles.retain(|tile| tile.opens || tile.closes || !tile.blocks.is_empty());

    let (mut branches, mut is_placed) = (Vec::new(), vec![false; tree.len()]);
    for leaf in tree.clone().rev() {
        if is_placed[leaf - tree.start] {
            continue;
        }
        let mut path = Vec::from_iter(std::iter::successors(Some(leaf), parent));
        let mut place = |slot: &usize| {
            tree.contains(slot) && !std::mem::replace(&mut is_placed[slot - tree.start], true)
        };
        let own = Vec::from_iter(path.iter().copied().take_while(&mut place));
        path.reverse();
        let path = Rc::<[usize]>::from(path);
        for slots in own.chunks(most) {
            let tile = tile(slots, committed / BLOCK..usize::MAX, [false, true]);
            branches.push(Branch { tile, committed, path: Rc::clone(&path) });
        }
    }
    (tiles, branches)
}
