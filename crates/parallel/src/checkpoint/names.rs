//! The names under which a checkpoint holds what is not a weight.

use ashloom_core::{Param, StateSpec};

/// The key of the manifest's metadata that describes the layout which wrote it.
pub const LAYOUT: &str = "layout";

/// The key of the manifest's metadata that counts the updates of each parameter.
pub(super) const UPDATES: &str = "optimizer_updates";

/// The name of the optimizer state that is a moving average of the weight.
pub const AVERAGE: &str = "ema";

/// The name of the state that is a trained weight's first value, which the frozen model computes with.
const FIRST_VALUE: &str = "reference";

const STATE_PREFIX: &str = "optimizer/";

pub(super) fn state_name(param: &Param, spec: &StateSpec) -> String {
    format!("{STATE_PREFIX}{}/{}", param.path(), spec.name)
}

pub(super) fn average_name(param: &Param) -> String {
    state_name(param, &StateSpec::per_value(AVERAGE))
}

pub(super) fn first_value_name(param: &Param) -> String {
    state_name(param, &StateSpec::per_value(FIRST_VALUE))
}

/// The path of the parameter that a checkpoint's tensor is optimizer state of; `None` for a weight.
pub fn param_of_state(tensor: &str) -> Option<&str> {
    let (path, _state) = tensor.strip_prefix(STATE_PREFIX)?.split_once('/')?;
    Some(path)
}
