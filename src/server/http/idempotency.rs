//! `Idempotency-Key`, which makes each of a request's choices a durable request.

use std::sync::Arc;

use hyper::HeaderMap;
use sha2::{Digest, Sha256};

use crate::names::check_name;
use crate::state::{Loaded, State};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::show::hex;
use queuellm_jobs::durable::DurableCall;
use queuellm_openai::{Answer, CompletionRequest};

const HEADER: &str = "Idempotency-Key";
/// Some releases of the official clients give every request such a key, without being asked to.
const AUTOMATIC: &str = "stainless-";

pub struct Key(pub String);

impl Key {
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let Some(value) = headers.get(HEADER) else { return Ok(None) };
        let text = value.to_str().map_err(|_| ApiError::invalid(HEADER, "must be ASCII"))?;
        // The IETF's draft puts it in quotes, and most clients do not.
        let key = text.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(text);
        check_name(HEADER, key)?;
        if key.is_empty() {
            return Err(ApiError::invalid(HEADER, "must not be empty"));
        }
        Ok((!key.starts_with(AUTOMATIC)).then(|| Self(key.to_owned())))
    }

    /// So that a retry's response has the same id.
    pub fn response_id(&self) -> String {
        hex(&Sha256::digest(&self.0)[..16])
    }

    pub fn check(&self, completion: &CompletionRequest) -> Result<(), ApiError> {
        let problem = "cannot be given for a request that may not be stored, since its journal is";
        if completion.request.is_private { Err(ApiError::invalid(HEADER, problem)) } else { Ok(()) }
    }

    /// Starts each choice, or finds it where an earlier call did. True if the first was found.
    pub async fn attach(
        &self,
        answer: &mut Answer,
        state: &State,
        loaded: &Loaded,
    ) -> Result<bool, ApiError> {
        answer.check()?;
        // The first choice fills in the seed and the date, so the hash is made before.
        let grammar = answer.completion.request.constraint.as_ref().map(|it| it.grammar.id());
        let (hash, mut is_repeat) = (hex(&answer.completion.hash(grammar)), None);
        for index in 0..answer.completion.choices() {
            let id = if index == 0 { self.0.clone() } else { format!("{}#{index}", self.0) };
            let request_hash = format!("{hash}#{index}");
            let call = DurableCall { id, request_hash, resume_from: 0, grammar: None };
            let engine = Arc::clone(&loaded.engine);
            let submit = |request| async move {
                Ok::<_, ApiError>(state.tokenizing.run(move || engine.submit(request)).await??)
            };
            let request = answer.completion.request_for(index);
            let attachment = match loaded.durables.attach(call, request, submit).await {
                Ok(attachment) => attachment,
                Err(error) if error.kind == Kind::Conflict => return Err(conflict()),
                Err(error) => return Err(answer.completion.explain(error)),
            };
            is_repeat.get_or_insert(attachment.is_repeat);
            answer.add_choice(attachment.into_handle().await?);
        }
        Ok(is_repeat == Some(true))
    }
}

fn conflict() -> ApiError {
    let problem = "belongs to a different request: send the same body, or another key";
    Kind::Conflict.error(format_args!("{HEADER} {problem}")).about(HEADER)
}
