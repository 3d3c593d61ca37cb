//! The Hub's two requests: what a file is, and its bytes.
//!
//! These are our own because the crate hf-hub always brings its client for Xet storage, which adds a tenth to the first
//! build, and because that crate waits for a silent server for ever. The Hub serves the same files over plain HTTP.

use std::io::{self, Read};
use std::thread;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::name::{HubName, is_commit, is_valid_part};
use super::settings;

const MAX_REDIRECTS: usize = 10;
/// The pauses before the further attempts at a request that failed in a way that may pass.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(2)];
/// The size of a large file, on a redirect to the storage that holds it.
const LINKED_SIZE: &str = "x-linked-size";

/// Why a request brought no file.
pub(super) enum Failure {
    /// The repository, the revision or the file does not exist.
    NotFound {
        /// The commit that lacks the file, if the Hub says that only the file is missing.
        lacking_commit: Option<String>,
    },
    /// The repository is private or gated, or the token is wrong.
    Denied(StatusCode),
    /// A cause that another attempt may not meet, such as a broken connection.
    Passing(String),
    /// Any other cause.
    Lasting(String),
}

impl Failure {
    pub(super) fn cause(&self) -> String {
        match self {
            Self::NotFound { .. } => answered(StatusCode::NOT_FOUND),
            Self::Denied(status) => answered(*status),
            Self::Passing(cause) | Self::Lasting(cause) => cause.clone(),
        }
    }

    fn of_status(response: &Response) -> Self {
        let status = response.status();
        match status {
            StatusCode::NOT_FOUND => {
                let is_about_file = header(response, "x-error-code") == Some("EntryNotFound");
                let lacking_commit = commit_of(response).filter(|_| is_about_file);
                Self::NotFound { lacking_commit }
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Self::Denied(status),
            StatusCode::TOO_MANY_REQUESTS => Self::Passing(answered(status)),
            _ if status.is_server_error() => Self::Passing(answered(status)),
            _ => Self::Lasting(answered(status)),
        }
    }

    fn of_network(error: &reqwest::Error, timeout: Duration) -> Self {
        if error.is_timeout() {
            return Self::Lasting(format!("nothing came for {} s", timeout.as_secs()));
        }
        Self::Passing(root_cause(error))
    }

    fn of_reading(error: &io::Error, timeout: Duration) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(inner) => Self::of_network(inner, timeout),
            None => Self::Passing(root_cause(error)),
        }
    }

    fn wrong_answer() -> Self {
        Self::Lasting("the server sent something else".into())
    }
}

/// What the Hub knows of a file. The commit and the tag are safe to use as file names.
pub(super) struct FileInfo {
    pub commit: String,
    /// A hash of the contents.
    pub etag: String,
    pub size: u64,
}

/// Asks about the files of one repository.
pub(super) struct Client {
    http: reqwest::blocking::Client,
    /// The address that a revision and a file's path are appended to.
    files_url: Url,
    token: Option<String>,
}

impl Client {
    /// The error is the cause, as text.
    pub(super) fn new(name: &HubName) -> Result<Self, String> {
        let endpoint = settings::endpoint();
        let root = endpoint.trim_end_matches('/');
        let files_url = Url::parse(&format!("{root}/{}/{}/resolve", name.owner, name.name))
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| format!("`{endpoint}` is no http or https address"))?;

        // This fails only if the program has chosen its cryptography already.
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // A blocking client's timeout applies to each read, and not to the whole download.
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("ashloom/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .timeout(settings::timeout())
            .build()
            .map_err(|error| root_cause(&error))?;
        Ok(Self {
            http,
            files_url,
            token: settings::token(),
        })
    }

    /// Asks which contents `file` has at `revision`, and waits at most `timeout` for each answer.
    pub(super) fn describe(
        &self,
        revision: &str,
        file: &str,
        timeout: Duration,
    ) -> Result<FileInfo, Failure> {
        let url = self.url(revision, file);
        let response = with_retries(|| self.send(url.clone(), Request::Head { timeout }))?;

        let etag = header(&response, "x-linked-etag").or(header(&response, ETAG.as_str()));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = header(&response, LINKED_SIZE).or(header(&response, CONTENT_LENGTH.as_str()));
        let size = size.and_then(|size| size.parse().ok());
        match (commit_of(&response), etag, size) {
            (Some(commit), Some(etag), Some(size)) if is_valid_part(etag) => Ok(FileInfo {
                commit,
                etag: etag.into(),
                size,
            }),
            _ => Err(Failure::wrong_answer()),
        }
    }

