//! The text part of Qwen3.5's `config.json`.

use ashloom_core::nn::{RopeParameters, Rotary};
use ashloom_core::{Axis, Error, Init, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{require_activation, require_divides, require_positive};

const LINEAR_ATTENTION: &str = "linear_attention";
const FULL_ATTENTION: &str = "full_attention";

/// Qwen3.5 with dense MLPs, for text alone.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::Qwen3_5Config;
/// let mut config = Qwen3_5Config::default();
/// config.num_hidden_layers = 4;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
pub type Qwen3_5Config = Qwen3_5FamilyConfig<Qwen3_5Dense>;

/// Qwen3.5 with experts, for text alone.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::Qwen3_5MoeConfig;
/// let mut config = Qwen3_5MoeConfig::default();
/// config.num_hidden_layers = 4;
/// config.mlp.num_experts = 32;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
pub type Qwen3_5MoeConfig = Qwen3_5FamilyConfig<Qwen3_5Sparse>;

/// The settings of a kind of MLP. The trait is not exported, so it can change.
pub trait MlpSettings: Default + Serialize + DeserializeOwned {
    /// transformers' defaults for `hidden_size`, `num_hidden_layers` and `num_key_value_heads`.
    const DEFAULT_SIZES: [usize; 3];
}

/// The settings of Qwen3.5's dense MLP.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Qwen3_5Dense {
    /// The width of the MLP.
    pub intermediate_size: usize,
}

impl Default for Qwen3_5Dense {
    fn default() -> Self {
        Self {
            intermediate_size: 12_288,
        }
    }
}

impl MlpSettings for Qwen3_5Dense {
    const DEFAULT_SIZES: [usize; 3] = [4096, 32, 4];
}

/// The settings of Qwen3.5's experts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Qwen3_5Sparse {
    /// The number of experts that the router chooses from.
    pub num_experts: usize,
    /// How many of them each token uses.
    pub num_experts_per_tok: usize,
    /// The width of one of them.
    pub moe_intermediate_size: usize,
    /// The width of the expert that every token goes through.
    pub shared_expert_intermediate_size: usize,
    /// The weight of the balance loss.
    pub router_aux_loss_coef: f64,
    /// The weight of the router's z-loss. transformers does not read it.
    pub router_z_loss_coef: f64,
}

impl Default for Qwen3_5Sparse {
    fn default() -> Self {
        Self {
            num_experts: 256,
            num_experts_per_tok: 8,
            moe_intermediate_size: 512,
            shared_expert_intermediate_size: 512,
            router_aux_loss_coef: 0.001,
            router_z_loss_coef: 0.0,
        }
    }
}

impl MlpSettings for Qwen3_5Sparse {
    const DEFAULT_SIZES: [usize; 3] = [2048, 40, 2];
}

/// Qwen3.5 for text alone, with transformers' names and defaults. `M` is the kind of MLP.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, bound = "M: MlpSettings")]
#[non_exhaustive]
pub struct Qwen3_5FamilyConfig<M> {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the hidden state.
    pub hidden_size: usize,
    /// The number of blocks.
    pub num_hidden_layers: usize,
    /// `linear_attention` or `full_attention` for each layer.
    pub layer_types: Option<Vec<String>>,
    /// Without `layer_types`, every this-many-th layer has full attention.
    pub full_attention_interval: usize,
    /// The number of query heads in full attention.
    pub num_attention_heads: usize,
    /// The number of key and value heads in full attention.
    pub num_key_value_heads: usize,
    /// The size of a head in full attention.
    pub head_dim: usize,
    /// Whether the linear layers of full attention have biases.
    pub attention_bias: bool,
    /// The dropout rate of attention weights.
    pub attention_dropout: f64,
    /// The number of heads of queries and keys in linear attention.
    pub linear_num_key_heads: usize,
    /// The size of those heads.
    pub linear_key_head_dim: usize,
    /// The number of value heads in linear attention.
    pub linear_num_value_heads: usize,
    /// The size of those heads.
    pub linear_value_head_dim: usize,
    /// How many tokens the convolution before linear attention covers.
    pub linear_conv_kernel_dim: usize,
    /// The activation of the MLPs and the convolutions, which must be `silu`.
    pub hidden_act: String,
    /// The longest sequence.
    pub max_position_embeddings: usize,
    /// The standard deviation of fresh weights.
    pub initializer_range: f64,
    /// Added to the mean square in each norm.
    pub rms_norm_eps: f64,
    /// Whether the output layer is the embedding.
    pub tie_word_embeddings: bool,
    /// The share of a head that is rotated, unless `rope_parameters` has one.
    pub partial_rotary_factor: f64,
    /// The base of the rotary frequencies, unless `rope_parameters` has one; by default 10,000.
    pub rope_theta: Option<f64>,
    /// The scaling of rotary frequencies, as written before transformers 5.
    pub rope_scaling: Option<Map<String, Value>>,
    /// The base and scaling as transformers 5 writes them. `mrope_section` has no effect on text.
    pub rope_parameters: Option<Map<String, Value>>,
    /// The MLP or the experts.
    #[serde(flatten)]
    pub mlp: M,
}

