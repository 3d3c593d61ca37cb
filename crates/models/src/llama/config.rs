use ashloom_core::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::variants::{LlamaConfig, Variant};
use crate::{require, require_positive};

/// The `config.json` of a model of the Llama family, with transformers' names and defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, bound = "V: Variant")]
#[non_exhaustive]
pub struct FamilyConfig<V> {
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
    /// The dropout rate of attention weights.
    pub attention_dropout: f64,
    /// The base of the rotary frequencies, unless `rope_parameters` has one.
    pub rope_theta: Option<f64>,
    /// The scaling of rotary frequencies, as written before transformers 5.
    pub rope_scaling: Option<Map<String, Value>>,
    /// The base and scaling of rotary frequencies, as transformers 5 writes them.
    pub rope_parameters: Option<Map<String, Value>>,
    /// The settings that only this member of the family has.
    #[serde(flatten)]
    pub variant: V,
}

impl<V: Variant> Default for FamilyConfig<V> {
    fn default() -> Self {
        V::adjust_defaults(Self {
            vocab_size: 32_000,
            hidden_size: 4096,
            intermediate_size: 11_008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            hidden_act: "silu".into(),
            max_position_embeddings: 2048,
            initializer_range: 0.02,
            rms_norm_eps: 1e-6,
            tie_word_embeddings: false,
            attention_dropout: 0.0,
            rope_theta: Some(10_000.0),
            rope_scaling: None,
            rope_parameters: None,
            variant: V::default(),
        })
    }
}

impl LlamaConfig {
    /// `llama-tiny`: 4 layers of width 128 over bytes, which trains in a minute on a laptop.
    pub fn tiny() -> Self {
        Self {
            vocab_size: 256,
            max_position_embeddings: 1024,
            ..Self::sized(4, 128, 4, 384)
        }
    }

    /// The presets, by name. The Llama 3 sizes have Llama 3.1's context length and rotary scaling.
    pub fn presets() -> Vec<(&'static str, Self)> {
        let scaling = json!({
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        });
        let llama3 = |size| Self {
            vocab_size: 128_256,
            num_key_value_heads: Some(8),
            max_position_embeddings: 131_072,
            rms_norm_eps: 1e-5,
            rope_theta: Some(500_000.0),
            rope_scaling: scaling.as_object().cloned(),
            ..size
        };
        vec![
            ("llama-tiny", Self::tiny()),
            ("llama3-8b", llama3(Self::sized(32, 4096, 32, 14_336))),
            ("llama3-70b", llama3(Self::sized(80, 8192, 64, 28_672))),
            ("llama3-405b", llama3(Self::sized(126, 16_384, 128, 53_248))),
        ]
    }

    fn sized(
        num_hidden_layers: usize,
        hidden_size: usize,
        num_attention_heads: usize,
        intermediate_size: usize,
    ) -> Self {
        Self {
            num_hidden_layers,
            hidden_size,
            num_attention_heads,
            intermediate_size,
            ..Self::default()
        }
    }
}

impl<V> FamilyConfig<V> {
    pub(super) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_size(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(super) fn check(&self) -> Result<()> {
        let (width, heads, kv_heads) =
            (self.hidden_size, self.num_attention_heads, self.kv_heads());
        require_positive(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", width),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", kv_heads),
            ("max_position_embeddings", self.max_position_embeddings),
        ])?;
        require(
            self.head_dim.is_some() || width.is_multiple_of(heads),
            || {
                format!(
                    "`num_attention_heads` ({heads}) must divide `hidden_size` ({width}); change one, or set `head_dim`"
                )
            },
        )?;
        require(heads.is_multiple_of(kv_heads), || {
            format!(
                "`num_key_value_heads` ({kv_heads}) must divide `num_attention_heads` ({heads}); change one"
            )
        })?;
        require(
            self.head_size().is_multiple_of(2) && (2..=1 << 16).contains(&self.head_size()),
            || {
                format!(
                    "rotary positions need an even head size up to 65,536, not {}; set `head_dim`",
                    self.head_size()
                )
            },
        )?;
        require(matches!(&*self.hidden_act, "silu" | "swish"), || {
            format!(
                "`hidden_act` is `{}`, which is not implemented; use `silu`",
                self.hidden_act
            )
        })
    }
}
