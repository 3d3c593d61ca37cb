//! All the data of a run: a mixture to train on, and the sets to validate on.
//!
//! Validation data is held out from the end of each training source (`data.validation`), or has
//! files of its own (`eval.paths` and `[[eval.set]]`).

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::data_source::DataSource;
use super::meter::Watch;
use super::mixture::{Mixture, WeightedSource};
use super::opener::Opener;
use super::pair::holds_pairs;
use super::read_options::ReadOptions;
use super::split::Split;
use crate::progress::say;
use crate::reading::Reading;
use crate::{Error, ModelSource, Result, RunConfig};

/// What messages call a source that has no name.
const UNNAMED: &str = "the data";

/// Opens all of the files in `data.paths` as samples for the model of `source`.
///
/// This is for a training loop of your own. Nothing is held out for validation.
pub fn open(source: &ModelSource, config: &RunConfig) -> Result<Arc<dyn DataSource>> {
    let source = source.configured(config)?;
    config.check_seq_len(source.model())?;

    let watch = Watch::shown(true);
    let mut opener = Opener::new(config, &source, &watch);
    let options = ReadOptions::new(&config.data, Reading::Current);
    let corpus = opener.open(&config.data.paths, &options, UNNAMED)?;
    let data = corpus.split(Split::ALL, UNNAMED)?;

    for note in &opener.notes {
        say(note);
    }
    Ok(data)
}

#[derive(Clone)]
pub(crate) struct ValidationSet {
    /// The loss on a set that has a name is logged as `val_loss/NAME`.
    pub name: Option<String>,
    pub data: Arc<dyn DataSource>,
    /// Whether the set counts towards the overall `val_loss`.
    pub is_pooled: bool,
}

#[derive(Clone)]
pub(crate) struct Data {
    pub train: Mixture,
    pub validation: Vec<ValidationSet>,
    /// Lines for the log on how the files were read.
    pub notes: Vec<String>,
    pub reading: Reading,
    /// The tokens that end a document or an answer in the training data.
    pub end_tokens: BTreeSet<u32>,
    /// Whether the samples are pairs of answers. Either all are, or none.
    pub holds_pairs: bool,
}

/// A user's own sources: one to train on, and perhaps one to validate on.
pub(crate) type OwnData = (Arc<dyn DataSource>, Option<Arc<dyn DataSource>>);

impl Data {
    /// Opens the files that `config` names. `own` replaces both the training data and the part
    /// that would be held out of it.
    pub(crate) fn open(
        config: &RunConfig,
        source: &ModelSource,
        own: Option<OwnData>,
        reading: Reading,
        watch: &Watch,
    ) -> Result<Self> {
        let mut opener = Opener::new(config, source, watch);
        let options = ReadOptions::new(&config.data, reading);
        let Splits {
            train,
            mut validation,
        } = match own {
            Some(own) => Splits::from_own(own),
            None => Splits::open(&mut opener, &options)?,
        };
        let end_tokens = opener.end_tokens.clone();

        if !config.eval.paths.is_empty() {
            let label = "the validation data";
            let corpus = opener.open(&config.eval.paths, &options, label)?;
            validation.push(ValidationSet {
                name: None,
                data: corpus.split(Split::ALL, label)?,
                is_pooled: true,
            });
        }

        // `val_loss` is over the data so far if there is any, and otherwise over the named sets.
        let is_pooled = validation.is_empty();
        for set in &config.eval.set {
            let label = format!("the validation set `{}`", set.name);
            let options = options.with(set.field.as_ref(), set.format, set.shape);
            let corpus = opener.open(&set.paths, &options, &label)?;
            validation.push(ValidationSet {
                name: Some(set.name.clone()),
                data: corpus.split(Split::ALL, &label)?,
                is_pooled,
            });
        }
        if validation.iter().any(|set| set.data.count() == 0) {
            return Err(Error::Input(
                "a data source has no samples; give it at least one".into(),
            ));
        }

        let train = Mixture::new(train)?;
        let all_sources = train
            .sources()
            .chain(validation.iter().map(|set| &*set.data));
        let kinds: BTreeSet<bool> = all_sources.map(holds_pairs).collect();
        if kinds.len() > 1 {
            return Err(Error::Input(
                "some of the data holds pairs of `chosen` and `rejected` answers and some does not, and a run has one \
                 loss; train on each kind in a run of its own"
                    .into(),
            ));
        }

        Ok(Self {
            train,
            holds_pairs: kinds.contains(&true),
            validation,
            notes: opener.notes,
            reading,
            end_tokens,
        })
    }

    /// A text that changes when the data that `val_loss` is measured on does.
    pub(crate) fn validation_fingerprint(&self) -> String {
        let pooled = self.validation.iter().filter(|set| set.is_pooled);
        let mut parts: Vec<_> = pooled.map(|set| set.data.fingerprint()).collect();
        parts.sort();
        parts.join(" + ")
    }
}

/// The training sources, and what is held out of them.
#[derive(Default)]
struct Splits {
    train: Vec<WeightedSource>,
    validation: Vec<ValidationSet>,
}

impl Splits {
    fn from_own((train, validation): OwnData) -> Self {
        let mut splits = Self::default();
        splits.train.push(WeightedSource {
            label: UNNAMED.to_owned(),
            name: None,
            data: train,
            weight: 1.0,
        });
        if let Some(data) = validation {
            splits.validation.push(ValidationSet {
                name: None,
                data,
                is_pooled: true,
            });
        }
        splits
    }

    fn open(opener: &mut Opener, options: &ReadOptions) -> Result<Self> {
        let config = opener.config;
        let held_out = config.data.validation;

        let mut splits = Self::default();
        for source in configured_sources(config, options) {
            let label = match source.name {
                Some(name) => format!("the source `{name}`"),
                None => UNNAMED.to_owned(),
            };
            let corpus = opener.open(source.paths, &source.options, &label)?;

            splits.train.push(WeightedSource {
                label: label.clone(),
                name: source.name.map(str::to_owned),
                data: corpus.split(Split::Train { held_out }, &label)?,
                weight: source.weight,
            });
            if held_out > 0.0 {
                splits.validation.push(ValidationSet {
                    name: source.name.map(str::to_owned),
                    data: corpus.split(Split::Validation { held_out }, &label)?,
                    is_pooled: true,
                });
            }
        }
        Ok(splits)
    }
}

/// A training source as the configuration states it.
pub(super) struct SourceConfig<'a> {
    pub name: Option<&'a str>,
    pub paths: &'a [PathBuf],
    pub options: ReadOptions,
    weight: f64,
}

/// Each `[[data.source]]` with a positive weight, or `data.paths` if there is no mixture.
pub(super) fn configured_sources<'a>(
    config: &'a RunConfig,
    options: &ReadOptions,
) -> Vec<SourceConfig<'a>> {
    if config.data.source.is_empty() {
        return vec![SourceConfig {
            name: None,
            paths: &config.data.paths,
            options: options.clone(),
            weight: 1.0,
        }];
    }

    let sources = config.data.source.iter();
    sources
        .filter(|source| source.weight > 0.0)
        .map(|source| SourceConfig {
            name: Some(&source.name),
            paths: &source.paths,
            options: options.with(source.field.as_ref(), source.format, source.shape),
            weight: source.weight,
        })
        .collect()
}
