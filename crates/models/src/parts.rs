//! The pieces that several families have in common.

use ashloom_core::nn::{Embedding, Linear, LinearConfig, RmsNorm, swiglu};
use ashloom_core::{Axis, Context, Head, Init, Logits, Result, Scope};
use burn::Tensor;

/// `down(silu(gate(x)) * up(x))`.
pub(crate) struct SwigluMlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl SwigluMlp {
    pub(crate) fn new(scope: &Scope, init: Init, embed: Axis, width: usize) -> Self {
        let mlp = Axis::new("mlp", width);
        let linear = LinearConfig::new(init);
        Self {
            gate_proj: linear.init(&scope.at("gate_proj"), embed, mlp),
            up_proj: linear.init(&scope.at("up_proj"), embed, mlp),
            down_proj: linear.init(&scope.at("down_proj"), mlp, embed),
        }
    }

    pub(crate) fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [gate, up] = Linear::expand_all([&self.gate_proj, &self.up_proj], x, ctx)?;
        self.down_proj.contract(swiglu(gate, up, ctx)?, ctx)
    }
}

/// The two `[vocab, embed]` tables of a model, which may be one.
#[derive(Clone, Copy)]
pub(crate) struct TokenTables {
    pub vocab_size: usize,
    pub embed: Axis,
    pub init: Init,
    pub are_tied: bool,
}

impl TokenTables {
    pub(crate) fn embedding(self, scope: &Scope) -> Embedding {
        self.declare(&scope.at("model.embed_tokens"))
    }

    /// The head that applies `norm` and then the output table.
    pub(crate) fn head(self, scope: &Scope, norm: RmsNorm) -> NormedHead {
        let lm_head = if self.are_tied {
            self.embedding(scope)
        } else {
            self.declare(&scope.at("lm_head"))
        };
        NormedHead { norm, lm_head }
    }

    fn declare(self, scope: &Scope) -> Embedding {
        Embedding::new(
            &scope.shared(),
            Axis::new("vocab", self.vocab_size),
            self.embed,
            self.init,
        )
    }
}

/// `norm(x) · lm_headᵀ`.
pub(crate) struct NormedHead {
    norm: RmsNorm,
    lm_head: Embedding,
}

impl Head for NormedHead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.lm_head.logits(self.norm.forward(x, ctx)?, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
