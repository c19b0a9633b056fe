//! A journal's records, as checksummed lines of JSON. `docs/durable.md` gives the layout.

use std::io::{self, BufRead, ErrorKind, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use queuellm_engine::{Finished, ResolvedParams, Scored, TermPart, ToolCallDelta};
use queuellm_text::TokenId;

pub const HEADING: Heading = Heading { magic: "queuellm-journal ", version: 1 };
/// Writers stay far below this, unless an opening has the most stop strings, all escaped.
const MOST_LINE_BYTES: u64 = 64 << 10;
const SUM_DIGITS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the file is damaged: {0}")]
    Damaged(&'static str),
    #[error("the file has version {0}, which is newer than this QueueLLM reads")]
    Newer(u32),
    #[error("another process is answering it")]
    Taken,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Opening(Box<Opening>),
    /// More of the prompt.
    Prompt(Vec<TokenId>),
    /// It is about to be given to an engine.
    Started,
    /// The engine let go of it, and was not crashing.
    Paused,
    /// So many of the prompt's tokens have been through the model.
    Prefilled(u32),
    /// The numerics id of what follows.
    Numerics(String),
    /// More scores of the prompt's tokens.
    Scores(Vec<Token>),
    /// More output.
    Tokens(Vec<Token>),
    Ended(Ending),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub request_id: String,
    /// Of the request as it was sent, to tell a repetition from another request.
    pub request_hash: String,
    pub fingerprint: String,
    pub numerics_id: String,
    pub caller: String,
    pub priority: i32,
    pub grammar: Option<GrammarUse>,
    /// What it runs under in place of that, because of its tools or its effort.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub derived_grammar: Option<GrammarUse>,
    pub prompt_tokens: u32,
    #[serde(rename = "terms")]
    pub resolved: ResolvedParams,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GrammarUse {
    pub id: String,
    pub thinking_budget: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finished(Box<Finished>),
    /// Its grammar reached a dead end or a limit, as it would again.
    Stuck(String),
    Cancelled,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: TokenId,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub text: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCallDelta>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logprob: Option<f32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub top: Vec<(TokenId, f32)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removed: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub term: Option<TermPart>,
}

impl Token {
    pub fn new(id: TokenId, scored: Option<&Scored>) -> Self {
        // JSON has no infinity.
        let finite = |logprob: f32| logprob.max(f32::MIN);
        let top = scored.iter().flat_map(|scored| &scored.top);
        Self {
            id,
            logprob: scored.map(|scored| finite(scored.logprob)),
            top: top.map(|&(token, logprob)| (token, finite(logprob))).collect(),
            ..Self::default()
        }
    }

    pub fn take_score(&mut self) -> Option<Scored> {
        let top = std::mem::take(&mut self.top);
        self.logprob.map(|logprob| Scored { token: self.id, logprob, top })
    }

    /// At least what it takes in a line, and in memory.
    pub fn bytes(&self) -> usize {
        let calls: usize = self.tool_calls.iter().map(|piece| 32 + piece.text_bytes()).sum();
        144 + 6 * (self.text.len() + self.reasoning.len() + calls) + 32 * self.top.len()
    }
}

/// A file's first line.
#[derive(Clone, Copy)]
pub struct Heading {
    pub magic: &'static str,
    pub version: u32,
}

impl Heading {
    pub fn line(self) -> Vec<u8> {
        format!("{}{}\n", self.magic, self.version).into_bytes()
    }
}

/// The offset is part of the checksum, so a line holds only where it was written.
pub fn checksum(json: &[u8], offset: u64) -> String {
    format!("{:0SUM_DIGITS$x} ", XxHash3_64::oneshot_with_seed(offset, json))
}

pub fn line(record: &impl Serialize, offset: u64) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(record)?;
    let line = [checksum(&json, offset).as_bytes(), &json, b"\n"].concat();
    if line.len() as u64 > MOST_LINE_BYTES {
        return Err(io::Error::new(ErrorKind::InvalidInput, "a record is too long for a journal"));
    }
    Ok(line)
}

/// Reads records one by one.
pub struct Records<R> {
    source: R,
    /// The end of the last whole record.
    pub offset: u64,
}

impl<R: BufRead> Records<R> {
    /// `source` is at the start of a file.
    pub fn new(mut source: R, heading: Heading) -> Result<Self, Problem> {
        let mut line = Vec::new();
        (&mut source).take(64).read_until(b'\n', &mut line)?;
        let version = str::from_utf8(&line).ok().and_then(|line| {
            line.strip_prefix(heading.magic)?.strip_suffix('\n')?.parse::<u32>().ok()
        });
        match version {
            // "01" would move the first record from where readers look for it.
            Some(_) if line == heading.line() => Ok(Self { source, offset: line.len() as u64 }),
            Some(version) if version > heading.version => Err(Problem::Newer(version)),
            _ => Err(Problem::Damaged("it does not begin as a journal does")),
        }
    }

    /// `source` is at `offset`, where a record begins.
    pub fn resume(source: R, offset: u64) -> Self {
        Self { source, offset }
    }

    /// `None` at the end, and at a line that is not what was written there.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Problem> {
        let mut line = Vec::new();
        (&mut self.source).take(MOST_LINE_BYTES).read_until(b'\n', &mut line)?;
        let parts = line.strip_suffix(b"\n").and_then(|line| line.split_at_checked(SUM_DIGITS + 1));
        let Some((_, json)) =
            parts.filter(|(sum, json)| *sum == checksum(json, self.offset).as_bytes())
        else {
            return Ok(None);
        };
        let record = serde_json::from_slice(json);
        self.offset += line.len() as u64;
        record.map(Some).map_err(|_| Problem::Damaged("a record is not one of its version"))
    }
}
