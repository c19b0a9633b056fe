//! The handler of Rank.

use std::future::poll_fn;
use std::sync::Arc;

use super::message::MessageMemory;
use super::{proto, replies, requests};
use crate::call::Call;
use crate::names::grammar_name;
use crate::policy;
use crate::state::{Loaded, State};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::{
    Candidates, Constraint, Event, Finished, RankOptions, Ranked, Request, RequestHandle,
};

const PREFIX: &str = "request.";

/// Dropping the future cancels the request.
pub async fn answer(
    (message, call, memory): (proto::RankRequest, Arc<Call>, MessageMemory),
    state: &State,
) -> Result<proto::RankResponse, ApiError> {
    let loaded = state.accepting()?;
    let (id, mut request) = convert(message, state, &loaded)?;
    call.name_caller(&mut request);
    let mut observer = loaded.engine.observe(&id, &mut request, call.arrival.clone());
    let grammar_id = request.constraint.as_ref().map(|it| it.grammar.id().to_owned());
    let engine = Arc::clone(&loaded.engine);
    let submit = move || {
        let _memory = memory;
        engine.submit(request)
    };
    let ranking = async {
        let submitted = state.tokenizing.run(submit).await?;
        let handle = submitted.map_err(|refusal| with_prefix(refusal.into()))?;
        let prompt_tokens = handle.prompt_tokens().len();
        observer.accepted(&handle.resolved().accepted(prompt_tokens, grammar_id.as_deref()));
        finished(&handle).await.map(|finished| (finished, handle))
    };
    let outcome = ranking.await;
    let (finished, _handle) = outcome.inspect_err(|error| observer.failed(error))?;
    observer.completed(&finished);

    let ranking = finished.ranking.ok_or_else(|| Kind::Internal.error("there is no ranking"))?;
    let model = loaded.engine.info();
    Ok(proto::RankResponse {
        ranking: ranking.candidates.iter().map(candidate).collect(),
        unexplored: ranking.unexplored,
        complete: ranking.is_complete,
        request_id: id,
        model_fingerprint: model.fingerprint.clone(),
        numerics_id: model.numerics_id.clone(),
        grammar_id: grammar_id.unwrap_or_default(),
        prompt_tokens: replies::count(finished.prompt_tokens),
        cached_tokens: replies::count(finished.cached_tokens),
        stats: Some(replies::stats(&finished.stats)),
    })
}

fn convert(
    message: proto::RankRequest,
    state: &State,
    loaded: &Loaded,
) -> Result<(String, Request), ApiError> {
    let proto::RankRequest { request, candidates, grammar, grammar_id, top, max_rows, exact } =
        message;
    let wire = request.unwrap_or_default();
    if wire.durable {
        return Err(ApiError::invalid("request.durable", "does not apply to a ranking"));
    }
    let (id, mut request) = requests::convert(wire, PREFIX)?;
    if candidates.is_empty() {
        let grammar = loaded.grammar(&grammar_name("grammar", grammar)?, &grammar_id)?;
        request.constraint = Some(Constraint { grammar, thinking_budget: 0 });
    } else if grammar.is_empty() && grammar_id.is_empty() {
        policy::check_unconstrained(&state.settings, "rank a grammar's terms")?;
    } else {
        return Err(ApiError::invalid("candidates", "cannot be given together with a grammar"));
    }
    let mut texts = Candidates::default();
    candidates.into_iter().for_each(|text| texts.push(&text));
    texts.shrink_to_fit();
    request.rank = Some(RankOptions { candidates: Arc::new(texts), top, max_rows, exact });
    Ok((id, request))
}

fn with_prefix(error: ApiError) -> ApiError {
    error.rename_param(|field| match field {
        "candidates" | "grammar" | "top" | "max_rows" => field.to_owned(),
        _ => format!("{PREFIX}{field}"),
    })
}

async fn finished(handle: &RequestHandle) -> Result<Finished, ApiError> {
    loop {
        match poll_fn(|context| handle.poll(context)).await {
            Event::Finished(finished) => return Ok(finished),
            Event::Failed(failure) => return Err(failure.into()),
            Event::PromptScores { .. } | Event::Delta(_) => {}
        }
    }
}

fn candidate(ranked: &Ranked) -> proto::RankedCandidate {
    let (token_ids, token_logprobs) = ranked.tokens.iter().copied().unzip();
    proto::RankedCandidate {
        index: replies::count(ranked.index),
        text: ranked.text.clone(),
        probability: ranked.probability,
        score: ranked.score,
        logprob: ranked.logprob(),
        token_ids,
        token_logprobs,
    }
}
