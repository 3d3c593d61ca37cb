//! The memory and speed of checkpoints. Linux only; it needs about 35 GiB of disk and 16 GiB of memory.
//!
//! `benches/peers/setup && cargo bench --bench checkpoint -- [memory|speed|pause]... [--folder DIR]`

#[path = "../common/mod.rs"]
mod common;
mod memory;
mod page_cache;
mod speed;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use ashloom::parallel::EngineBuilder;
use ashloom::prelude::*;
use ashloom::train::optim::AdamW;
use clap::Parser;
use common::Result;

#[derive(Parser)]
struct Options {
    #[arg(default_values = ["memory", "speed", "pause"], value_parser = ["memory", "speed", "pause"])]
    parts: Vec<String>,
    /// Where to write: a folder on the disk to be measured
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    folder: PathBuf,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/torch_checkpoint.py"))]
    peer: PathBuf,
    /// Measure one operation, in this process
    #[arg(long, hide = true)]
    alone: Option<String>,
    #[arg(long, hide = true, default_value_t = 0.0)]
    gib: f64,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// This program again, to measure one operation in a process of its own.
fn alone(part: &str, operation: &str, folder: &Path, gib: f64) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args([
            part,
            "--alone",
            operation,
            "--gib",
            &gib.to_string(),
            "--folder",
        ])
        .arg(folder);
    Ok(command)
}

/// A Llama whose weights and AdamW state have about `gib` GiB, a third of that in two tensors and their state.
fn llama_of(gib: f64) -> Result<(ModelSource, EngineBuilder)> {
    let values = gib * f64::from(1 << 30) / 12.0;
    let mut llama = LlamaConfig::tiny();
    llama.hidden_size = 1024;
    llama.intermediate_size = 2560;
    llama.num_attention_heads = 8;
    let per_layer = f64::from(1024 * (4 * 1024 + 3 * 2560));
    llama.num_hidden_layers = (values / 1.5 / per_layer).round() as usize;
    llama.vocab_size = ((values - per_layer * llama.num_hidden_layers as f64) / 2048.0) as usize;
    let source = ModelSource::fresh(&llama)?;
    let builder = Engine::builder(source.model().clone(), Layout::default());
    Ok((
        source,
        builder.training(|_| Some(Training::new(Arc::new(AdamW::default()), 0.1))),
    ))
}

fn train_step(engine: &mut Engine, sequences: usize, seq_len: u32) -> Result<()> {
    let sample = |_| {
        Ok::<_, ashloom::parallel::Error>(Sample::next_token(&(0..=seq_len).collect::<Vec<_>>()))
    };
    engine.forward_backward(1, &engine.micro_batches(sequences, 1, sample)?)?;
    Ok(engine.update(1e-4, 1.0)?)
}

fn main() -> Result<()> {
    let options = Options::parse();
    for part in &options.parts {
        match (&**part, &options.alone) {
            ("memory", Some(operation)) => {
                println!(
                    "{}",
                    memory::measure_alone(operation, &options.folder, options.gib)?
                )
            }
            (_, Some(operation)) => println!(
                "{}",
                speed::measure_alone(operation, &options.folder, options.gib)?
            ),
            (part, None) => {
                let scratch = tempfile::tempdir_in(&options.folder)?;
                match part {
                    "memory" => [0.8, 8.0]
                        .into_iter()
                        .try_for_each(|gib| memory::report(scratch.path(), gib))?,
                    "speed" => speed::compare(scratch.path(), &options)?,
                    _ => speed::compare_pauses(scratch.path(), options.rounds)?,
                }
            }
        }
    }
    Ok(())
}
