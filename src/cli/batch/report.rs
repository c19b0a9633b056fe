//! What `batch` tells its user: bad lines, progress with the time left, and the summary.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::entry::Origin;
use super::job::Job;
use super::resume::Held;
use queuellm_base::memory::{Bytes, system};
use queuellm_base::show::excerpt;
use queuellm_engine::{Engine, FinishReason, Phase, RESERVED_TOKENS, RequestHandle};
use queuellm_openai::{Answer, ApiError, Order};

const MOST_SHOWN: u64 = 10;

/// Counts errors, and keeps the first few to show.
#[derive(Default)]
pub struct Problems {
    count: u64,
    to_show: Vec<String>,
}

impl Problems {
    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.to_show)
    }

    pub fn add(&mut self, origin: &Origin, error: &ApiError) {
        self.count += 1;
        if self.count <= MOST_SHOWN {
            let id = origin.custom_id.as_deref().map(|id| format!(" ({:?})", excerpt(id)));
            let (line, id) = (origin.line, id.unwrap_or_default());
            self.to_show.push(format!("error: line {line}{id}: {error}"));
        } else if self.count == MOST_SHOWN + 1 {
            self.to_show.push("error: more lines have errors, which their records give".into());
        }
    }
}

/// What is known before the model is opened.
pub fn opening(job: &Job, held: &Held) -> Vec<String> {
    let mut lines = job.bad_lines.to_show.clone();
    if let Some(named) = job.model.as_ref().filter(|&named| *named != job.defaults.model) {
        lines.push(format!("note: the lines name the model {named:?}; --model answers them"));
    }
    if let older @ 1.. = held.older_answers {
        lines.push(format!(
            "note: {older} answers are from version 0.1, whose defaults differ (see CHANGELOG.md); \
             delete a record to have its line answered again"
        ));
    }
    let (bad, answered) = (job.bad_lines.count, held.answers);
    let left = job.lines - bad - answered;
    lines.push(format!("input:  {left} to answer, {answered} answered before, {bad} bad"));
    lines
}

pub struct Tally {
    /// Error records in the output, from this run or before it.
    pub errors: u64,
    lines: u64,
    answered_before: u64,
    answered: u64,
    /// The choices that this run has to answer, and those that it has.
    choices: u64,
    choices_done: u64,
    prompt_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    /// Choices in the output that ended at `max_tokens` or at the end of the context.
    cut_short: usize,
    failures: Problems,
    started: Instant,
}

impl Tally {
    pub fn new(job: &Job, held: &Held) -> Self {
        Self {
            errors: held.errors,
            lines: job.lines,
            answered_before: held.answers,
            answered: 0,
            choices: job.choices - held.choices,
            choices_done: 0,
            prompt_tokens: 0,
            cached_tokens: 0,
            output_tokens: 0,
            cut_short: held.cut_short,
            failures: Problems::default(),
            started: Instant::now(),
        }
    }

    pub fn add_answer(&mut self, answer: &Answer) {
        self.answered += 1;
        self.choices_done += answer.order.choices() as u64;
        if let Some(total) = answer.total() {
            self.prompt_tokens += total.prompt_tokens;
            self.cached_tokens += total.cached_tokens;
        }
        self.output_tokens += answer.output_tokens();
        let generated = answer.finished().filter(|end| end.output_tokens > 0);
        self.cut_short += generated.filter(|end| end.reason == FinishReason::Length).count();
    }

    /// For a line that looked good until the model saw it.
    pub fn add_failure(&mut self, origin: &Origin, order: &Order, error: &ApiError) {
        self.errors += 1;
        self.choices -= order.choices() as u64;
        self.failures.add(origin, error);
    }

    pub fn take_problems(&mut self) -> Vec<String> {
        self.failures.take()
    }

    fn recorded(&self) -> u64 {
        self.answered_before + self.answered + self.errors
    }

