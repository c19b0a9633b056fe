//! Whether to try a request again, and after how long.

use std::time::Duration;

use ureq::http::HeaderMap;

use super::say;
use queuellm_base::error::{Error, Result, failed};

/// Twice the hub's window for its rate limits.
const MAX_WAIT_SECONDS: u64 = 600;

/// Why one attempt failed.
pub enum AttemptError {
    Final(Error),
    /// Worth another try, after at least this many seconds.
    Transient(String, u64),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl AttemptError {
    pub fn transient(cause: impl ToString) -> Self {
        Self::Transient(cause.to_string(), 0)
    }

    /// Waits before retry number `retry`, or fails if it is not to be made.
    pub fn wait(self, retry: u32, retries: u32, task: &str) -> Result<()> {
        match self {
            Self::Final(error) => Err(error),
            Self::Transient(cause, _) if retry > retries => Err(failed!("cannot {task}: {cause}")),
            Self::Transient(cause, seconds) if seconds > MAX_WAIT_SECONDS => {
                Err(failed!("cannot {task}: {cause}; the hub asks for a wait of {seconds} s"))
            }
            Self::Transient(cause, seconds) => {
                if seconds > 0 {
                    say(format_args!("{cause}; waiting {seconds} s, as the hub asks"));
                }
                let backoff = Duration::from_millis(125 << retry);
                std::thread::sleep(Duration::from_secs(seconds).max(backoff));
                Ok(())
            }
        }
    }
}

/// Makes an attempt, and up to `retries` more.
pub fn with_retries<T>(
    retries: u32,
    task: &str,
    attempt: impl Fn() -> Result<T, AttemptError>,
) -> Result<T> {
    let mut retry = 0;
    loop {
        retry += 1;
        match attempt() {
            Ok(outcome) => return Ok(outcome),
            Err(failure) => failure.wait(retry, retries, task)?,
        }
    }
}

/// The wait that a reply asks for. In `RateLimit: "api";r=0;t=55`, no request remains for 55 seconds,
/// rounded down.
pub fn asked_seconds(headers: &HeaderMap) -> u64 {
    let values = |name: &str| headers.get_all(name).into_iter().filter_map(|it| it.to_str().ok());
    let until_reset = |limit: &str| {
        let number = |key: &str| {
            let mut pairs = limit.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u64>().ok()
        };
        (number("r")? == 0).then_some(number("t")?.saturating_add(1))
    };
    let limits = values("ratelimit").flat_map(|value| value.split(',')).filter_map(until_reset);
    limits.chain(values("retry-after").filter_map(|value| value.parse().ok())).max().unwrap_or(0)
}

#[test]
fn only_a_limit_that_is_used_up_sets_the_wait() {
    for (headers, seconds) in [
        (&[("ratelimit", r#""api";r=0;t=55"#)][..], 56),
        (&[("ratelimit", r#""day";r=7;t=9000, "resolvers" ; t = 280 ; r = 0"#)], 281),
        (&[("ratelimit", r#""api";r=499;t=55"#), ("retry-after", "3")], 3),
        (&[("ratelimit", "r=0;t=-1"), ("retry-after", "soon")], 0),
    ] {
        let pair = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        assert_eq!(asked_seconds(&headers.iter().map(pair).collect()), seconds, "{headers:?}");
    }
}
