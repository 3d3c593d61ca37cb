//! OLMo 2: a Llama whose norms come after each branch, with norms over all heads' queries and keys.
//!
//! ```text
//! x = embed_tokens[tokens]
//! for each block:
//!     x = x + post_attention_layernorm(self_attn(x))
//!     x = x + post_feedforward_layernorm(mlp(x))
//! logits = norm(x) · lm_headᵀ
//! ```

mod config;

use ashloom_core::nn::{
    Attention, Dropout, Embedding, Linear, LinearConfig, RmsNorm, Rotary, swiglu,
};
use ashloom_core::{Architecture, Axis, Block, Context, Head, Init, Logits, Model, Result, Scope};
use burn::Tensor;
pub use config::Olmo2Config;

// ANCHOR: architecture
impl Architecture for Olmo2Config {
    const MODEL_TYPE: &'static str = "olmo2";
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("Olmo2ForCausalLM");

    fn build(&self) -> Result<Model> {
        self.check()?;
        let rotary = self.rotary()?;
        let embedding = |scope: &Scope| token_table(&scope.at("model.embed_tokens"), self);
        Model::builder(self.vocab_size, self.max_position_embeddings, embedding)
            .blocks(self.num_hidden_layers, |scope, layer| {
                Olmo2Block::new(&scope.at("model.layers").at(layer), self, &rotary)
            })
            .published_copy("lm_head.weight", "model.embed_tokens.weight")
            .head(|scope| Olmo2Head::new(scope, self))
    }
}
// ANCHOR_END: architecture

struct Olmo2Block {
    qkv_proj: [Linear; 3],
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    rotary: Rotary,
    attention: Attention,
    o_proj: Linear,
    attention_norm: RmsNorm,
    gate_up_proj: [Linear; 2],
    down_proj: Linear,
    mlp_norm: RmsNorm,
}

// ANCHOR: block
impl Block for Olmo2Block {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [q, k, v] = Linear::expand_all(self.qkv_proj.each_ref(), x.clone(), ctx)?;
        let q = self
            .rotary
            .forward(self.q_norm.forward_across(q, ctx)?, ctx)?; // [batch, seq, heads, head_dim]
        let k = self
            .rotary
            .forward(self.k_norm.forward_across(k, ctx)?, ctx)?; // [batch, seq, kv_heads, head_dim]
        let attended = self.attention.forward(q, k, v, ctx)?;
        let attn_out = self.o_proj.contract(attended, ctx)?; // [batch, seq, embed]
        let x = x + self.attention_norm.forward(attn_out, ctx)?;

        let [gate, up] = Linear::expand_all(self.gate_up_proj.each_ref(), x.clone(), ctx)?;
        let mlp_out = self.down_proj.contract(swiglu(gate, up, ctx)?, ctx)?; // [batch, seq, embed]
        Ok(x + self.mlp_norm.forward(mlp_out, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
// ANCHOR_END: block

// ANCHOR: declare
impl Olmo2Block {
    fn new(scope: &Scope, config: &Olmo2Config, rotary: &Rotary) -> Self {
        let embed = Axis::new("embed", config.hidden_size);
        let heads = Axis::new("heads", config.num_attention_heads).of_width(config.head_size());
        let kv_heads = Axis::new("kv_heads", config.kv_heads()).of_width(config.head_size());
        let mlp = Axis::new("mlp", config.intermediate_size);

        let norm = |path, axis| RmsNorm::new(&scope.at(path), axis, config.rms_norm_eps as f32);
        let plain = LinearConfig::new(Init::Normal(config.initializer_range as f32));
        let in_mlp = |name, input, output| plain.init(&scope.at("mlp").at(name), input, output);
        let biased = plain.with_bias(config.attention_bias);
        let in_attention =
            |name, input, output| biased.init(&scope.at("self_attn").at(name), input, output);

        Self {
            qkv_proj: [
                in_attention("q_proj", embed, heads),
                in_attention("k_proj", embed, kv_heads),
                in_attention("v_proj", embed, kv_heads),
            ],
            q_norm: norm("self_attn.q_norm", heads),
            k_norm: norm("self_attn.k_norm", kv_heads),
            rotary: rotary.clone(),
            attention: Attention::new().with_dropout(Dropout::new(scope, config.attention_dropout)),
            o_proj: in_attention("o_proj", heads, embed),
            attention_norm: norm("post_attention_layernorm", embed),
            gate_up_proj: [
                in_mlp("gate_proj", embed, mlp),
                in_mlp("up_proj", embed, mlp),
            ],
            down_proj: in_mlp("down_proj", mlp, embed),
            mlp_norm: norm("post_feedforward_layernorm", embed),
        }
    }
}
// ANCHOR_END: declare

struct Olmo2Head {
    norm: RmsNorm,
    lm_head: Embedding,
}

impl Olmo2Head {
    fn new(scope: &Scope, config: &Olmo2Config) -> Self {
        let embed = Axis::new("embed", config.hidden_size);
        let table = if config.tie_word_embeddings {
            "model.embed_tokens"
        } else {
            "lm_head"
        };
        Self {
            norm: RmsNorm::new(&scope.at("model.norm"), embed, config.rms_norm_eps as f32),
            lm_head: token_table(&scope.at(table), config),
        }
    }
}

impl Head for Olmo2Head {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.lm_head.logits(self.norm.forward(x, ctx)?, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// A `[vocab, embed]` table: the token embedding, or the output layer.
fn token_table(scope: &Scope, config: &Olmo2Config) -> Embedding {
    let vocab = Axis::new("vocab", config.vocab_size);
    let embed = Axis::new("embed", config.hidden_size);
    Embedding::new(
        &scope.shared(),
        vocab,
        embed,
        Init::Normal(config.initializer_range as f32),
    )
}
