//! Expressions to nodes. Each expression is built once, so the automaton is linear in the source.
//!
//! A rule that is used once is built in place, and literal alternatives share one trie.

use regex_syntax::utf8::{Utf8Sequence, Utf8Sequences};
use rustc_hash::{FxHashMap, FxHashSet};

use super::analysis::Analysis;
use super::automaton::{Automaton, Call, Edge, Node, NodeId, RETURN, TokenEdge};
use super::lexer::Ranges;
use super::syntax::{Expr, ExprId, Syntax};

/// An expression whose first node is allotted, and which continues at `next`.
struct Task {
    expression: ExprId,
    entry: NodeId,
    next: NodeId,
    procedure: ExprId,
}

/// The bytes that an alternative begins with, and where it goes on after them.
type Prefix<'a> = (&'a [u8], NodeId);

struct Builder<'a> {
    syntax: &'a Syntax<'a>,
    analysis: &'a Analysis,
    automaton: Automaton,
    tasks: Vec<Task>,
    /// The entry of each expression that is built as a procedure.
    procedures: FxHashMap<ExprId, NodeId>,
    /// The procedure that is being built.
    current: ExprId,
    /// The nodes at which alternatives meet again or a repeat begins, each with its procedure.
    joints: Vec<(NodeId, ExprId)>,
    /// For each call, the procedure that it runs, its index, and the procedure that it is in.
    callers: Vec<(ExprId, u32, ExprId)>,
}

pub fn build(syntax: &Syntax, analysis: &Analysis, node_bound: usize) -> Automaton {
    let mut nodes = Vec::with_capacity(node_bound);
    nodes.extend([Node::Return, Node::Accept]);
    let mut builder = Builder {
        syntax,
        analysis,
        automaton: Automaton { nodes, ..Automaton::default() },
        tasks: Vec::new(),
        procedures: FxHashMap::default(),
        current: analysis.root,
        joints: Vec::new(),
        callers: Vec::new(),
    };
    builder.automaton.start = builder.procedure(analysis.root);
    while let Some(task) = builder.tasks.pop() {
        builder.current = task.procedure;
        builder.automaton.nodes[task.entry as usize] = builder.first_node(&task);
    }
    builder.automaton.term_starts = builder.term_starts();
    let mut automaton = builder.automaton;
    automaton.nodes.shrink_to_fit();
    automaton.edges.shrink_to_fit();
    automaton.forks.shrink_to_fit();
    automaton.calls.shrink_to_fit();
    automaton
}

/// The byte patterns of a class, in order. Two that differ in a position do not overlap there.
pub fn utf8_sequences(class: &Ranges) -> impl Iterator<Item = Utf8Sequence> {
    let ends = class.iter().map(|range| (*range.start(), *range.end()));
    ends.filter_map(|(first, last)| char::from_u32(first).zip(char::from_u32(last)))
        .flat_map(|(first, last)| Utf8Sequences::new(first, last))
}

impl<'a> Builder<'a> {
    fn add(&mut self, node: Node) -> NodeId {
        self.automaton.nodes.push(node);
        self.automaton.nodes.len() as NodeId - 1
    }

    /// A node that is filled in later.
    fn allot(&mut self) -> NodeId {
        self.add(Node::Return)
    }

    fn schedule(&mut self, expression: ExprId, next: NodeId) -> NodeId {
        if self.is_blank(expression) {
            return next;
        }
        let entry = self.allot();
        self.tasks.push(Task { expression, entry, next, procedure: self.current });
        entry
    }

    fn schedule_all(&mut self, expressions: &[ExprId], next: NodeId) -> NodeId {
        expressions.iter().rev().fold(next, |next, &expression| self.schedule(expression, next))
    }

    fn procedure(&mut self, body: ExprId) -> NodeId {
        if let Some(&entry) = self.procedures.get(&body) {
            return entry;
        }
        let caller = std::mem::replace(&mut self.current, body);
        let entry = self.schedule(body, RETURN);
        self.current = caller;
        self.procedures.insert(body, entry);
        entry
    }

