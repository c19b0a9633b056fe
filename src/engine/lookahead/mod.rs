//! Searches that need the logits after tokens which may never be output: the choice of a whole term
//! under a grammar, the ranking of candidates, and the scoring of prompts that share a context.
//!
//! A search takes its nodes in an order that only their logits decide, and waits for the first that
//! it lacks. Passes compute that node, and as many others as seem worth a row. Those only save
//! passes, so the outcome does not depend on the schedule.

mod branches;
mod frontier;
mod rank;
mod rows;
mod running;
mod terms;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use self::branches::BranchScorer;
pub use self::branches::{Branches, SharedContext};
use self::rank::Ranker;
pub use self::rank::{
    CandidateCache, Candidates, MAX_CANDIDATES, RankOptions, RankTask, Ranked, Ranking,
};
use self::rows::{Link, NodeId, ROOT, Rows};
pub use self::terms::TermPart;
use self::terms::TermSearch;
use crate::Failure;
use crate::constraint::GrammarConstraint;
use crate::sampling::Occurrences;
use crate::sequence::check_finite;
use crate::validate::{InputProcessor, Job};

/// The deepest node of a tree.
const DEEPEST: usize = 127;
/// The chance of a row that a search is sure to need.
pub const CERTAIN: f32 = 1.0;

/// What a request does in place of generating.
pub enum Task {
    Rank(RankTask),
    Branches(Arc<Branches>),
}

/// The most that a request's searches take.
#[derive(Debug, Clone, Copy, Default)]
pub struct SearchCosts {
    /// The tokens of one path after the last that is certain. Any more can be computed again.
    pub depth: usize,
    pub bytes: u64,
    /// For what it reports beside tokens.
    pub output_bytes: u64,
    /// What it brings along, which is reserved already.
    pub held_bytes: u64,
}

/// What a search may see of its request.
pub struct Context<'a> {
    pub job: &'a Job,
    pub processor: &'a InputProcessor,
    pub seen: &'a Occurrences,
    /// Mutable for tentative places only.
    pub constraint: Option<&'a mut GrammarConstraint>,
    /// Of the prompt and the output.
    pub length: usize,
}

/// A node whose logits may be needed, with the chance of that.
type Wanted = (NodeId, f32);

enum Search {
    Terms(TermSearch),
    Rank(Ranker),
    Branches(BranchScorer),
}

impl Search {
    fn link(&self, node: NodeId) -> Link {
        match self {
            Self::Terms(search) => search.link(node),
            Self::Rank(search) => search.link(node),
            Self::Branches(search) => search.link(node),
        }
    }

    /// The node that it waits for.
    fn needed(&self) -> NodeId {
        match self {
            Self::Terms(search) => search.needed,
            Self::Rank(search) => search.needed(),
            Self::Branches(search) => search.wanted().next().map_or(ROOT, |it| it.0),
        }
    }

    /// The most rows that it adds in a pass, and that it keeps from earlier ones.
    fn most_rows(&self) -> usize {
        match self {
            Self::Terms(_) => terms::ROWS_IN_A_PASS,
            Self::Rank(_) | Self::Branches(_) => rank::ROWS_IN_A_PASS,
        }
    }
}

/// A search, and its tree in the KV cache. The root is the request's last token, which stays out of
/// the committed cache meanwhile, so that any row can be computed again.
pub struct Lookahead {
    search: Search,
    pub rows: Rows,
}

impl Lookahead {
    fn new(search: Search) -> Box<Self> {
        Box::new(Self { search, rows: Rows::default() })
    }

    /// Puts the row that it needs in the next pass, and then others, the likeliest first.
    pub fn schedule(&mut self, context: &mut Context<'_>, most_rows: usize, least_chance: f32) {
        self.rows.limit(0);
        if self.rows.computed() > self.search.most_rows() {
            self.trim();
        }
        let most = most_rows.min(self.search.most_rows());
        let wanted = match &mut self.search {
            Search::Terms(search) => search.wanted(context, most, least_chance),
            Search::Rank(search) => search.wanted(most, least_chance),
            Search::Branches(search) => search.wanted().take(most).collect(),
        };
        for (node, chance) in [(self.search.needed(), CERTAIN)].into_iter().chain(wanted) {
            if self.rows.scheduled() < most {
                self.rows.schedule(node, chance, |node| self.search.link(node));
            }
        }
        self.rows.limit(most);
    }

    /// Gives up the rows of earlier passes, but for those that lead to the one that it needs.
    pub fn trim(&mut self) {
        self.rows.keep_path_to(self.search.needed(), |node| self.search.link(node));
    }

    /// Takes the logits of one of its rows in this pass. `scratch` is as long.
    pub fn evaluate(
        &mut self,
        (row, logits): (usize, &[f32]),
        scratch: &mut [f32],
        context: &mut Context<'_>,
    ) -> Result<(), Failure> {
        check_finite(logits)?;
        let node = self.rows.node(row);
        match &mut self.search {
            Search::Terms(search) => search.evaluate(node, logits, scratch, context),
            Search::Rank(search) => search.evaluate(node, logits, &context.processor.tokenizer),
            Search::Branches(search) => search.evaluate(node, (logits, scratch), context)?,
        }
        Ok(())
    }
}
