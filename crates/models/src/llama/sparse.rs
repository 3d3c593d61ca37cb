//! The members of the Llama family whose MLPs are mixtures of experts: their own keys in
//! `config.json`, their defaults, and the `BlockOptions` that follow.

use ashloom_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::config::{BlockOptions, FamilyConfig, QkNorm, SparseMlp, Variant};
use super::variants::sliding_window;
use crate::check::require_positive;

/// Mixtral: Mistral with a few large experts.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::MixtralConfig;
/// let mut config = MixtralConfig::mixtral_8x7b();
/// config.num_hidden_layers = 4;
/// config.variant.experts.num_local_experts = Some(4);
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
pub type MixtralConfig = FamilyConfig<Mixtral>;

/// Qwen3-MoE: Qwen3 with many small experts, in all blocks or in some.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::Qwen3MoeConfig;
/// let mut config = Qwen3MoeConfig::moe_tiny();
/// config.variant.experts.num_experts = Some(16);
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
pub type Qwen3MoeConfig = FamilyConfig<Qwen3Moe>;

/// OLMoE: Llama with many small experts, and with norms over all heads' queries and keys.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::OlmoeConfig;
/// let mut config = OlmoeConfig::default();
/// config.num_hidden_layers = 4;
/// config.variant.experts.num_experts = Some(16);
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
pub type OlmoeConfig = FamilyConfig<Olmoe>;

/// The settings of the experts and their router. Each that is left out has its family's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ExpertSettings {
    /// The number of experts in a block.
    pub num_experts: Option<usize>,
    /// The other name that transformers has for `num_experts`.
    pub num_local_experts: Option<usize>,
    /// How many experts each token uses.
    pub num_experts_per_tok: Option<usize>,
    /// The weight of the balance loss.
    pub router_aux_loss_coef: Option<f64>,
    /// The weight of the router's z-loss, by default 0. transformers does not read it.
    pub router_z_loss_coef: Option<f64>,
}

/// What a family has where its `config.json` is silent.
struct ExpertDefaults {
    experts: usize,
    per_token: usize,
    balance_loss: f64,
}

impl ExpertSettings {
    /// Experts of the model's `intermediate_size` in each of `layers` blocks.
    fn resolve(
        &self,
        defaults: ExpertDefaults,
        is_normalized: bool,
        layers: usize,
    ) -> Result<SparseMlp> {
        if let (Some(count), Some(other)) = (self.num_experts, self.num_local_experts)
            && count != other
        {
            return Err(Error::Config(format!(
                "`num_experts` ({count}) and `num_local_experts` ({other}) are one setting; make them equal"
            )));
        }
        let experts = self
            .num_experts
            .or(self.num_local_experts)
            .unwrap_or(defaults.experts);
        let per_token = self.num_experts_per_tok.unwrap_or(defaults.per_token);
        if !(1..=experts).contains(&per_token) {
            return Err(Error::Config(format!(
                "`num_experts_per_tok` is {per_token}, and there are {experts} experts; give at least 1 and at most all"
            )));
        }

        Ok(SparseMlp {
            experts,
            per_token,
            width: None,
            is_normalized,
            balance_loss: self.router_aux_loss_coef.unwrap_or(defaults.balance_loss) as f32,
            z_loss: self.router_z_loss_coef.unwrap_or(0.0) as f32,
            // One block too many is enough for the model to be refused.
            layers: (0..layers.min(ashloom_core::Model::MOST_BLOCKS + 1)).collect(),
        })
    }
}

/// Mixtral's own settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Mixtral {
    /// How many tokens each token sees, itself included.
    pub sliding_window: Option<usize>,
    /// Noise on the experts' input, which must be 0.
    pub router_jitter_noise: f64,
    /// The experts; by default 2 of 8, with a balance loss of 0.001.
    #[serde(flatten)]
    pub experts: ExpertSettings,
}

impl Variant for Mixtral {
    const MODEL_TYPE: &'static str = "mixtral";
    const CLASS: &'static str = "MixtralForCausalLM";
    const SPELLINGS: &'static [(&'static str, &'static str)] = &[
        (".mlp.", ".block_sparse_moe."),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
    ];

    fn adjust_defaults(config: MixtralConfig) -> MixtralConfig {
        MixtralConfig {
            intermediate_size: 14_336,
            num_key_value_heads: Some(8),
            max_position_embeddings: 131_072,
            rms_norm_eps: 1e-5,
            rope_theta: Some(1e6),
            ..config
        }
    }

    fn block_options(&self, layers: usize) -> Result<BlockOptions> {
        if self.router_jitter_noise != 0.0 {
            return Err(Error::Config(
                "`router_jitter_noise` is not implemented; set it to 0".into(),
            ));
        }
        let defaults = ExpertDefaults {
            experts: 8,
            per_token: 2,
            balance_loss: 0.001,
        };
        Ok(BlockOptions {
            sliding_window: sliding_window(self.sliding_window, 0, None, layers)?,
            sparse_mlp: Some(self.experts.resolve(defaults, true, layers)?),
            ..BlockOptions::default()
        })
    }
}

