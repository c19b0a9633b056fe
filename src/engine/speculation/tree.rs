//! A tree of guesses at a request's next tokens. Its root is the last token that is certain.

use std::ops::Range;

use tracing::Span;

use super::calibration::Guess;
use crate::constraint::GrammarPosition;
use queuellm_models::Batch;
use queuellm_telemetry::TRACE_TARGET;
use queuellm_text::TokenId;

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

#[derive(Debug, Default)]
pub struct Node {
    pub token: TokenId,
    pub parent: NodeId,
    pub depth: usize,
    /// The chance that the target takes the whole path to here. It is below the parent's, so the
    /// likeliest nodes always form a tree.
    pub chance: f32,
    pub guess: Guess,
    /// Set once the node has been expanded.
    pub children: Option<Range<NodeId>>,
    /// Where the grammar stands after this token, once that has been needed.
    pub place: Option<GrammarPosition>,
    /// Its slot in the model proposer's cache, if that model has read it.
    pub draft_slot: Option<usize>,
    /// Its row among the request's rows, if it is in the pass. The root's is zero.
    row: Option<usize>,
}

/// Empty for a request that is not being drafted for.
#[derive(Debug, Default)]
pub struct Tree {
    /// Parents come before their children.
    pub nodes: Vec<Node>,
    scheduled: usize,
    /// The nodes that the target has confirmed, after the root.
    confirmed: Vec<NodeId>,
    /// The target has left the tree.
    diverged: bool,
}

impl Tree {
    pub fn new(token: TokenId, place: Option<GrammarPosition>) -> Self {
        let root = Node { token, chance: 1.0, place, row: Some(0), ..Node::default() };
        Self { nodes: vec![root], ..Self::default() }
    }

    /// Gives a node its children: tokens, each with its guess and its chance given the parent.
    pub fn expand(
        &mut self,
        parent: NodeId,
        children: impl IntoIterator<Item = (TokenId, Guess, f32)>,
    ) {
        let first = self.nodes.len();
        let (depth, reached) = (self.nodes[parent].depth + 1, self.nodes[parent].chance);
        self.nodes.extend(children.into_iter().map(|(token, guess, chance)| Node {
            token,
            parent,
            depth,
            chance: reached * chance,
            guess,
            ..Node::default()
        }));
        self.nodes[parent].children = Some(first..self.nodes.len());
    }

    /// The tokens after the root, up to and including a node's.
    pub fn path(&self, mut node: NodeId) -> Vec<TokenId> {
        let mut path = vec![0; self.nodes[node].depth];
        for token in path.iter_mut().rev() {
            (*token, node) = (self.nodes[node].token, self.nodes[node].parent);
        }
        path
    }

    /// Puts exactly these nodes in the pass. They must include their own ancestors.
    pub fn schedule(&mut self, mut scheduled: Vec<NodeId>) {
        self.nodes.iter_mut().skip(1).for_each(|node| node.row = None);
        scheduled.sort_unstable();
        self.scheduled = scheduled.len();
        (1..).zip(scheduled).for_each(|(row, node)| self.nodes[node].row = Some(row));
    }

    pub fn scheduled(&self) -> usize {
        self.scheduled
    }

    /// The depth of the deepest scheduled node.
    pub fn depth(&self) -> usize {
        let scheduled = self.nodes.iter().filter(|node| node.row.is_some());
        scheduled.map(|node| node.depth).max().unwrap_or(0)
    }

    pub fn add_to_batch(&self, batch: &mut Batch, root_slot: usize) {
        for node in self.nodes.iter().skip(1).filter(|node| node.row.is_some()) {
            let parent_row =
                self.nodes[node.parent].row.expect("a node is scheduled after its parent");
            batch.push_node(node.token, root_slot + parent_row, node.depth);
        }
    }

    /// Moves on by the target's next token. Returns the row that has the logits after it, if any.
    pub fn follow(&mut self, token: TokenId) -> Option<usize> {
        let at = self.nodes.get(self.confirmed.last().copied().unwrap_or(ROOT))?;
        let child =
            at.children.clone().and_then(|mut ids| ids.find(|&id| self.nodes[id].token == token));
        self.diverged = child.is_none();
        self.confirmed.extend(child);
        self.nodes[child?].row
    }

    pub fn confirmed(&self) -> impl Iterator<Item = &Node> {
        self.confirmed.iter().map(|&id| &self.nodes[id])
    }

    /// The rows of the confirmed nodes that were in the pass, counted from the root's.
    pub fn confirmed_rows(&self) -> impl Iterator<Item = usize> {
        self.confirmed().map_while(|node| node.row)
    }

    /// For each token that the target has chosen, the guesses at it, and whether each was right.
    pub fn verdicts(&self) -> impl Iterator<Item = impl Iterator<Item = (Guess, bool)>> {
        let judged = self.confirmed.len() + usize::from(self.diverged);
        let parents = [ROOT].into_iter().chain(self.confirmed.iter().copied()).take(judged);
        parents.enumerate().map(move |(step, parent)| {
            let children = self.nodes[parent].children.clone().unwrap_or_default();
            children.map(move |id| (self.nodes[id].guess, self.confirmed.get(step) == Some(&id)))
        })
    }

    /// The span that covers this tree's verification.
    pub fn verify_span(&self) -> Span {
        if self.scheduled == 0 {
            return Span::none();
        }
        tracing::info_span!(
            target: TRACE_TARGET,
            "verify",
            nodes = self.scheduled as i64,
            depth = self.depth() as i64,
            accepted_tokens = tracing::field::Empty,
        )
    }
}
