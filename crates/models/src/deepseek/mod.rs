//! DeepSeek-V3: multi-head latent attention, and many small experts beside shared ones.
//!
//! ```text
//! x = embed_tokens[tokens]
//! for each block:
//!     x = x + self_attn(input_layernorm(x))
//!     x = x + mlp(post_attention_layernorm(x))      dense in the first blocks, and then experts
//! logits = norm(x) · lm_headᵀ
//! ```
//!
//! In latent attention, queries, keys and values pass through narrow latents. Positions enter only
//! the last values of each query, and one further key that all heads share:
//!
//! ```text
//! q                  = q_b_proj(norm(q_a_proj(x)))
//! latent, shared_key = kv_a_proj_with_mqa(x)
//! own_key, v         = kv_b_proj(norm(latent))      for each head
//! k                  = [own_key, shared_key]
//! ```

mod config;

use ashloom_core::nn::{
    Attention, Dropout, Experts, Linear, LinearConfig, Moe, MoeConfig, RmsNorm, Rotary,
};
use ashloom_core::{Architecture, Axis, Block, Context, Model, Result, Scope};
use burn::Tensor;
pub use config::DeepseekV3Config;
use config::Rope;

use crate::parts::{SwigluMlp, TokenTables};

/// The latents' norms have this epsilon whatever the configuration says.
const LATENT_EPS: f32 = 1e-6;

impl Architecture for DeepseekV3Config {
    const MODEL_TYPE: &'static str = "deepseek_v3";
    const TRANSFORMERS_CLASS: Option<&'static str> = Some("DeepseekV3ForCausalLM");

    fn build(&self) -> Result<Model> {
        self.check()?;
        let rope = self.rope()?;
        let tables = TokenTables {
            vocab_size: self.vocab_size,
            embed: self.embed(),
            init: self.init(),
            are_tied: self.tie_word_embeddings,
        };
        let norm = |scope: &Scope, path| {
            RmsNorm::new(&scope.at(path), self.embed(), self.rms_norm_eps as f32)
        };

        let embedding = |scope: &Scope| tables.embedding(scope);
        let mut model = Model::builder(self.vocab_size, self.max_position_embeddings, embedding)
            .blocks(self.num_hidden_layers, |scope, layer| {
                let scope = scope.at("model.layers").at(layer);
                DeepseekBlock {
                    attention_norm: norm(&scope, "input_layernorm"),
                    attention: LatentAttention::new(&scope.at("self_attn"), self, &rope),
                    mlp_norm: norm(&scope, "post_attention_layernorm"),
                    mlp: FeedForward::new(&scope.at("mlp"), self, layer),
                }
            })
            .published_copy("lm_head.weight", "model.embed_tokens.weight");
        if self.num_nextn_predict_layers > 0 {
            model = model.published_buffer(&format!("model.layers.{}.*", self.num_hidden_layers));
        }

        model.head(|scope| tables.head(scope, norm(scope, "model.norm")))
    }

    fn export_settings(&self) -> Result<Vec<(&'static str, serde_json::Value)>> {
        // transformers' default is right only for 128 heads, and the further block was not loaded.
        Ok(vec![
            ("num_key_value_heads", self.num_attention_heads.into()),
            ("num_nextn_predict_layers", 0.into()),
        ])
    }
}

struct DeepseekBlock {
    attention_norm: RmsNorm,
    attention: LatentAttention,
    mlp_norm: RmsNorm,
    mlp: FeedForward,
}

impl Block for DeepseekBlock {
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

struct LatentAttention {
    /// To the queries' latent, if they have one.
    q_down: Option<(Linear, RmsNorm)>,
    q_up: Linear,
    kv_down: Linear,
    kv_norm: RmsNorm,
    kv_up: Linear,
    rotary: Rotary,
    attention: Attention,
    o_proj: Linear,
    latent_dim: usize,
    own_key_dim: usize,
}

impl LatentAttention {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let q_latent = match &self.q_down {
            Some((proj, norm)) => norm.forward(proj.forward(x.clone(), ctx)?, ctx)?,
            None => x.clone(),
        };
        let q = self.q_up.expand(q_latent, ctx)?; // [batch, seq, heads, own_key + shared_key]

