//! What `run` says about an answer: the JSON object, the list of scores, progress and the summary.

use std::io::{self, Write};
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::json;

use queuellm_base::memory::{Bytes, system};
use queuellm_engine::{
    Delta, Engine, FinishReason, Finished, Phase, Progress, Request, RequestHandle, Scored, Stats,
};
use queuellm_text::date::Date;
use queuellm_text::{TokenId, Tokenizer};

/// The part of an answer that is printed only at the end. The request's handle has reserved its memory.
#[derive(Default)]
pub struct Transcript {
    keeps_text: bool,
    wants_top: bool,
    wants_prompt: bool,
    text: String,
    reasoning: String,
    output: Vec<Scored>,
    prompt: Vec<Scored>,
}

impl Transcript {
    pub fn new(request: &Request, keeps_text: bool) -> Self {
        let (wants_top, wants_prompt) =
            (request.params.top_logprobs > 0, request.params.prompt_logprobs);
        Self { keeps_text, wants_top, wants_prompt, ..Self::default() }
    }

    pub fn add_output(&mut self, delta: Delta) {
        if self.keeps_text {
            self.text.push_str(&delta.text);
            self.reasoning.push_str(&delta.reasoning);
        }
        self.output.extend(delta.logprobs);
    }

    pub fn add_prompt_scores(&mut self, scores: Vec<Scored>) {
        self.prompt.extend(scores);
    }

    pub fn has_scores(&self) -> bool {
        !self.prompt.is_empty() || !self.output.is_empty()
    }

    /// A line for each token, with tabs between the fields.
    pub fn write_scores(&self, tokenizer: &Tokenizer, out: &mut dyn Write) -> io::Result<()> {
        let spelling = |token| String::from_utf8_lossy(tokenizer.token_bytes(token));
        for (part, scores) in [("prompt", &self.prompt), ("output", &self.output)] {
            for Scored { token, logprob, top } in scores {
                write!(out, "{part}\t{token}\t{:?}\t{logprob}", spelling(*token))?;
                for (token, logprob) in top {
                    write!(out, "\t{token}\t{:?}\t{logprob}", spelling(*token))?;
                }
                writeln!(out)?;
            }
        }
        Ok(())
    }

    pub fn write_json(
        &self,
        engine: &Engine,
        handle: &RequestHandle,
        grammar_id: Option<&str>,
        finished: &Finished,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let object = JsonAnswer {
            text: &self.text,
            reasoning: &self.reasoning,
            prompt_token_ids: handle.prompt_tokens(),
            token_ids: Each(&self.output, |scored| scored.token),
            logprobs: Each(&self.output, logprob),
            top_logprobs: self.wants_top.then_some(Each(&self.output, top)),
            prompt_logprobs: self.wants_prompt.then_some(Each(&self.prompt, logprob)),
            prompt_top_logprobs: (self.wants_prompt && self.wants_top)
                .then_some(Each(&self.prompt, top)),
            finish_reason: finished.reason.name(),
            seed: handle.seed(),
            date: handle.resolved().params.date,
            fingerprint: &engine.info().fingerprint,
            numerics_id: &engine.info().numerics_id,
            grammar: finished.grammar.map(|outcome| {
                json!({
                    "id": grammar_id,
                    "complete": outcome.complete,
                    "mean_removed": outcome.mean_removed,
                    "max_removed": outcome.max_removed,
                })
            }),
            stats: JsonStats {
                work: finished.stats,
                cached_tokens: finished.cached_tokens,
                io_mode: engine.info().io_mode,
                peak_memory_bytes: system::peak_resident_bytes(),
            },
        };
        serde_json::to_writer(&mut *out, &object)?;
        writeln!(out)
    }
}

#[derive(Serialize)]
struct JsonAnswer<'a> {
    text: &'a str,
    reasoning: &'a str,
    prompt_token_ids: &'a [TokenId],
    token_ids: Each<'a, TokenId>,
    logprobs: Each<'a, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Each<'a, Vec<Alternative>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Each<'a, f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_top_logprobs: Option<Each<'a, Vec<Alternative>>>,
    finish_reason: &'static str,
    seed: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    date: Option<Date>,
    fingerprint: &'a str,
    numerics_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    grammar: Option<serde_json::Value>,
    stats: JsonStats,
}

#[derive(Serialize)]
struct JsonStats {
    #[serde(flatten)]
    work: Stats,
    cached_tokens: usize,
    io_mode: &'static str,
    peak_memory_bytes: u64,
}

#[derive(Serialize)]
struct Alternative {
    token_id: TokenId,
    logprob: f64,
}

/// A list with an item for each token, made as it is written so that it takes no memory.
struct Each<'a, T>(&'a [Scored], fn(&Scored) -> T);

impl<T: Serialize> Serialize for Each<'_, T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.iter().map(self.1))
    }
}