/// Qwen3-MoE's own settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Qwen3Moe {
    /// Whether attention's linear layers have biases.
    pub attention_bias: bool,
    /// Whether all layers have a sliding window.
    pub use_sliding_window: bool,
    /// How many tokens each token then sees, itself included.
    pub sliding_window: Option<usize>,
    /// The width of one expert. `intermediate_size` is that of a dense MLP.
    pub moe_intermediate_size: usize,
    /// Whether the weights of a token's experts add up to 1.
    pub norm_topk_prob: bool,
    /// Block `i` has experts only if this divides `i + 1`.
    pub decoder_sparse_step: usize,
    /// Blocks that have a dense MLP in any case.
    pub mlp_only_layers: Option<Vec<usize>>,
    /// The experts; by default 8 of 128, with a balance loss of 0.001.
    #[serde(flatten)]
    pub experts: ExpertSettings,
}

impl Default for Qwen3Moe {
    fn default() -> Self {
        Self {
            attention_bias: false,
            use_sliding_window: false,
            sliding_window: Some(4096),
            moe_intermediate_size: 768,
            norm_topk_prob: false,
            decoder_sparse_step: 1,
            mlp_only_layers: None,
            experts: ExpertSettings::default(),
        }
    }
}

impl Variant for Qwen3Moe {
    const MODEL_TYPE: &'static str = "qwen3_moe";
    const CLASS: &'static str = "Qwen3MoeForCausalLM";

    fn adjust_defaults(config: Qwen3MoeConfig) -> Qwen3MoeConfig {
        Qwen3MoeConfig {
            vocab_size: 151_936,
            hidden_size: 2048,
            intermediate_size: 6144,
            num_hidden_layers: 24,
            num_key_value_heads: Some(4),
            max_position_embeddings: 32_768,
            ..config
        }
    }

    fn block_options(&self, layers: usize) -> Result<BlockOptions> {
        require_positive(&[
            ("moe_intermediate_size", self.moe_intermediate_size),
            ("decoder_sparse_step", self.decoder_sparse_step),
        ])?;
        let defaults = ExpertDefaults {
            experts: 128,
            per_token: 8,
            balance_loss: 0.001,
        };
        let mut sparse_mlp = self
            .experts
            .resolve(defaults, self.norm_topk_prob, layers)?;
        sparse_mlp.width = Some(self.moe_intermediate_size);
        sparse_mlp
            .layers
            .retain(|layer| (layer + 1).is_multiple_of(self.decoder_sparse_step));
        for layer in self.mlp_only_layers.iter().flatten() {
            sparse_mlp.layers.remove(layer);
        }

        let window = self.sliding_window.filter(|_| self.use_sliding_window);
        Ok(BlockOptions {
            qkv_bias: self.attention_bias,
            output_bias: self.attention_bias,
            qk_norm: Some(QkNorm::EachHead),
            sliding_window: sliding_window(window, 0, None, layers)?,
            sparse_mlp: Some(sparse_mlp),
            ..BlockOptions::default()
        })
    }
}

/// OLMoE's own settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Olmoe {
    /// Whether attention's linear layers have biases.
    pub attention_bias: bool,
    /// A bound on the size of each value of the queries, keys and values.
    pub clip_qkv: Option<f64>,
    /// Whether the weights of a token's experts add up to 1.
    pub norm_topk_prob: bool,
    /// The experts; by default 8 of 64, with a balance loss of 0.01.
    #[serde(flatten)]
    pub experts: ExpertSettings,
}

impl Variant for Olmoe {
    const MODEL_TYPE: &'static str = "olmoe";
    const CLASS: &'static str = "OlmoeForCausalLM";

    fn adjust_defaults(config: OlmoeConfig) -> OlmoeConfig {
        OlmoeConfig {
            vocab_size: 50_304,
            hidden_size: 2048,
            intermediate_size: 2048,
            num_hidden_layers: 16,
            num_attention_heads: 16,
            max_position_embeddings: 4096,
            rms_norm_eps: 1e-5,
            ..config
        }
    }

    fn block_options(&self, layers: usize) -> Result<BlockOptions> {
        if let Some(bound) = self.clip_qkv
            && bound <= 0.0
        {
            return Err(Error::Config(format!(
                "`clip_qkv` is {bound}; give a positive bound, or null"
            )));
        }
        let defaults = ExpertDefaults {
            experts: 64,
            per_token: 8,
            balance_loss: 0.01,
        };
        Ok(BlockOptions {
            qkv_bias: self.attention_bias,
            output_bias: self.attention_bias,
            qk_norm: Some(QkNorm::AllHeads),
            clip_qkv: self.clip_qkv.map(|bound| bound as f32),
            sparse_mlp: Some(
                self.experts
                    .resolve(defaults, self.norm_topk_prob, layers)?,
            ),
            ..BlockOptions::default()
        })
    }
}
