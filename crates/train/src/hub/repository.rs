//! Single files of one repository, from the cache or the network.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use super::cache::{Cache, Cached};
use super::client::{Client, Failure, FileInfo};
use super::name::{HubName, is_commit};
use super::settings;
use crate::progress::{ByteProgress, say};
use crate::{Error, Result};

pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
/// The most that a silent Hub is waited for when the cache can answer instead.
const TIMEOUT_WITH_CACHE: Duration = Duration::from_secs(10);
const BUFFER_BYTES: usize = 1 << 20;

pub(super) struct Repository {
    /// The name as the user gave it, for messages.
    name: HubName,
    /// The branch, tag or commit whose files are fetched.
    pub revision: String,
    cache: Cache,
    /// `None` if only the cache is used, by the user's choice or because the Hub cannot be reached.
    client: Option<Client>,
    /// Whether the first file was in the cache already, so that an earlier download can be used.
    was_cached: bool,
}

impl Repository {
    pub(super) fn open(name: &HubName) -> Result<Self> {
        let client = (!settings::is_offline()).then(|| Client::new(name));
        let client = client.transpose().map_err(|cause| {
            Error::Input(format!(
                "cannot use the hub ({cause}); check HF_ENDPOINT, or set HF_HUB_OFFLINE=1"
            ))
        })?;
        Ok(Self {
            name: name.clone(),
            revision: name.revision.clone().unwrap_or_else(|| "main".into()),
            cache: Cache::of(name),
            client,
            was_cached: false,
        })
    }

    /// The path of the first file that is wanted. The Hub is asked about a branch, which may have moved.
    pub(super) fn require_first(&mut self, file: &str) -> Result<PathBuf> {
        self.was_cached = matches!(self.cache.look_up(&self.revision, file), Cached::At(_));
        if is_commit(&self.revision) {
            return self.require(file);
        }
        let found = self.ask_hub(file)?;
        self.path_or_error(file, found)
    }

    /// The path of a file that the repository need not have.
    pub(super) fn find(&mut self, file: &str) -> Result<Option<PathBuf>> {
        match self.ask_cache_then_hub(file)? {
            Cached::At(path) => Ok(Some(path)),
            Cached::Absent | Cached::Unknown => Ok(None),
        }
    }

    /// The path of a file that the repository must have.
    pub(super) fn require(&mut self, file: &str) -> Result<PathBuf> {
        let found = self.ask_cache_then_hub(file)?;
        self.path_or_error(file, found)
    }

    fn ask_cache_then_hub(&mut self, file: &str) -> Result<Cached> {
        match self.cache.look_up(&self.revision, file) {
            Cached::Unknown => self.ask_hub(file),
            known => Ok(known),
        }
    }

    /// Brings the cache up to date about a file, and returns what it then knows.
    ///
    /// The cache does as it is for a model that was downloaded before, whatever keeps the Hub from
    /// answering: no network, dropped packets, an expired token or a rate limit.
    fn ask_hub(&mut self, file: &str) -> Result<Cached> {
        let Some(client) = &self.client else {
            return Ok(self.cache.look_up(&self.revision, file));
        };
        let mut timeout = settings::timeout();
        if self.was_cached {
            timeout = timeout.min(TIMEOUT_WITH_CACHE);
        }

        match client.describe(&self.revision, file, timeout) {
            Ok(info) => self.add_to_cache(client, file, &info).map(Cached::At),
            Err(Failure::NotFound { lacking_commit }) => {
                if let Some(commit) = lacking_commit {
                    self.cache.note_absence(&commit, file);
                }
                Ok(Cached::Absent)
            }
            Err(failure) if self.was_cached => {
                say(&format!(
                    "warning: cannot reach the hub ({}); using the cached files of {}",
                    failure.cause(),
                    self.name
                ));
                self.client = None;
                Ok(self.cache.look_up(&self.revision, file))
            }
            Err(Failure::Denied(_)) => Err(self.refusal(
                "the hub does not grant it; check the name, and for a private or gated model \
                 accept its terms and set HF_TOKEN",
            )),
            Err(failure) => Err(self.download_error(file, &failure)),
        }
    }

    fn add_to_cache(&self, client: &Client, file: &str, info: &FileInfo) -> Result<PathBuf> {
        let unwritable = |error| self.cache_error(&error);
        let path = if let Cached::At(path) = self.cache.look_up(&info.commit, file) {
            path
        } else {
            let _lock = self.cache.lock(file, info).map_err(unwritable)?;
            if !self.cache.has_contents(info) {
                self.download(client, file, info)?;
            }
            self.cache.link(file, info).map_err(unwritable)?
        };
        let noted = self.cache.note_commit(&self.revision, &info.commit);
        noted.map_err(unwritable)?;
        Ok(path)
    }

    fn download(&self, client: &Client, file: &str, info: &FileInfo) -> Result<()> {
        let unwritable = |error| self.cache_error(&error);
        let mut draft = self.cache.draft().map_err(unwritable)?;
        let mut progress = ByteProgress::new(&format!("of {file} downloaded"), info.size);
        let mut download = client.download(file, info);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let outcome = download.read(&mut buffer);
            let len = outcome.map_err(|failure| self.download_error(file, &failure))?;
            if len == 0 {
                return self.cache.keep_contents(draft, info).map_err(unwritable);
            }
            draft.write_all(&buffer[..len]).map_err(unwritable)?;
            progress.add(len);
        }
    }

    fn path_or_error(&self, file: &str, found: Cached) -> Result<PathBuf> {
        match found {
            Cached::At(path) => Ok(path),
            Cached::Absent if file == WEIGHTS_FILE => Err(Error::Input(format!(
                "`{}` has no safetensors weights; load it in transformers, and give the folder \
                 that save_pretrained writes",
                self.name
            ))),
            Cached::Absent => Err(self.refusal(&format!(
                "the hub has no {file} under that name; check the name and the revision"
            ))),
            Cached::Unknown => Err(self.refusal(&format!(
                "the hub's cache lacks its {file}; download it once, with a network and without \
                 HF_HUB_OFFLINE"
            ))),
        }
    }

    /// The error for a name that leads to no model.
    fn refusal(&self, problem: &str) -> Error {
        Error::Input(format!(
            "`{}` is neither a path that exists nor a preset, and {problem}",
            self.name
        ))
    }

    /// The error for a download that failed through no fault of the user.
    fn download_error(&self, file: &str, failure: &Failure) -> Error {
        Error::Download(format!(
            "cannot download {file} of `{}`: {}; check the network and HF_ENDPOINT, and try again",
            self.name,
            failure.cause()
        ))
    }

    fn cache_error(&self, error: &io::Error) -> Error {
        Error::Download(format!(
            "cannot write to the hub's cache, {}: {error}; make room there, or set HF_HUB_CACHE to \
             another folder",
            self.cache.folder().display()
        ))
    }
}
