//! The `[server]` table of the configuration, and the flags of `serve` that override it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

use super::values::{choices, count, count_u32, nonzero, parsed, switch, text};
use queuellm_base::bad_input;
use queuellm_base::disk::text::read_text;
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;

const DEFAULT_PORT: u16 = 50051;
/// It has to fit in a call's headers.
const MAX_TOKEN_BYTES: usize = 4096;
const AN_ADDRESS: &str = "an address such as 127.0.0.1:50051, [::1]:50051 or unix:PATH";

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    #[serde(deserialize_with = "address")]
    pub listen: Address,
    /// Where to serve OpenAI's API, if at all.
    #[serde(deserialize_with = "address")]
    pub http: Option<Address>,
    /// What that API calls the model.
    #[serde(deserialize_with = "text")]
    pub model_name: Option<String>,
    /// Callers must send it as a bearer token.
    #[serde(deserialize_with = "text")]
    pub token: Option<Token>,
    /// A file that holds the token.
    #[serde(deserialize_with = "text")]
    pub token_file: Option<PathBuf>,
    /// Allows listening beyond loopback with no token.
    #[serde(deserialize_with = "switch")]
    pub allow_unauthenticated_remote: bool,
    /// How long accepted requests may go on after SIGTERM.
    #[serde(deserialize_with = "count_u32::<_, 2_592_000>")]
    pub drain_seconds: u32,
    /// How long a durable request's answer is kept after it has ended.
    #[serde(deserialize_with = "nonzero::<_, 315_360_000>")]
    pub retention_seconds: NonZeroU32,
    /// Refuses every request that names no loaded grammar.
    #[serde(deserialize_with = "switch")]
    pub require_grammar: bool,
    /// What requests may ask for all the same.
    #[serde(deserialize_with = "choices")]
    pub allow_free_text: Vec<FreeText>,
    /// Grammars to load at start, by name. Each file is GBNF or a JSON Schema.
    pub grammars: BTreeMap<String, PathBuf>,
    #[serde(deserialize_with = "count_u32::<_, 65_536>")]
    pub max_grammars: u32,
    #[serde(deserialize_with = "count::<_, _, 1, 1_000_000>")]
    pub max_connections: Option<usize>,
    #[serde(deserialize_with = "nonzero::<_, 1024>")]
    pub max_message_mib: NonZeroU32,
    /// The largest upload to `/v1/files`, and the most that all files there may take.
    #[serde(deserialize_with = "nonzero::<_, 1_048_576>")]
    pub max_file_mib: NonZeroU32,
    #[serde(deserialize_with = "count_u32::<_, 1_073_741_824>")]
    pub file_quota_mib: u32,
}

/// The parameters that return text which a request's grammar does not hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum FreeText {
    /// The prompt, echoed or scored
    Echo,
    /// Thinking before the grammar applies
    ThinkingBudget,
    /// The likeliest tokens, whatever the grammar allows
    TopLogprobs,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            listen: Address::Tcp((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into()),
            http: None,
            model_name: None,
            token: None,
            token_file: None,
            allow_unauthenticated_remote: false,
            drain_seconds: 30,
            retention_seconds: const { NonZeroU32::new(7 * 24 * 3600).unwrap() },
            require_grammar: false,
            allow_free_text: Vec::new(),
            grammars: BTreeMap::new(),
            max_grammars: 64,
            max_connections: None,
            max_message_mib: const { NonZeroU32::new(16).unwrap() },
            max_file_mib: const { NonZeroU32::new(200).unwrap() },
            file_quota_mib: 10_240,
        }
    }
}

impl ServerSettings {
    /// Those of both front ends.
    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        [&self.listen].into_iter().chain(&self.http)
    }

    /// The bearer token, from whichever setting gives it.
    pub fn read_token(&self) -> Result<Option<Token>> {
        let (key, token) = match (&self.token, &self.token_file) {
            (Some(_), Some(_)) => {
                return Err(bad_input!("server.token and server.token_file are both set"));
            }
            (Some(token), None) => ("server.token", token.0.clone()),
            (None, Some(path)) => {
                let text = read_text(path, 4 * MAX_TOKEN_BYTES);
                (
                    "server.token_file",
                    text.map_err(|error| bad_input!("server.token_file: {error}"))?,
                )
            }
            (None, None) => return Ok(None),
        };
        let token = token.trim();
        if !(1..=MAX_TOKEN_BYTES).contains(&token.len())
            || !token.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Err(bad_input!(
                "{key} must hold 1 to {MAX_TOKEN_BYTES} ASCII characters, with no spaces"
            ));
        }
        Ok(Some(Token(token.to_owned())))
    }

    pub fn max_message_bytes(&self) -> u64 {
        u64::from(self.max_message_mib.get()) * MIB
    }
}

