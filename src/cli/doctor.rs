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

const FEATURES: [(&str, bool); 7] = [
    ("hub", cfg!(feature = "hub")),
    ("parquet", cfg!(feature = "parquet")),
    ("s3", cfg!(feature = "s3")),
    ("mpi", cfg!(feature = "mpi")),
    ("wgpu", cfg!(feature = "wgpu")),
    ("cuda", cfg!(feature = "cuda")),
    ("nccl", cfg!(feature = "nccl")),
];

impl Doctor {
    pub(super) fn run(self) -> Result<()> {
        let job = Job::current()?;
        let features: Vec<_> = FEATURES.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| *name).collect();
        let mut report = format!("ashloom {}, features: {}\n", env!("CARGO_PKG_VERSION"), features.join(" "));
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
        super::print_once(&format!("{}\nok: the devices and the transport passed their self-test\n", ranks.join("\n")))
    }
}
