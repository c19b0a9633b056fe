//! The routes that need the tokenizer and not the model.

use std::sync::Arc;

use serde_json::json;

use super::body::Upload;
use super::check_model;
use super::completion::loaded_grammar;
use super::reply::{self, CallGuard, Response};
use crate::state::{Loaded, State};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_config::FreeText;
use queuellm_openai::{Api, Detokenize, GrammarChoice, Json, Tokenize};

#[derive(Clone, Copy)]
pub enum Operation {
    Tokenize,
    Detokenize,
    /// Of a request to `/v1/responses` or `/v1/messages`.
    Count(Api),
}

impl Operation {
    pub const ALL: [Self; 4] =
        [Self::Tokenize, Self::Detokenize, Self::Count(Api::Responses), Self::Count(Api::Messages)];

    pub fn path(self) -> &'static str {
        match self {
            Self::Tokenize => "/tokenize",
            Self::Detokenize => "/detokenize",
            Self::Count(Api::Messages) => "/v1/messages/count_tokens",
            Self::Count(_) => "/v1/responses/input_tokens",
        }
    }
}

pub async fn answer(
    operation: Operation,
    upload: &mut Upload,
    state: &State,
    loaded: Arc<Loaded>,
    guard: CallGuard,
) -> Result<Response, ApiError> {
    // The memory for parsing a body also covers its tokens, which take four bytes each.
    let (mut request, memory) = match operation {
        Operation::Detokenize => return detokenize(upload, state, loaded, guard).await,
        Operation::Tokenize => upload.parse(state, Tokenize::parse).await?,
        Operation::Count(api) => {
            upload.parse(state, move |it| api.parse(it).map(Tokenize::of)).await?
        }
    };
    request
        .completion
        .model
        .as_deref()
        .map_or(Ok(()), |asked| check_model(asked, &state.settings, &loaded))?;
    if request.with_spellings {
        check_echo(state, "return_token_strs")?;
    }
    // A grammar changes the prompt: it may close the model's thinking, or add a schema's descriptions.
    let named = match request.completion.grammar {
        Some(GrammarChoice::Loaded { .. }) => {
            loaded_grammar(&state.settings, &loaded, &request.completion)?
        }
        _ => None,
    };
    let tokenize = move || {
        let engine = Arc::clone(&loaded.engine);
        let grammar = request.completion.own_grammar(&engine)?.or(named);
        request.completion.constrain(grammar);
        request.tokens(&engine).map(|tokens| (request, tokens, engine, memory))
    };
    let held = state.tokenizing.run(tokenize).await??;
    Ok(match operation {
        Operation::Count(api) => {
            let mut count = json!({"input_tokens": held.1.len()});
            if api == Api::Responses {
                count["object"] = json!("response.input_tokens");
            }
            reply::held_json(guard, count, |count| Json::of(count))
        }
        _ => reply::held_json(guard, held, |(request, tokens, engine, _)| {
            request.response(tokens, engine)
        }),
    })
}

async fn detokenize(
    upload: &mut Upload,
    state: &State,
    loaded: Arc<Loaded>,
    guard: CallGuard,
) -> Result<Response, ApiError> {
    check_echo(state, "/detokenize")?;
    let (request, memory) = upload.parse(state, Detokenize::parse).await?;
    request
        .model
        .as_deref()
        .map_or(Ok(()), |asked| check_model(asked, &state.settings, &loaded))?;
    request.check(loaded.engine.tokenizer())?;
    let held = (request, Arc::clone(&loaded.engine), memory);
    Ok(reply::held_json(guard, held, |(request, engine, _)| request.response(engine.tokenizer())))
}

/// Spelling a caller's tokens gives back any text, as `echo` does.
fn check_echo(state: &State, what: &str) -> Result<(), ApiError> {
    if !state.settings.require_grammar || state.settings.allow_free_text.contains(&FreeText::Echo) {
        return Ok(());
    }
    let error = Kind::Precondition.error(format!(
        "{what} would return text outside a grammar, which this server refuses \
         (server.require_grammar) unless it is started with --allow-free-text echo"
    ));
    Err(error.coded("grammar_required"))
}
