//! Runs blocking work off the runtime's worker threads.

use super::error::{ApiError, Result};

pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let result = tokio::task::spawn_blocking(work).await;
    result.map_err(|_| ApiError::internal("the request's task panicked or was cancelled"))?
}
