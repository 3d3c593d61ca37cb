//! The environment variables that Hugging Face's own libraries read.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u64 = 60;

/// An empty variable counts as one that is not set.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    let value = variable(name).unwrap_or_default().to_lowercase();
    matches!(value.as_str(), "1" | "on" | "yes" | "true")
}

fn folder(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    match path.strip_prefix("~") {
        Ok(within_home) => Some(user_home().join(within_home)),
        Err(_) => Some(path),
    }
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

fn hugging_face_home() -> PathBuf {
    let caches = folder("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    folder("HF_HOME").unwrap_or_else(|| caches.join("huggingface"))
}

pub(super) fn cache_folder() -> PathBuf {
    let chosen = folder("HF_HUB_CACHE").or_else(|| folder("HUGGINGFACE_HUB_CACHE"));
    chosen.unwrap_or_else(|| hugging_face_home().join("hub"))
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into())
}

pub(super) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

/// How long a download may go without any progress.
pub(super) fn timeout() -> Duration {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse().ok());
    Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
}

/// The token of `HF_TOKEN`, or else the one that `hf auth login` stored.
pub(super) fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let file = folder("HF_TOKEN_PATH").unwrap_or_else(|| hugging_face_home().join("token"));
    let text = variable("HF_TOKEN").or_else(|| fs::read_to_string(file).ok())?;
    Some(text.trim().to_owned()).filter(|token| !token.is_empty())
}
