//! A transformer of your own, whole, with every `ashloom` subcommand.
//!
//! `cargo run --release --example first_model -- train --model mini --data README.md --out runs/mini --tp 2`

// ANCHOR: config
use ashloom::Result;
use ashloom::nn::{Attention, Embedding, Linear, LinearConfig, RmsNorm, Rotary, gelu};
use ashloom::prelude::*;
use ashloom::serde::{Deserialize, Serialize};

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

// ANCHOR: block
/// Attention and an MLP side by side, on one norm.
struct Layer {
    norm: RmsNorm,
    inputs: [Linear; 4],
    outputs: [Linear; 2],
    rotary: Rotary,
}

impl Layer {
    fn new(scope: &Scope, heads: Axis, rotary: Rotary) -> Self {
        let linear =
            |name, input, output| LinearConfig::new(INIT).init(&scope.at(name), input, output);
        Self {
            norm: RmsNorm::new(&scope.at("norm"), EMBED, 1e-5),
            inputs: [("q", heads), ("k", heads), ("v", heads), ("up", MLP)]
                .map(|(name, to)| linear(name, EMBED, to)),
            outputs: [("out", heads), ("down", MLP)].map(|(name, from)| linear(name, from, EMBED)),
            rotary,
        }
    }
}

impl Block for Layer {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let [q, k, v, up] = Linear::expand_all(
            self.inputs.each_ref(),
            self.norm.forward(x.clone(), ctx)?,
            ctx,
        )?;
        let q = self.rotary.forward(q, ctx)?;
        let k = self.rotary.forward(k, ctx)?;
        let [out, down] = &self.outputs;
        Ok(
            x + out.contract(Attention::new().forward(q, k, v, ctx)?, ctx)?
                + down.contract(gelu(up, ctx)?, ctx)?,
        )
    }

    fn is_tokenwise(&self) -> bool {
        true
    }
}
// ANCHOR_END: block

// ANCHOR: model
struct Output(RmsNorm, Embedding);

impl Head for Output {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
        self.1.logits(self.0.forward(x, ctx)?, ctx)
    }
}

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
            .head(|scope| Output(RmsNorm::new(&scope.at("norm"), EMBED, 1e-5), table(scope)))
    }
}
// ANCHOR_END: model

// ANCHOR: main
#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> std::process::ExitCode {
    ashloom::cli::main(&ashloom::registry().with_preset(
        "mini",
        &Mini {
            layers: 4,
            heads: 4,
        },
    ))
}
// ANCHOR_END: main
