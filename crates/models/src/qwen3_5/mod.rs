//! Qwen3.5: three layers of linear attention to each layer of full attention, with dense MLPs or experts.
//!
//! ```text
//! x = embed_tokens[tokens]
//! for each block:
//!     x = x + mixer(input_layernorm(x))             Gated DeltaNet, or gated attention
//!     x = x + mlp(post_attention_layernorm(x))
//! logits = norm(x) · lm_headᵀ
//! ```
//!
//! Gated DeltaNet keeps a state of fixed size in place of keys and values:
//!
//! ```text
//! q, k, v   = silu(conv1d(in_proj_qkv(x)))
//! log_decay = -exp(A_log) * softplus(in_proj_a(x) + dt_bias)
//! beta      = sigmoid(in_proj_b(x))
//! y         = out_proj(norm(delta_rule(q, k, v, log_decay, beta)) * silu(in_proj_z(x)))
//! ```
//!
//! Every norm but that last one scales by `1 + weight`.

mod config;

use ashloom_core::nn::{
    Attention, DeltaGates, DeltaRule, Dropout, Experts, Linear, LinearConfig, Moe, MoeConfig,
    RmsNorm, Rotary, RouterConfig, ShortConv, ShortConvConfig, silu, swiglu,
};
use ashloom_core::{Architecture, Axis, Block, Context, Init, Key, Model, Param, Result, Scope};
use burn::Tensor;
use burn::tensor::activation::{log_sigmoid, sigmoid};
pub use config::{
    Qwen3_5Config, Qwen3_5Dense, Qwen3_5FamilyConfig, Qwen3_5MoeConfig, Qwen3_5Sparse,
};

use crate::check::require_positive;
use crate::parts::{SwigluMlp, TokenTables};

impl Architecture for Qwen3_5Config {
    const MODEL_TYPE: &'static str = "qwen3_5_text";
    const MULTIMODAL_TYPE: Option<&'static str> = Some("qwen3_5");
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("Qwen3_5ForCausalLM");

    fn build(&self) -> Result<Model> {
        let width = self.mlp.intermediate_size;
        require_positive(&[("intermediate_size", width)])?;
        build(self, |scope| {
            FeedForward::Dense(Box::new(SwigluMlp::new(
                scope,
                self.init(),
                self.embed(),
                width,
            )))
        })
    }
}

impl Architecture for Qwen3_5MoeConfig {
    const MODEL_TYPE: &'static str = "qwen3_5_moe_text";
    const MULTIMODAL_TYPE: Option<&'static str> = Some("qwen3_5_moe");
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("Qwen3_5MoeForCausalLM");

    fn build(&self) -> Result<Model> {
        require_positive(&[
            ("moe_intermediate_size", self.mlp.moe_intermediate_size),
            (
                "shared_expert_intermediate_size",
                self.mlp.shared_expert_intermediate_size,
            ),
        ])?;
        build(self, |scope| {
            FeedForward::Sparse(Box::new(SparseMlp::new(scope, self)))
        })
    }
}

fn build<M>(config: &Qwen3_5FamilyConfig<M>, mlp: impl Fn(&Scope) -> FeedForward) -> Result<Model> {
    config.check()?;
    let rotary = config.rotary()?;
    let norm =
        |scope: Scope| RmsNorm::zero_centered(&scope, config.embed(), config.rms_norm_eps as f32);
    let tables = TokenTables {
        vocab_size: config.vocab_size,
        embed: config.embed(),
        init: config.init(),
        are_tied: config.tie_word_embeddings,
    };

    Model::builder(config.vocab_size, config.max_position_embeddings, |scope| {
        tables.embedding(scope)
    })
    .blocks(config.num_hidden_layers, |scope, layer| {
        let scope = scope.at("model.layers").at(layer);
        QwenBlock {
            mixer_norm: norm(scope.at("input_layernorm")),
            mixer: if config.has_full_attention(layer) {
                Mixer::Full(Box::new(GatedAttention::new(
                    &scope.at("self_attn"),
                    config,
                    &rotary,
                )))
            } else {
                Mixer::Linear(Box::new(GatedDeltaNet::new(
                    &scope.at("linear_attn"),
                    config,
                )))
            },
            mlp_norm: norm(scope.at("post_attention_layernorm")),
            mlp: mlp(&scope.at("mlp")),
        }
    })
    .published_copy("lm_head.weight", "model.embed_tokens.weight")
    .published_prefix("model.", "model.language_model.")
    .published_buffer("model.visual.*")
    .published_buffer("mtp.*")
    .head(|scope| tables.head(scope, norm(scope.at("model.norm"))))
}

