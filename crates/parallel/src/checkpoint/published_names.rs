//! Finds a model's parameters among the names in published files.
//!
//! A file may spell a name in another way than the model does: with the marks of PyTorch's wrappers,
//! without an optional prefix, or with a family's older words. Experts may be stacked in one tensor,
//! or each have its own.

use std::collections::{BTreeMap, BTreeSet};

use ashloom_core::{Model, Param};
use ashloom_store::Published;

/// The parts that PyTorch's wrappers put into the names of a state dict: `torch.compile`, activation
/// checkpointing, FSDP and PEFT. DDP's `module` and [`PEFT_PREFIX`] come only at the start.
const WRAPPERS: [&str; 4] = [
    "base_layer",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
];

const PEFT_PREFIX: &str = "base_model.model.";

/// The stored tensors that hold one parameter, by their names in the files.
pub(super) enum Source {
    /// The tensor of [`Param::published_as`].
    One(String),
    /// A matrix for each expert.
    ByExpert(Vec<String>),
}

/// `name` as the model would have saved it without PyTorch's wrappers, and outside any larger model.
pub fn unwrapped(model: &Model, name: &str) -> String {
    let name = name.strip_prefix(PEFT_PREFIX).unwrap_or(name);
    let parts = name.split('.').filter(|part| !WRAPPERS.contains(part));
    let parts: Vec<_> = parts.skip_while(|&part| part == "module").collect();
    model.published_forms().with_own_prefix(&parts.join("."))
}

/// The source of each parameter, by its index. A tensor that the files lack gets its usual name,
/// for the error that follows.
pub(super) fn find_sources(model: &Model, files: &Published) -> Vec<Source> {
    let forms = model.published_forms();
    let prefix = forms.optional_prefix.as_deref().unwrap_or_default();
    let stored: BTreeSet<&str> = files.tensors().map(|(name, _)| name).collect();
    let by_plain_name: BTreeMap<String, &str> = stored
        .iter()
        .map(|&name| (forms.respelled(&unwrapped(model, name)), name))
        .collect();
    let find = |name: &str| {
        let plain_name = forms.respelled(name);
        let found = stored
            .get(name)
            .or_else(|| by_plain_name.get(&plain_name))
            .or_else(|| by_plain_name.get(plain_name.strip_prefix(prefix)?));
        found.map(|&name| name.to_owned())
    };

    let source_of = |param: &Param| {
        let (name, _) = param.published_as();
        // safetensors' `save_model` keeps a tied weight under whichever of its names comes first.
        let mut copies = forms.copies.iter().filter(|(_, path)| path == param.path());
        let found = find(name).or_else(|| copies.find_map(|(copy, _)| find(copy)));

        match (found, param.experts()) {
            (Some(found), _) => Source::One(found),
            (None, None) => Source::One(name.to_owned()),
            (None, Some(experts)) => {
                let names = (0..experts).map(|expert| forms.name_of_expert(param, expert));
                Source::ByExpert(names.map(|name| find(&name).unwrap_or(name)).collect())
            }
        }
    };
    model.params().iter().map(source_of).collect()
}
