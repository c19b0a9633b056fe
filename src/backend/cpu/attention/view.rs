//! Which positions a row sees, and which slots hold them.

use std::ops::Range;

use crate::Segment;

/// A sequence's slots, with the opening chain of its tree counted as committed.
#[derive(Clone, Copy)]
pub struct Tree<'a> {
    segment: &'a Segment,
    /// Slots below this one hold the positions of the same number.
    in_place: usize,
}

/// What one row sees.
#[derive(Clone, Copy, Default)]
pub struct View {
    slot: usize,
    /// It sees the positions from `start` up to `end`.
    pub start: usize,
    pub end: usize,
    /// Those below this one are in the slots of the same number. The rest are in the tree.
    pub in_place: usize,
}

impl<'a> Tree<'a> {
    pub fn new(segment: &'a Segment) -> Self {
        let slots = segment.parents.iter().zip(segment.committed..);
        let chain = slots.take_while(|&(parent, slot)| parent.wrapping_add(1) as usize == slot);
        Self { segment, in_place: segment.committed + chain.count() }
    }

    /// One more than the parent of a slot of the tree, so zero if it has none.
    fn after_parent(&self, slot: usize) -> usize {
        let after = self.segment.parents[slot - self.segment.committed].wrapping_add(1) as usize;
        assert!(after <= slot, "slot {slot} comes before its parent");
        after
    }

    pub fn view(&self, slot: usize, window: Option<usize>) -> View {
        let (mut in_place, mut depth) = (slot + 1, 0);
        while in_place > self.in_place {
            (in_place, depth) = (self.after_parent(in_place - 1), depth + 1);
        }
        let end = in_place + depth;
        View { slot, start: window.map_or(0, |window| end.saturating_sub(window)), end, in_place }
    }

    /// Fills `slots` with the slots of some of a view's positions in the tree.
    pub fn find(&self, view: View, positions: Range<usize>, slots: &mut [u32]) {
        let mut after = view.slot + 1;
        for position in (positions.start..view.end).rev() {
            if position < positions.end {
                slots[position - positions.start] = (after - 1) as u32;
            }
            after = self.after_parent(after - 1);
        }
    }
}
