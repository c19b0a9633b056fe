//! A line of the output. `docs/batch.md` describes the format.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::line::{LineId, hash};
use super::storage::Part;
use queuellm_base::api_error::ApiError;
use queuellm_base::show::hex;
use queuellm_engine::Engine;
use queuellm_openai::{Answer, Json, error_object};
use queuellm_text::date::Date;

pub const VERSION: u32 = 1;
/// How every record begins, apart from white space.
const OPENING: &[u8] = br#"{"id":"batch_req_"#;
const PEEK_BYTES: u64 = 32;

/// Says which experiment a record belongs to.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    pub version: u32,
    pub line: u64,
    pub request_hash: String,
    /// The same without `max_tokens`, and that limit: an answer that ended by itself holds under another.
    pub unlimited_hash: String,
    pub max_tokens: Option<u32>,
    pub fingerprint: String,
    pub numerics_id: String,
    pub seed: Option<u64>,
    /// What chat templates take for today, throughout the batch. The records of 0.1 have none.
    pub date: Option<Date>,
}

/// The engine that answers a batch, and the batch's date.
pub type Run<'a> = (&'a Engine, Option<Date>);

/// The same on every run of the same request.
pub fn id_of(line_id: &LineId) -> String {
    let custom_id = line_id.custom_id.as_deref().unwrap_or_default();
    hex(&hash(&[&line_id.hash, &line_id.line.to_le_bytes(), custom_id.as_bytes()]))
}

pub fn of_answer<'a>(line_id: &LineId, answer: &'a Answer, run @ (engine, _): Run<'a>) -> Json<'a> {
    let response = Json::object(vec![
        ("status_code", Json::of(200)),
        ("request_id", Json::of(answer.id())),
        ("body", answer.whole(engine)),
    ]);
    record(line_id, answer.completion.request.params.sampling.seed, run, [response, Json::of(())])
}

pub fn of_error<'a>(
    line_id: &LineId,
    seed: Option<u64>,
    error: &ApiError,
    run: Run<'_>,
) -> Json<'a> {
    let mut error = error_object(error);
    error["line"] = line_id.line.into();
    record(line_id, seed, run, [Json::of(()), Json::of(error)])
}

fn record<'a>(
    line_id: &LineId,
    seed: Option<u64>,
    (engine, date): Run<'_>,
    [response, error]: [Json<'a>; 2],
) -> Json<'a> {
    let model = engine.info();
    let provenance = Provenance {
        version: VERSION,
        line: line_id.line,
        request_hash: hex(&line_id.hash),
        unlimited_hash: hex(&line_id.unlimited_hash),
        max_tokens: Some(line_id.limit).filter(|&limit| limit < u32::MAX),
        fingerprint: model.fingerprint.clone(),
        numerics_id: model.numerics_id.clone(),
        seed,
        date,
    };
    let number = line_id.custom_id.as_deref().filter(|_| line_id.has_numeric_id);
    let number = number.and_then(|id| id.parse::<i128>().ok());
    let own = [
        ("id", Json::of(format!("batch_req_{}", id_of(line_id)))),
        ("custom_id", number.map_or_else(|| Json::of(&line_id.custom_id), Json::of)),
        ("response", response),
        ("error", error),
        ("queuellm", Json::of(provenance)),
    ];
    let extras = Vec::from_iter(line_id.extras.iter().map(|(name, value)| {
        let is_taken = own.iter().any(|(taken, _)| taken == name);
        (if is_taken { format!("input_{name}") } else { name.clone() }, Json::of(value))
    }));
    let own = own.into_iter().map(|(name, value)| (name.to_owned(), value));
    Json::map(own.chain(extras)).between("", "\n")
}

/// What a rerun needs of a record. The rest may be of any size, and is never held.
#[derive(Deserialize)]
pub struct StoredRecord {
    #[serde(default, deserialize_with = "id_as_text")]
    pub custom_id: Option<String>,
    pub error: Option<IgnoredAny>,
    pub queuellm: Option<Box<Provenance>>,
    pub response: Option<Response>,
}

