//! `ashloom prepare` beside the Python package's batch encoding, in alternating runs. Linux only.
//!
//! `benches/peers/setup && cargo bench --bench prepare -- TEXT TOKENIZER.json [--megabytes N] [--rounds N]`

mod common;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use ashloom::train::Tokenizer;
use ashloom::train::data::{Preparation, prepare};
use clap::Parser;
use common::{Result, measure, median, python, status_mib};
use serde::{Deserialize, Serialize};

const DOCUMENT_CHARS: usize = 4000;

#[derive(Parser)]
struct Options {
    /// Repeated to make the corpus
    text: PathBuf,
    tokenizer: PathBuf,
    #[arg(long, default_value_t = 1000)]
    megabytes: usize,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Prepare TEXT once, in this process
    #[arg(long)]
    alone: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Serialize, Deserialize)]
struct Measurement {
    seconds: f64,
    tokens: u64,
    #[serde(default)]
    peak_mib: f64,
}

fn write_corpus(path: &Path, text: &str, megabytes: usize) -> Result<()> {
    let characters = text.chars().collect::<Vec<_>>();
    let mut file = BufWriter::new(File::create(path)?);
    let mut bytes = 0;
    for document in characters
        .chunks(DOCUMENT_CHARS)
        .cycle()
        .map(String::from_iter)
    {
        writeln!(file, "{}", serde_json::json!({"text": document}))?;
        bytes += document.len();
        if bytes >= megabytes * 1_000_000 {
            break;
        }
    }
    Ok(file.flush()?)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let folder = tempfile::tempdir()?;
    if options.alone {
        let start = Instant::now();
        let tokenizer = Tokenizer::from_file(&options.tokenizer)?;
        let tokens = prepare(
            &[options.text],
            &tokenizer,
            &folder.path().join("out"),
            &Preparation::default(),
        )?
        .tokens;
        let measured = Measurement {
            seconds: start.elapsed().as_secs_f64(),
            tokens,
            peak_mib: status_mib("VmHWM")?,
        };
        println!("{}", serde_json::to_string(&measured)?);
        return Ok(());
    }
    let text = fs::read_to_string(&options.text)?;
    let corpus = folder.path().join("corpus.jsonl");
    let own = || -> Result<Measurement> {
        measure(
            Command::new(std::env::current_exe()?)
                .arg("--alone")
                .args([&corpus, &options.tokenizer]),
        )
    };
    write_corpus(&corpus, &text, options.megabytes / 10)?;
    println!(
        "{} MB: ashloom {:.0} MiB",
        options.megabytes / 10,
        own()?.peak_mib
    );
    write_corpus(&corpus, &text, options.megabytes)?;
    let mut ratios = Vec::new();
    for _ in 0..options.rounds {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/batch_encode.py");
        let (own, peer): (_, Measurement) = (
            own()?,
            measure(
                python("mkl")
                    .arg(script)
                    .args([&options.tokenizer, &corpus]),
            )?,
        );
        println!(
            "{} MB: ashloom {:.1} s, {:.0} MiB, {} tokens; Python {:.1} s, {} tokens",
            options.megabytes, own.seconds, own.peak_mib, own.tokens, peer.seconds, peer.tokens
        );
        ratios.push(peer.seconds / own.seconds);
    }
    println!("{:.2}x the Python package's speed (median)", median(ratios));
    Ok(())
}
