//! What a journal's records add up to, in memory that does not grow with them.

use std::io::BufRead;

use super::format::{HEADING, Opening, Problem, Record, Records, Token};
use queuellm_engine::Replay;

/// Older changes of numerics are left to the file.
const MOST_CHANGES: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub struct Summary {
    pub opening: Opening,
    prompt: usize,
    pub scores: usize,
    pub tokens: usize,
    pub prefilled: usize,
    /// The starts that have led neither to progress nor to a pause.
    pub crashes: u32,
    pub numerics_id: String,
    /// Earlier numerics ids, each with the number of tokens up to its end.
    pub earlier_numerics: Vec<(usize, String)>,
    pub has_ended: bool,
    /// The length of the file, without a torn tail.
    pub bytes: u64,
}

impl Summary {
    pub fn new(opening: Opening, bytes: u64) -> Self {
        Self {
            numerics_id: opening.numerics_id.clone(),
            opening,
            prompt: 0,
            scores: 0,
            tokens: 0,
            prefilled: 0,
            crashes: 0,
            earlier_numerics: Vec::new(),
            has_ended: false,
            bytes,
        }
    }

    /// Reads a journal up to its first line that is not whole, and shows `visit` each record after
    /// the opening.
    pub fn scan(source: impl BufRead, mut visit: impl FnMut(Record)) -> Result<Self, Problem> {
        let mut records = Records::new(source, HEADING)?;
        let Some(Record::Opening(opening)) = records.read()? else {
            return Err(Problem::Damaged("it has no opening"));
        };
        let mut summary = Self::new(*opening, records.offset);
        while let Some(record) = records.read()? {
            summary.add(&record, records.offset)?;
            visit(record);
        }
        match summary.has_whole_prompt() {
            true => Ok(summary),
            false => Err(Problem::Damaged("its prompt is incomplete")),
        }
    }

    pub fn has_whole_prompt(&self) -> bool {
        self.prompt == self.opening.prompt_tokens as usize
    }

    /// The memory that the request takes which goes on from here.
    pub fn request_bytes(&self) -> u64 {
        let top = self.opening.resolved.params.top_logprobs as usize;
        Replay::bytes_for(self.scores + self.tokens, top)
            .saturating_add(4 * u64::from(self.opening.prompt_tokens))
    }

    /// Counts a record that ends at `bytes`.
    pub fn add(&mut self, record: &Record, bytes: u64) -> Result<(), Problem> {
        if !self.allows(record) {
            return Err(Problem::Damaged("a record does not follow from those before it"));
        }
        self.bytes = bytes;
        match record {
            Record::Opening(_) => {}
            Record::Prompt(tokens) => self.prompt += tokens.len(),
            Record::Started => self.crashes = self.crashes.saturating_add(1),
            Record::Paused => self.crashes = self.crashes.saturating_sub(1),
            Record::Prefilled(done) => (self.prefilled, self.crashes) = (*done as usize, 0),
            Record::Scores(scores) => (self.scores, self.crashes) = (self.scores + scores.len(), 0),
            Record::Tokens(tokens) => (self.tokens, self.crashes) = (self.tokens + tokens.len(), 0),
            Record::Numerics(id) => {
                let earlier = std::mem::replace(&mut self.numerics_id, id.clone());
                if self.earlier_numerics.len() == MOST_CHANGES {
                    self.earlier_numerics.remove(0);
                }
                self.earlier_numerics.push((self.tokens, earlier));
            }
            Record::Ended(_) => self.has_ended = true,
        }
        Ok(())
    }

    fn allows(&self, record: &Record) -> bool {
        let resolved = &self.opening.resolved;
        let (params, prompt) = (&resolved.params, self.opening.prompt_tokens as usize);
        let are_scored = |tokens: &[Token], is_asked: bool| {
            let top = params.top_logprobs as usize;
            tokens.iter().all(|token| token.logprob.is_some() == is_asked && token.top.len() <= top)
        };
        match record {
            _ if self.has_ended => false,
            Record::Opening(_) => false,
            Record::Prompt(tokens) => self.prompt + tokens.len() <= prompt,
            _ if self.prompt < prompt => false,
            Record::Scores(scores) => {
                self.scores + scores.len() < prompt && are_scored(scores, true)
            }
            Record::Tokens(tokens) => {
                self.tokens + tokens.len() <= resolved.max_tokens() as usize
                    && are_scored(tokens, params.logprobs)
            }
            _ => true,
        }
    }
}
