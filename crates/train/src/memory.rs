//! Refuses a model that cannot fit, which the system would otherwise kill without a word.

use ashloom_core::Model;
use ashloom_parallel::Job;

use crate::{Error, Result, RunConfig};

/// `copies` is how many `f32` values all ranks together hold at the least for each of the model's.
pub(crate) fn check_fits(model: &Model, config: &RunConfig, copies: f64) -> Result<()> {
    if !config.run.device.is_cpu() {
        return Ok(());
    }
    let share = match config.parallel.ranks() {
        1 => 1.0,
        _ => Job::current().map(|job| job.processes_here() as f64 / job.processes() as f64)?,
    };
    let needed = 4.0 * copies * share * model.param_count() as f64;
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    match machine_memory() {
        Some(memory) if needed > memory => Err(Error::Input(format!(
            "the model's {} parameters need at least {:.1} GiB here, and this machine has {:.1} GiB; \
             use a smaller model, or fewer unsharded copies of it (a lower dp, or --zero 3)",
            model.param_count(),
            gib(needed),
            gib(memory)
        ))),
        _ => Ok(()),
    }
}

/// Memory and swap, where the system tells.
fn machine_memory() -> Option<f64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib =
        |key| info.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    Some((kib("MemTotal:")? + kib("SwapTotal:").unwrap_or(0.0)) * 1024.0)
}
