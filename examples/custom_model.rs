//! An architecture of your own, with the whole command line for it.
//!
//! `cargo run --release --example custom_model -- train --model weave-tiny --data README.md --out runs/weave \
//!     --seq-len 64 --tp 2 --pp 2 --set optim.name=muon --set model.z_loss=1e-3`
//!
//! Attention blocks alternate with token-shift blocks. Queries and keys are normed per head, later values are mixed
//! with the first block's, the embedding skips ahead to the head, and all shift blocks share one gain.

use ashloom::burn::nn::{Linear as BurnLinear, LinearConfig as BurnLinearConfig};
use ashloom::burn::tensor::activation::sigmoid;
use ashloom::nn::{
    Attention, Dropout, Embedding, Linear, LinearConfig, RmsNorm, Rotary, Stock, gelu,
};
use ashloom::prelude::*;
use ashloom::{Error, Result};
use serde::{Deserialize, Serialize};

const INIT: Init = Init::Normal(0.05);
const EPS: f32 = 1e-6;

/// The model's settings; each can be changed with `--set model.KEY=...`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Weave {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the hidden state.
    pub width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of attention heads.
    pub heads: usize,
    /// The size of a head.
    pub head_dim: usize,
    /// The dropout rate inside the MLP.
    pub dropout: f64,
    /// The weight of the term that keeps logits small.
    pub z_loss: f32,
}

impl Default for Weave {
    fn default() -> Self {
        Self {
            vocab_size: 256,
            width: 128,
            layers: 6,
            heads: 4,
            head_dim: 32,
            dropout: 0.0,
            z_loss: 1e-4,
        }
    }
}

impl Architecture for Weave {
    const MODEL_TYPE: &'static str = "weave";

    fn build(&self) -> Result<Model> {
        if self.layers > Model::MOST_BLOCKS
            || !self.head_dim.is_multiple_of(2)
            || self.head_dim > 1024
        {
            return Err(Error::Config(
                "give at most 4,096 `layers`, and an even `head_dim` up to 1,024".into(),
            ));
        }
        let vocab = Axis::new("vocab", self.vocab_size);
        let embed = Axis::new("embed", self.width);
        let rotary = Rotary::new(Rotary::frequencies(self.head_dim, 10_000.0));

        let mut model = Model::builder(self.vocab_size, 4096, |scope| {
            Input(Embedding::new(&scope.at("tokens"), vocab, embed, INIT))
        });
        for index in 0..self.layers {
            model = if index % 2 == 0 {
                model.block(|scope| {
                    let scope = scope.at("blocks").at(index);
                    AttentionBlock::new(&scope, self, embed, &rotary, index == 0)
                })
            } else {
                model.block(|scope| ShiftBlock::new(scope, index, self, embed))
            };
        }
        model.head(|scope| Output {
            skip_gate: scope.param("skip_gate", &[], Init::Constant(-1.0)),
            norm: RmsNorm::new(&scope.at("norm"), embed, EPS),
            table: Embedding::new(&scope.at("output"), vocab, embed, INIT),
            z_loss: self.z_loss,
        })
    }
}

struct Input(Embedding);

impl Embed for Input {
    fn forward(&self, tokens: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>> {
        let x = self.0.forward(tokens, ctx)?;
        ctx.keep("embedded", x.clone());
        Ok(x)
    }
}

struct AttentionBlock {
    norm: RmsNorm,
    qkv: [Linear; 3],
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    rotary: Rotary,
    /// How much of the first block's values each head takes; the first block has none.
    value_mix: Option<Param>,
    out: Linear,
}

impl AttentionBlock {
    fn new(scope: &Scope, config: &Weave, embed: Axis, rotary: &Rotary, is_first: bool) -> Self {
        let heads = Axis::new("heads", config.heads).of_width(config.head_dim);
        let head_dim = Axis::new("head_dim", config.head_dim);
        let linear = LinearConfig::new(INIT);
        Self {
            norm: RmsNorm::new(&scope.at("norm"), embed, EPS),
            qkv: ["q", "k", "v"].map(|name| linear.init(&scope.at(name), embed, heads)),
            q_norm: RmsNorm::new(&scope.at("q_norm"), head_dim, EPS),
            k_norm: RmsNorm::new(&scope.at("k_norm"), head_dim, EPS),
            rotary: rotary.clone(),
            value_mix: (!is_first)
                .then(|| scope.param("value_mix", &[heads.of_width(1)], Init::Constant(0.5))),
            out: linear.init(&scope.at("out"), heads, embed),
        }
    }
}

impl Block for AttentionBlock {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.norm.forward(x.clone(), ctx)?; // [batch, seq, embed]
        let [q, k, mut v] = Linear::expand_all(self.qkv.each_ref(), normed, ctx)?; // [batch, seq, heads]
        let q = self.q_norm.forward_within(q, ctx)?;
        let q = self.rotary.forward(q, ctx)?;
        let k = self.k_norm.forward_within(k, ctx)?;
        let k = self.rotary.forward(k, ctx)?;

