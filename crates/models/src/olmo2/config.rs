//! OLMo 2's `config.json`.

use ashloom_core::Result;
use ashloom_core::nn::{RopeParameters, Rotary};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{require_activation, require_divides, require_positive, require_whole_heads};

/// OLMo 2, with transformers' names and defaults.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::Olmo2Config;
/// let mut config = Olmo2Config::default();
/// config.num_hidden_layers = 4;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Olmo2Config {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the hidden state.
    pub hidden_size: usize,
    /// The width of the MLP.
    pub intermediate_size: usize,
    /// The number of blocks.
    pub num_hidden_layers: usize,
    /// The number of query heads.
    pub num_attention_heads: usize,
    /// The number of key and value heads; by default as many as query heads.
    pub num_key_value_heads: Option<usize>,
    /// The size of a head; by default the hidden width over the number of heads.
    pub head_dim: Option<usize>,
    /// The MLP's activation, which must be `silu`.
    pub hidden_act: String,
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
    /// The base of the rotary frequencies, unless `rope_parameters` has one; by default 10,000.
    pub rope_theta: Option<f64>,
    /// The scaling of rotary frequencies, as written before transformers 5.
    pub rope_scaling: Option<Map<String, Value>>,
    /// The base and scaling of rotary frequencies, as transformers 5 writes them.
    pub rope_parameters: Option<Map<String, Value>>,
}

impl Default for Olmo2Config {
    fn default() -> Self {
        Self {
            vocab_size: 50_304,
            hidden_size: 4096,
            intermediate_size: 11_008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            hidden_act: "silu".into(),
            max_position_embeddings: 2048,
            initializer_range: 0.02,
            rms_norm_eps: 1e-5,
            tie_word_embeddings: false,
            attention_bias: false,
            attention_dropout: 0.0,
            rope_theta: None,
            rope_scaling: None,
            rope_parameters: None,
        }
    }
}

impl Olmo2Config {
    pub(super) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_size(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(super) fn check(&self) -> Result<()> {
        let heads = ("num_attention_heads", self.num_attention_heads);
        let kv_heads = ("num_key_value_heads", self.kv_heads());
        require_positive(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
            ("max_position_embeddings", self.max_position_embeddings),
            kv_heads,
        ])?;
        require_divides(kv_heads, heads)?;
        require_activation("hidden_act", &self.hidden_act, &["silu", "swish"])
    }

    pub(super) fn rotary(&self) -> Result<Rotary> {
        let rope =
            RopeParameters::of_config(self.rope_scaling.as_ref(), self.rope_parameters.as_ref());
        require_whole_heads(&rope)?;
        rope.rotary(
            self.head_size(),
            self.rope_theta.unwrap_or(10_000.0),
            self.max_position_embeddings,
        )
    }
}
