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
//! `BlockOptions`: biases, norms on queries and keys, sliding windows, and in Mixtral, Qwen3-MoE
//! and OLMoE a mixture of experts in the place of the MLP.
//!
//! `expand_all` applies linear layers out of the residual stream (column-parallel, in Megatron's
//! words), and `contract` a linear layer back into the stream (row-parallel). Between the two, a
//! value is a `Split`: its last axis, `heads`, `kv_heads` or `mlp`, may be cut across devices. The
//! shapes in the comments are those of the whole value.

mod config;
mod presets;
mod rope;
mod sparse;
mod variants;

use ashloom_core::nn::{
    Attention, Dropout, Embedding, Experts, Linear, LinearConfig, Moe, MoeConfig, RmsNorm, Rotary,
    RouterConfig, swiglu,
};
use ashloom_core::{
    Architecture, Axis, Block, Context, Head, Init, Logits, Model, Result, Scope, Split,
};
use burn::Tensor;
pub use config::FamilyConfig;
use config::{BlockOptions, QkNorm, SparseMlp, Variant};
use rope::Rope;
pub use sparse::{
    ExpertSettings, Mixtral, MixtralConfig, Olmoe, OlmoeConfig, Qwen3Moe, Qwen3MoeConfig,
};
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
        let mut model = Model::builder(self.vocab_size, self.max_position_embeddings, embedding)
            .blocks(self.num_hidden_layers, |scope, layer| {
                let scope = scope.at("model.layers").at(layer);
                let block = LlamaBlock::new(&scope, self, &options, &rope, layer);
                wrap(&scope, block)
            })
            // Some published files store the rotary frequencies, or the tied weight a second time.
            .published_buffer("*.rotary_emb.inv_freq")
            .published_copy("lm_head.weight", "model.embed_tokens.weight");
        for (ours, theirs) in V::SPELLINGS {
            model = model.published_spelling(ours, theirs);
        }
        model.head(|scope| LlamaHead::new(scope, self))
    }
}

/// One of Llama's blocks: attention and then the MLP, each after a norm and each added to the
/// residual stream.
#[doc(alias = "LlamaDecoderLayer")]
pub struct LlamaBlock {
    attention_norm: RmsNorm,
    attention: SelfAttention,
    mlp_norm: RmsNorm,
    mlp: FeedForward,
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
            mlp: FeedForward::new(scope, config, options, layer),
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
        let mlp_out = match &self.mlp {
            FeedForward::Dense(mlp) => mlp.forward(normed, ctx)?,
            FeedForward::Sparse(moe) => moe.forward(normed, ctx)?,
        }; // [batch, seq, embed]
        Ok(x + mlp_out)
    }

    /// Tokens meet only inside `Attention`, which allows splitting the sequence, and a KV cache.
    fn is_tokenwise(&self) -> bool {
        true
    }
}

impl SelfAttention {
    /// `x` is `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        // q is [batch, seq, heads, head_dim]; k and v are [batch, seq, kv_heads, head_dim].
        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let [mut q, mut k, mut v] = Linear::expand_all(projections, x, ctx)?;

        if let Some([q_norm, k_norm]) = &self.qk_norms {
            q = q_norm.forward(q, ctx)?;
            k = k_norm.forward(k, ctx)?;
        }
        if let Some(bound) = self.clip_qkv {
            let clip = |x: Split| x.map(&[], ctx, move |x| x.clamp(-bound, bound));
            [q, k, v] = [clip(q)?, clip(k)?, clip(v)?];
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
    qk_norms: Option<[HeadNorm; 2]>,
    clip_qkv: Option<f32>,
    rotary: Rotary,
    attention: Attention,
    o_proj: Linear, // [embed, heads * head_dim]
}

/// A norm on queries or keys: over each head in Qwen3, and over all heads together in OLMoE.
struct HeadNorm {
    norm: RmsNorm,
    kind: QkNorm,
}

impl HeadNorm {
    fn new(scope: &Scope, heads: Axis, kind: QkNorm, eps: f32) -> Self {
        let axis = match kind {
            QkNorm::EachHead => Axis::new("head_dim", heads.width()),
            QkNorm::AllHeads => heads,
        };
        Self {
            norm: RmsNorm::new(scope, axis, eps),
            kind,
        }
    }

    fn forward(&self, x: Split, ctx: &Context) -> Result<Split> {
        match self.kind {
            QkNorm::EachHead => self.norm.forward_within(x, ctx),
            QkNorm::AllHeads => self.norm.forward_across(x, ctx),
        }
    }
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
        let qk_norms = options.qk_norm.map(|kind| {
            [
                HeadNorm::new(&scope.at("q_norm"), heads, kind, eps),
                HeadNorm::new(&scope.at("k_norm"), kv_heads, kind, eps),
            ]
        });

        let o_proj = linear(config, options.output_bias).init(&scope.at("o_proj"), heads, embed);
        Self {
            q_proj,
            k_proj,
            v_proj,
            qk_norms,
            clip_qkv: options.clip_qkv,
            rotary: rope.rotary.clone(),
            attention,
            o_proj,
        }
    }
}

/// What stands in the place of a block's MLP.
enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Box<Moe>),
}

impl FeedForward {
    fn new<V>(
        block: &Scope,
        config: &FamilyConfig<V>,
        options: &BlockOptions,
        layer: usize,
    ) -> Self {
        match &options.sparse_mlp {
            Some(sparse) if sparse.layers.contains(&layer) => {
                Self::Sparse(Box::new(moe(block, config, sparse)))
            }
            _ => Self::Dense(Box::new(Mlp::new(block, config, options))),
        }
    }
}

/// A softmax router, and experts that are each a SwiGLU.
fn moe<V>(block: &Scope, config: &FamilyConfig<V>, sparse: &SparseMlp) -> Moe {
    let embed = Axis::new("embed", config.hidden_size);
    let mlp = Axis::new("mlp", sparse.width.unwrap_or(config.intermediate_size));
    let experts = Experts::new(block, sparse.experts, sparse.per_token);

    let init = Init::Normal(config.initializer_range as f32);
    let router = RouterConfig::softmax(init)
        .with_normalization(sparse.is_normalized)
        .with_balance_loss(sparse.balance_loss)
        .with_z_loss(sparse.z_loss);
    MoeConfig::new(init, router).init(&block.at("mlp"), embed, experts, mlp)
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
