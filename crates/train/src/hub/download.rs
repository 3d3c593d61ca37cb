//! Fills the cache that Hugging Face's own libraries use.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;
use std::{env, fs, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, HFResult, RepoTypeModel};

use super::{HubName, Snapshot, Wanted};
use crate::run::{ByteProgress, say};
use crate::source::{CONFIG_FILE, GENERATION_FILE, parse_config};
use crate::{Error, Result, Tokenizer, text};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

enum Event {
    Size(u64),
    Bytes(u64),
    Done(HFResult<PathBuf>),
}

struct Reporter(Sender<Event>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let _ = self.0.send(match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                Event::Size(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => Event::Bytes(*bytes_completed),
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                Event::Bytes(files.iter().map(|file| file.bytes_completed).sum())
            }
            _ => return,
        });
    }
}

struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    /// As the user gave it, for messages.
    name: HubName,
    revision: String,
    is_offline: bool,
}

pub(super) fn snapshot(name: &HubName, wanted: Wanted) -> Result<Snapshot> {
    let client = HFClient::builder().retry_max_attempts(3).build_sync();
    let client = client.map_err(|error| {
        Error::Input(format!("cannot use the hub ({error}); check HF_ENDPOINT"))
    })?;
    let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
    let mut repository = Repository {
        client: client.model(&name.owner, &name.name),
        name: name.clone(),
        revision: name.revision.clone().unwrap_or_else(|| "main".into()),
        is_offline: env::var("HF_HUB_OFFLINE").is_ok_and(is_true),
    };
    // The first file fixes the commit, so that the others match it even if the branch moves on.
    let first = repository.require(if wanted != Wanted::Tokenizer {
        CONFIG_FILE
    } else {
        Tokenizer::FILE_NAMES[0]
    })?;
    let folder = first.parent().unwrap_or(&first).to_owned();
    repository.revision = folder
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    for file in Tokenizer::FILE_NAMES
        .into_iter()
        .filter(|_| wanted != Wanted::Config)
        .chain((wanted == Wanted::Model).then_some(GENERATION_FILE))
    {
        repository.find(file)?;
    }
    if wanted == Wanted::Model {
        repository.weights()?;
    }
    Ok(Snapshot {
        folder,
        pinned: HubName {
            revision: Some(repository.revision),
            ..name.clone()
        },
    })
}

impl Repository {
    fn weights(&mut self) -> Result<()> {
        if self.find(WEIGHTS)?.is_some() {
            return Ok(());
        }
        let Some(index) = self.find(INDEX)? else {
            return self.require(WEIGHTS).map(drop);
        };
        let index = parse_config(
            &text::read(&index, 256 << 20, "check the repository")?,
            INDEX,
        )?;
        let files = index["weight_map"]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(_, file)| file.as_str());
        // A name that leaves the folder is not fetched, and is refused when the index is read.
        let files: BTreeSet<_> = files
            .filter(|file| Path::new(file).file_name() == Some(file.as_ref()))
            .collect();
        files
            .into_iter()
            .try_for_each(|file| self.require(file).map(drop))
    }

    /// A file that the repository need not have.
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>> {
        let found = match self.get(file, true)? {
            Err(HFError::LocalEntryNotFound { .. }) if !self.is_offline => self.get(file, false)?,
            cached => cached,
        };
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(HFError::Request { source, .. }) if source.is_connect() => {
                say(&format!(
                    "warning: cannot reach the hub; using the cached files of {}",
                    self.name
                ));
                self.is_offline = true;
                Ok(None)
            }
            Err(error) => Err(self.explain(file, &error)),
        }
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        self.get(file, self.is_offline)?
            .map_err(|error| self.explain(file, &error))
    }

    /// On a thread of its own, because the client would wait for a silent server for ever.
    fn get(&self, file: &str, is_offline: bool) -> Result<HFResult<PathBuf>> {
        let (sender, events) = channel();
        let (client, revision, name) =
            (self.client.clone(), self.revision.clone(), file.to_owned());
        thread::spawn(move || {
            loop {
                let request = client
                    .download_file()
                    .filename(&name)
                    .revision(&revision)
                    .local_files_only(is_offline);
                match request.progress(Reporter(sender.clone())).send() {
                    // Another process is downloading the same file.
                    Err(HFError::CacheLockTimeout { .. })
                        if sender.send(Event::Bytes(0)).is_ok() => {}
                    result => break drop(sender.send(Event::Done(result))),
                }
            }
        });
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT")
            .ok()
            .and_then(|seconds| seconds.parse().ok())
            .unwrap_or(60);
        let (mut size, mut progress, status) = (0, None, format!("of {file} downloaded"));
        loop {
            match events.recv_timeout(Duration::from_secs(seconds)) {
                Ok(Event::Size(bytes)) => {
                    (size, progress) = (bytes, Some(ByteProgress::new(&status, bytes)))
                }
                Ok(Event::Bytes(bytes)) => {
                    progress.iter_mut().for_each(|progress| progress.set(bytes))
                }
                // The client keeps whatever answers its request for the contents, even a page about an error.
                Ok(Event::Done(Ok(path)))
                    if size > 0 && path.metadata().is_ok_and(|about| about.len() != size) =>
                {
                    let _ = path
                        .canonicalize()
                        .and_then(fs::remove_file)
                        .and(fs::remove_file(&path));
                    return Err(self.failure(file, "the server sent something else"));
                }
                Ok(Event::Done(result)) => return Ok(result),
                Err(_) => return Err(self.failure(file, &format!("nothing came for {seconds} s"))),
            }
        }
    }

    fn failure(&self, file: &str, cause: &str) -> Error {
        Error::Download(format!(
            "cannot download {file} of `{}`: {cause}; check the network and HF_ENDPOINT, and try again",
            self.name
        ))
    }

    fn explain(&self, file: &str, error: &HFError) -> Error {
        let name = &self.name;
        let problem = match error {
            HFError::LocalEntryNotFound { .. } => {
                format!(
                    "the hub's cache lacks its {file}; download it once, with a network and without HF_HUB_OFFLINE"
                )
            }
            HFError::EntryNotFound { .. } if file == WEIGHTS => {
                return Error::Input(format!(
                    "`{name}` has no safetensors weights; load it in transformers, and give the folder that \
                     save_pretrained writes"
                ));
            }
            HFError::EntryNotFound { .. }
            | HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. } => {
                format!("the hub has no {file} under that name; check the name and the revision")
            }
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                "the hub does not grant it; check the name, \
                and for a private or gated model accept its terms and set HF_TOKEN"
                    .into()
            }
            _ => {
                let causes =
                    std::iter::successors(Some(error as &dyn std::error::Error), |error| {
                        error.source()
                    });
                return self.failure(
                    file,
                    &causes.last().map(ToString::to_string).unwrap_or_default(),
                );
            }
        };
        Error::Input(format!(
            "`{name}` is neither a path that exists nor a preset, and {problem}"
        ))
    }
}
