//! Requests that outlive their call and the process.

mod calls;
mod restarts;

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::support::server::{Answer, generate};
use crate::support::{arg, temp_dir};

/// Takes at least one character with two bytes, and never has to end.
const WORDS: &str = "root ::= word (\" \" word)*\nword ::= [a-z]+ | \"grün\" | \"青\"\n";

fn durable(id: &str, request: proto::GenerateRequest) -> proto::GenerateRequest {
    proto::GenerateRequest { request_id: id.into(), durable: true, ..request }
}

fn sampled(seed: Option<u64>, request: proto::GenerateRequest) -> proto::GenerateRequest {
    let (temperature, repetition_penalty) = (Some(1.5), Some(1.2));
    let sampling = proto::Sampling { temperature, repetition_penalty, seed, ..Default::default() };
    proto::GenerateRequest { sampling: Some(sampling), ..request }
}

/// A caller that pieces its answer together from as many calls as it takes.
#[derive(Default)]
struct Caller {
    request: proto::GenerateRequest,
    is_constrained: bool,
    answer: Answer,
    is_done: bool,
}

impl Caller {
    fn new(id: &str, request: proto::GenerateRequest) -> Self {
        Self { request: durable(id, request), ..Self::default() }
    }

    fn constrained(self) -> Self {
        Self { is_constrained: true, ..self }
    }

    /// Calls, and reads until it has `enough` tokens or the answer ends.
    async fn call(&mut self, client: &Client, enough: usize) -> Result<(), Status> {
        let resume_from = self.answer.token_ids.len() as u32;
        let request = proto::GenerateRequest { resume_from, ..self.request.clone() };
        if self.is_constrained {
            let request = proto::ConstrainRequest { request: Some(request), ..Default::default() };
            self.read(client.clone().constrain(request).await?.into_inner(), enough).await
        } else {
            self.read(client.clone().generate(request).await?.into_inner(), enough).await
        }
    }

    async fn read(
        &mut self,
        mut stream: Streaming<impl prost::Message>,
        enough: usize,
    ) -> Result<(), Status> {
        if self.answer.token_ids.is_empty() {
            self.answer.prompt_logprobs.clear();
        }
        loop {
            match next_event(&mut stream).await?.ok_or_else(|| Status::unknown("cut short"))? {
                Event::Accepted(accepted) => self.answer.accepted = accepted,
                Event::Progress(_) => {}
                Event::Delta(delta) => self.answer.add(delta),
                Event::Finished(finished) => {
                    (self.answer.finished, self.is_done) = (finished, true)
                }
            }
            if self.is_done || self.answer.token_ids.len() >= enough {
                return Ok(());
            }
        }
    }

    async fn finish(&mut self, client: &Client) {
        eventually("the answer is whole", async || match self.call(client, usize::MAX).await {
            Err(status) if status.code() == Code::Unavailable => None,
            outcome => outcome.map(Some).unwrap(),
        })
        .await;
    }

    /// Compares it with the same request, sent as an ordinary one.
    async fn check(&self, client: &Client) {
        let mut request = proto::GenerateRequest { durable: false, ..self.request.clone() };
        request.sampling.get_or_insert_default().seed = self.answer.accepted.seed;
        request.max_tokens = Some(self.answer.accepted.max_tokens);
        let mut plain = Self { request, is_constrained: self.is_constrained, ..Self::default() };
        plain.call(client, usize::MAX).await.unwrap();
        let whole = |Self { answer, .. }: &Self| {
            let finished = proto::Finished { stats: None, cached_tokens: 0, ..answer.finished };
            let scores = [&answer.logprobs, &answer.prompt_logprobs].map(Vec::clone);
            (answer.bits(), answer.reasoning.clone(), scores, finished)
        };
        assert!(self.is_done && whole(self) == whole(&plain), "{}", self.request.request_id);
    }
}

fn server_in(state: &Path, model: &str, args: &[&str]) -> Server {
    Server::start(model, &[&["--threads", "1", "--state-dir", arg(state)], args].concat())
}

async fn cancel(client: &Client, id: &str, forget: bool) -> Result<proto::CancelResponse, Status> {
    let request = proto::CancelRequest { request_id: id.into(), forget };
    Ok(client.clone().cancel(request).await?.into_inner())
}

/// Those in a folder of the state directory.
fn files(state: &Path, folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(state.join(folder)).into_iter().flatten().map(|it| it.unwrap().path());
    paths.filter(|path| path.extension() == Some(extension.as_ref())).collect()
}
