//! Turns a request's tokens into the text of each [`Part`] of its output.

use std::sync::Arc;

use super::calls::CallOutput;
use super::validate::Job;
use super::{Delta, OutputRules, SampledToken, Step, ToolCallDelta};
use queuellm_text::calls::{Parsed, Reply};
use queuellm_text::{OutputParser, Part, TextStream, TokenId, TokenOutput, Tokenizer};

pub struct Output {
    /// What has not been posted yet.
    delta: Delta,
    parser: OutputParser,
    /// Takes the parser's place in a reply that may call tools.
    calls: Option<Box<CallOutput>>,
    answer: TextStream,
    reasoning: TextStream,
    /// The answer is exactly the bytes that a grammar matched.
    verbatim: bool,
    strip_space: bool,
    /// White space is being dropped, until the answer begins.
    is_trimming: bool,
    rules: OutputRules,
    has_steps: bool,
    pub reasoning_tokens: usize,
    /// Of all texts so far.
    pub text_bytes: usize,
}

impl Output {
    pub fn new(job: &Job, reply: Option<&Arc<Reply>>, tokenizer: &Tokenizer) -> Self {
        let (verbatim, rules) = (job.constraint.is_some(), job.rules.clone());
        let may_think = rules.is_reply && tokenizer.reasoning_format().is_some();
        Self {
            delta: Delta::default(),
            parser: OutputParser::new(tokenizer, &job.prompt, rules.opens_thinking, verbatim),
            calls: reply.map(|reply| Box::new(CallOutput::new(reply, job))),
            answer: TextStream::new(&job.params.stop),
            reasoning: TextStream::new(&[]),
            verbatim,
            strip_space: rules.is_reply && !verbatim && tokenizer.adds_leading_space(),
            is_trimming: match reply {
                Some(_) => rules.is_reply,
                None => rules.trims_answer && !verbatim && may_think,
            },
            rules,
            has_steps: job.durable,
            reasoning_tokens: 0,
            text_bytes: 0,
        }
    }

    /// Adds a token. True if it completes a stop string.
    pub fn push(&mut self, sampled: SampledToken, tokenizer: &Tokenizer) -> bool {
        let token = sampled.token;
        self.push_unspelled(sampled);
        self.in_last_step(|output| output.spell(token, tokenizer))
    }

    /// Adds a token that is no part of any text.
    pub fn push_unspelled(&mut self, SampledToken { token, scored, removed, term }: SampledToken) {
        self.delta.tokens.push(token);
        self.delta.logprobs.extend(scored);
        self.delta.steps.extend(self.has_steps.then_some(Step {
            removed,
            term,
            ..Step::default()
        }));
    }

    pub fn heed_stop_strings(&mut self, heeds: bool) {
        self.answer.heeds_stops = heeds;
    }

    /// The index of the stop string that has appeared.
    pub fn stop_string(&self) -> Option<usize> {
        self.answer.stop_found()
    }

    /// Counts what `write` adds to the texts as the last token's.
    fn in_last_step<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> T {
        let (text, reasoning) = (self.delta.text.len(), self.delta.reasoning.len());
        let call_bytes = |delta: &Delta| -> usize {
            delta.tool_calls.iter().map(ToolCallDelta::text_bytes).sum()
        };
        let calls = call_bytes(&self.delta);
        let outcome = write(self);
        let calls = call_bytes(&self.delta) - calls;
        let (text, reasoning) =
            (self.delta.text.len() - text, self.delta.reasoning.len() - reasoning);
        self.text_bytes += text + reasoning + calls;
        if let Some(step) = self.delta.steps.last_mut() {
            step.text_bytes += text as u32;
            step.reasoning_bytes += reasoning as u32;
            step.call_bytes += calls as u32;
        }
        outcome
    }

    fn spell(&mut self, token: TokenId, tokenizer: &Tokenizer) -> bool {
        if let Some(calls) = &mut self.calls {
            let parsed = calls.parser.read(token, tokenizer);
            return self.add_parsed(parsed);
        }
        let spelled =
            self.verbatim && self.parser.is_in_text() && !tokenizer.end_tokens().contains(&token);
        let shown = spelled || !tokenizer.is_control(token);
        let mut bytes = if shown { tokenizer.token_bytes(token) } else { &[] };
        if std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let output = self.parser.read(token, bytes, tokenizer);
        self.delta.trimmed += bytes.len() - output.bytes.len();
        match output {
            TokenOutput { part: Part::Reasoning, bytes } => self.add_reasoning(bytes),
            TokenOutput { part: Part::Text, bytes } if self.add_text(bytes) => return true,
            TokenOutput { part: Part::Text, .. } => {}
        }
        if shown || !self.rules.stop_controls.contains(&token) {
            return false;
        }
        let spelling = String::from_utf8_lossy(tokenizer.token_bytes(token));
        self.answer.push_hidden(&spelling, &mut self.delta.text)
    }

    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.count > 0)
    }

    /// True if it completes a stop string. Those do not apply to calls.
    fn add_parsed(&mut self, Parsed { reasoning, text, calls, is_reasoning }: Parsed) -> bool {
        self.reasoning_tokens += usize::from(is_reasoning);
        self.is_trimming |= is_reasoning;
        self.reasoning.push(&reasoning, &mut self.delta.reasoning);
        if self.add_text(&text) {
            return true;
        }
        for (name, json) in calls {
            // What waited in case it began a stop string must come before the call.
            self.answer.finish(&mut self.delta.text);
            self.calls.iter_mut().for_each(|calls| calls.add(name.clone(), &json, &mut self.delta));
        }
        false
    }

    fn add_reasoning(&mut self, bytes: &[u8]) {
        self.reasoning_tokens += 1;
        self.reasoning.push(bytes, &mut self.delta.reasoning);
        if self.parser.is_in_text() {
            self.is_trimming = self.rules.trims_answer && !self.verbatim;
            self.reasoning.finish(&mut self.delta.reasoning);
        }
    }

    /// True if the bytes complete a stop string.
    fn add_text(&mut self, bytes: &[u8]) -> bool {
        let text = if self.is_trimming { bytes.trim_ascii_start() } else { bytes };
        self.delta.trimmed += bytes.len() - text.len();
        self.is_trimming &= text.is_empty();
        self.answer.push(text, &mut self.delta.text)
    }

    /// Lets out what was held back. `cut_short` says that a grammar's text is unfinished.
    pub fn finish(&mut self, cut_short: bool) {
        self.in_last_step(|output| output.flush(cut_short));
    }

    fn flush(&mut self, cut_short: bool) {
        if let Some(parsed) = self.calls.as_mut().map(|calls| calls.parser.finish()) {
            self.add_parsed(parsed);
        }
        self.reasoning.finish(&mut self.delta.reasoning);
        let mut rest = String::new();
        self.answer.finish(&mut rest);
        // Half a character would come out as one that the grammar never allowed.
        let whole = rest.strip_suffix(char::REPLACEMENT_CHARACTER).filter(|_| cut_short);
        self.delta.text += whole.unwrap_or(&rest);
    }

    /// What is new since the last call, if anything.
    pub fn take(&mut self) -> Option<Delta> {
        let next =
            Delta { offset: self.delta.offset + self.delta.tokens.len(), ..Delta::default() };
        (self.delta != next).then(|| std::mem::replace(&mut self.delta, next))
    }
}
