//! Which files in a folder are an earlier checkpoint or export of Ashloom's.
//!
//! A checkpoint's manifest lists its files. An export's index lists its shards, and under the key
//! `ashloom` a checksum of each small file, so a file that someone has edited since is theirs.
//!
//! While one model replaces another there is an instant without either list. A *journal* covers
//! that instant, so that a conversion which was killed can be repeated.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_store::published_names::{
    ADAPTER_CONFIG_FILE, ADAPTER_FILES, INDEX, SINGLE_FILE, is_shard_name,
};
use ashloom_store::{Location, MANIFEST, Manifest, is_tagged_name};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::model_files::{CONFIG_FILE, Files, MAX_COMPANION_BYTES, is_companion};
use crate::{Error, Result};

/// Where new files are written first. It lies within the destination, so that renaming never crosses
/// file systems.
pub(crate) const STAGING_FOLDER: &str = ".ashloom-partial";
/// A JSON list of the names that a conversion under way may remove or create.
pub(crate) const JOURNAL: &str = ".ashloom-replacing";
/// What an export of adapters has in place of an index. PEFT would warn of a key of ours in its own file.
pub(crate) const ADAPTER_LIST: &str = "ashloom_files.json";
/// The key of an export's index that holds the checksums of its small files.
const CHECKSUMS_KEY: &str = "ashloom";

/// What a conversion is about to write.
pub(crate) struct NewModel {
    pub format: ModelFormat,
    /// The names of its small files, such as the tokenizer's.
    pub small_files: Vec<String>,
    /// Whether it holds a whole run, which can go on from it.
    pub is_resumable: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ModelFormat {
    Checkpoint,
    HuggingFace,
    Adapter,
}

impl NewModel {
    /// Whether a file of this name would be replaced by the new model, or be read in its place.
    fn conflicts_with(&self, name: &str) -> bool {
        // `Location::replace` writes through a file with this suffix.
        let name = name.strip_suffix(".tmp").unwrap_or(name);
        let is_weights = match self.format {
            ModelFormat::Checkpoint => {
                name == MANIFEST || (name.starts_with("shard-") && name.ends_with(".safetensors"))
            }
            ModelFormat::HuggingFace => {
                [SINGLE_FILE, INDEX, ADAPTER_CONFIG_FILE].contains(&name) || is_shard_name(name)
            }
            ModelFormat::Adapter => name == ADAPTER_LIST || ADAPTER_FILES.contains(&name),
        };
        is_weights || self.small_files.iter().any(|small| small == name)
    }

    /// The names that are known before anything is written.
    pub(crate) fn known_names(&self) -> Vec<String> {
        let others: &[&str] = match self.format {
            ModelFormat::Checkpoint => &[MANIFEST],
            ModelFormat::HuggingFace => &[INDEX],
            ModelFormat::Adapter => &[ADAPTER_LIST, ADAPTER_FILES[0]],
        };
        let mut names = self.small_files.clone();
        names.extend(others.iter().map(|&name| name.to_owned()));
        names
    }
}

/// Whether a folder with this file counts as a model.
pub(crate) fn is_marker(name: &str) -> bool {
    [MANIFEST, CONFIG_FILE, ADAPTER_CONFIG_FILE].contains(&name)
}

/// The files in `folder` that must make way for `new`, markers first.
pub(super) fn files_to_replace(
    folder: &Location,
    new: &NewModel,
    overwrite: bool,
) -> Result<Vec<String>> {
    let mut names = folder.list()?;
    names.retain(|name| name != STAGING_FOLDER && !name.starts_with(JOURNAL));
    names.sort();
    if !overwrite && let Some(name) = names.first() {
        return Err(Error::Input(format!(
            "{folder} is not empty (it has {name}); name another folder, or add --overwrite"
        )));
    }

    let own_names = own_files(folder)?;
    let (mut own, others): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| own_names.contains(name));
    if let Some(name) = others.iter().find(|name| new.conflicts_with(name)) {
        return Err(Error::Input(format!(
            "{} is in the way of the new model, and is not as Ashloom wrote it, so --overwrite \
             leaves it alone; move or delete it, or name another folder with --to",
            folder.join(name)
        )));
    }
    own.sort_by_key(|name| !is_marker(name));
    Ok(own)
}

