//! A running `queuellm serve`, and a client for it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};
use tonic::{IntoRequest, Status, Streaming};

use self::proto::generate_response::Event;
use self::proto::inference_service_client::InferenceServiceClient;
use super::{queuellm, temp_dir};

pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/queuellm.v1.rs"));
}

pub type Client = InferenceServiceClient<Channel>;

/// Only there to turn a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);
const POLL_EVERY: Duration = Duration::from_millis(10);

/// Killed on drop.
pub struct Server {
    child: Child,
    scratch: TempDir,
    /// `127.0.0.1:PORT` or `unix:PATH`.
    pub address: String,
}

impl Server {
    /// `queuellm serve --model MODEL ARGS`, for a test to add to.
    pub fn command(model: &str, args: &[&str]) -> Command {
        let mut command = queuellm();
        command.args(["serve", "--model", model]).args(args);
        command
    }

    /// Returns once it is ready.
    pub fn start(model: &str, args: &[&str]) -> Self {
        Self::start_command(Self::command(model, args))
    }

    pub fn start_command(command: Command) -> Self {
        let mut server = Self::listening(command);
        server.wait_for_log("ready");
        server
    }

    /// Returns once it listens, which may be before it is ready.
    pub fn listening(command: Command) -> Self {
        let mut server = Self::spawn(command);
        let rest = server.wait_for_log("listening on ");
        server.address = rest.split('"').next().unwrap().to_owned();
        server
    }

