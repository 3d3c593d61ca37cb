//! The small JSON files beside published weights.

use serde::de::DeserializeOwned;

use crate::{Error, Location, Result};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The JSON in `file`, which has at most `limit` bytes and which messages call `what`.
pub(super) fn json_in<T: DeserializeOwned>(file: &Location, limit: u64, what: &str) -> Result<T> {
    let bytes = file.read(limit)?;
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    serde_json::from_slice(json)
        .map_err(|error| Error::damaged(&file.describe(), format!("it is not {what} ({error})")))
}
