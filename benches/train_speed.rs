//! Training speed and peak memory beside transformers' Llama under PyTorch, in alternating runs. Linux only.
//!
//! `benches/peers/setup && cargo bench --bench train_speed -- [SHAPE...] [--rounds N] [--peer SCRIPT]`

mod common;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Parser;
use common::{Result, median, python, status_mib};
use serde_json::{Value, json};

/// Each with its batch and sequence length, as in the peer's script.
const SHAPES: [(&str, usize, usize); 3] = [("tiny", 12, 64), ("small", 8, 256), ("wide", 1, 1024)];
const PYTORCH_BUILDS: [&str; 2] = ["mkl", "openblas"];
const WARM_UP_STEPS: usize = 2;

#[derive(Parser)]
struct Options {
    #[arg(default_value = "small", value_parser = SHAPES.map(|shape| shape.0))]
    shapes: Vec<String>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Timed steps per run
    #[arg(long, default_value_t = 5)]
    steps: usize,
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/torch_train.py"))]
    peer: PathBuf,
    /// Measure Ashloom once, in this process
    #[arg(long)]
    alone: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, serde::Deserialize)]
struct Measurement {
    tokens_per_second: f64,
    peak_rss_mib: f64,
}

/// A whole `ashloom train`, final checkpoint included, on random tokens.
fn measure_ashloom(shape: &str, options: &Options) -> Result<Value> {
    let (_, batch, seq_len) = SHAPES.into_iter().find(|(name, ..)| *name == shape).ok_or("no such shape")?;
    let (folder, model) = (tempfile::tempdir()?, options.peer.with_file_name(format!("shapes/{shape}.json")));
    let vocab = serde_json::from_slice::<Value>(&fs::read(&model)?)?["vocab_size"].as_u64().ok_or("no vocab_size")?;
    let tokens = (0..100_000).flat_map(|at| ((ashloom::Key::new(at).bits() % vocab) as u16).to_le_bytes());
    let (data, out) = (folder.path().join("tokens.bin"), folder.path().join("run"));
    fs::write(&data, tokens.collect::<Vec<_>>())?;

    let sizes = format!("ashloom train --steps {} --batch {batch} --seq-len {seq_len}", WARM_UP_STEPS + options.steps);
    let paths =
        [("--model", &model), ("--data", &data), ("--out", &out)].map(|(flag, path)| [flag.as_ref(), path.as_os_str()]);
    if ashloom::cli::run(&ashloom::registry(), sizes.split(' ').map(AsRef::as_ref).chain(paths.concat()))
        != ExitCode::SUCCESS
    {
        return Err("training failed".into());
    }
    let metrics = fs::read_to_string(out.join("metrics.jsonl"))?;
    let speeds = metrics
        .lines()
        .skip(WARM_UP_STEPS)
        .filter_map(|line| serde_json::from_str::<Value>(line).ok()?["tokens_per_second"].as_f64());
    Ok(json!({"tokens_per_second": median(speeds), "peak_rss_mib": status_mib("VmHWM")?}))
}

fn measure(command: &mut Command, steps: usize) -> Result<Measurement> {
    common::measure(command.args(["--steps", &steps.to_string()]))
}

fn compare(shape: &str, options: &Options) -> Result<()> {
    let mut rounds = Vec::new();
    for round in 1..=options.rounds {
        let own = measure(
            Command::new(std::env::current_exe()?).args([shape, "--alone", "--peer"]).arg(&options.peer),
            options.steps,
        )?;
        print!("{shape} round {round}: ashloom {:.0} tokens/s, {:.0} MiB", own.tokens_per_second, own.peak_rss_mib);
        let mut builds = Vec::new();
        for build in PYTORCH_BUILDS {
            let peer = measure(python(build).arg(&options.peer).args([shape, "f32"]), options.steps)?;
            print!("; PyTorch {build} {:.0} tokens/s, {:.0} MiB", peer.tokens_per_second, peer.peak_rss_mib);
            builds.push(peer);
        }
        println!();
        let fastest = builds.iter().map(|peer| peer.tokens_per_second).fold(0.0, f64::max);
        let leanest = builds.iter().map(|peer| peer.peak_rss_mib).fold(f64::INFINITY, f64::min);
        rounds.push((own.tokens_per_second / fastest, own.peak_rss_mib / leanest));
    }
    let (speed, memory) = (median(rounds.iter().map(|round| round.0)), median(rounds.iter().map(|round| round.1)));
    println!(
        "{shape}: {speed:.2}x the faster PyTorch build's tokens/s, {memory:.2}x the leaner one's peak memory (medians)"
    );
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    for shape in &options.shapes {
        if options.alone { println!("{}", measure_ashloom(shape, &options)?) } else { compare(shape, &options)? }
    }
    Ok(())
}
