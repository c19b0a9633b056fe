//! The tree of the terms' tokens, grown from the grammar as far as a search reaches.
//!
//! A term is followed only in the tokens that the tokenizer gives it. Where many terms begin alike,
//! listing them would take too long, so every token is tried that fits one.

use super::{MOST_TERM_TOKENS, Place, TermSearch};
use crate::lookahead::Context;
use crate::lookahead::rows::{Link, NodeId, ROOT};
use crate::lookahead::weights::has_word;
use crate::validate::{InputProcessor, Job};
use queuellm_grammar::{Case, END_OF_TERM, Matcher, Spelling, State};
use queuellm_text::{TokenId, Tokenizer};

/// A node with more terms than this after it, in one spelling, is wide.
const MOST_LISTED: usize = 64;
/// The likeliest tokens that a wide node keeps: within a term, and where a choice begins.
pub const WIDE_EDGES: usize = 64;
pub const FIRST_EDGES: usize = 256;
/// Longer text that leaves no choice is sampled and drafted as usual.
const MOST_FORCED_BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Child {
    Unseen,
    /// No term is spelled so.
    Dead,
    Node(NodeId),
}

pub struct Edge {
    pub token: TokenId,
    /// Its log-probability after penalties. Until that is known, the logarithm of its share of the
    /// terms. Minus infinity if it is only there to score a token that is output.
    pub weight: f32,
    /// The model's own, or NaN until that is known.
    pub logprob: f32,
    pub child: Child,
}

impl Edge {
    pub fn new(token: TokenId, weight: f32) -> Self {
        Self { token, weight, logprob: f32::NAN, child: Child::Unseen }
    }
}

#[derive(Clone)]
pub struct Term {
    /// As the grammar has it.
    pub tokens: Vec<TokenId>,
    /// It is only the first part of one.
    pub is_cut: bool,
    /// Whether the model ends it here counts. That is not so for punctuation.
    pub weighs_stop: bool,
}

/// What a node keeps of its row of logits, beside the weights of its edges.
pub struct Evaluation {
    /// The weight of ending its term, or the answer.
    pub stop: Option<f32>,
    /// The end token that would be output, with its log-probability.
    pub end: Option<(TokenId, f32)>,
    pub removed: f64,
    pub top: Vec<(TokenId, f32)>,
}

pub struct Node {
    /// Its parent there is a node that has a row.
    pub link: Link,
    /// The node that has its row: itself, unless it begins a choice after a term.
    pub row: NodeId,
    /// The node that leads to it, and the one that begins its choice.
    pub before: NodeId,
    pub start: NodeId,
    pub edges: Vec<Edge>,
    pub is_wide: bool,
    /// The term that its tokens spell.
    pub term: Option<Term>,
    /// Those are the term's own tokens, so the answer can go on from here.
    pub is_written: bool,
    /// The node that begins the choice after that term.
    pub next: Option<NodeId>,
    pub needs_row: bool,
    /// Of its choice: it comes straight after a term, or it is the first text of the answer.
    pub follows_term: bool,
    pub is_first: bool,
    pub evaluation: Option<Evaluation>,
}

impl Node {
    /// With the slack of the list of nodes, and a term.
    pub fn bytes_with(edges: usize, top: usize) -> usize {
        2 * size_of::<Self>() + 96 + edges * size_of::<Edge>() + 8 * top
    }

    pub fn bytes(&self) -> usize {
        let edges = if self.is_wide { FIRST_EDGES } else { self.edges.capacity() };
        Self::bytes_with(edges, self.evaluation.as_ref().map_or(0, |it| it.top.len()))
    }

    pub fn edge(&self, token: TokenId) -> Option<&Edge> {
        self.edges.iter().find(|edge| edge.token == token)
    }

    /// The weight of what can end here, once the node has any row that it needs.
    pub fn stop(&self) -> Option<f32> {
        match &self.term {
            Some(term) if !term.weighs_stop => Some(0.0),
            _ => self.evaluation.as_ref()?.stop,
        }
    }

    fn is_dead(&self) -> bool {
        !self.needs_row && self.term.is_none()
    }

    /// For a tree that loses so many levels.
    pub fn renumber(&mut self, number: impl Fn(NodeId) -> NodeId, levels: u32) {
        for id in [&mut self.link.parent, &mut self.row, &mut self.before, &mut self.start] {
            *id = number(*id);
        }
        self.link.depth -= levels;
        self.next = self.next.map(&number);
        for edge in &mut self.edges {
            if let Child::Node(child) = &mut edge.child {
                *child = number(*child);
            }
        }
    }
}

/// Whether what follows a state is weighed: terms to choose from, or anything fixed after a term.
pub fn is_choice(matcher: &mut Matcher, state: State, follows_term: bool) -> bool {
    let Ok(terms) = matcher.next_terms(state, &[], MOST_LISTED) else { return false };
    if terms.has_free_text {
        return false;
    }
    let options = terms.texts.len() + usize::from(matcher.is_complete(state));
    let has_words = terms.has_more || terms.texts.iter().any(|text| has_word(text));
    (follows_term && options > 0 || options > 1 && has_words)
        && matcher.forced_bytes(state, MOST_FORCED_BYTES + 1).len() <= MOST_FORCED_BYTES
}

