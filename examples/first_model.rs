//! A transformer of your own, whole, with every `ashloom` subcommand.
//!
//! `cargo run --release --example first_model -- train --model mini --data README.md --out runs/mini --tp 2`

// ANCHOR: config
use ashloom::Result;
use ashloom::nn::{Attention, Embedding, Linear, LinearConfig, RmsNorm, Rotary, gelu};
use ashloom::prelude::*;
use ashloom::serde::{Deserialize, Serialize};

/// The model's settings: what its `config.json` holds.
#[derive(Serialize, Deserialize)]
#[serde(crate = "ashloom::serde")]
struct Mini {
    layers: usize,
    heads: usize,
}

const VOCAB: Axis = Axis::new("vocab", 256);
const EMBED: Axis = Axis::new("embed", 64);
const MLP: Axis = Axis::new("mlp", 256);
const HEAD_DIM: usize = 16;
const INIT: Init = Init::Normal(0.02);
// ANCHOR_END: config

// ANCHOR: declare
/// Attention and an MLP side by side, on one norm.
struct Layer {
    norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    up: Linear,
    down: Linear,
    rotary: Rotary,
}

impl Layer {
    fn new(scope: &Scope, heads: Axis, rotary: Rotary) -> Self {
        let linear = LinearConfig::new(INIT);
        Self {
            norm: RmsNorm::new(&scope.at("norm"), EMBED, 1e-5),
            q: linear.init(&scope.at("q"), EMBED, heads),
            k: linear.init(&scope.at("k"), EMBED, heads),
            v: linear.init(&scope.at("v"), EMBED, heads),
            up: linear.init(&scope.at("up"), EMBED, MLP),
            out: linear.init(&scope.at("out"), heads, EMBED),
            down: linear.init(&scope.at("down"), MLP, EMBED),
            rotary,
        }
    }
}
// ANCHOR_END: declare

// ANCHOR: forward
impl Block for Layer {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let normed = self.norm.forward(x.clone(), ctx)?; // [batch, seq, embed]
        let projections = [&self.q, &self.k, &self.v, &self.up];
        let [q, k, v, up] = Linear::expand_all(projections, normed, ctx)?;

        let q = self.rotary.forward(q, ctx)?; // [batch, seq, heads × head_dim]
        let k = self.rotary.forward(k, ctx)?;
        let attended = Attention::new().forward(q, k, v, ctx)?;
        let from_attention = self.out.contract(attended, ctx)?; // [batch, seq, embed]

        let hidden = gelu(up, ctx)?; // [batch, seq, mlp]
        let from_mlp = self.down.contract(hidden, ctx)?; // [batch, seq, embed]
        Ok(x + from_attention + from_mlp)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
// ANCHOR_END: forward

// ANCHOR: head
/// The last norm, and an output layer that is tied to the embedding.
struct Output {
    norm: RmsNorm,
    table: Embedding,
}

impl Head for Output {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        let normed = self.norm.forward(x, ctx)?;
        self.table.logits(normed, ctx)
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
// ANCHOR_END: head

// ANCHOR: model
impl Architecture for Mini {
    const MODEL_TYPE: &'static str = "mini";

    fn build(&self) -> Result<Model> {
        let heads = Axis::new("heads", self.heads).of_width(HEAD_DIM);
        let rotary = Rotary::new(Rotary::frequencies(HEAD_DIM, 10_000.0));
        let table = |scope: &Scope| Embedding::new(&scope.at("table").shared(), VOCAB, EMBED, INIT);
        Model::builder(VOCAB.size(), 1024, table)
            .blocks(self.layers, |scope, index| {
                Layer::new(&scope.at("layers").at(index), heads, rotary.clone())
            })
            .head(|scope| Output {
                norm: RmsNorm::new(&scope.at("norm"), EMBED, 1e-5),
                table: table(scope),
            })
    }
}
// ANCHOR_END: model

// ANCHOR: main
#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> std::process::ExitCode {
    let mini = Mini {
        layers: 4,
        heads: 4,
    };
    let registry = ashloom::registry().with_preset("mini", &mini);
    ashloom::cli::main(&registry)
}
// ANCHOR_END: main
