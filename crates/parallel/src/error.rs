//! The errors of this crate.

use std::any::Any;

/// Any error of a hook's. It stops all ranks.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

/// The result of running a model on several ranks.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The layout or schedule does not suit the model or the batch.
    #[error("{0}")]
    Layout(String),
    /// The device that was asked for cannot be had.
    #[error("{0}")]
    Device(String),
    /// Stored weights do not belong to the model.
    #[error("{0}")]
    Weights(String),
    /// The engine's methods were called in an impossible order.
    #[error("{0}")]
    Misuse(String),
    /// Ranks disagree on what to do, or cannot be started.
    #[error("{0}")]
    Communication(String),
    /// Another rank failed first.
    #[error("stopped because rank {0} failed")]
    PeerFailed(usize),
    /// A save failed on another rank, or was abandoned. Nothing was committed.
    #[error("the save failed: {0}")]
    Save(String),
    /// The tensor of this name was to be saved, and is not finite.
    #[error(
        "`{0}` is not finite, so training has diverged and nothing was saved; resume with a lower learning rate"
    )]
    NotFinite(String),
    /// The rank panicked.
    #[error("panicked: {0}")]
    Panicked(String),
    /// A hook returned an error.
    #[error("the hook `{name}` failed: {source}")]
    Hook {
        /// The hook's name.
        name: String,
        /// Its error.
        source: HookError,
    },
    /// The model failed.
    #[error(transparent)]
    Model(ashloom_core::Error),
    /// A checkpoint could not be read or written.
    #[error(transparent)]
    Store(#[from] ashloom_store::Error),
}

impl Error {
    pub(crate) fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let message = if let Some(formatted) = panic.downcast_ref::<String>() {
            formatted
        } else if let Some(literal) = panic.downcast_ref::<&str>() {
            *literal
        } else {
            "no message"
        };
        Self::Panicked(message.to_owned())
    }

    /// The error of the hook `name`.
    #[doc(hidden)]
    pub fn hook(name: &str, source: HookError) -> Self {
        Self::Hook {
            name: name.to_owned(),
            source,
        }
    }
}

/// An error of the engine's own comes back out of the model as it went in.
impl From<ashloom_core::Error> for Error {
    fn from(error: ashloom_core::Error) -> Self {
        match error {
            ashloom_core::Error::Engine(inner) => match inner.downcast() {
                Ok(own) => *own,
                Err(other) => Self::Model(ashloom_core::Error::Engine(other)),
            },
            other => Self::Model(other),
        }
    }
}

impl From<Error> for ashloom_core::Error {
    fn from(error: Error) -> Self {
        Self::Engine(Box::new(error))
    }
}
