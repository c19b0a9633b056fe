//! `/v1/rank`, which is our own: a prompt and candidates in, and the likeliest candidates out.

use std::sync::Arc;

use serde_json::json;

use super::fields::{Field, Object};
use super::{ApiError, CompletionRequest, Json, prompts};
use queuellm_engine::{Candidates, MAX_CANDIDATES, RankOptions, Ranked, Ranking};

impl CompletionRequest {
    pub(crate) fn read_rank(&mut self, body: &mut Object<'_>) -> Result<(), ApiError> {
        match body.take("prompt") {
            Some(prompt) => self.prompts = prompts::plain(&prompt)?,
            None => self.read_chat(body)?,
        }
        if self.choices() > 1 {
            let param = if self.n > 1 { "n" } else { "prompt" };
            return Err(ApiError::invalid(param, "must ask for one ranking"));
        }
        if self.stream || self.thinking_budget.is_some() {
            let param = if self.stream { "stream" } else { "thinking_budget" };
            return Err(ApiError::invalid(param, "does not apply to a ranking"));
        }
        let candidates = body.get("candidates", candidates)?;
        if candidates.is_some() && self.grammar.is_some() {
            return Err(ApiError::invalid("candidates", "cannot be given together with a grammar"));
        }
        self.request.rank = Some(RankOptions {
            candidates: Arc::new(candidates.unwrap_or_default()),
            top: body.get("top", Field::count)?,
            max_rows: body.get("max_rows", Field::count)?,
            exact: body.flag("exact")?,
        });
        Ok(())
    }
}

fn candidates(list: &Field<'_>) -> Result<Candidates, ApiError> {
    let mut texts = Candidates::default();
    if list.list(MAX_CANDIDATES, |text| text.string().map(|it| texts.push(&it)))?.is_empty() {
        return Err(list.must_be("a list of at least 1 string"));
    }
    texts.shrink_to_fit();
    Ok(texts)
}

/// What a response has in place of `choices`.
pub(crate) fn members(ranking: &Ranking) -> [(&'static str, Json<'_>); 3] {
    let entry = |ranked: &Ranked| {
        let tokens = || ranked.tokens.iter();
        Json::of(json!({
            "index": ranked.index,
            "text": ranked.text,
            "probability": ranked.probability,
            "score": ranked.score,
            "logprob": ranked.logprob(),
            "token_ids": Vec::from_iter(tokens().map(|it| it.0)),
            "token_logprobs": Vec::from_iter(tokens().map(|it| f64::from(it.1))),
        }))
    };
    [
        ("ranking", Json::list(ranking.candidates.iter().map(entry))),
        ("unexplored", Json::of(ranking.unexplored)),
        ("complete", Json::of(ranking.is_complete)),
    ]
}
