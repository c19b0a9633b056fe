//! Chooses the next term under a grammar by the probability of all of it.
//!
//! A term's weight is the probability of its likeliest spelling, times the probability that the model
//! ends it there. No node weighs less than what follows it, so a best-first search finds the best term
//! without scoring the others. The term is then output as the grammar has it.

mod evaluation;
mod guesses;
mod nodes;

use serde::{Deserialize, Serialize};

pub use self::nodes::spellings;
use self::nodes::{Edge, Node, Term};
use super::frontier::{DIVE, Frontier};
use super::rows::{Link, NodeId, ROOT, SLOT_BYTES};
use super::{Context, SearchCosts};
use crate::constraint::{GrammarConstraint, GrammarPosition};
use crate::{SampledToken, Scored};
use queuellm_text::TokenId;

/// A longer term is weighed in parts of so many tokens.
pub const MOST_TERM_TOKENS: usize = 32;
pub const ROWS_IN_A_PASS: usize = 256;
/// The nodes and the edges that one choice may take before it settles for the terms that it has found.
/// With none found, it may take a quarter more to reach any.
const MOST_NODES: usize = 256;
const MOST_EDGES: usize = 6144;
/// At a temperature, a term is never drawn if it is less likely than the best by this factor.
const LEAST_ODDS: f32 = 1e-3;

/// A token's place in a term that was chosen whole. Journals store it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TermPart {
    /// The same choice gives the next token too.
    Inside,
    /// The term ends with it, and is not the start of a longer one.
    Last,
}

impl SearchCosts {
    /// For a request that reports so many likeliest tokens.
    pub fn of_terms(top: usize) -> Self {
        let nodes = (MOST_NODES * 5 / 4 + MOST_TERM_TOKENS) * Node::bytes_with(0, top);
        let edges = (MOST_EDGES * 5 / 4 + MOST_TERM_TOKENS * nodes::WIDE_EDGES) * size_of::<Edge>();
        let bytes = nodes + edges + guesses::MOST_BYTES + 2 * ROWS_IN_A_PASS * SLOT_BYTES;
        Self { depth: MOST_TERM_TOKENS, bytes: bytes as u64, ..Self::default() }
    }
}

/// Whether the committed text is followed by a choice among terms.
pub fn is_choice(constraint: &mut GrammarConstraint) -> bool {
    let GrammarPosition::Answer(state) = constraint.place() else { return false };
    let follows_term = constraint.follows_term();
    nodes::is_choice(constraint.matcher(), state, follows_term)
}

pub enum Outcome {
    /// For the logits of [`TermSearch::needed`].
    Waiting,
    /// Within its limits it has found none that the model can write.
    NoTerm,
    /// Each with the node whose logits come before it.
    Tokens(Vec<(NodeId, SampledToken)>),
}

/// A node, or the edge of one that leads to it.
#[derive(Clone, Copy)]
enum Place {
    Node(NodeId),
    Edge(NodeId, usize),
}

struct Exploration {
    /// With their weights. The node that begins the choice stands for ending the answer.
    found: Vec<(f64, NodeId)>,
    frontier: Frontier<(Place, f64)>,
    /// Nothing that weighs less can be chosen.
    floor: f64,
    /// The node that it cannot go on without.
    awaited: Option<NodeId>,
}

pub struct TermSearch {
    nodes: Vec<Node>,
    /// Where the present choice begins. Unset once it has no node for the next.
    root: Option<NodeId>,
    pub needed: NodeId,
    /// The winner, while the tokens of its term are being scored.
    chosen: Option<NodeId>,
    /// What the nodes take that the present choice had not asked for.
    guessed_bytes: usize,
}

impl TermSearch {
    pub fn new(token: TokenId, context: &mut Context<'_>) -> Self {
        let mut search = Self {
            nodes: Vec::new(),
            root: Some(ROOT),
            needed: ROOT,
            chosen: None,
            guessed_bytes: 0,
        };
        search.add_root(token, context);
        search
    }

    pub fn link(&self, node: NodeId) -> Link {
        self[node].link
    }

    fn root(&self) -> NodeId {
        self.root.unwrap_or(ROOT)
    }

    /// The caller must accept any tokens before it calls again.
    pub fn decide(&mut self, context: &mut Context<'_>) -> Outcome {
        let Some(root) = self.root else { return Outcome::Waiting };
        if self.chosen.is_none() {
            let exploration = self.explore(context);
            if let Some(node) = exploration.awaited {
                self.needed = self[node].row;
                return Outcome::Waiting;
            }
            self.chosen = self.draw(exploration, context);
        }
        let Some(chosen) = self.chosen else { return Outcome::NoTerm };
        let Some(Term { tokens, is_cut, .. }) = self[chosen].term.clone() else {
            let end = self[root].evaluation.as_ref().and_then(|it| it.end);
            let end = end.map(|(token, logprob)| self.output(root, token, logprob, None, context));
            self.root = None;
            return end.map_or(Outcome::NoTerm, |end| Outcome::Tokens(vec![end]));
        };
        let path = self.follow(root, &tokens, context);
        let unscored = self.unscored(&path, context).next();
        if let Some(node) = unscored {
            self.needed = self[node].row;
            return Outcome::Waiting;
        }
        let output = path.iter().zip(&tokens).enumerate().map(|(at, (&node, &token))| {
            let last = (!is_cut).then_some(TermPart::Last);
            let part = if at + 1 < tokens.len() { Some(TermPart::Inside) } else { last };
            let logprob = self[node].edge(token).map_or(f32::NAN, |edge| edge.logprob);
            self.output(node, token, logprob, part, context)
        });
        let output = output.collect();
        (self.root, self.chosen) = (self[path[tokens.len()]].next.filter(|_| !is_cut), None);
        self.needed = self[self.root()].row;
        Outcome::Tokens(output)
    }

