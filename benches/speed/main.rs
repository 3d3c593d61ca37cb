//! Every speed figure, beside its yardstick, in alternating runs. Linux only.
//!
//! `benches/peers/setup && cargo bench --bench speed --features mpi -- [PART...] [--shapes A,B] [--rounds N]`

#[path = "../common/mod.rs"]
mod common;
mod own;
mod peers;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use common::{Result, median};
use own::{Measurement, Shape};
use peers::{PyTorch, processor_limit};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    F32,
    Bf16,
    Layouts,
    Mpi,
    Generate,
}

#[derive(Parser)]
struct Options {
    #[arg(default_values = ["f32", "bf16", "layouts", "mpi", "generate"])]
    parts: Vec<Part>,
    #[arg(long, value_delimiter = ',', default_value = "tiny,small,wide", value_parser = ["tiny", "small", "wide"])]
    shapes: Vec<String>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Timed steps per run, after two that warm up; `tiny` takes 20 times as many
    #[arg(long, default_value_t = 5)]
    steps: usize,
    /// The folder of torch_train.py and its shapes
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers"))]
    peers: PathBuf,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// Prints each round, and then the medians.
fn alternate(
    title: &str,
    rounds: usize,
    mut round: impl FnMut() -> Result<[Measurement; 2]>,
) -> Result<()> {
    let mut all = Vec::new();
    for _ in 0..rounds {
        let [own, other] = round()?;
        eprintln!("  {title}: {own} against {other}");
        all.push((own, other));
    }
    let of = |figure: fn(&(Measurement, Measurement)) -> f64| median(all.iter().map(figure));
    let [own, other] = [
        of(|pair| pair.0.tokens_per_second),
        of(|pair| pair.1.tokens_per_second),
    ];
    print!(
        "{title}: {:.2}x ({own:.1} against {other:.1} tokens/s)",
        of(|(own, other)| own.tokens_per_second / other.tokens_per_second)
    );
    if all[0].0.peak_rss_mib > 0.0 {
        let [own, other] = [
            of(|pair| pair.0.peak_rss_mib),
            of(|pair| pair.1.peak_rss_mib),
        ];
        print!(
            ", memory {:.2}x ({own:.0} against {other:.0} MiB)",
            of(|(own, other)| own.peak_rss_mib / other.peak_rss_mib)
        );
    }
    println!();
    Ok(())
}

fn one_process(options: &Options, shape: &Shape, precision: &str) -> Result<()> {
    let (mut pytorch, mut shares, title) = (
        PyTorch::new(&options.peers),
        Vec::new(),
        format!("{} {precision}", shape.name),
    );
    // A few steps of `tiny` take a fraction of a second, and so one hiccup of the machine would decide.
    let steps = options.steps * if shape.name == "tiny" { 20 } else { 1 };
    alternate(&title, options.rounds, || {
        let own = shape.train(1, &format!("--precision {precision}"), steps)?;
        if precision == "f32" {
            shares.push(own.tokens_per_second * shape.flops_per_token() / 1e9 / processor_limit()?);
        }
        Ok([own, pytorch.train(shape.name, precision, None, steps)?])
    })?;
    if !shares.is_empty() {
        println!(
            "{title}: {:.0}% of the processor's limit",
            100.0 * median(shares)
        );
    }
    Ok(())
}

fn layouts(options: &Options, small: &Shape) -> Result<()> {
    const LAYOUTS: [&str; 4] = [
        "--dp 2",
        "--dp 2 --zero 3",
        "--tp 2",
        "--pp 2 --micro-batch 1",
    ];
    let train = |flags: &str| small.train(1, &format!("--threads 1 {flags}"), options.steps);
    // One rank runs in the middle of each round, and serves all four.
    let round = |_| {
        Ok([
            train(LAYOUTS[0])?,
            train(LAYOUTS[1])?,
            train("")?,
            train(LAYOUTS[2])?,
            train(LAYOUTS[3])?,
        ])
    };
    let rounds: Vec<_> = (0..options.rounds).map(round).collect::<Result<_>>()?;
    LAYOUTS
        .iter()
        .zip([0, 1, 3, 4])
        .try_for_each(|(flags, at)| {
            let mut rounds = rounds.iter();
            alternate(&format!("{flags} against one rank"), options.rounds, || {
                Ok(rounds
                    .next()
                    .map(|round| [round[at], round[2]])
                    .ok_or("no round")?)
            })
        })
}

fn mpi(options: &Options, small: &Shape) -> Result<()> {
    if !cfg!(feature = "mpi") {
        return Err("this part needs --features mpi".into());
    }
    [
        ("--dp 2", "ddp"),
        ("--dp 2 --zero 3", "fsdp"),
        ("--tp 2", "tp"),
    ]
    .into_iter()
    .try_for_each(|(flags, layout)| {
        let mut pytorch = PyTorch::new(&options.peers);
        alternate(
            &format!("MPI {flags} against {layout}"),
            options.rounds,
            || {
                Ok([
                    small.train(2, flags, options.steps)?,
                    pytorch.train("small", "f32", Some(layout), options.steps)?,
                ])
            },
        )
    })
}

fn main() -> Result<()> {
    let options = &Options::parse();
    let shape = |name: &str| Shape::named(name, &options.peers);
    options.parts.iter().try_for_each(|part| match part {
        Part::F32 | Part::Bf16 => {
            let precision = if *part == Part::F32 { "f32" } else { "bf16" };
            options
                .shapes
                .iter()
                .try_for_each(|name| one_process(options, &shape(name)?, precision))
        }
        Part::Layouts => layouts(options, &shape("small")?),
        Part::Mpi => mpi(options, &shape("small")?),
        Part::Generate => {
            let mut pytorch = PyTorch::new(&options.peers);
            alternate("generate", options.rounds, || {
                Ok([own::generate()?, pytorch.generate()?])
            })
        }
    })
}
