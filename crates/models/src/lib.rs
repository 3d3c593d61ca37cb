//! The built-in models, written in Ashloom's public language and configured by Hugging Face's
//! `config.json`.
//!
//! Each model's `mod.rs` holds the whole network, from token ids to logits. The files beside it
//! read and check the configuration.
//!
//! This crate depends on `ashloom-core` alone, so nothing in it can know how a model is spread
//! over ranks.

mod check;
mod deepseek;
mod gemma;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod llama;
mod olmo2;
mod parts;
mod qwen3_5;

pub use deepseek::DeepseekV3Config;
pub use gemma::{Gemma2, Gemma2Config, Gemma3, Gemma3Config, GemmaConfig};
pub use gpt_neox::GptNeoxConfig;
pub use gpt_oss::GptOssConfig;
pub use gpt2::Gpt2Config;
pub use llama::{
    ExpertSettings, FamilyConfig, Llama, LlamaBlock, LlamaConfig, Mistral, MistralConfig, Mixtral,
    MixtralConfig, Olmoe, OlmoeConfig, Qwen2, Qwen2Config, Qwen3, Qwen3Config, Qwen3Moe,
    Qwen3MoeConfig, QwenWindows,
};
pub use olmo2::Olmo2Config;
pub use qwen3_5::{
    Qwen3_5Config, Qwen3_5Dense, Qwen3_5FamilyConfig, Qwen3_5MoeConfig, Qwen3_5Sparse,
};
