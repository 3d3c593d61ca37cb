//! What a model is trained on.

mod files;
mod order;
mod token_file;
mod tokens;

use std::sync::Arc;

use ashloom_core::Sample;
pub use order::SampleOrder;
pub use tokens::{TokenSamples, Tokens};

use crate::{ModelSource, Result, RunConfig};

/// Numbered samples. Ranks ask for them in any order, so a number must always give the same sample.
pub trait DataSource: Send + Sync {
    /// How many there are; at least one.
    fn count(&self) -> u64;

    /// The sample at an `index` below [`DataSource::count`]. All must have the run's sequence length.
    fn sample(&self, index: u64) -> Result<Sample>;

    /// A short text that changes when the data does, so that a resume on other data is noticed.
    fn fingerprint(&self) -> String;
}

/// The data of a run.
#[derive(Clone)]
pub(crate) struct Data {
    pub train: Arc<dyn DataSource>,
    pub validation: Option<Arc<dyn DataSource>>,
    /// For the log.
    pub notes: Vec<String>,
}

impl Data {
    /// Opens the files that `config` names, holding out the fraction `validation`.
    pub(crate) fn open(config: &RunConfig, source: &ModelSource, validation: f64) -> Result<Self> {
        let tokens = Tokens::open(&config.data.paths, source.tokenizer().as_ref())?;
        tokens.check(source.model())?;
        let samples = |tokens: Tokens| -> Result<Arc<dyn DataSource>> {
            let samples = tokens.samples(config.seq_len(source.model()))?;
            Ok(Arc::new(samples.with_document_end(config.data.document_end)))
        };
        let (notes, (train, held_out)) = (tokens.skipped(), tokens.hold_out(validation));
        Ok(Self {
            train: samples(train)?,
            validation: (validation > 0.0).then(|| samples(held_out)).transpose()?,
            notes,
        })
    }
}
