//! What sets the members of the Llama family apart.

use ashloom_core::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::FamilyConfig;
use crate::require;

/// Llama 2 and 3, and models of their shape such as SmolLM.
pub type LlamaConfig = FamilyConfig<Llama>;
/// Mistral: Llama with a sliding window.
pub type MistralConfig = FamilyConfig<Mistral>;
/// Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.
pub type Qwen2Config = FamilyConfig<Qwen2>;
/// Qwen3: Llama with a norm on each head's queries and keys.
pub type Qwen3Config = FamilyConfig<Qwen3>;

/// A member of the family. It is not exported, so it can change.
pub trait Variant: Default + Serialize + DeserializeOwned {
    const MODEL_TYPE: &'static str;
    const CLASS: &'static str;

    /// Turns Llama's defaults into this member's.
    fn adjust_defaults(config: FamilyConfig<Self>) -> FamilyConfig<Self>;
    fn options(&self, layers: usize) -> Result<Options>;
}

/// How a member's blocks are built.
#[derive(Default)]
pub struct Options {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub head_norms: bool,
    window: Option<usize>,
    /// Which layers have the window: those listed, or else all from this one on.
    first_windowed: usize,
    listed: Option<Vec<bool>>,
}

impl Options {
    fn windowed(
        window: Option<usize>,
        first_windowed: usize,
        types: Option<&[String]>,
        layers: usize,
    ) -> Result<Self> {
        require(window != Some(0), || {
            "`sliding_window` is 0; give at least 1, or null".into()
        })?;
        let allowed = |kind: &String| {
            kind == "full_attention" || (kind == "sliding_attention" && window.is_some())
        };
        require(
            types.is_none_or(|types| types.len() == layers && types.iter().all(allowed)),
            || {
                format!(
                    "`layer_types` must list `full_attention`, or with a sliding window also `sliding_attention`, for each \
                 of the {layers} layers; correct it"
                )
            },
        )?;
        let listed = types.map(|types| {
            types
                .iter()
                .map(|kind| kind == "sliding_attention")
                .collect()
        });
        Ok(Self {
            window,
            first_windowed,
            listed,
            ..Self::default()
        })
    }

    pub(super) fn window_of(&self, layer: usize) -> Option<usize> {
        self.window.filter(|_| {
            self.listed
                .as_ref()
                .map_or(layer >= self.first_windowed, |listed| listed[layer])
        })
    }
}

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

    fn options(&self, _: usize) -> Result<Options> {
        let Self {
            attention_bias,
            mlp_bias,
        } = *self;
        Ok(Options {
            qkv_bias: attention_bias,
            output_bias: attention_bias,
            mlp_bias,
            ..Options::default()
        })
    }
}

/// Mistral's own settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Mistral {
    /// How many tokens each one sees, itself included.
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

    fn options(&self, layers: usize) -> Result<Options> {
        Options::windowed(self.sliding_window, 0, self.layer_types.as_deref(), layers)
    }
}

/// Which of a Qwen's layers have a sliding window.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct QwenWindows {
    /// Whether any do.
    pub use_sliding_window: bool,
    /// How many tokens each one sees there, itself included.
    pub sliding_window: Option<usize>,
    /// The first layer that does, unless `layer_types` is given.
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
    fn options(&self, layers: usize) -> Result<Options> {
        let window = self.sliding_window.filter(|_| self.use_sliding_window);
        Options::windowed(
            window,
            self.max_window_layers,
            self.layer_types.as_deref(),
            layers,
        )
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
    /// Its sliding windows.
    #[serde(flatten)]
    pub windows: QwenWindows,
}

impl Variant for Qwen2 {
    const MODEL_TYPE: &'static str = "qwen2";
    const CLASS: &'static str = "Qwen2ForCausalLM";

    fn adjust_defaults(config: Qwen2Config) -> Qwen2Config {
        qwen_defaults(config)
    }

    fn options(&self, layers: usize) -> Result<Options> {
        Ok(Options {
            qkv_bias: true,
            ..self.windows.options(layers)?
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
    /// Its sliding windows.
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

    fn options(&self, layers: usize) -> Result<Options> {
        let bias = self.attention_bias;
        Ok(Options {
            qkv_bias: bias,
            output_bias: bias,
            head_norms: true,
            ..self.windows.options(layers)?
        })
    }
}
