//! GPT-NeoX's `config.json`.

use ashloom_core::nn::{RopeParameters, Rotary};
use ashloom_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{require_activation, require_divides, require_positive};

/// GPT-NeoX and Pythia, with transformers' names and defaults.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::GptNeoxConfig;
/// let mut config = GptNeoxConfig::default();
/// config.num_hidden_layers = 4;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GptNeoxConfig {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the hidden state.
    pub hidden_size: usize,
    /// The width of the MLP.
    pub intermediate_size: usize,
    /// The number of blocks.
    pub num_hidden_layers: usize,
    /// The number of heads.
    pub num_attention_heads: usize,
    /// The MLP's activation: `gelu`, or its `tanh` form under any of transformers' names.
    pub hidden_act: String,
    /// The longest sequence.
    pub max_position_embeddings: usize,
    /// The standard deviation of fresh weights.
    pub initializer_range: f64,
    /// Added to the variance in each norm.
    pub layer_norm_eps: f64,
    /// Whether the output layer is the embedding.
    pub tie_word_embeddings: bool,
    /// Whether the MLP reads the block's input, and not the input plus attention.
    pub use_parallel_residual: bool,
    /// Whether attention's linear layers have biases.
    pub attention_bias: bool,
    /// The dropout rate of attention weights.
    pub attention_dropout: f64,
    /// The dropout rate after the embedding and after each branch.
    pub hidden_dropout: f64,
    /// The share of each head that is rotated, unless `rope_parameters` has one; by default 0.25.
    pub rotary_pct: Option<f64>,
    /// The base of the rotary frequencies, unless `rope_parameters` has one; by default 10,000.
    pub rotary_emb_base: Option<f64>,
    /// The scaling of rotary frequencies, as written before transformers 5.
    pub rope_scaling: Option<Map<String, Value>>,
    /// The base and scaling of rotary frequencies, as transformers 5 writes them.
    pub rope_parameters: Option<Map<String, Value>>,
}

impl Default for GptNeoxConfig {
    fn default() -> Self {
        Self {
            vocab_size: 50_432,
            hidden_size: 6144,
            intermediate_size: 24_576,
            num_hidden_layers: 44,
            num_attention_heads: 64,
            hidden_act: "gelu".into(),
            max_position_embeddings: 2048,
            initializer_range: 0.02,
            layer_norm_eps: 1e-5,
            tie_word_embeddings: false,
            use_parallel_residual: true,
            attention_bias: true,
            attention_dropout: 0.0,
            hidden_dropout: 0.0,
            rotary_pct: None,
            rotary_emb_base: None,
            rope_scaling: None,
            rope_parameters: None,
        }
    }
}

impl GptNeoxConfig {
    pub(super) fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    pub(super) fn check(&self) -> Result<()> {
        require_positive(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
            ("max_position_embeddings", self.max_position_embeddings),
        ])?;
        require_divides(
            ("num_attention_heads", self.num_attention_heads),
            ("hidden_size", self.hidden_size),
        )?;
        require_activation(
            "hidden_act",
            &self.hidden_act,
            &["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"],
        )
    }

    pub(super) fn rotary(&self) -> Result<Rotary> {
        let rope =
            RopeParameters::of_config(self.rope_scaling.as_ref(), self.rope_parameters.as_ref());
        let share = rope.rotated_share(self.rotary_pct.unwrap_or(0.25))?;
        if share > 1.0 {
            return Err(Error::Config(format!(
                "a share of {share} of a head cannot be rotated; give `rotary_pct` at most 1"
            )));
        }
        let width = (self.head_size() as f64 * share) as usize;
        let theta = self.rotary_emb_base.unwrap_or(10_000.0);
        Ok(rope
            .rotary(width, theta, self.max_position_embeddings)?
            .partial(0))
    }
}
