//! Log-probabilities, in the two shapes that the endpoints give them.

use std::borrow::Cow;
use std::iter::once;

use super::Json;
use queuellm_engine::Scored;
use queuellm_text::{TokenId, Tokenizer};

/// A token of a plain completion. A prompt's first has no score.
pub struct ScoredToken<'a> {
    pub token: TokenId,
    pub scored: Option<&'a Scored>,
    /// Where it begins in the text, in characters.
    pub offset: usize,
}

pub fn of_chat<'a>(scores: &'a [Scored], tokenizer: &'a Tokenizer) -> Json<'a> {
    Json::object(vec![("content", list(scores, tokenizer)), ("refusal", Json::of(()))])
}

pub fn list<'a>(scores: &'a [Scored], tokenizer: &'a Tokenizer) -> Json<'a> {
    let members = move |token, logprob| {
        let bytes = tokenizer.token_bytes(token);
        let spelling = Json::of(String::from_utf8_lossy(bytes));
        vec![("token", spelling), ("logprob", widened(logprob)), ("bytes", Json::of(bytes))]
    };
    let content = scores.iter().map(move |scored| {
        let top = scored.top.iter().map(move |&(token, logprob)| members(token, logprob));
        let mut own = members(scored.token, scored.logprob);
        own.push(("top_logprobs", Json::list(top.map(Json::object))));
        Json::object(own)
    });
    Json::list(content)
}

pub fn of_completion<'a>(
    entries: impl Iterator<Item = ScoredToken<'a>> + Clone + Send + 'a,
    tokenizer: &'a Tokenizer,
) -> Json<'a> {
    let tokens = entries.clone().map(move |entry| Json::of(spelling(entry.token, tokenizer)));
    let scores = entries.clone().map(|entry| entry.scored);
    let own = scores.clone().map(|scored| scored.map_or(Json::of(()), |it| widened(it.logprob)));
    let top = scores.map(move |scored| scored.map_or(Json::of(()), |it| likeliest(it, tokenizer)));
    Json::object(vec![
        ("tokens", Json::list(tokens)),
        ("token_logprobs", Json::list(own)),
        ("top_logprobs", Json::list(top)),
        ("text_offset", Json::list(entries.map(|entry| Json::of(entry.offset)))),
    ])
}

/// The likeliest tokens and the one that stands here, by spelling. Of two alike, the likelier stays.
fn likeliest<'a>(scored: &'a Scored, tokenizer: &'a Tokenizer) -> Json<'a> {
    let all = scored.top.iter().copied().chain(once((scored.token, scored.logprob)));
    let distinct = all.enumerate().filter(move |&(rank, (token, _))| {
        let bytes = tokenizer.token_bytes(token);
        scored.top[..rank].iter().all(|&(better, _)| tokenizer.token_bytes(better) != bytes)
    });
    Json::map(distinct.map(move |(_, (token, score))| (spelling(token, tokenizer), widened(score))))
}

/// A token that is not whole characters is spelled as in `bytes:\xe2\x80`.
pub fn spelling(token: TokenId, tokenizer: &Tokenizer) -> Cow<'_, str> {
    let bytes = tokenizer.token_bytes(token);
    let escaped = |_| bytes.iter().fold("bytes:".into(), |all, byte| format!("{all}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|error| Cow::Owned(escaped(error)), Cow::Borrowed)
}

/// So that the digits give back the exact value to a reader of either precision.
fn widened<'a>(logprob: f32) -> Json<'a> {
    Json::of(f64::from(logprob))
}
