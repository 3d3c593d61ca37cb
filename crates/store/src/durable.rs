//! The small durable operations on a [`Location`].
//!
//! *Durable* means that the change survives a power cut once the call returns. On a file system
//! that takes a sync of the file, for its contents, and a sync of its folder, for its name. A file
//! appears atomically by being renamed into place or, in an object store, by a single put.

use std::io::ErrorKind;

use crate::storage::{Kind, ObjectStore};
use crate::stream::{Buffers, ReadAhead, WriteBehind};
use crate::{Budget, Error, Location, Result};

/// How often a conditional put is tried before its error is reported.
const PUT_ATTEMPTS: usize = 3;

impl Location {
    /// Reads a small file. One of more than `limit` bytes counts as damaged.
    pub fn read(&self, limit: u64) -> Result<Vec<u8>> {
        let mut file = ReadAhead::open(self.clone(), &Buffers::new(Budget::LEAST))?;
        if file.len() > limit {
            let len = file.len();
            let reason = format!("it has {len} bytes, and at most {limit} are expected");
            return Err(Error::damaged(&self.describe(), reason));
        }
        let mut bytes = vec![0; file.len() as usize];
        file.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Writes a small file, so that a crash at any instant leaves either the old contents or the new.
    #[doc(hidden)]
    pub fn replace(&self, bytes: &[u8]) -> Result<()> {
        if self.is_in_object_store() {
            return self.write_new(bytes);
        }
        let temporary = self.with_path(self.path().with_added_extension("tmp"));
        temporary.remove()?;
        temporary.write_new(bytes)?;
        temporary.rename(self)
    }

    /// Creates this folder and its parents, durably. An object store has no folders to create.
    #[doc(hidden)]
    pub fn create_folder(&self) -> Result<()> {
        let Some(system) = self.file_system() else {
            return Ok(());
        };
        let mut created = system.create_folder(self.path());
        let lacks_parent = matches!(&created, Err(error) if error.kind() == ErrorKind::NotFound);
        if lacks_parent && self.parent() != *self {
            self.parent().create_folder()?;
            created = system.create_folder(self.path());
        }
        match created {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(self.failed("create")(error))
            }
            _ => self.parent().sync_folder(),
        }
    }

    /// Renames this file or folder within its file system, durably.
    #[doc(hidden)]
    pub fn rename(&self, to: &Self) -> Result<()> {
        let system = self.file_system().ok_or_else(|| {
            Error::Request(format!("{self} is in an object store, which cannot rename"))
        })?;
        system
            .rename(self.path(), to.path())
            .map_err(self.failed("rename"))?;
        to.parent().sync_folder()?;
        if self.parent() != to.parent() {
            self.parent().sync_folder()?;
        }
        Ok(())
    }

    /// Makes a small file appear whole, unless it exists. The files that were written beside it
    /// become durable first.
    pub(crate) fn commit(&self, bytes: &[u8]) -> Result<()> {
        if let Kind::ObjectStore(store) = self.storage().kind() {
            return self.commit_object(store, bytes);
        }
        if self.is_file()? {
            return Err(Error::Exists(self.describe()));
        }
        self.parent().sync_folder()?;
        self.replace(bytes)
    }

    fn commit_object(&self, store: &dyn ObjectStore, bytes: &[u8]) -> Result<()> {
        let mut attempts = 0;
        loop {
            let Err(error) = store.put_new(self.path(), bytes) else {
                return Ok(());
            };
            // The put may have happened and only its reply been lost.
            if self.is_file()? {
                let is_ours = self.read(u64::MAX)? == bytes;
                return if is_ours {
                    Ok(())
                } else {
                    Err(Error::Exists(self.describe()))
                };
            }
            attempts += 1;
            if attempts == PUT_ATTEMPTS {
                return Err(self.failed("write")(error));
            }
        }
    }

    pub(crate) fn write_new(&self, bytes: &[u8]) -> Result<()> {
        let budget = Budget::least_for(self);
        let mut file = WriteBehind::create(self.clone(), bytes.len() as u64, budget)?;
        file.write(bytes)?;
        file.finish()?;
        Ok(())
    }

    fn sync_folder(&self) -> Result<()> {
        match self.file_system() {
            Some(system) => system.sync_folder(self.path()).map_err(self.failed("sync")),
            None => Ok(()),
        }
    }
}
