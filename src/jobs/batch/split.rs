//! Divides an output into its answers and its errors, as OpenAI's batches give them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::storage::Part;

/// What the records of an output add up to.
#[derive(Default)]
pub struct Totals {
    pub answers: u64,
    pub errors: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub reasoning_tokens: u64,
}

#[derive(Deserialize)]
struct Record {
    error: Option<IgnoredAny>,
    response: Option<Response>,
}

#[derive(Deserialize)]
struct Response {
    body: Body,
}

#[derive(Deserialize)]
struct Body {
    #[serde(default)]
    usage: Usage,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Usage {
    #[serde(alias = "input_tokens")]
    prompt_tokens: u64,
    #[serde(alias = "output_tokens")]
    completion_tokens: u64,
    #[serde(alias = "input_tokens_details")]
    prompt_tokens_details: Details,
    #[serde(alias = "output_tokens_details")]
    completion_tokens_details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    cached_tokens: u64,
    reasoning_tokens: u64,
}

/// A record that a crash cut short is left out. None is held whole.
pub fn split(output: &File, [answers, errors]: [&mut dyn Write; 2]) -> io::Result<Totals> {
    let mut newlines = BufReader::new(Part(output, 0..output.metadata()?.len()));
    let (mut totals, mut end) = (Totals::default(), 0);
    loop {
        let line = end..end + newlines.skip_until(b'\n')? as u64;
        end = line.end;
        if line.is_empty() {
            return Ok(totals);
        }
        let record: Record =
            match serde_json::from_reader(BufReader::new(Part(output, line.clone()))) {
                Ok(record) => record,
                Err(error) if error.is_io() => return Err(error.into()),
                Err(_) => continue,
            };
        if let Some(Response { body: Body { usage } }) = record.response {
            totals.prompt_tokens += usage.prompt_tokens;
            totals.cached_tokens += usage.prompt_tokens_details.cached_tokens;
            totals.output_tokens += usage.completion_tokens;
            totals.reasoning_tokens += usage.completion_tokens_details.reasoning_tokens;
        }
        if record.error.is_some() {
            totals.errors += 1;
            io::copy(&mut Part(output, line), errors)?;
        } else {
            totals.answers += 1;
            io::copy(&mut Part(output, line), answers)?;
        }
    }
}
