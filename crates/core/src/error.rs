//! The errors of building and running a model.

/// The result of building or running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be built or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's configuration is impossible or not implemented.
    #[error("{0}")]
    Config(String),
    /// The model's code breaks a rule of the language.
    #[error("{0}")]
    Model(String),
    /// The data does not suit the model.
    #[error("{0}")]
    Data(String),
    /// The device cannot do what the model needs, or has failed.
    #[error("{0}")]
    Device(String),
    /// The engine that runs the model failed.
    #[error(transparent)]
    Engine(Box<dyn std::error::Error + Send + Sync>),
}