/// How the model may spell the first text of an answer, or a later one.
pub fn spellings(is_first: bool, job: &Job, tokenizer: &Tokenizer) -> Vec<Spelling> {
    let last = job.prompt.last().and_then(|&token| tokenizer.token_bytes(token).last());
    let wants_space = match job.rules.is_reply {
        true => tokenizer.adds_leading_space(),
        false => !last.is_some_and(u8::is_ascii_whitespace),
    };
    Spelling::all(is_first && wants_space, !(is_first && job.rules.is_reply))
}

/// The tokenizer's own tokens, unless it changes the text.
fn tokens_of(text: &[u8], matcher: &Matcher, processor: &InputProcessor) -> Option<Vec<TokenId>> {
    let InputProcessor { tokenizer, vocab, .. } = processor;
    let own = str::from_utf8(text).ok().and_then(|text| tokenizer.encode_fragment(text).ok());
    let is_faithful = |tokens: &Vec<TokenId>| {
        !tokens.iter().any(|&token| tokenizer.is_control(token))
            && text_of(tokens, tokenizer) == text
    };
    let tokens = own.filter(is_faithful).or_else(|| matcher.longest_tokens(text))?;
    tokens.iter().all(|&token| (token as usize) < *vocab).then_some(tokens)
}

pub fn text_of(tokens: &[TokenId], tokenizer: &Tokenizer) -> Vec<u8> {
    tokens.iter().flat_map(|&token| tokenizer.token_bytes(token)).copied().collect()
}

/// What the grammar has after some tokens of a choice.
#[derive(Default)]
struct Branches {
    /// The next tokens, each with a guess at how often the model would write it.
    shares: Vec<(TokenId, f32)>,
    is_wide: bool,
    /// The term that the tokens spell, and what they spell of a longer one.
    whole: Option<Vec<u8>>,
    begun: Option<Vec<u8>>,
}

impl Branches {
    fn find(
        (matcher, state): (&mut Matcher, State),
        tokens: &[TokenId],
        spellings: Vec<Spelling>,
        processor: &InputProcessor,
    ) -> Self {
        let (text, mut found) = (text_of(tokens, &processor.tokenizer), Self::default());
        for spelling in spellings {
            let Some(begun) = spelling.undo(&text) else { continue };
            let Ok(mut terms) = matcher.next_terms(state, &begun, MOST_LISTED) else { continue };
            if terms.has_more {
                found.is_wide = true;
                found.begun.get_or_insert_with(|| begun.clone());
                terms.texts.retain(|term| *term == begun);
            }
            for term in terms.texts {
                let spelled =
                    spelling.apply(&term).and_then(|it| tokens_of(&it, matcher, processor));
                match spelled.as_ref().and_then(|spelled| spelled.strip_prefix(tokens)) {
                    Some([]) => _ = found.whole.get_or_insert(term),
                    Some(&[next, ..]) => {
                        found.begun.get_or_insert_with(|| begun.clone());
                        found.add(next, if spelling.case == Case::Lowered { 0.2 } else { 1.0 });
                    }
                    None => {}
                }
            }
        }
        found
    }

    fn add(&mut self, token: TokenId, share: f32) {
        match self.shares.iter_mut().find(|it| it.0 == token) {
            Some(known) => known.1 += share,
            None => self.shares.push((token, share)),
        }
    }
}

impl TermSearch {
    /// The tokens from the committed text to a node, with [`END_OF_TERM`] where a choice begins. Also
    /// how many of them come before its own choice.
    pub(super) fn path(&self, mut id: NodeId) -> (Vec<TokenId>, usize) {
        let (own, mut path) = (self[id].link.depth - self[self[id].start].link.depth, Vec::new());
        while id != self.root() {
            path.push(if self[id].start == id { END_OF_TERM } else { self[id].link.token });
            id = self[id].before;
        }
        path.reverse();
        let earlier = path.len() - own as usize;
        (path, earlier)
    }

    pub(super) fn add_root(&mut self, token: TokenId, context: &mut Context<'_>) {
        let constraint = context.constraint.as_deref();
        let follows_term = constraint.is_some_and(|it| it.follows_term());
        let is_first = constraint.is_some_and(|it| !it.has_answer());
        let link = Link { token, parent: ROOT, depth: 0 };
        self.add(link, [ROOT; 3], [follows_term, is_first], context);
    }

