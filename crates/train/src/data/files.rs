//! A file of data, and the format that its name implies.

use std::fmt;
use std::path::{Path, PathBuf};

use super::read_options::ReadOptions;
use crate::config::DataFormat;
use crate::reading::Reading;

const COMPRESSION_SUFFIXES: [&str; 4] = [".gz", ".gzip", ".zst", ".zstd"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Format {
    /// One document of plain text.
    Text,
    /// JSON Lines, or a JSON array.
    Json,
    Csv,
    Tsv,
    Parquet,
    Arrow,
    /// Token ids, which need no tokenizer.
    Tokens,
}

#[derive(Clone, Debug)]
pub(super) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
}

impl Format {
    /// The format that the user states, or else the one that the file's name implies.
    pub(super) fn of(path: &Path, options: &ReadOptions) -> Self {
        match options.format {
            None => Self::from_path(path, options.reading),
            Some(DataFormat::Text) => Self::Text,
            Some(DataFormat::Json) => Self::Json,
            Some(DataFormat::Csv) => Self::Csv,
            Some(DataFormat::Tsv) => Self::Tsv,
            Some(DataFormat::Parquet) => Self::Parquet,
            Some(DataFormat::Arrow) => Self::Arrow,
            Some(DataFormat::Uint16 | DataFormat::Uint32 | DataFormat::Uint64) => Self::Tokens,
        }
    }

    /// The format that a file's extension stands for, under any suffix of compression.
    pub(super) fn from_path(path: &Path, reading: Reading) -> Self {
        let name = lower_case_name(path);
        let decompressed_name = COMPRESSION_SUFFIXES
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix));
        let is_compressed = decompressed_name.is_some();

        let Some((_, extension)) = decompressed_name.unwrap_or(&name).rsplit_once('.') else {
            return Self::Text;
        };
        match extension {
            "jsonl" | "ndjson" | "json" => Self::Json,
            "parquet" => Self::Parquet,
            // Token files are mapped into memory, which a compressed file cannot be.
            "bin" | "idx" if !is_compressed => Self::Tokens,
            _ if reading == Reading::First => Self::Text,
            "csv" => Self::Csv,
            "tsv" => Self::Tsv,
            "arrow" | "arrows" | "feather" => Self::Arrow,
            "pq" => Self::Parquet,
            "npy" if !is_compressed => Self::Tokens,
            _ => Self::Text,
        }
    }

    /// Whether a file of this format holds records with named fields.
    pub(super) fn has_records(self) -> bool {
        !matches!(self, Self::Text | Self::Tokens)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Text => "plain text",
            Self::Json => "JSON",
            Self::Csv => "CSV",
            Self::Tsv => "TSV",
            Self::Parquet => "Parquet",
            Self::Arrow => "Arrow",
            Self::Tokens => "token ids",
        })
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
