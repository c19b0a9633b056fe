//! The handlers of InferenceService.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::generation::{self, Events, Submission};
use super::message::MessageMemory;
use super::proto::generate_response::Event as WireEvent;
use super::proto::inference_service_server::InferenceService;
use super::proto::load_grammar_request::Source;
use super::{operator, proto, rank, replies, request_hash, requests, status};
use crate::call::Call;
use crate::names::grammar_name;
use crate::policy;
use crate::state::State;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::Constraint;
use queuellm_grammar::Format;
use queuellm_jobs::durable::{DurableCall, RequestedGrammar};

pub struct Inference {
    state: Arc<State>,
}

/// The message, and what the middleware attached to it.
fn open<T>(request: Request<T>) -> Result<(T, Arc<Call>, MessageMemory), ApiError> {
    let (_, mut extensions, message) = request.into_parts();
    let attached = extensions.remove().zip(extensions.remove());
    let (call, memory) =
        attached.ok_or_else(|| Kind::Internal.error("the call skipped the middleware"))?;
    Ok((message, call, memory))
}

fn reply<T>(result: Result<T, ApiError>) -> Result<Response<T>, Status> {
    result.map(Response::new).map_err(status::of)
}

impl Inference {
    pub fn new(state: Arc<State>) -> Self {
        Self { state }
    }

    /// Serves Generate, or Constrain if that message is given without its request.
    async fn start<R: From<WireEvent> + Send + 'static>(
        &self,
        (mut wire, call, memory): (proto::GenerateRequest, Arc<Call>, MessageMemory),
        mut constrained: Option<proto::ConstrainRequest>,
    ) -> Result<Events<R>, ApiError> {
        let settings = &self.state.settings;
        if constrained.is_none() {
            policy::check_unconstrained(settings, "call Constrain")?;
        }
        let loaded = self.state.accepting()?;
        let (mut grammar, mut prefix) = (None, "");
        if let Some(message) = &mut constrained {
            message.grammar = grammar_name("grammar", std::mem::take(&mut message.grammar))?;
            let found = loaded.grammar(&message.grammar, &message.grammar_id);
            // A durable request that is already there has its own copy of the grammar.
            let found = if wire.durable { found } else { Ok(found?) };
            let (id, thinking_budget) = (message.grammar_id.clone(), message.thinking_budget);
            grammar = Some(RequestedGrammar { loaded: found, id, thinking_budget });
            prefix = "request.";
        }
        let hash = wire.durable.then(|| request_hash::of(&mut wire, constrained.as_ref()));
        let resume_from = wire.resume_from;
        let (id, mut request) = requests::convert(wire, prefix)?;
        request.params.plain_masking = constrained.is_some_and(|message| message.plain_masking);
        if let Some(grammar) = &grammar {
            policy::check_extras(settings, &request, (false, grammar.thinking_budget))?;
        }
        let durable = hash.map(|request_hash| DurableCall {
            id: id.clone(),
            request_hash,
            resume_from,
            grammar: grammar.take(),
        });
        if let Some(RequestedGrammar { loaded, thinking_budget, .. }) = grammar {
            request.constraint = Some(Constraint { grammar: loaded?, thinking_budget });
        }
        let submission = Submission { id, request, durable, prefix, memory };
        generation::start(submission, call, loaded, &self.state.tokenizing).await
    }

    async fn load(
        &self,
        request: Request<proto::LoadGrammarRequest>,
    ) -> Result<proto::LoadGrammarResponse, ApiError> {
        let (message, _, memory) = open(request)?;
        let loaded = self.state.accepting()?;
        let name = grammar_name("name", message.name)?;
        let (format, source) = match message.source {
            Some(Source::Terms(source)) if message.distinct => (Format::DistinctTerms, source),
            Some(Source::Terms(source)) => (Format::Terms, source),
            Some(_) if message.distinct => {
                return Err(ApiError::invalid("distinct", "applies only to terms"));
            }
            Some(Source::Gbnf(source)) => (Format::Gbnf, source),
            Some(Source::JsonSchema(source)) => (Format::JsonSchema, source),
            None => {
                let message = "exactly one of gbnf, json_schema and terms must be set, but none is";
                return Err(Kind::Invalid.error(message));
            }
        };
        let load = move || {
            let entry = loaded.grammars.load(&loaded.engine, &name, format, &source);
            drop((source, memory));
            entry.map(|entry| replies::loaded_grammar(name, &entry))
        };
        Ok(self.state.compiling.run(load).await??)
    }

    async fn remove(&self, name: String) -> Result<proto::RemoveGrammarResponse, ApiError> {
        let loaded = self.state.accepting()?;
        let name = grammar_name("name", name)?;
        self.state.compiling.run(move || loaded.grammars.remove(&name)).await??;
        Ok(proto::RemoveGrammarResponse {})
    }
}

