//! Decides which nodes are worth a row.
//!
//! A node yields one more token with its own chance, and its row makes the pass longer. Time is
//! priced in tokens, at the rate that the engine has been achieving, and the pass takes the number
//! of nodes at which expected tokens exceed the price of the time by most.

use super::tree::{NodeId, Tree};

/// What the planner can give to draft nodes.
pub struct DraftBudget<'a> {
    pub most_nodes: usize,
    /// The time of the pass with so many nodes.
    pub seconds: &'a dyn Fn(usize) -> f64,
    /// What a pass would save for each byte of memory that went to resident weights instead.
    pub byte_seconds: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub sequence: usize,
    pub node: NodeId,
    pub chance: f32,
}

/// The nodes of every tree but the roots, likeliest first. A parent precedes its children.
pub fn rank<'a>(trees: impl Iterator<Item = &'a Tree>) -> Vec<Candidate> {
    let candidates = trees.enumerate().flat_map(|(sequence, tree)| {
        let nodes = tree.nodes.iter().enumerate().skip(1);
        nodes.map(move |(node, guess)| Candidate { sequence, node, chance: guess.chance })
    });
    let mut candidates: Vec<_> = candidates.collect();
    candidates.sort_by(|a, b| b.chance.total_cmp(&a.chance));
    candidates
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Selection {
    /// How many of the ranked nodes are scheduled.
    pub nodes: usize,
    /// The extra tokens that they are expected to yield.
    pub tokens: f64,
    /// The chance that a new node would have to beat.
    pub threshold: f64,
}

/// `token_rate` is in tokens a second.
pub fn select(candidates: &[Candidate], budget: &DraftBudget<'_>, token_rate: f64) -> Selection {
    let plain = (budget.seconds)(0);
    let (mut best, mut best_gain, mut tokens) = ((0, 0.0), 0.0, 0.0);
    for (nodes, candidate) in (1..).zip(candidates.iter().take(budget.most_nodes)) {
        tokens += f64::from(candidate.chance);
        let gain = tokens - token_rate * ((budget.seconds)(nodes) - plain);
        if gain > best_gain {
            (best, best_gain) = ((nodes, tokens), gain);
        }
    }
    let (nodes, tokens) = best;
    let displaced = nodes.checked_sub(1).map_or(1.0, |last| f64::from(candidates[last].chance));
    let added = token_rate * ((budget.seconds)(nodes + 1) - (budget.seconds)(nodes));
    let threshold = if nodes == budget.most_nodes { displaced } else { added.min(displaced) };
    Selection { nodes, tokens, threshold }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scheduled(most_nodes: usize, seconds: &dyn Fn(usize) -> f64) -> usize {
        let candidate = |node| Candidate { sequence: 0, node, chance: 0.8 / node as f32 };
        let candidates: Vec<_> = (1..=500).map(candidate).collect();
        select(
            &candidates,
            &DraftBudget { most_nodes, seconds, byte_seconds: 0.0 },
            1.0 / seconds(0),
        )
        .nodes
    }

    #[test]
    fn nodes_fill_the_rows_that_are_free_and_no_others() {
        assert_eq!(scheduled(999, &|nodes| nodes.max(40) as f64), 40);
        assert_eq!(scheduled(25, &|nodes| nodes.max(40) as f64), 25);
        assert_eq!(scheduled(999, &|nodes| 1.0 + 0.25 * nodes as f64), 3);
        assert_eq!(scheduled(999, &|nodes| 1.0 + nodes as f64), 0);
    }
}
