//! Which adapters a model has: from `[lora]`, from a PEFT folder, or from a checkpoint's record.

mod adapters;
mod peft;

pub(crate) use adapters::{ADAPTERS, Adapters, adapters_in};
pub(crate) use peft::PeftConfig;
