//! The `config.json` of Gemma 2 and 3, and what it means for each layer's attention.

use ashloom_core::nn::{RopeParameters, Rotary};
use ashloom_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{
    require_activation, require_divides, require_positive, require_whole_heads, sliding_flags,
};

/// Gemma 2.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::Gemma2Config;
/// let mut config = Gemma2Config::default();
/// config.num_hidden_layers = 4;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
pub type Gemma2Config = GemmaConfig<Gemma2>;

/// Gemma 3, for text alone.
///
/// # Example
/// ```
/// # use ashloom_core::Architecture;
/// # use ashloom_models::Gemma3Config;
/// let mut config = Gemma3Config::default();
/// config.num_hidden_layers = 4;
/// assert_eq!(config.build()?.block_count(), 4);
/// # Ok::<_, ashloom_core::Error>(())
/// ```
pub type Gemma3Config = GemmaConfig<Gemma3>;

/// A version of Gemma. The trait is not exported, so it can change.
pub trait Version: Default {
    /// 2 or 3.
    const NUMBER: u8;
}

/// Marks a configuration as Gemma 2's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gemma2;

impl Version for Gemma2 {
    const NUMBER: u8 = 2;
}

/// Marks a configuration as Gemma 3's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gemma3;

impl Version for Gemma3 {
    const NUMBER: u8 = 3;
}

/// Gemma 2 or 3, with transformers' names and defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, bound = "V: Version")]
#[non_exhaustive]
pub struct GemmaConfig<V> {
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
    /// The number of key and value heads.
    pub num_key_value_heads: usize,
    /// The size of a head.
    pub head_dim: usize,
    /// The MLP's activation, which must be GELU in its `tanh` form.
    pub hidden_activation: String,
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
    /// Attention's scores are divided by the root of this.
    pub query_pre_attn_scalar: usize,
    /// How many tokens each token sees in a sliding layer, itself included.
    pub sliding_window: Option<usize>,
    /// `sliding_attention` or `full_attention` for each layer.
    pub layer_types: Option<Vec<String>>,
    /// Without `layer_types`, every this-many-th layer of Gemma 3 sees all tokens; by default every sixth.
    pub sliding_window_pattern: Option<usize>,
    /// The soft cap on attention's scores, which only Gemma 2 has.
    pub attn_logit_softcapping: Option<f64>,
    /// The soft cap on the logits.
    pub final_logit_softcapping: Option<f64>,
    /// Must not be true.
    pub use_bidirectional_attention: Option<bool>,
    /// The base of the rotary frequencies; in Gemma 3, of the layers that see all tokens.
    pub rope_theta: Option<f64>,
    /// The base in Gemma 3's sliding layers.
    pub rope_local_base_freq: Option<f64>,
    /// The scaling of rotary frequencies, as written before transformers 5.
    pub rope_scaling: Option<Map<String, Value>>,
    /// The base and scaling as transformers 5 writes them; in Gemma 3, for each type of layer.
    pub rope_parameters: Option<Map<String, Value>>,
    #[serde(skip)]
    version: V,
}

impl<V: Version> Default for GemmaConfig<V> {
    fn default() -> Self {
        Self {
            vocab_size: if V::NUMBER == 2 { 256_000 } else { 262_208 },
            hidden_size: 2304,
            intermediate_size: 9216,
            num_hidden_layers: 26,
            num_attention_heads: 8,
            num_key_value_heads: 4,
            head_dim: 256,
            hidden_activation: "gelu_pytorch_tanh".into(),
            max_position_embeddings: if V::NUMBER == 2 { 8192 } else { 131_072 },
            initializer_range: 0.02,
            rms_norm_eps: 1e-6,
            tie_word_embeddings: true,
            attention_bias: false,
            attention_dropout: 0.0,
            query_pre_attn_scalar: 256,
            sliding_window: Some(4096),
            layer_types: None,
            sliding_window_pattern: None,
            attn_logit_softcapping: (V::NUMBER == 2).then_some(50.0),
            final_logit_softcapping: (V::NUMBER == 2).then_some(30.0),
            use_bidirectional_attention: None,
            rope_theta: None,
            rope_local_base_freq: None,
            rope_scaling: None,
            rope_parameters: None,
            version: V::default(),
        }
    }
}

