//! The engine's error, wrapped so that `?` can convert MLX's exceptions, which are foreign to both.

use mlx_rs::error::Exception;
use queuellm_base::error::{Error, failed};

#[derive(Debug, Clone)]
pub struct MlxError(pub Error);

pub type Result<T, E = MlxError> = std::result::Result<T, E>;

impl From<Exception> for MlxError {
    fn from(exception: Exception) -> Self {
        Self(failed!("MLX failed: {}", exception.what()))
    }
}

impl From<Error> for MlxError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<MlxError> for Error {
    fn from(MlxError(error): MlxError) -> Self {
        error
    }
}
