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
    /// The hub could not be reached, or did not deliver.
    #[error("{0}")]
    Download(String),
    /// The numbers stopped being finite.
    #[error("{0}")]
    Diverged(String),
    /// A layout computed something else than one rank does.
    #[error("{0}")]
    Mismatch(String),
    /// The engine, the model or a file failed.
    #[error(transparent)]
    Engine(#[from] ashloom_parallel::Error),
    /// One of several ranks failed, and the others stopped.
    #[error("rank {rank}: {error}")]
    Rank {
        /// Its global number.
        rank: usize,
        /// Its error.
        error: Box<Error>,
    },
}

impl Error {
    /// Whether the cause is bad usage, configuration or input, for which the command line exits with status 2.
    pub fn is_bad_input(&self) -> bool {
        use ashloom_core::Error as Model;
        use ashloom_parallel::Error as Engine;
        match self.cause() {
            Self::Input(_)
            | Self::Engine(Engine::Layout(_) | Engine::Device(_) | Engine::Weights(_)) => true,
            Self::Engine(Engine::Model(error)) => {
                matches!(error, Model::Config(_) | Model::Data(_))
            }
            Self::Engine(Engine::Store(error)) => !matches!(
                error,
                ashloom_store::Error::Io { .. } | ashloom_store::Error::TakenOver(_)
            ),
            _ => false,
        }
    }

    /// The damaged file, if that is the cause.
    pub(crate) fn damaged_file(&self) -> Option<&Path> {
        match self.cause() {
            Self::Engine(ashloom_parallel::Error::Store(ashloom_store::Error::Damaged {
                path,
                ..
            })) => Some(path),
            _ => None,
        }
    }

    fn cause(&self) -> &Self {
        if let Self::Rank { error, .. } = self {
            error
        } else {
            self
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

/// What to write in place of `wrong`: the nearest of `known` if one is near, or else all of them.
pub(crate) fn suggest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let nearest = known
        .iter()
        .map(|name| (strsim::damerau_levenshtein(wrong, name), name))
        .min();
    match nearest {
        Some((distance, name)) if distance <= 1 + wrong.len() / 5 => {
            format!("did you mean `{name}`?")
        }
        _ => format!("use one of: {}", known.join(", ")),
    }
}
