//! What the benchmarks share.
#![allow(dead_code, reason = "each uses only some of it")]

use std::path::PathBuf;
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
    let (id, mut status) = (
        command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?
            .id(),
        -1,
    );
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
