//! S3 and compatible stores, through the `object_store` crate, which signs and retries requests.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{
    GetOptions, MultipartId, ObjectStore as _, ObjectStoreExt, PutMode, PutPayload, RetryConfig,
};
use tokio::runtime::Runtime;

use super::{Buffer, Kind, ObjectStore, Sink, Source, Storage};

/// S3's own limit.
const LEAST_PART: usize = 5 << 20;

#[derive(Clone)]
pub(crate) struct S3 {
    bucket: String,
    /// One that soon gives up, and one that waits out an outage once the store has been seen to exist.
    clients: [AmazonS3; 2],
    has_answered: Arc<AtomicBool>,
    runtime: Arc<Runtime>,
}

fn convert(error: object_store::Error) -> Error {
    let kind = match error {
        object_store::Error::NotFound { .. } => ErrorKind::NotFound,
        object_store::Error::AlreadyExists { .. } => ErrorKind::AlreadyExists,
        _ => ErrorKind::Other,
    };
    Error::new(kind, error)
}

fn key_of(path: &Path) -> Result<Key> {
    let parts: Vec<_> = path.iter().map(|part| part.to_string_lossy()).collect();
    Key::parse(parts.join("/")).map_err(Error::other)
}

impl S3 {
    /// `settings` have the names of the `AWS_` variables, in lower case, and override them.
    pub(crate) fn connect(bucket: &str, settings: &[(&str, &str)]) -> Result<Self> {
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
        for (name, value) in settings {
            builder = builder.with_config(name.parse().map_err(convert)?, *value);
        }
        // Whoever writes an http:// endpoint means it.
        let endpoints = ["aws_endpoint", "aws_endpoint_url_s3"]
            .into_iter()
            .filter_map(|name| builder.get_config_value(&name.parse().ok()?));
        if endpoints
            .into_iter()
            .any(|endpoint| endpoint.starts_with("http://"))
        {
            builder = builder.with_allow_http(true);
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("s3")
            .enable_all()
            .build()?;
        let client = |max_retries, seconds| {
            let retry = RetryConfig {
                max_retries,
                retry_timeout: Duration::from_secs(seconds),
                ..RetryConfig::default()
            };
            builder.clone().with_retry(retry).build().map_err(convert)
        };
        Ok(Self {
            bucket: bucket.to_owned(),
            clients: [client(4, 10)?, client(100, 60)?],
            has_answered: Arc::default(),
            runtime: runtime.into(),
        })
    }

    fn client(&self) -> &AmazonS3 {
        &self.clients[usize::from(self.has_answered.load(Relaxed))]
    }

    fn run<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        let result = self.runtime.block_on(request).map_err(convert);
        self.has_answered.fetch_or(
            result
                .as_ref()
                .err()
                .is_none_or(|error| error.kind() != ErrorKind::Other),
            Relaxed,
        );
        result
    }
}

impl Storage for S3 {
    fn describe(&self, path: &Path) -> PathBuf {
        Path::new(&format!("s3://{}", self.bucket)).join(path)
    }

    fn create(&self, path: &Path, len: u64) -> Result<Box<dyn Sink>> {
        let key = key_of(path)?;
        let id = (len > LEAST_PART as u64)
            .then(|| self.run(self.client().create_multipart(&key)))
            .transpose()?;
        Ok(Box::new(Upload {
            store: self.clone(),
            key,
            len,
            id,
            parts: Mutex::default(),
            is_complete: AtomicBool::new(false),
        }))
    }

    fn open(&self, path: &Path) -> Result<Box<dyn Source>> {
        let key = key_of(path)?;
        Ok(Box::new(Download {
            len: self.run(self.client().head(&key))?.size,
            store: self.clone(),
            key,
        }))
    }

