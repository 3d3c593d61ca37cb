//! DeepSeek-V3's `config.json`.

use ashloom_core::nn::{RopeParameters, Rotary, RouterConfig};
use ashloom_core::{Axis, Error, Init, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{require_activation, require_positive, require_whole_heads};

/// DeepSeek-V3, with transformers' names and defaults.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::DeepseekV3Config;
/// let mut config = DeepseekV3Config::default();
/// config.num_hidden_layers = 4;
/// config.n_routed_experts = 32;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeepseekV3Config {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the hidden state.
    pub hidden_size: usize,
    /// The width of a dense MLP.
    pub intermediate_size: usize,
    /// The number of blocks.
    pub num_hidden_layers: usize,
    /// The number of heads, each of which has keys and values of its own.
    pub num_attention_heads: usize,
    /// The width of the queries' latent, if they have one.
    pub q_lora_rank: Option<usize>,
    /// The width of the keys' and values' latent.
    pub kv_lora_rank: usize,
    /// The values of a query or key that are not rotated.
    pub qk_nope_head_dim: usize,
    /// The values of a query or key that are rotated.
    pub qk_rope_head_dim: usize,
    /// The size of a head's values.
    pub v_head_dim: usize,
    /// How many blocks at the start have a dense MLP.
    pub first_k_dense_replace: usize,
    /// The width of one expert.
    pub moe_intermediate_size: usize,
    /// The number of experts that the router chooses from.
    pub n_routed_experts: usize,
    /// The number of experts that every token goes through.
    pub n_shared_experts: usize,
    /// How many routed experts each token uses.
    pub num_experts_per_tok: usize,
    /// The number of groups of experts.
    pub n_group: usize,
    /// How many groups each token may use.
    pub topk_group: usize,
    /// Whether the weights of a token's experts add up to 1, before they are scaled.
    pub norm_topk_prob: bool,
    /// Multiplies the weights of the routed experts.
    pub routed_scaling_factor: f64,
    /// How far the router's bias moves in a step. The paper has 0.001; transformers never moves it.
    pub router_bias_update_rate: f64,
    /// The weight of the balance loss. The paper has 0.0001; transformers has no such loss.
    pub router_aux_loss_coef: f64,
    /// The router's scores, which must be `sigmoid`.
    pub scoring_func: String,
    /// Whether published files have a block for predicting further tokens, which is skipped.
    pub num_nextn_predict_layers: usize,
    /// The activation of every MLP, which must be `silu`.
    pub hidden_act: String,
    /// The longest sequence.
    pub max_position_embeddings: usize,
    /// The standard deviation of fresh weights.
    pub initializer_range: f64,
    /// Added to the mean square in each norm of the hidden state.
    pub rms_norm_eps: f64,
    /// Whether the output layer is the embedding.
    pub tie_word_embeddings: bool,
    /// Whether the projections to the latents and out of attention have biases.
    pub attention_bias: bool,
    /// The dropout rate of attention weights.
    pub attention_dropout: f64,
    /// Whether a rotated pair is two neighbours.
    pub rope_interleave: bool,
    /// The base of the rotary frequencies, unless `rope_parameters` has one; by default 10,000.
    pub rope_theta: Option<f64>,
    /// The scaling of rotary frequencies, as written before transformers 5.
    pub rope_scaling: Option<Map<String, Value>>,
    /// The base and scaling of rotary frequencies, as transformers 5 writes them.
    pub rope_parameters: Option<Map<String, Value>>,
}

