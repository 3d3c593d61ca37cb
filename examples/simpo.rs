//! SimPO (Meng, Xia and Chen, 2024): preference tuning with no reference model, as an objective of one's own.
//!
//! `cargo run --release --example simpo -- HuggingFaceTB/SmolLM2-135M pairs.jsonl runs/simpo`

use std::error::Error;

use ashloom::burn::tensor::activation::log_sigmoid;
use ashloom::prelude::*;
use ashloom::train::objective::Answers;
use ashloom::{Loss, Objective};

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

// ANCHOR: objective
struct SimPo {
    beta: f32,
    /// The margin by which the chosen answer should win.
    gamma: f32,
}

impl Objective for SimPo {
    fn loss(&self, logits: Logits, ctx: &Context) -> ashloom::Result<Loss> {
        // An answer's reward is the mean log-probability of its tokens.
        let answers = Answers::of(logits, ctx)?;
        let chosen = answers.chosen / answers.chosen_len;
        let rejected = answers.rejected / answers.rejected_len;
        let margin = (chosen - rejected) * self.beta;

        ctx.add_sequence_metric("margin", margin.clone());
        Ok(Loss::PerSequence(log_sigmoid(margin - self.gamma).neg()))
    }
}
// ANCHOR_END: objective

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, pairs, out] = &arguments[..] else {
        return Err("usage: simpo MODEL PAIRS OUT".into());
    };

    let mut config = RunConfig::default();
    config.run.out = Some(out.into());
    config.run.steps = 4;
    config.run.batch = 4;
    config.run.seq_len = Some(64);
    config.data.paths = vec![pairs.into()];
    config.lora.rank = Some(8);

    let source = ashloom::registry().resolve(model)?;
    let summary = Trainer::new(source, config)
        .objective(SimPo {
            beta: 2.0,
            gamma: 0.5,
        })
        .run()?;
    println!("loss {:.4}", summary.loss.unwrap_or(f64::NAN));
    Ok(())
}