    /// The node that begins the choice after a term, if a choice comes there.
    pub(super) fn next(&mut self, id: NodeId, context: &mut Context<'_>) -> Option<NodeId> {
        if self[id].next.is_none() && self[id].is_written {
            let matcher = context.constraint.as_mut()?.matcher();
            let state = matcher.reach(&[&self.path(id).0[..], &[END_OF_TERM]].concat()).ok()?;
            if is_choice(matcher, state, true) {
                let new = self.nodes.len() as NodeId;
                self.add(self[id].link, [id, id, new], [true, false], context);
                self[id].next = Some(new);
            }
        }
        self[id].next
    }

    /// Nothing if no term goes that way.
    pub(super) fn reach(&mut self, place: Place, context: &mut Context<'_>) -> Option<NodeId> {
        let (parent, index) = match place {
            Place::Node(id) => return Some(id),
            Place::Edge(parent, index) => (parent, index),
        };
        if self[parent].edges[index].child == Child::Unseen {
            let child = self.add_child(parent, index, context);
            if self[child].is_dead() {
                self.nodes.pop();
                self[parent].edges[index].child = Child::Dead;
            }
        }
        match self[parent].edges[index].child {
            Child::Node(child) => (!self[child].is_dead()).then_some(child),
            _ => None,
        }
    }

    /// The nodes from the start of a choice along some tokens, whether or not its search takes them.
    pub(super) fn follow(
        &mut self,
        start: NodeId,
        tokens: &[TokenId],
        context: &mut Context<'_>,
    ) -> Vec<NodeId> {
        let mut path = vec![start];
        for (at, &token) in tokens.iter().enumerate() {
            let edges = &mut self[path[at]].edges;
            let index = edges.iter().position(|edge| edge.token == token).unwrap_or_else(|| {
                edges.reserve_exact(1);
                edges.push(Edge::new(token, f32::NEG_INFINITY));
                edges.len() - 1
            });
            path.push(match edges[index].child {
                Child::Node(child) => child,
                _ => self.add_child(path[at], index, context),
            });
        }
        path
    }

    fn add_child(&mut self, parent: NodeId, index: usize, context: &mut Context<'_>) -> NodeId {
        let Node { link, row, start, follows_term, is_first, ref edges, .. } = self[parent];
        let link = Link { token: edges[index].token, parent: row, depth: link.depth + 1 };
        let new = self.nodes.len() as NodeId;
        self.add(link, [new, parent, start], [follows_term, is_first], context);
        self[parent].edges[index].child = Child::Node(new);
        new
    }

    fn add(
        &mut self,
        link: Link,
        [row, before, start]: [NodeId; 3],
        [follows_term, is_first]: [bool; 2],
        context: &mut Context<'_>,
    ) {
        let id = self.nodes.len() as NodeId;
        let ([is_wide, is_written], edges, term, next, evaluation) = Default::default();
        let needs_row = id == start;
        self.nodes.push(Node {
            link,
            row,
            before,
            start,
            edges,
            is_wide,
            term,
            is_written,
            next,
            needs_row,
            follows_term,
            is_first,
            evaluation,
        });
        self.branch(id, context);
    }

    /// Gives a new node its edges and its term.
    fn branch(&mut self, id: NodeId, context: &mut Context<'_>) -> Option<()> {
        let (processor, (path, earlier)) = (context.processor, self.path(id));
        let (before, tokens) = path.split_at(earlier);
        let position = context.length - 1 + before.iter().filter(|&&it| it != END_OF_TERM).count();
        let most_tokens = MOST_TERM_TOKENS.min(processor.context.saturating_sub(position + 1));
        let matcher = context.constraint.as_mut()?.matcher();
        let state = matcher.reach(before).ok()?;
        let spellings = spellings(self[id].is_first, context.job, &processor.tokenizer);
        let Branches { mut shares, mut is_wide, whole, mut begun } =
            Branches::find((matcher, state), tokens, spellings, processor);
        let has_longer = begun.is_some();
        let is_deepest = tokens.len() >= most_tokens;
        begun.take_if(|_| !is_deepest);
        if is_deepest || is_wide {
            (shares, is_wide) = (Vec::new(), is_wide && !is_deepest);
        }

        let is_whole = whole.is_some();
        let term = whole.or(begun).and_then(|text| {
            let mut own = tokens_of(&text, matcher, processor)?;
            let is_cut = !is_whole || own.len() > most_tokens;
            own.truncate(most_tokens);
            let is_allowed = !own.is_empty() && matcher.reach(&[before, &own].concat()).is_ok();
            let weighs_stop = is_whole && (has_longer || has_word(&text));
            is_allowed.then_some(Term { tokens: own, is_cut, weighs_stop })
        });
        let total: f32 = shares.iter().map(|it| it.1).sum();
        let node = &mut self[id];
        node.edges =
            shares.iter().map(|&(token, it)| Edge::new(token, (it / total).ln())).collect();
        node.needs_row |=
            is_wide || !shares.is_empty() || term.as_ref().is_some_and(|term| term.weighs_stop);
        node.is_written = term.as_ref().is_some_and(|term| !term.is_cut && term.tokens == tokens);
        (node.is_wide, node.term) = (is_wide, term);
        Some(())
    }
}
