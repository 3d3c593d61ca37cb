//! What a benchmark measured, and how it is shown.

use std::fmt;

use ashloom_parallel::{FastPath, KernelTime};
use indicatif::BinaryBytes;
use serde::Serialize;

use crate::progress::describe_fast_paths;

/// What a benchmark measured. Memory, launches and reads are those of rank 0.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Over all ranks, in the median step.
    pub tokens_per_second: f64,
    /// The model's floating-point operations a second, as a share of `peak_flops` on every rank.
    pub mfu: f64,
    /// Bytes: the most that tensors took on a GPU, or the process's peak on the CPU where the system tells it.
    pub peak_memory: Option<u64>,
    /// The most bytes that a GPU's allocator held.
    pub reserved_memory: Option<u64>,
    /// The kernels and vendor calls of a step, optimizer included; zero on the CPU.
    pub launches_per_step: u64,
    /// How often a step waits for a GPU to read from it.
    pub host_reads_per_step: u64,
    /// The time of the median step.
    pub step_seconds: f64,
    /// One rank's floating-point operations a second at its peak.
    pub peak_flops: f64,
    /// Where that figure is from.
    pub peak_source: &'static str,
    /// The device, in words.
    pub device: String,
    /// The fast GPU paths in use.
    pub fast_paths: Vec<FastPath>,
    /// The time of each kernel in one further step, in which each was waited for. The longest comes first.
    pub kernels: Vec<KernelTime>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            tokens_per_second,
            peak_source,
            ..
        } = self;
        let step_ms = 1e3 * self.step_seconds;
        let mfu = 100.0 * self.mfu;
        let peak_tflops = self.peak_flops / 1e12;
        writeln!(f, "device         {}", self.device)?;
        writeln!(
            f,
            "tokens/s       {tokens_per_second:.0}, at {step_ms:.1} ms a step"
        )?;
        writeln!(
            f,
            "mfu            {mfu:.1}% of {peak_tflops:.4} TFLOP/s, {peak_source}"
        )?;
        if let Some(peak) = self.peak_memory {
            writeln!(f, "peak memory    {}", BinaryBytes(peak))?;
        }

        // The rest is known only on a GPU.
        let Some(reserved) = self.reserved_memory else {
            return Ok(());
        };
        writeln!(f, "reserved       {}", BinaryBytes(reserved))?;
        writeln!(f, "launches       {} a step", self.launches_per_step)?;
        writeln!(f, "host reads     {} a step", self.host_reads_per_step)?;
        writeln!(
            f,
            "fast paths     {}",
            describe_fast_paths(&self.fast_paths)
        )?;

        let total: f64 = self.kernels.iter().map(|kernel| kernel.seconds).sum();
        writeln!(
            f,
            "\n{:<28} {:>8} {:>10} {:>7}",
            "kernel", "launches", "ms", "share"
        )?;
        for KernelTime {
            name,
            launches,
            seconds,
        } in &self.kernels
        {
            let ms = 1e3 * seconds;
            let share = 100.0 * seconds / total.max(f64::MIN_POSITIVE);
            writeln!(f, "{name:<28} {launches:>8} {ms:>10.2} {share:>6.1}%")?;
        }
        Ok(())
    }
}
