//! From `[optim]` and its groups to how each parameter is trained.

use std::collections::BTreeMap;
use std::sync::Arc;

use ashloom_core::{Model, Optimizer, Param};
use ashloom_parallel::Training;

use super::{AdamW, Muon, Sgd};
use crate::config::OptimSection;
use crate::error::suggest;
use crate::{Error, Result};

/// For each parameter, its training or `None` if it is frozen. `custom` optimizers are added to the built-in ones.
pub(crate) fn assign(
    model: &Model,
    optim: &OptimSection,
    custom: &BTreeMap<String, Arc<dyn Optimizer>>,
) -> Result<Vec<Option<Training>>> {
    let mut optimizers = BTreeMap::<&str, Arc<dyn Optimizer>>::new();
    optimizers.insert("adamw", Arc::new(AdamW::new(optim.betas, optim.eps)));
    optimizers.insert(
        "sgd",
        Arc::new(optim.momentum.map_or_else(Sgd::default, Sgd::new)),
    );
    optimizers.insert(
        "muon",
        Arc::new(optim.momentum.map_or_else(Muon::default, Muon::new)),
    );
    optimizers.extend(
        custom
            .iter()
            .map(|(name, optimizer)| (name.as_str(), optimizer.clone())),
    );
    let mut names = optim
        .group
        .iter()
        .filter_map(|group| group.optimizer.as_deref())
        .chain([&*optim.name]);
    if let Some(name) = names.find(|name| !optimizers.contains_key(name)) {
        return Err(Error::Input(format!(
            "there is no optimizer `{name}`; {}",
            suggest(name, optimizers.keys().copied())
        )));
    }
    let paths = || model.params().iter().map(Param::path);
    if let Some(group) = optim
        .group
        .iter()
        .find(|group| !paths().any(|path| group.pattern.matches(path)))
    {
        return Err(Error::Input(format!(
            "the pattern `{}` of an optim.group matches no parameter; it must match a whole path such as `{}`, with * for any text",
            group.pattern,
            paths().nth(model.params().len() / 2).unwrap_or_default()
        )));
    }

    let outer_parts = [&model.parts()[0], &model.parts()[model.block_count() + 1]];
    let training_of = |param: &Param| {
        let groups = || {
            optim
                .group
                .iter()
                .rev()
                .filter(|group| group.pattern.matches(param.path()))
        };
        if groups().find_map(|group| group.frozen) == Some(true) {
            return Ok(None);
        }
        let is_matrix = param.axes().len() == 2;
        let suits_muon = is_matrix
            && !outer_parts
                .iter()
                .any(|part| part.params().contains(&param.index()));
        let name = match groups().find_map(|group| group.optimizer.as_deref()) {
            Some("muon") if !is_matrix => {
                return Err(Error::Input(format!(
                    "Muon is for matrices, and `{}` is none; narrow its group's pattern",
                    param.path()
                )));
            }
            Some(name) => name,
            None if optim.name == "muon" && !suits_muon => "adamw",
            None => &optim.name,
        };
        let usual_decay = if param.axes().len() >= 2 {
            optim.weight_decay
        } else {
            0.0
        };
        let mut training = Training::new(
            optimizers[name].clone(),
            groups()
                .find_map(|group| group.weight_decay)
                .unwrap_or(usual_decay),
        );
        training.lr_scale = groups().find_map(|group| group.lr_scale).unwrap_or(1.0);
        Ok(Some(training))
    };
    let training: Vec<_> = model
        .params()
        .iter()
        .map(training_of)
        .collect::<Result<_>>()?;
    if training.iter().all(Option::is_none) {
        return Err(Error::Input(
            "every parameter is frozen; add a later optim.group with frozen = false".into(),
        ));
    }
    Ok(training)
}
