//! Llama, and with it Mistral and Qwen: rotary positions, grouped KV heads, RMS norm and SwiGLU.
//!
//! ```text
//! x = embed_tokens[tokens]
//! for each block:
//!     x = x + self_attn(input_layernorm(x))
//!     x = x + mlp(post_attention_layernorm(x))
//! logits = norm(x) · lm_headᵀ
//! ```
//!
//! A layer declares its parameters and holds no tensors: each call gets their values from the
//! `Context`. The parameters' paths are those of transformers' `LlamaForCausalLM`, so that
//! published weights load as they are. The members of the family differ only in their
//! `BlockOptions`: biases, norms on queries and keys, and sliding windows.
//!
//! `expand_all` applies linear layers out of the residual stream (column-parallel, in Megatron's
//! words), and `contract` a linear layer back into the stream (row-parallel). Between the two, a
//! value is a `Split`: its last axis, `heads`, `kv_heads` or `mlp`, may be cut across devices. The
//! shapes in the comments are those of the whole value.

mod config;
mod presets;
mod rope;
mod variants;

use ashloom_core::nn::{
    Attention, Dropout, Embedding, Linear, LinearConfig, RmsNorm, Rotary, swiglu,
};
use ashloom_core::{Architecture, Axis, Block, Context, Head, Init, Logits, Model, Result, Scope};
use burn::Tensor;
pub use config::FamilyConfig;
use config::{BlockOptions, Variant};
use rope::Rope;
pub use variants::{
    Llama, LlamaConfig, Mistral, MistralConfig, Qwen2, Qwen2Config, Qwen3, Qwen3Config, QwenWindows,
};

impl<V: Variant> Architecture for FamilyConfig<V> {
    const MODEL_TYPE: &'static str = V::MODEL_TYPE;
    const TRANSFORMERS_CLASS: Option<&'static str> = Some(V::CLASS);

    fn build(&self) -> Result<Model> {
        self.build_with(|_, block| block)
    }

    fn export_settings(&self) -> Result<Vec<(&'static str, serde_json::Value)>> {
        self.settings_for_transformers()
    }
}

impl<V: Variant> FamilyConfig<V> {
    /// Builds the model with each block inside one of your own, which `wrap` declares in that
    /// block's scope.
    pub fn build_with<B: Block>(
        &self,
        mut wrap: impl FnMut(&Scope, LlamaBlock) -> B,
    ) -> Result<Model> {
        self.check()?;
        let rope = Rope::new(self)?;
        let options = self.variant.block_options(self.num_hidden_layers)?;

        // From token ids, [batch, seq], to [batch, seq, embed].
        let embedding = |scope: &Scope| token_table(&scope.at("model.embed_tokens"), self);
        Model::builder(self.vocab_size, self.max_position_embeddings, embedding)
            .blocks(self.num_hidden_layers, |scope, layer| {
                let scope = scope.at("model.layers").at(layer);
                let block = LlamaBlock::new(&scope, self, &options, &rope, layer);
                wrap(&scope, block)
            })
            // Some published files store the rotary frequencies, or the tied weight a second time.
            .published_buffer("*.rotary_emb.inv_freq")
            .published_copy("lm_head.weight", "model.embed_tokens.weight")
            .head(|scope| LlamaHead::new(scope, self))
    }
}

/// One of Llama's blocks: attention and then the MLP, each after a norm and each added to the
/// residual stream.
#[doc(alias = "LlamaDecoderLayer")]
pub struct LlamaBlock {
    attention_norm: RmsNorm,
    attention: SelfAttention,
    mlp_norm: RmsNorm,
    mlp: Mlp,
}

impl LlamaBlock {
    fn new<V>(
        scope: &Scope,
        config: &FamilyConfig<V>,
        options: &BlockOptions,
        rope: &Rope,
        layer: usize,
    ) -> Self {
        let embed = Axis::new("embed", config.hidden_size);
        let eps = config.rms_norm_eps as f32;

        Self {
            attention_norm: RmsNorm::new(&scope.at("input_layernorm"), embed, eps),
            attention: SelfAttention::new(scope, config, options, rope, layer),
            mlp_norm: RmsNorm::new(&scope.at("post_attention_layernorm"), embed, eps),
            mlp: Mlp::new(scope, config, options),
        }
    }
}

// ANCHOR: block
impl Block for LlamaBlock {
    /// `x` is the residual stream, `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.attention_norm.forward(x.clone(), ctx)?; // [batch, seq, embed]
        let attn_out = self.attention.forward(normed, ctx)?; // [batch, seq, embed]

        // x = x + attn_out, and normed = mlp_norm(x), in one pass over memory.
        let (x, normed) = self.mlp_norm.forward_residual(x, attn_out, ctx)?; // [batch, seq, embed]
        let mlp_out = self.mlp.forward(normed, ctx)?; // [batch, seq, embed]
        Ok(x + mlp_out)
    }

    /// Tokens meet only inside `Attention`, which allows sequence parallelism and a KV cache.
    fn is_tokenwise(&self) -> bool {
        true
    }
}

impl SelfAttention {
    /// `x` is `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        // q is [batch, seq, heads, head_dim]; k and v are [batch, seq, kv_heads, head_dim].
        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let [mut q, mut k, v] = Linear::expand_all(projections, x, ctx)?;

        if let Some(qk_norm) = &self.qk_norm {
            q = qk_norm.q.forward_within(q, ctx)?;
            k = qk_norm.k.forward_within(k, ctx)?;
        }
        let q = self.rotary.forward(q, ctx)?; // [batch, seq, heads, head_dim]
        let k = self.rotary.forward(k, ctx)?; // [batch, seq, kv_heads, head_dim]

