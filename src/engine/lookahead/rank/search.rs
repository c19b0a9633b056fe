//! Finds the best candidates in the trie of their spellings, best first.
//!
//! A candidate weighs what a [term](crate::lookahead::terms) does. If all are wanted, the whole trie
//! is computed first, in as few passes as hold it.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{RankTask, Ranked, Ranking};
use crate::lookahead::frontier::{DIVE, Frontier};
use crate::lookahead::rows::{Link, NodeId, ROOT, SLOT_BYTES};
use crate::lookahead::weights::{Distribution, chance_behind, chance_of_share};
use crate::lookahead::{CERTAIN, SearchCosts, Wanted};
use queuellm_text::{TokenId, Tokenizer};

pub const ROWS_IN_A_PASS: usize = 4096;
/// Guesses may expand so many nodes for each row that the search is allowed, and a few more.
const GUESSES_PER_ROW: usize = 2;
const LEAST_GUESSES: usize = 256;
/// A candidate's weight in a table that has just grown, and its copy in a list.
const FOUND_BYTES: usize = 56;

struct Node {
    link: Link,
    /// The spellings that begin with its tokens.
    entries: Range<u32>,
    /// Set once it is expanded. They are in the order of their tokens.
    children: Option<Range<NodeId>>,
    /// Of its token, once its parent is evaluated.
    logprob: f32,
    /// The weight of ending here, once it is evaluated.
    stop: Option<f32>,
}

#[derive(Clone, Copy)]
enum Item {
    Node(NodeId, f64),
    Candidate(u32),
}

pub struct Ranker {
    task: RankTask,
    nodes: Vec<Node>,
    frontier: Frontier<Item>,
    /// The best weight so far of each candidate that was reached.
    found: FxHashMap<u32, f64>,
    /// Those that nothing in the frontier can overtake.
    proven: FxHashSet<u32>,
    /// The rows that the search has used, and the nodes that guesses have expanded.
    rows: usize,
    guesses: usize,
    /// Nodes whose logits it is sure to need, parents first.
    certain: VecDeque<NodeId>,
    /// Set once the search is over, while the best are scored as they are written.
    best: Option<Vec<(u32, f64)>>,
}

impl RankTask {
    fn wants_all(&self) -> bool {
        self.top == self.list.texts.len()
    }

    fn most_guesses(&self) -> usize {
        GUESSES_PER_ROW * self.max_rows + LEAST_GUESSES
    }

    /// Those that can be expanded, and then all: no tree has more leaves than there are spellings.
    fn most_nodes(&self) -> [usize; 2] {
        let (list, all) = (&self.list, self.list.token_count() + 1);
        let inner = self.max_rows + self.most_guesses() + (self.top + 2) * list.longest;
        let inner = if self.wants_all() { all } else { inner.min(all) };
        [inner, (inner + list.entries.len()).min(all)]
    }

    /// An entry of the frontier stands for spellings that no other does.
    fn most_waiting(&self) -> usize {
        self.list.entries.len()
    }

    pub(super) fn costs(&self) -> SearchCosts {
        let (list, [inner, nodes]) = (&self.list, self.most_nodes());
        let bytes = nodes * size_of::<Node>()
            + 2 * self.most_waiting() * Frontier::<Item>::ENTRY_BYTES
            + list.texts.len() * FOUND_BYTES
            + inner * 2 * size_of::<NodeId>()
            + inner.min(2 * ROWS_IN_A_PASS) * SLOT_BYTES;
        let longest = list.texts.iter().map(str::len).max().unwrap_or(0);
        // A front end makes a copy or two.
        let output_bytes = 3 * (self.top * Ranked::bytes_with(longest, list.longest)) as u64;
        let held_bytes = list.memory.bytes();
        SearchCosts { depth: list.longest, bytes: bytes as u64, output_bytes, held_bytes }
    }
}

impl Ranker {
    pub fn new(task: RankTask, token: TokenId) -> Self {
        let mut nodes = Vec::with_capacity(task.most_nodes()[1]);
        let (link, entries) =
            (Link { token, parent: ROOT, depth: 0 }, 0..task.list.entries.len() as u32);
        nodes.push(Node { link, entries, children: None, logprob: 0.0, stop: None });
        let mut frontier = Frontier::with_capacity(task.most_waiting());
        frontier.push(0.0, Item::Node(ROOT, 0.0));
        let (found, proven, certain) = Default::default();
        let mut ranker =
            Self { task, nodes, frontier, found, proven, rows: 0, guesses: 0, certain, best: None };
        // Depth first, so that a tree that is trimmed between passes loses little.
        let mut waiting = Vec::from_iter(ranker.task.wants_all().then_some(ROOT));
        while let Some(id) = waiting.pop() {
            if ranker.needs_row(id) {
                ranker.certain.push_back(id);
                waiting.extend(ranker.children(id).rev());
            }
        }
        ranker
    }

    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn link(&self, id: NodeId) -> Link {
        self.node(id).link
    }

