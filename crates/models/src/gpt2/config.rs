//! GPT-2's `config.json`: its defaults, its presets, and the checks before a model is built.

use std::collections::BTreeMap;

use ashloom_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::check::require_positive;

/// GPT-2's `config.json`, with transformers' names and defaults, which are those of the 124M model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Gpt2Config {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The longest sequence.
    pub n_positions: usize,
    /// The width of the hidden state.
    pub n_embd: usize,
    /// The number of blocks.
    pub n_layer: usize,
    /// The number of heads.
    pub n_head: usize,
    /// The width of the MLP; by default four times `n_embd`.
    pub n_inner: Option<usize>,
    /// The MLP's activation, which must be a name of GELU's `tanh` form.
    pub activation_function: String,
    /// The dropout rate before each addition to the residual stream.
    pub resid_pdrop: f64,
    /// The dropout rate after the embedding.
    pub embd_pdrop: f64,
    /// The dropout rate of attention weights.
    pub attn_pdrop: f64,
    /// Added to the variance in each norm.
    pub layer_norm_epsilon: f64,
    /// The standard deviation of fresh weights.
    pub initializer_range: f64,
    /// Whether scores are divided by the root of a head's size.
    pub scale_attn_weights: bool,
    /// Whether scores are also divided by the block's number, counted from 1.
    pub scale_attn_by_inverse_layer_idx: bool,
    /// Whether the output layer is the embedding.
    pub tie_word_embeddings: bool,
    /// Must be false.
    pub add_cross_attention: bool,
    /// transformers also takes four of the sizes under Llama's names, which must not be ignored.
    #[serde(flatten, skip_serializing)]
    other_keys: BTreeMap<String, Value>,
}

impl Default for Gpt2Config {
    fn default() -> Self {
        Self {
            vocab_size: 50_257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: "gelu_new".into(),
            resid_pdrop: 0.1,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            layer_norm_epsilon: 1e-5,
            initializer_range: 0.02,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
            add_cross_attention: false,
            other_keys: BTreeMap::new(),
        }
    }
}

impl Gpt2Config {
    /// `gpt-tiny`: 4 layers of width 128 over bytes, which trains in a minute on a laptop.
    pub fn tiny() -> Self {
        Self {
            vocab_size: 256,
            ..Self::sized(4, 128, 4)
        }
    }

    /// The presets, by name. They are for training from scratch, and have no dropout.
    pub fn presets() -> Vec<(&'static str, Self)> {
        let gpt3 = Self {
            n_positions: 2048,
            ..Self::sized(96, 12_288, 96)
        };
        vec![
            ("gpt-tiny", Self::tiny()),
            ("gpt2-124m", Self::sized(12, 768, 12)),
            ("gpt3-175b", gpt3),
        ]
    }

    fn sized(n_layer: usize, n_embd: usize, n_head: usize) -> Self {
        Self {
            n_layer,
            n_embd,
            n_head,
            resid_pdrop: 0.0,
            embd_pdrop: 0.0,
            attn_pdrop: 0.0,
            ..Self::default()
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        require_positive(&[
            ("vocab_size", self.vocab_size),
            ("n_positions", self.n_positions),
            ("n_embd", self.n_embd),
            ("n_layer", self.n_layer),
            ("n_head", self.n_head),
            ("n_inner", self.n_inner.unwrap_or(1)),
        ])?;
        self.check_aliases()?;

        if !self.n_embd.is_multiple_of(self.n_head) {
            return Err(Error::Config(format!(
                "`n_head` ({}) must divide `n_embd` ({}); change one",
                self.n_head, self.n_embd
            )));
        }
        let activation = self.activation_function.as_str();
        if !matches!(activation, "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") {
            return Err(Error::Config(format!(
                "`activation_function` is `{activation}`, which is not implemented; use `gelu_new`"
            )));
        }
        if self.add_cross_attention {
            return Err(Error::Config(
                "`add_cross_attention` is not implemented; set it to false".into(),
            ));
        }
        Ok(())
    }

    /// Refuses a size under Llama's name that differs from the size under GPT-2's.
    fn check_aliases(&self) -> Result<()> {
        let aliases = [
            ("hidden_size", "n_embd", self.n_embd),
            ("max_position_embeddings", "n_positions", self.n_positions),
            ("num_attention_heads", "n_head", self.n_head),
            ("num_hidden_layers", "n_layer", self.n_layer),
        ];
        for (alias, key, size) in aliases {
            if let Some(value) = self.other_keys.get(alias)
                && *value != size
            {
                return Err(Error::Config(format!(
                    "`{alias}` differs from `{key}`, which is {size}; give it as `{key}` alone"
                )));
            }
        }
        Ok(())
    }
}
