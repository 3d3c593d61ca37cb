//! The planner's memory beside the measured peak of real runs, and what planning itself costs. Linux only.
//!
//! `cargo bench --bench planner`

mod common;

use std::process::Command;
use std::time::Instant;

use common::{Result, peak_mib_of, planned_mib, program, write_random_tokens};

/// A shape, its batch and sequence length, and further flags.
const RUNS: [(&str, usize, usize, &str); 12] = [
    ("tiny", 64, 64, "--micro-batch 64"),
    ("small", 8, 256, ""),
    ("small", 8, 256, "--micro-batch 8 --recompute"),
    ("small", 8, 256, "--micro-batch 8 --precision bf16"),
    ("small", 8, 256, "--dp 2 --zero 1 --micro-batch 2"),
    ("small", 8, 256, "--tp 2 --sequence-parallel"),
    ("small", 8, 256, "--pp 3 --micro-batch 2 --schedule gpipe"),
    ("small", 8, 256, "--dp 2 --tp 2 --pp 2 --micro-batch 1"),
    ("wide", 1, 1024, ""),
    ("wide", 2, 256, "--dp 2 --zero 3"),
    (
        "wide",
        4,
        256,
        "--pp 2 --micro-batch 1 --schedule zero-bubble",
    ),
    (
        "small",
        16,
        128,
        "--dp 2 --zero 2 --pp 2 --schedule interleaved",
    ),
];

fn ashloom(arguments: &str) -> Command {
    let mut command = Command::new(program());
    command.args(arguments.split_whitespace());
    command
}

fn main() -> Result<()> {
    for (shape, batch, seq_len, flags) in RUNS {
        let folder = tempfile::tempdir()?;
        write_random_tokens(folder.path(), 256)?;
        let mut train = ashloom(&format!(
            "train --data tokens.bin --out run --steps 3 --save-every 2 --batch {batch} --seq-len {seq_len} {flags}"
        ));
        train.arg("--model").arg(format!(
            "{}/benches/peers/shapes/{shape}.json",
            env!("CARGO_MANIFEST_DIR")
        ));
        let measured = peak_mib_of(train.current_dir(&folder))?;
        let planned = planned_mib(&folder.path().join("run"))?;
        let error = 100.0 * (planned / measured - 1.0);
        println!(
            "{shape}, {batch} x {seq_len} {flags}: planned {planned:.0} MiB, measured {measured:.0} MiB ({error:+.0}%)"
        );
    }
    for (model, ranks) in [("llama3-405b", 16_384), ("gpt3-175b", 1024)] {
        let started = Instant::now();
        let peak = peak_mib_of(&mut ashloom(&format!(
            "plan --model {model} --ranks {ranks} --memory 80GiB --seq-len 2048"
        )))?;
        println!(
            "planning {model} on {ranks} ranks: {:.2} s, {peak:.0} MiB",
            started.elapsed().as_secs_f64()
        );
    }
    Ok(())
}
