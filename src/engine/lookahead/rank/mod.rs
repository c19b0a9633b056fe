//! Ranks candidates for what follows a prompt: what a caller asks for, and what it gets.

mod candidates;
mod search;

use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde::Serialize;

use self::candidates::SpelledCandidates;
pub use self::candidates::{CandidateCache, Candidates};
pub use self::search::{ROWS_IN_A_PASS, Ranker};
use super::Task;
use super::terms::spellings;
use crate::shared::Shared;
use crate::validate::Job;
use crate::{GrammarSource, Params, Prompt, Refusal, Request};
use queuellm_base::show::quoted;
use queuellm_grammar::{MOST_TEXT_BYTES, Spelling};
use queuellm_text::{TokenId, Tokenizer};

pub const MAX_CANDIDATES: usize = 200_000;
const MAX_TOP: u32 = 4096;
/// For the texts of a grammar.
const DEFAULT_TOP: u32 = 10;
const MAX_ROWS: u32 = 65_536;
const DEFAULT_ROWS: u32 = 2048;

/// Makes a request rank candidates in place of generating.
#[derive(Clone, Default, Serialize)]
pub struct RankOptions {
    /// With none, the texts of the request's grammar are ranked.
    #[serde(skip)]
    pub candidates: Arc<Candidates>,
    /// How many to return. Unset, it is all of `candidates`, or ten of a grammar's.
    pub top: Option<u32>,
    /// The rows that a search for the best may need, beside those that score them as written.
    pub max_rows: Option<u32>,
    /// Rank by `logprob` alone, with no other spelling and no ending.
    pub exact: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Ranking {
    /// The best first.
    pub candidates: Vec<Ranked>,
    /// An upper bound on the share of the weight that is in spellings which were not scored.
    pub unexplored: f64,
    /// No candidate that is left out can be better than one of these.
    pub is_complete: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Ranked {
    /// Its place among the candidates.
    pub index: usize,
    pub text: String,
    /// Its share of the weight of all that were scored.
    pub probability: f64,
    /// The logarithm of its weight.
    pub score: f64,
    /// Of the text as it is written, with the model's own log-probability of each.
    pub tokens: Vec<(TokenId, f32)>,
}

impl Ranked {
    /// The sum over its tokens, in their order.
    pub fn logprob(&self) -> f64 {
        self.tokens.iter().map(|it| f64::from(it.1)).sum()
    }

    fn bytes_with(text: usize, tokens: usize) -> usize {
        size_of::<Self>() + 32 + text + tokens * size_of::<(TokenId, f32)>()
    }
}

impl Ranking {
    pub fn memory_bytes(&self) -> u64 {
        let bytes = |it: &Ranked| Ranked::bytes_with(it.text.len(), it.tokens.len()) as u64;
        self.candidates.iter().map(bytes).sum()
    }
}

/// A ranking that the worker can run without further checks.
pub struct RankTask {
    list: Arc<SpelledCandidates>,
    top: usize,
    max_rows: usize,
    is_exact: bool,
}

fn invalid(field: &'static str, problem: impl Into<String>) -> Refusal {
    Refusal::Invalid { field, problem: problem.into() }
}

impl RankOptions {
    /// The checks that need no model.
    pub(crate) fn check(&self, params: &Params) -> Result<(), Refusal> {
        let mut rest = Params { date: None, chat: Default::default(), ..params.clone() };
        rest.sampling.seed = None;
        if let Some(name) = rest.changed_members().keys().next() {
            return Err(invalid(
                "candidates",
                format!("are only scored, so {name} does not apply"),
            ));
        }
        if params.chat.thinking == Some(true) {
            return Err(invalid("thinking", "must be off to rank candidates"));
        }
        for (field, value, most) in
            [("top", self.top, MAX_TOP), ("max_rows", self.max_rows, MAX_ROWS)]
        {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(invalid(field, format!("must be from 1 to {most}, but is {value}")));
            }
        }
        let count = self.candidates.len();
        if count > MAX_CANDIDATES {
            return Err(invalid(
                "candidates",
                format!("must be at most {MAX_CANDIDATES}, but are {count}"),
            ));
        }
        if self.top.is_none() && count > MAX_TOP as usize {
            return Err(invalid("top", format!("must be set for more than {MAX_TOP} candidates")));
        }
        let mut order = Vec::from_iter(0..count as u32);
        let text = |&index: &u32| self.candidates.get(index as usize);
        if let Some(bytes) =
            order.iter().map(|it| text(it).len()).find(|it| !(1..=MOST_TEXT_BYTES).contains(it))
        {
            let problem =
                format!("must have 1 to {MOST_TEXT_BYTES} bytes each, but one has {bytes}");
            return Err(invalid("candidates", problem));
        }
        order.sort_unstable_by_key(text);
        match order.windows(2).find(|pair| text(&pair[0]) == text(&pair[1])) {
            Some(pair) => Err(invalid(
                "candidates",
                format!("must differ, but have {} twice", quoted(text(&pair[0]))),
            )),
            None => Ok(()),
        }
    }
}

impl Request {
    /// Leaves a ranking only its prompt to compute. The candidates take the place of an answer.
    pub(crate) fn reduce_to_prompt(&mut self, tokenizer: &Tokenizer) {
        (self.params.max_tokens, self.constraint) = (Some(0), None);
        if matches!(self.prompt, Prompt::Chat(_)) && tokenizer.reasoning().is_some() {
            self.params.chat.thinking = Some(false);
        }
    }
}

impl Shared {
    /// Tokenizes the candidates, on the calling thread.
    pub(crate) fn prepare_ranking(
        &self,
        options: RankOptions,
        grammar: Option<Arc<GrammarSource>>,
        job: &mut Job,
    ) -> Result<(), Refusal> {
        let spellings = match options.exact {
            true => vec![Spelling::WRITTEN],
            false => spellings(true, job, &self.processor.tokenizer),
        };
        let (list, default_top) = match (options.candidates.len(), grammar) {
            (0, None) => return Err(invalid("candidates", "must be given, or else a grammar")),
            (0, Some(source)) => {
                let spell =
                    || self.texts_of(&source).and_then(|it| self.spell(it, "grammar", &spellings));
                (source.candidates.get_or_make(&spellings, spell)?, DEFAULT_TOP)
            }
            _ => {
                let memory = self.reserve_for("these candidates", options.candidates.bytes())?;
                (self.spell((options.candidates, memory), "candidates", &spellings)?, MAX_TOP)
            }
        };
        let (prompt, context) = (job.prompt.len(), self.processor.context);
        if prompt + list.longest > context {
            let problem = format!(
                "take up to {} tokens, but a prompt of {prompt} leaves {} of the context of {context}",
                list.longest,
                context - prompt
            );
            return Err(invalid("candidates", problem));
        }
        let top = list.texts.len().min(options.top.unwrap_or(default_top) as usize);
        let max_rows = options.max_rows.unwrap_or(DEFAULT_ROWS) as usize;
        let task = RankTask { list, top, max_rows, is_exact: options.exact };
        (job.search, job.task) = (task.costs(), Some(Task::Rank(task)));
        Ok(())
    }