    /// The nodes that read first after a joint, whoever has called its procedure.
    fn term_starts(&mut self) -> Vec<NodeId> {
        let Self { automaton, joints, callers, .. } = self;
        callers.sort_unstable();
        // A procedure that was only just called has no name here: its caller goes on by itself.
        let mut waiting =
            Vec::from_iter(joints.drain(..).map(|(node, within)| (node, Some(within))));
        let (mut seen, mut starts) = (FxHashSet::default(), Vec::new());
        while let Some((node, within)) = waiting.pop() {
            if !seen.insert((node, within)) {
                continue;
            }
            match automaton.node(node) {
                Node::Fork(fork) => {
                    waiting.extend(automaton.fork_targets(fork).iter().map(|&to| (to, within)));
                }
                Node::Call(call) => {
                    let Call { entry, min, next, .. } = automaton.calls[call as usize];
                    waiting.push((entry, None));
                    waiting.extend((min == 0).then_some((next, within)));
                }
                Node::Return => {
                    let later = &callers[callers.partition_point(|it| Some(it.0) < within)..];
                    for &(_, call, caller) in later.iter().take_while(|it| Some(it.0) == within) {
                        waiting.push((automaton.calls[call as usize].next, Some(caller)));
                    }
                }
                _ => starts.push(node),
            }
        }
        starts.sort_unstable();
        starts.dedup();
        starts.shrink_to_fit();
        starts
    }

    /// Plainly matches the empty text only. Leaving it out keeps a call before it a tail call.
    fn is_blank(&self, id: ExprId) -> bool {
        match self.syntax.get(id) {
            Expr::Literal(span) | Expr::Sequence(span) => span.start == span.end,
            Expr::Repeat { body, max, .. } => {
                max == Some(0) || !self.analysis.productive[body as usize]
            }
            _ => false,
        }
    }

    /// Looks through references to rules that are used once.
    fn inlined(&self, mut id: ExprId) -> ExprId {
        while let (Expr::Rule(_), &[body]) = (self.syntax.get(id), self.syntax.parts(id))
            && self.analysis.uses[body as usize] == 1
        {
            id = body;
        }
        id
    }

    fn first_node(&mut self, &Task { expression, entry, next, .. }: &Task) -> Node {
        let id = self.inlined(expression);
        if self.is_blank(id) {
            return self.fork(&[next]);
        }
        if let Expr::Repeat { .. } = self.syntax.get(id) {
            self.joints.extend([entry, next].map(|node| (node, self.current)));
        }
        match self.syntax.get(id) {
            Expr::Literal(_) | Expr::Sequence(_) | Expr::Choice(_) => self.choice(id, next),
            Expr::Class(class) => {
                let class = &self.syntax.classes[class as usize];
                self.automaton.has_classes = true;
                let sequences: Vec<_> = utf8_sequences(class).collect();
                self.class(&sequences, 0, next, &mut FxHashMap::default())
            }
            Expr::Tokens(set) => {
                self.automaton.token_edges.push(TokenEdge { set, next });
                Node::Token(self.automaton.token_edges.len() as u32 - 1)
            }
            Expr::Rule(_) => self.call(self.syntax.parts(id)[0], 1, Some(1), next),
            Expr::Repeat { body, min: min @ (0 | 1), max: max @ (None | Some(1)) } => {
                let after = match (min, max) {
                    (_, Some(_)) => next,
                    (0, None) => entry,
                    (_, None) => {
                        let again = self.fork(&[entry, next]);
                        self.add(again)
                    }
                };
                let once = self.schedule(body, after);
                if min == 0 { self.fork(&[once, next]) } else { self.fork(&[once]) }
            }
            Expr::Repeat { body, min, max } => self.call(body, min, max, next),
        }
    }

    fn fork(&mut self, targets: &[NodeId]) -> Node {
        let index = self.automaton.forks.len() as u32;
        self.automaton.forks.push(targets.len() as u32);
        self.automaton.forks.extend(targets);
        Node::Fork(index)
    }

    fn call(&mut self, body: ExprId, min: u32, max: Option<u32>, next: NodeId) -> Node {
        let entry = self.procedure(body);
        let rank = self.analysis.ranks[body as usize];
        let min = if self.analysis.nullable[body as usize] { 0 } else { min };
        self.callers.push((body, self.automaton.calls.len() as u32, self.current));
        self.automaton.calls.push(Call { entry, rank, min, max, next, slack: 0 });
        Node::Call(self.automaton.calls.len() as u32 - 1)
    }

