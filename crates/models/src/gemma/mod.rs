//! Gemma 2 and 3: a norm before and after each branch, and layers that slide between layers that do not.
//!
//! ```text
//! x = embed_tokens[tokens] * sqrt(hidden_size)
//! for each block:
//!     x = x + post_attention_layernorm(self_attn(input_layernorm(x)))
//!     x = x + post_feedforward_layernorm(mlp(pre_feedforward_layernorm(x)))
//! logits = soft_cap(norm(x) · embed_tokensᵀ)
//! ```
//!
//! Every norm scales by `1 + weight`. Gemma 2 bounds attention's scores with a soft cap. Gemma 3
//! instead normalizes each head's queries and keys, and rotates its two kinds of layer differently.

mod config;

use ashloom_core::nn::{
    Attention, Dropout, Embedding, Linear, LinearConfig, RmsNorm, Rotary, gelu,
};
use ashloom_core::{
    Architecture, Axis, Block, Context, Embed, Head, Init, Logits, Model, Result, Scope,
};
use burn::Tensor;
use burn::tensor::Int;
pub use config::{Gemma2, Gemma2Config, Gemma3, Gemma3Config, GemmaConfig};
use config::{Reach, Version};

impl Architecture for Gemma2Config {
    const MODEL_TYPE: &'static str = "gemma2";
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("Gemma2ForCausalLM");

    fn build(&self) -> Result<Model> {
        build(self)
    }
}

impl Architecture for Gemma3Config {
    const MODEL_TYPE: &'static str = "gemma3_text";
    const MULTIMODAL_TYPE: Option<&'static str> = Some("gemma3");
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("Gemma3ForCausalLM");

    fn build(&self) -> Result<Model> {
        build(self)
    }
}

fn build<V: Version>(config: &GemmaConfig<V>) -> Result<Model> {
    config.check()?;
    let layers = config.layers()?;
    let embedding = |scope: &Scope| ScaledEmbedding {
        table: token_table(&scope.at("model.embed_tokens"), config),
        scale: (config.hidden_size as f32).sqrt(),
    };
    let output_table = if config.tie_word_embeddings {
        "model.embed_tokens"
    } else {
        "lm_head"
    };

    Model::builder(config.vocab_size, config.max_position_embeddings, embedding)
        .blocks(config.num_hidden_layers, |scope, layer| {
            GemmaBlock::new(
                &scope.at("model.layers").at(layer),
                config,
                layers.reach_of(layer),
            )
        })
        .published_copy("lm_head.weight", "model.embed_tokens.weight")
        // Gemma 3's files with a vision tower, as they are published and as transformers has them in memory.
        .published_prefix("", "language_model.")
        .published_prefix("model.", "model.language_model.")
        .published_buffer("*vision_tower.*")
        .published_buffer("*multi_modal_projector.*")
        .head(|scope| GemmaHead {
            norm: RmsNorm::zero_centered(
                &scope.at("model.norm"),
                Axis::new("embed", config.hidden_size),
                config.rms_norm_eps as f32,
            ),
            lm_head: token_table(&scope.at(output_table), config),
            soft_cap: config.final_logit_softcapping.map(|cap| cap as f32),
        })
}

struct ScaledEmbedding {
    table: Embedding,
    scale: f32,
}