/// Widened, so that the digits give back the exact value to a reader of either precision.
fn logprob(scored: &Scored) -> f64 {
    scored.logprob.into()
}

fn top(scored: &Scored) -> Vec<Alternative> {
    let widen = |&(token_id, logprob): &(_, f32)| Alternative { token_id, logprob: logprob.into() };
    scored.top.iter().map(widen).collect()
}

pub fn progress(
    Progress { phase, layer, layers }: Progress,
    prompt_tokens: usize,
    output_tokens: usize,
    read_rate: f64,
    elapsed: Duration,
) -> String {
    let work = match phase {
        Phase::Queued { .. } => "starting".to_owned(),
        Phase::Prefill { done } => format!("prompt {done}/{prompt_tokens}"),
        Phase::Decode => format!("token {}", output_tokens + 1),
    };
    let filled = (20 * layer).checked_div(layers).unwrap_or(0).min(20);
    let bar = format!("[{:<20}]", "=".repeat(filled));
    let disk =
        if read_rate > 0.0 { format!(", {:.0} MB/s", read_rate / 1e6) } else { String::new() };
    format!("{work}, layer {layer:>2}/{layers} {bar} {} s{disk}", elapsed.as_secs())
}

pub fn summary(finished: &Finished, io_mode: &str, peak_memory: u64, budget: u64) -> String {
    let Finished { prompt_tokens, cached_tokens, output_tokens, stats, .. } = *finished;
    let cached =
        if cached_tokens > 0 { format!(" ({cached_tokens} cached)") } else { String::new() };
    let mut lines =
        format!("prompt: {}{cached} in {:.2} s\n", tokens(prompt_tokens), stats.prefill_seconds);
    lines += &format!("answer: {}", tokens(output_tokens));
    // The first token comes from the prompt's last pass.
    let decoded = output_tokens.saturating_sub(1) as f64;
    if stats.decode_passes > 0 && stats.decode_seconds > 0.0 {
        let speed = decoded / stats.decode_seconds;
        lines += &format!(", {speed:.*} tokens/s", if speed < 0.1 { 4 } else { 2 });
        lines += &format!(", {:.2} tokens a pass", decoded / stats.decode_passes as f64);
    }
    if stats.drafted_tokens > 0 {
        lines += &format!(" ({} of {} drafted)", stats.accepted_tokens, stats.drafted_tokens);
    }
    lines += &format!(
        "\ndisk:   {} read in {} {}, {io_mode} I/O, {:.2} s waiting\nmemory: {} peak of {}",
        Bytes(stats.bytes_read),
        stats.passes,
        if stats.passes == 1 { "pass" } else { "passes" },
        stats.stall_seconds,
        Bytes(peak_memory),
        Bytes(budget),
    );
    lines
}

/// Why the text may not be all that was wanted.
pub fn caveat(finished: &Finished, max_tokens: usize, is_open_ended: bool) -> Option<String> {
    let cut = finished.reason == FinishReason::Length && max_tokens > 0;
    let cause = if is_open_ended { "the model's context" } else { "--max-tokens" };
    let limit = format!("the answer was cut at the limit of {} ({cause})", tokens(max_tokens));
    let partial = "is not a complete match of the grammar";
    match (cut, finished.grammar.is_some_and(|outcome| !outcome.complete)) {
        (true, true) => Some(format!("{limit}, and {partial}")),
        (true, false) => Some(limit),
        (false, true) => Some(format!("the answer {partial}")),
        (false, false) => None,
    }
}

fn tokens(count: usize) -> String {
    format!("{count} token{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_base::memory::{GIB, MIB};

    #[test]
    fn the_summary_counts_speed_from_the_second_token() {
        let stats = Stats {
            passes: 5,
            bytes_read: 3 * GIB,
            prefill_seconds: 1.5,
            decode_passes: 4,
            decode_seconds: 8.0,
            stall_seconds: 6.0,
            drafted_tokens: 64,
            accepted_tokens: 16,
            ..Stats::default()
        };
        let finished = Finished {
            ranking: None,
            stop_string: None,
            reason: FinishReason::Stop,
            prompt_tokens: 1,
            cached_tokens: 0,
            output_tokens: 21,
            reasoning_tokens: 0,
            grammar: None,
            stats,
        };
        assert_eq!(
            summary(&finished, "direct", 250 * MIB, 256 * MIB),
            "prompt: 1 token in 1.50 s\n\
             answer: 21 tokens, 2.50 tokens/s, 5.00 tokens a pass (16 of 64 drafted)\n\
             disk:   3GiB read in 5 passes, direct I/O, 6.00 s waiting\n\
             memory: 250MiB peak of 256MiB"
        );
        assert_eq!(caveat(&finished, 21, false), None);
    }
}
