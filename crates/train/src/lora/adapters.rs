//! A model's adapters, layer by layer. Checkpoints record them in this form, so that they do not depend on how
//! names are matched.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::adapter::AdapterSpec;
use ashloom_core::{Model, Param, Pattern};
use ashloom_store::Checkpoint;
use serde::{Deserialize, Serialize};

use crate::config::LoraSection;
use crate::error::suggest;
use crate::{Error, Result};

/// The key of a manifest's metadata that holds the model's [`Adapters`], if it has any.
pub(crate) const ADAPTERS: &str = "adapters";
/// What PEFT calls the default targets.
pub(super) const ALL_LINEAR: &str = "all-linear";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Adapters {
    /// By the name of the layer.
    pub layers: BTreeMap<String, Factors>,
    pub rslora: bool,
    pub dropout: f64,
    /// The paths of the model's own parameters that are trained too.
    pub whole: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Factors {
    pub rank: usize,
    pub alpha: f64,
}

impl Adapters {
    /// What `lora` makes of the adapters that `model` has already, if any.
    pub(crate) fn configured(
        earlier: Option<&Self>,
        model: &Model,
        lora: &LoraSection,
    ) -> Result<Option<Self>> {
        let whole = whole_params(model, &lora.train_whole)?;
        if let Some(earlier) = earlier {
            earlier.check_agrees_with(model, lora, &whole)?;
            let mut adapters = earlier.clone();
            adapters.dropout = lora.dropout.unwrap_or(earlier.dropout);
            adapters.whole.extend(whole);
            return Ok(Some(adapters));
        }

        let Some(rank) = lora.rank else {
            if *lora != LoraSection::default() {
                return Err(Error::Input(
                    "[lora] has settings but no rank; add --lora-rank".into(),
                ));
            }
            return Ok(None);
        };
        let factors = Factors {
            rank,
            alpha: lora.alpha.unwrap_or(2.0 * rank as f64),
        };
        let layers = targeted_layers(model, &lora.targets, &whole)?;
        Ok(Some(Self {
            layers: layers.into_iter().map(|layer| (layer, factors)).collect(),
            rslora: lora.rslora,
            dropout: lora.dropout.unwrap_or(0.0),
            whole,
        }))
    }

    fn check_agrees_with(
        &self,
        model: &Model,
        lora: &LoraSection,
        whole: &BTreeSet<String>,
    ) -> Result<()> {
        let refuse = |key: &str, what: String| {
            Err(Error::Input(format!(
                "the model has adapters {what}, and {key} says otherwise; leave it out to go on with them, or merge \
                 them with `ashloom checkpoint export` and give that folder to start new ones"
            )))
        };
        for factors in self.layers.values() {
            if lora.rank.is_some_and(|rank| rank != factors.rank) {
                return refuse(
                    "lora.rank (--lora-rank)",
                    format!("of rank {}", factors.rank),
                );
            }
            if lora.alpha.is_some_and(|alpha| alpha != factors.alpha) {
                return refuse("lora.alpha", format!("with an alpha of {}", factors.alpha));
            }
        }
        if lora.rslora && !self.rslora {
            return refuse("lora.rslora", "without rsLoRA".into());
        }
        if !lora.targets.is_empty()
            && !targeted_layers(model, &lora.targets, whole)?
                .iter()
                .eq(self.layers.keys())
        {
            return refuse("lora.targets", format!("on {}", self.kinds_of_layers()));
        }
        Ok(())
    }

    /// `model`, which has no adapters yet, with these.
    pub(crate) fn add_to(&self, model: Model) -> Result<Model> {
        let mut specs = BTreeMap::new();
        for (layer, factors) in &self.layers {
            let rank = factors.rank as f64;
            let divisor = if self.rslora { rank.sqrt() } else { rank };
            let spec = AdapterSpec {
                rank: factors.rank,
                scale: (factors.alpha / divisor) as f32,
                dropout: self.dropout,
            };
            specs.insert(layer.clone(), spec);
        }
        Ok(model.with_adapters(&specs, |param| self.whole.contains(param.path()))?)
    }

    /// Whether weights that were trained with `other` mean the same with these.
    pub(crate) fn computes_like(&self, other: &Self) -> bool {
        self.layers == other.layers && self.rslora == other.rslora
    }

    /// Such as "adapters of rank 8 and alpha 16 on `q_proj`, `v_proj`".
    pub(crate) fn describe(adapters: Option<&Self>) -> String {
        let Some((adapters, first)) =
            adapters.and_then(|all| Some((all, all.layers.values().next()?)))
        else {
            return "no adapters".into();
        };
        let kind = if adapters.rslora {
            "rsLoRA adapters"
        } else {
            "adapters"
        };
        format!(
            "{kind} of rank {} and alpha {} on {}",
            first.rank,
            first.alpha,
            adapters.kinds_of_layers()
        )
    }

    fn kinds_of_layers(&self) -> String {
        let kinds: BTreeSet<&str> = self.layers.keys().map(|layer| last_word(layer)).collect();
        format!(
            "{} layers ({})",
            self.layers.len(),
            Vec::from_iter(kinds).join(", ")
        )
    }
}

/// The adapters that `checkpoint` records.
pub(crate) fn adapters_in(checkpoint: &Checkpoint) -> Result<Option<Adapters>> {
    let recorded = checkpoint.manifest().metadata.get(ADAPTERS);
    recorded
        .map(Adapters::deserialize)
        .transpose()
        .map_err(|error| {
            Error::Input(format!(
                "{} holds adapters that this release cannot read ({error}); upgrade Ashloom",
                checkpoint.folder()
            ))
        })
}

fn last_word(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// Whether `target` is all of a module's `name`, or its last words.
pub(super) fn names_module(target: &str, name: &str) -> bool {
    name.strip_suffix(target)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn selects(target: &str, name: &str) -> bool {
    names_module(target, name) || Pattern::from(target).matches(name)
}

/// The names of the modules around the parameter at `path`, and then `path` itself.
pub(super) fn modules_of(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.')
        .map(|(end, _)| &path[..end])
        .chain([path])
}

/// Each layer that can take an adapter, with its weight. A table that the embedding looks up cannot, so
/// neither can an output layer that is tied to it.
pub(super) fn adaptable_layers(model: &Model) -> impl Iterator<Item = (&str, &Param)> {
    let is_looked_up =
        |param: &Param| param.is_table() && model.parts()[0].params().contains(&param.index());
    let weights = model
        .params()
        .iter()
        .filter(move |param| !is_looked_up(param));
    weights.filter_map(|param| Some((param.layer_name()?, param)))
}

fn targeted_layers(
    model: &Model,
    targets: &[String],
    whole: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    let head = &model.parts()[model.block_count() + 1];
    let is_default =
        |weight: &Param| !weight.is_table() && !head.params().contains(&weight.index());
    let candidates: Vec<_> = adaptable_layers(model)
        .filter(|(_, weight)| !whole.contains(weight.path()))
        .collect();

    let all_linear = [ALL_LINEAR.to_owned()];
    let targets = if targets.is_empty() {
        &all_linear
    } else {
        targets
    };
    let mut layers = BTreeSet::new();
    for target in targets {
        let mut selected = candidates.clone();
        selected.retain(|&(name, weight)| match target.as_str() {
            ALL_LINEAR => is_default(weight),
            _ => selects(target, name),
        });
        if selected.is_empty() {
            let known: BTreeSet<&str> =
                candidates.iter().map(|(name, _)| last_word(name)).collect();
            return Err(Error::Input(format!(
                "`{target}` in lora.targets matches no layer that can take an adapter, which embeddings, a tied \
                 output layer, routers, experts and modules in lora.train_whole cannot; {}",
                suggest(target, known)
            )));
        }
        layers.extend(selected.into_iter().map(|(name, _)| name.to_owned()));
    }
    Ok(layers)
}

fn whole_params(model: &Model, modules: &[String]) -> Result<BTreeSet<String>> {
    let own_params = || model.params().iter().filter(|param| !param.is_adapter());
    let mut paths = BTreeSet::new();
    for module in modules {
        let is_within = |path: &str| modules_of(path).any(|name| selects(module, name));
        // A tied output layer is known by its own name too.
        let copies = &model.published_forms().copies;
        let is_tied = |param: &Param| {
            copies
                .iter()
                .any(|(copy, path)| path == param.path() && is_within(copy))
        };
        let has_own = own_params().any(|param| is_within(param.path()));
        let found: Vec<_> = own_params()
            .filter(|param| {
                if has_own {
                    is_within(param.path())
                } else {
                    is_tied(param)
                }
            })
            .collect();
        if found.is_empty() {
            let known: BTreeSet<&str> = own_params()
                .filter_map(|param| param.path().rsplit('.').nth(1))
                .collect();
            return Err(Error::Input(format!(
                "`{module}` in lora.train_whole matches no module; {}",
                suggest(module, known)
            )));
        }
        paths.extend(found.into_iter().map(|param| param.path().to_owned()));
    }
    Ok(paths)
}