    fn branch(&mut self, edges: &[Edge]) -> Node {
        if let &[Edge { low, high, next }] = edges {
            return Node::Range { low, high, next };
        }
        let first = self.automaton.edges.len() as u32;
        self.automaton.edges.extend(edges);
        Node::Branch { count: edges.len() as u16, first }
    }

    /// Recurses once for each byte of a character. `tails` shares the ends of the patterns.
    fn class(
        &mut self,
        sequences: &[Utf8Sequence],
        depth: usize,
        after: NodeId,
        tails: &mut FxHashMap<(u8, u8, NodeId), NodeId>,
    ) -> Node {
        let mut edges = Vec::new();
        for group in sequences.chunk_by(|a, b| a.as_slice()[depth] == b.as_slice()[depth]) {
            let next = if group[0].len() == depth + 1 {
                after
            } else {
                match self.class(group, depth + 1, after, tails) {
                    node @ Node::Range { low, high, next } => {
                        *tails.entry((low, high, next)).or_insert_with(|| self.add(node))
                    }
                    node => self.add(node),
                }
            };
            let range = group[0].as_slice()[depth];
            edges.push(Edge { low: range.start, high: range.end, next });
        }
        self.branch(&edges)
    }

    /// Flattens nested choices, and sorts the alternatives by the literals that they begin with.
    fn choice(&mut self, id: ExprId, next: NodeId) -> Node {
        let syntax = self.syntax;
        let mut prefixes: Vec<Prefix> = Vec::new();
        let mut waiting = vec![(id, next)];
        while let Some((id, next)) = waiting.pop() {
            let id = self.inlined(id);
            match (syntax.get(id), syntax.parts(id)) {
                _ if !self.analysis.productive[id as usize] => {}
                (Expr::Literal(span), _) => {
                    prefixes.push((&syntax.literal_bytes[span.range()], next));
                }
                (Expr::Choice(_), parts) => {
                    self.joints.extend((parts.len() > 1).then_some((next, self.current)));
                    waiting.extend(parts.iter().map(|&part| (part, next)));
                }
                (Expr::Sequence(_), [first, rest @ ..]) => {
                    waiting.push((*first, self.schedule_all(rest, next)));
                }
                _ => prefixes.push((&[], self.schedule(id, next))),
            }
        }
        prefixes.sort_unstable();
        prefixes.dedup();
        self.trie(&prefixes)
    }

    fn trie(&mut self, prefixes: &[Prefix<'a>]) -> Node {
        let (mut edges, mut waiting) = (Vec::new(), Vec::new());
        let root = self.trie_node(prefixes, 0, &mut edges, &mut waiting);
        while let Some((group, depth, entry)) = waiting.pop() {
            let node = self.trie_node(group, depth, &mut edges, &mut waiting);
            self.automaton.nodes[entry as usize] = node;
        }
        root
    }

    /// The node for sorted prefixes that agree in their first `depth` bytes.
    fn trie_node<'p>(
        &mut self,
        group: &'p [Prefix<'a>],
        depth: usize,
        edges: &mut Vec<Edge>,
        waiting: &mut Vec<(&'p [Prefix<'a>], usize, NodeId)>,
    ) -> Node {
        let ending = group.iter().take_while(|(bytes, _)| bytes.len() == depth).count();
        let (ended, longer) = group.split_at(ending);
        edges.clear();
        for child in longer.chunk_by(|a, b| a.0[depth] == b.0[depth]) {
            let next = match child {
                &[(bytes, exit)] => bytes[depth + 1..].iter().rfold(exit, |next, &byte| {
                    self.add(Node::Range { low: byte, high: byte, next })
                }),
                _ => {
                    let entry = self.allot();
                    waiting.push((child, depth + 1, entry));
                    entry
                }
            };
            let byte = child[0].0[depth];
            edges.push(Edge { low: byte, high: byte, next });
        }
        if ended.is_empty() {
            return self.branch(edges);
        }
        self.automaton.breadth += ended.len() - 1;
        let mut targets: Vec<_> = ended.iter().map(|&(_, exit)| exit).collect();
        if !edges.is_empty() {
            let branch = self.branch(edges);
            targets.push(self.add(branch));
        }
        self.fork(&targets)
    }
}