        match &self.value_mix {
            None => ctx.keep("first_values", v.clone()),
            Some(mix) => {
                let operands = [ctx.recall_split("first_values")?.into(), mix.into()];
                v = v.map_with(operands, &[], ctx, |own, [first, mix]| {
                    own.clone() + (first - own) * mix
                })?;
            }
        }

        let attended = Attention::new().forward(q, k, v, ctx)?;
        Ok(x + self.out.contract(attended, ctx)?)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}

/// An MLP on a blend of each token and the one before. It mixes positions by hand, so it is not tokenwise.
struct ShiftBlock {
    norm: RmsNorm,
    gate: Stock<BurnLinear>,
    up: Linear,
    dropout: Dropout,
    down: Linear,
    gain: Param,
}

impl ShiftBlock {
    fn new(root: &Scope, index: usize, config: &Weave, embed: Axis) -> Self {
        let scope = root.at("blocks").at(index);
        let mlp = Axis::new("mlp", config.width.saturating_mul(3));
        Self {
            norm: RmsNorm::new(&scope.at("norm"), embed, EPS),
            gate: Stock::new(&scope.at("gate"), |device| {
                BurnLinearConfig::new(config.width, 1).init(device)
            }),
            up: LinearConfig::new(INIT).init(&scope.at("up"), embed, mlp),
            dropout: Dropout::new(&scope, config.dropout),
            down: LinearConfig::new(INIT).init(&scope.at("down"), mlp, embed),
            gain: root
                .shared()
                .param("shift_gain", &[embed], Init::Constant(1.0)),
        }
    }
}

impl Block for ShiftBlock {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let current = self.norm.forward(x.clone(), ctx)?;
        let [batch, seq, _] = current.dims();

        // Shift by one position. The first token of a document has none before it.
        let first = current.clone().narrow(1, 0, 1);
        let shifted = Tensor::cat(vec![first, current.clone()], 1).narrow(1, 0, seq);
        let has_previous = ctx.positions().greater_elem(0).float().unsqueeze_dim(2); // [batch, seq, 1]
        let previous = shifted * has_previous;

        let gate = sigmoid(self.gate.bind(ctx)?.forward(current.clone()));
        let gates = gate.clone().reshape([-1]);
        ctx.add_metric("shift_gate", gates, (batch * seq) as f64);
        let blend = current.clone() + (previous - current) * gate;

        let hidden = gelu(self.up.expand(blend, ctx)?, ctx)?; // [batch, seq, mlp]
        let hidden = self.dropout.forward_split(hidden, ctx)?;
        Ok(x + self.down.contract(hidden, ctx)? * self.gain.value(ctx)?)
    }
}

struct Output {
    skip_gate: Param,
    norm: RmsNorm,
    table: Embedding,
    z_loss: f32,
}

impl Head for Output {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        let x = x + ctx.recall("embedded")? * sigmoid(self.skip_gate.value(ctx)?);
        let normed = self.norm.forward(x, ctx)?;
        self.table.logits(normed, ctx)?.soft_cap(30.0, ctx)
    }

    // ANCHOR: loss
    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Tensor<2>> {
        let entropy = logits.cross_entropy(ctx)?;
        let squares = entropy.log_sum_exp.square().reshape([-1]);
        ctx.add_loss("z_loss", squares, Per::Target, self.z_loss);
        Ok(entropy.loss)
    }
    // ANCHOR_END: loss
}

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> std::process::ExitCode {
    ashloom::cli::main(&ashloom::registry().with_preset("weave-tiny", &Weave::default()))
}
