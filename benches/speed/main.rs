//! Every speed figure, beside its yardstick, in alternating runs. Linux only.
//!
//! `benches/peers/setup && cargo bench --bench speed --features mpi -- [PART...] [--shapes A,B] [--rounds N]`

#[path = "../common/mod.rs"]
mod common;
mod own;
mod peers;

use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};
use common::{Result, median, program};
use own::{Measurement, Shape};
use peers::{PyTorch, processor_limit};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    F32,
    Bf16,
    Layouts,
    Mpi,
    Experts,
    Context,
    Exact,
    Families,
    Generate,
}

#[derive(Parser)]
struct Options {
    #[arg(default_values = ["f32", "bf16", "layouts", "mpi", "experts", "context", "exact", "families", "generate"])]
    parts: Vec<Part>,
    #[arg(long, value_delimiter = ',', default_value = "tiny,small,wide", value_parser = ["tiny", "small", "wide"])]
    shapes: Vec<String>,
    /// Measure only these families
    #[arg(long, value_delimiter = ',')]
    families: Vec<String>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Timed steps per run, after two that warm up; `tiny` takes 20 times as many
    #[arg(long, default_value_t = 5)]
    steps: usize,
    /// The folder of torch_train.py and its shapes
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers"))]
    peers: PathBuf,
    /// Compare with this `ashloom` program, such as an earlier release, in place of the usual yardsticks
    #[arg(long)]
    against: Option<PathBuf>,
    /// Leave out `torch.compile`, which takes a minute or more to start
    #[arg(long)]
    eager_only: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

const THREAD_LAYOUTS: [&str; 5] = [
    "--dp 2",
    "--dp 2 --zero 3",
    "--tp 2",
    "--pp 2 --micro-batch 1",
    "--pp 2 --micro-batch 1 --schedule zero-bubble",
];
const DENSE_FAMILIES: [&str; 5] = ["gemma2", "gemma3", "olmo2", "gpt-neox", "qwen3.5"];
const SPARSE_FAMILIES: [&str; 3] = ["deepseek-v3", "gpt-oss", "qwen3.5-moe"];
/// Each with the name of PyTorch's counterpart.
const MPI_LAYOUTS: [(&str, &str); 3] = [
    ("--dp 2", "ddp"),
    ("--dp 2 --zero 3", "fsdp"),
    ("--tp 2", "tp"),
];

/// Prints each round, and then the medians. A round measures Ashloom and then its yardstick.
fn alternate(
    title: &str,
    rounds: usize,
    mut round: impl FnMut() -> Result<[Measurement; 2]>,
) -> Result<()> {
    let mut all = Vec::new();
    for _ in 0..rounds {
        let [own, other] = round()?;
        eprintln!("  {title}: {own} against {other}");
        all.push([own, other]);
    }
    let medians = |figure: fn(&Measurement) -> f64| {
        let ratio = median(all.iter().map(|[own, other]| figure(own) / figure(other)));
        let own = median(all.iter().map(|[own, _]| figure(own)));
        let other = median(all.iter().map(|[_, other]| figure(other)));
        [ratio, own, other]
    };

    let [ratio, own, other] = medians(|measured| measured.tokens_per_second);
    print!("{title}: {ratio:.3}x ({own:.1} against {other:.1} tokens/s)");
    let [ratio, own, other] = medians(|measured| measured.peak_rss_mib);
    if own > 0.0 {
        print!(", memory {ratio:.3}x ({own:.0} against {other:.0} MiB)");
    }
    println!();
    Ok(())
}

fn one_process(options: &Options, shape: &Shape, precision: &str) -> Result<()> {
    let title = format!("{} {precision}", shape.name);
    let flags = format!("--precision {precision}");
    // A few steps of `tiny` take a fraction of a second, and so one hiccup of the machine would decide.
    let steps = options.steps * if shape.name == "tiny" { 20 } else { 1 };

    let mut pytorch = PyTorch::new(&options.peers);
    let mut compiled = PyTorch::compiled(&options.peers);
    let mut shares_of_limit = Vec::new();
    let mut ratios = Vec::new();
    alternate(&title, options.rounds, || {
        let own = shape.train(&program(), 1, &flags, steps)?;
        if let Some(other) = &options.against {
            return Ok([own, shape.train(other, 1, &flags, steps)?]);
        }
        // The count of operations is a Llama's.
        if precision == "f32" && !DENSE_FAMILIES.contains(&shape.name.as_str()) {
            let gigaflops = own.tokens_per_second * shape.flops_per_token() / 1e9;
            shares_of_limit.push(gigaflops / processor_limit()?);
        }
        let eager = pytorch.train(&shape.name, precision, None, steps)?;
        if options.eager_only {
            return Ok([own, eager]);
        }
        let compiled = compiled.train(&shape.name, precision, None, steps)?;
        ratios.push([eager, compiled].map(|other| own.tokens_per_second / other.tokens_per_second));
        let is_eager_faster = eager.tokens_per_second > compiled.tokens_per_second;
        Ok([own, if is_eager_faster { eager } else { compiled }])
    })?;
    if !ratios.is_empty() {
        let [eager, compiled] =
            [0, 1].map(|mode| median(ratios.iter().map(|of_round| of_round[mode])));
        println!("{title}: {eager:.3}x eager PyTorch, {compiled:.3}x compiled");
    }
    if !shares_of_limit.is_empty() {
        println!(
            "{title}: {:.0}% of the processor's limit",
            100.0 * median(shares_of_limit)
        );
    }
    Ok(())
}

/// Two ranks of one thread each, against one such rank.
fn layouts(options: &Options, small: &Shape) -> Result<()> {
    let train = |program: &Path, flags: &str| {
        small.train(program, 1, &format!("--threads 1 {flags}"), options.steps)
    };
    for flags in THREAD_LAYOUTS {
        alternate(&format!("threads {flags}"), options.rounds, || {
            let own = train(&program(), flags)?;
            let other = match &options.against {
                Some(other) => train(other, flags)?,
                None => train(&program(), "")?,
            };
            Ok([own, other])
        })?;
    }
    Ok(())
}

fn mpi(options: &Options, small: &Shape) -> Result<()> {
    if !cfg!(feature = "mpi") {
        return Err("this part needs --features mpi".into());
    }
    for (flags, pytorch_layout) in MPI_LAYOUTS {
        let mut pytorch = PyTorch::new(&options.peers);
        alternate(&format!("MPI {flags}"), options.rounds, || {
            let own = small.train(&program(), 2, flags, options.steps)?;
            let other = match &options.against {
                Some(other) => small.train(other, 2, flags, options.steps)?,
                None => pytorch.train("small", "f32", Some(pytorch_layout), options.steps)?,
            };
            Ok([own, other])
        })?;
    }
    Ok(())
}

/// Against the faster of transformers' implementations of experts.
fn sparse_against_transformers(options: &Options, shape: &Shape) -> Result<()> {
    let mut with_loop = PyTorch::new(&options.peers);
    let mut with_groups = PyTorch::new(&options.peers);
    alternate(
        &format!("{} against transformers", shape.name),
        options.rounds,
        || {
            let own = shape.train(&program(), 1, "", options.steps)?;
            let looped = with_loop.train_experts(&shape.name, "eager", options.steps)?;
            let grouped = with_groups.train_experts(&shape.name, "grouped_mm", options.steps)?;
            let is_loop_faster = looped.tokens_per_second > grouped.tokens_per_second;
            Ok([own, if is_loop_faster { looped } else { grouped }])
        },
    )
}

/// `dense` has as many parameters as a token uses of `sparse`.
fn experts(options: &Options, sparse: &Shape, dense: &Shape) -> Result<()> {
    sparse_against_transformers(options, sparse)?;

    let train = |shape: &Shape, flags: &str| shape.train(&program(), 1, flags, options.steps);
    let sparse = sparse.with_batch(32, 256);
    let dense = dense.with_batch(32, 256);
    alternate("experts against dense", options.rounds, || {
        Ok([train(&sparse, "")?, train(&dense, "")?])
    })?;
    alternate("threads --ep 2", options.rounds, || {
        let own = train(&sparse, "--threads 1 --dp 2 --ep 2")?;
        Ok([own, train(&sparse, "--threads 1")?])
    })
}

/// Two ranks of one thread each on one long sequence, against one such rank.
fn context(options: &Options, small: &Shape) -> Result<()> {
    let long = small.with_batch(1, 4096);
    let train = |flags: &str| {
        let flags = format!("--threads 1 --set model.max_position_embeddings=4096 {flags}");
        long.train(&program(), 1, &flags, options.steps)
    };
    alternate("threads --cp 2", options.rounds, || {
        Ok([train("--cp 2")?, train("")?])
    })
}

/// With `--exact`, against the same run without.
fn exact(options: &Options, shape: &Shape) -> Result<()> {
    let train = |flags| shape.train(&program(), 1, flags, options.steps);
    alternate(&format!("{} --exact", shape.name), options.rounds, || {
        Ok([train("--exact")?, train("")?])
    })
}

fn generate(options: &Options, batch: usize) -> Result<()> {
    let mut pytorch = PyTorch::new(&options.peers);
    alternate(
        &format!("generate, {batch} at once"),
        options.rounds,
        || {
            let own = own::generate(&program(), batch)?;
            let other = match &options.against {
                Some(other) => own::generate(other, batch)?,
                None => pytorch.generate(batch)?,
            };
            Ok([own, other])
        },
    )
}

fn main() -> Result<()> {
    let options = &Options::parse();
    let shape = |name: &str| Shape::named(name, &options.peers);
    for part in &options.parts {
        match part {
            Part::F32 | Part::Bf16 => {
                let precision = if *part == Part::F32 { "f32" } else { "bf16" };
                for name in &options.shapes {
                    one_process(options, &shape(name)?, precision)?;
                }
            }
            Part::Layouts => layouts(options, &shape("small")?)?,
            Part::Mpi => mpi(options, &shape("small")?)?,
            Part::Experts => experts(options, &shape("sparse")?, &shape("small")?)?,
            Part::Context => context(options, &shape("small")?)?,
            Part::Exact => {
                for name in ["small", "wide"] {
                    exact(options, &shape(name)?)?;
                }
            }
            Part::Families => {
                let is_wanted = |name: &&str| {
                    options.families.is_empty()
                        || options.families.iter().any(|wanted| wanted == name)
                };
                for name in DENSE_FAMILIES.into_iter().filter(is_wanted) {
                    one_process(options, &shape(name)?, "f32")?;
                }
                for name in SPARSE_FAMILIES.into_iter().filter(is_wanted) {
                    sparse_against_transformers(options, &shape(name)?)?;
                }
            }
            Part::Generate => {
                generate(options, 1)?;
                generate(options, 16)?;
            }
        }
    }
    Ok(())
}
