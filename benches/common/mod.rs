//! What the benchmarks share.
#![allow(dead_code, reason = "each uses only some of it")]

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// A field of this process's status, such as `VmHWM`, in MiB.
pub fn status_mib(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with(field));
    Ok(line
        .and_then(|line| line.split_whitespace().nth(1))
        .ok_or("no such field")?
        .parse::<f64>()?
        / 1024.0)
}

/// The interpreter of one of the PyTorch builds that `benches/peers/setup` installs.
pub fn python(build: &str) -> Command {
    let home = std::env::home_dir().unwrap_or_default();
    let peers =
        std::env::var_os("PEERS").map_or_else(|| home.join(".cache/ashloom-peers"), PathBuf::from);
    let mut command = Command::new(peers.join(build).join("bin/python"));
    // These would hold OpenBLAS to an older processor's kernels.
    command
        .env_remove("OPENBLAS_CORETYPE")
        .env_remove("OPENBLAS_L2_SIZE");
    command
}

/// The JSON on the last line that `command` prints.
pub fn measure<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let output = command.output().map_err(|error| {
        format!("cannot run {command:?} ({error}); run benches/peers/setup first")
    })?;
    let printed = String::from_utf8(output.stdout)?;
    let last_line = printed.lines().last().filter(|_| output.status.success());
    Ok(serde_json::from_str(
        last_line.ok_or_else(|| String::from_utf8_lossy(&output.stderr))?,
    )?)
}

/// Runs `command`, and returns the peak resident size of the largest of its processes, as the peer's script does.
#[expect(unsafe_code)]
pub fn peak_mib_of(command: &mut Command) -> Result<f64> {
    let id = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?
        .id();
    let mut status = -1;
    // SAFETY: the struct is plain numbers, and `wait4` writes only to it and to the status.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::wait4(id.cast_signed(), &mut status, 0, &mut usage);
        usage
    };
    if status == 0 {
        Ok(usage.ru_maxrss as f64 / 1024.0)
    } else {
        Err(format!("{command:?} failed").into())
    }
}

/// The peak memory that the trainer expected, from the log in the folder `run`.
pub fn planned_mib(run: &Path) -> Result<f64> {
    let log = std::fs::read_to_string(run.join("logs/workerlog.0"))?;
    let (_, rest) = log
        .split_once("expected peak memory on this machine: ")
        .ok_or("the log has no estimate")?;
    let (mib, _) = rest.split_once(' ').ok_or("the estimate has no unit")?;
    Ok(mib.parse()?)
}

/// The median speed of the steps in the folder `run`, without the first `warm_up_steps`.
pub fn median_tokens_per_second(run: &Path, warm_up_steps: usize) -> Result<f64> {
    #[derive(serde::Deserialize)]
    struct Step {
        tokens_per_second: f64,
    }

    let metrics = std::fs::read_to_string(run.join("metrics.jsonl"))?;
    let mut speeds = Vec::new();
    for line in metrics.lines().skip(warm_up_steps) {
        speeds.push(serde_json::from_str::<Step>(line)?.tokens_per_second);
    }
    Ok(median(speeds))
}

/// Writes `tokens.bin` into `folder`: random 16-bit ids below `vocab`.
pub fn write_random_tokens(folder: &Path, vocab: usize) -> Result<()> {
    let token = |at| (ashloom::Key::new(at).bits() % vocab as u64) as u16;
    let bytes: Vec<_> = (0..100_000)
        .flat_map(|at| token(at).to_le_bytes())
        .collect();
    Ok(std::fs::write(folder.join("tokens.bin"), bytes)?)
}

/// The `ashloom` program to measure: this build's, unless `ASHLOOM` names another, such as an earlier release.
pub fn program() -> PathBuf {
    std::env::var_os("ASHLOOM").map_or(env!("CARGO_BIN_EXE_ashloom").into(), PathBuf::from)
}