    fn list(&self, path: &Path) -> Result<Vec<String>> {
        let found = self.run(self.client().list_with_delimiter(Some(&key_of(path)?)))?;
        let keys = found
            .objects
            .iter()
            .map(|object| &object.location)
            .chain(&found.common_prefixes);
        Ok(keys
            .filter_map(|key| key.filename().map(str::to_owned))
            .collect())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let key = key_of(path)?;
        let within: Vec<_> = self.run(
            self.client()
                .list(Some(&key))
                .map_ok(|object| object.location)
                .try_collect(),
        )?;
        let keys = if within.is_empty() { vec![key] } else { within };
        keys.iter()
            .try_for_each(|key| self.run(self.client().delete(key)))
    }

    fn kind(&self) -> Kind<'_> {
        Kind::ObjectStore(self)
    }
}

impl ObjectStore for S3 {
    fn least_part(&self) -> usize {
        LEAST_PART
    }

    fn put_new(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.run(self.client().put_opts(
            &key_of(path)?,
            bytes.to_vec().into(),
            PutMode::Create.into(),
        ))
        .map(drop)
    }

    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.run(self.client().copy(&key_of(from)?, &key_of(to)?))
    }
}

struct Upload {
    store: S3,
    key: Key,
    len: u64,
    /// `None` for an object of one part, which is put in one request.
    id: Option<MultipartId>,
    parts: Mutex<BTreeMap<usize, PartId>>,
    is_complete: AtomicBool,
}

struct SharedPart(Arc<Buffer>);

impl AsRef<[u8]> for SharedPart {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Sink for Upload {
    fn write_part(&self, index: usize, _: u64, part: &Arc<Buffer>) -> Result<()> {
        let (store, payload) = (
            &self.store,
            PutPayload::from(Bytes::from_owner(SharedPart(part.clone()))),
        );
        let Some(id) = &self.id else {
            return store.run(store.client().put(&self.key, payload)).map(drop);
        };
        let part = store.run(store.client().put_part(&self.key, id, index, payload))?;
        self.parts
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(index, part);
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let (store, Some(id)) = (&self.store, &self.id) else {
            return Ok(());
        };
        let parts = self
            .parts
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .values()
            .cloned()
            .collect();
        // If the first reply was lost, the retry finds the upload gone and the object there.
        let is_there = || {
            store
                .run(store.client().head(&self.key))
                .is_ok_and(|object| object.size == self.len)
        };
        match store.run(store.client().complete_multipart(&self.key, id, parts)) {
            Err(error) if !is_there() => return Err(error),
            _ => self.is_complete.store(true, Relaxed),
        }
        Ok(())
    }
}

impl Drop for Upload {
    /// The parts of an abandoned upload are invisible but cost money, so one quick try is made to remove them.
    fn drop(&mut self) {
        if let Some(id) = self.id.as_ref().filter(|_| !self.is_complete.load(Relaxed)) {
            let abort = async {
                tokio::time::timeout(
                    Duration::from_secs(2),
                    self.store.client().abort_multipart(&self.key, id),
                )
                .await
            };
            let _ = self.store.runtime.block_on(abort);
        }
    }
}

struct Download {
    store: S3,
    key: Key,
    len: u64,
}

impl Source for Download {
    fn size(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut Buffer) -> Result<()> {
        let options = GetOptions::new().with_range(Some(offset..offset + buffer.len() as u64));
        let mut rest: &mut [u8] = buffer;
        // Copied as it arrives, so that the range is not in memory twice.
        self.store.run(async {
            let mut body = self
                .store
                .client()
                .get_opts(&self.key, options)
                .await?
                .into_stream();
            while let Some(bytes) = body.try_next().await? {
                let (now, later) = std::mem::take(&mut rest)
                    .split_at_mut_checked(bytes.len())
                    .unwrap_or_default();
                now.copy_from_slice(&bytes[..now.len()]);
                rest = later;
            }
            Ok(())
        })?;
        if rest.is_empty() {
            Ok(())
        } else {
            Err(ErrorKind::UnexpectedEof.into())
        }
    }
}
