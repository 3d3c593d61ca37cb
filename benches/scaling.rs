//! Whether time and memory grow no faster than the job. Linux only.
//!
//! The model is 16 wide, so that all that is measured is overhead.
//!
//! `cargo bench --bench scaling`

mod common;

use std::process::Command;
use std::time::Instant;

use common::{
    Result, median, median_tokens_per_second, peak_mib_of, planned_mib, program,
    write_random_tokens,
};
use tempfile::TempDir;

const ROUNDS: usize = 5;
const SEQ_LEN: usize = 16;
const STEPS: usize = 7;
const WARM_UP_STEPS: usize = 2;
const LAYERS: [usize; 3] = [40, 400, 4000];
const RANKS: [usize; 3] = [8, 32, 128];

/// A folder with data, for one run.
struct Run {
    folder: TempDir,
    batch: usize,
    layers: usize,
}

/// What a run measured.
struct Figures {
    step_seconds: f64,
    peak_mib: f64,
    planned_mib: f64,
}

impl Run {
    fn new(batch: usize, layers: usize) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        write_random_tokens(folder.path(), 256)?;
        Ok(Self {
            folder,
            batch,
            layers,
        })
    }

    /// `ashloom train`, under the usual limit on open files.
    fn command(&self, flags: &str) -> Command {
        let Self { batch, layers, .. } = self;
        let arguments = format!(
            "train --model llama-tiny --data tokens.bin --out run --steps {STEPS} --batch {batch} --seq-len {SEQ_LEN} \
             --set model.hidden_size=16 --set model.intermediate_size=32 --set model.num_hidden_layers={layers} {flags}"
        );
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"ulimit -n 1024 && exec "$0" "$@""#])
            .arg(program());
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.folder);
        command
    }

    fn measure(&self, flags: &str) -> Result<Figures> {
        let peak_mib = peak_mib_of(&mut self.command(flags))?;
        let run = self.folder.path().join("run");
        let tokens_per_second = median_tokens_per_second(&run, WARM_UP_STEPS)?;
        let step_seconds = (self.batch * SEQ_LEN) as f64 / tokens_per_second;
        Ok(Figures {
            step_seconds,
            peak_mib,
            planned_mib: planned_mib(&run)?,
        })
    }
}

/// Measures three sizes in each round, and prints the medians with the ratio of each to the one before.
fn compare(
    unit: &str,
    sizes: [usize; 3],
    measure: impl Fn(usize) -> Result<Figures>,
) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([measure(sizes[0])?, measure(sizes[1])?, measure(sizes[2])?]);
    }
    for (at, size) in sizes.into_iter().enumerate() {
        let seconds = median(rounds.iter().map(|round| round[at].step_seconds));
        print!("{size} {unit}: {seconds:.4} s a step");
        if at > 0 {
            let ratio = median(
                rounds
                    .iter()
                    .map(|round| round[at].step_seconds / round[at - 1].step_seconds),
            );
            print!(" ({ratio:.1}x)");
        }
        let peak = median(rounds.iter().map(|round| round[at].peak_mib));
        println!(
            ", planned {:.0} MiB, measured {peak:.0} MiB",
            rounds[0][at].planned_mib
        );
    }
    Ok(())
}

/// The time of a command that resumes from `ranks` ZeRO 3 shards, takes a step and saves.
fn resume_seconds(ranks: usize, zero: u8) -> Result<f64> {
    let run = Run::new(RANKS[2], 4)?;
    peak_mib_of(&mut run.command(&format!("--dp {ranks} --zero 3 --stop-after 1")))?;
    let started = Instant::now();
    peak_mib_of(&mut run.command(&format!("--dp {ranks} --zero {zero} --stop-after 2")))?;
    Ok(started.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    compare("layers", LAYERS, |layers| Run::new(1, layers)?.measure(""))?;
    compare("ranks", RANKS, |ranks| {
        Run::new(RANKS[2], 4)?.measure(&format!("--dp {ranks}"))
    })?;

    for ranks in RANKS {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push([resume_seconds(ranks, 0)?, resume_seconds(ranks, 3)?]);
        }
        let other = median(rounds.iter().map(|[other, _]| *other));
        let same = median(rounds.iter().map(|[_, same]| *same));
        let ratio = median(rounds.iter().map(|[other, same]| other / same));
        println!(
            "resuming {ranks} shards: {other:.2} s as ZeRO 0, {same:.2} s as ZeRO 3 ({ratio:.2}x)"
        );
    }
    Ok(())
}
