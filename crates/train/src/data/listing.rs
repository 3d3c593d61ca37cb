//! From the paths that a user names to the files that are read.
//!
//! A file that is named is always read. A folder is searched at any depth, and whatever does not
//! look like part of the corpus is skipped. The files' order decides the order of the tokens, so a
//! folder is listed by name and never in the file system's own order.

use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::files::{DataFile, Format, lower_case_name, sibling};
use super::records;
use crate::{Error, Result, text};

/// Files that Windows leaves in folders, and does not hide with a leading dot.
const SYSTEM_FILES: [&str; 2] = ["desktop.ini", "thumbs.db"];

pub(super) struct Listing {
    /// The files to read, in order.
    pub files: Vec<DataFile>,
    /// The files in folders that are not part of the corpus.
    skipped: Vec<PathBuf>,
}

impl Listing {
    pub(super) fn new(paths: &[PathBuf]) -> Result<Self> {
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
            let path = resolve_megatron_prefix(path);
            let metadata = path.metadata().map_err(Error::unreadable(&path))?;

            if metadata.is_dir() {
                listing.add_folder(&path)?;
            } else if lower_case_name(&path).ends_with(".idx") {
                // An index stands for its `.bin`, unless a shell's wildcard has named both.
                let bin = sibling(&path, "bin").unwrap_or_else(|| path.with_extension("bin"));
                if !paths.contains(&bin) {
                    listing.files.push(DataFile {
                        path: bin,
                        format: Format::Tokens,
                    });
                }
            } else {
                let format = Format::from_path(&path);
                listing.files.push(DataFile { path, format });
            }
        }
        Ok(listing)
    }

    /// Adds a folder's text and records, or its token files if it has neither.
    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let found = self.search(folder)?;

        let has_text = found
            .iter()
            .any(|file| file.format != Format::Tokens && !looks_like_documentation(file));
        let has_records = found.iter().any(|file| file.format.has_records());
        let has_tokens = found.iter().any(|file| file.format == Format::Tokens);
        // A README beside records or token files describes them. Among plain text it is more text.
        let is_published_dataset = has_records || (has_tokens && !has_text);

        let count_before = self.files.len();
        for file in found {
            let is_documentation = is_published_dataset && looks_like_documentation(&file);
            let is_tokens_beside_text = has_text && file.format == Format::Tokens;
            if is_documentation || is_tokens_beside_text {
                self.skipped.push(file.path);
            } else {
                self.files.push(file);
            }
        }

        if self.files.len() == count_before {
            return Err(Error::Input(format!(
                "{} holds no text or token files; name a folder that does",
                folder.display()
            )));
        }
        Ok(())
    }

    /// The files in `folder` that could be data, by name. Binary files are recorded as skipped.
    fn search(&mut self, folder: &Path) -> Result<Vec<DataFile>> {
        let entries = WalkDir::new(folder)
            .follow_links(true)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(|entry| !is_hidden(entry));

        let mut found = Vec::new();
        for entry in entries {
            let entry = entry.map_err(|error| {
                Error::Input(format!(
                    "cannot list {}: {error}; mend or remove that entry",
                    folder.display()
                ))
            })?;
            let name = lower_case_name(entry.path());
            // An index is read together with its `.bin`.
            if !entry.file_type().is_file() || name.ends_with(".idx") {
                continue;
            }

            let path = entry.into_path();
            let format = if name.ends_with(".json") && !records::has_a_record_per_line(&path) {
                Format::Text
            } else {
                Format::from_path(&path)
            };

            let is_system_file = SYSTEM_FILES.contains(&name.as_str());
            if is_system_file || (format == Format::Text && text::is_binary(&path)?) {
                self.skipped.push(path);
            } else {
                found.push(DataFile { path, format });
            }
        }
        Ok(found)
    }

    /// A line for the log on the files that were skipped, if there are any.
    pub(super) fn note(&self) -> Option<String> {
        let first = self.skipped.first()?.display();
        let count = self.skipped.len();
        Some(format!(
            "passed over {count} file(s) that are not part of the text, such as {first}"
        ))
    }
}

/// Megatron names its pair of files by their common prefix. Such a prefix becomes the index's path,
/// and any other path stays as it is.
fn resolve_megatron_prefix(path: &Path) -> PathBuf {
    let index = path.with_added_extension("idx");
    if !path.exists() && index.exists() {
        index
    } else {
        path.to_owned()
    }
}

/// The folder that the user named does not count as hidden, whatever it is called.
fn is_hidden(entry: &DirEntry) -> bool {
    entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".")
}

/// Whether a file is of the kind that describes a published dataset.
fn looks_like_documentation(file: &DataFile) -> bool {
    let name = lower_case_name(&file.path);
    file.format == Format::Text
        && (name.starts_with("readme") || name.starts_with("license") || name.ends_with(".json"))
}