        let attended = self.attention.forward(q, k, v, ctx)?; // [batch, seq, heads, head_dim]
        self.o_proj.contract(attended, ctx) // [batch, seq, embed]
    }
}

impl Mlp {
    /// `x` is `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let projections = [&self.gate_proj, &self.up_proj];
        let [gate, up] = Linear::expand_all(projections, x, ctx)?; // each [batch, seq, mlp]
        let hidden = swiglu(gate, up, ctx)?; // [batch, seq, mlp]
        self.down_proj.contract(hidden, ctx) // [batch, seq, embed]
    }
}
// ANCHOR_END: block

/// Causal grouped-query attention: `heads / kv_heads` query heads share each key and value head.
struct SelfAttention {
    q_proj: Linear, // [heads * head_dim, embed]
    k_proj: Linear, // [kv_heads * head_dim, embed]
    v_proj: Linear, // [kv_heads * head_dim, embed]
    qk_norm: Option<QkNorm>,
    rotary: Rotary,
    attention: Attention,
    o_proj: Linear, // [embed, heads * head_dim]
}

/// Qwen3's norms over `head_dim`, of each head's queries and keys.
struct QkNorm {
    q: RmsNorm,
    k: RmsNorm,
}

impl SelfAttention {
    fn new<V>(
        block: &Scope,
        config: &FamilyConfig<V>,
        options: &BlockOptions,
        rope: &Rope,
        layer: usize,
    ) -> Self {
        let embed = Axis::new("embed", config.hidden_size);
        let head_dim = Axis::new("head_dim", config.head_size());
        let heads = Axis::new("heads", config.num_attention_heads).of_width(config.head_size());
        let kv_heads = Axis::new("kv_heads", config.kv_heads()).of_width(config.head_size());

        let mut attention = Attention::new()
            .with_scale(rope.score_scale)
            .with_dropout(Dropout::new(block, config.attention_dropout));
        if let Some(window) = options.window_of(layer) {
            attention = attention.with_window(window);
        }

        let scope = block.at("self_attn");
        let qkv_linear = linear(config, options.qkv_bias);
        let q_proj = qkv_linear.init(&scope.at("q_proj"), embed, heads);
        let k_proj = qkv_linear.init(&scope.at("k_proj"), embed, kv_heads);
        let v_proj = qkv_linear.init(&scope.at("v_proj"), embed, kv_heads);

        let eps = config.rms_norm_eps as f32;
        let qk_norm = options.qk_norm.then(|| QkNorm {
            q: RmsNorm::new(&scope.at("q_norm"), head_dim, eps),
            k: RmsNorm::new(&scope.at("k_norm"), head_dim, eps),
        });

        let o_proj = linear(config, options.output_bias).init(&scope.at("o_proj"), heads, embed);
        Self {
            q_proj,
            k_proj,
            v_proj,
            qk_norm,
            rotary: rope.rotary.clone(),
            attention,
            o_proj,
        }
    }
}

/// SwiGLU: `down(silu(gate(x)) * up(x))`.
struct Mlp {
    gate_proj: Linear, // [mlp, embed]
    up_proj: Linear,   // [mlp, embed]
    down_proj: Linear, // [embed, mlp]
}

impl Mlp {
    fn new<V>(block: &Scope, config: &FamilyConfig<V>, options: &BlockOptions) -> Self {
        let embed = Axis::new("embed", config.hidden_size);
        let mlp = Axis::new("mlp", config.intermediate_size);

        let scope = block.at("mlp");
        let linear = linear(config, options.mlp_bias);
        Self {
            gate_proj: linear.init(&scope.at("gate_proj"), embed, mlp),
            up_proj: linear.init(&scope.at("up_proj"), embed, mlp),
            down_proj: linear.init(&scope.at("down_proj"), mlp, embed),
        }
    }
}

/// The final norm and the output layer.
struct LlamaHead {
    norm: RmsNorm,
    lm_head: Embedding, // [vocab, embed]
}

impl LlamaHead {
    fn new<V>(scope: &Scope, config: &FamilyConfig<V>) -> Self {
        let embed = Axis::new("embed", config.hidden_size);

        // Declaring the token embedding's path again, as shared, is what ties the two weights.
        let lm_head_path = if config.tie_word_embeddings {
            "model.embed_tokens"
        } else {
            "lm_head"
        };
        Self {
            norm: RmsNorm::new(&scope.at("model.norm"), embed, config.rms_norm_eps as f32),
            lm_head: token_table(&scope.at(lm_head_path).shared(), config),
        }
    }
}

impl Head for LlamaHead {
    /// `x` is `[batch, seq, embed]`.
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        let normed = self.norm.forward(x, ctx)?; // [batch, seq, embed]
        self.lm_head.logits(normed, ctx) // [batch, seq, vocab]
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// A `[vocab, embed]` table: the token embedding, or the output layer.
fn token_table<V>(scope: &Scope, config: &FamilyConfig<V>) -> Embedding {
    let vocab = Axis::new("vocab", config.vocab_size);
    let embed = Axis::new("embed", config.hidden_size);
    let init = Init::Normal(config.initializer_range as f32);
    Embedding::new(scope, vocab, embed, init)
}

fn linear<V>(config: &FamilyConfig<V>, bias: bool) -> LinearConfig {
    LinearConfig::new(Init::Normal(config.initializer_range as f32)).with_bias(bias)
}
