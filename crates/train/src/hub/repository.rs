//! Single files of one repository, from the cache or the network.
//!
//! The Hub's client would wait for a silent server for ever. Each download therefore runs on a
//! thread of its own and reports over a channel, and the caller gives up when the reports stop.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{env, fs, io, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, HFResult, RepoTypeModel};

use super::name::HubName;
use crate::progress::{ByteProgress, say};
use crate::{Error, Result};

pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
const DEFAULT_TIMEOUT_SECONDS: u64 = 60;
/// The most that a silent Hub is waited for when the cache can answer instead.
const TIMEOUT_WITH_CACHE_SECONDS: u64 = 10;

pub(super) struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    /// The name as the user gave it, for messages.
    name: HubName,
    /// The branch, tag or commit whose files are fetched.
    pub revision: String,
    /// Whether only the cache is used, by the user's choice or because the Hub cannot be reached.
    is_offline: bool,
    /// Whether the first file was in the cache already, so that an earlier download can be used.
    was_cached: bool,
    /// Whether the last download got as far as a transfer, which shows that the file exists.
    has_begun: Cell<bool>,
}

impl Repository {
    pub(super) fn open(name: &HubName) -> Result<Self> {
        let client = HFClient::builder()
            .retry_max_attempts(3)
            .build_sync()
            .map_err(|error| {
                Error::Input(format!("cannot use the hub ({error}); check HF_ENDPOINT"))
            })?;
        Ok(Self {
            client: client.model(&name.owner, &name.name),
            name: name.clone(),
            revision: name.revision.clone().unwrap_or_else(|| "main".into()),
            is_offline: is_offline_by_choice(),
            was_cached: false,
            has_begun: Cell::new(false),
        })
    }

    /// The path of the first file that is wanted. The Hub is asked, since a branch may have moved.
    pub(super) fn require_first(&mut self, file: &str) -> Result<PathBuf> {
        let Ok(cached) = self.download(file, true)? else {
            return self.require(file);
        };
        self.was_cached = true;
        match self.ask_hub(file)? {
            Some(found) => found.map_err(|error| self.explain(file, &error)),
            None => Ok(cached),
        }
    }