impl Embed for ScaledEmbedding {
    fn forward(&self, tokens: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        Ok(self.table.forward(tokens, ctx)? * self.scale)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

struct GemmaBlock {
    before_attention: RmsNorm,
    qkv_proj: [Linear; 3],
    qk_norms: Option<[RmsNorm; 2]>,
    rotary: Rotary,
    attention: Attention,
    o_proj: Linear,
    after_attention: RmsNorm,
    before_mlp: RmsNorm,
    gate_up_proj: [Linear; 2],
    down_proj: Linear,
    after_mlp: RmsNorm,
}

impl Block for GemmaBlock {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.before_attention.forward(x.clone(), ctx)?;
        let attn_out = self
            .after_attention
            .forward(self.attend(normed, ctx)?, ctx)?;

        let (x, normed) = self.before_mlp.forward_residual(x, attn_out, ctx)?;
        let mlp_out = self.after_mlp.forward(self.mlp(normed, ctx)?, ctx)?;
        Ok(x + mlp_out)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

impl GemmaBlock {
    fn attend(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [mut q, mut k, v] = Linear::expand_all(self.qkv_proj.each_ref(), x, ctx)?;
        if let Some([q_norm, k_norm]) = &self.qk_norms {
            q = q_norm.forward_within(q, ctx)?;
            k = k_norm.forward_within(k, ctx)?;
        }
        let q = self.rotary.forward(q, ctx)?; // [batch, seq, heads, head_dim]
        let k = self.rotary.forward(k, ctx)?; // [batch, seq, kv_heads, head_dim]
        self.o_proj
            .contract(self.attention.forward(q, k, v, ctx)?, ctx)
    }

    /// GeGLU: `down(gelu(gate(x)) * up(x))`.
    fn mlp(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [gate, up] = Linear::expand_all(self.gate_up_proj.each_ref(), x, ctx)?; // each [batch, seq, mlp]
        let hidden = gelu(gate, ctx)?.map_with([up.into()], &[], ctx, |gate, [up]| gate * up)?;
        self.down_proj.contract(hidden, ctx)
    }

    fn new<V: Version>(scope: &Scope, config: &GemmaConfig<V>, reach: &Reach) -> Self {
        let embed = Axis::new("embed", config.hidden_size);
        let heads = Axis::new("heads", config.num_attention_heads).of_width(config.head_dim);
        let kv_heads = Axis::new("kv_heads", config.num_key_value_heads).of_width(config.head_dim);
        let head_dim = Axis::new("head_dim", config.head_dim);
        let mlp = Axis::new("mlp", config.intermediate_size);

        let mut attention = Attention::new()
            .with_scale((config.query_pre_attn_scalar as f32).sqrt().recip())
            .with_dropout(Dropout::new(scope, config.attention_dropout));
        if let Some(window) = reach.window {
            attention = attention.with_window(window);
        }
        if let Some(cap) = config.attn_logit_softcapping {
            attention = attention.with_soft_cap(cap as f32);
        }

        let norm =
            |path, axis| RmsNorm::zero_centered(&scope.at(path), axis, config.rms_norm_eps as f32);
        let plain = LinearConfig::new(Init::Normal(config.initializer_range as f32));
        let in_mlp = |name, input, output| plain.init(&scope.at("mlp").at(name), input, output);
        let biased = plain.with_bias(config.attention_bias);
        let in_attention =
            |name, input, output| biased.init(&scope.at("self_attn").at(name), input, output);
        Self {
            before_attention: norm("input_layernorm", embed),
            qkv_proj: [
                in_attention("q_proj", embed, heads),
                in_attention("k_proj", embed, kv_heads),
                in_attention("v_proj", embed, kv_heads),
            ],
            qk_norms: (V::NUMBER == 3)
                .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(|path| norm(path, head_dim))),
            rotary: reach.rotary.clone(),
            attention,
            o_proj: in_attention("o_proj", heads, embed),
            after_attention: norm("post_attention_layernorm", embed),
            before_mlp: norm("pre_feedforward_layernorm", embed),
            gate_up_proj: [
                in_mlp("gate_proj", embed, mlp),
                in_mlp("up_proj", embed, mlp),
            ],
            down_proj: in_mlp("down_proj", mlp, embed),
            after_mlp: norm("post_feedforward_layernorm", embed),
        }
    }
}

struct GemmaHead {
    norm: RmsNorm,
    lm_head: Embedding,
    soft_cap: Option<f32>,
}

impl Head for GemmaHead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        let logits = self.lm_head.logits(self.norm.forward(x, ctx)?, ctx)?;
        match self.soft_cap {
            Some(cap) => logits.soft_cap(cap, ctx),
            None => Ok(logits),
        }
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// A `[vocab, embed]` table: the token embedding, or the output layer.
fn token_table<V: Version>(scope: &Scope, config: &GemmaConfig<V>) -> Embedding {
    let vocab = Axis::new("vocab", config.vocab_size);
    let embed = Axis::new("embed", config.hidden_size);
    Embedding::new(
        &scope.shared(),
        vocab,
        embed,
        Init::Normal(config.initializer_range as f32),
    )
}
