//! The command line, as a library: a program that registers its own model types gets every subcommand for them.

mod bench;
mod checkpoint;
mod doctor;
mod eval;
mod flags;
mod generate;
mod plan;
mod prepare;
mod signals;
mod train;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use crate::parallel::Job;
use crate::train::{Error, Registry, Result};

/// Train transformers under any mix of data, tensor and pipeline parallelism.
#[derive(Parser)]
#[command(name = "ashloom", version, max_term_width = 120, after_help = flags::ABOUT_MODELS)]
enum Command {
    /// Train a model, or resume training it
    Train(Box<train::Train>),
    /// Measure a model's loss on some data
    Eval(Box<eval::Eval>),
    /// Continue a text
    Generate(Box<generate::Generate>),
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
/// The status is 0 on success, 2 for bad usage, configuration or input, 75 if a signal made a run save and stop, and 1
/// for any other failure.
pub fn main(registry: &Registry) -> ExitCode {
    let result = run_with(registry, std::env::args_os(), signals::stop_flag);
    Job::conclude(
        status_of(&result),
        result.as_ref().err().map(|error| || report(error)),
    );
    status_of(&result).into()
}

/// [`main`] with the given arguments, the first of which is the program's name. It leaves signals alone.
pub fn run(
    registry: &Registry,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
) -> ExitCode {
    status_of(
        &run_with(
            registry,
            arguments.into_iter().map(Into::into),
            Arc::default,
        )
        .inspect_err(report),
    )
    .into()
}

fn status_of(result: &Result<u8>) -> u8 {
    result.as_ref().map_or_else(
        |error| if error.is_bad_input() { 2 } else { 1 },
        |&status| status,
    )
}

fn report(error: &Error) {
    note(&format!("error: {error}"));
}

fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

fn run_with(
    registry: &Registry,
    arguments: impl Iterator<Item = OsString>,
    stop_flag: fn() -> Arc<AtomicBool>,
) -> Result<u8> {
    match Command::try_parse_from(arguments) {
        Ok(Command::Train(command)) => command
            .run(registry, stop_flag())
            .map(|summary| if summary.interrupted { 75 } else { 0 }),
        Ok(Command::Eval(command)) => command.run(registry).map(|()| 0),
        Ok(Command::Generate(command)) => command.run(registry).map(|()| 0),
        Ok(Command::Prepare(command)) => command.run().map(|()| 0),
        Ok(Command::Checkpoint(command)) => command.run(registry).map(|()| 0),
        Ok(Command::Doctor(command)) => command.run().map(|()| 0),
        Ok(Command::Bench(command)) => command.run(registry).map(|()| 0),
        Ok(Command::Plan(command)) => command.run(registry).map(|()| 0),
        Ok(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ashloom", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|_| 0)
        }
        Err(usage) => {
            let _ = usage.print();
            Ok(if usage.use_stderr() { 2 } else { 0 })
        }
    }
}

/// [`print`], on the first of a job's processes alone.
fn print_once(text: &str) -> Result<()> {
    if Job::current()?.index() == 0 {
        print(text).map(drop)
    } else {
        Ok(())
    }
}

/// Writes a result to standard output. Returns false if its reader has gone, as `head` does, which is no failure.
fn print(text: &str) -> Result<bool> {
    let mut output = io::stdout().lock();
    match output
        .write_all(text.as_bytes())
        .and_then(|()| output.flush())
    {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::from(crate::store::Error::io(
            "write to",
            "standard output".as_ref(),
        )(error))),
    }
}