fn id_as_text<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<String>, D::Error> {
    Ok(match Value::deserialize(reader)? {
        Value::Null => None,
        Value::String(text) => Some(text),
        number => Some(number.to_string()),
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Response {
    body: Body,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    choices: Vec<Choice>,
    /// Of a body from `/v1/responses`, which has no choices.
    status: String,
    usage: Usage,
}

#[derive(Deserialize)]
struct Choice {
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Usage {
    completion_tokens: u64,
}

impl Response {
    /// The choices that reached their limit. A request that only scores its prompt has none.
    pub fn cut_short(&self) -> usize {
        let is_incomplete = self.body.status == "incomplete";
        if self.body.usage.completion_tokens > 0 { self.at_limit() } else { is_incomplete.into() }
    }

    /// Whether what was given under the limit `own` would also be given under `other`.
    pub fn holds_under(&self, own: Option<u32>, other: u32) -> bool {
        let Body { choices, status, usage } = &self.body;
        match other >= own.unwrap_or(u32::MAX) {
            is_higher if choices.is_empty() => is_higher && status == "completed",
            is_higher => {
                (is_higher || usage.completion_tokens < other.into()) && self.at_limit() == 0
            }
        }
    }

    fn at_limit(&self) -> usize {
        let reasons = self.body.choices.iter().map(|choice| choice.finish_reason.as_deref());
        reasons.filter(|&reason| reason == Some("length")).count()
    }
}

pub enum Content {
    Blank,
    Record(StoredRecord),
    /// It begins as a record does, and is not a whole one.
    Torn,
    Foreign,
}

pub struct StoredLine {
    pub number: u64,
    /// With its newline, if it has one.
    pub bytes: Range<u64>,
    pub is_ended: bool,
    pub content: Content,
}

pub fn read_all(file: &File, length: u64) -> impl Iterator<Item = io::Result<StoredLine>> {
    read_from(file, 0, length)
}

/// `start` is that of a line. Lines are numbered from there.
pub fn read_from(
    file: &File,
    mut start: u64,
    length: u64,
) -> impl Iterator<Item = io::Result<StoredLine>> {
    let mut newlines = BufReader::with_capacity(64 << 10, Part(file, start..length));
    let mut number = 0;
    let mut next = move || {
        let bytes = start..start + newlines.skip_until(b'\n')? as u64;
        (start, number) = (bytes.end, number + 1);
        if bytes.is_empty() {
            return Ok(None);
        }
        let is_ended = bytes.end < length || peek(file, length - 1..length)? == b"\n";
        Ok(Some(StoredLine { number, is_ended, content: content(file, bytes.clone())?, bytes }))
    };
    std::iter::from_fn(move || next().transpose())
}

fn peek(file: &File, bytes: Range<u64>) -> io::Result<Vec<u8>> {
    let mut start = Vec::with_capacity(PEEK_BYTES as usize);
    Part(file, bytes).take(PEEK_BYTES).read_to_end(&mut start).map(|_| start)
}

fn content(file: &File, bytes: Range<u64>) -> io::Result<Content> {
    let mut start = peek(file, bytes.clone())?;
    start.retain(|byte| !byte.is_ascii_whitespace());
    if start.is_empty() {
        let is_short = bytes.end - bytes.start <= PEEK_BYTES;
        return Ok(if is_short { Content::Blank } else { Content::Foreign });
    }
    // A power cut can leave zeros where the last writes were to go.
    let written = start.split(|&byte| byte == 0).next().unwrap_or_default();
    let fits = written.iter().zip(OPENING).all(|(own, expected)| own == expected);
    if !fits || written.is_empty() && bytes.start == 0 {
        return Ok(Content::Foreign);
    }
    match serde_json::from_reader(BufReader::new(Part(file, bytes))) {
        Ok(stored) => Ok(Content::Record(stored)),
        Err(error) if error.is_io() => Err(error.into()),
        Err(_) => Ok(Content::Torn),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_record_that_is_cut_at_any_byte_is_torn() {
        let outputs = include_str!("../../../integration/data/batch-output-1.jsonl");
        let record = outputs.lines().find(|line| line.contains('🦀')).unwrap();
        let mut file = tempfile::tempfile().unwrap();
        write!(file, "{record}\n{record}\n").unwrap();
        let whole = record.len() as u64 + 1;
        for length in 1..=2 * whole {
            let last = read_all(&file, length).last().unwrap().unwrap();
            let own = length - last.bytes.start;
            assert_eq!((last.number, last.is_ended), (length.div_ceil(whole), own == whole));
            match last.content {
                Content::Record(stored) => assert!(own >= whole - 1 && stored.queuellm.is_some()),
                Content::Torn => assert!(own < whole - 1),
                Content::Blank | Content::Foreign => panic!("cut at {length}"),
            }
        }
    }
}
