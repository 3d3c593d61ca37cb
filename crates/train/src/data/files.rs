//! A file of data, and the format that its name implies.

use std::path::{Path, PathBuf};

const COMPRESSION_SUFFIXES: [&str; 4] = [".gz", ".gzip", ".zst", ".zstd"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// One document of plain text.
    Text,
    /// One record on each line.
    JsonLines,
    /// One record in each row.
    Parquet,
    /// Token ids, which need no tokenizer.
    Tokens,
}

#[derive(Clone, Debug)]
pub(super) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
}

impl Format {
    /// The format that a file's extension stands for, under any suffix of compression.
    pub(super) fn from_path(path: &Path) -> Self {
        let name = lower_case_name(path);
        let decompressed_name = COMPRESSION_SUFFIXES
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix));
        let is_compressed = decompressed_name.is_some();

        let Some((_, extension)) = decompressed_name.unwrap_or(&name).rsplit_once('.') else {
            return Self::Text;
        };
        match extension {
            "jsonl" | "ndjson" | "json" => Self::JsonLines,
            "parquet" => Self::Parquet,
            // Token files are mapped into memory, which a compressed file cannot be.
            "bin" | "idx" if !is_compressed => Self::Tokens,
            _ => Self::Text,
        }
    }

    /// Whether a file of this format holds records with named fields.
    pub(super) fn has_records(self) -> bool {
        matches!(self, Self::JsonLines | Self::Parquet)
    }
}

pub(super) fn lower_case_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().to_lowercase()
}

/// The file beside `path` with another extension, in lower or upper case, if there is one.
pub(super) fn sibling(path: &Path, extension: &str) -> Option<PathBuf> {
    let candidates = [
        path.with_extension(extension),
        path.with_extension(extension.to_uppercase()),
    ];
    candidates.into_iter().find(|path| path.exists())
}

/// The size of the files on disk.
pub(super) fn total_bytes(files: &[DataFile]) -> u64 {
    files
        .iter()
        .filter_map(|file| file.path.metadata().ok())
        .map(|metadata| metadata.len())
        .sum()
}
