//! The error that ends a command or a pass, and whose fault it is.

/// A message that names its cause, ready to show to a user.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A model, grammar, budget or setting is wrong. Trying again will not help.
    #[error("{0}")]
    Input(String),
    /// Good input, but the work failed: an allocation, a device, a download.
    #[error("{0}")]
    Failed(String),
    /// A model's file cannot be read, or is no longer what it was. That may pass.
    #[error("{0}")]
    Storage(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Formats an [`Error::Input`].
#[macro_export]
macro_rules! bad_input {
    ($($arg:tt)*) => { $crate::error::Error::Input(format!($($arg)*)) };
}

/// Formats an [`Error::Failed`].
#[macro_export]
macro_rules! failed {
    ($($arg:tt)*) => { $crate::error::Error::Failed(format!($($arg)*)) };
}

pub use {bad_input, failed};
