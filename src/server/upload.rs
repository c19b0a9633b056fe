//! Reads the body of a call at either front end, within a time limit.

use std::time::Duration;

use http_body_util::BodyExt;
use tokio::time::timeout;

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::MIB;

/// A stalled upload holds memory. It gets this long, and a second more for each MiB.
const UPLOAD_TIME: Duration = Duration::from_secs(10);

pub fn upload_time(bytes: u64) -> Duration {
    UPLOAD_TIME + Duration::from_secs(bytes / MIB)
}

pub async fn next_data<B>(body: &mut B) -> Result<Option<B::Data>, ApiError>
where
    B: hyper::body::Body<Error: std::error::Error> + Unpin,
{
    let frame = body.frame().await.transpose();
    let frame = frame.map_err(|error| Kind::Cancelled.error(error.to_string()))?;
    Ok(frame.and_then(|frame| frame.into_data().ok()))
}

pub async fn in_time<T>(
    time: Duration,
    upload: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    timeout(time, upload).await.map_err(|_| {
        let seconds = time.as_secs();
        Kind::TimedOut.error(format!("the message did not arrive within {seconds} s"))
    })?
}
