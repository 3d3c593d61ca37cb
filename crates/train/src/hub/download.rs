//! Which files of a repository make up a configuration, a tokenizer or a model.

use std::collections::BTreeSet;
use std::path::Path;

use ashloom_store::published_names::{ADAPTER_CONFIG_FILE, ADAPTER_FILES, WEIGHT_FILES};

use super::name::HubName;
use super::repository::{Repository, WEIGHTS_FILE};
use super::snapshot::{Snapshot, Wanted};
use crate::model_files::{
    CONFIG_FILE, GENERATION_FILE, TOKENIZER_FILE, TOKENIZER_FILES, TOOL_TEMPLATE_FILE, parse_config,
};
use crate::{Result, text};

const MAX_INDEX_BYTES: u64 = 256 << 20;

/// Downloads the `wanted` files of a repository that the cache does not have yet.
pub(crate) fn fetch(name: &HubName, wanted: Wanted) -> Result<Snapshot> {
    let mut repository = Repository::open(name)?;

    // The first file fixes the commit, so that the others match it even if the branch moves on.
    // The cache keeps a commit's files in a folder that is named after the commit.
    let first_path = repository.require_first(match wanted {
        Wanted::Config | Wanted::AllButWeights | Wanted::Model => CONFIG_FILE,
        Wanted::Tokenizer => TOKENIZER_FILE,
        Wanted::Adapter => ADAPTER_CONFIG_FILE,
    })?;
    let folder = first_path.parent().unwrap_or(&first_path).to_owned();
    let commit = folder.file_name().unwrap_or_default();
    repository.revision = commit.to_string_lossy().into_owned();

    if wanted != Wanted::Config {
        for file in TOKENIZER_FILES.into_iter().chain([TOOL_TEMPLATE_FILE]) {
            repository.find(file)?;
        }
    }
    if matches!(wanted, Wanted::AllButWeights | Wanted::Model) {
        repository.find(GENERATION_FILE)?;
    }
    if wanted == Wanted::Model {
        fetch_weights(&mut repository)?;
    }
    if wanted == Wanted::Adapter {
        for file in ADAPTER_FILES {
            if repository.find(file)?.is_some() {
                break;
            }
        }
    }

    let pinned = HubName {
        revision: Some(repository.revision),
        ..name.clone()
    };
    Ok(Snapshot { folder, pinned })
}

/// Downloads the one file of weights, or else an index and every shard that it lists.
fn fetch_weights(repository: &mut Repository) -> Result<()> {
    for (single_file, index_file) in WEIGHT_FILES {
        if repository.find(single_file)?.is_some() {
            return Ok(());
        }
        if let Some(index_path) = repository.find(index_file)? {
            return fetch_shards(repository, &index_path);
        }
    }
    // Requiring the missing file gives the error that says why it is missing.
    repository.require(WEIGHTS_FILE)?;
    Ok(())
}

fn fetch_shards(repository: &mut Repository, index_path: &Path) -> Result<()> {
    let json = text::read(index_path, MAX_INDEX_BYTES, "check the repository")?;
    let index = parse_config(&json, &index_path.display().to_string())?;
    let Some(weight_map) = index["weight_map"].as_object() else {
        return Ok(());
    };

    let shards: BTreeSet<&str> = weight_map
        .values()
        .filter_map(|file| file.as_str())
        .collect();
    for shard in shards {
        // A name that leaves the folder is not fetched, and is refused when the weights are opened.
        let is_plain_name = Path::new(shard).file_name() == Some(shard.as_ref());
        if is_plain_name {
            repository.require(shard)?;
        }
    }
    Ok(())
}