impl Default for DeepseekV3Config {
    fn default() -> Self {
        Self {
            vocab_size: 129_280,
            hidden_size: 7168,
            intermediate_size: 18_432,
            num_hidden_layers: 61,
            num_attention_heads: 128,
            q_lora_rank: Some(1536),
            kv_lora_rank: 512,
            qk_nope_head_dim: 128,
            qk_rope_head_dim: 64,
            v_head_dim: 128,
            first_k_dense_replace: 3,
            moe_intermediate_size: 2048,
            n_routed_experts: 256,
            n_shared_experts: 1,
            num_experts_per_tok: 8,
            n_group: 8,
            topk_group: 4,
            norm_topk_prob: true,
            routed_scaling_factor: 2.5,
            router_bias_update_rate: 0.0,
            router_aux_loss_coef: 0.0,
            scoring_func: "sigmoid".into(),
            num_nextn_predict_layers: 0,
            hidden_act: "silu".into(),
            max_position_embeddings: 4096,
            initializer_range: 0.02,
            rms_norm_eps: 1e-6,
            tie_word_embeddings: false,
            attention_bias: false,
            attention_dropout: 0.0,
            rope_interleave: true,
            rope_theta: None,
            rope_scaling: None,
            rope_parameters: None,
        }
    }
}

/// What the rotary settings mean for every block's attention.
pub(super) struct Rope {
    pub rotary: Rotary,
    pub score_scale: f32,
}

impl DeepseekV3Config {
    pub(super) fn check(&self) -> Result<()> {
        require_positive(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
            ("kv_lora_rank", self.kv_lora_rank),
            ("qk_nope_head_dim", self.qk_nope_head_dim),
            ("v_head_dim", self.v_head_dim),
            ("moe_intermediate_size", self.moe_intermediate_size),
            ("max_position_embeddings", self.max_position_embeddings),
            ("q_lora_rank", self.q_lora_rank.unwrap_or(1)),
        ])?;
        require_activation("hidden_act", &self.hidden_act, &["silu", "swish"])?;
        require_activation("scoring_func", &self.scoring_func, &["sigmoid"])?;
        if [self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim]
            .iter()
            .any(|&width| width > 65_536)
        {
            return Err(Error::Config(
                "`kv_lora_rank`, `qk_nope_head_dim` and `v_head_dim` must be at most 65,536".into(),
            ));
        }
        Ok(())
    }

    pub(super) fn init(&self) -> Init {
        Init::Normal(self.initializer_range as f32)
    }

    pub(super) fn embed(&self) -> Axis {
        Axis::new("embed", self.hidden_size)
    }

    pub(super) fn q_latent(&self) -> Option<Axis> {
        self.q_lora_rank.map(|width| Axis::new("q_latent", width))
    }

    pub(super) fn kv_latent(&self) -> Axis {
        Axis::new("kv_latent", self.kv_lora_rank)
    }

    pub(super) fn router(&self) -> RouterConfig {
        RouterConfig::sigmoid(self.init())
            .with_balancing_bias(self.router_bias_update_rate as f32)
            .with_balance_loss(self.router_aux_loss_coef as f32)
            .with_groups(self.n_group, self.topk_group)
            .with_normalization(self.norm_topk_prob)
            .with_scale(self.routed_scaling_factor as f32)
    }

    pub(super) fn rope(&self) -> Result<Rope> {
        let parameters =
            RopeParameters::of_config(self.rope_scaling.as_ref(), self.rope_parameters.as_ref());
        require_whole_heads(&parameters)?;
        let theta = self.rope_theta.unwrap_or(10_000.0);
        let mut rotary =
            parameters.rotary(self.qk_rope_head_dim, theta, self.max_position_embeddings)?;
        if self.rope_interleave {
            rotary = rotary.interleaved();
        }

        // Under a scaling, DeepSeek also sharpens the scores of the values that are not rotated.
        let number = |key| parameters.get(key).and_then(Value::as_f64);
        let log_factor = number("factor").unwrap_or(1.0).max(1.0).ln();
        let sharpening = 1.0 + 0.1 * number("mscale_all_dim").unwrap_or(0.0) * log_factor;
        let key_dim = (self.qk_nope_head_dim + self.qk_rope_head_dim) as f64;
        Ok(Rope {
            rotary: rotary.partial(self.qk_nope_head_dim),
            score_scale: (sharpening * sharpening / key_dim.sqrt()) as f32,
        })
    }
}