    /// Unless its flags say otherwise, it gets a free port and an empty state directory.
    pub fn spawn(mut command: Command) -> Self {
        let scratch = temp_dir();
        if !command.get_args().any(|arg| arg == "--listen") {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        let child = command
            .env("QUEUELLM_STATE_DIR", scratch.path().join("state"))
            .stdin(Stdio::null())
            .stderr(File::create(scratch.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        Self { child, scratch, address: String::new() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn state_dir(&self) -> PathBuf {
        self.scratch.path().join("state")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap()
    }

    /// The rest of the first log line whose message begins with `text`.
    pub fn wait_for_log(&mut self, text: &str) -> String {
        let starts = [format!("INFO {text}"), format!("\"message\":\"{text}")];
        let start = Instant::now();
        loop {
            let exited = self.child.try_wait().unwrap().is_some();
            let log = self.log();
            let line = starts.iter().find_map(|start| log.split_once(start)?.1.split_once('\n'));
            if let Some((rest, _)) = line {
                return rest.to_owned();
            }
            assert!(!exited && start.elapsed() < PATIENCE, "the server never logged {text:?}");
            std::thread::sleep(POLL_EVERY);
        }
    }

    pub fn http_address(&mut self) -> String {
        self.wait_for_log("listening for HTTP on ").split('"').next().unwrap().to_owned()
    }

    pub fn endpoint(&self) -> Endpoint {
        let scheme = if self.address.starts_with("unix:") { "" } else { "http://" };
        Endpoint::from_shared(format!("{scheme}{}", self.address)).unwrap()
    }

    /// A new connection.
    pub async fn channel(&self) -> Channel {
        self.endpoint().connect().await.unwrap()
    }

    /// A client with so small a window that the server notices at once when it stops reading.
    pub async fn stalling_client(&self) -> Client {
        Client::new(self.endpoint().initial_stream_window_size(64).connect().await.unwrap())
    }

    /// A client on a new connection.
    pub async fn client(&self) -> Client {
        Client::new(self.channel().await)
    }

    pub fn terminate(&self) {
        super::terminate(self.pid());
    }

    /// Waits without blocking, so that the test's connections can answer the server's farewell.
    pub async fn exit_status(&mut self) -> ExitStatus {
        eventually("the server exits", async || self.child.try_wait().unwrap()).await
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub async fn stop(&mut self) {
        self.terminate();
        assert_eq!(self.exit_status().await.code(), Some(0));
    }

    /// Open files and sockets.
    pub fn descriptors(&self) -> usize {
        super::process::descriptors(self.pid())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

/// Asks until there is an answer.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = ask().await {
            return answer;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(POLL_EVERY).await;
    }
}

pub async fn health(client: &Client) -> proto::HealthResponse {
    client.clone().health(proto::HealthRequest {}).await.unwrap().into_inner()
}

/// A greedy request for exactly `max_tokens` tokens after raw text, with log-probabilities.
pub fn request(prompt: &str, max_tokens: u32) -> proto::GenerateRequest {
    proto::GenerateRequest {
        prompt: Some(prompt.to_owned()),
        max_tokens: Some(max_tokens),
        sampling: Some(proto::Sampling { temperature: Some(0.0), ..Default::default() }),
        ignore_eos: true,
        logprobs: true,
        ..Default::default()
    }
}

/// The same, for one user message.
pub fn chat(content: &str, max_tokens: u32) -> proto::GenerateRequest {
    let message =
        proto::ChatMessage { role: "user".into(), content: content.into(), ..Default::default() };
    proto::GenerateRequest { prompt: None, messages: vec![message], ..request("", max_tokens) }
}

pub async fn generate(
    client: &Client,
    request: impl IntoRequest<proto::GenerateRequest>,
) -> Result<Answer, Status> {
    Answer::read(client.clone().generate(request).await?.into_inner()).await
}

pub async fn constrain(
    client: &Client,
    request: proto::ConstrainRequest,
) -> Result<Answer, Status> {
    Answer::read(client.clone().constrain(request).await?.into_inner()).await
}

/// What a stream's events add up to.
#[derive(Debug, Default)]
pub struct Answer {
    pub accepted: proto::Accepted,
    pub token_ids: Vec<u32>,
    pub text: String,
    pub reasoning: String,
    /// Each whole.
    pub tool_calls: Vec<proto::ToolCallDelta>,
    pub logprobs: Vec<proto::TokenScore>,
    pub prompt_logprobs: Vec<proto::TokenScore>,
    pub finished: proto::Finished,
}

impl Answer {
    /// Reads a stream to its end, and checks the order of its events and their offsets.
    pub async fn read(mut stream: Streaming<impl prost::Message>) -> Result<Self, Status> {
        let Some(Event::Accepted(accepted)) = next_event(&mut stream).await? else {
            panic!("the first event is not `accepted`");
        };
        let mut answer = Self { accepted, ..Self::default() };
        loop {
            match next_event(&mut stream).await?.expect("the last event is `finished`") {
                Event::Accepted(_) => panic!("a second `accepted`"),
                Event::Progress(_) => {}
                Event::Delta(delta) => answer.add(delta),
                Event::Finished(finished) => break answer.finished = finished,
            }
        }
        assert_eq!(next_event(&mut stream).await?, None);
        assert_eq!(answer.finished.output_tokens as usize, answer.token_ids.len());
        Ok(answer)
    }

    pub fn add(&mut self, delta: proto::Delta) {
        if delta.prompt_logprobs.is_empty() {
            assert_eq!(delta.offset as usize, self.token_ids.len());
        } else {
            assert_eq!(delta.prompt_offset as usize, 1 + self.prompt_logprobs.len());
        }
        self.token_ids.extend(delta.token_ids);
        self.text += &delta.text;
        self.reasoning += &delta.reasoning;
        for piece in delta.tool_calls {
            assert_eq!(piece.name.is_empty(), (piece.index as usize) < self.tool_calls.len());
            match self.tool_calls.get_mut(piece.index as usize) {
                Some(call) => call.arguments += &piece.arguments,
                None => self.tool_calls.push(piece),
            }
        }
        self.logprobs.extend(delta.logprobs);
        self.prompt_logprobs.extend(delta.prompt_logprobs);
    }

    /// All that must be the same however the request was scheduled.
    pub fn bits(&self) -> (Vec<u32>, Vec<u32>, String) {
        let logprobs = self.logprobs.iter().map(|score| score.logprob.to_bits()).collect();
        (self.token_ids.clone(), logprobs, self.text.clone())
    }
}

/// Generate's and Constrain's events are the same on the wire, so both are read as Generate's.
pub async fn next_event(
    stream: &mut Streaming<impl prost::Message>,
) -> Result<Option<Event>, Status> {
    use prost::Message as _;
    let next = tokio::time::timeout(PATIENCE, stream.message()).await.expect("an event comes")?;
    let decode = |bytes: Vec<u8>| proto::GenerateResponse::decode(&bytes[..]).unwrap();
    Ok(next.map(|message| decode(message.encode_to_vec()).event.unwrap()))
}
