//! Blocking work, kept off the async threads.

use std::sync::Arc;

use tokio::sync::Semaphore;

use queuellm_base::api_error::{ApiError, Kind};

/// Runs no more than a set number of jobs at once, in order of arrival.
pub struct Workers(Arc<Semaphore>);

impl Workers {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    /// A job that has begun keeps its turn and goes on to its end, even if the caller leaves.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = Arc::clone(&self.0).acquire_owned().await;
        let running = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            job()
        });
        running.await.map_err(|error| Kind::Internal.error(error))
    }
}
