//! Trains a small Llama on two ranks, on this repository's own docs and source, and prints a sample.
//!
//! `cargo run --release --example train_llama [STEPS]`

use std::error::Error;
use std::path::Path;

use ashloom::prelude::*;

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> Result<(), Box<dyn Error>> {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    let out = tempfile::tempdir()?;

    let mut config = RunConfig::default();
    config.run.out = Some(out.path().into());
    config.run.steps = match std::env::args().nth(1) {
        Some(steps) => steps.parse()?,
        None => 500,
    };
    config.run.seq_len = Some(64);
    config.data.paths = ["README.md", "book/src", "src", "crates"]
        .map(|path| repository.join(path))
        .into();
    config.data.validation = 0.02;
    config.optim.lr = 3e-3;
    // Try Layout::new(1, 2, 1) or Layout::new(2, 2, 2): the losses stay the same, up to rounding.
    config.parallel = Layout::new(2, 1, 1);
    let summary = Trainer::new(ModelSource::fresh(&LlamaConfig::tiny())?, config).run()?;

    let trained = ashloom::registry().open_checkpoint(summary.checkpoint)?;
    let prompt = "/// The ";
    let mut sampling = Sampling::default();
    sampling.max_tokens = 400;
    sampling.temperature = 0.7;
    println!("\n{prompt}{}", generate(&trained, prompt, &sampling)?);
    Ok(())
}
