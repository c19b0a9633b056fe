//! The hub's HTTP interface: credentials, redirects, retries and the listing of a repository.

use std::fmt::Write;
use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, Uri};
use ureq::{Agent, Body};

use super::ModelId;
use super::cache::{is_hash, is_plain_path};
use super::environment::{home, is_on, path_variable};
use super::retry::{AttemptError, asked_seconds, with_retries};
use queuellm_base::disk::text::read_text;
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_base::show::quoted;
use queuellm_net::{Proxy, variable};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u64 = 30;
const IMPATIENT_TIMEOUT: Duration = Duration::from_secs(3);
const NO_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";
const MAX_REDIRECTS: usize = 8;
const MAX_PAGES: usize = 50;
const MAX_REPLY_BYTES: u64 = 8 << 20;
const LISTING_RETRIES: u32 = 3;

pub struct Client {
    agent: Agent,
    endpoint: String,
    id: ModelId,
    token: Option<String>,
    /// Of a request for a listing.
    retries: u32,
}

pub struct RemoteFile {
    /// Relative, and without `..`.
    pub path: String,
    pub size: u64,
    /// SHA-256 of a large file, or Git's SHA-1 of a small one, in hexadecimal.
    pub hash: String,
}

impl Client {
    pub fn new(id: &ModelId) -> Result<Self> {
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
        let timeout =
            Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).clamp(1, 3600));
        Self::with(id, endpoint()?, timeout, LISTING_RETRIES)
    }

    /// For a question that a cached model can run without an answer to.
    pub fn impatient(id: &ModelId) -> Result<Self> {
        Self::with(id, endpoint()?, IMPATIENT_TIMEOUT, 0)
    }

    fn with(id: &ModelId, endpoint: String, timeout: Duration, retries: u32) -> Result<Self> {
        let config = Agent::config_builder()
            .tls_config(queuellm_net::tls().build())
            .proxy(None)
            .https_only(endpoint.starts_with("https:"))
            .user_agent(concat!("queuellm/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').into(),
            id: id.clone(),
            token: token()?,
            retries,
        })
    }

    /// The commit that a branch, a tag or the start of a commit names now.
    pub fn commit(&self, revision: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let url = self.api(&format!("revision/{}", encode(revision).replace('/', "%2F")));
        let (Revision { sha: commit }, _) = self.json(&url)?;
        if !is_hash(&commit) {
            return Err(failed!("the hub gave a malformed commit, {}", quoted(&commit)));
        }
        if revision.len() == commit.len()
            && is_hash(revision)
            && !revision.eq_ignore_ascii_case(&commit)
        {
            return Err(failed!("{} gave the commit {commit} for {revision}", self.host()));
        }
        Ok(commit)
    }

    pub fn files(&self, commit: &str) -> Result<Vec<RemoteFile>> {
        #[derive(Deserialize)]
        struct TreeEntry {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
            oid: String,
            lfs: Option<LfsInfo>,
        }
        #[derive(Deserialize)]
        struct LfsInfo {
            oid: String,
        }

        let (mut url, mut files) = (self.api(&format!("tree/{commit}?recursive=true")), Vec::new());
        for _ in 0..MAX_PAGES {
            let (entries, next): (Vec<TreeEntry>, _) = self.json(&url)?;
            for TreeEntry { r#type, path, size, oid, lfs } in entries {
                let hash = lfs.map_or(oid, |large| large.oid).to_ascii_lowercase();
                // The hub masks the hashes of a gated repository.
                if hash.starts_with('*') {
                    return Err(self.refusal(403));
                }
                if r#type == "file" && is_hash(&hash) && is_plain_path(&path) {
                    files.push(RemoteFile { path, size, hash });
                }
            }
            let Some(next) = next else { return Ok(files) };
            url = absolute(&url, &next);
        }
        Err(bad_input!("{} has too many files to list", self.id.repository))
    }

    /// A reply, and the address of its next page.
    fn json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let attempt = || {
            let response = self.get(url.into(), None)?;
            let next = header(&response, "link").and_then(next_page);
            let mut bytes = Vec::new();
            let mut body = response.into_body().into_reader().take(MAX_REPLY_BYTES);
            body.read_to_end(&mut bytes).map_err(AttemptError::transient)?;
            let reply = serde_json::from_slice(&bytes).map_err(|error| {
                failed!("{} did not answer as a hub does: {error}", self.host())
            })?;
            Ok::<_, AttemptError>((reply, next))
        };
        let task = format!("reach {} for {}, which is not on this machine", self.host(), self.id);
        with_retries(self.retries, &task, attempt)
    }

    fn api(&self, path: &str) -> String {
        format!("{}/api/models/{}/{path}", self.endpoint, self.id.repository)
    }

    /// Part of a file's content, and which part it is. It starts where `wanted` does, unless the
    /// server sends only whole files.
    pub fn open(
        &self,
        commit: &str,
        file: &RemoteFile,
        wanted: Range<u64>,
    ) -> Result<(impl Read + use<>, Range<u64>), AttemptError> {
        let url = format!(
            "{}/{}/resolve/{commit}/{}",
            self.endpoint,
            self.id.repository,
            encode(&file.path)
        );
        let response =
            self.get(url, Some(&format!("bytes={}-{}", wanted.start, wanted.end - 1)))?;
        let sent = match (response.status().as_u16(), header(&response, "content-range")) {
            (206, None) => wanted,
            (206, Some(range)) => (content_range(range))
                .filter(|sent| sent.start == wanted.start && !sent.is_empty())
                .map(|sent| sent.start..sent.end.min(file.size))
                .ok_or_else(|| {
                    AttemptError::transient("the server sent another part than was asked for")
                })?,
            _ => 0..file.size,
        };
        Ok((response.into_body().into_reader(), sent))
    }

    /// Follows redirects here, so that only the endpoint's own scheme, host and port see the token.
    fn get(&self, mut url: String, range: Option<&str>) -> Result<Response<Body>, AttemptError> {
        for _ in 0..MAX_REDIRECTS {
            let uri: Uri = (url.parse())
                .map_err(|_| failed!("{} redirects to a malformed address", self.host()))?;
            let proxy = Proxy::for_url(&uri, variable)?;
            let route = proxy.as_ref().map(Proxy::for_ureq).transpose()?;
            let request = self.agent.get(uri).config().proxy(route).build();
            let mut request = request.header("accept-encoding", "identity");
            if let Some(token) =
                self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint))
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.call().map_err(|error| self.transport_setback(error, proxy))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok(response),
                (300..400, Some(location)) => url = absolute(&url, location),
                (408 | 429 | 500.., _) => {
                    let cause = format!("HTTP {}", response.status());
                    return Err(AttemptError::Transient(cause, asked_seconds(response.headers())));
                }
                (404, _) if header(&response, "x-error-code") == Some("RevisionNotFound") => {
                    return Err(
                        bad_input!("{} has no such revision of {}", self.host(), self.id).into()
                    );
                }
                (status, _) => return Err(self.refusal(status).into()),
            }
        }
        Err(failed!("{} redirects without end", self.host()).into())
    }

    fn transport_setback(&self, error: ureq::Error, proxy: Option<Proxy>) -> AttemptError {
        let way =
            proxy.map(|it| format!(", through the proxy in {}", it.variable)).unwrap_or_default();
        let is_tls =
            |error: &io::Error| error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>());
        match &error {
            ureq::Error::Io(cause) if !is_tls(cause) => {
                AttemptError::transient(format_args!("{cause}{way}"))
            }
            ureq::Error::Io(_) | ureq::Error::Rustls(_) => AttemptError::Final(failed!(
                "no secure connection to {}{way}: {error}; SSL_CERT_FILE can name other root certificates",
                self.host()
            )),
            _ => AttemptError::transient(format_args!("{error}{way}")),
        }
    }

    /// The hub answers alike for a repository that is private and one that does not exist.
    fn refusal(&self, status: u16) -> Error {
        let (repository, host) = (&self.id.repository, self.host());
        let advice = match self.token {
            None if is_on(NO_TOKEN) => {
                "if it is private or gated, unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which withholds the token"
            }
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

fn endpoint() -> Result<String> {
    Some(variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()))
        .filter(|endpoint| origin(endpoint).is_some())
        .ok_or_else(|| bad_input!("HF_ENDPOINT is not an http:// or https:// address"))
}

fn token() -> Result<Option<String>> {
    // To `huggingface_hub`, the token in a variable is as implicit as the saved one.
    if is_on(NO_TOKEN) {
        return Ok(None);
    }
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

/// `bytes FIRST-LAST/SIZE`.
fn content_range(text: &str) -> Option<Range<u64>> {
    let (first, last) = text.strip_prefix("bytes ")?.split('/').next()?.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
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