struct QwenBlock {
    mixer_norm: RmsNorm,
    mixer: Mixer,
    mlp_norm: RmsNorm,
    mlp: FeedForward,
}

enum Mixer {
    Linear(Box<GatedDeltaNet>),
    Full(Box<GatedAttention>),
}

enum FeedForward {
    Dense(Box<SwigluMlp>),
    Sparse(Box<SparseMlp>),
}

impl Block for QwenBlock {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.mixer_norm.forward(x.clone(), ctx)?;
        let mixed = match &self.mixer {
            Mixer::Linear(delta_net) => delta_net.forward(normed, ctx)?,
            Mixer::Full(attention) => attention.forward(normed, ctx)?,
        };

        let (x, normed) = self.mlp_norm.forward_residual(x, mixed, ctx)?;
        let mlp_out = match &self.mlp {
            FeedForward::Dense(mlp) => mlp.forward(normed, ctx)?,
            FeedForward::Sparse(experts) => experts.forward(normed, ctx)?,
        };
        Ok(x + mlp_out)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

struct GatedDeltaNet {
    /// To `q`, `k`, `v`, `z`, `a` and `b`.
    in_proj: [Linear; 6],
    qkv_conv: [ShortConv; 3],
    a_log: Param,
    dt_bias: Param,
    delta_rule: DeltaRule,
    norm: RmsNorm,
    out_proj: Linear,
}

impl GatedDeltaNet {
    // ANCHOR: delta_net
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [q, k, v, z, a, b] = Linear::expand_all(self.in_proj.each_ref(), x, ctx)?;
        let [q_conv, k_conv, v_conv] = &self.qkv_conv;
        let q = silu(q_conv.forward(q, ctx)?, ctx)?; // [batch, seq, key_heads, key_dim]
        let k = silu(k_conv.forward(k, ctx)?, ctx)?; // [batch, seq, key_heads, key_dim]
        let v = silu(v_conv.forward(v, ctx)?, ctx)?; // [batch, seq, heads, value_dim]

        // -softplus(x) is log_sigmoid(-x), which cannot overflow.
        let params = [(&self.a_log).into(), (&self.dt_bias).into()];
        let log_decay = a.map_with(params, &[], ctx, |a, [a_log, dt_bias]| {
            a_log.exp() * log_sigmoid(-(a + dt_bias))
        })?;
        let gates = DeltaGates::new(log_decay, b.map(&[], ctx, sigmoid)?); // each [batch, seq, heads]

        let read = self.delta_rule.forward(q, k, v, gates, ctx)?; // [batch, seq, heads, value_dim]
        let gated = swiglu(z, self.norm.forward_within(read, ctx)?, ctx)?;
        self.out_proj.contract(gated, ctx)
    }
    // ANCHOR_END: delta_net

    fn new<M>(scope: &Scope, config: &Qwen3_5FamilyConfig<M>) -> Self {
        let embed = config.embed();
        let heads = Axis::new("heads", config.linear_num_value_heads);
        let values = heads.of_width(config.linear_value_head_dim);
        let keys =
            Axis::new("kv_heads", config.linear_num_key_heads).of_width(config.linear_key_head_dim);
        let qkv = [("q", keys), ("k", keys), ("v", values)];

        let linear = LinearConfig::new(config.init());
        let [q, k, v] = linear.init_fused(&scope.at("in_proj_qkv"), embed, qkv);
        let [z, a, b] = [
            ("in_proj_z", values),
            ("in_proj_a", heads),
            ("in_proj_b", heads),
        ]
        .map(|(name, output)| linear.init(&scope.at(name), embed, output));
        let conv = ShortConvConfig::new(config.linear_conv_kernel_dim, config.init());
        let value_dim = Axis::new("head_dim", values.width());
        Self {
            in_proj: [q, k, v, z, a, b],
            qkv_conv: conv.init_fused(&scope.at("conv1d"), qkv),
            a_log: scope.param("A_log", &[heads], Init::ByIndex(log_decay_rate)),
            dt_bias: scope.param("dt_bias", &[heads], Init::Constant(1.0)),
            delta_rule: DeltaRule::new().with_qk_l2_norm(),
            norm: RmsNorm::new(&scope.at("norm"), value_dim, config.rms_norm_eps as f32),
            out_proj: linear.init(&scope.at("out_proj"), values, embed),
        }
    }
}

