//! From the paths that a user names to the files that are read.

use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::{Error, Result, text};

pub(super) enum DataFile {
    Text(PathBuf),
    Tokens(PathBuf),
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}

/// The files to read, in order, and those in folders that were passed over as binary.
pub(super) fn list(paths: &[PathBuf]) -> Result<(Vec<DataFile>, Vec<PathBuf>)> {
    if paths.is_empty() {
        return Err(Error::Input("there is no data; give text files, folders or token files with --data".into()));
    }
    let (mut files, mut skipped) = (Vec::new(), Vec::new());
    for path in paths {
        if path.metadata().map_err(Error::unreadable(path))?.is_dir() {
            files.extend(in_folder(path, &mut skipped)?);
        } else if has_extension(path, &["bin", "idx"]) {
            files.push(DataFile::Tokens(if has_extension(path, &["idx"]) {
                path.with_extension("bin")
            } else {
                path.clone()
            }));
        } else if has_extension(path, &["jsonl", "parquet", "gz", "zst"]) {
            return Err(Error::Input(format!(
                "{} is in a format that is not read; convert it to plain text or a .bin",
                path.display()
            )));
        } else {
            files.push(DataFile::Text(path.clone()));
        }
    }
    Ok((files, skipped))
}

/// A folder's text files, by name and without hidden ones; or if it has none, its token files.
fn in_folder(folder: &Path, skipped: &mut Vec<PathBuf>) -> Result<Vec<DataFile>> {
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    let (mut texts, mut others) = (Vec::new(), Vec::new());
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible) {
        let entry = entry.map_err(|error| {
            Error::Input(format!("cannot list {}: {error}; mend or remove that entry", folder.display()))
        })?;
        if entry.file_type().is_file() {
            let is_text = !has_extension(entry.path(), &["bin", "idx"]) && !text::is_binary(entry.path())?;
            if is_text { &mut texts } else { &mut others }.push(entry.into_path());
        }
    }
    if !texts.is_empty() {
        skipped.extend(others);
        return Ok(texts.into_iter().map(DataFile::Text).collect());
    }
    let (tokens, others): (Vec<_>, Vec<_>) = others.into_iter().partition(|path| has_extension(path, &["bin"]));
    if tokens.is_empty() {
        return Err(Error::Input(format!(
            "{} holds no text or token files; name a folder that does",
            folder.display()
        )));
    }
    skipped.extend(others.into_iter().filter(|path| !has_extension(path, &["idx"])));
    Ok(tokens.into_iter().map(DataFile::Tokens).collect())
}