    pub fn needed(&self) -> NodeId {
        match (self.certain.front(), self.frontier.peek()) {
            (Some(&id), _) | (_, Some(Item::Node(id, _))) => id,
            _ => ROOT,
        }
    }

    /// The spellings that end at a node, and those that go on.
    fn split(&self, id: NodeId) -> [Range<u32>; 2] {
        self.task.list.split(&self.node(id).entries, self.link(id).depth)
    }

    fn needs_row(&self, id: NodeId) -> bool {
        !self.task.is_exact || !self.split(id)[1].is_empty()
    }

    fn lacks_row(&self, id: NodeId) -> bool {
        self.node(id).stop.is_none() && self.needs_row(id)
    }

    fn children(&mut self, id: NodeId) -> Range<NodeId> {
        let Node { link: Link { depth, .. }, ref entries, ref children, .. } = *self.node(id);
        if let Some(children) = children {
            return children.clone();
        }
        let (entries, first) = (entries.clone(), self.nodes.len() as NodeId);
        self.nodes.extend(self.task.list.branches(&entries, depth).map(|(token, entries)| {
            let link = Link { token, parent: id, depth: depth + 1 };
            Node { link, entries, children: None, logprob: f32::NAN, stop: None }
        }));
        let children = first..self.nodes.len() as NodeId;
        self.nodes[id as usize].children.insert(children).clone()
    }

    /// The nodes of a candidate's own tokens.
    fn written_path(&mut self, candidate: u32) -> Vec<NodeId> {
        let entry = self.task.list.written[candidate as usize];
        let (mut path, mut id) = (Vec::new(), ROOT);
        for _ in 0..self.task.list.tokens(entry).len() {
            let children = self.children(id);
            let siblings = &self.nodes[children.start as usize..children.end as usize];
            id = children.start + siblings.partition_point(|it| it.entries.end <= entry) as NodeId;
            path.push(id);
        }
        path
    }

    /// The nodes whose logits are still needed to score a candidate as it is written.
    fn unscored(&mut self, candidate: u32) -> Vec<NodeId> {
        let parents = self.written_path(candidate).into_iter().map(|id| self.link(id).parent);
        parents.filter(|&id| self.lacks_row(id)).collect()
    }

    pub fn evaluate(&mut self, id: NodeId, logits: &[f32], tokenizer: &Tokenizer) {
        if !self.lacks_row(id) {
            return;
        }
        let (row, mut longer) = (Distribution::of(logits), Vec::new());
        for child in self.children(id) {
            let child = &mut self.nodes[child as usize];
            child.logprob = row.logprob(child.link.token);
            longer.push(child.link.token);
        }
        let weighs_stop = !self.task.is_exact && !self.split(id)[0].is_empty();
        let stop = if weighs_stop { row.of_stop(&longer, |_| false, tokenizer) } else { 0.0 };
        self.nodes[id as usize].stop = Some(stop);
    }

    /// Goes on with the logits that are known. The ranking, if they were enough.
    pub fn advance(&mut self) -> Option<Ranking> {
        loop {
            while self.certain.front().is_some_and(|&id| !self.lacks_row(id)) {
                self.certain.pop_front();
            }
            if !self.certain.is_empty() {
                return None;
            }
            if let Some(best) = self.best.take() {
                return Some(self.ranking(best));
            }
            self.explore()?;
            let best = self.leaders();
            for &(candidate, _) in &best {
                let unscored = self.unscored(candidate);
                self.certain.extend(unscored);
            }
            self.best = Some(best);
        }
    }

    /// Nothing if it lacks the logits of the first node in the frontier.
    fn explore(&mut self) -> Option<()> {
        let wants_all = self.task.wants_all();
        while let Some(item) =
            self.frontier.peek().filter(|_| wants_all || self.proven.len() < self.task.top)
        {
            let (id, weight) = match item {
                Item::Node(id, weight) => (id, weight),
                Item::Candidate(candidate) => {
                    self.frontier.pop();
                    self.proven.insert(candidate);
                    continue;
                }
            };
            let is_diving = !wants_all && self.rows >= self.task.max_rows;
            if is_diving && !self.found.is_empty() {
                break;
            }
            if self.lacks_row(id) {
                return None;
            }
            self.frontier.pop();
            self.rows += 1;
            self.reach(id, weight);
            let bonus = f64::from(is_diving) * DIVE * f64::from(self.link(id).depth + 1);
            for child in self.children(id) {
                let weight = weight + f64::from(self.node(child).logprob);
                match self.needs_row(child) {
                    true => self.frontier.push(weight + bonus, Item::Node(child, weight)),
                    false => self.reach(child, weight),
                }
            }
        }
        Some(())
    }

