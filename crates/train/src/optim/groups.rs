//! Parameter groups: from `[optim]` and `[[optim.group]]` to how each parameter is trained.
//!
//! Unlike in PyTorch, a parameter may be in several groups. Each setting comes from the last
//! matching group that states it, or else from `[optim]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::{Model, Optimizer, Param};
use ashloom_parallel::Training;

use super::adamw::AdamW;
use super::ema::Ema;
use super::muon::Muon;
use super::sgd::Sgd;
use crate::config::OptimSection;
use crate::error::suggest;
use crate::{Error, Result};

/// Optimizers by name.
type Optimizers = BTreeMap<String, Arc<dyn Optimizer>>;

/// How each parameter of `model` is trained, by its index; `None` for a frozen parameter.
///
/// The `custom` optimizers are added to the built-in ones, and replace any of the same name.
pub(crate) fn assign(
    model: &Model,
    optim: &OptimSection,
    custom: &Optimizers,
) -> Result<Vec<Option<Training>>> {
    let mut optimizers = builtin_optimizers(optim);
    optimizers.extend(custom.clone());
    if let Some(decay) = optim.ema_decay {
        for optimizer in optimizers.values_mut() {
            *optimizer = Arc::new(Ema::new(optimizer.clone(), decay)?);
        }
    }
    check_optimizer_names(optim, &optimizers)?;
    check_patterns(model, optim)?;

    let mut training = Vec::new();
    for param in model.params() {
        training.push(training_of(model, param, optim, &optimizers)?);
    }

    if training.iter().all(Option::is_none) {
        return Err(Error::Input(
            "every parameter is frozen; add a later optim.group with frozen = false".into(),
        ));
    }
    Ok(training)
}

fn builtin_optimizers(optim: &OptimSection) -> Optimizers {
    let adamw = AdamW::new(optim.betas, optim.eps);
    let sgd = optim.momentum.map(Sgd::new).unwrap_or_default();
    let muon = optim.momentum.map(Muon::new).unwrap_or_default();

    let mut optimizers = Optimizers::new();
    optimizers.insert("adamw".into(), Arc::new(adamw));
    optimizers.insert("sgd".into(), Arc::new(sgd));
    optimizers.insert("muon".into(), Arc::new(muon));
    optimizers
}

fn check_optimizer_names(optim: &OptimSection, optimizers: &Optimizers) -> Result<()> {
    let group_names = optim
        .group
        .iter()
        .filter_map(|group| group.optimizer.as_ref());
    for name in group_names.chain([&optim.name]) {
        if !optimizers.contains_key(name) {
            let suggestion = suggest(name, optimizers.keys().map(String::as_str));
            return Err(Error::Input(format!(
                "there is no optimizer `{name}`; {suggestion}"
            )));
        }
    }
    Ok(())
}

/// Refuses a group that matches no parameter, which is most likely a typing error.
fn check_patterns(model: &Model, optim: &OptimSection) -> Result<()> {
    let params = model.params();
    for group in &optim.group {
        let pattern = &group.pattern;
        if !params.iter().any(|param| pattern.matches(param.path())) {
            // The middle parameter is in a block, so its path is a typical one.
            let example = params.get(params.len() / 2).map_or("", Param::path);
            return Err(Error::Input(format!(
                "the pattern `{pattern}` of an optim.group matches no parameter; it must match a whole path such as \
                 `{example}`, with * for any text"
            )));
        }
    }
    Ok(())
}

fn training_of(
    model: &Model,
    param: &Param,
    optim: &OptimSection,
    optimizers: &Optimizers,
) -> Result<Option<Training>> {
    let overrides = Overrides::of(param, optim);
    if overrides
        .frozen
        .unwrap_or(model.is_frozen_by_adapters(param))
    {
        return Ok(None);
    }

    let dimensions = param.of_one_expert().axes().len();
    let name = match overrides.optimizer {
        Some("muon") if dimensions != 2 => {
            return Err(Error::Input(format!(
                "Muon is for matrices, and `{}` is none; narrow its group's pattern",
                param.path()
            )));
        }
        Some(name) => name,
        None if optim.name == "muon" && !suits_muon(model, param) => "adamw",
        None => &optim.name,
    };

    // By default, biases and the weights of norms do not decay.
    let default_decay = if dimensions >= 2 {
        optim.weight_decay
    } else {
        0.0
    };
    let weight_decay = overrides.weight_decay.unwrap_or(default_decay);

    let mut training = Training::new(optimizers[name].clone(), weight_decay);
    training.lr_scale = overrides.lr_scale.unwrap_or(1.0);
    Ok(Some(training))
}

/// Muon is meant for the matrices inside the blocks, not for the embedding or the output head.
fn suits_muon(model: &Model, param: &Param) -> bool {
    let embedding = &model.parts()[0];
    let head = &model.parts()[model.block_count() + 1];
    let is_in_embedding = embedding.params().contains(&param.index());
    let is_in_head = head.params().contains(&param.index());
    param.of_one_expert().axes().len() == 2 && !is_in_embedding && !is_in_head
}

/// The settings that the groups state for one parameter.
#[derive(Default)]
struct Overrides<'a> {
    optimizer: Option<&'a str>,
    lr_scale: Option<f64>,
    weight_decay: Option<f64>,
    frozen: Option<bool>,
}

impl<'a> Overrides<'a> {
    fn of(param: &Param, optim: &'a OptimSection) -> Self {
        let mut merged = Self::default();
        for group in &optim.group {
            if group.pattern.matches(param.path()) {
                merged.optimizer = group.optimizer.as_deref().or(merged.optimizer);
                merged.lr_scale = group.lr_scale.or(merged.lr_scale);
                merged.weight_decay = group.weight_decay.or(merged.weight_decay);
                merged.frozen = group.frozen.or(merged.frozen);
            }
        }
        merged
    }
}
