//! Decides which nodes are worth a row, and which are worth a model's step. It reads no clock and no
//! request.
//!
//! A node yields one more token with its own chance, and its row makes the pass longer. Time is
//! converted to tokens at the rate that the engine has been achieving, and the pass takes the number
//! of nodes at which expected tokens exceed that cost by most.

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
    pub request: usize,
    pub node: NodeId,
    pub chance: f32,
}

/// The nodes of every tree but the roots, likeliest first. A parent precedes its children.
pub fn rank<'a>(trees: impl Iterator<Item = &'a Tree>) -> Vec<Candidate> {
    let candidates = trees.enumerate().flat_map(|(request, tree)| {
        let nodes = tree.nodes.iter().enumerate().skip(1);
        nodes.map(move |(node, guess)| Candidate { request, node, chance: guess.chance })
    });
    let mut candidates: Vec<_> = candidates.collect();
    candidates.sort_by(|a, b| b.chance.total_cmp(&a.chance));
    candidates
}

/// Puts the likeliest `nodes` nodes of all the trees in the pass, and no others.
pub fn schedule<'a>(trees: impl Iterator<Item = &'a mut Tree>, nodes: usize) {
    let trees: Vec<_> = trees.collect();
    let mut scheduled = vec![Vec::new(); trees.len()];
    for candidate in rank(trees.iter().map(|tree| &**tree)).iter().take(nodes) {
        scheduled[candidate.request].push(candidate.node);
    }
    trees.into_iter().zip(scheduled).for_each(|(tree, scheduled)| tree.schedule(scheduled));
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

/// How many open nodes a model should expand in one step. Each option is one more node: the chance
/// that one of its children is accepted, and the seconds of a step that ends with it.
pub fn worth_expanding(
    options: impl Iterator<Item = (f64, f64)>,
    threshold: f64,
    token_rate: f64,
) -> usize {
    let (mut best, mut best_gain, mut tokens) = (0, 0.0, 0.0);
    for (count, (chance, seconds)) in (1..).zip(options) {
        // A typical model puts most of the chance on one child. A child must also pay for its row.
        let children = [0.72, 0.14, 0.05].map(|share| (share * chance - threshold).max(0.0));
        tokens += children.iter().sum::<f64>();
        let gain = tokens - token_rate * seconds;
        if gain > best_gain || token_rate == 0.0 {
            (best, best_gain) = (count, gain);
        }
    }
    best
}

/// The tokens that recent passes were expected to give each request, and the time that they took in
/// passes without a draft. Old passes fade.
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenRate {
    tokens: f64,
    plain_passes: f64,
}

impl TokenRate {
    /// The rate after one more pass with these nodes.
    pub fn after(
        self,
        selected: Selection,
        requests: usize,
        budget: &DraftBudget<'_>,
        drafting_seconds: f64,
    ) -> Self {
        let seconds = (budget.seconds)(selected.nodes) + drafting_seconds;
        Self {
            tokens: 0.8 * self.tokens + (1.0 + selected.tokens / requests as f64),
            plain_passes: 0.8 * self.plain_passes + seconds / (budget.seconds)(0),
        }
    }

    /// Tokens a second for all requests together, and never fewer than without a draft.
    pub fn per_second(self, requests: usize, budget: &DraftBudget<'_>) -> f64 {
        (self.tokens / self.plain_passes).max(1.0) * requests as f64 / (budget.seconds)(0)
    }
}

#[cfg(test)]
mod tests {
    use super::super::calibration::Guess;
    use super::super::tree::ROOT;
    use super::*;
    use crate::cost_model::CostModel;
    use queuellm_io::ExpertTraffic;

    #[test]
    fn the_likeliest_nodes_are_scheduled_whichever_request_has_them() {
        let mut trees = [Tree::new(0, None), Tree::default(), Tree::new(0, None)];
        let child = |token, chance| (token, Guess::default(), chance);
        trees[0].expand(ROOT, [child(1, 0.9), child(2, 0.05)]);
        trees[0].expand(1, [child(3, 0.5)]);
        trees[2].expand(ROOT, [child(4, 0.6), child(5, 0.3)]);
        for (nodes, expected) in [(4, [2, 0, 2]), (3, [2, 0, 1]), (2, [1, 0, 1]), (0, [0, 0, 0])] {
            schedule(trees.iter_mut(), nodes);
            assert_eq!(trees.each_ref().map(Tree::scheduled), expected);
        }
    }

    #[test]
    fn a_step_takes_the_nodes_that_pay_for_it() {
        let options = || [(1.0, 0.010), (0.5, 0.012), (0.01, 0.014)].into_iter();
        assert_eq!(worth_expanding(options(), 0.0, 1.0), 3);
        assert_eq!(worth_expanding(options(), 0.0, 20.0), 2);
        assert_eq!(worth_expanding(options(), 0.0, 200.0), 0, "the step is too slow");
        assert_eq!(worth_expanding(options(), 0.8, 1.0), 0, "no child would get a row");
        assert_eq!(worth_expanding(options(), 0.8, 0.0), 3, "the number of nodes is fixed");
    }

    #[test]
    fn the_token_rate_counts_drafting_time_and_stays_above_plain_decoding() {
        let budget = DraftBudget { most_nodes: 8, seconds: &|_| 0.5, byte_seconds: 0.0 };
        let selected = Selection { nodes: 8, tokens: 6.0, threshold: 0.0 };
        let rate = |drafting| TokenRate::default().after(selected, 2, &budget, drafting);
        assert_eq!(TokenRate::default().per_second(2, &budget), 4.0);
        assert_eq!(rate(0.5).per_second(2, &budget), 8.0);
        assert_eq!(rate(9.0).per_second(2, &budget), 4.0);
    }

    fn scheduled(most_nodes: usize, seconds: &dyn Fn(usize) -> f64) -> usize {
        let candidate = |node| Candidate { request: 0, node, chance: 0.8 / node as f32 };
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

    /// A pass reads for as long as 2,000 rows take to compute.
    #[test]
    fn drafts_fill_a_pass_as_its_requests_end() {
        let cost_model = CostModel::reading_at(1.0, ExpertTraffic::default());
        let nodes = |requests: usize| {
            let seconds = |nodes| cost_model.overlap((requests + nodes) as f64, 2000, 0);
            let budget = DraftBudget { most_nodes: 1 << 16, seconds: &seconds, byte_seconds: 0.0 };
            // Each request has a chain of guesses, of which each is right four times in five.
            let candidate = |at| {
                let node = 1 + at / requests;
                Candidate { request: at % requests, node, chance: 0.8f32.powi(node as i32) }
            };
            let candidates = Vec::from_iter((0..4 * requests).map(candidate));
            let pass =
                |rate: TokenRate| select(&candidates, &budget, rate.per_second(requests, &budget));
            let after = |rate: TokenRate, _| rate.after(pass(rate), requests, &budget, 0.0);
            pass((0..8).fold(TokenRate::default(), after)).nodes
        };
        assert_eq!([nodes(16_384), nodes(4000), nodes(100)], [0, 0, 400]);
        for requests in [1500, 1000, 500] {
            let rows = requests + nodes(requests);
            assert!((1900..3000).contains(&rows), "{rows} rows for {requests} requests");
        }
    }
}
