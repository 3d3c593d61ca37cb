//! GPT-2: learned positions, layer norm and GELU.
//!
//! ```text
//! x = wte[tokens] + wpe[positions]
//! for each block:
//!     x = x + attention(ln_1(x))
//!     x = x + mlp(ln_2(x))
//! logits = ln_f(x) · wteᵀ
//! ```
//!
//! A layer declares its parameters and holds no tensors: each call gets their values from the
//! `Context`. The parameters' paths are those of transformers' `GPT2LMHeadModel`, so that published
//! weights load as they are.
//!
//! `expand` is a linear layer out of the residual stream (column-parallel, in Megatron's words),
//! and `contract` a linear layer back into the stream (row-parallel). Between the two, a value is a
//! `Split`: its last axis, `heads` or `mlp`, may be cut across devices. The shapes in the comments
//! are those of the whole value.

mod config;

use ashloom_core::nn::{Attention, Dropout, Embedding, LayerNorm, Linear, LinearConfig, gelu};
use ashloom_core::{
    Architecture, Axis, Block, Context, Embed, Head, Init, Logits, Model, Result, Scope,
};
use burn::Tensor;
use burn::tensor::Int;
pub use config::Gpt2Config;

impl Architecture for Gpt2Config {
    const MODEL_TYPE: &'static str = "gpt2";
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("GPT2LMHeadModel");

    /// llama.cpp's converter reads the context length under its old name.
    fn export_settings(&self) -> Result<Vec<(&'static str, serde_json::Value)>> {
        Ok(vec![("n_ctx", self.n_positions.into())])
    }

    fn build(&self) -> Result<Model> {
        self.check()?;

        let embedding = |scope: &Scope| Gpt2Embedding::new(scope, self);
        Model::builder(self.vocab_size, self.n_positions, embedding)
            .blocks(self.n_layer, |scope, layer| {
                Gpt2Block::new(&scope.at("transformer.h").at(layer), self, layer)
            })
            // Published files differ: some leave out this prefix, some store the causal mask, and
            // some store the tied output weight a second time.
            .optional_prefix("transformer.")
            .published_buffer("*.attn.bias")
            .published_buffer("*.attn.masked_bias")
            .published_copy("lm_head.weight", "transformer.wte.weight")
            .head(|scope| Gpt2Head::new(scope, self))
    }
}

/// The sum of each token's embedding and its position's.
struct Gpt2Embedding {
    tokens: Embedding,    // [vocab, embed]
    positions: Embedding, // [position, embed]
    dropout: Dropout,
}

impl Gpt2Embedding {
    fn new(scope: &Scope, config: &Gpt2Config) -> Self {
        let vocab = Axis::new("vocab", config.vocab_size);
        let position = Axis::new("position", config.n_positions);
        let embed = Axis::new("embed", config.n_embd);
        let init = Init::Normal(config.initializer_range as f32);

        Self {
            tokens: Embedding::new(&scope.at("transformer.wte"), vocab, embed, init),
            positions: Embedding::new(&scope.at("transformer.wpe"), position, embed, init),
            dropout: Dropout::new(scope, config.embd_pdrop),
        }
    }
}