        let compressed = self.kv_down.forward(x, ctx)?; // [batch, seq, latent + shared_key]
        let latent = compressed.clone().slice_dim(2, ..self.latent_dim);
        let shared_key = compressed.slice_dim(2, self.latent_dim..);
        let kv = self.kv_up.expand(self.kv_norm.forward(latent, ctx)?, ctx)?; // [batch, seq, heads, own_key + value]

        let own_key_dim = self.own_key_dim;
        let v = kv
            .clone()
            .map(&["head_dim"], ctx, move |kv| kv.slice_dim(3, own_key_dim..))?;
        let k = kv.map_with(
            [shared_key.into()],
            &["head_dim"],
            ctx,
            move |kv, [shared_key]| {
                let [batch, seq, heads, _] = kv.dims();
                let for_each_head =
                    shared_key
                        .clone()
                        .expand([batch, seq, heads, shared_key.dims()[3]]);
                Tensor::cat(vec![kv.slice_dim(3, ..own_key_dim), for_each_head], 3)
            },
        )?;

        let q = self.rotary.forward(q, ctx)?;
        let k = self.rotary.forward(k, ctx)?;
        let attended = self.attention.forward(q, k, v, ctx)?; // [batch, seq, heads, value]
        self.o_proj.contract(attended, ctx)
    }

    fn new(scope: &Scope, config: &DeepseekV3Config, rope: &Rope) -> Self {
        let embed = config.embed();
        let heads = Axis::new("heads", config.num_attention_heads);
        let queries = heads.of_width(config.qk_nope_head_dim + config.qk_rope_head_dim);
        let keys_and_values = heads.of_width(config.qk_nope_head_dim + config.v_head_dim);
        let kv_latent = config.kv_latent();
        let compressed = Axis::new("compressed", kv_latent.size() + config.qk_rope_head_dim);

        let plain = LinearConfig::new(config.init());
        let biased = plain.with_bias(config.attention_bias);
        let q_down = config.q_latent().map(|latent| {
            let proj = biased.init(&scope.at("q_a_proj"), embed, latent);
            (
                proj,
                RmsNorm::new(&scope.at("q_a_layernorm"), latent, LATENT_EPS),
            )
        });
        let q_up = match config.q_latent() {
            Some(latent) => plain.init(&scope.at("q_b_proj"), latent, queries),
            None => plain.init(&scope.at("q_proj"), embed, queries),
        };
        Self {
            q_down,
            q_up,
            kv_down: biased.init(&scope.at("kv_a_proj_with_mqa"), embed, compressed),
            kv_norm: RmsNorm::new(&scope.at("kv_a_layernorm"), kv_latent, LATENT_EPS),
            kv_up: plain.init(&scope.at("kv_b_proj"), kv_latent, keys_and_values),
            rotary: rope.rotary.clone(),
            attention: Attention::new()
                .with_scale(rope.score_scale)
                .with_dropout(Dropout::new(scope, config.attention_dropout)),
            o_proj: biased.init(
                &scope.at("o_proj"),
                heads.of_width(config.v_head_dim),
                embed,
            ),
            latent_dim: kv_latent.size(),
            own_key_dim: config.qk_nope_head_dim,
        }
    }
}

enum FeedForward {
    Dense(Box<SwigluMlp>),
    Sparse(Box<Moe>),
}

impl FeedForward {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        match self {
            Self::Dense(mlp) => mlp.forward(x, ctx),
            Self::Sparse(moe) => moe.forward(x, ctx),
        }
    }

    fn new(scope: &Scope, config: &DeepseekV3Config, layer: usize) -> Self {
        let embed = config.embed();
        if layer < config.first_k_dense_replace {
            let mlp = SwigluMlp::new(scope, config.init(), embed, config.intermediate_size);
            return Self::Dense(Box::new(mlp));
        }

        let width = config.moe_intermediate_size;
        let experts = Experts::new(scope, config.n_routed_experts, config.num_experts_per_tok);
        let mut moe = MoeConfig::new(config.init(), config.router());
        if config.n_shared_experts > 0 {
            moe = moe.with_shared_experts(Axis::new(
                "mlp",
                width.saturating_mul(config.n_shared_experts),
            ));
        }
        Self::Sparse(Box::new(moe.init(
            scope,
            embed,
            experts,
            Axis::new("mlp", width),
        )))
    }
}
