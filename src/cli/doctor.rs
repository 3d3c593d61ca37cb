use std::fmt::Write;

use ashloom_parallel::examine;
use clap::Args;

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

const FEATURES: [(&str, bool); 8] = [
    ("hub", cfg!(feature = "hub")),
    ("parquet", cfg!(feature = "parquet")),
    ("s3", cfg!(feature = "s3")),
    ("mpi", cfg!(feature = "mpi")),
    ("wgpu", cfg!(feature = "wgpu")),
    ("vulkan", cfg!(feature = "vulkan")),
    ("cuda", cfg!(feature = "cuda")),
    ("nccl", cfg!(feature = "nccl")),
];

impl Doctor {
    pub(super) fn run(self) -> Result<()> {
        let job = Job::current()?;
        let features: Vec<_> = FEATURES
            .iter()
            .filter(|(_, is_on)| *is_on)
            .map(|(name, _)| *name)
            .collect();
        let mut report = format!(
            "ashloom {}, features: {}\n",
            env!("CARGO_PKG_VERSION"),
            features.join(" ")
        );
        for kind in ["cpu", "wgpu", "cuda"] {
            let visible = kind.parse().and_then(DeviceChoice::visible);
            let _ = writeln!(
                report,
                "{kind}: {}",
                visible.map_or_else(|error| error.to_string(), |names| names.join("; "))
            );
        }
        super::print_once(&format!("{report}launcher: {}\n", job.describe()))?;
        let ranks = examine(self.device.unwrap_or_default(), 2)?;
        let mut report = String::new();
        for findings in &ranks {
            let _ = writeln!(report, "{}", findings.summary);
        }
        let warnings: Vec<_> = ranks
            .iter()
            .flat_map(|findings| &findings.warnings)
            .collect();
        for warning in &warnings {
            let _ = writeln!(report, "warning: {warning}");
        }
        report.push_str(match warnings.is_empty() {
            true => "ok: the devices and the transport passed their self-test\n",
            false => "slow: training works, but without the fast paths that failed\n",
        });
        super::print_once(&report)
    }
}
