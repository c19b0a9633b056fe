//! Logs each call that is refused or fails, with its reason and none of its text, at a bounded rate.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;

use super::call::Client;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::show::one_line;
use queuellm_telemetry::metrics::RefusalCounter;

/// Each cause gets so many lines in each period, so a flood of one hides no other.
const LINES_PER_PERIOD: u64 = 20;
const PERIOD: Duration = Duration::from_secs(10);
const MOST_REASON_CHARACTERS: usize = 300;
const MOST_PARAMETER_BYTES: usize = 64;

#[derive(Default)]
struct Counts {
    total: u64,
    /// In this period, by status and code. Both are constants of the program, so this stays small.
    recent: BTreeMap<(&'static str, Option<&'static str>), u64>,
}

static COUNTS: LazyLock<Mutex<Counts>> = LazyLock::new(Mutex::default);
static METRIC: LazyLock<RefusalCounter> = LazyLock::new(RefusalCounter::default);

/// `route` is empty if the call named none that is fit to log.
pub fn log(route: &str, client: &Client, error: &ApiError) {
    let (status, code) = (error.kind.name(), error.code);
    METRIC.add(status, code);
    let mut counts = COUNTS.lock();
    counts.total += 1;
    let recent = counts.recent.entry((status, code)).or_default();
    *recent += 1;
    if *recent > LINES_PER_PERIOD {
        return;
    }
    drop(counts);
    tracing::warn!(
        route,
        status,
        code,
        param = error.param.as_deref().filter(|param| is_name(param)),
        reason = reason(error).as_str(),
        x_request_id = &*client.id,
        connection = client.peer.number,
        peer = client.peer.address.map(tracing::field::display),
        user_agent = client.user_agent.as_deref(),
        "refused a call"
    );
}

/// Since the start.
pub fn count() -> u64 {
    COUNTS.lock().total
}

/// Ends a period, and says how many refusals got no line in it.
pub fn summarise() {
    let recent = std::mem::take(&mut COUNTS.lock().recent);
    for ((status, code), count) in recent.into_iter().filter(|&(_, it)| it > LINES_PER_PERIOD) {
        tracing::warn!(status, code, count = count - LINES_PER_PERIOD, "refused more calls");
    }
}

pub async fn summarise_periodically() {
    loop {
        tokio::time::sleep(PERIOD).await;
        summarise();
    }
}

/// A parameter that the server does not know is the caller's own key, which could be anything.
fn is_name(param: &str) -> bool {
    param.len() <= MOST_PARAMETER_BYTES
        && param.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.[]".contains(&byte))
}

/// The message, as far as it is the server's own words. A message has the caller's text only in quotes,
/// as JSON or after a colon.
fn reason(error: &ApiError) -> String {
    let mut message = error.message.as_str();
    if let Some(param) = error.param.as_deref().filter(|param| !is_name(param)) {
        message = message.strip_prefix(param).unwrap_or_default().trim_start();
    }
    let is_about_the_server = matches!(
        error.kind,
        Kind::Busy | Kind::TooLarge | Kind::Unavailable | Kind::Unauthenticated | Kind::Storage
    );
    let marks: &[&str] = match is_about_the_server {
        true => &["\""],
        false => &["\"", ": ", " '", "`", " [", "{"],
    };
    let end = marks.iter().filter_map(|mark| message.find(mark)).min();
    let shown =
        one_line(message[..end.unwrap_or(message.len())].trim_end(), MOST_REASON_CHARACTERS);
    if end.is_some() { shown + " …" } else { shown }
}

#[test]
fn a_reason_keeps_limits_and_numbers_and_stops_where_text_could_begin() {
    for (param, problem, expected) in [
        ("n", "must be from 1 to 128, but is 999", "n must be from 1 to 128, but is 999"),
        ("stop[2]", "must be a string, but is {\"a\":1}", "stop[2] must be a string, but is …"),
        ("prompt", "must be a string, but is [5,6]", "prompt must be a string, but is …"),
        ("date", "must be a day, but is \"secret\"", "date must be a day, but is …"),
        (
            "messages",
            "failed the model's template: secret",
            "messages failed the model's template …",
        ),
        ("my secret", "is not a supported parameter", "is not a supported parameter"),
    ] {
        assert_eq!(reason(&ApiError::invalid(param, problem)), expected);
    }
    let full = "the queue is full: 3 requests are waiting";
    assert_eq!(reason(&Kind::Busy.error(full)), full);
}
