//! The rows of a pass. A prompt, a decoding step and a draft tree all look alike here.

use super::ngram::NgramHash;
use queuellm_backend::Segment;

#[derive(Debug, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    /// One for each sequence.
    pub segments: Vec<Segment>,
    /// The rows whose logits are wanted, ascending.
    pub logit_rows: Vec<usize>,
    /// The tokens that sequences recalled, one sequence after another, and where each one's end.
    recalled: Vec<u32>,
    recalled_ends: Vec<u32>,
}

impl Batch {
    /// Begins the rows of a sequence that has `stored` positions in its cache.
    pub fn begin_sequence(&mut self, stored: usize) {
        self.resume_tree(stored, Vec::new());
    }

    /// Begins the rows of a sequence whose cache also holds a tree, which these rows will grow.
    pub fn resume_tree(&mut self, committed: usize, parents: Vec<u32>) {
        let rows = self.tokens.len()..self.tokens.len();
        self.segments.push(Segment {
            rows,
            first_slot: committed + parents.len(),
            committed,
            parents,
        });
        self.recalled_ends.push(self.recalled.len() as u32);
    }

    /// Tells the tokens in the slots before the sequence's first row, which n-grams reach back to: those
    /// of its committed prefix, and then those of any tree that it resumes.
    pub fn recall(&mut self, prefix: &[u32], tree: &[u32]) {
        self.recalled.extend(&prefix[prefix.len().saturating_sub(NgramHash::MOST_TOKENS - 1)..]);
        self.recalled.extend(tree);
        *self.recalled_ends.last_mut().expect("a sequence is begun first") =
            self.recalled.len() as u32;
    }

    /// The tokens that come before a row of a sequence, the nearest first, as far as they were recalled.
    pub(crate) fn ancestors(&self, sequence: usize, row: usize) -> impl Iterator<Item = u32> {
        let Segment { ref rows, first_slot, committed, ref parents } = self.segments[sequence];
        let start = sequence.checked_sub(1).map_or(0, |before| self.recalled_ends[before]);
        let recalled = &self.recalled[start as usize..self.recalled_ends[sequence] as usize];
        let parent = move |&slot: &usize| match slot.checked_sub(committed) {
            // The parent of a tree with no committed prefix wraps around.
            Some(node) => Some(parents[node] as usize).filter(|&parent| parent < slot),
            None => slot.checked_sub(1),
        };
        let slots = std::iter::successors(parent(&(first_slot + row - rows.start)), parent);
        slots.map_while(move |slot| match slot.checked_sub(first_slot) {
            Some(index) => Some(self.tokens[rows.start + index]),
            None => recalled.len().checked_sub(first_slot - slot).map(|at| recalled[at]),
        })
    }

    /// Adds the sequence's next token.
    pub fn push_token(&mut self, token: u32, wants_logits: bool) {
        let segment = self.segment();
        assert!(segment.parents.is_empty(), "plain tokens come before a tree");
        segment.committed += 1;
        let position = segment.committed - 1;
        self.push_row(token, position, wants_logits);
    }

    /// Adds a draft token, `depth` steps past the committed prefix's end, and returns its slot.
    pub fn push_node(&mut self, token: u32, parent_slot: usize, depth: usize) -> usize {
        let segment = self.segment();
        segment.parents.push(parent_slot as u32);
        let (committed, nodes) = (segment.committed, segment.parents.len());
        self.push_row(token, committed + depth - 1, true);
        committed + nodes - 1
    }

    fn push_row(&mut self, token: u32, position: usize, wants_logits: bool) {
        if wants_logits {
            self.logit_rows.push(self.tokens.len());
        }
        self.tokens.push(token);
        self.positions.push(position);
        self.segment().rows.end += 1;
    }

    fn segment(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a sequence is begun before its rows")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_follows_its_own_ancestors() {
        let mut batch = Batch::default();
        batch.begin_sequence(20);
        batch.recall(&Vec::from_iter(0..20), &[]);
        batch.push_token(20, true);
        let left = batch.push_node(31, 20, 1);
        let right = batch.push_node(32, 20, 1);
        batch.push_node(33, left, 2);
        batch.push_node(34, right, 2);
        batch.begin_sequence(0);
        batch.push_token(40, false);
        batch.push_token(41, true);
        // Two nodes that follow the prefix are stored already.
        batch.resume_tree(2, vec![1, 1]);
        batch.recall(&[50, 51], &[52, 53]);
        batch.push_node(54, 2, 2);

        let before = |sequence, row| Vec::from_iter(batch.ancestors(sequence, row).take(3));
        let tree = [[19, 18, 17], [20, 19, 18], [20, 19, 18], [31, 20, 19], [32, 20, 19]];
        assert_eq!(Vec::from_iter((0..5).map(|row| before(0, row))), tree);
        assert_eq!(
            [before(1, 5), before(1, 6), before(2, 7)],
            [vec![], vec![40], vec![52, 51, 50]]
        );
        assert_eq!(batch.ancestors(0, 0).count(), NgramHash::MOST_TOKENS - 1);
    }
}