/// Serializes to the keys of [`ServerSettings`] that were given, and no others.
#[derive(Debug, Clone, Default, Serialize, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerFlags {
    /// Where to serve gRPC: IP:PORT (port 0 picks a free one) or unix:PATH [default: 127.0.0.1:50051]
    #[arg(long, value_name = "ADDRESS")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<Address>,

    /// Also serve OpenAI's API there, over HTTP [default: off]
    #[arg(long, value_name = "ADDRESS")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http: Option<Address>,

    /// What OpenAI's API calls the model [default: the hub id, or the name of the file or folder]
    #[arg(long, value_name = "NAME")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_name: Option<String>,

    /// A file that holds the bearer token that callers must send
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_file: Option<PathBuf>,

    /// Allow listening beyond loopback with no token
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_unauthenticated_remote: bool,

    /// How long accepted requests may go on after SIGTERM [default: 30]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain_seconds: Option<u32>,

    /// How long a durable request's answer is kept after it has ended [default: 604800, a week]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention_seconds: Option<u32>,

    /// Refuse every request that names no loaded grammar
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub require_grammar: bool,

    /// Under --require-grammar, let requests ask for these, which return text outside the grammar
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_free_text: Vec<FreeText>,

    /// Load a grammar at start (a .json file is a JSON Schema); may be repeated
    #[arg(long = "preload-grammar", value_name = "NAME=FILE", value_parser = named_file)]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_table")]
    pub grammars: Vec<(String, PathBuf)>,
}

fn named_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, file) = text.split_once('=').ok_or("expected NAME=FILE, as in terms=terms.gbnf")?;
    Ok((name.to_owned(), file.into()))
}

fn as_table<S: serde::Serializer>(pairs: &[(String, PathBuf)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().map(|(name, file)| (name, file)))
}

fn address<'de, D: Deserializer<'de>, Field: From<Address>>(input: D) -> Result<Field, D::Error> {
    parsed(input, |text| text.parse::<Address>().map_err(|_| AN_ADDRESS.into()))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// True if other machines may be able to connect.
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Tcp(address) if !address.ip().to_canonical().is_loopback())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = if let Some(path) = text.strip_prefix("unix:") {
            // gRPC clients write the same path as unix:/a/b or unix:///a/b.
            let path = path.strip_prefix("//").unwrap_or(path);
            (!path.is_empty()).then(|| Self::Unix(path.into()))
        } else if let Some(port) = text.strip_prefix("localhost:") {
            port.parse().ok().map(|port| Self::Tcp((Ipv4Addr::LOCALHOST, port).into()))
        } else {
            text.parse().ok().map(Self::Tcp)
        };
        address.ok_or_else(|| format!("{text:?} is not {AN_ADDRESS}"))
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// A secret, which `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(pub String);

impl From<String> for Token {
    fn from(secret: String) -> Self {
        Self(secret)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_and_know_whether_they_are_remote() {
        for (text, shown, remote) in [
            ("127.0.0.1:0", "127.0.0.1:0", false),
            ("localhost:7", "127.0.0.1:7", false),
            ("[::1]:7", "[::1]:7", false),
            ("[::ffff:127.0.0.1]:7", "[::ffff:127.0.0.1]:7", false),
            ("unix:///run/q.sock", "unix:/run/q.sock", false),
            ("unix:q.sock", "unix:q.sock", false),
            ("0.0.0.0:7", "0.0.0.0:7", true),
            ("[::]:7", "[::]:7", true),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!((address.to_string().as_str(), address.is_remote()), (shown, remote));
        }
        for text in ["", "unix:", "50051", "localhost:x", "127.0.0.1:65536"] {
            assert!(text.parse::<Address>().unwrap_err().contains(&format!("{text:?}")));
        }
    }
}
