//! The name of a repository on the Hub, and how it is told from a relative path.

use std::fmt;
use std::path::Path;

use crate::step_name::StepName;

/// The length of a commit's hash in hexadecimal.
const COMMIT_HASH_LEN: usize = 40;

/// `owner/name`, perhaps with `@revision`: a branch, a tag or a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HubName {
    pub(super) owner: String,
    pub(super) name: String,
    pub(super) revision: Option<String>,
}

impl HubName {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = match text.split_once('@') {
            Some((repository, revision)) => (repository, Some(revision)),
            None => (text, None),
        };
        let (owner, name) = repository.split_once('/')?;

        // A revision may have slashes, as `refs/pr/1` does.
        let is_valid_revision = revision.is_none_or(|text| text.split('/').all(is_valid_part));
        if !(is_valid_part(owner) && is_valid_part(name) && is_valid_revision) {
            return None;
        }
        Some(Self {
            owner: owner.into(),
            name: name.into(),
            revision: revision.map(Into::into),
        })
    }

    /// The name in `text`, unless `text` looks more like a path. A mistyped `runs/frist` must not
    /// be sent to the Hub.
    pub(crate) fn unless_local(text: &str) -> Option<Self> {
        let parsed = Self::parse(text)?;
        if Path::new(text).exists() {
            return None;
        }

        // A revision shows that the user means the Hub, unless it may name a step of a run.
        if parsed.revision.is_none() || StepName::split(text).is_some() {
            let starts_in_a_folder = Path::new(&parsed.owner).is_dir();
            let is_json_file = parsed.name.to_lowercase().ends_with(".json");
            if starts_in_a_folder || is_json_file {
                return None;
            }
        }
        Some(parsed)
    }

    /// Whether `text` may stand for this commit: it names the same repository, and no other commit.
    pub(crate) fn is_meant_by(&self, text: &str) -> bool {
        let Some(other) = Self::unless_local(text) else {
            return false;
        };
        if other.owner != self.owner || other.name != self.name {
            return false;
        }
        match &other.revision {
            Some(commit) if is_commit(commit) => other.revision == self.revision,
            // A branch or a tag may have pointed at this commit once.
            _ => true,
        }
    }
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == COMMIT_HASH_LEN && revision.chars().all(|c| c.is_ascii_hexdigit())
}

/// Whether `part` can be an owner, a name or a piece of a revision. It is then a plain file name too.
pub(super) fn is_valid_part(part: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    part.starts_with(|first: char| first.is_ascii_alphanumeric()) && part.chars().all(is_allowed)
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        if let Some(revision) = &self.revision {
            write!(f, "@{revision}")?;
        }
        Ok(())
    }
}
