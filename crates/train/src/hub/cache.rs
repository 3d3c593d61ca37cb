//! One repository's part of the cache that Hugging Face's libraries share.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG              a file's contents
//!                     snapshots/COMMIT/FILE   a link to those
//!                     refs/REVISION           the commit of a branch or a tag
//!                     .no_exist/COMMIT/FILE   an empty file, which says that the commit has no such file
//! .locks/models--OWNER--NAME/ETAG.lock        held while the contents are downloaded
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::client::FileInfo;
use super::name::{HubName, is_commit};
use super::settings;
use crate::progress::say;

/// What the cache knows of a file.
pub(super) enum Cached {
    At(PathBuf),
    /// The Hub has said that there is no such file.
    Absent,
    Unknown,
}

pub(super) struct Cache {
    folder: PathBuf,
    locks_folder: PathBuf,
}

impl Cache {
    pub(super) fn of(name: &HubName) -> Self {
        let root = settings::cache_folder();
        let repository = format!("models--{}--{}", name.owner, name.name);
        Self {
            folder: root.join(&repository),
            locks_folder: root.join(".locks").join(&repository),
        }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn look_up(&self, revision: &str, file: &str) -> Cached {
        let Some(commit) = self.commit_of(revision) else {
            return Cached::Unknown;
        };
        let path = self.snapshot_path(&commit, file);
        if path.is_file() {
            Cached::At(path)
        } else if self.absence_path(&commit, file).is_file() {
            Cached::Absent
        } else {
            Cached::Unknown
        }
    }

    /// Records that `revision` now means `commit`.
    pub(super) fn note_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        // A cache that is up to date may be read-only.
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let mut draft = self.draft()?;
        draft.write_all(commit.as_bytes())?;
        publish(draft, &self.folder.join("refs").join(revision))
    }

    /// Records that `commit` has no `file`. That only saves a later request, so a failure is no error.
    pub(super) fn note_absence(&self, commit: &str, file: &str) {
        let path = self.absence_path(commit, file);
        let _ = create_parent(&path).and_then(|()| File::create(path));
    }

    /// Waits until no other process downloads these contents, and keeps others waiting while the result lives.
    pub(super) fn lock(&self, file: &str, info: &FileInfo) -> io::Result<File> {
        let path = self.locks_folder.join(format!("{}.lock", info.etag));
        create_parent(&path)?;
        let lock = File::create(path)?;
        // On a file system without locks each process downloads for itself, which is safe: drafts have unique names.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            say(&format!("waiting for another download of {file}"));
            lock.lock()?;
        }
        Ok(lock)
    }

    pub(super) fn has_contents(&self, info: &FileInfo) -> bool {
        self.blob_path(info).is_file()
    }

    /// An empty file to write contents to, which is deleted unless it is kept.
    pub(super) fn draft(&self) -> io::Result<NamedTempFile> {
        let folder = self.folder.join("blobs");
        fs::create_dir_all(&folder)?;
        // The usual temporary file is private to its owner, but a cache may be shared.
        let create = |path: &Path| File::create_new(path);
        tempfile::Builder::new()
            .suffix(".incomplete")
            .make_in(folder, create)
    }

    pub(super) fn keep_contents(&self, draft: NamedTempFile, info: &FileInfo) -> io::Result<()> {
        publish(draft, &self.blob_path(info))
    }

    /// Makes contents that the cache has appear as `file` of their commit, and returns that path.
    pub(super) fn link(&self, file: &str, info: &FileInfo) -> io::Result<PathBuf> {
        let path = self.snapshot_path(&info.commit, file);
        create_parent(&path)?;

        // A relative link survives a move of the cache.
        #[cfg(unix)]
        let linked = {
            let levels_up = "../".repeat(1 + file.split('/').count());
            std::os::unix::fs::symlink(format!("{levels_up}blobs/{}", info.etag), &path)
        };
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.blob_path(info), &path);

        match linked {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(path),
        }
    }

    fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    fn blob_path(&self, info: &FileInfo) -> PathBuf {
        self.folder.join("blobs").join(&info.etag)
    }

    fn snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn absence_path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }
}

/// Gives a draft its name once it is on the disk, so that a power cut leaves no short file under that name.
fn publish(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    create_parent(path)?;
    draft.persist(path)?;
    Ok(())
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