/// Each head starts with a rate of forgetting between 0.01 and 16.
fn log_decay_rate(_head: &[usize], key: Key) -> f32 {
    (0.01 + 15.99 * key.uniform()).ln() as f32
}

struct GatedAttention {
    /// Each head of the first has a query and then a gate.
    qkv_proj: [Linear; 3],
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    rotary: Rotary,
    attention: Attention,
    o_proj: Linear,
}

impl GatedAttention {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [q_and_gate, k, v] = Linear::expand_all(self.qkv_proj.each_ref(), x, ctx)?;
        let head_dim = k.axis().width();
        let q = q_and_gate.clone().map(&["head_dim"], ctx, move |both| {
            both.slice_dim(3, ..head_dim)
        })?;

        let q = self
            .rotary
            .forward(self.q_norm.forward_within(q, ctx)?, ctx)?;
        let k = self
            .rotary
            .forward(self.k_norm.forward_within(k, ctx)?, ctx)?;
        let attended = self.attention.forward(q, k, v, ctx)?; // [batch, seq, heads, head_dim]

        let gated = attended.map_with(
            [q_and_gate.into()],
            &["head_dim"],
            ctx,
            move |attended, [both]| attended * sigmoid(both.slice_dim(3, head_dim..)),
        )?;
        self.o_proj.contract(gated, ctx)
    }

    fn new<M>(scope: &Scope, config: &Qwen3_5FamilyConfig<M>, rotary: &Rotary) -> Self {
        let embed = config.embed();
        let heads = Axis::new("heads", config.num_attention_heads).of_width(config.head_dim);
        let with_gates = heads.of_width(config.head_dim.saturating_mul(2));
        let kv_heads = Axis::new("kv_heads", config.num_key_value_heads).of_width(config.head_dim);
        let head_dim = Axis::new("head_dim", config.head_dim);

        let linear = LinearConfig::new(config.init()).with_bias(config.attention_bias);
        let norm =
            |name| RmsNorm::zero_centered(&scope.at(name), head_dim, config.rms_norm_eps as f32);
        Self {
            qkv_proj: [
                ("q_proj", with_gates),
                ("k_proj", kv_heads),
                ("v_proj", kv_heads),
            ]
            .map(|(name, output)| linear.init(&scope.at(name), embed, output)),
            q_norm: norm("q_norm"),
            k_norm: norm("k_norm"),
            rotary: rotary.clone(),
            attention: Attention::new().with_dropout(Dropout::new(scope, config.attention_dropout)),
            o_proj: linear.init(&scope.at("o_proj"), heads, embed),
        }
    }
}

/// Routed experts, and a shared one whose weight each token decides.
struct SparseMlp {
    routed: Moe,
    shared: SwigluMlp,
    shared_gate: Linear,
}

impl SparseMlp {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let routed = self.routed.forward(x.clone(), ctx)?;
        let weight = sigmoid(self.shared_gate.forward(x.clone(), ctx)?); // [batch, seq, 1]
        Ok(routed + self.shared.forward(x, ctx)? * weight)
    }

    fn new(scope: &Scope, config: &Qwen3_5MoeConfig) -> Self {
        let settings = &config.mlp;
        let embed = config.embed();
        let init = config.init();
        let experts = Experts::new(scope, settings.num_experts, settings.num_experts_per_tok);
        let router = RouterConfig::softmax(init)
            .with_normalization(true)
            .with_balance_loss(settings.router_aux_loss_coef as f32)
            .with_z_loss(settings.router_z_loss_coef as f32);
        Self {
            routed: MoeConfig::new(init, router).init(
                scope,
                embed,
                experts,
                Axis::new("mlp", settings.moe_intermediate_size),
            ),
            shared: SwigluMlp::new(
                &scope.at("shared_expert"),
                init,
                embed,
                settings.shared_expert_intermediate_size,
            ),
            shared_gate: LinearConfig::new(init).init(
                &scope.at("shared_expert_gate"),
                embed,
                Axis::new("gate", 1),
            ),
        }
    }
}
