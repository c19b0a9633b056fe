//! The hub's HTTP interface: credentials, redirects, retries and the listing of a repository.

use std::fmt::Write;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::is_hash;
use super::{ModelId, home, path_variable, variable};
use crate::disk::text::read_text;
use crate::error::{Error, Result, bad_input, failed};
use crate::show::quoted;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u64 = 30;
const MAX_REDIRECTS: usize = 8;
const MAX_PAGES: usize = 50;
const MAX_REPLY_BYTES: u64 = 8 << 20;
const LISTING_RETRIES: u32 = 3;

pub struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

pub struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

pub struct RemoteFile {
    /// Relative, and without `..`.
    pub path: String,
    pub size: u64,
    /// SHA-256 of a large file, or Git's SHA-1 of a small one, in hexadecimal.
    pub hash: String,
}

/// Why one attempt came to nothing.
pub enum Setback {
    Final(Error),
    /// Worth another try, after at least this long.
    Passing(String, Duration),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Setback {
    pub fn passing(cause: impl ToString) -> Self {
        Self::Passing(cause.to_string(), Duration::ZERO)
    }

    /// Waits before retry number `retry`, or fails if it is not to be made.
    pub fn wait(self, retry: u32, retries: u32, task: &str) -> Result<()> {
        match self {
            Self::Final(error) => Err(error),
            Self::Passing(cause, _) if retry > retries => Err(failed!("cannot {task}: {cause}")),
            Self::Passing(_, asked) => {
                std::thread::sleep(asked.max(Duration::from_millis(125 << retry)));
                Ok(())
            }
        }
    }
}

impl Client {
    pub fn new(id: &ModelId) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        if origin(&endpoint).is_none() {
            return Err(bad_input!("HF_ENDPOINT is not an http:// or https:// address"));
        }
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
        let timeout =
            Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).clamp(1, 3600));
        #[allow(deprecated, reason = "the other provider takes minutes to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(endpoint.starts_with("https:"))
            .user_agent(concat!("queuellm/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').into(),
            repository: id.repository.clone(),
            token: token()?,
        })
    }

    /// The newest commit of `main`, and its files.
    pub fn listing(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
            oid: String,
            lfs: Option<Large>,
        }
        #[derive(Deserialize)]
        struct Large {
            oid: String,
        }

        let api = format!("{}/api/models/{}", self.endpoint, self.repository);
        let (Revision { sha: commit }, _) = self.json(&format!("{api}/revision/main"))?;
        if !is_hash(&commit) {
            return Err(failed!("the hub gave a malformed commit, {}", quoted(&commit)));
        }
        let (mut url, mut files) = (format!("{api}/tree/{commit}?recursive=true"), Vec::new());
        for _ in 0..MAX_PAGES {
            let (entries, next): (Vec<Entry>, _) = self.json(&url)?;
            for Entry { r#type, path, size, oid, lfs } in entries {
                let hash = lfs.map_or(oid, |large| large.oid).to_ascii_lowercase();
                // The hub masks the hashes of a gated repository.
                if hash.starts_with('*') {
                    return Err(self.refusal(403));
                }
                if r#type == "file" && is_hash(&hash) && is_plain_path(&path) {
                    files.push(RemoteFile { path, size, hash });
                }
            }
            let Some(next) = next else { return Ok(Listing { commit, files }) };
            url = absolute(&url, &next);
        }
        Err(bad_input!("{} has too many files to list", self.repository))
    }

    /// A reply, and the address of its next page.
    fn json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let attempt = || {
            let response = self.get(url.into(), None)?;
            let next = header(&response, "link").and_then(next_page);
            let mut bytes = Vec::new();
            let mut body = response.into_body().into_reader().take(MAX_REPLY_BYTES);
            body.read_to_end(&mut bytes).map_err(Setback::passing)?;
            let reply = serde_json::from_slice(&bytes).map_err(|error| {
                failed!("{} did not answer as a hub does: {error}", self.host())
            })?;
            Ok::<_, Setback>((reply, next))
        };
        let task =
            format!("reach {} for {}, which is not on this machine", self.host(), self.repository);
        let mut retry = 0;
        loop {
            retry += 1;
            match attempt() {
                Ok(reply) => return Ok(reply),
                Err(setback) => setback.wait(retry, LISTING_RETRIES, &task)?,
            }
        }
    }

    /// A file's content, and the offset at which it starts: `from`, or zero if the server cannot.
    /// Only what comes before `until` is asked for.
    pub fn open(
        &self,
        commit: &str,
        file: &RemoteFile,
        from: u64,
        until: Option<u64>,
    ) -> Result<(impl Read + use<>, u64), Setback> {
        let url = format!(
            "{}/{}/resolve/{commit}/{}",
            self.endpoint,
            self.repository,
            encode(&file.path)
        );
        let last = until.map(|end| (end - 1).to_string());
        let range = (from > 0 || last.is_some())
            .then(|| format!("bytes={from}-{}", last.unwrap_or_default()));
        let response = self.get(url, range.as_deref())?;
        let start = if response.status() == 206 { from } else { 0 };
        let range = header(&response, "content-range").filter(|_| response.status() == 206);
        if range.is_some_and(|range| !range.starts_with(&format!("bytes {from}-"))) {
            return Err(Setback::passing("the server sent another part than was asked for"));
        }
        Ok((response.into_body().into_reader(), start))
    }

    /// Follows redirects here, so that only the endpoint's own scheme, host and port see the token.
    fn get(&self, mut url: String, range: Option<&str>) -> Result<Response<Body>, Setback> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) =
                self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint))
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.call().map_err(|error| self.transport_setback(error))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok(response),
                (300..400, Some(location)) => url = absolute(&url, location),
                (408 | 429 | 500.., _) => {
                    let asked = header(&response, "retry-after").and_then(|text| text.parse().ok());
                    let wait = Duration::from_secs(asked.unwrap_or(0).min(60));
                    return Err(Setback::Passing(format!("HTTP {}", response.status()), wait));
                }
                (status, _) => return Err(self.refusal(status).into()),
            }
        }
        Err(failed!("{} redirects without end", self.host()).into())
    }

    fn transport_setback(&self, error: ureq::Error) -> Setback {
        let is_tls =
            |error: &io::Error| error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>());
        match &error {
            ureq::Error::Io(cause) if !is_tls(cause) => Setback::passing(cause),
            ureq::Error::Io(_) | ureq::Error::Rustls(_) => Setback::Final(failed!(
                "no secure connection to {}: {error}; SSL_CERT_FILE can name other root certificates",
                self.host()
            )),
            _ => Setback::passing(error),
        }
    }

    /// The hub answers alike for a repository that is private and one that does not exist.
    fn refusal(&self, status: u16) -> Error {
        let (repository, host) = (&self.repository, self.host());
        let advice = match self.token {
            None => "if it is private or gated, set HF_TOKEN",
            Some(_) => {
                "if it is private or gated, check that the token (HF_TOKEN) is valid and has access"
            }
        };
        match status {
            401 | 403 | 404 => bad_input!(
                "model {repository} not found: there is no such file or folder here, and {host} \
                 does not have it or denies access (HTTP {status}); {advice}"
            ),
            _ => failed!("{host} answered HTTP {status} for {repository}"),
        }
    }

    /// For messages, which must not show a password in the endpoint.
    fn host(&self) -> String {
        let uri = self.endpoint.parse::<Uri>().unwrap_or_default();
        uri.host().unwrap_or_default().into()
    }
}

