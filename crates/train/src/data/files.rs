//! From the paths that a user names to the files that are read.

use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::{Error, Result, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Text,
    JsonLines,
    Parquet,
    Tokens,
}

#[derive(Clone, Debug)]
pub(super) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
}

/// The files to read, in order, and those in folders that were passed over.
pub(super) struct Listing {
    pub files: Vec<DataFile>,
    skipped: Vec<PathBuf>,
}

fn lower_case_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
}

impl Format {
    fn of(path: &Path) -> Self {
        let name = lower_case_name(path);
        let plain = [".gz", ".gzip", ".zst", ".zstd"]
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix));
        match plain
            .unwrap_or(&name)
            .rsplit_once('.')
            .map(|(_, extension)| extension)
        {
            Some("jsonl" | "ndjson" | "json") => Self::JsonLines,
            Some("parquet") => Self::Parquet,
            Some("bin" | "idx") if plain.is_none() => Self::Tokens,
            _ => Self::Text,
        }
    }
}

/// `prefix` with a further extension.
pub(super) fn suffixed(prefix: &Path, extension: &str) -> PathBuf {
    prefix.with_added_extension(extension)
}

/// The file beside `path` with another extension, in lower or upper case.
pub(super) fn sibling(path: &Path, extension: &str) -> Option<PathBuf> {
    [extension, &extension.to_uppercase()]
        .map(|case| path.with_extension(case))
        .into_iter()
        .find(|path| path.exists())
}

impl Listing {
    pub(super) fn of(paths: &[PathBuf]) -> Result<Self> {
        if paths.is_empty() {
            return Err(Error::Input(
                "there is no data; give files or folders with --data".into(),
            ));
        }
        let mut listing = Self {
            files: Vec::new(),
            skipped: Vec::new(),
        };
        for path in paths {
            // Megatron names its pair of files by their common prefix.
            let is_prefix = !path.exists() && suffixed(path, "idx").exists();
            let path = if is_prefix {
                &suffixed(path, "idx")
            } else {
                path
            };
            if path.metadata().map_err(Error::unreadable(path))?.is_dir() {
                listing.add_folder(path)?;
            } else if lower_case_name(path).ends_with(".idx") {
                let tokens = sibling(path, "bin").unwrap_or_else(|| path.with_extension("bin"));
                // A shell's wildcard names both.
                if !paths.contains(&tokens) {
                    listing.files.push(DataFile {
                        path: tokens,
                        format: Format::Tokens,
                    });
                }
            } else {
                listing.files.push(DataFile {
                    path: path.clone(),
                    format: Format::of(path),
                });
            }
        }
        Ok(listing)
    }

    /// A folder's text, by name and without hidden files; or if it has none, its token files.
    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let is_visible = |entry: &DirEntry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        let mut found = Vec::new();
        for entry in WalkDir::new(folder)
            .follow_links(true)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_visible)
        {
            let entry = entry.map_err(|error| {
                Error::Input(format!(
                    "cannot list {}: {error}; mend or remove that entry",
                    folder.display()
                ))
            })?;
            let (name, mut format) = (lower_case_name(entry.path()), Format::of(entry.path()));
            if !entry.file_type().is_file() || name.ends_with(".idx") {
                continue;
            }
            if name.ends_with(".json") && !super::records::has_a_record_per_line(entry.path()) {
                format = Format::Text;
            }
            if ["desktop.ini", "thumbs.db"].contains(&&*name)
                || (format == Format::Text && text::is_binary(entry.path())?)
            {
                self.skipped.push(entry.into_path());
            } else {
                found.push(DataFile {
                    path: entry.into_path(),
                    format,
                });
            }
        }
        // A published data set comes with files that describe it.
        let is_about = |file: &DataFile| {
            let name = lower_case_name(&file.path);
            file.format == Format::Text
                && (name.starts_with("readme")
                    || name.starts_with("license")
                    || name.ends_with(".json"))
        };
        let has_text = found
            .iter()
            .any(|file| file.format != Format::Tokens && !is_about(file));
        let is_data_set = found.iter().any(|file| {
            file.format != Format::Text && (file.format != Format::Tokens || !has_text)
        });
        let (kept, skipped): (Vec<_>, Vec<_>) = found.into_iter().partition(|file| {
            !((is_data_set && is_about(file)) || (has_text && file.format == Format::Tokens))
        });
        if kept.is_empty() {
            return Err(Error::Input(format!(
                "{} holds no text or token files; name a folder that does",
                folder.display()
            )));
        }
        self.files.extend(kept);
        self.skipped
            .extend(skipped.into_iter().map(|file| file.path));
        Ok(())
    }

    /// A note on the files that were passed over, if there are any.
    pub(super) fn note(&self) -> Option<String> {
        let (count, first) = (self.skipped.len(), self.skipped.first()?.display());
        Some(format!(
            "passed over {count} file(s) that are not part of the text, such as {first}"
        ))
    }
}

/// The size of the files on disk.
pub(super) fn total_bytes(files: &[DataFile]) -> u64 {
    files
        .iter()
        .filter_map(|file| file.path.metadata().ok())
        .map(|about| about.len())
        .sum()
}
