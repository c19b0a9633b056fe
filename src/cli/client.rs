//! The connection to a running server, for `status` and `requests`.

use std::error::Error as _;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use tonic::metadata::{Ascii, MetadataValue};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};

use self::proto::inference_service_client::InferenceServiceClient;
use super::batch::span;
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_config::{Address, EngineFlags, ServerFlags, Settings};

#[allow(dead_code, reason = "the commands make only some of the calls")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/queuellm.v1.rs"));
}

/// How long the server may take to accept a connection, and to answer a ping.
const PATIENCE: Duration = Duration::from_secs(10);

/// These are read as `serve` reads them, so its variables and its file also find the server.
#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The server's gRPC address: IP:PORT or unix:PATH [default: where `serve` would listen]
    #[arg(long, alias = "listen", value_name = "ADDRESS", global = true)]
    server: Option<Address>,

    /// A file that holds the server's bearer token
    #[arg(long, value_name = "FILE", global = true)]
    token_file: Option<PathBuf>,

    /// The server's TOML file of settings, for its address and token
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

pub struct Client {
    channel: Channel,
    authorization: Option<MetadataValue<Ascii>>,
    pub address: Address,
}

impl ServerArgs {
    /// Connects, and does `work` to its end.
    pub fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let (listen, token_file) = (self.server.clone(), self.token_file.clone());
        let flags = ServerFlags { listen, token_file, ..ServerFlags::default() };
        let engine = EngineFlags::locating(self.config.clone(), None);
        let mut settings = Settings::load_for_server(&engine, &flags)?.server;
        // The flag is for this call, whatever token a variable holds for another server.
        settings.token.take_if(|_| self.token_file.is_some());
        let token = settings.read_token()?;
        let authorization = token.and_then(|token| format!("Bearer {}", token.0).parse().ok());
        let address = reachable(settings.listen);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|error| failed!("cannot start: {error}"))?.block_on(async {
            let channel = connect(&address).await.map_err(|error| {
                let cause = std::iter::successors(error.source(), |&it| it.source()).last();
                let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
                failed!("no server answers at {address}: {cause}; name its address with --server")
            })?;
            work(&Client { channel, authorization, address }).await
        })
    }
}

async fn connect(address: &Address) -> Result<Channel, tonic::transport::Error> {
    let scheme = if matches!(address, Address::Tcp(_)) { "http://" } else { "" };
    let endpoint = Endpoint::from_shared(format!("{scheme}{address}"))?.connect_timeout(PATIENCE);
    endpoint.http2_keep_alive_interval(PATIENCE).keep_alive_timeout(PATIENCE).connect().await
}

/// A server that listens on every interface is on this machine.
fn reachable(mut address: Address) -> Address {
    if let Address::Tcp(socket) = &mut address
        && socket.ip().is_unspecified()
    {
        socket.set_ip(match socket.ip() {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    address
}

impl Client {
    pub fn service(&self) -> InferenceServiceClient<Channel> {
        InferenceServiceClient::new(self.channel.clone())
    }

    /// The message, with the token.
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(value) = &self.authorization {
            request.metadata_mut().insert("authorization", value.clone());
        }
        request
    }

    pub fn explain(&self, status: Status) -> Error {
        let (address, message) = (&self.address, status.message());
        match status.code() {
            Code::Unauthenticated if self.authorization.is_none() => bad_input!(
                "the server at {address} needs its token: give --token-file, --config or \
                 QUEUELLM_SERVER_TOKEN"
            ),
            Code::Unauthenticated
            | Code::InvalidArgument
            | Code::NotFound
            | Code::OutOfRange
            | Code::FailedPrecondition => bad_input!("{message}"),
            Code::Unimplemented => failed!("the server at {address} is too old for this command"),
            // Only the transport gives a status a source.
            _ if status.source().is_some() => failed!(
                "the call to {address} failed: {message}; it must be the server's gRPC address, not \
                 its HTTP address"
            ),
            _ => failed!("{message}"),
        }
    }
}

/// Seconds from the server, as people read them.
pub fn time(seconds: f64) -> String {
    span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
