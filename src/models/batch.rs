//! The rows of a pass. A prompt, a decoding step and a draft tree all look alike here.

use queuellm_backend::Segment;

#[derive(Debug, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    /// One for each sequence.
    pub segments: Vec<Segment>,
    /// The rows whose logits are wanted, ascending.
    pub logit_rows: Vec<usize>,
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
        let (last, nodes) = (segment.committed - 1, segment.parents.len());
        self.push_row(token, last + depth, true);
        last + nodes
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
