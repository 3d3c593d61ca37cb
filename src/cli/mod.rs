//! The command line, as a library: a program that registers its own model types gets every subcommand for them.

mod bench;
mod chat;
mod checkpoint;
mod data;
mod doctor;
mod eval;
mod flags;
mod generate;
mod output;
mod plan;
mod prepare;
mod report;
mod signals;
mod tokenizer;
mod train;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::parallel::Job;
use crate::train::{Error, Registry, Result};

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;
const BAD_INPUT: u8 = 2;
/// `EX_TEMPFAIL`: the same command will go on from here.
const INTERRUPTED: u8 = 75;

/// Train transformers under any mix of data, tensor and pipeline parallelism.
#[derive(Parser)]
#[command(name = "ashloom", version, max_term_width = 120, after_help = flags::ABOUT_MODELS)]
enum Command {
    /// Train a model, or resume training it
    Train(Box<train::Train>),
    /// Score a model on text, examples, pairs or multiple-choice questions
    Eval(Box<eval::Eval>),
    /// Continue a text
    Generate(Box<generate::Generate>),
    /// Talk to a model
    Chat(Box<chat::Chat>),
    /// Draw and compare runs, as one web page
    Report(report::Report),
    /// Look at data as a model will be trained on it
    #[command(subcommand)]
    Data(Box<data::Data>),
    /// Make a tokenizer
    #[command(subcommand)]
    Tokenizer(Box<tokenizer::Tokenizer>),
    /// Tokenize a corpus into token files
    Prepare(Box<prepare::Prepare>),
    /// List the layouts that fit some ranks, best first
    Plan(Box<plan::Plan>),
    /// Time training steps on random tokens, with a profile by kernel
    Bench(Box<bench::Bench>),
    /// Look into checkpoints, and convert them
    #[command(subcommand)]
    Checkpoint(Box<checkpoint::Checkpoint>),
    /// List the devices and the launcher, and test them
    Doctor(doctor::Doctor),
    /// Print a script that completes commands and flags in a shell
    #[command(
        after_help = "Example:\n  ashloom completions bash > ~/.local/share/bash-completion/completions/ashloom"
    )]
    Completions {
        /// The shell
        shell: Shell,
    },
}

/// Runs the process's arguments as an `ashloom` command, with the models of `registry`.
///
/// The status is 0 on success, 2 for bad usage, configuration or input, 75 if a signal made a run save
/// and stop, and 1 for any other failure. If `RUST_LOG` is set, the spans and events that it selects go
/// to standard error.
pub fn main(registry: &Registry) -> ExitCode {
    log_as_rust_log_says();
    let result = run_with(registry, std::env::args_os(), signals::stop_flag);
    let status = status_of(&result);

    // In a job of several processes, only the one that failed first reports.
    let reporter = result.as_ref().err().map(|error| move || report(error));
    Job::conclude(status, reporter);
    status.into()
}

/// [`main`] with the given arguments, the first of which is the program's name. It leaves signals and
/// logging alone.
pub fn run(
    registry: &Registry,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
) -> ExitCode {
    let result = run_with(
        registry,
        arguments.into_iter().map(Into::into),
        Arc::default,
    );
    if let Err(error) = &result {
        report(error);
    }
    status_of(&result).into()
}

/// Each span is logged when it closes, with its duration.
fn log_as_rust_log_says() {
    if std::env::var_os(EnvFilter::DEFAULT_ENV).is_some() {
        // This fails if the program has a subscriber of its own, which then gets the spans.
        let _ = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::from_default_env())
            .with_span_events(FmtSpan::CLOSE)
            .with_writer(io::stderr)
            .with_ansi(false)
            .try_init();
    }
}

fn status_of(result: &Result<u8>) -> u8 {
    match result {
        Ok(status) => *status,
        Err(Error::Interrupted) => INTERRUPTED,
        Err(error) if error.is_bad_input() => BAD_INPUT,
        Err(_) => FAILURE,
    }
}

fn report(error: &Error) {
    output::note(&format!("error: {error}"));
}

/// `stop_flag` is called only for training, since other commands should end at once on a signal.
fn run_with(
    registry: &Registry,
    arguments: impl Iterator<Item = OsString>,
    stop_flag: fn() -> Arc<AtomicBool>,
) -> Result<u8> {
    let command = match Command::try_parse_from(arguments) {
        Ok(command) => command,
        // This is also how clap answers `--help` and `--version`.
        Err(usage) => {
            let _ = usage.print();
            return Ok(if usage.use_stderr() {
                BAD_INPUT
            } else {
                SUCCESS
            });
        }
    };

    match command {
        Command::Train(command) => {
            let summary = command.run(registry, stop_flag())?;
            if summary.interrupted {
                return Ok(INTERRUPTED);
            }
        }
        Command::Eval(command) => command.run(registry)?,
        Command::Generate(command) => command.run(registry)?,
        Command::Chat(command) => command.run(registry)?,
        Command::Report(command) => command.run()?,
        Command::Data(command) => command.run(registry)?,
        Command::Tokenizer(command) => command.run()?,
        Command::Prepare(command) => command.run()?,
        Command::Checkpoint(command) => command.run(registry)?,
        Command::Doctor(command) => command.run()?,
        Command::Bench(command) => command.run(registry)?,
        Command::Plan(command) => command.run(registry)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ashloom", &mut script);
            output::print(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(SUCCESS)
}