impl Embed for Gpt2Embedding {
    /// `tokens` is `[batch, seq]`.
    fn forward(&self, tokens: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        let token_embeds = self.tokens.forward(tokens, ctx)?; // [batch, seq, embed]
        let positions = ctx.positions(); // [batch, seq]
        let position_embeds = self.positions.forward(positions, ctx)?; // [batch, seq, embed]
        self.dropout.forward(token_embeds + position_embeds, ctx) // [batch, seq, embed]
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// Attention and then the MLP, each after a norm and each added to the residual stream.
struct Gpt2Block {
    attention_norm: LayerNorm,
    attention: SelfAttention,
    mlp_norm: LayerNorm,
    mlp: Mlp,
    residual_dropout: Dropout,
}

impl Gpt2Block {
    fn new(scope: &Scope, config: &Gpt2Config, layer: usize) -> Self {
        let embed = Axis::new("embed", config.n_embd);
        let eps = config.layer_norm_epsilon as f32;

        Self {
            attention_norm: LayerNorm::new(&scope.at("ln_1"), embed, eps),
            attention: SelfAttention::new(scope, config, layer),
            mlp_norm: LayerNorm::new(&scope.at("ln_2"), embed, eps),
            mlp: Mlp::new(scope, config),
            residual_dropout: Dropout::new(scope, config.resid_pdrop),
        }
    }
}

impl Block for Gpt2Block {
    /// `x` is the residual stream, `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.attention_norm.forward(x.clone(), ctx)?; // [batch, seq, embed]
        let attn_out = self.attention.forward(normed, ctx)?; // [batch, seq, embed]
        let attn_out = self.residual_dropout.forward(attn_out, ctx)?; // [batch, seq, embed]

        // x = x + attn_out, and normed = mlp_norm(x), in one pass over memory.
        let (x, normed) = self.mlp_norm.forward_residual(x, attn_out, ctx)?; // [batch, seq, embed]
        let mlp_out = self.mlp.forward(normed, ctx)?; // [batch, seq, embed]
        let mlp_out = self.residual_dropout.forward(mlp_out, ctx)?; // [batch, seq, embed]
        Ok(x + mlp_out)
    }

    /// Tokens meet only inside `Attention`, which allows sequence parallelism and a KV cache.
    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// Causal multi-head attention: `softmax(q · kᵀ * scale) · v`, projected back to `embed`.
struct SelfAttention {
    qkv_proj: [Linear; 3], // each [embed, heads * head_dim]
    attention: Attention,
    out_proj: Linear, // [heads * head_dim, embed]
}

impl SelfAttention {
    fn new(block: &Scope, config: &Gpt2Config, layer: usize) -> Self {
        let head_dim = config.n_embd / config.n_head;
        let embed = Axis::new("embed", config.n_embd);
        let heads = Axis::new("heads", config.n_head).of_width(head_dim);

        // GPT-2 publishes the three projections as the one tensor `c_attn`.
        let qkv = [("q", heads), ("k", heads), ("v", heads)];
        let qkv_proj = input_linear(config).init_fused(&block.at("attn.c_attn"), embed, qkv);

        let mut divisor = 1.0;
        if config.scale_attn_weights {
            divisor *= (head_dim as f32).sqrt();
        }
        if config.scale_attn_by_inverse_layer_idx {
            divisor *= (layer + 1) as f32;
        }
        let attention = Attention::new()
            .with_scale(1.0 / divisor)
            .with_dropout(Dropout::new(block, config.attn_pdrop));

        let out_proj = residual_linear(config).init(&block.at("attn.c_proj"), heads, embed);
        Self {
            qkv_proj,
            attention,
            out_proj,
        }
    }

    /// `x` is `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let qkv_proj = self.qkv_proj.each_ref();
        let [q, k, v] = Linear::expand_all(qkv_proj, x, ctx)?; // each [batch, seq, heads, head_dim]
        let attended = self.attention.forward(q, k, v, ctx)?; // [batch, seq, heads, head_dim]
        self.out_proj.contract(attended, ctx) // [batch, seq, embed]
    }
}

/// `down(gelu(up(x)))`.
struct Mlp {
    up_proj: Linear,   // [embed, mlp]
    down_proj: Linear, // [mlp, embed]
}

impl Mlp {
    fn new(block: &Scope, config: &Gpt2Config) -> Self {
        let width = config.n_inner.unwrap_or(config.n_embd.saturating_mul(4));
        let embed = Axis::new("embed", config.n_embd);
        let mlp = Axis::new("mlp", width);

        Self {
            up_proj: input_linear(config).init(&block.at("mlp.c_fc"), embed, mlp),
            down_proj: residual_linear(config).init(&block.at("mlp.c_proj"), mlp, embed),
        }
    }

    /// `x` is `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let hidden = self.up_proj.expand(x, ctx)?; // [batch, seq, mlp]
        let hidden = gelu(hidden, ctx)?; // [batch, seq, mlp]
        self.down_proj.contract(hidden, ctx) // [batch, seq, embed]
    }
}

/// The final norm and the output layer.
struct Gpt2Head {
    norm: LayerNorm,
    lm_head: Embedding, // [vocab, embed]
}

impl Gpt2Head {
    fn new(scope: &Scope, config: &Gpt2Config) -> Self {
        let vocab = Axis::new("vocab", config.vocab_size);
        let embed = Axis::new("embed", config.n_embd);
        let eps = config.layer_norm_epsilon as f32;
        let init = Init::Normal(config.initializer_range as f32);

        // Declaring the token embedding's path again, as shared, is what ties the two weights.
        let lm_head_path = if config.tie_word_embeddings {
            "transformer.wte"
        } else {
            "lm_head"
        };
        Self {
            norm: LayerNorm::new(&scope.at("transformer.ln_f"), embed, eps),
            lm_head: Embedding::new(&scope.at(lm_head_path).shared(), vocab, embed, init),
        }
    }
}

impl Head for Gpt2Head {
    /// `x` is `[batch, seq, embed]`.
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        let normed = self.norm.forward(x, ctx)?; // [batch, seq, embed]
        self.lm_head.logits(normed, ctx) // [batch, seq, vocab]
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// A layer that reads from the residual stream.
fn input_linear(config: &Gpt2Config) -> LinearConfig {
    conv1d(config.initializer_range)
}

/// A layer that adds to the residual stream. There are two in each block, and their weights start
/// smaller, so that the stream's variance does not grow with depth.
fn residual_linear(config: &Gpt2Config) -> LinearConfig {
    let additions = 2.0 * config.n_layer as f64;
    conv1d(config.initializer_range / additions.sqrt())
}

/// transformers' `Conv1D`: a linear layer with a bias, whose weight is stored `[input, output]`.
fn conv1d(std_dev: f64) -> LinearConfig {
    LinearConfig::new(Init::Normal(std_dev as f32))
        .with_bias(true)
        .input_first()
}
