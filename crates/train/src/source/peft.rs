//! A source whose adapters are in a PEFT folder.

use ashloom_parallel::{Weights, unwrapped};
use ashloom_store::{Budget, Location, Published};

use super::ModelSource;
use super::base_source::BaseSource;
use crate::lora::PeftConfig;
use crate::model_files::{TOKENIZER_FILES, read_files};
use crate::{Error, Result, Tokenizer};

impl ModelSource {
    /// This model as the base of the adapters in `folder`, with that folder's tokenizer if it has one.
    pub(crate) fn adapted_by(mut self, folder: Location, config: &PeftConfig) -> Result<Self> {
        let Some(name) = self.base_name().filter(|_| self.adapters.is_none()) else {
            return Err(Error::Input(format!(
                "the base of {folder} must have weights, and no adapters of its own; name a Hugging Face folder or a \
                 checkpoint with --base"
            )));
        };

        let files = Published::open_adapter(folder.clone(), Budget::default())?;
        config.check_kinds(&files)?;
        self.fit_tables_to(&files)?;
        self.adapters = Some(config.adapters(&self.model, &files)?);
        self.rebuild()?;

        self.has_stored_adapters = true;
        self.base = Some(BaseSource {
            name,
            expected: None,
        });
        self.weights = Weights::Adapter(folder.clone()).on(Some(self.weights));

        let tokenizer_files = read_files(&folder, TOKENIZER_FILES)?;
        match Tokenizer::from_model_files(&tokenizer_files, &folder) {
            Some(tokenizer) => self.with_tokenizer(tokenizer),
            None => Ok(self),
        }
    }

    /// Follows PEFT where `files` hold an embedding or an output layer of their own: the vocabulary takes their
    /// size, and the two are no longer tied.
    fn fit_tables_to(&mut self, files: &Published) -> Result<()> {
        let model = self.model.clone();
        let shape_of = |wanted: &str| {
            let found = files
                .tensors()
                .find(|(name, _)| unwrapped(&model, name) == wanted);
            found.map(|(_, shape)| shape)
        };
        let is_param = |name: &str| model.params().iter().any(|param| param.path() == name);

        let mut changes = Vec::new();
        let mut tables = model
            .params()
            .iter()
            .filter(|param| param.is_table() && param.shape()[0] == model.vocab_size());
        if let Some(&[rows, _]) = tables.find_map(|table| shape_of(table.path()))
            && rows != model.vocab_size()
        {
            changes.push(("vocab_size", rows.into()));
        }

        for (head, embedding) in model
            .published_forms()
            .copies
            .iter()
            .filter(|(copy, _)| !is_param(copy))
        {
            let head_module = head.trim_end_matches("weight");
            let changes_head = files
                .tensors()
                .any(|(name, _)| unwrapped(&model, name).starts_with(head_module));
            if !changes_head && shape_of(embedding).is_none() {
                continue;
            }
            if shape_of(head).is_none() || !self.settings.contains_key("tie_word_embeddings") {
                return Err(Error::Input(format!(
                    "{} changes only one of `{embedding}` and `{head}`, which the base ties; merge the adapter in PEFT, \
                     and save the model untied",
                    files.folder()
                )));
            }
            changes.push(("tie_word_embeddings", false.into()));
        }

        for (key, value) in changes {
            self.config[key] = value;
        }
        self.rebuild()
    }
}