/// What differs between the layers that slide and those that see all tokens.
pub(super) struct Reach {
    pub window: Option<usize>,
    pub rotary: Rotary,
}

/// The two kinds of layer, and which layers are of which.
pub(super) struct Layers {
    full: Reach,
    sliding: Reach,
    listed: Option<Vec<bool>>,
    period: usize,
}

impl Layers {
    pub(super) fn reach_of(&self, layer: usize) -> &Reach {
        let slides = match &self.listed {
            Some(flags) => flags[layer],
            None => !(layer + 1).is_multiple_of(self.period),
        };
        if slides { &self.sliding } else { &self.full }
    }
}

impl<V: Version> GemmaConfig<V> {
    pub(super) fn check(&self) -> Result<()> {
        let kv_heads = ("num_key_value_heads", self.num_key_value_heads);
        require_positive(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
            ("max_position_embeddings", self.max_position_embeddings),
            kv_heads,
            ("query_pre_attn_scalar", self.query_pre_attn_scalar),
            ("sliding_window", self.sliding_window.unwrap_or(1)),
            (
                "sliding_window_pattern",
                self.sliding_window_pattern.unwrap_or(1),
            ),
        ])?;
        require_divides(kv_heads, ("num_attention_heads", self.num_attention_heads))?;
        require_activation(
            "hidden_activation",
            &self.hidden_activation,
            &["gelu_pytorch_tanh", "gelu_new"],
        )?;

        let refuse = |message: &str| Err(Error::Config(message.into()));
        if self.use_bidirectional_attention == Some(true) {
            return refuse("`use_bidirectional_attention` is not implemented; use a causal model");
        }
        if V::NUMBER == 3 && self.attn_logit_softcapping.is_some() {
            return refuse(
                "Gemma 3 has no `attn_logit_softcapping`, and transformers ignores it; set it to null",
            );
        }
        let caps = [self.attn_logit_softcapping, self.final_logit_softcapping];
        if caps.into_iter().flatten().any(|cap| cap <= 0.0) {
            return refuse(
                "`attn_logit_softcapping` and `final_logit_softcapping` must be positive, or null",
            );
        }
        Ok(())
    }

    pub(super) fn layers(&self) -> Result<Layers> {
        let [full, sliding] = self.rotaries()?;
        let has_window = self.sliding_window.is_some();
        let listed = self
            .layer_types
            .as_deref()
            .map(|types| sliding_flags(types, has_window, self.num_hidden_layers));
        Ok(Layers {
            full: Reach {
                window: None,
                rotary: full,
            },
            sliding: Reach {
                window: self.sliding_window,
                rotary: sliding,
            },
            listed: listed.transpose()?,
            period: if V::NUMBER == 2 {
                2
            } else {
                self.sliding_window_pattern.unwrap_or(6)
            },
        })
    }

    /// The rotations of the layers that see all tokens, and of those that slide.
    fn rotaries(&self) -> Result<[Rotary; 2]> {
        let rotary = |rope: RopeParameters, theta: f64| {
            require_whole_heads(&rope)?;
            rope.rotary(self.head_dim, theta, self.max_position_embeddings)
        };
        if V::NUMBER == 2 {
            let rope = RopeParameters::of_config(
                self.rope_scaling.as_ref(),
                self.rope_parameters.as_ref(),
            );
            let shared = rotary(rope, self.rope_theta.unwrap_or(10_000.0))?;
            return Ok([shared.clone(), shared]);
        }

        let mut full = Map::new();
        let mut sliding = Map::new();
        for (layer_type, rope) in self.rope_parameters.iter().flatten() {
            match (layer_type.as_str(), rope) {
                ("full_attention", Value::Object(rope)) => full = rope.clone(),
                ("sliding_attention", Value::Object(rope)) => sliding = rope.clone(),
                (_, Value::Null) => {}
                _ => {
                    return Err(Error::Config(format!(
                        "`rope_parameters` has `{layer_type}`; in Gemma 3 it holds an object for `full_attention` \
                         and one for `sliding_attention`"
                    )));
                }
            }
        }
        full.extend(self.rope_scaling.clone().unwrap_or_default());
        Ok([
            rotary(full.into(), self.rope_theta.unwrap_or(1e6))?,
            rotary(
                sliding.into(),
                self.rope_local_base_freq.unwrap_or(10_000.0),
            )?,
        ])
    }
}
