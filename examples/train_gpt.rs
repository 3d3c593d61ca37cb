//! Trains a GPT of your own size on a text, under tensor and pipeline parallelism. Run it again and it resumes.
//!
//! `cargo run --release --example train_gpt TEXT RUN_FOLDER [STEPS]`

use std::error::Error;

use ashloom::prelude::*;

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(text), Some(out)) = (arguments.next(), arguments.next()) else {
        return Err("usage: train_gpt TEXT RUN_FOLDER [STEPS]".into());
    };

    let mut gpt = Gpt2Config::tiny();
    gpt.n_layer = 6;
    gpt.n_positions = 128;
    gpt.resid_pdrop = 0.1;

    let mut config = RunConfig::default();
    config.run.out = Some(out.clone().into());
    config.run.steps = match arguments.next() {
        Some(steps) => steps.parse()?,
        None => 500,
    };
    config.data.paths = vec![text.into()];
    config.data.validation = 0.1;
    config.parallel = Layout::new(1, 2, 2);
    config.checkpoint.every = 100;
    Trainer::new(ModelSource::fresh(&gpt)?, config).run()?;

    // Four ranks wrote the checkpoint, and one reads it.
    let trained = ashloom::registry().resolve(&out)?;
    println!("{}", generate(&trained, "\n", &Sampling::default())?);
    Ok(())
}