fn token() -> Result<Option<String>> {
    let saved = || {
        let path = path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        Some(read_text(&path, 1 << 16).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    };
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
    if token.iter().flat_map(|token| token.bytes()).any(|byte| !byte.is_ascii_graphic()) {
        return Err(bad_input!(
            "the Hugging Face token (HF_TOKEN or its file) has stray characters"
        ));
    }
    Ok(token)
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of a web address.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    Some(format!("{scheme}://{}", uri.authority()?))
}

fn absolute(base: &str, link: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    if link.starts_with("http://") || link.starts_with("https://") {
        link.into()
    } else if link.starts_with("//") {
        format!("{}:{link}", base.split(':').next().unwrap_or_default())
    } else if link.starts_with('/') {
        origin(base).unwrap_or_default() + link
    } else {
        format!("{}/{link}", base.rsplit_once('/').map_or(base, |(folder, _)| folder))
    }
}

fn next_page(links: &str) -> Option<String> {
    let link = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('>')?.0.into())
}

fn is_plain_path(path: &str) -> bool {
    !path.contains(char::is_control)
        && path.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
}

fn encode(path: &str) -> String {
    path.bytes().fold(String::new(), |mut encoded, byte| {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            let _ = write!(encoded, "%{byte:02X}");
        }
        encoded
    })
}
