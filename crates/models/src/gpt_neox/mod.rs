//! GPT-NeoX and Pythia: attention and the MLP side by side, with part of each head rotated.
//!
//! ```text
//! x = embed_in[tokens]
//! for each block:
//!     x = x + attention(input_layernorm(x)) + mlp(post_attention_layernorm(x))
//! logits = final_layer_norm(x) · embed_outᵀ
//! ```

mod config;

use ashloom_core::nn::{
    self, Attention, Dropout, Embedding, LayerNorm, Linear, LinearConfig, Rotary,
};
use ashloom_core::{
    Architecture, Axis, Block, Context, Embed, Head, Init, Logits, Model, Result, Scope,
};
use burn::Tensor;
use burn::tensor::Int;
pub use config::GptNeoxConfig;

impl Architecture for GptNeoxConfig {
    const MODEL_TYPE: &'static str = "gpt_neox";
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("GPTNeoXForCausalLM");

    fn build(&self) -> Result<Model> {
        self.check()?;
        let rotary = self.rotary()?;
        let embedding = |scope: &Scope| NeoxEmbedding {
            embed_in: token_table(&scope.at("gpt_neox.embed_in"), self),
            dropout: Dropout::new(scope, self.hidden_dropout),
        };
        let output_weight = format!("{}.weight", output_table(self));

        Model::builder(self.vocab_size, self.max_position_embeddings, embedding)
            .blocks(self.num_hidden_layers, |scope, layer| {
                NeoxBlock::new(&scope.at("gpt_neox.layers").at(layer), self, &rotary)
            })
            // Older files store the causal mask and the rotary frequencies.
            .published_buffer("*.attention.bias")
            .published_buffer("*.attention.masked_bias")
            .published_buffer("*.rotary_emb.inv_freq")
            .published_copy("embed_out.weight", &output_weight)
            .published_copy("lm_head.weight", &output_weight)
            .head(|scope| NeoxHead {
                norm: layer_norm(&scope.at("gpt_neox.final_layer_norm"), self),
                embed_out: token_table(&scope.at(output_table(self)), self),
            })
    }
}

struct NeoxEmbedding {
    embed_in: Embedding,
    dropout: Dropout,
}

impl Embed for NeoxEmbedding {
    fn forward(&self, tokens: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        self.dropout
            .forward(self.embed_in.forward(tokens, ctx)?, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

struct NeoxBlock {
    attention_norm: LayerNorm,
    query_key_value: Linear, // [heads * 3 * head_dim, embed]
    rotary: Rotary,
    attention: Attention,
    dense: Linear,
    mlp_norm: LayerNorm,
    dense_h_to_4h: Linear,
    dense_4h_to_h: Linear,
    dropout: Dropout,
    is_parallel: bool,
    is_gelu_exact: bool,
}

impl Block for NeoxBlock {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let attn_out = self.attend(self.attention_norm.forward(x.clone(), ctx)?, ctx)?;
        let (sum, normed) = if self.is_parallel {
            (x.clone() + attn_out, self.mlp_norm.forward(x, ctx)?)
        } else {
            self.mlp_norm.forward_residual(x, attn_out, ctx)?
        };
        Ok(sum + self.mlp(normed, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

impl NeoxBlock {
    fn attend(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        // Each head's query, key and value lie side by side.
        let qkv = self.query_key_value.expand(x, ctx)?; // [batch, seq, heads, 3 * head_dim]
        let head_dim = qkv.axis().width() / 3;
        let third = |index: usize| {
            qkv.clone().map(&["head_dim"], ctx, move |qkv| {
                qkv.narrow(3, index * head_dim, head_dim)
            })
        };

        let q = self.rotary.forward(third(0)?, ctx)?; // [batch, seq, heads, head_dim]
        let k = self.rotary.forward(third(1)?, ctx)?;
        let attended = self.attention.forward(q, k, third(2)?, ctx)?;
        self.dropout
            .forward(self.dense.contract(attended, ctx)?, ctx)
    }

    fn mlp(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let hidden = self.dense_h_to_4h.expand(x, ctx)?; // [batch, seq, mlp]
        let hidden = if self.is_gelu_exact {
            nn::exact_gelu(hidden, ctx)?
        } else {
            nn::gelu(hidden, ctx)?
        };
        self.dropout
            .forward(self.dense_4h_to_h.contract(hidden, ctx)?, ctx)
    }

    fn new(scope: &Scope, config: &GptNeoxConfig, rotary: &Rotary) -> Self {
        let embed = Axis::new("embed", config.hidden_size);
        let heads = Axis::new("heads", config.num_attention_heads).of_width(config.head_size());
        let qkv = heads.of_width(config.head_size().saturating_mul(3));
        let mlp = Axis::new("mlp", config.intermediate_size);

        let in_mlp =
            LinearConfig::new(Init::Normal(config.initializer_range as f32)).with_bias(true);
        let in_attention = in_mlp.with_bias(config.attention_bias);
        Self {
            attention_norm: layer_norm(&scope.at("input_layernorm"), config),
            query_key_value: in_attention.init(&scope.at("attention.query_key_value"), embed, qkv),
            rotary: rotary.clone(),
            attention: Attention::new().with_dropout(Dropout::new(scope, config.attention_dropout)),
            dense: in_attention.init(&scope.at("attention.dense"), heads, embed),
            mlp_norm: layer_norm(&scope.at("post_attention_layernorm"), config),
            dense_h_to_4h: in_mlp.init(&scope.at("mlp.dense_h_to_4h"), embed, mlp),
            dense_4h_to_h: in_mlp.init(&scope.at("mlp.dense_4h_to_h"), mlp, embed),
            dropout: Dropout::new(scope, config.hidden_dropout),
            is_parallel: config.use_parallel_residual,
            is_gelu_exact: config.hidden_act == "gelu",
        }
    }
}

struct NeoxHead {
    norm: LayerNorm,
    embed_out: Embedding,
}

impl Head for NeoxHead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.embed_out.logits(self.norm.forward(x, ctx)?, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

fn output_table(config: &GptNeoxConfig) -> &'static str {
    if config.tie_word_embeddings {
        "gpt_neox.embed_in"
    } else {
        "embed_out"
    }
}

fn layer_norm(scope: &Scope, config: &GptNeoxConfig) -> LayerNorm {
    LayerNorm::new(
        scope,
        Axis::new("embed", config.hidden_size),
        config.layer_norm_eps as f32,
    )
}

/// A `[vocab, embed]` table: the token embedding, or the output layer.
fn token_table(scope: &Scope, config: &GptNeoxConfig) -> Embedding {
    let vocab = Axis::new("vocab", config.vocab_size);
    let embed = Axis::new("embed", config.hidden_size);
    Embedding::new(
        &scope.shared(),
        vocab,
        embed,
        Init::Normal(config.initializer_range as f32),
    )
}
