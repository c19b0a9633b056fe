//! Divides the rows of a span into tiles: rows that find the same slot at every position they see.

use std::ops::Range;
use std::rc::Rc;

use crate::mlx::Mlx;
use crate::{PAGE_SLOTS, SPAN_PAGES, Span};

/// The positions whose keys are scored together. A span is never cut inside them.
pub const BLOCK: usize = SPAN_PAGES * PAGE_SLOTS;

pub struct Tile {
    /// Its index among the spans of the call.
    pub span: usize,
    /// Each row of the pass, with the positions that it sees.
    pub rows: Vec<(usize, Range<usize>)>,
    pub blocks: Range<usize>,
    /// Whether these blocks are the rows' first, and whether they are their last.
    pub opens: bool,
    pub closes: bool,
    committed: usize,
    /// The slots at the positions from the committed prefix's end on.
    path: Rc<[usize]>,
}

impl Tile {
    /// The slot at a position, if any of the rows sees it.
    pub fn slot(&self, position: usize) -> Option<usize> {
        let in_tree = position.checked_sub(self.committed);
        let is_seen = self.rows.iter().any(|(_, seen)| seen.contains(&position));
        is_seen.then(|| in_tree.map_or(position, |depth| self.path[depth]))
    }
}

/// Tiles of up to `most` rows, in two rounds. A tree's rows share the blocks that are all committed in the
/// first. In the second, only those on one path share a tile.
pub fn divide(spans: &[Span<'_, Mlx>], window: Option<usize>, most: usize) -> [Vec<Tile>; 2] {
    let (mut shared, mut by_path) = (Vec::new(), Vec::new());
    for (index, span) in spans.iter().enumerate() {
        let (segment, committed, first) =
            (span.segment, span.segment.committed, span.segment.first_slot);
        let parent = |&slot: &usize| {
            let parent = segment.parents[slot - committed] as usize;
            (committed..slot).contains(&parent).then_some(parent)
        };
        let end = first + segment.rows.len();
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
            let rows = Vec::from_iter(slots.iter().map(row));
            let start = rows.iter().map(|(_, seen)| seen.start / BLOCK).min().unwrap_or(0);
            let end = rows.iter().map(|(_, seen)| seen.end.div_ceil(BLOCK)).max().unwrap_or(0);
            let blocks = start.max(within.start)..end.min(within.end);
            Tile { span: index, rows, blocks, opens, closes, committed, path: Rc::default() }
        };

        let pages = span.first_page..span.first_page + span.pages.len();
        let blocks = pages.start / SPAN_PAGES..pages.end.div_ceil(SPAN_PAGES);
        // Only the last span reaches the tree.
        let tree = if span.closes { committed.clamp(first, end)..end } else { end..end };
        for slots in Vec::from_iter(first..tree.start).chunks(most) {
            shared.push(tile(slots, blocks.clone(), [span.opens, span.closes]));
        }
        for slots in Vec::from_iter(tree.clone()).chunks(most) {
            shared.push(tile(slots, blocks.start..committed / BLOCK, [span.opens, false]));
        }
        let mut is_placed = vec![false; tree.len()];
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
                by_path.push(Tile { path: Rc::clone(&path), ..tile });
            }
        }
    }
    [shared, by_path]
}