    fn output(
        &self,
        after: NodeId,
        token: TokenId,
        logprob: f32,
        term: Option<TermPart>,
        context: &Context<'_>,
    ) -> (NodeId, SampledToken) {
        let evaluation = self[after].evaluation.as_ref().expect("its row was computed");
        let scored = || Scored { token, logprob, top: evaluation.top.clone() };
        let (scored, removed) = (context.job.params.logprobs.then(scored), evaluation.removed);
        (self[after].row, SampledToken { token, scored, removed, term })
    }

    /// The nodes of a path whose logits are still needed to output the tokens after them.
    fn unscored(&self, path: &[NodeId], context: &Context<'_>) -> impl Iterator<Item = NodeId> {
        let wants_logprobs = context.job.params.logprobs;
        let is_unscored = move |pair: &&[NodeId]| {
            let (node, token) = (&self[pair[0]], self[pair[1]].link.token);
            node.evaluation.is_none()
                || wants_logprobs && node.edge(token).is_some_and(|edge| edge.logprob.is_nan())
        };
        path.windows(2).filter(is_unscored).map(|pair| pair[0])
    }

    /// Searches from the start of the choice, with all logits that are known. It takes the same steps
    /// whichever others are known too.
    fn explore(&mut self, context: &mut Context<'_>) -> Exploration {
        let sampler = context.job.sampler;
        let odds = if sampler.top_k == 1 { 1.0 } else { sampler.min_p.max(LEAST_ODDS) };
        let margin = f64::from(-sampler.temperature * odds.ln());
        let (mut found, mut frontier) = (Vec::new(), Frontier::with_capacity(0));
        let (mut floor, mut nodes, mut edges, mut awaited) = (f64::NEG_INFINITY, 0, 0, None);
        frontier.push(0.0, (Place::Node(self.root()), 0.0));
        while let Some((place, weight)) = frontier.peek() {
            let is_beyond = |quarters: usize| {
                4 * nodes >= quarters * MOST_NODES || 4 * edges >= quarters * MOST_EDGES
            };
            let is_diving = is_beyond(4);
            if weight < floor || is_diving && !found.is_empty() || is_beyond(5) {
                break;
            }
            let Some(id) = self.reach(place, context) else {
                frontier.pop();
                continue;
            };
            let node = &self[id];
            if node.needs_row && node.evaluation.is_none() {
                awaited = Some(id);
                break;
            }
            frontier.pop();
            nodes += 1;
            if let Some(stop) = node.stop() {
                found.push((weight + f64::from(stop), id));
                floor = floor.max(weight + f64::from(stop) - margin);
            }
            let bonus = f64::from(is_diving)
                * DIVE
                * f64::from(node.link.depth - self[node.start].link.depth + 1);
            for (index, edge) in node.edges.iter().enumerate().filter(|it| it.1.weight.is_finite())
            {
                let weight = weight + f64::from(edge.weight);
                frontier.push(weight + bonus, (Place::Edge(id, index), weight));
                edges += 1;
            }
        }
        Exploration { found, frontier, floor, awaited }
    }

    /// Samples among the terms that were found, as among tokens, with each one's weight as its logit.
    fn draw(&self, exploration: Exploration, context: &Context<'_>) -> Option<NodeId> {
        let Exploration { mut found, floor, .. } = exploration;
        let tokens = |node: NodeId| self[node].term.as_ref().map(|term| &term.tokens);
        found.retain(|&(weight, _)| weight >= floor);
        found.sort_by(|a, b| tokens(a.1).cmp(&tokens(b.1)).then(b.0.total_cmp(&a.0)));
        found.dedup_by_key(|it| tokens(it.1));
        let mut logits = Vec::from_iter(found.iter().map(|&(weight, _)| weight as f32));
        let drawn =
            context.job.sampler.draw(&mut logits, context.length - context.job.prompt.len());
        drawn.map(|index| found[index as usize].1)
    }

    pub fn abandon(&mut self) {
        self.root = None;
    }

    /// Makes the present choice the root of its tree, and frees the rest. False if it has none.
    pub fn reroot(&mut self) -> bool {
        let Some(root) = self.root else { return false };
        if root == ROOT {
            return true;
        }
        let (old_row, depth) = (self[root].row, self[root].link.depth);
        let mut numbers = vec![None; self.nodes.len()];
        (numbers[root as usize], numbers[old_row as usize]) = (Some(ROOT), Some(ROOT));
        let mut kept = Vec::new();
        // A node comes after the one that leads to it.
        for (id, node) in (0..).zip(std::mem::take(&mut self.nodes)).skip(root as usize) {
            let is_below = node.before != old_row && numbers[node.before as usize].is_some();
            if id == root || is_below {
                numbers[id as usize] = Some(kept.len() as NodeId);
                kept.push(node);
            }
        }
        let renumber = |id: NodeId| numbers[id as usize].unwrap_or(ROOT);
        kept.iter_mut().for_each(|node| node.renumber(renumber, depth));
        self.guessed_bytes = kept.iter().map(Node::bytes).sum();
        (self.needed, self.chosen) = (renumber(self.needed), self.chosen.map(renumber));
        (self.nodes, self.root) = (kept, Some(ROOT));
        true
    }
}

impl std::ops::Index<NodeId> for TermSearch {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node as usize]
    }
}

impl std::ops::IndexMut<NodeId> for TermSearch {
    fn index_mut(&mut self, node: NodeId) -> &mut Node {
        &mut self.nodes[node as usize]
    }
}
