//! Llama, and with it Mistral and Qwen: rotary positions, grouped KV heads, RMS norm and SwiGLU.

mod config;
mod rope;
mod variants;

use ashloom_core::nn::{
    Attention, Dropout, Embedding, Linear, LinearConfig, RmsNorm, Rotary, swiglu,
};
use ashloom_core::{Architecture, Axis, Block, Context, Head, Init, Logits, Model, Result, Scope};
use burn::Tensor;
pub use config::FamilyConfig;
pub use variants::{
    Llama, LlamaConfig, Mistral, MistralConfig, Qwen2, Qwen2Config, Qwen3, Qwen3Config, QwenWindows,
};
use variants::{Options, Variant};

impl<V: Variant> Architecture for FamilyConfig<V> {
    const MODEL_TYPE: &'static str = V::MODEL_TYPE;
    const TRANSFORMERS_CLASS: Option<&'static str> = Some(V::CLASS);

    fn build(&self) -> Result<Model> {
        self.build_with(|_, block| block)
    }
}

impl<V: Variant> FamilyConfig<V> {
    /// Builds the model with each block inside one of your own, which `wrap` declares in that block's scope.
    pub fn build_with<B: Block>(
        &self,
        mut wrap: impl FnMut(&Scope, LlamaBlock) -> B,
    ) -> Result<Model> {
        self.check()?;
        let (vocab, embed) = (
            Axis::new("vocab", self.vocab_size),
            Axis::new("embed", self.hidden_size),
        );
        let init = Init::Normal(self.initializer_range as f32);
        let (rope, options) = (
            rope::of(self)?,
            self.variant.options(self.num_hidden_layers)?,
        );
        let output_path = if self.tie_word_embeddings {
            "model.embed_tokens"
        } else {
            "lm_head"
        };

        Model::builder(self.vocab_size, self.max_position_embeddings, |scope| {
            Embedding::new(&scope.at("model.embed_tokens"), vocab, embed, init)
        })
        .blocks(self.num_hidden_layers, |scope, index| {
            let scope = scope.at("model.layers").at(index);
            wrap(
                &scope,
                LlamaBlock::new(&scope, index, self, &options, embed, &rope),
            )
        })
        .published_buffer("*.rotary_emb.inv_freq")
        .published_copy("lm_head.weight", "model.embed_tokens.weight")
        .head(|scope| Output {
            norm: RmsNorm::new(&scope.at("model.norm"), embed, self.rms_norm_eps as f32),
            table: Embedding::new(&scope.at(output_path).shared(), vocab, embed, init),
        })
    }
}

/// One of Llama's blocks: attention, then the MLP.
pub struct LlamaBlock {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    /// Of queries and of keys.
    head_norms: Option<[RmsNorm; 2]>,
    rotary: Rotary,
    attention: Attention,
    o: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl LlamaBlock {
    fn new<V>(
        scope: &Scope,
        index: usize,
        config: &FamilyConfig<V>,
        options: &Options,
        embed: Axis,
        rope: &rope::Rope,
    ) -> Self {
        let heads = Axis::new("heads", config.num_attention_heads).of_width(config.head_size());
        let kv_heads = Axis::new("kv_heads", config.kv_heads()).of_width(config.head_size());
        let mlp = Axis::new("mlp", config.intermediate_size);
        let (linear, eps) = (
            LinearConfig::new(Init::Normal(config.initializer_range as f32)),
            config.rms_norm_eps as f32,
        );
        let (in_attention, in_mlp) = (
            linear.with_bias(options.qkv_bias),
            linear.with_bias(options.mlp_bias),
        );
        let head_norm = |name| {
            RmsNorm::new(
                &scope.at(name),
                Axis::new("head_dim", config.head_size()),
                eps,
            )
        };
        let attention = Attention::new()
            .with_scale(rope.score_scale)
            .with_dropout(Dropout::new(scope, config.attention_dropout));
        Self {
            attention_norm: RmsNorm::new(&scope.at("input_layernorm"), embed, eps),
            q: in_attention.init(&scope.at("self_attn.q_proj"), embed, heads),
            k: in_attention.init(&scope.at("self_attn.k_proj"), embed, kv_heads),
            v: in_attention.init(&scope.at("self_attn.v_proj"), embed, kv_heads),
            head_norms: options
                .head_norms
                .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(head_norm)),
            rotary: rope.rotary.clone(),
            attention: options
                .window_of(index)
                .map_or(attention, |window| attention.with_window(window)),
            o: linear.with_bias(options.output_bias).init(
                &scope.at("self_attn.o_proj"),
                heads,
                embed,
            ),
            mlp_norm: RmsNorm::new(&scope.at("post_attention_layernorm"), embed, eps),
            gate: in_mlp.init(&scope.at("mlp.gate_proj"), embed, mlp),
            up: in_mlp.init(&scope.at("mlp.up_proj"), embed, mlp),
            down: in_mlp.init(&scope.at("mlp.down_proj"), mlp, embed),
        }
    }
}

// ANCHOR: block
impl Block for LlamaBlock {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.attention_norm.forward(x.clone(), ctx)?;
        let [mut q, mut k, v] = Linear::expand_all([&self.q, &self.k, &self.v], normed, ctx)?;
        if let Some([q_norm, k_norm]) = &self.head_norms {
            (q, k) = (
                q_norm.forward_within(q, ctx)?,
                k_norm.forward_within(k, ctx)?,
            );
        }
        let (q, k) = (self.rotary.forward(q, ctx)?, self.rotary.forward(k, ctx)?);
        let attended = self
            .o
            .contract(self.attention.forward(q, k, v, ctx)?, ctx)?;

        let (x, normed) = self.mlp_norm.forward_residual(x, attended, ctx)?;
        let [gate, up] = Linear::expand_all([&self.gate, &self.up], normed, ctx)?;
        Ok(x + self.down.contract(swiglu(gate, up, ctx)?, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
// ANCHOR_END: block

struct Output {
    norm: RmsNorm,
    table: Embedding,
}

impl Head for Output {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.table.logits(self.norm.forward(x, ctx)?, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
