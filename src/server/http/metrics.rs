//! `GET /metrics`, for Prometheus. It is answered while the server starts and drains too.

use super::reply::{self, CallGuard, Response};
use crate::state::State;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_telemetry::prometheus;

pub async fn answer(state: &State, guard: CallGuard) -> Result<Response, ApiError> {
    let text = state.scraping.run(prometheus::scrape).await?;
    let text = text.map_err(|error| Kind::Internal.error(error))?;
    // A scrape must not wait for a pass to end.
    let memory = state.server_memory.reserve_now(text.len() as u64, "the metrics").await?;
    guard.call.end_with(Ok(()));
    guard.call.note_http_status(200);
    Ok(reply::holding(prometheus::CONTENT_TYPE, text, (guard, memory)))
}
