//! S3 and compatible stores, through the `object_store` crate, which signs and retries requests.
//!
//! That crate is asynchronous, so each call here blocks on a small Tokio runtime. A file of more
//! than one part is a multipart upload, which appears whole when it is completed.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{
    ClientConfigKey, GetOptions, MultipartId, ObjectStore as _, ObjectStoreExt, PutMode,
    PutPayload, RetryConfig,
};
use tokio::runtime::Runtime;

use super::aws_profile;
use super::buffer::Buffer;
use super::interface::{Kind, ObjectStore, Sink, Source, Storage};

/// S3's own limit.
const LEAST_PART: usize = 5 << 20;
/// The store copies a whole shard of gigabytes within one request.
const COPY_TIMEOUT: &str = "30m";

#[derive(Clone)]
pub(crate) struct S3 {
    bucket: String,
    /// Soon gives up, so that a wrong endpoint is reported quickly.
    impatient_client: AmazonS3,
    /// Waits out an outage. It is used once the store has answered a request.
    patient_client: AmazonS3,
    /// Lets a request take up to [`COPY_TIMEOUT`].
    copying_client: AmazonS3,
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
    /// `settings` have the names of the `AWS_` variables, in lower case, and override them. Both
    /// override the profile in `~/.aws`.
    pub(crate) fn connect(bucket: &str, settings: &[(&str, &str)]) -> Result<Self> {
        // This fails only if the program has chosen its cryptography already.
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();

        let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
        // Objects are deleted one at a time anyway, and some stores, such as Alibaba's, refuse the bulk request.
        builder = builder.with_config(AmazonS3ConfigKey::DisableBulkDelete, "true");
        for (name, value) in settings {
            builder = builder.with_config(name.parse().map_err(convert)?, *value);
        }
        let has_role = builder
            .get_config_value(&AmazonS3ConfigKey::WebIdentityTokenFile)
            .is_some();
        let needs_keys = !has_role
            && builder
                .get_config_value(&AmazonS3ConfigKey::AccessKeyId)
                .is_none();
        for (name, value) in aws_profile::settings(needs_keys)? {
            let key = name.parse().map_err(convert)?;
            if builder.get_config_value(&key).is_none() {
                builder = builder.with_config(key, value);
            }
        }

        // Whoever writes an http:// endpoint means it.
        let is_http = ["aws_endpoint", "aws_endpoint_url_s3"]
            .into_iter()
            .filter_map(|name| builder.get_config_value(&name.parse().ok()?))
            .any(|endpoint| endpoint.starts_with("http://"));
        if is_http {
            builder = builder.with_allow_http(true);
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("s3")
            .enable_all()
            .build()?;
        let client = |builder: &AmazonS3Builder, max_retries, seconds| {
            let retry = RetryConfig {
                max_retries,
                retry_timeout: Duration::from_secs(seconds),
                ..RetryConfig::default()
            };
            builder.clone().with_retry(retry).build().map_err(convert)
        };
        let timeout = AmazonS3ConfigKey::Client(ClientConfigKey::Timeout);
        let slow_builder = builder.clone().with_config(timeout, COPY_TIMEOUT);
        Ok(Self {
            bucket: bucket.to_owned(),
            impatient_client: client(&builder, 4, 10)?,
            patient_client: client(&builder, 100, 60)?,
            copying_client: client(&slow_builder, 100, 60)?,
            has_answered: Arc::default(),
            runtime: runtime.into(),
        })
    }

    fn client(&self) -> &AmazonS3 {
        if self.has_answered.load(Relaxed) {
            &self.patient_client
        } else {
            &self.impatient_client
        }
    }

    fn run<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        let result = self.runtime.block_on(request).map_err(convert);
        // "Not found" and "already exists" are answers too.
        let is_answer = match &result {
            Ok(_) => true,
            Err(error) => error.kind() != ErrorKind::Other,
        };
        self.has_answered.fetch_or(is_answer, Relaxed);
        result
    }
}

impl Storage for S3 {
    fn describe(&self, path: &Path) -> PathBuf {
        Path::new(&format!("s3://{}", self.bucket)).join(path)
    }

    fn create(&self, path: &Path, len: u64) -> Result<Box<dyn Sink>> {
        let key = key_of(path)?;
        let id = if len > LEAST_PART as u64 {
            Some(self.run(self.client().create_multipart(&key))?)
        } else {
            None
        };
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
        // A path with nothing under it is a file.
        let keys = if within.is_empty() { vec![key] } else { within };
        for key in &keys {
            self.run(self.client().delete(key))?;
        }
        Ok(())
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
        let key = key_of(path)?;
        let payload = bytes.to_vec().into();
        self.run(
            self.client()
                .put_opts(&key, payload, PutMode::Create.into()),
        )?;
        Ok(())
    }

    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.run(self.copying_client.copy(&key_of(from)?, &key_of(to)?))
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

/// Lets a request borrow a part without copying it.
struct SharedPart(Arc<Buffer>);

impl AsRef<[u8]> for SharedPart {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Sink for Upload {
    fn write_part(&self, index: usize, _: u64, part: &Arc<Buffer>) -> Result<()> {
        let store = &self.store;
        let payload = PutPayload::from(Bytes::from_owner(SharedPart(part.clone())));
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
        let store = &self.store;
        let Some(id) = &self.id else {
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
        if let Some(id) = &self.id
            && !self.is_complete.load(Relaxed)
        {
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
                // More bytes than were asked for leave both halves empty, and are dropped.
                let (filled, unfilled) = std::mem::take(&mut rest)
                    .split_at_mut_checked(bytes.len())
                    .unwrap_or_default();
                filled.copy_from_slice(&bytes[..filled.len()]);
                rest = unfilled;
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
