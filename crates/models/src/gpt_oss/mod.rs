//! gpt-oss: attention with sinks, a window in every other layer, and experts with a bounded activation.
//!
//! ```text
//! x = embed_tokens[tokens]
//! for each block:
//!     x = x + self_attn(input_layernorm(x))
//!     x = x + experts(post_attention_layernorm(x))
//! logits = norm(x) · lm_headᵀ
//! ```
//!
//! A sink is a learned score that joins a head's softmax and has no value, so the head can attend to
//! nothing. Attention, the router and the experts all have biases.

mod config;

use ashloom_core::nn::{
    Attention, Dropout, ExpertLinear, Experts, Linear, LinearConfig, RmsNorm, Rotary, Router,
    RouterConfig, ScoreTerms, clamped_swiglu,
};
use ashloom_core::{Architecture, Axis, Block, Context, Model, Param, Result, Scope};
use burn::Tensor;
pub use config::GptOssConfig;

use crate::parts::TokenTables;

impl Architecture for GptOssConfig {
    const MODEL_TYPE: &'static str = "gpt_oss";
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("GptOssForCausalLM");

    fn build(&self) -> Result<Model> {
        self.check()?;
        let rotary = self.rotary()?;
        let norm = |scope: Scope| RmsNorm::new(&scope, self.embed(), self.rms_norm_eps as f32);
        let tables = TokenTables {
            vocab_size: self.vocab_size,
            embed: self.embed(),
            init: self.init(),
            are_tied: self.tie_word_embeddings,
        };

        Model::builder(self.vocab_size, self.max_position_embeddings, |scope| {
            tables.embedding(scope)
        })
        .blocks(self.num_hidden_layers, |scope, layer| {
            let scope = scope.at("model.layers").at(layer);
            GptOssBlock {
                attention_norm: norm(scope.at("input_layernorm")),
                attention: SinkAttention::new(&scope.at("self_attn"), self, layer, &rotary),
                mlp_norm: norm(scope.at("post_attention_layernorm")),
                mlp: BoundedExperts::new(&scope.at("mlp"), self),
            }
        })
        .published_copy("lm_head.weight", "model.embed_tokens.weight")
        .published_stacked()
        .head(|scope| tables.head(scope, norm(scope.at("model.norm"))))
    }
}

struct GptOssBlock {
    attention_norm: RmsNorm,
    attention: SinkAttention,
    mlp_norm: RmsNorm,
    mlp: BoundedExperts,
}

impl Block for GptOssBlock {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.attention_norm.forward(x.clone(), ctx)?;
        let attn_out = self.attention.forward(normed, ctx)?;
        let (x, normed) = self.mlp_norm.forward_residual(x, attn_out, ctx)?;
        Ok(x + self.mlp.forward(normed, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

struct SinkAttention {
    qkv_proj: [Linear; 3],
    rotary: Rotary,
    sinks: Param,
    attention: Attention,
    o_proj: Linear,
}

impl SinkAttention {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [q, k, v] = Linear::expand_all(self.qkv_proj.each_ref(), x, ctx)?;
        let q = self.rotary.forward(q, ctx)?; // [batch, seq, heads, head_dim]
        let k = self.rotary.forward(k, ctx)?; // [batch, seq, kv_heads, head_dim]
        let terms = ScoreTerms::new().with_sinks(self.sinks.value(ctx)?);
        let attended = self.attention.forward_with(q, k, v, terms, ctx)?;
        self.o_proj.contract(attended, ctx)
    }

    fn new(scope: &Scope, config: &GptOssConfig, layer: usize, rotary: &Rotary) -> Self {
        let embed = config.embed();
        let heads = Axis::new("heads", config.num_attention_heads).of_width(config.head_dim);
        let kv_heads = Axis::new("kv_heads", config.num_key_value_heads).of_width(config.head_dim);
        let linear = LinearConfig::new(config.init()).with_bias(config.attention_bias);

        let mut attention =
            Attention::new().with_dropout(Dropout::new(scope, config.attention_dropout));
        if let Some(window) = config.window_of(layer) {
            attention = attention.with_window(window);
        }
        Self {
            qkv_proj: [
                ("q_proj", heads),
                ("k_proj", kv_heads),
                ("v_proj", kv_heads),
            ]
            .map(|(name, output)| linear.init(&scope.at(name), embed, output)),
            rotary: rotary.clone(),
            // An axis that no layout cuts spares each pass an all-reduce to join a few numbers.
            sinks: scope.param("sinks", &[Axis::new("sinks", heads.size())], config.init()),
            attention,
            o_proj: linear.init(&scope.at("o_proj"), heads, embed),
        }
    }
}

struct BoundedExperts {
    router: Router,
    gate_up_proj: ExpertLinear,
    down_proj: ExpertLinear,
    alpha: f32,
    limit: f32,
}

impl BoundedExperts {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let tokens = self.router.forward(x.clone(), ctx)?.dispatch(x, ctx)?;
        let [gate_up] = tokens.expand_all([&self.gate_up_proj], ctx)?; // [rows, mlp, 2]
        let hidden = clamped_swiglu(gate_up, self.alpha, self.limit, ctx)?; // [rows, mlp]
        tokens.contract(&self.down_proj, hidden, ctx)
    }

    fn new(scope: &Scope, config: &GptOssConfig) -> Self {
        let embed = config.embed();
        let mlp = Axis::new("mlp", config.intermediate_size);
        let count = config.num_experts.unwrap_or(config.num_local_experts);
        let experts = Experts::new(scope, count, config.num_experts_per_tok);

        // The softmax of the chosen logits is the softmax of all, normalized over the chosen.
        let router = RouterConfig::softmax(config.init())
            .with_bias(true)
            .with_normalization(true)
            .with_balance_loss(config.router_aux_loss_coef as f32)
            .with_z_loss(config.router_z_loss_coef as f32);
        let linear = LinearConfig::new(config.init())
            .with_bias(true)
            .input_first();
        let in_experts = |name, input, output| {
            linear.init_experts(&scope.at("experts"), name, experts, input, output)
        };
        Self {
            router: router.init(&scope.at("router"), embed, experts),
            gate_up_proj: in_experts("gate_up_proj", embed, mlp.of_width(2)),
            down_proj: in_experts("down_proj", mlp, embed),
            alpha: config.swiglu_alpha as f32,
            limit: config.swiglu_limit as f32,
        }
    }
}
