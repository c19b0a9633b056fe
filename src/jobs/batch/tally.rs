//! The counts of a batch's lines and tokens, and the first few errors.

use std::time::Instant;

use super::line::LineId;
use super::resume::ExistingOutput;
use super::scan::ScannedInput;
use queuellm_base::api_error::ApiError;
use queuellm_engine::FinishReason;
use queuellm_openai::{Answer, CompletionRequest};

const MOST_SHOWN: u64 = 10;

/// Counts errors, and keeps the first few to show.
#[derive(Default)]
pub struct Problems {
    pub count: u64,
    pub to_show: Vec<String>,
}

impl Problems {
    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.to_show)
    }

    pub fn add(&mut self, line_id: &LineId, error: &ApiError) {
        self.count += 1;
        if self.count <= MOST_SHOWN {
            self.to_show.push(format!("error: {}: {error}", line_id.place()));
        } else if self.count == MOST_SHOWN + 1 {
            self.to_show.push("error: more lines have errors, which their records give".into());
        }
    }
}

pub struct Tally {
    /// Error records in the output, from this run or before it.
    pub errors: u64,
    pub lines: u64,
    pub answered_before: u64,
    pub answered: u64,
    /// The choices that this run has to answer, and those that it has.
    pub choices: u64,
    pub choices_done: u64,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// Choices in the output that ended at `max_tokens` or at the end of the context.
    pub cut_short: usize,
    failures: Problems,
    pub started: Instant,
}

impl Tally {
    pub(super) fn new(scanned: &ScannedInput, existing: &ExistingOutput) -> Self {
        Self {
            errors: existing.errors,
            lines: scanned.lines,
            answered_before: existing.answers,
            answered: 0,
            choices: scanned.choices - existing.choices,
            choices_done: 0,
            prompt_tokens: 0,
            cached_tokens: 0,
            output_tokens: 0,
            cut_short: existing.cut_short,
            failures: Problems::default(),
            started: Instant::now(),
        }
    }

    pub(super) fn add_answer(&mut self, answer: &Answer) {
        self.answered += 1;
        self.choices_done += answer.completion.choices() as u64;
        if let Some(total) = answer.total() {
            self.prompt_tokens += total.prompt_tokens;
            self.cached_tokens += total.cached_tokens;
        }
        self.output_tokens += answer.output_tokens();
        let generated = answer.finished().filter(|end| end.output_tokens > 0);
        self.cut_short += generated.filter(|end| end.reason == FinishReason::Length).count();
    }

    /// For a line that looked good until the model saw it.
    pub(super) fn add_failure(
        &mut self,
        line_id: &LineId,
        completion: &CompletionRequest,
        error: &ApiError,
    ) {
        self.errors += 1;
        self.choices -= completion.choices() as u64;
        self.failures.add(line_id, error);
    }

    pub fn take_problems(&mut self) -> Vec<String> {
        self.failures.take()
    }

    pub fn recorded(&self) -> u64 {
        self.answered_before + self.answered + self.errors
    }
}