    /// Begins to download the file that `info` describes.
    pub(super) fn download(&self, file: &str, info: &FileInfo) -> Download<'_> {
        Download {
            client: self,
            url: self.url(&info.commit, file),
            size: info.size,
            received: 0,
            response: None,
        }
    }

    fn url(&self, revision: &str, file: &str) -> Url {
        let mut url = self.files_url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            // A revision is one segment, even if it has slashes.
            segments.push(revision).extend(file.split('/'));
        }
        url
    }

    /// Sends a request, and follows redirects to an answer that is a success or describes the file.
    fn send(&self, mut url: Url, request: Request) -> Result<Response, Failure> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_once(&url, request)?;
            if response.status().is_success() {
                return Ok(response);
            }
            if !response.status().is_redirection() {
                return Err(Failure::of_status(&response));
            }
            if matches!(request, Request::Head { .. }) && header(&response, LINKED_SIZE).is_some() {
                return Ok(response);
            }
            let next = header(&response, LOCATION.as_str()).and_then(|to| url.join(to).ok());
            url = next.ok_or_else(Failure::wrong_answer)?;
        }
        Err(Failure::Lasting("the redirects do not end".into()))
    }

    fn send_once(&self, url: &Url, request: Request) -> Result<Response, Failure> {
        let to = |method| self.http.request(method, url.clone());
        let (mut builder, timeout) = match request {
            Request::Head { timeout } => (to(Method::HEAD).timeout(timeout), timeout),
            Request::Get { from: 0 } => (to(Method::GET), settings::timeout()),
            Request::Get { from } => {
                let rest = to(Method::GET).header(RANGE, format!("bytes={from}-"));
                (rest, settings::timeout())
            }
        };
        // The storage that a redirect leads to is another server, which must not see the token.
        if let Some(token) = &self.token
            && url.origin() == self.files_url.origin()
        {
            builder = builder.bearer_auth(token);
        }
        // With compression, sizes and ranges would not be the file's own.
        let sent = builder.header(ACCEPT_ENCODING, "identity").send();
        sent.map_err(|error| Failure::of_network(&error, timeout))
    }
}

#[derive(Clone, Copy)]
enum Request {
    Head { timeout: Duration },
    Get { from: u64 },
}

/// A file's bytes as they arrive. After a broken connection it asks for the rest.
pub(super) struct Download<'a> {
    client: &'a Client,
    url: Url,
    size: u64,
    received: u64,
    response: Option<Response>,
}

impl Download<'_> {
    /// Fills the start of `buffer`, and returns that length, which is 0 once the file is complete.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        if self.received == self.size {
            return Ok(0);
        }
        with_retries(|| self.read_once(buffer))
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        // A response that fails is not put back, so the next attempt asks anew.
        let mut response = match self.response.take() {
            Some(response) => response,
            None => self.request_rest()?,
        };
        let outcome = response.read(buffer);
        let len = outcome.map_err(|error| Failure::of_reading(&error, settings::timeout()))?;
        if len == 0 {
            return Err(Failure::Passing("the file ends too early".into()));
        }
        self.received += len as u64;
        if self.received > self.size {
            return Err(Failure::wrong_answer());
        }
        self.response = Some(response);
        Ok(len)
    }

    fn request_rest(&self) -> Result<Response, Failure> {
        let from = self.received;
        let response = self.client.send(self.url.clone(), Request::Get { from })?;
        if from > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
            return Err(Failure::Lasting("the connection broke".into()));
        }
        // A proxy may answer with a page of its own, such as one for logging in.
        let rest = self.size - from;
        if response.content_length().is_some_and(|len| len != rest) {
            return Err(Failure::wrong_answer());
        }
        Ok(response)
    }
}

fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for pause in RETRY_PAUSES {
        match attempt() {
            Err(Failure::Passing(_)) => thread::sleep(pause),
            outcome => return outcome,
        }
    }
    attempt()
}

fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

fn commit_of(response: &Response) -> Option<String> {
    let commit = header(response, "x-repo-commit")?;
    is_commit(commit).then(|| commit.to_owned())
}

fn answered(status: StatusCode) -> String {
    format!("the server answered {status}")
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