    /// The path of a file that the repository need not have. The cache is asked first.
    pub(super) fn find(&mut self, file: &str) -> Result<Option<PathBuf>> {
        let mut found = self.download(file, true)?;
        if matches!(found, Err(HFError::LocalEntryNotFound { .. }))
            && let Some(answer) = self.ask_hub(file)?
        {
            found = answer;
        }

        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.explain(file, &error)),
        }
    }

    /// The Hub's answer about a file, or `None` if the cache must do.
    ///
    /// The cache does for a model that was downloaded before, whatever keeps the Hub from answering:
    /// no network, dropped packets, an expired token or a rate limit.
    fn ask_hub(&mut self, file: &str) -> Result<Option<HFResult<PathBuf>>> {
        if self.is_offline {
            return Ok(None);
        }
        let cause = match self.download(file, false) {
            Ok(answer @ (Ok(_) | Err(HFError::EntryNotFound { .. }))) => return Ok(Some(answer)),
            answer if !self.was_cached || self.has_begun.get() => return answer.map(Some),
            Ok(Err(error)) => root_cause(&error),
            Err(_) => "it does not answer".to_owned(),
        };
        say(&format!(
            "warning: cannot reach the hub ({cause}); using the cached files of {}",
            self.name
        ));
        self.is_offline = true;
        Ok(None)
    }

    /// The path of a file that the repository must have.
    pub(super) fn require(&self, file: &str) -> Result<PathBuf> {
        let found = self.download(file, self.is_offline)?;
        found.map_err(|error| self.explain(file, &error))
    }

    /// Gets a file and shows the progress. The outer error is a transfer that stalled or brought
    /// the wrong bytes; the inner result is the client's own answer.
    fn download(&self, file: &str, cache_only: bool) -> Result<HFResult<PathBuf>> {
        let events = self.start_download(file, cache_only);
        self.has_begun.set(false);
        let mut timeout = timeout_seconds();
        if self.was_cached {
            timeout = timeout.min(TIMEOUT_WITH_CACHE_SECONDS);
        }
        let status = format!("of {file} downloaded");

        let mut expected_bytes = 0;
        let mut progress = None;
        let result = loop {
            let Ok(event) = events.recv_timeout(Duration::from_secs(timeout)) else {
                return Err(self.failure(file, &format!("nothing came for {timeout} s")));
            };
            match event {
                Event::Started { total_bytes } => {
                    self.has_begun.set(true);
                    timeout = timeout_seconds();
                    expected_bytes = total_bytes;
                    progress = Some(ByteProgress::new(&status, total_bytes));
                }
                Event::Progress { bytes } => {
                    if let Some(progress) = &mut progress {
                        progress.set(bytes);
                    }
                }
                Event::Finished(result) => break result,
            }
        };

        // The client caches whatever answers its request, even a page about an error.
        if let Ok(path) = &result
            && expected_bytes > 0
            && let Ok(metadata) = path.metadata()
            && metadata.len() != expected_bytes
        {
            remove_from_cache(path);
            return Err(self.failure(file, "the server sent something else"));
        }
        Ok(result)
    }

    fn start_download(&self, file: &str, cache_only: bool) -> Receiver<Event> {
        let (sender, events) = channel();
        let client = self.client.clone();
        let revision = self.revision.clone();
        let file = file.to_owned();

        thread::spawn(move || {
            loop {
                let result = client
                    .download_file()
                    .filename(&file)
                    .revision(&revision)
                    .local_files_only(cache_only)
                    .progress(Reporter(sender.clone()))
                    .send();

                // Another process is downloading the same file. Send a sign of life, and try again
                // for as long as the caller listens.
                let is_locked = matches!(result, Err(HFError::CacheLockTimeout { .. }));
                if is_locked && sender.send(Event::Progress { bytes: 0 }).is_ok() {
                    continue;
                }
                let _ = sender.send(Event::Finished(result));
                break;
            }
        });
        events
    }

    /// The error for a download that failed through no fault of the user.
    fn failure(&self, file: &str, cause: &str) -> Error {
        Error::Download(format!(
            "cannot download {file} of `{}`: {cause}; check the network and HF_ENDPOINT, and try \
             again",
            self.name
        ))
    }

    /// Turns the client's error into a message that says what to do.
    fn explain(&self, file: &str, error: &HFError) -> Error {
        let name = &self.name;
        let problem = match error {
            HFError::LocalEntryNotFound { .. } => format!(
                "the hub's cache lacks its {file}; download it once, with a network and without \
                 HF_HUB_OFFLINE"
            ),
            HFError::EntryNotFound { .. } if file == WEIGHTS_FILE => {
                return Error::Input(format!(
                    "`{name}` has no safetensors weights; load it in transformers, and give the \
                     folder that save_pretrained writes"
                ));
            }
            HFError::EntryNotFound { .. }
            | HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. } => {
                format!("the hub has no {file} under that name; check the name and the revision")
            }
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => String::from(
                "the hub does not grant it; check the name, and for a private or gated model \
                 accept its terms and set HF_TOKEN",
            ),
            HFError::Io(error) if error.kind() == io::ErrorKind::Unsupported => {
                return Error::Input(format!(
                    "cannot download `{name}`: the hub's cache is on a file system without locks \
                     ({error}); set HF_HUB_CACHE to a folder on another, such as a local disk"
                ));
            }
            _ => return self.failure(file, &root_cause(error)),
        };
        Error::Input(format!(
            "`{name}` is neither a path that exists nor a preset, and {problem}"
        ))
    }
}

/// What the downloading thread tells the caller.
enum Event {
    Started { total_bytes: u64 },
    Progress { bytes: u64 },
    Finished(HFResult<PathBuf>),
}

/// Passes the client's progress on as [`Event`]s.
struct Reporter(Sender<Event>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        let event = match event {
            DownloadEvent::Start { total_bytes, .. } => Event::Started {
                total_bytes: *total_bytes,
            },
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => Event::Progress {
                bytes: *bytes_completed,
            },
            DownloadEvent::Progress { files } => Event::Progress {
                bytes: files.iter().map(|file| file.bytes_completed).sum(),
            },
            _ => return,
        };
        let _ = self.0.send(event);
    }
}

fn is_offline_by_choice() -> bool {
    let value = env::var("HF_HUB_OFFLINE").unwrap_or_default();
    matches!(value.to_lowercase().as_str(), "1" | "on" | "yes" | "true")
}

/// How long a download may go without any progress.
fn timeout_seconds() -> u64 {
    let value = env::var("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_default();
    value.parse().unwrap_or(DEFAULT_TIMEOUT_SECONDS)
}

/// A file in a snapshot is a link to a blob, and both must go.
fn remove_from_cache(path: &Path) {
    if let Ok(blob) = path.canonicalize() {
        let _ = fs::remove_file(blob);
    }
    let _ = fs::remove_file(path);
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
