//! All that decides how one source's files are read, besides the files and the tokenizer.

use crate::config::{DataFormat, DataSection, RecordShape};
use crate::reading::Reading;

/// The user's statements about a source. Whatever is not stated follows from its files.
#[derive(Clone, Debug, Default, Hash)]
pub(super) struct ReadOptions {
    pub field: Option<String>,
    pub format: Option<DataFormat>,
    pub shape: Option<RecordShape>,
    pub reading: Reading,
}

impl ReadOptions {
    pub(super) fn new(data: &DataSection, reading: Reading) -> Self {
        Self {
            field: data.field.clone(),
            format: data.format,
            shape: data.shape,
            reading,
        }
    }

    /// These options, with those that one source or validation set states for itself.
    pub(super) fn with(
        &self,
        field: Option<&String>,
        format: Option<DataFormat>,
        shape: Option<RecordShape>,
    ) -> Self {
        let mut options = self.clone();
        options.format = format.or(self.format);
        // A field and a shape answer the same question, so either replaces both.
        if field.is_some() || shape.is_some() {
            options.field = field.cloned();
            options.shape = shape;
        }
        options
    }

    /// The field that holds a document.
    pub(super) fn text_field(&self) -> &str {
        self.field.as_deref().unwrap_or("text")
    }
}
