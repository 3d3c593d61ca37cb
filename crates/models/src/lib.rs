//! GPT-2 and the Llama family, written in Ashloom's language and configured by Hugging Face's `config.json`.
//!
//! This crate depends on `ashloom-core` alone, so nothing in it can know how a model is spread over ranks.

mod gpt2;
mod llama;

pub use gpt2::Gpt2Config;
pub use llama::{
    FamilyConfig, Llama, LlamaBlock, LlamaConfig, Mistral, MistralConfig, Qwen2, Qwen2Config,
    Qwen3, Qwen3Config, QwenWindows,
};

use ashloom_core::{Error, Result};

/// Refuses a configuration unless `holds`.
fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::Config(otherwise()))
    }
}

/// Refuses a size of zero, naming its key.
fn require_positive(sizes: &[(&str, usize)]) -> Result<()> {
    sizes
        .iter()
        .try_for_each(|&(key, size)| require(size > 0, || format!("`{key}` is 0; give at least 1")))
}
