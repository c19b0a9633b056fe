//! The handlers of InferenceService.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::call::Call;
use super::durable::{self, Claim, Wanted};
use super::generation::{self, Events, Order};
use super::message::MessageMemory;
use super::proto::inference_service_server::InferenceService;
use super::proto::load_grammar_request::Source;
use super::state::State;
use super::{policy, proto, replies, request_hash, requests, status};
use queuellm_engine::Constraint;
use queuellm_grammar::Format;

pub struct Inference {
    state: Arc<State>,
}

impl Inference {
    pub fn new(state: Arc<State>) -> Self {
        Self { state }
    }
}

/// The message, and what the middleware attached to it.
fn open<T>(request: Request<T>) -> Result<(T, Arc<Call>, MessageMemory), Status> {
    let (_, mut extensions, message) = request.into_parts();
    let attached = extensions.remove().zip(extensions.remove());
    let (call, memory) =
        attached.ok_or_else(|| Status::internal("the call skipped the middleware"))?;
    Ok((message, call, memory))
}

/// What makes a request durable, if it is.
fn claim(
    wire: &mut proto::GenerateRequest,
    constrained: Option<&proto::ConstrainRequest>,
) -> Option<Claim> {
    let request_hash = wire.durable.then(|| request_hash::of(wire, constrained))?;
    Some(Claim { request_hash, resume_from: wire.resume_from, grammar: None })
}

#[tonic::async_trait]
impl InferenceService for Inference {
    type GenerateStream = Events<proto::GenerateResponse>;
    type ConstrainStream = Events<proto::ConstrainResponse>;

    async fn generate(
        &self,
        request: Request<proto::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        let (mut message, call, memory) = open(request)?;
        policy::check_unconstrained(&self.state.settings, "call Constrain")?;
        let loaded = self.state.accepting()?;
        let prefix = "";
        let claim = claim(&mut message, None);
        let (id, request) = requests::convert(message, prefix)?;
        let order = Order { id, request, claim, prefix, memory };
        generation::start(order, call, loaded, &self.state.tokenizing).await.map(Response::new)
    }

    async fn constrain(
        &self,
        request: Request<proto::ConstrainRequest>,
    ) -> Result<Response<Self::ConstrainStream>, Status> {
        let (mut message, call, memory) = open(request)?;
        let loaded = self.state.accepting()?;
        message.grammar = requests::grammar_name("grammar", message.grammar)?;
        let entry = loaded.grammar(&message.grammar, &message.grammar_id);
        let (mut wire, thinking_budget) =
            (message.request.take().unwrap_or_default(), message.thinking_budget);
        let mut claim = claim(&mut wire, Some(&message));
        // A durable request that is already there has a grammar of its own.
        let grammar = match &mut claim {
            Some(claim) => {
                let id = message.grammar_id;
                claim.grammar = Some(Wanted { loaded: entry, id, thinking_budget });
                None
            }
            None => Some(entry?),
        };
        let prefix = "request.";
        let (id, mut request) = requests::convert(wire, prefix)?;
        policy::check_extras(&self.state.settings, &request, (false, thinking_budget))
            .map_err(|(_, status)| status)?;
        request.constraint = grammar.map(|grammar| Constraint { grammar, thinking_budget });
        let order = Order { id, request, claim, prefix, memory };
        generation::start(order, call, loaded, &self.state.tokenizing).await.map(Response::new)
    }

    async fn cancel(
        &self,
        request: Request<proto::CancelRequest>,
    ) -> Result<Response<proto::CancelResponse>, Status> {
        let proto::CancelRequest { request_id, forget } = request.into_inner();
        let checked = requests::check_name("request_id", &request_id);
        checked.map_err(|refusal| status::of_refusal(&refusal, ""))?;
        if request_id.is_empty() {
            return Err(Status::invalid_argument("request_id must name a request, but is empty"));
        }
        durable::cancel(request_id, forget, &self.state.accepting()?).await.map(Response::new)
    }

    async fn load_grammar(
        &self,
        request: Request<proto::LoadGrammarRequest>,
    ) -> Result<Response<proto::LoadGrammarResponse>, Status> {
        let (message, _, memory) = open(request)?;
        let loaded = self.state.accepting()?;
        let name = requests::grammar_name("name", message.name)?;
        let (format, source) = match message.source {
            Some(Source::Gbnf(source)) => (Format::Gbnf, source),
            Some(Source::JsonSchema(source)) => (Format::JsonSchema, source),
            None => {
                return Err(Status::invalid_argument(
                    "exactly one of gbnf and json_schema must be set, but neither is",
                ));
            }
        };
        let load = move || {
            let entry = loaded.grammars.load(&loaded.engine, &name, format, &source);
            drop((source, memory));
            entry.map(|entry| replies::loaded_grammar(name, &entry))
        };
        let reply = self.state.compiling.run(load).await?;
        reply.map(Response::new).map_err(|error| status::of_registry(&error))
    }

    async fn list_grammars(
        &self,
        _: Request<proto::ListGrammarsRequest>,
    ) -> Result<Response<proto::ListGrammarsResponse>, Status> {
        let loaded = self.state.accepting()?;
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
        let loaded = self.state.accepting()?;
        let name = requests::grammar_name("name", request.into_inner().name)?;
        let removed = self.state.compiling.run(move || loaded.grammars.remove(&name)).await?;
        removed.map_err(|error| status::of_registry(&error))?;
        Ok(Response::new(proto::RemoveGrammarResponse {}))
    }

    async fn health(
        &self,
        _: Request<proto::HealthRequest>,
    ) -> Result<Response<proto::HealthResponse>, Status> {
        Ok(Response::new(replies::health(self.state.health(), self.state.loaded())))
    }
}
