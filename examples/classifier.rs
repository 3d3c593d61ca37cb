//! Trains a classifier on the hidden states of a pretrained Llama, under tensor and pipeline parallelism.
//! Each file is a class, and each of its lines an example.
//!
//! `cargo run --release --example classifier HuggingFaceTB/SmolLM2-135M runs/classifier README.md src/lib.rs`

use std::error::Error;
use std::sync::Arc;

use ashloom::prelude::*;
use ashloom::serde::{Deserialize, Serialize};
use ashloom::train::config::ParamGroup;

const SEQ_LEN: usize = 16;

// ANCHOR: model
#[derive(Serialize, Deserialize)]
#[serde(crate = "ashloom::serde")]
struct Classifier {
    #[serde(flatten)]
    llama: LlamaConfig,
    num_labels: Option<usize>,
}

impl Architecture for Classifier {
    const MODEL_TYPE: &'static str = "llama";

    fn build(&self) -> ashloom::Result<Model> {
        let embed = Axis::new("embed", self.llama.hidden_size);
        let labels = Axis::new("labels", self.num_labels.unwrap_or(2));
        self.llama.build()?.without_head().head(|scope| ScoreHead {
            // Under its old path, the final norm gets its pretrained weight.
            norm: nn::RmsNorm::new(
                &scope.at("model.norm"),
                embed,
                self.llama.rms_norm_eps as f32,
            ),
            score: nn::LinearConfig::new(Init::Constant(0.0)).init(
                &scope.at("score"),
                embed,
                labels,
            ),
        })
    }
}

struct ScoreHead {
    norm: nn::RmsNorm,
    score: nn::Linear,
}

impl Head for ScoreHead {
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> ashloom::Result<Logits> {
        let normed = self.norm.forward(x, ctx)?;
        Ok(self.score.expand(normed, ctx)?.into()) // [batch, seq, labels]
    }
}

/// The only target is the label, at the last token. The padding after it changes nothing before it.
fn labelled(mut tokens: Vec<u32>, label: u32) -> Sample {
    let mut targets = vec![None; SEQ_LEN];
    targets[tokens.len().min(SEQ_LEN) - 1] = Some(label);
    tokens.resize(SEQ_LEN, 0);
    Sample::new(tokens, targets)
}
// ANCHOR_END: model

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, out, files @ ..] = &arguments[..] else {
        return Err("usage: classifier MODEL RUN_FOLDER FILE...".into());
    };
    let source = Registry::new().with::<Classifier>().resolve(model)?;
    let tokenizer = source.tokenizer().ok_or("the model has no tokenizer")?;

    let mut samples = Vec::new();
    for (label, file) in (0..).zip(files) {
        for line in std::fs::read_to_string(file)?
            .lines()
            .filter(|line| line.len() > 20)
        {
            samples.push(labelled(tokenizer.encode(line)?, label));
        }
    }
    let held_out: Vec<_> = samples
        .extract_if(.., |sample| sample.inputs[2] % 5 == 0)
        .collect();

    let mut config = RunConfig::default();
    config.run.out = Some(out.into());
    config.run.steps = 20;
    config.run.seq_len = Some(SEQ_LEN);
    config.model.insert("num_labels".into(), files.len().into());
    config.load.initialize = vec!["score.weight".into()];
    config.optim.group = vec![ParamGroup::frozen("model.*")];
    config.parallel = Layout::new(1, 3, 2);
    let summary = Trainer::new(source, config)
        .data(Arc::new(samples), Some(Arc::new(held_out)))
        .run()?;

    let loss = summary.val_loss.ok_or("nothing was held out")?;
    println!(
        "held-out loss {loss:.3}; guessing gives {:.3}",
        (files.len() as f64).ln()
    );
    Ok(())
}
