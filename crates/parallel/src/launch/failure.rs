//! The error of a launch.

use std::fmt;

use crate::error::Error;

/// The error of the rank that failed first. The others stopped because of it.
///
/// Where ranks are processes, each gets its own error, which on the others names that rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct RankFailure<E> {
    /// The rank that the error is from, or `None` if there was only one or none could start.
    pub rank: Option<usize>,
    /// Its error.
    pub error: E,
}

impl<E: From<Error>> RankFailure<E> {
    pub(crate) fn before_start(error: Error) -> Self {
        Self {
            rank: None,
            error: error.into(),
        }
    }
}

impl<E: fmt::Display> fmt::Display for RankFailure<E> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(rank) = self.rank {
            write!(f, "rank {rank}: ")?;
        }
        self.error.fmt(f)
    }
}

impl<E: fmt::Display + fmt::Debug> std::error::Error for RankFailure<E> {}