    /// Notes the candidates that end at a node.
    fn reach(&mut self, id: NodeId, weight: f64) {
        let (weight, [ending, _]) =
            (weight + f64::from(self.node(id).stop.unwrap_or(0.0)), self.split(id));
        for entry in ending {
            let candidate = self.task.list.entries[entry as usize].candidate;
            let best = self.found.entry(candidate).or_insert(weight);
            *best = best.max(weight);
            self.frontier.push(weight, Item::Candidate(candidate));
        }
    }

    /// All that were reached, the best first.
    fn sorted(&self) -> Vec<(u32, f64)> {
        let mut found =
            Vec::from_iter(self.found.iter().map(|(&candidate, &weight)| (candidate, weight)));
        found.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        found
    }

    fn leaders(&self) -> Vec<(u32, f64)> {
        self.sorted()[..self.found.len().min(self.task.top)].to_vec()
    }

    /// The nodes in the frontier, with their weights.
    fn waiting(&self) -> impl Iterator<Item = (NodeId, f64)> {
        self.frontier.items().filter_map(|item| match item {
            Item::Node(id, weight) => Some((id, weight)),
            Item::Candidate(_) => None,
        })
    }

    fn ranking(&mut self, best: Vec<(u32, f64)>) -> Ranking {
        let (peak, last) = (best[0].1, best[best.len() - 1].1);
        let scored: f64 = self.sorted().iter().map(|it| (it.1 - peak).exp()).sum();
        let left = self.waiting().fold(0.0, |sum, it| sum + (it.1 - peak).exp());
        let is_complete = best.len() == self.task.top && self.waiting().all(|it| it.1 <= last);
        let candidates = best.into_iter().map(|(candidate, score)| {
            let path = self.written_path(candidate).into_iter().map(|id| self.node(id));
            Ranked {
                tokens: path.map(|node| (node.link.token, node.logprob)).collect(),
                index: candidate as usize,
                text: self.task.list.texts.get(candidate as usize).to_owned(),
                probability: (score - peak).exp() / scored,
                score,
            }
        });
        let unexplored = 1.0 / (1.0 + scored / left);
        Ranking { candidates: candidates.collect(), unexplored, is_complete }
    }

    /// About `most` nodes whose logits may be needed, the likeliest first.
    pub fn wanted(&mut self, most: usize, least_chance: f32) -> Vec<Wanted> {
        if !self.certain.is_empty() {
            let lacking = self.certain.iter().filter(|&&id| self.lacks_row(id));
            return lacking.take(most).map(|&id| (id, CERTAIN)).collect();
        }
        let leaders = self.leaders();
        let floor = leaders.get(self.task.top - 1).map_or(f64::NEG_INFINITY, |it| it.1);
        // The more are wanted, the further behind the best the search will go.
        let patience = 1.0 + (self.task.top as f64).ln() / 2.0;
        let best = self.waiting().map(|it| it.1).fold(f64::NEG_INFINITY, f64::max);
        let chance_of = |weight: f64| chance_behind((best - weight) / patience);
        let mut guesses = Frontier::with_capacity(0);
        let push = |guesses: &mut Frontier<Item>, chance: f32, item| {
            if chance >= least_chance && !matches!(item, Item::Node(_, weight) if weight < floor) {
                guesses.push(chance.into(), item);
            }
        };
        self.waiting().for_each(|(id, it)| push(&mut guesses, chance_of(it), Item::Node(id, it)));
        leaders.iter().for_each(|it| push(&mut guesses, 0.5, Item::Candidate(it.0)));

        let (most, mut wanted) = (most.min(self.task.max_rows), Vec::new());
        while let Some((chance, item)) = guesses.pop()
            && wanted.len() < most
            && self.guesses < self.task.most_guesses()
        {
            let chance = chance as f32;
            let (id, weight) = match item {
                Item::Node(id, weight) => (id, weight),
                Item::Candidate(candidate) => {
                    let entry = self.task.list.written[candidate as usize];
                    let known = self.nodes.len();
                    wanted.extend(self.unscored(candidate).into_iter().map(|id| (id, chance)));
                    self.guesses +=
                        usize::from(self.nodes.len() > known) * self.task.list.tokens(entry).len();
                    continue;
                }
            };
            let is_known = !self.lacks_row(id);
            wanted.extend((!is_known).then_some((id, chance)));
            self.guesses += usize::from(self.node(id).children.is_none());
            for child in self.children(id).filter(|&child| self.needs_row(child)) {
                // It is NaN unless every row on the way is known.
                let weight = weight + f64::from(self.node(child).logprob);
                let share =
                    self.node(child).entries.len() as f32 / self.node(id).entries.len() as f32;
                let own = if weight.is_nan() {
                    chance * chance_of_share(share)
                } else {
                    chance_of(weight)
                };
                push(&mut guesses, own, Item::Node(child, weight));
            }
        }
        wanted
    }
}
