//! All the data of a run.

use std::sync::Arc;

use super::opener::Opener;
use super::{DataSource, Mixture, Part};
use crate::{Error, ModelSource, Result, RunConfig};

#[derive(Clone)]
pub(crate) struct ValidationSet {
    /// Its loss is logged as `val_loss/NAME`.
    pub name: Option<String>,
    pub data: Arc<dyn DataSource>,
    /// Whether it is part of `val_loss`.
    pub is_pooled: bool,
}

#[derive(Clone)]
pub(crate) struct Data {
    pub train: Mixture,
    pub validation: Vec<ValidationSet>,
    /// For the log.
    pub notes: Vec<String>,
}

/// A user's own sources, to train and to validate on.
pub(crate) type OwnData = (Arc<dyn DataSource>, Option<Arc<dyn DataSource>>);

const THE_DATA: &str = "the data";

impl Data {
    /// Opens the files that `config` names. `own` replaces its training data, and what is held out of that.
    pub(crate) fn open(
        config: &RunConfig,
        source: &ModelSource,
        own: Option<OwnData>,
        is_shown: bool,
    ) -> Result<Self> {
        let mut opener = Opener {
            config,
            source,
            is_shown,
            notes: Vec::new(),
        };
        let (mut sources, mut validation, fraction) =
            (Vec::new(), Vec::new(), config.data.validation);
        let mut hold_out = |name, data| {
            validation.push(ValidationSet {
                name,
                data,
                is_pooled: true,
            })
        };
        if let Some((train, held_out)) = own {
            sources.push((THE_DATA.to_owned(), train, 1.0));
            held_out.into_iter().for_each(|data| hold_out(None, data));
        } else {
            let named = config.data.source.iter().filter(|one| one.weight > 0.0);
            let named = named.map(|one| {
                (
                    Some(&one.name),
                    &one.paths,
                    one.field.as_deref(),
                    one.weight,
                )
            });
            let plain =
                config
                    .data
                    .source
                    .is_empty()
                    .then_some((None, &config.data.paths, None, 1.0));
            for (name, paths, field, weight) in named.chain(plain) {
                let called = name.map_or(THE_DATA.into(), |name| format!("the source `{name}`"));
                let corpus = opener.open(paths, field, &called)?;
                sources.push((
                    called.clone(),
                    corpus.part(Part::AllBut(fraction), &called)?,
                    weight,
                ));
                if fraction > 0.0 {
                    hold_out(name.cloned(), corpus.part(Part::Last(fraction), &called)?);
                }
            }
        }
        let is_pooled = validation.is_empty();
        for set in &config.eval.set {
            let called = format!("the validation set `{}`", set.name);
            let data = opener
                .open(&set.paths, set.field.as_deref(), &called)?
                .part(Part::AllBut(0.0), &called)?;
            validation.push(ValidationSet {
                name: Some(set.name.clone()),
                data,
                is_pooled,
            });
        }
        if validation.iter().any(|set| set.data.count() == 0) {
            return Err(Error::Input(
                "a data source has no samples; give it at least one".into(),
            ));
        }
        Ok(Self {
            train: Mixture::new(sources)?,
            validation,
            notes: opener.notes,
        })
    }
}