/// The names in `folder` that belong to a checkpoint or an export of Ashloom's, whole or not.
pub(crate) fn own_files(folder: &Location) -> Result<BTreeSet<String>> {
    let present: BTreeSet<String> = folder.list()?.into_iter().collect();
    let mut own = BTreeSet::new();
    if present.contains(MANIFEST)
        && let Ok(manifest) = Manifest::read(folder)
    {
        own.extend(manifest.file_names());
    }
    if present.contains(INDEX) {
        own.extend(files_of_export(folder, INDEX, &present));
    }
    if present.contains(ADAPTER_LIST) {
        let listed = files_of_export(folder, ADAPTER_LIST, &present);
        // PEFT writes its configuration with its weights, so those are ours only while that is.
        if listed.iter().any(|name| name == ADAPTER_CONFIG_FILE) {
            own.insert(ADAPTER_FILES[0].to_owned());
        }
        own.extend(listed);
    }
    if present.contains(JOURNAL) {
        own.extend(files_in_journal(folder, &present));
    }
    own.retain(|name| present.contains(name));
    Ok(own)
}

fn read_json(file: &Location) -> Option<Value> {
    serde_json::from_slice(&file.read(MAX_COMPANION_BYTES).ok()?).ok()
}

/// None if the index is another program's.
fn files_of_export(folder: &Location, index_name: &str, present: &BTreeSet<String>) -> Vec<String> {
    let index = read_json(&folder.join(index_name)).unwrap_or_default();
    let mut names = vec![index_name.to_owned()];

    if let Some(checksums) = index[CHECKSUMS_KEY].as_object() {
        for (name, recorded) in checksums {
            if present.contains(name)
                && let Ok(bytes) = folder.join(name).read(MAX_COMPANION_BYTES)
                && *recorded == checksum(&bytes)
            {
                names.push(name.clone());
            }
        }
    } else if is_export_without_checksums(folder, &index) {
        names.push(CONFIG_FILE.to_owned());
        names.extend(present.iter().filter(|name| is_companion(name)).cloned());
    } else {
        return Vec::new();
    }

    if let Some(weight_map) = index["weight_map"].as_object() {
        let shards = weight_map.values().filter_map(Value::as_str);
        names.extend(shards.filter(|name| is_shard_name(name)).map(String::from));
    }
    names
}

/// Recognizes an export of the first release, whose index has no checksums.
///
/// Its index states only `total_size`, and its configuration has `dtype` and is spelled byte for byte
/// as Ashloom spells JSON. Python spells it otherwise, if only for a norm's epsilon, as in `1e-05`.
fn is_export_without_checksums(folder: &Location, index: &Value) -> bool {
    let metadata = index["metadata"].as_object();
    let bytes = folder
        .join(CONFIG_FILE)
        .read(MAX_COMPANION_BYTES)
        .unwrap_or_default();
    let config: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    metadata.is_some_and(|metadata| metadata.keys().eq(["total_size"]))
        && config["dtype"].is_string()
        && bytes == format!("{config:#}\n").as_bytes()
}

fn files_in_journal(folder: &Location, present: &BTreeSet<String>) -> Vec<String> {
    let journal = read_json(&folder.join(JOURNAL)).unwrap_or_default();
    let mut names: Vec<String> = serde_json::from_value(journal).unwrap_or_default();

    // In an object store the shards are written in place, before their names are known. Any other
    // file with such a name would have been refused before the journal was written.
    if folder.is_in_object_store() {
        let was_export = names.iter().any(|name| name == INDEX);
        let is_shard = |name: &str| is_tagged_name(name) || (was_export && is_shard_name(name));
        names.extend(present.iter().filter(|name| is_shard(name)).cloned());
    }
    names
}

/// Writes `small_files` into the export in `folder`, and records in its index that they are part of it.
pub(crate) fn write_small_files(
    folder: &Location,
    index_name: &str,
    small_files: &Files,
) -> Result<()> {
    let file = folder.join(index_name);
    let bytes = file.read(MAX_COMPANION_BYTES)?;
    let mut index = crate::model_files::parse_config(&String::from_utf8_lossy(&bytes), index_name)?;

    let checksums: BTreeMap<_, _> = small_files
        .iter()
        .map(|(name, bytes)| (name, checksum(bytes)))
        .collect();
    index[CHECKSUMS_KEY] = serde_json::json!(checksums);
    file.replace(format!("{index:#}\n").as_bytes())?;

    // The configuration comes last, because it marks the folder as a model.
    let mut in_order: Vec<_> = small_files.iter().collect();
    in_order.sort_by_key(|(name, _)| is_marker(name));
    for (name, bytes) in in_order {
        folder.join(name).replace(bytes)?;
    }
    Ok(())
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}
