//! Keeps a slow request's client from timing out, while its status can still tell of a failure.
//!
//! Interim responses do both, but each kind breaks some client, as `docs/http.md` shows. So only
//! clients that are known to take one get it. Any other gets its status 200 early.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::header::{CONNECTION, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, Version};
use tokio::time::{Instant, sleep};

use super::reply::Response;
use crate::call::PROGRESS_EVERY;
use crate::socket::SocketControl;

/// The first interim response, and the later ones. nginx takes the first for the final response and
/// passes on the rest as its body, which it must not buffer.
type Interim = [&'static str; 2];
const CONTINUE: Interim =
    ["HTTP/1.1 100 Continue\r\nx-accel-buffering: no\r\n\r\n", "HTTP/1.1 100 Continue\r\n\r\n"];
const PROCESSING: Interim =
    ["HTTP/1.1 102 Processing\r\nx-accel-buffering: no\r\n\r\n", "HTTP/1.1 102 Processing\r\n\r\n"];

const UNLIMITED: Duration = Duration::from_hours(24 * 365);
/// Python's `http.client` takes at most 99 interim responses.
const HTTP_CLIENT_LIMIT: Duration = PROGRESS_EVERY.saturating_mul(90);
/// curl takes at most 300 KiB of headers, with those of interim responses.
const CURL_LIMIT: Duration = PROGRESS_EVERY.saturating_mul(10_000);
/// curl has no read timeout, but what speaks HTTP/1.0 for it may be nginx, which has one of 60 s.
const CURL_SILENCE: Duration = Duration::from_secs(50);
const PYTHON_CLIENT: &str = "OpenAI/Python";
/// OpenAI's JavaScript client has a deadline for the status, which interim responses do not move.
const JS_CLIENT: &str = "OpenAI/JS";
const JS_DEADLINE_SECONDS: u32 = 600;

/// By the name in `User-Agent`: the interim response that a client takes, and for how long.
const CLIENTS: [(&str, Interim, Duration); 11] = [
    (PYTHON_CLIENT, CONTINUE, UNLIMITED),
    ("python-httpx", CONTINUE, UNLIMITED),
    ("python-httpx2", CONTINUE, UNLIMITED),
    // aiohttp
    ("Python", CONTINUE, UNLIMITED),
    ("python-requests", CONTINUE, HTTP_CLIENT_LIMIT),
    ("python-urllib3", CONTINUE, HTTP_CLIENT_LIMIT),
    ("Python-urllib", CONTINUE, HTTP_CLIENT_LIMIT),
    ("curl", CONTINUE, CURL_LIMIT),
    (JS_CLIENT, PROCESSING, UNLIMITED),
    ("node", PROCESSING, UNLIMITED),
    ("undici", PROCESSING, UNLIMITED),
];

/// A proxy that sets one of these has its own view of interim responses.
const PROXY_HEADERS: [&str; 4] = ["via", "forwarded", "x-forwarded-for", "x-real-ip"];

#[derive(Debug, PartialEq, Eq)]
struct Plan {
    interim: Option<Interim>,
    /// How long the status may be held back.
    limit: Duration,
    /// The client's deadline is only guessed, so a stream, whose events can tell of a failure too,
    /// does not risk it.
    has_deadline: bool,
}

impl Plan {
    fn of(version: Version, headers: &HeaderMap) -> Self {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        // Libraries that are built on OpenAI's clients change the User-Agent, and leave this header.
        let agent = match text("x-stainless-lang") {
            Some("python") => PYTHON_CLIENT,
            Some("js") => JS_CLIENT,
            _ => text(USER_AGENT.as_str()).unwrap_or_default(),
        };
        let plain = |limit| Self { interim: None, limit, has_deadline: false };
        // RFC 9110 forbids interim responses to HTTP/1.0.
        if version == Version::HTTP_10 {
            return plain(if agent.starts_with("curl/") { CURL_SILENCE } else { Duration::ZERO });
        }
        let is_client = |name| {
            agent
                .strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', ' ']))
        };
        let known = CLIENTS.into_iter().find(|&(name, ..)| is_client(name));
        let is_proxied = PROXY_HEADERS.iter().any(|name| headers.contains_key(*name));
        let Some((name, interim, mut limit)) = known.filter(|_| !is_proxied) else {
            return plain(Duration::ZERO);
        };
        if name == JS_CLIENT {
            let seconds = text("x-stainless-timeout").and_then(|seconds| seconds.parse().ok());
            limit = Duration::from_millis(900) * seconds.unwrap_or(JS_DEADLINE_SECONDS);
        }
        Self { interim: Some(interim), limit, has_deadline: name == JS_CLIENT }
    }
}

/// One request's wait for its status.
pub struct Wait {
    plan: Plan,
    version: Version,
    control: SocketControl,
    since: Instant,
    has_sent_interim: AtomicBool,
}

impl Wait {
    pub fn new(version: Version, headers: &HeaderMap, control: SocketControl) -> Self {
        let (plan, has_sent_interim) = (Plan::of(version, headers), AtomicBool::new(false));
        Self { plan, version, control, since: Instant::now(), has_sent_interim }
    }

    /// Sends interim responses while `work` goes on.
    pub async fn keep_alive<T>(&self, work: impl Future<Output = T>) -> T {
        let send_interims = async {
            sleep(PROGRESS_EVERY).await;
            while let Some(interim) = self.plan.interim
                && self.since.elapsed() < self.plan.limit
            {
                self.control
                    .send_interim(interim[usize::from(self.has_sent_interim.swap(true, Relaxed))]);
                sleep(PROGRESS_EVERY).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            outcome = send_interims => outcome,
        }
    }

    /// How much longer a request that has just been queued may go without a status.
    pub fn max_wait(&self, is_stream: bool) -> Duration {
        let Plan { limit, has_deadline, .. } = self.plan;
        let limit = if is_stream && has_deadline { Duration::ZERO } else { limit };
        limit.saturating_sub(self.since.elapsed()).max(PROGRESS_EVERY)
    }

    /// For a body of unknown length, which HTTP/1.0 ends by closing the connection.
    pub fn begin_body(&self) {
        if self.version == Version::HTTP_10 {
            self.control.reset_unless_finished();
        }
    }

    /// A proxy that took an interim response for the final one knows of no end but the connection's.
    pub fn close_if_needed(&self, response: &mut Response) {
        if self.has_sent_interim.load(Relaxed) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_clients_get_interim_responses_and_only_as_many_as_they_take() {
        let plan = |version, agent: &str, more: &[(&'static str, &str)]| {
            let pairs = [&[("user-agent", agent)], more].concat().into_iter();
            let headers =
                pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            let Plan { interim, limit, .. } = Plan::of(version, &headers.collect());
            (interim, limit.as_secs())
        };
        let direct = |agent| plan(Version::HTTP_11, agent, &[]);
        assert_eq!(direct("python-requests/2.34.2"), (Some(CONTINUE), 450));
        assert_eq!(direct("OpenAI/JS 6.49.0"), (Some(PROCESSING), 540));
        assert_eq!(direct("node").0, Some(PROCESSING));
        assert_eq!(["node-fetch", "Go-http-client/1.1", ""].map(direct), [(None, 0); 3]);
        let (interim, seconds) = direct("curl/7.88.1");
        assert!(seconds as usize / 5 * interim.unwrap()[1].len() < 290 << 10);
        let wrapped = plan(Version::HTTP_11, "litellm/1.0", &[("x-stainless-lang", "python")]);
        assert_eq!(wrapped.0, Some(CONTINUE));
        let hurried = [("x-stainless-timeout", "60")];
        assert_eq!(plan(Version::HTTP_11, "OpenAI/JS 6.49.0", &hurried).1, 54);
        assert_eq!(plan(Version::HTTP_11, "curl/7.88.1", &[("via", "2 proxy")]), (None, 0));
        assert_eq!(plan(Version::HTTP_10, "curl/7.88.1", &[]), (None, 50));
    }
}
