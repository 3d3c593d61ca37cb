//! Models and tokenizers by their names on the Hugging Face Hub.

#[cfg(feature = "hub")]
mod download;

use std::fmt;
use std::path::{Path, PathBuf};

use crate::Result;

/// `owner/name`, perhaps with `@revision`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HubName {
    owner: String,
    name: String,
    revision: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Config,
    Tokenizer,
    Model,
}

/// The files of one commit, in the cache.
pub(crate) struct Snapshot {
    pub folder: PathBuf,
    /// With the commit as its revision.
    pub pinned: HubName,
}

impl HubName {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = text
            .split_once('@')
            .map_or((text, None), |(name, revision)| (name, Some(revision)));
        let (owner, name) = repository.split_once('/')?;
        let is_plain = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ([owner, name]
            .into_iter()
            .chain(revision.iter().flat_map(|revision| revision.split('/')))
            .all(is_plain))
        .then(|| Self {
            owner: owner.into(),
            name: name.into(),
            revision: revision.map(Into::into),
        })
    }

    /// The name in `text`, unless that looks more like a path: a mistyped `runs/frist` is not for the hub to hear of.
    pub(crate) fn unless_local(text: &str) -> Option<Self> {
        let is_local = |name: &Self| {
            name.revision.is_none()
                && (Path::new(&name.owner).is_dir() || name.name.to_lowercase().ends_with(".json"))
        };
        Self::parse(text).filter(|name| !Path::new(text).exists() && !is_local(name))
    }

    /// Whether `text` may stand for this commit: it names the same repository, and no other commit.
    pub(crate) fn is_meant_by(&self, text: &str) -> bool {
        Self::unless_local(text).is_some_and(|other| {
            let is_commit = other
                .revision
                .as_ref()
                .is_some_and(|revision| revision.len() == 40);
            (&other.owner, &other.name) == (&self.owner, &self.name)
                && (!is_commit || other.revision == self.revision)
        })
    }

    #[cfg(feature = "hub")]
    pub(crate) fn fetch(&self, wanted: Wanted) -> Result<Snapshot> {
        download::snapshot(self, wanted)
    }

    #[cfg(not(feature = "hub"))]
    pub(crate) fn fetch(&self, _: Wanted) -> Result<Snapshot> {
        Err(crate::Error::Input(format!(
            "`{self}` is no path that exists, and this build cannot download; enable the `hub` feature, or give a folder"
        )))
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.revision
            .iter()
            .try_for_each(|revision| write!(f, "@{revision}"))
    }
}
