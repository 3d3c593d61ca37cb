//! `ashloom doctor`.

use ashloom_parallel::examine;
use clap::Args;

use super::output::print_once;
use crate::parallel::{DeviceChoice, Job};
use crate::train::Result;

#[derive(Args)]
#[command(after_help = "Example:
  mpirun -n 4 ashloom doctor --device cuda")]
pub(super) struct Doctor {
    /// The device to test [default: cpu]
    #[arg(long, value_name = "DEVICE")]
    device: Option<DeviceChoice>,
}

const FEATURES: [(&str, bool); 9] = [
    ("arrow", cfg!(feature = "arrow")),
    ("hub", cfg!(feature = "hub")),
    ("parquet", cfg!(feature = "parquet")),
    ("s3", cfg!(feature = "s3")),
    ("mpi", cfg!(feature = "mpi")),
    ("wgpu", cfg!(feature = "wgpu")),
    ("vulkan", cfg!(feature = "vulkan")),
    ("cuda", cfg!(feature = "cuda")),
    ("nccl", cfg!(feature = "nccl")),
];

/// Without a launcher, the transport is tested between this many threads.
const THREAD_RANKS: usize = 2;

impl Doctor {
    pub(super) fn run(self) -> Result<()> {
        // This is printed first, in case the tests fail or hang.
        print_once(&describe_build_and_machine(Job::current()?))?;

        let ranks = examine(self.device.unwrap_or_default(), THREAD_RANKS)?;
        let mut lines: Vec<_> = ranks.iter().map(|rank| rank.summary.clone()).collect();
        let mut verdict = "ok: the devices and the transport passed their self-test";
        for warning in ranks.iter().flat_map(|rank| &rank.warnings) {
            lines.push(format!("warning: {warning}"));
            verdict = "slow: training works, but without the fast paths that failed";
        }
        print_once(&format!("{}\n{verdict}\n", lines.join("\n")))
    }
}

fn describe_build_and_machine(job: &Job) -> String {
    let features: Vec<_> = FEATURES
        .iter()
        .filter(|(_, is_on)| *is_on)
        .map(|(name, _)| *name)
        .collect();
    let mut text = format!(
        "ashloom {}, features: {}\n",
        env!("CARGO_PKG_VERSION"),
        features.join(" ")
    );
    for kind in ["cpu", "wgpu", "cuda"] {
        let devices = match kind.parse().and_then(DeviceChoice::visible) {
            Ok(names) => names.join("; "),
            Err(why_none) => why_none.to_string(),
        };
        text += &format!("{kind}: {devices}\n");
    }
    format!("{text}launcher: {}\n", job.describe())
}
