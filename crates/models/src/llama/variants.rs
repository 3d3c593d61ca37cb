//! What sets the dense members of the Llama family apart: each one's own keys in `config.json`, its
//! defaults, and the `BlockOptions` that follow from them.

use ashloom_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::config::{BlockOptions, FamilyConfig, QkNorm, SlidingWindow, Variant, WindowedLayers};
use crate::check::sliding_flags;

/// Llama 2 and 3, and models of their shape such as SmolLM.
pub type LlamaConfig = FamilyConfig<Llama>;
/// Mistral: Llama with a sliding window.
pub type MistralConfig = FamilyConfig<Mistral>;
/// Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.
pub type Qwen2Config = FamilyConfig<Qwen2>;
/// Qwen3: Llama with a norm on each head's queries and keys.
pub type Qwen3Config = FamilyConfig<Qwen3>;

/// Llama's own settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Llama {
    /// Whether attention's linear layers have biases.
    pub attention_bias: bool,
    /// Whether the MLP's linear layers have biases.
    pub mlp_bias: bool,
}

impl Variant for Llama {
    const MODEL_TYPE: &'static str = "llama";
    const CLASS: &'static str = "LlamaForCausalLM";

    fn adjust_defaults(config: LlamaConfig) -> LlamaConfig {
        config
    }

    fn block_options(&self, _layers: usize) -> Result<BlockOptions> {
        Ok(BlockOptions {
            qkv_bias: self.attention_bias,
            output_bias: self.attention_bias,
            mlp_bias: self.mlp_bias,
            ..BlockOptions::default()
        })
    }
}

/// Mistral's own settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Mistral {
    /// How many tokens each token sees, itself included.
    pub sliding_window: Option<usize>,
    /// `sliding_attention` or `full_attention` for each layer; by default all slide.
    pub layer_types: Option<Vec<String>>,
}

impl Default for Mistral {
    fn default() -> Self {
        Self {
            sliding_window: Some(4096),
            layer_types: None,
        }
    }
}

impl Variant for Mistral {
    const MODEL_TYPE: &'static str = "mistral";
    const CLASS: &'static str = "MistralForCausalLM";

    fn adjust_defaults(config: MistralConfig) -> MistralConfig {
        MistralConfig {
            intermediate_size: 14_336,
            num_key_value_heads: Some(8),
            max_position_embeddings: 131_072,
            ..config
        }
    }

    fn block_options(&self, layers: usize) -> Result<BlockOptions> {
        let layer_types = self.layer_types.as_deref();
        Ok(BlockOptions {
            sliding_window: sliding_window(self.sliding_window, 0, layer_types, layers)?,
            ..BlockOptions::default()
        })
    }
}

/// Which of a Qwen's layers have a sliding window.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct QwenWindows {
    /// Whether any layer has a window.
    pub use_sliding_window: bool,
    /// How many tokens each token sees in such a layer, itself included.
    pub sliding_window: Option<usize>,
    /// The first layer with a window, unless `layer_types` is given.
    pub max_window_layers: usize,
    /// `sliding_attention` or `full_attention` for each layer.
    pub layer_types: Option<Vec<String>>,
}

impl Default for QwenWindows {
    fn default() -> Self {
        Self {
            use_sliding_window: false,
            sliding_window: Some(4096),
            max_window_layers: 28,
            layer_types: None,
        }
    }
}

impl QwenWindows {
    fn resolve(&self, layers: usize) -> Result<Option<SlidingWindow>> {
        let size = if self.use_sliding_window {
            self.sliding_window
        } else {
            None
        };
        let layer_types = self.layer_types.as_deref();
        sliding_window(size, self.max_window_layers, layer_types, layers)
    }
}

fn qwen_defaults<V>(config: FamilyConfig<V>) -> FamilyConfig<V> {
    FamilyConfig {
        vocab_size: 151_936,
        intermediate_size: 22_016,
        num_key_value_heads: Some(32),
        max_position_embeddings: 32_768,
        ..config
    }
}

/// Qwen2's own settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Qwen2 {
    /// Which layers have a sliding window.
    #[serde(flatten)]
    pub windows: QwenWindows,
}

impl Variant for Qwen2 {
    const MODEL_TYPE: &'static str = "qwen2";
    const CLASS: &'static str = "Qwen2ForCausalLM";

    fn adjust_defaults(config: Qwen2Config) -> Qwen2Config {
        qwen_defaults(config)
    }

    fn block_options(&self, layers: usize) -> Result<BlockOptions> {
        Ok(BlockOptions {
            qkv_bias: true,
            sliding_window: self.windows.resolve(layers)?,
            ..BlockOptions::default()
        })
    }
}

/// Qwen3's own settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Qwen3 {
    /// Whether attention's linear layers have biases.
    #[serde(default)]
    pub attention_bias: bool,
    /// Which layers have a sliding window.
    #[serde(flatten)]
    pub windows: QwenWindows,
}

impl Variant for Qwen3 {
    const MODEL_TYPE: &'static str = "qwen3";
    const CLASS: &'static str = "Qwen3ForCausalLM";

    fn adjust_defaults(config: Qwen3Config) -> Qwen3Config {
        Qwen3Config {
            head_dim: Some(128),
            ..qwen_defaults(config)
        }
    }

    fn block_options(&self, layers: usize) -> Result<BlockOptions> {
        Ok(BlockOptions {
            qkv_bias: self.attention_bias,
            output_bias: self.attention_bias,
            qk_norm: Some(QkNorm::EachHead),
            sliding_window: self.windows.resolve(layers)?,
            ..BlockOptions::default()
        })
    }
}

/// The window of the layers that `layer_types` marks or, without that list, of all layers from
/// `first_layer` on.
pub(super) fn sliding_window(
    size: Option<usize>,
    first_layer: usize,
    layer_types: Option<&[String]>,
    layers: usize,
) -> Result<Option<SlidingWindow>> {
    if size == Some(0) {
        return Err(Error::Config(
            "`sliding_window` is 0; give at least 1, or null".into(),
        ));
    }
    let layers = match layer_types {
        Some(types) => WindowedLayers::Listed(sliding_flags(types, size.is_some(), layers)?),
        None => WindowedLayers::From(first_layer),
    };
    Ok(size.map(|size| SlidingWindow { size, layers }))
}
