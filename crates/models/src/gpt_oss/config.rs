//! gpt-oss's `config.json`.

use ashloom_core::nn::{RopeParameters, Rotary};
use ashloom_core::{Axis, Error, Init, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{require_divides, require_positive, require_whole_heads, sliding_flags};

/// gpt-oss, with transformers' names and defaults.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::GptOssConfig;
/// let mut config = GptOssConfig::default();
/// config.num_hidden_layers = 4;
/// config.num_local_experts = 32;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GptOssConfig {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the hidden state.
    pub hidden_size: usize,
    /// The width of one expert.
    pub intermediate_size: usize,
    /// The number of blocks.
    pub num_hidden_layers: usize,
    /// The number of query heads.
    pub num_attention_heads: usize,
    /// The number of key and value heads.
    pub num_key_value_heads: usize,
    /// The size of a head.
    pub head_dim: usize,
    /// How many tokens each token sees in a sliding layer, itself included.
    pub sliding_window: Option<usize>,
    /// `sliding_attention` or `full_attention` for each layer. By default they alternate, in that order.
    pub layer_types: Option<Vec<String>>,
    /// The number of experts in a block.
    pub num_local_experts: usize,
    /// The other name that transformers has for `num_local_experts`, which wins if it is given.
    pub num_experts: Option<usize>,
    /// How many experts each token uses.
    pub num_experts_per_tok: usize,
    /// The weight of the balance loss.
    pub router_aux_loss_coef: f64,
    /// The weight of the router's z-loss. transformers does not read it.
    pub router_z_loss_coef: f64,
    /// The slope of the sigmoid in the experts' activation.
    pub swiglu_alpha: f64,
    /// The bound on the inputs of the experts' activation.
    pub swiglu_limit: f64,
    /// The longest sequence.
    pub max_position_embeddings: usize,
    /// The standard deviation of fresh weights.
    pub initializer_range: f64,
    /// Added to the mean square in each norm.
    pub rms_norm_eps: f64,
    /// Whether the output layer is the embedding.
    pub tie_word_embeddings: bool,
    /// Whether attention's linear layers have biases.
    pub attention_bias: bool,
    /// The dropout rate of attention weights.
    pub attention_dropout: f64,
    /// The base of the rotary frequencies, unless `rope_parameters` has one; by default 150,000.
    pub rope_theta: Option<f64>,
    /// The scaling of rotary frequencies, as written before transformers 5.
    pub rope_scaling: Option<Map<String, Value>>,
    /// The base and scaling as transformers 5 writes them; by default YaRN, by 32 from 4,096 positions.
    pub rope_parameters: Option<Map<String, Value>>,
}

impl Default for GptOssConfig {
    fn default() -> Self {
        Self {
            vocab_size: 201_088,
            hidden_size: 2880,
            intermediate_size: 2880,
            num_hidden_layers: 36,
            num_attention_heads: 64,
            num_key_value_heads: 8,
            head_dim: 64,
            sliding_window: Some(128),
            layer_types: None,
            num_local_experts: 128,
            num_experts: None,
            num_experts_per_tok: 4,
            router_aux_loss_coef: 0.001,
            router_z_loss_coef: 0.0,
            swiglu_alpha: 1.702,
            swiglu_limit: 7.0,
            max_position_embeddings: 131_072,
            initializer_range: 0.02,
            rms_norm_eps: 1e-5,
            tie_word_embeddings: false,
            attention_bias: true,
            attention_dropout: 0.0,
            rope_theta: None,
            rope_scaling: None,
            rope_parameters: None,
        }
    }
}

impl GptOssConfig {
    pub(super) fn check(&self) -> Result<()> {
        let heads = ("num_attention_heads", self.num_attention_heads);
        let kv_heads = ("num_key_value_heads", self.num_key_value_heads);
        require_positive(&[
            heads,
            kv_heads,
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("sliding_window", self.sliding_window.unwrap_or(1)),
            ("max_position_embeddings", self.max_position_embeddings),
        ])?;
        require_divides(kv_heads, heads)?;
        if let Some(types) = &self.layer_types {
            sliding_flags(types, self.sliding_window.is_some(), self.num_hidden_layers)?;
        }
        if self.swiglu_limit <= 0.0 {
            return Err(Error::Config(
                "`swiglu_limit` must be positive; gpt-oss has 7".into(),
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

    pub(super) fn window_of(&self, layer: usize) -> Option<usize> {
        let slides = match &self.layer_types {
            Some(types) => types[layer] == "sliding_attention",
            None => layer.is_multiple_of(2),
        };
        self.sliding_window.filter(|_| slides)
    }

    pub(super) fn rotary(&self) -> Result<Rotary> {
        let parameters = match (&self.rope_scaling, &self.rope_parameters) {
            (None, None) => RopeParameters::yarn(32.0, 4096).with("truncate", false),
            (scaling, parameters) => {
                RopeParameters::of_config(scaling.as_ref(), parameters.as_ref())
            }
        };
        require_whole_heads(&parameters)?;
        parameters.rotary(
            self.head_dim,
            self.rope_theta.unwrap_or(150_000.0),
            self.max_position_embeddings,
        )
    }
}
