//! Runs of the generated model. Each is a `queuellm run` of its own, since a budget bounds a whole
//! process, and since a backend that crashes is a finding too.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Deserialize;

use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{Bytes, MIB};

/// A token for each byte, so it crosses a block of attention.
const PROMPT: &str = "The same answer, bit for bit, however the work happens to be scheduled:";
const TOKENS: usize = 12;

/// The model on one backend.
pub struct Runs<'a> {
    pub folder: &'a Path,
    pub model_bytes: u64,
    pub backend: &'static str,
}

#[derive(Deserialize)]
pub struct Answer {
    token_ids: Vec<u32>,
    logprobs: Vec<f64>,
    stats: Stats,
}

#[derive(Deserialize)]
struct Stats {
    decode_passes: u64,
    decode_bytes_read: u64,
    decode_seconds: f64,
    drafted_tokens: u64,
    peak_memory_bytes: u64,
}

impl Runs<'_> {
    /// The answer that the others must match: a token a pass, with all the memory that it wants.
    pub fn plain(&self) -> Result<Answer> {
        self.run(&["--no-speculation".into()])
    }

    pub fn rescheduled(&self, plain: &Answer) -> Result<String> {
        let options = ["--prefill-chunk=29", "--draft-nodes=8", "--threads=3", "--draft"];
        let answer = self.run(&[&options.map(Into::into)[..], &[self.folder.into()]].concat())?;
        answer.compare(plain)?;
        let drafted = answer.stats.drafted_tokens;
        Ok(format!("{TOKENS} tokens with a chunked prompt, 3 threads and {drafted} drafted tokens"))
    }

    /// `more` keeps the weights out of a device's memory.
    pub fn streamed(&self, plain: &Answer, more: &[OsString]) -> Result<String> {
        let within = |budget: u64| {
            let options = ["--no-speculation".into(), format!("--memory={budget}").into()];
            self.run(&[&options[..], more].concat())
        };
        let refusal = within(MIB).err().ok_or_else(|| failed!("a budget of 1MiB was accepted"))?;
        let smallest = recommended_budget(&refusal.to_string()).ok_or(refusal)?;
        // Enough to read well ahead, and too little to hold much of the model.
        let budget = smallest + (self.model_bytes / 8).min(48 * MIB) / MIB * MIB;
        let answer = within(budget)?;
        answer.compare(plain)?;

        let Stats { decode_passes, decode_bytes_read, decode_seconds, .. } = answer.stats;
        let peak = answer.stats.peak_memory_bytes;
        let memory = format!("{} peak of {}", Bytes(peak), Bytes(budget));
        if peak > budget {
            return Err(failed!("the budget did not hold: {memory}"));
        }
        Ok(format!(
            "{:.1} tokens/s, {} a pass at {:.2} GB/s, {memory}, same bits",
            decode_passes as f64 / decode_seconds,
            Bytes(decode_bytes_read / decode_passes.max(1)),
            decode_bytes_read as f64 / decode_seconds / 1e9,
        ))
    }

    fn run(&self, more: &[OsString]) -> Result<Answer> {
        let unstarted = |cause| failed!("cannot start a run: {cause}");
        let mut command = Command::new(std::env::current_exe().map_err(unstarted)?);
        // The user's settings are for their own model, and their collector for their own runs.
        for (name, _) in std::env::vars_os() {
            if ["QUEUELLM_", "OTEL_"].iter().any(|own| name.to_string_lossy().starts_with(own)) {
                command.env_remove(name);
            }
        }
        command.args(["run", "--json", "--quiet", "--raw", "--ignore-eos"]);
        command.args(["--temperature=1", "--seed=1", &format!("--max-tokens={TOKENS}")]);
        command.arg("--model").arg(self.folder).arg("--state-dir").arg(self.folder.join("state"));
        command
            .arg(format!("--backend={}", self.backend))
            .args(more)
            .arg(PROMPT)
            .stdin(Stdio::null());

        let output = command.output().map_err(unstarted)?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let error = said.lines().rev().find_map(|line| line.strip_prefix("error: "));
            return Err(
                error.map_or_else(|| failed!("{}: {said:.300}", output.status), |e| failed!("{e}"))
            );
        }
        serde_json::from_slice(&output.stdout)
            .map_err(|cause| failed!("a run's answer is malformed: {cause}"))
    }
}

impl Answer {
    fn compare(&self, plain: &Self) -> Result<()> {
        let token = |answer: &Self, at: usize| {
            Some((*answer.token_ids.get(at)?, *answer.logprobs.get(at)?))
        };
        for at in 0..TOKENS {
            let (actual, expected) = (token(self, at), token(plain, at));
            if actual.is_none() || actual != expected {
                return Err(failed!(
                    "token {at} with its log-probability is {actual:?}, not {expected:?}"
                ));
            }
        }
        Ok(())
    }
}

/// The budget that a refusal names.
fn recommended_budget(refusal: &str) -> Option<u64> {
    let (_, rest) = refusal.split_once("the smallest that works is ")?;
    Some(rest.split_once("MiB")?.0.parse::<u64>().ok()? * MIB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bit_of_one_log_probability_is_a_mismatch() {
        let answer = |last: f32| {
            let mut logprobs = vec![-1.0; TOKENS];
            logprobs[TOKENS - 1] = last.into();
            let stats = Stats {
                decode_passes: 0,
                decode_bytes_read: 0,
                decode_seconds: 0.0,
                drafted_tokens: 0,
                peak_memory_bytes: 0,
            };
            Answer { token_ids: vec![7; TOKENS], logprobs, stats }
        };
        assert_eq!(answer(-2.0).compare(&answer(-2.0)), Ok(()));
        let error = answer((-2.0f32).next_up()).compare(&answer(-2.0)).unwrap_err();
        assert!(error.to_string().starts_with("token 11 "), "{error}");
    }
}
