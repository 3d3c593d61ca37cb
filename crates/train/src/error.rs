//! The trainer's one error type.
//!
//! A message is read by someone at a terminal. It says what is wrong and then, after a semicolon,
//! what to do about it.

use std::io::ErrorKind;
use std::path::Path;

use ashloom_parallel::RankFailure;

/// The result of anything that the trainer does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run, an evaluation or a generation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an input file is wrong.
    #[error("{0}")]
    Input(String),
    /// The Hugging Face Hub could not be reached, or did not deliver.
    #[error("{0}")]
    Download(String),
    /// The loss exploded, or the numbers stopped being finite.
    #[error("{0}")]
    Diverged(String),
    /// A run was asked to stop before its first step.
    #[error(
        "stopped before the first step, with nothing to save; run the same command again to go on"
    )]
    Interrupted,
    /// A layout computed something else than one rank does.
    #[error("{0}")]
    Mismatch(String),
    /// The engine, the model or a file failed.
    #[error(transparent)]
    Engine(#[from] ashloom_parallel::Error),
    /// One of several ranks failed, and the others stopped.
    #[error("rank {rank}: {error}")]
    Rank {
        /// The global number of the rank that failed.
        rank: usize,
        /// That rank's error.
        error: Box<Error>,
    },
}

impl Error {
    /// Whether the cause is bad usage, configuration or input, for which the command line exits
    /// with status 2.
    pub fn is_bad_input(&self) -> bool {
        use ashloom_core::Error as ModelError;
        use ashloom_parallel::Error as EngineError;
        use ashloom_store::Error as StoreError;

        let Self::Engine(engine_error) = self.cause() else {
            return matches!(self.cause(), Self::Input(_));
        };
        match engine_error {
            EngineError::Layout(_) | EngineError::Device(_) | EngineError::Weights(_) => true,
            EngineError::Model(ModelError::Config(_) | ModelError::Data(_)) => true,
            EngineError::Store(StoreError::Io { .. } | StoreError::TakenOver(_)) => false,
            EngineError::Store(_) => true,
            _ => false,
        }
    }

    /// The damaged file, if that is the cause.
    pub(crate) fn damaged_file(&self) -> Option<&Path> {
        use ashloom_parallel::Error as EngineError;
        use ashloom_store::Error as StoreError;

        match self.cause() {
            Self::Engine(EngineError::Store(StoreError::Damaged { path, .. })) => Some(path),
            _ => None,
        }
    }

    /// The error without the rank that it happened on.
    fn cause(&self) -> &Self {
        match self {
            Self::Rank { error, .. } => error,
            _ => self,
        }
    }

    /// For `map_err`: the system refused `action` on a file of the run's own.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |error| ashloom_store::Error::io(action, path)(error).into()
    }

    /// For `map_err`: a file that the user named cannot be read.
    pub(crate) fn unreadable(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |error| {
            Self::Input(match error.kind() {
                ErrorKind::NotFound => format!("{} does not exist; check the path", path.display()),
                _ => format!(
                    "cannot read {}: {error}; check the path and its permissions",
                    path.display()
                ),
            })
        }
    }
}

impl From<ashloom_core::Error> for Error {
    fn from(error: ashloom_core::Error) -> Self {
        Self::Engine(error.into())
    }
}

impl From<ashloom_store::Error> for Error {
    fn from(error: ashloom_store::Error) -> Self {
        Self::Engine(error.into())
    }
}

impl<E: Into<Error>> From<RankFailure<E>> for Error {
    fn from(failure: RankFailure<E>) -> Self {
        match failure.rank {
            Some(rank) => Self::Rank {
                rank,
                error: Box::new(failure.error.into()),
            },
            None => failure.error.into(),
        }
    }
}

/// Advice for a name that is `wrong`: the nearest of the `known` names if one is near enough to be
/// a typo, or else all of them.
pub(crate) fn suggest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match nearest(wrong, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

/// The `known` name of which `wrong` is most likely a misspelling, if any is near.
pub(crate) fn nearest<'a>(
    wrong: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let max_typos = 1 + wrong.len() / 5;
    let distances = known
        .into_iter()
        .map(|name| (strsim::damerau_levenshtein(wrong, name), name));
    let (distance, name) = distances.min()?;
    (distance <= max_typos).then_some(name)
}
