//! A folder that `save_to_disk` of the `datasets` package wrote.
//!
//! Its `state.json` lists the Arrow files in order. The folder may also hold `cache-*.arrow` files,
//! which repeat the rows. A folder of several splits has a `dataset_dict.json`, and a folder for each.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{Error, Result, text};

pub(super) struct SavedDataset {
    pub files: Vec<PathBuf>,
    /// The folders of the splits that are not read.
    pub other_splits: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Splits {
    splits: Vec<String>,
}

#[derive(Deserialize)]
struct State {
    #[serde(rename = "_data_files")]
    files: Vec<StateFile>,
}

#[derive(Deserialize)]
struct StateFile {
    filename: String,
}

/// `None` if the file is absent or another program's.
fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    if !path.is_file() {
        return None;
    }
    serde_json::from_str(&text::read_settings(path).ok()?).ok()
}

impl SavedDataset {
    /// The dataset in `folder`, if there is one. Of several splits, only `train` is read.
    pub(super) fn open(folder: &Path) -> Result<Option<Self>> {
        let Some(Splits { splits }) = read_json(&folder.join("dataset_dict.json")) else {
            return Ok(Self::of_split(folder));
        };
        let chosen = match &splits[..] {
            [only] => only.as_str(),
            _ if splits.iter().any(|name| name == "train") => "train",
            _ => {
                return Err(Error::Input(format!(
                    "{} has the splits {}, and none is `train`; name the folder of one",
                    folder.display(),
                    splits.join(", ")
                )));
            }
        };

        let chosen_folder = folder.join(chosen);
        let Some(mut dataset) = Self::of_split(&chosen_folder) else {
            return Err(Error::Input(format!(
                "{} has no proper state.json; save the dataset again",
                chosen_folder.display()
            )));
        };
        let others = splits.iter().filter(|&name| name != chosen);
        dataset.other_splits = others.map(|name| folder.join(name)).collect();
        Ok(Some(dataset))
    }

    fn of_split(folder: &Path) -> Option<Self> {
        let state: State = read_json(&folder.join("state.json"))?;
        Some(Self {
            files: state
                .files
                .iter()
                .map(|file| folder.join(&file.filename))
                .collect(),
            other_splits: Vec::new(),
        })
    }
}
