//! What `batch` tells its user: bad lines, progress with the time left, and the summary.

use std::time::Duration;

use serde_json::{Value, json};

use queuellm_base::memory::{Bytes, system};
use queuellm_engine::{Engine, Phase, RESERVED_TOKENS, RequestHandle, Status, is_disk_bound};
use queuellm_jobs::batch::{Batch, Destination, Runner, Tally};

/// What is known before the model is opened.
pub fn opening(Batch { scanned, existing, .. }: &Batch, output: &Destination) -> Vec<String> {
    let mut lines = scanned.bad_lines.to_show.clone();
    if let Some(named) = scanned.model.as_ref().filter(|&named| *named != scanned.defaults.model) {
        lines.push(format!("note: the lines name the model {named:?}; --model answers them"));
    }
    if let older @ 1.. = existing.older_answers {
        lines.push(format!(
            "note: {older} answers are from version 0.1, whose defaults differ (see CHANGELOG.md); \
             delete a record to have its line answered again"
        ));
    }
    lines.extend(scanned.notes.iter().map(|note| format!("note: {note}")));
    if let Some((stale @ 1.., path)) = Some(existing.stale_answers).zip(output.replaced_path()) {
        lines.push(format!("note: {stale} answers no longer fit the input, and go to {path:?}"));
    }
    let (bad, answered) = (scanned.bad_lines.count, existing.answers);
    let left = scanned.lines - bad - answered;
    lines.push(format!("input:  {left} to answer, {answered} answered before, {bad} bad"));
    lines
}

/// A first line can take hours, so choices under way count for the part that they have done.
pub fn progress(runner: &Runner<'_>, engine: &Engine) -> String {
    let tally = &runner.tally;
    let usual =
        (tally.choices_done > 0).then(|| tally.output_tokens as f64 / tally.choices_done as f64);
    let part = |(handle, output): (&RequestHandle, usize)| {
        let prompt = match handle.phase() {
            None | Some(Phase::Queued { .. }) => 0.0,
            Some(Phase::Prefill { done }) => done as f64 / handle.prompt_tokens().len() as f64,
            Some(Phase::Decode) => 1.0,
        };
        let guess = if handle.resolved().is_open_ended { RESERVED_TOKENS as f64 } else { f64::MAX };
        let expected = usual.unwrap_or(guess).min(handle.max_tokens() as f64);
        (prompt + output as f64) / (1.0 + expected.max(output as f64 + 0.1))
    };
    let (mut done, mut tokens) = (tally.choices_done as f64, tally.output_tokens);
    let mut layer = String::new();
    for answer in runner.answers() {
        if let Some((handle, _)) = answer.under_way().next().filter(|_| layer.is_empty()) {
            let pass = handle.progress();
            layer = format!(", layer {}/{}", pass.layer, pass.layers);
        }
        done += answer.finished().count() as f64 + answer.under_way().map(part).sum::<f64>();
        tokens += answer.output_tokens();
    }
    let (elapsed, status) = (tally.started.elapsed(), engine.status());
    let left = match time_left(elapsed, done, tally.choices as f64) {
        Some(left) => format!("about {} left", span(left)),
        None => "no estimate yet".to_owned(),
    };
    let (recorded, lines, running) = (tally.recorded(), tally.lines, status.running);
    let speed = rate(tokens, elapsed);
    let limit = status.compute_share.map_or("", limit);
    format!("{recorded}/{lines} lines, {running} running{layer}, {speed} tokens/s{limit}, {left}")
}

fn limit(compute_share: f64) -> &'static str {
    if is_disk_bound(compute_share) { ", disk-bound" } else { ", compute-bound" }
}

pub fn summary(tally: &Tally, status: &Status) -> String {
    let Tally { answered, answered_before, errors, prompt_tokens, output_tokens, .. } = *tally;
    let elapsed = tally.started.elapsed();
    let mut lines = format!(
        "lines:  {answered} answered now, {answered_before} before, {errors} with errors\n\
             tokens: {prompt_tokens} of prompts ({} cached), {output_tokens} generated in {}, {} a second\n\
             disk:   {} read in {} passes, of up to {} requests\n\
             memory: {} peak of {}",
        tally.cached_tokens,
        span(elapsed),
        rate(output_tokens, elapsed),
        Bytes(status.bytes_read),
        status.passes,
        status.widest_pass,
        Bytes(system::peak_resident_bytes()),
        Bytes(status.memory_budget),
    );
    if tally.cut_short > 0 {
        lines += &format!(
            "\nnote:   {} of the choices were cut at max_tokens or the context; with a higher \
             limit, --redo answers just those",
            tally.cut_short
        );
    }
    if let left @ 1.. = tally.lines - tally.recorded() {
        lines += &format!("\nnote:   a rerun answers what is left: {left} of the lines");
    }
    lines
}

pub fn json(tally: &Tally, status: &Status, repeated_rows: u64) -> Value {
    json!({
        "lines": tally.lines,
        "repeated_rows": repeated_rows,
        "answered": tally.answered,
        "answered_before": tally.answered_before,
        "errors": tally.errors,
        "cut_short": tally.cut_short,
        "prompt_tokens": tally.prompt_tokens,
        "cached_tokens": tally.cached_tokens,
        "completion_tokens": tally.output_tokens,
        "seconds": tally.started.elapsed().as_secs_f64(),
        "passes": status.passes,
        "widest_pass": status.widest_pass,
        "bytes_read": status.bytes_read,
        "peak_memory_bytes": system::peak_resident_bytes(),
    })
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
