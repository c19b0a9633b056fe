//! Which positions a row sees, and which slots hold them.

use queuellm_backend::Segment;

/// A row's own position and all before it.
pub struct View {
    /// Positions below this one are in the slots of the same number.
    pub in_place: usize,
    /// The slots of the positions from there on, ascending.
    path: Vec<usize>,
}

impl View {
    pub fn of_rows(segment: &Segment) -> impl Iterator<Item = Self> {
        let Segment { first_slot, committed, ref parents, .. } = *segment;
        // A root with no committed prefix has a parent that wraps around.
        let after_parent = move |slot: usize| parents[slot - committed].wrapping_add(1) as usize;
        let chain =
            (committed..committed + parents.len()).take_while(|&slot| after_parent(slot) == slot);
        let chain_end = committed + chain.count();
        (first_slot..first_slot + segment.rows.len()).map(move |slot| {
            let (mut in_place, mut path) = (slot + 1, Vec::new());
            while in_place > chain_end {
                path.push(in_place - 1);
                in_place = after_parent(in_place - 1);
            }
            path.reverse();
            Self { in_place, path }
        })
    }

    pub fn len(&self) -> usize {
        self.in_place + self.path.len()
    }

    pub fn is_in_place(&self) -> bool {
        self.path.is_empty()
    }

    pub fn slot(&self, position: usize) -> usize {
        position.checked_sub(self.in_place).map_or(position, |depth| self.path[depth])
    }

    /// The slots of its last positions.
    pub fn last(&self, count: usize) -> impl Iterator<Item = usize> {
        (self.len().saturating_sub(count)..self.len()).map(|position| self.slot(position))
    }
}
