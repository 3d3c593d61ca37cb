//! A training loop, a loss and an optimizer of your own, on four ranks: a small network learns to count.
//!
//! `cargo run --release --example custom_loop`

use std::sync::Arc;

use ashloom::nn::{Embedding, Linear, LinearConfig, gelu};
use ashloom::parallel::Error;
use ashloom::prelude::*;
use ashloom::train::optim::{Optimizer, StateSpec, Update, Updated};

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

struct Mlp {
    up: Linear,
    down: Linear,
}

impl Block for Mlp {
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Tensor<3>> {
        let hidden = self.up.expand(x.clone(), ctx)?; // [batch, seq, mlp]
        let hidden = gelu(hidden, ctx)?;
        Ok(x + self.down.contract(hidden, ctx)?)
    }
}

/// Cross-entropy that fades for the tokens that are already predicted well.
struct FocalLoss(Embedding);

impl Head for FocalLoss {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Logits> {
        self.0.logits(x, ctx)
    }

    fn loss(&self, logits: Logits, ctx: &Context) -> ashloom::Result<Tensor<2>> {
        let loss = logits.cross_entropy(ctx)?.loss;
        let probability = loss.clone().neg().exp();
        Ok((probability - 1.0).square() * loss)
    }
}

struct SignDescent;

impl Optimizer for SignDescent {
    fn state(&self, _: &Param) -> Vec<StateSpec> {
        Vec::new()
    }

    fn update(&self, update: Update) -> ashloom::Result<Updated> {
        let direction = update.gradient.into_tensor().sign();
        Ok((update.weight - direction * update.lr, Vec::new()))
    }
}

fn model() -> ashloom::Result<Model> {
    let vocab = Axis::new("vocab", 256);
    let embed = Axis::new("embed", 64);
    let mlp = Axis::new("mlp", 128);
    let init = Init::Normal(0.02);
    let table = |scope: &Scope, name| Embedding::new(&scope.at(name), vocab, embed, init);
    Model::builder(vocab.size(), 32, |scope| table(scope, "input"))
        .block(|scope| Mlp {
            up: LinearConfig::new(init).init(&scope.at("up"), embed, mlp),
            down: LinearConfig::new(init).init(&scope.at("down"), mlp, embed),
        })
        .head(|scope| FocalLoss(table(scope, "output")))
}

/// Tokens that count up, from a start that depends on the step and the row.
fn counting_sample(step: u64, row: usize) -> Result<Sample, Error> {
    let start = step as u32 * 37 + row as u32 * 32;
    let tokens: Vec<_> = (0..=32).map(|at| (start + at) % 256).collect();
    Ok(Sample::next_token(&tokens))
}

// ANCHOR: loop
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let layout = Layout::new(2, 2, 1);
    let builder = Engine::builder(model()?, layout.clone())
        .training(|_| Some(Training::new(Arc::new(SignDescent), 0.0)));

    launch(layout.ranks(), None, |world| {
        let mut engine = builder.build(world)?;
        for step in 1..=40 {
            let micro_batches = engine.micro_batches(8, 2, |row| counting_sample(step, row))?;
            let losses = engine.forward_backward(step, &micro_batches)?;
            let clipping = (1.0 / engine.gradient_norm()?).min(1.0);
            engine.update(1e-2, clipping)?;
            if engine.rank() == 0 && step % 10 == 0 {
                println!("step {step}: loss {:.3}", losses.loss);
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(())
}
// ANCHOR_END: loop
