//! A file system in memory that knows what has been synced, and can fail at any one of its operations.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use ashloom::store::Location;
use ashloom::store::storage::{Buffer, FileSystem, Kind, Sink, Source, Storage};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// One operation finds the disk full.
    Full,
    /// The process dies, and the system keeps all that it was given.
    Kill,
    /// Everything that was not synced is lost.
    PowerCut,
    /// The same, but the journal happened to have all names.
    PowerCutKeepingNames,
}

#[derive(Clone)]
enum Contents {
    File(Vec<u8>),
    Folder(BTreeMap<String, usize>),
}

struct Node {
    live: Contents,
    synced: Contents,
}

#[derive(Default)]
struct State {
    /// The root is the first.
    nodes: Vec<Node>,
    operations: usize,
    /// With the number of the operation that meets it.
    fault: Option<(Fault, usize)>,
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

impl SimulatedDisk {
    pub fn new(fault: Option<(Fault, usize)>) -> Self {
        let mut state = State {
            fault,
            ..State::default()
        };
        state.add(Contents::Folder(BTreeMap::new()));
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn at(&self, path: &str) -> Location {
        Location::new(Arc::new(self.clone()), path)
    }

    pub fn operations(&self) -> usize {
        self.0.lock().unwrap().operations
    }

    /// Loses whatever the fault loses, and works again.
    pub fn restart(&self) {
        let state = &mut *self.0.lock().unwrap();
        let fault = state.fault.take().map(|(fault, _)| fault);
        for node in &mut state.nodes {
            if matches!(
                (fault, &node.live),
                (Some(Fault::PowerCut), _) | (Some(Fault::PowerCutKeepingNames), Contents::File(_))
            ) {
                node.live = node.synced.clone();
            }
        }
    }

    fn operate(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.0.lock().unwrap();
        state.operations += 1;
        match state.fault {
            Some((Fault::Full, at)) if state.operations == at => Err(ErrorKind::StorageFull.into()),
            Some((fault, at)) if fault != Fault::Full && state.operations >= at => {
                Err(Error::other("the machine is gone"))
            }
            _ => Ok(state),
        }
    }
}

fn name_of(path: &Path) -> Result<String> {
    Ok(path
        .file_name()
        .ok_or(ErrorKind::AlreadyExists)?
        .to_str()
        .unwrap()
        .to_owned())
}

impl State {
    fn add(&mut self, empty: Contents) -> usize {
        self.nodes.push(Node {
            live: empty.clone(),
            synced: empty,
        });
        self.nodes.len() - 1
    }

    fn find(&mut self, path: &Path) -> Result<usize> {
        let Ok(name) = name_of(path) else {
            return Ok(0);
        };
        Ok(*self
            .folder(path.parent().unwrap())?
            .get(&name)
            .ok_or(ErrorKind::NotFound)?)
    }

    fn folder(&mut self, path: &Path) -> Result<&mut BTreeMap<String, usize>> {
        let node = self.find(path)?;
        if let Contents::Folder(names) = &mut self.nodes[node].live {
            Ok(names)
        } else {
            Err(ErrorKind::NotADirectory.into())
        }
    }

    fn create(&mut self, path: &Path, empty: Contents) -> Result<usize> {
        let name = name_of(path)?;
        let node = self.add(empty);
        let is_new = *self
            .folder(path.parent().unwrap())?
            .entry(name)
            .or_insert(node)
            == node;
        if is_new {
            Ok(node)
        } else {
            Err(ErrorKind::AlreadyExists.into())
        }
    }

    fn unlink(&mut self, path: &Path) -> Result<usize> {
        Ok(self
            .folder(path.parent().unwrap())?
            .remove(&name_of(path)?)
            .ok_or(ErrorKind::NotFound)?)
    }

    fn sync(&mut self, node: usize) {
        self.nodes[node].synced = self.nodes[node].live.clone();
    }
}

struct OpenFile(SimulatedDisk, usize);

struct Bytes(Vec<u8>);

impl Storage for SimulatedDisk {
    fn create(&self, path: &Path, _: u64) -> Result<Box<dyn Sink>> {
        Ok(Box::new(OpenFile(
            self.clone(),
            self.operate()?.create(path, Contents::File(Vec::new()))?,
        )))
    }
    fn open(&self, path: &Path) -> Result<Box<dyn Source>> {
        let mut state = self.operate()?;
        let node = state.find(path)?;
        if let Contents::File(bytes) = &state.nodes[node].live {
            Ok(Box::new(Bytes(bytes.clone())))
        } else {
            Err(ErrorKind::NotFound.into())
        }
    }
    fn list(&self, path: &Path) -> Result<Vec<String>> {
        Ok(self.operate()?.folder(path)?.keys().cloned().collect())
    }
    /// A folder goes one entry at a time, as a real one does.
    fn remove(&self, path: &Path) -> Result<()> {
        let within: Vec<_> = self
            .0
            .lock()
            .unwrap()
            .folder(path)
            .map(|names| names.keys().cloned().collect())
            .unwrap_or_default();
        within
            .iter()
            .try_for_each(|name| self.remove(&path.join(name)))?;
        self.operate()?.unlink(path).map(drop)
    }
    fn kind(&self) -> Kind<'_> {
        Kind::FileSystem(self)
    }
}

impl FileSystem for SimulatedDisk {
    fn create_folder(&self, path: &Path) -> Result<()> {
        self.operate()?
            .create(path, Contents::Folder(BTreeMap::new()))
            .map(drop)
    }
    fn sync_folder(&self, path: &Path) -> Result<()> {
        let mut state = self.operate()?;
        state.find(path).map(|node| state.sync(node))
    }
    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let mut state = self.operate()?;
        if state.folder(to).is_ok_and(|names| !names.is_empty()) {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        let node = state.unlink(from)?;
        state
            .folder(to.parent().unwrap())?
            .insert(name_of(to)?, node);
        Ok(())
    }
}

impl Sink for OpenFile {
    fn write_part(&self, _: usize, offset: u64, part: &Arc<Buffer>) -> Result<()> {
        let Contents::File(bytes) = &mut self.0.operate()?.nodes[self.1].live else {
            unreachable!()
        };
        bytes.resize(bytes.len().max(offset as usize + part.len()), 0);
        bytes[offset as usize..][..part.len()].copy_from_slice(part);
        Ok(())
    }
    fn finish(&self) -> Result<()> {
        self.0.operate().map(|mut state| state.sync(self.1))
    }
}

impl Source for Bytes {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }
    fn read_at(&self, offset: u64, buffer: &mut Buffer) -> Result<()> {
        let len = buffer.len();
        buffer.copy_from_slice(&self.0[offset as usize..][..len]);
        Ok(())
    }
}