    /// The terms of a list in its order, or a grammar's texts in the order of their bytes.
    fn texts_of(&self, source: &GrammarSource) -> Result<candidates::Reserved, Refusal> {
        let no_list = |cause: String| invalid("grammar", format!("is not a list to rank: {cause}"));
        let (mut texts, mut memory) = (Candidates::default(), self.ledger.empty());
        let mut add = |text: &str| {
            if texts.len() == MAX_CANDIDATES {
                return Err(no_list(format!("it has more than {MAX_CANDIDATES} texts")));
            }
            if text.len() > MOST_TEXT_BYTES {
                return Err(no_list(format!("it has texts of more than {MOST_TEXT_BYTES} bytes")));
            }
            texts.push(text);
            self.keep_ahead(&mut memory, texts.bytes() + 16 * texts.len() as u64)
        };
        if source.format().is_list() {
            let mut seen = FxHashSet::default();
            queuellm_grammar::list::terms(source.text())
                .filter(|&it| seen.insert(it))
                .try_for_each(add)?;
        } else {
            let grammar = self.compile_soon(source)?;
            grammar.texts().try_for_each(|it| add(&it.map_err(|it| no_list(it.to_string()))?))?;
        }
        if texts.len() == 0 {
            return Err(no_list("it has no text".into()));
        }
        texts.shrink_to_fit();
        memory.shrink(texts.bytes());
        Ok((Arc::new(texts), memory))
    }
}
