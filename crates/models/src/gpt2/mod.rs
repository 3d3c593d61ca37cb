//! GPT-2: learned positions, layer norm and GELU.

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

    fn build(&self) -> Result<Model> {
        self.check()?;
        let (vocab, embed) = (
            Axis::new("vocab", self.vocab_size),
            Axis::new("embed", self.n_embd),
        );
        let init = Init::Normal(self.initializer_range as f32);
        let output_path = if self.tie_word_embeddings {
            "transformer.wte"
        } else {
            "lm_head"
        };

        Model::builder(self.vocab_size, self.n_positions, |scope| Input {
            tokens: Embedding::new(&scope.at("transformer.wte"), vocab, embed, init),
            positions: Embedding::new(
                &scope.at("transformer.wpe"),
                Axis::new("position", self.n_positions),
                embed,
                init,
            ),
            dropout: Dropout::new(scope, self.embd_pdrop),
        })
        .blocks(self.n_layer, |scope, index| {
            Layer::new(&scope.at("transformer.h").at(index), self, embed, index)
        })
        .optional_prefix("transformer.")
        .published_buffer("*.attn.bias")
        .published_buffer("*.attn.masked_bias")
        .published_copy("lm_head.weight", "transformer.wte.weight")
        .head(|scope| Output {
            norm: LayerNorm::new(
                &scope.at("transformer.ln_f"),
                embed,
                self.layer_norm_epsilon as f32,
            ),
            table: Embedding::new(&scope.at(output_path).shared(), vocab, embed, init),
        })
    }
}

struct Input {
    tokens: Embedding,
    positions: Embedding,
    dropout: Dropout,
}

impl Embed for Input {
    fn forward(&self, tokens: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        let x = self.tokens.forward(tokens, ctx)? + self.positions.forward(ctx.positions(), ctx)?;
        self.dropout.forward(x, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

struct Layer {
    attention_norm: LayerNorm,
    qkv: [Linear; 3],
    attention: Attention,
    attention_out: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
    dropout: Dropout,
}

impl Layer {
    fn new(scope: &Scope, config: &Gpt2Config, embed: Axis, index: usize) -> Self {
        let heads = Axis::new("heads", config.n_head).of_width(config.n_embd / config.n_head);
        let mlp = Axis::new(
            "mlp",
            config.n_inner.unwrap_or(config.n_embd.saturating_mul(4)),
        );
        let eps = config.layer_norm_epsilon as f32;
        let linear = |deviation: f64| {
            LinearConfig::new(Init::Normal(deviation as f32))
                .with_bias(true)
                .input_first()
        };
        // Layers that add to the residual stream start smaller, so that its variance does not grow with depth.
        let (inner, residual) = (
            linear(config.initializer_range),
            linear(config.initializer_range / (2.0 * config.n_layer as f64).sqrt()),
        );
        Self {
            attention_norm: LayerNorm::new(&scope.at("ln_1"), embed, eps),
            qkv: inner.init_fused(
                &scope.at("attn.c_attn"),
                embed,
                [("q", heads), ("k", heads), ("v", heads)],
            ),
            attention: Attention::new()
                .with_scale(config.attention_scale(index))
                .with_dropout(Dropout::new(scope, config.attn_pdrop)),
            attention_out: residual.init(&scope.at("attn.c_proj"), heads, embed),
            mlp_norm: LayerNorm::new(&scope.at("ln_2"), embed, eps),
            up: inner.init(&scope.at("mlp.c_fc"), embed, mlp),
            down: residual.init(&scope.at("mlp.c_proj"), mlp, embed),
            dropout: Dropout::new(scope, config.resid_pdrop),
        }
    }
}

impl Block for Layer {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [q, k, v] = Linear::expand_all(
            self.qkv.each_ref(),
            self.attention_norm.forward(x.clone(), ctx)?,
            ctx,
        )?;
        let attended = self
            .attention_out
            .contract(self.attention.forward(q, k, v, ctx)?, ctx)?;
        let attended = self.dropout.forward(attended, ctx)?;

        let (x, normed) = self.mlp_norm.forward_residual(x, attended, ctx)?;
        let hidden = gelu(self.up.expand(normed, ctx)?, ctx)?;
        Ok(x + self
            .dropout
            .forward(self.down.contract(hidden, ctx)?, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

struct Output {
    norm: LayerNorm,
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