impl<M: MlpSettings> Default for Qwen3_5FamilyConfig<M> {
    fn default() -> Self {
        let [hidden_size, num_hidden_layers, num_key_value_heads] = M::DEFAULT_SIZES;
        Self {
            vocab_size: 248_320,
            hidden_size,
            num_hidden_layers,
            layer_types: None,
            full_attention_interval: 4,
            num_attention_heads: 16,
            num_key_value_heads,
            head_dim: 256,
            attention_bias: false,
            attention_dropout: 0.0,
            linear_num_key_heads: 16,
            linear_key_head_dim: 128,
            linear_num_value_heads: 32,
            linear_value_head_dim: 128,
            linear_conv_kernel_dim: 4,
            hidden_act: "silu".into(),
            max_position_embeddings: 32_768,
            initializer_range: 0.02,
            rms_norm_eps: 1e-6,
            tie_word_embeddings: false,
            partial_rotary_factor: 0.25,
            rope_theta: None,
            rope_scaling: None,
            rope_parameters: None,
            mlp: M::default(),
        }
    }
}

impl<M> Qwen3_5FamilyConfig<M> {
    pub(super) fn check(&self) -> Result<()> {
        let heads = ("num_attention_heads", self.num_attention_heads);
        let kv_heads = ("num_key_value_heads", self.num_key_value_heads);
        let value_heads = ("linear_num_value_heads", self.linear_num_value_heads);
        let key_heads = ("linear_num_key_heads", self.linear_num_key_heads);
        require_positive(&[
            heads,
            kv_heads,
            value_heads,
            key_heads,
            ("linear_key_head_dim", self.linear_key_head_dim),
            ("linear_value_head_dim", self.linear_value_head_dim),
            ("linear_conv_kernel_dim", self.linear_conv_kernel_dim),
            ("full_attention_interval", self.full_attention_interval),
            ("num_hidden_layers", self.num_hidden_layers),
            ("hidden_size", self.hidden_size),
            ("vocab_size", self.vocab_size),
            ("max_position_embeddings", self.max_position_embeddings),
        ])?;
        require_divides(kv_heads, heads)?;
        require_divides(key_heads, value_heads)?;
        require_activation("hidden_act", &self.hidden_act, &["silu", "swish"])?;

        let layers = self.num_hidden_layers;
        let is_known = |kind: &String| kind == LINEAR_ATTENTION || kind == FULL_ATTENTION;
        if let Some(types) = &self.layer_types
            && (types.len() != layers || !types.iter().all(is_known))
        {
            return Err(Error::Config(format!(
                "`layer_types` must list `{LINEAR_ATTENTION}` or `{FULL_ATTENTION}` for each of the {layers} layers; correct it"
            )));
        }
        Ok(())
    }

    pub(super) fn init(&self) -> Init {
        Init::Normal(self.initializer_range as f32)
    }

    pub(super) fn embed(&self) -> Axis {
        Axis::new("embed", self.hidden_size)
    }

    pub(super) fn has_full_attention(&self, layer: usize) -> bool {
        match &self.layer_types {
            Some(types) => types[layer] == FULL_ATTENTION,
            None => (layer + 1).is_multiple_of(self.full_attention_interval),
        }
    }

    pub(super) fn rotary(&self) -> Result<Rotary> {
        let parameters =
            RopeParameters::of_config(self.rope_scaling.as_ref(), self.rope_parameters.as_ref());
        let share = parameters.rotated_share(self.partial_rotary_factor)?;
        if share > 1.0 {
            return Err(Error::Config(
                "`partial_rotary_factor` is a share of a head; give at most 1".into(),
            ));
        }
        let width = (self.head_dim as f64 * share) as usize;
        let theta = self.rope_theta.unwrap_or(10_000.0);
        Ok(parameters
            .rotary(width, theta, self.max_position_embeddings)?
            .partial(0))
    }
}
