//! The sizes of Llama, and of its sparse relatives, that can be asked for by name.

use serde_json::json;

use super::sparse::{MixtralConfig, Qwen3MoeConfig};
use super::variants::LlamaConfig;

impl LlamaConfig {
    /// `llama-tiny`: 4 layers of width 128 over bytes, which trains in a minute on a laptop.
    pub fn tiny() -> Self {
        Self {
            vocab_size: 256,
            hidden_size: 128,
            intermediate_size: 384,
            num_hidden_layers: 4,
            num_attention_heads: 4,
            max_position_embeddings: 1024,
            ..Self::default()
        }
    }

    /// The presets, by name. The Llama 3 sizes have Llama 3.1's context length and rotary scaling.
    pub fn presets() -> Vec<(&'static str, Self)> {
        let llama3_8b = Self {
            hidden_size: 4096,
            intermediate_size: 14_336,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            ..Self::llama3()
        };
        let llama3_70b = Self {
            hidden_size: 8192,
            intermediate_size: 28_672,
            num_hidden_layers: 80,
            num_attention_heads: 64,
            ..Self::llama3()
        };
        let llama3_405b = Self {
            hidden_size: 16_384,
            intermediate_size: 53_248,
            num_hidden_layers: 126,
            num_attention_heads: 128,
            ..Self::llama3()
        };
        vec![
            ("llama-tiny", Self::tiny()),
            ("llama3-8b", llama3_8b),
            ("llama3-70b", llama3_70b),
            ("llama3-405b", llama3_405b),
        ]
    }

    /// What all sizes of Llama 3.1 have in common.
    fn llama3() -> Self {
        let rope_scaling = json!({
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        });
        Self {
            vocab_size: 128_256,
            num_key_value_heads: Some(8),
            max_position_embeddings: 131_072,
            rms_norm_eps: 1e-5,
            rope_theta: Some(500_000.0),
            rope_scaling: rope_scaling.as_object().cloned(),
            ..Self::default()
        }
    }
}

impl Qwen3MoeConfig {
    /// `moe-tiny`: `llama-tiny`'s sizes, with each MLP replaced by 2 of 8 experts of half its width.
    pub fn moe_tiny() -> Self {
        let mut config = Self {
            vocab_size: 256,
            hidden_size: 128,
            intermediate_size: 384,
            num_hidden_layers: 4,
            num_attention_heads: 4,
            max_position_embeddings: 1024,
            ..Self::default()
        };
        config.variant.moe_intermediate_size = 192;
        config.variant.norm_topk_prob = true;
        config.variant.experts.num_experts = Some(8);
        config.variant.experts.num_experts_per_tok = Some(2);
        config.variant.experts.router_aux_loss_coef = Some(0.01);
        config
    }

    /// The presets, by name.
    pub fn sparse_presets() -> Vec<(&'static str, Self)> {
        let mut qwen3_30b = Self {
            num_hidden_layers: 48,
            head_dim: Some(128),
            max_position_embeddings: 40_960,
            rope_theta: Some(1e6),
            ..Self::default()
        };
        qwen3_30b.variant.norm_topk_prob = true;
        vec![("moe-tiny", Self::moe_tiny()), ("qwen3-30b-a3b", qwen3_30b)]
    }
}

impl MixtralConfig {
    /// `mixtral-8x7b`.
    pub fn mixtral_8x7b() -> Self {
        let mut config = Self {
            max_position_embeddings: 32_768,
            ..Self::default()
        };
        config.variant.experts.router_aux_loss_coef = Some(0.02);
        config
    }
}
