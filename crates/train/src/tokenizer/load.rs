//! Finds a tokenizer by a path, by a name on the Hugging Face Hub, or among a model's files.

use std::path::Path;
use std::sync::Arc;

use ashloom_store::Location;

use super::Tokenizer;
use super::hugging_face::HuggingFaceTokenizer;
use crate::hub::{self, HubName, Wanted};
use crate::model_files::{Files, MAX_COMPANION_BYTES, TOKENIZER_FILE, TOKENIZER_FILES, read_files};
use crate::{Error, Result, text};

impl Tokenizer {
    /// Reads a Hugging Face `tokenizer.json`, or the one in a folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), None)
    }

    /// `bytes`, a path, or a name on the Hugging Face Hub such as `openai-community/gpt2`.
    #[doc(alias = "from_pretrained")]
    pub fn named(name: &str) -> Result<Self> {
        if name == Self::BYTES {
            return Ok(Self::bytes());
        }
        if let Some(name) = HubName::unless_local(name) {
            let snapshot = hub::fetch(&name, Wanted::Tokenizer)?;
            return Self::read(&snapshot.folder, Some(snapshot.pinned));
        }
        if Path::new(name).exists() {
            return Self::from_file(name);
        }
        Err(Error::Input(format!(
            "there is no tokenizer `{name}`; give `bytes`, the path of a tokenizer.json, or a name \
             on the hub such as openai-community/gpt2"
        )))
    }

    /// The tokenizer among the `files` that were read from a model's `folder`, if there is one.
    pub(crate) fn from_model_files(files: &Files, folder: &Location) -> Option<Self> {
        if !files.contains_key(TOKENIZER_FILE) {
            return None;
        }
        let mut own_files = files.clone();
        own_files.retain(|name, _| TOKENIZER_FILES.contains(&name.as_str()));
        let origin = folder.join(TOKENIZER_FILE).to_string();
        Some(Self::new(own_files, origin, None))
    }

    fn read(path: &Path, pinned: Option<HubName>) -> Result<Self> {
        let path = if path.is_dir() {
            path.join(TOKENIZER_FILE)
        } else {
            path.to_owned()
        };

        // The neighbours of a file with any other name may belong to another tokenizer.
        let mut files = Files::new();
        if path.ends_with(TOKENIZER_FILE)
            && let Some(folder) = path.parent()
        {
            let neighbours = TOKENIZER_FILES
                .into_iter()
                .filter(|&name| name != TOKENIZER_FILE);
            files = read_files(&folder.into(), neighbours)?;
        }

        let remedy = "check that it is a tokenizer.json";
        let json = text::read(&path, MAX_COMPANION_BYTES, remedy)?;
        files.insert(TOKENIZER_FILE.to_owned(), json.into_bytes().into());

        // The user named this file, so a fault in it is reported at once.
        let tokenizer = Self::new(files, path.display().to_string(), pinned);
        tokenizer.parsed()?;
        Ok(tokenizer)
    }

    fn new(files: Files, origin: String, pinned: Option<HubName>) -> Self {
        let tokenizer = HuggingFaceTokenizer::new(files, origin, pinned);
        Self {
            hugging_face: Some(Arc::new(tokenizer)),
        }
    }
}
