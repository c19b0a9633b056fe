//! Guesses at the nodes that a search will ask for, so that one pass computes many of them.

use super::nodes::Node;
use super::{Exploration, MOST_TERM_TOKENS, Place, TermSearch};
use crate::lookahead::frontier::Frontier;
use crate::lookahead::rows::NodeId;
use crate::lookahead::weights::{chance_behind, chance_of_share};
use crate::lookahead::{CERTAIN, Context, DEEPEST, Wanted};

/// What the nodes that are only guesses may take.
pub const MOST_BYTES: usize = 192 << 10;
/// The chance that a term which is reached is chosen.
const WINS: f32 = 0.6;

#[derive(Clone, Copy)]
enum Guess {
    /// With its weight, if it is in the present choice and that is known.
    Node(Place, Option<f64>),
    /// The term that a node spells is output, and the answer goes on after it.
    Output(NodeId),
}

struct Guesses {
    waiting: Frontier<Guess>,
    wanted: Vec<Wanted>,
    least_chance: f32,
    floor: f64,
}

impl Guesses {
    fn push(&mut self, chance: f32, guess: Guess) {
        let can_win = !matches!(guess, Guess::Node(_, Some(weight)) if weight < self.floor);
        if chance >= self.least_chance && can_win {
            self.waiting.push(chance.into(), guess);
        }
    }
}

impl TermSearch {
    /// About `most` nodes whose logits may be needed, the likeliest first.
    pub fn wanted(
        &mut self,
        context: &mut Context<'_>,
        most: usize,
        least_chance: f32,
    ) -> Vec<Wanted> {
        let (waiting, floor) = (Frontier::with_capacity(0), f64::NEG_INFINITY);
        let mut guesses = Guesses { waiting, wanted: Vec::new(), least_chance, floor };
        if let Some(chosen) = self.chosen {
            guesses.push(CERTAIN, Guess::Output(chosen));
        } else {
            let Exploration { found, mut frontier, floor, awaited } = self.explore(context);
            guesses.floor = floor;
            if let Some((_, (place, best))) = frontier.pop().filter(|_| awaited.is_some()) {
                guesses.push(CERTAIN, Guess::Node(place, Some(best)));
                for (place, weight) in frontier.items() {
                    guesses.push(chance_behind(best - weight), Guess::Node(place, Some(weight)));
                }
            }
            if let Some(&(_, leader)) = found.iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
                guesses.push(WINS, Guess::Output(leader));
            }
        }
        while let Some((chance, guess)) = guesses.waiting.pop()
            && guesses.wanted.len() < most
            && (chance as f32 == CERTAIN || self.guessed_bytes < MOST_BYTES)
        {
            let known = self.nodes.len();
            match guess {
                Guess::Node(place, weight) => {
                    if let Some(id) = self.reach(place, context) {
                        self.guess_after(id, (chance as f32, weight), &mut guesses, context);
                    }
                }
                Guess::Output(id) => self.guess_output(id, chance as f32, &mut guesses, context),
            }
            let top = 8 * context.job.top_logprobs();
            self.guessed_bytes +=
                self.nodes[known..].iter().map(|it| Node::bytes(it) + top).sum::<usize>();
        }
        guesses.wanted
    }

    fn guess_after(
        &mut self,
        id: NodeId,
        (chance, weight): (f32, Option<f64>),
        guesses: &mut Guesses,
        context: &mut Context<'_>,
    ) {
        let node = &self[id];
        let (is_known, is_written) = (node.evaluation.is_some(), node.is_written);
        let has_row = node.needs_row && !is_known;
        guesses.wanted.extend(has_row.then_some((node.row, chance)));
        self.guess_children(id, (chance, weight), guesses);
        if has_row && is_written {
            // The same row begins the next choice.
            if let Some(next) = self.next_within_reach(id, context) {
                self.guess_children(next, (WINS * chance, None), guesses);
            }
        } else if self[id].term.is_some() {
            guesses.push(WINS * chance, Guess::Output(id));
        }
    }

    fn guess_children(
        &self,
        id: NodeId,
        (chance, weight): (f32, Option<f64>),
        guesses: &mut Guesses,
    ) {
        let node = &self[id];
        let best =
            node.edges.iter().map(|edge| edge.weight).chain(node.stop()).fold(f32::MIN, f32::max);
        for (index, edge) in node.edges.iter().enumerate().filter(|it| it.1.weight.is_finite()) {
            let (own, weight) = match (&node.evaluation, weight) {
                (None, _) => (chance_of_share(edge.weight.exp()), None),
                (Some(_), None) => (chance_behind((best - edge.weight).into()), None),
                (Some(_), Some(weight)) => {
                    (chance_behind((-edge.weight).into()), Some(weight + f64::from(edge.weight)))
                }
            };
            guesses.push(chance * own, Guess::Node(Place::Edge(id, index), weight));
        }
    }

    fn guess_output(
        &mut self,
        id: NodeId,
        chance: f32,
        guesses: &mut Guesses,
        context: &mut Context<'_>,
    ) {
        let Some(term) = self[id].term.clone() else { return };
        let path = self.follow(self[id].start, &term.tokens, context);
        guesses.wanted.extend(self.unscored(&path, context).map(|it| (self[it].row, chance)));
        if !term.is_cut
            && let Some(next) = self.next_within_reach(path[term.tokens.len()], context)
        {
            guesses.push(chance, Guess::Node(Place::Node(next), None));
        }
    }

    fn next_within_reach(&mut self, id: NodeId, context: &mut Context<'_>) -> Option<NodeId> {
        let (depth, job) = (self[id].link.depth as usize, context.job);
        let has_tokens_left = context.length - job.prompt.len() + depth < job.max_tokens;
        let has_room = depth + MOST_TERM_TOKENS <= DEEPEST && self.guessed_bytes < MOST_BYTES;
        (has_tokens_left && has_room).then(|| self.next(id, context))?
    }
}
