//! Errors, each of which names the file at fault and, where there is one, the remedy.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// The result of reading or writing tensors.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why tensors could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {action} {}: {source}{}", path.display(), remedy(path, source))]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's answer.
        source: std::io::Error,
    },
    /// A file is missing, cut short or altered.
    #[error("{} is damaged: {reason}. Restore it from a copy, or use another checkpoint", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The files are sound, but not of a kind that this release reads.
    #[error("{}: {reason}", path.display())]
    Unsupported {
        /// The file or folder.
        path: PathBuf,
        /// What it is, and the remedy.
        reason: String,
    },
    /// A checkpoint is already there.
    #[error("{} already exists; remove it, or save somewhere else", .0.display())]
    Exists(PathBuf),
    /// Another attempt at the run has become the owner of its checkpoints.
    #[error("a newer run has taken over {}, so this one stops; to keep both, give each its own checkpoint.url", .0.display())]
    TakenOver(PathBuf),
    /// The caller asked for a tensor, region or budget that cannot be.
    #[error("{0}")]
    Request(String),
}

fn remedy(path: &Path, error: &std::io::Error) -> &'static str {
    match error.kind() {
        _ if path.starts_with("s3://") => {
            "; check the bucket, AWS_ENDPOINT_URL, AWS_REGION and the credentials"
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            "; free some space, and run the same command again"
        }
        _ => "",
    }
}

impl Error {
    /// Describes a failed `action` on `path`, for `map_err`.
    #[doc(hidden)]
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io {
            action,
            path: path.to_owned(),
            source,
        }
    }

    pub(crate) fn damaged(path: &Path, reason: impl Into<String>) -> Self {
        Self::Damaged {
            path: path.to_owned(),
            reason: reason.into(),
        }
    }

    pub(crate) fn unsupported(path: &Path, reason: impl Into<String>) -> Self {
        Self::Unsupported {
            path: path.to_owned(),
            reason: reason.into(),
        }
    }
}