#[tonic::async_trait]
impl InferenceService for Inference {
    type GenerateStream = Events<proto::GenerateResponse>;
    type ConstrainStream = Events<proto::ConstrainResponse>;
    type ListRequestsStream = Events<proto::ListRequestsResponse>;
    type GetRequestStream = Events<proto::GetRequestResponse>;

    async fn generate(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        reply(self.start(open(request).map_err(status::of)?, None).await)
    }

    async fn constrain(
        &self,
        request: Request<proto::ConstrainRequest>,
    ) -> Result<Response<Self::ConstrainStream>, Status> {
        let (mut message, call, memory) = open(request).map_err(status::of)?;
        let wire = message.request.take().unwrap_or_default();
        reply(self.start((wire, call, memory), Some(message)).await)
    }

    async fn rank(
        &self,
        request: Request<proto::RankRequest>,
    ) -> Result<Response<proto::RankResponse>, Status> {
        reply(rank::answer(open(request).map_err(status::of)?, &self.state).await)
    }

    async fn cancel(
        &self,
        request: Request<proto::CancelRequest>,
    ) -> Result<Response<proto::CancelResponse>, Status> {
        reply(operator::cancel(&self.state, request.into_inner()).await)
    }

    async fn list_requests(
        &self,
        request: Request<proto::ListRequestsRequest>,
    ) -> Result<Response<Self::ListRequestsStream>, Status> {
        reply(open(request).and_then(|(asked, call, _)| operator::list(&self.state, asked, call)))
    }

    async fn get_request(
        &self,
        request: Request<proto::GetRequestRequest>,
    ) -> Result<Response<Self::GetRequestStream>, Status> {
        let (asked, call, _memory) = open(request).map_err(status::of)?;
        reply(operator::get(&self.state, asked, call).await)
    }

    async fn load_grammar(
        &self,
        request: Request<proto::LoadGrammarRequest>,
    ) -> Result<Response<proto::LoadGrammarResponse>, Status> {
        reply(self.load(request).await)
    }

    async fn list_grammars(
        &self,
        _: Request<proto::ListGrammarsRequest>,
    ) -> Result<Response<proto::ListGrammarsResponse>, Status> {
        let loaded = self.state.accepting().map_err(status::of)?;
        let entries = loaded.grammars.entries().into_iter();
        Ok(Response::new(proto::ListGrammarsResponse {
            grammars: entries.map(|(name, entry)| replies::grammar_info(name, &entry)).collect(),
            problems: loaded.grammars.problems(),
        }))
    }

    async fn remove_grammar(
        &self,
        request: Request<proto::RemoveGrammarRequest>,
    ) -> Result<Response<proto::RemoveGrammarResponse>, Status> {
        reply(self.remove(request.into_inner().name).await)
    }

    async fn health(
        &self,
        _: Request<proto::HealthRequest>,
    ) -> Result<Response<proto::HealthResponse>, Status> {
        Ok(Response::new(replies::health(&self.state)))
    }
}