    /// A first line can take hours, so choices under way count for the part that they have done.
    pub fn progress<'a>(
        &self,
        flights: impl Iterator<Item = &'a Answer>,
        engine: &Engine,
    ) -> String {
        let usual =
            (self.choices_done > 0).then(|| self.output_tokens as f64 / self.choices_done as f64);
        let part = |(handle, output): (&RequestHandle, usize)| {
            let prompt = match handle.progress().phase {
                Phase::Queued { .. } => 0.0,
                Phase::Prefill { done } => done as f64 / handle.prompt_tokens().len() as f64,
                Phase::Decode => 1.0,
            };
            let guess =
                if handle.resolved().is_open_ended { RESERVED_TOKENS as f64 } else { f64::MAX };
            let expected = usual.unwrap_or(guess).min(handle.max_tokens() as f64);
            (prompt + output as f64) / (1.0 + expected.max(output as f64 + 0.1))
        };
        let (mut done, mut tokens) = (self.choices_done as f64, self.output_tokens);
        let mut layer = String::new();
        for answer in flights {
            if let Some((handle, _)) = answer.under_way().next().filter(|_| layer.is_empty()) {
                let pass = handle.progress();
                layer = format!(", layer {}/{}", pass.layer, pass.layers);
            }
            done += answer.finished().count() as f64 + answer.under_way().map(part).sum::<f64>();
            tokens += answer.output_tokens();
        }
        let (elapsed, status) = (self.started.elapsed(), engine.status());
        let left = match time_left(elapsed, done, self.choices as f64) {
            Some(left) => format!("about {} left", span(left)),
            None => "no estimate yet".to_owned(),
        };
        let (recorded, lines, running) = (self.recorded(), self.lines, status.running);
        let speed = rate(tokens, elapsed);
        format!("{recorded}/{lines} lines, {running} running{layer}, {speed} tokens/s, {left}")
    }

    pub fn summary(&self, engine: &Engine) -> String {
        let Self { answered, answered_before, errors, prompt_tokens, output_tokens, .. } = *self;
        let (status, elapsed) = (engine.status(), self.started.elapsed());
        let mut lines = format!(
            "lines:  {answered} answered now, {answered_before} before, {errors} with errors\n\
             tokens: {prompt_tokens} of prompts ({} cached), {output_tokens} generated in {}, {} a second\n\
             disk:   {} read in {} passes\n\
             memory: {} peak of {}",
            self.cached_tokens,
            span(elapsed),
            rate(output_tokens, elapsed),
            Bytes(status.bytes_read),
            status.passes,
            Bytes(system::peak_resident_bytes()),
            Bytes(status.memory_budget),
        );
        if self.cut_short > 0 {
            lines += &format!(
                "\nnote:   {} of the choices were cut at max_tokens or the context",
                self.cut_short
            );
        }
        if let left @ 1.. = self.lines - self.recorded() {
            lines += &format!("\nnote:   a rerun answers what is left: {left} of the lines");
        }
        lines
    }

    pub fn json(&self, engine: &Engine) -> Value {
        let status = engine.status();
        json!({
            "lines": self.lines,
            "answered": self.answered,
            "answered_before": self.answered_before,
            "errors": self.errors,
            "cut_short": self.cut_short,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.output_tokens,
            "seconds": self.started.elapsed().as_secs_f64(),
            "passes": status.passes,
            "bytes_read": status.bytes_read,
            "peak_memory_bytes": system::peak_resident_bytes(),
        })
    }
}

fn time_left(elapsed: Duration, done: f64, all: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(elapsed.as_secs_f64() * (all - done).max(0.0) / done).ok()
}

fn rate(tokens: usize, time: Duration) -> String {
    let rate = tokens as f64 / time.as_secs_f64().max(1e-6);
    format!("{rate:.*}", if rate < 1.0 { 3 } else { 1 })
}

pub fn span(time: Duration) -> String {
    match time.as_secs() {
        0..60 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..172_800 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} days {} h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_share_that_is_done() {
        let left = |done, all| time_left(Duration::from_secs(100), done, all).map(span);
        assert_eq!(left(0.0, 10.0), None);
        let shown = [(8.0, 10.0), (2.5, 10.0), (1.0, 40.0), (0.5, 1000.0)].map(|(d, a)| left(d, a));
        assert_eq!(shown.map(Option::unwrap), ["25.0 s", "5 min 0 s", "1 h 5 min", "2 days 7 h"]);
    }
}
