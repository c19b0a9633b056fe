//! A request's prompt and output, cut into records and gathered from them.

use super::{Record, Summary, Token};
use queuellm_engine::{Delta, Request, SampledToken, Scored};
use queuellm_text::TokenId;

/// About the most that a record of tokens takes, in the file or in memory.
pub const RECORD_BYTES: usize = 8 << 10;
const PROMPT_TOKENS_PER_RECORD: usize = 1024;

pub fn prompt_records(prompt: &[TokenId]) -> impl Iterator<Item = Record> {
    prompt.chunks(PROMPT_TOKENS_PER_RECORD).map(|tokens| Record::Prompt(tokens.into()))
}

pub fn score_records(scores: &[Scored]) -> impl Iterator<Item = Record> {
    let tokens = scores.iter().map(|scored| Token::new(scored.token, Some(scored)));
    in_groups(tokens).map(Record::Scores)
}

/// One token of a durable request's delta, without its text.
pub fn output_token(delta: &Delta, index: usize) -> Token {
    let removed = Some(delta.steps[index].removed).filter(|&share| share != 0.0);
    let term = delta.steps[index].term;
    Token { removed, term, ..Token::new(delta.tokens[index], delta.logprobs.get(index)) }
}

/// Each group makes one record.
pub fn in_groups(tokens: impl Iterator<Item = Token>) -> impl Iterator<Item = Vec<Token>> {
    let mut tokens = tokens.peekable();
    std::iter::from_fn(move || {
        let first = tokens.next()?;
        let (mut bytes, mut group) = (first.bytes(), vec![first]);
        while let Some(next) = tokens.next_if(|next| bytes + next.bytes() <= RECORD_BYTES) {
            bytes += next.bytes();
            group.push(next);
        }
        Some(group)
    })
}

/// What the records that have been read so far hold.
pub struct Contents {
    prompt: Vec<TokenId>,
    scores: Vec<Scored>,
    output: Vec<SampledToken>,
}

impl Contents {
    /// With room for all that `summary` counts.
    pub fn new(summary: &Summary) -> Self {
        Self {
            prompt: Vec::with_capacity(summary.opening.prompt_tokens as usize),
            scores: Vec::with_capacity(summary.scores),
            output: Vec::with_capacity(summary.tokens),
        }
    }

    pub fn add(&mut self, record: Record) {
        let sampled = |mut token: Token| SampledToken {
            token: token.id,
            scored: token.take_score(),
            removed: token.removed.unwrap_or(0.0),
            term: token.term,
        };
        match record {
            Record::Prompt(tokens) => self.prompt.extend(tokens),
            Record::Scores(mut more) => {
                self.scores.extend(more.iter_mut().filter_map(Token::take_score));
            }
            Record::Tokens(more) => self.output.extend(more.into_iter().map(sampled)),
            _ => {}
        }
    }

    /// The request that goes on from here, but for its grammar.
    pub fn into_request(self, Summary { opening, .. }: &Summary) -> Request {
        let resumed = opening.resolved.resume(self.prompt, self.scores, self.output);
        Request { caller: opening.caller.clone(), priority: opening.priority, ..resumed }
    }
}
