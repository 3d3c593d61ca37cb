//! From the paths that a user names to the files that are read.
//!
//! A file that is named is always read. A folder is searched at any depth, and whatever does not
//! look like part of the corpus is skipped, as is all that Ashloom's own runs and conversions wrote.
//! The files' order decides the order of the tokens, so a folder is listed by name and never in
//! the file system's own order.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::files::{DataFile, Format, lower_case_name, sibling};
use super::json_files::{holds_records, may_describe_others};
use super::read_options::ReadOptions;
use super::saved_dataset::SavedDataset;
use crate::outputs::{is_trace, model_files_in, run_files_in};
use crate::reading::Reading;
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
    pub(super) fn new(paths: &[PathBuf], options: &ReadOptions) -> Result<Self> {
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
                listing.add_folder(&path, options)?;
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
                let format = Format::of(&path, options);
                listing.files.push(DataFile { path, format });
            }
        }
        Ok(listing)
    }

    /// Adds a folder's text and records, or its token files if it has neither.
    fn add_folder(&mut self, folder: &Path, options: &ReadOptions) -> Result<()> {
        let mut found = self.search(folder, options)?;

        if options.reading == Reading::Current {
            self.skip_descriptions(&mut found, options);
        }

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

        // A README that is all there is to read, beside JSON that was passed over, is not the corpus.
        let is_json =
            |path: &PathBuf| path.starts_with(folder) && lower_case_name(path).ends_with(".json");
        let has_only_documentation = self.files[count_before..]
            .iter()
            .all(looks_like_documentation)
            && options.reading == Reading::Current
            && self.skipped.iter().any(is_json);
        if self.files.len() == count_before || has_only_documentation {
            return Err(Error::Input(format!(
                "{} holds no text or token files, and no records of a known shape; name a folder that \
                 does, or name the files themselves",
                folder.display()
            )));
        }
        Ok(())
    }

    /// Skips the files of records that only describe other files in `found`.
    fn skip_descriptions(&mut self, found: &mut Vec<DataFile>, options: &ReadOptions) {
        // OLMo lists the documents of `NAME.npy` in `NAME.csv.gz`.
        let is_offsets = |file: &DataFile| {
            let name = file.path.to_string_lossy();
            name.strip_suffix(".csv.gz")
                .is_some_and(|stem| Path::new(&format!("{stem}.npy")).is_file())
        };
        let offsets = found.extract_if(.., |file| is_offsets(file));
        self.skipped.extend(offsets.map(|file| file.path));

        if found
            .iter()
            .any(|file| file.format.has_records() && !may_describe_others(file, options))
        {
            let descriptions = found.extract_if(.., |file| may_describe_others(file, options));
            self.skipped.extend(descriptions.map(|file| file.path));
        }
    }

    /// The files in `folder` that could be data, by name. Other files are recorded as skipped.
    fn search(&mut self, folder: &Path, options: &ReadOptions) -> Result<Vec<DataFile>> {
        let mut entries = WalkDir::new(folder)
            .follow_links(true)
            .sort_by_file_name()
            .into_iter();
        let mut outputs = BTreeSet::new();
        let mut found = Vec::new();

        while let Some(entry) = entries.next() {
            let entry = entry.map_err(|error| {
                Error::Input(format!(
                    "cannot list {}: {error}; mend or remove that entry",
                    folder.display()
                ))
            })?;
            let path = entry.path();
            let is_folder = entry.file_type().is_dir();

            if is_hidden(&entry) || outputs.contains(path) {
                if is_folder {
                    entries.skip_current_dir();
                }
            } else if is_folder {
                outputs.extend(run_files_in(path));
                if options.reading == Reading::Current {
                    outputs.extend(model_files_in(path));
                }
                if options.reading == Reading::Current
                    && let Some(dataset) = SavedDataset::open(path)?
                {
                    let arrow_file = |path| DataFile {
                        path,
                        format: Format::Arrow,
                    };
                    found.extend(dataset.files.into_iter().map(arrow_file));
                    self.skipped.extend(dataset.other_splits);
                    entries.skip_current_dir();
                }
            // An index is read together with its `.bin`.
            } else if entry.file_type().is_file() && !lower_case_name(path).ends_with(".idx") {
                match format_in_folder(path, options)? {
                    Some(format) => found.push(DataFile {
                        path: path.into(),
                        format,
                    }),
                    None => self.skipped.push(path.into()),
                }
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

/// The format of a file that was found in a folder, or `None` if the file is no data.
fn format_in_folder(path: &Path, options: &ReadOptions) -> Result<Option<Format>> {
    let name = lower_case_name(path);
    if SYSTEM_FILES.contains(&name.as_str())
        || (options.reading == Reading::Current && is_trace(path))
    {
        return Ok(None);
    }

    let by_name = Format::from_path(path, options.reading);
    let mut format = Format::of(path, options);
    if options.format.is_some() {
        // A stated format is not meant for a README, or for files whose names say another.
        let is_described = is_documentation_name(&name) && format != Format::Text;
        let is_other = by_name != format && by_name != Format::Text && format != Format::Text;
        // Any bytes can pass for token ids, so only the name can show that a file holds them.
        let is_no_token_file = format == Format::Tokens && by_name != Format::Tokens;
        if is_described || is_other || is_no_token_file {
            return Ok(None);
        }
    } else if name.ends_with(".json") && !holds_records(path, options) {
        match options.reading {
            Reading::First => format = Format::Text,
            Reading::Current => return Ok(None),
        }
    }

    let is_binary = format == Format::Text && text::is_binary(path)?;
    Ok((!is_binary).then_some(format))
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
    file.format == Format::Text && (is_documentation_name(&name) || name.ends_with(".json"))
}

fn is_documentation_name(lower_case_name: &str) -> bool {
    lower_case_name.starts_with("readme") || lower_case_name.starts_with("license")
}
