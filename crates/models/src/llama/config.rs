//! The `config.json` that the Llama family shares, and what each member must add to it.

use std::collections::BTreeSet;

use ashloom_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{require_activation, require_divides, require_positive};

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

impl<V> FamilyConfig<V> {
    pub(super) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_size(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(super) fn check(&self) -> Result<()> {
        let width = self.hidden_size;
        let heads = self.num_attention_heads;
        let kv_heads = self.kv_heads();
        require_positive(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", width),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", kv_heads),
            ("max_position_embeddings", self.max_position_embeddings),
        ])?;

        if self.head_dim.is_none() && !width.is_multiple_of(heads) {
            return Err(Error::Config(format!(
                "`num_attention_heads` ({heads}) must divide `hidden_size` ({width}); change one, \
                 or set `head_dim`"
            )));
        }
        require_divides(
            ("num_key_value_heads", kv_heads),
            ("num_attention_heads", heads),
        )?;
        let head_size = self.head_size();
        if !head_size.is_multiple_of(2) || !(2..=65_536).contains(&head_size) {
            return Err(Error::Config(format!(
                "rotary positions need an even head size up to 65,536, not {head_size}; \
                 set `head_dim`"
            )));
        }
        require_activation("hidden_act", &self.hidden_act, &["silu", "swish"])
    }
}

impl<V: Variant> FamilyConfig<V> {
    /// transformers refuses a Llama whose width is no multiple of its heads, even with a `head_dim`.
    /// It takes a Mistral of that shape, which without a sliding window is the same model.
    pub(super) fn settings_for_transformers(&self) -> Result<Vec<(&'static str, Value)>> {
        if V::MODEL_TYPE != "llama" || self.hidden_size.is_multiple_of(self.num_attention_heads) {
            return Ok(Vec::new());
        }
        let options = self.variant.block_options(self.num_hidden_layers)?;
        if options.qkv_bias || options.mlp_bias {
            return Err(Error::Config(format!(
                "transformers has no Llama with biases whose `hidden_size` ({}) is no multiple of \
                 `num_attention_heads` ({}); keep this model as a checkpoint",
                self.hidden_size, self.num_attention_heads
            )));
        }
        // The last three have other defaults in a Mistral.
        Ok(vec![
            ("model_type", "mistral".into()),
            ("architectures", vec!["MistralForCausalLM"].into()),
            ("sliding_window", Value::Null),
            ("intermediate_size", self.intermediate_size.into()),
            ("num_key_value_heads", self.kv_heads().into()),
            (
                "max_position_embeddings",
                self.max_position_embeddings.into(),
            ),
        ])
    }
}

/// A member of the family. The trait is not exported, so it can change.
pub trait Variant: Default + Serialize + DeserializeOwned {
    /// The `model_type` in `config.json`.
    const MODEL_TYPE: &'static str;
    /// The name of transformers' class.
    const CLASS: &'static str;
    /// Pieces of paths, each with its spelling in files that have a tensor for each expert.
    const SPELLINGS: &'static [(&'static str, &'static str)] = &[];

    /// Turns Llama's defaults into this member's.
    fn adjust_defaults(config: FamilyConfig<Self>) -> FamilyConfig<Self>;

    /// Checks the member's own settings, and says what they mean for a model of `layers` blocks.
    fn block_options(&self, layers: usize) -> Result<BlockOptions>;
}

/// All that differs between the members' blocks.
#[derive(Default)]
pub struct BlockOptions {
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: Option<QkNorm>,
    /// A bound on the size of each value of the queries, keys and values.
    pub clip_qkv: Option<f32>,
    pub sliding_window: Option<SlidingWindow>,
    pub sparse_mlp: Option<SparseMlp>,
}

/// What a norm on queries and keys takes its mean over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QkNorm {
    EachHead,
    AllHeads,
}

/// A mixture of experts in the place of the MLP.
pub struct SparseMlp {
    pub experts: usize,
    pub per_token: usize,
    /// The width of one expert, if it is not `intermediate_size`.
    pub width: Option<usize>,
    /// Whether the weights of a token's experts add up to 1.
    pub is_normalized: bool,
    pub balance_loss: f32,
    pub z_loss: f32,
    /// The layers that have it.
    pub layers: BTreeSet<usize>,
}

pub struct SlidingWindow {
    /// How many tokens each token sees, itself included.
    pub size: usize,
    pub layers: WindowedLayers,
}

/// Which layers have the sliding window.
pub enum WindowedLayers {
    /// This layer and all later ones.
    From(usize),
    /// A flag for each layer.
    Listed(Vec<bool>),
}

impl BlockOptions {
    /// The size of the layer's sliding window, or `None` for full attention.
    pub(super) fn window_of(&self, layer: usize) -> Option<usize> {
        let window = self.sliding_window.as_ref()?;
        let is_windowed = match &window.layers {
            WindowedLayers::From(first) => layer >= *first,
            WindowedLayers::Listed(flags) => flags[layer],
        };
        is_windowed.then_some(window.size)
    }
}
