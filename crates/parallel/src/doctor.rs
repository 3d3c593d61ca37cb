//! A check of a machine or a job, before any training.

use std::fmt::Write;

use ashloom_core::host::{self, Values};
use ashloom_core::kernels::{FastPath, KernelChoice, Precision};
use burn::Tensor;
use serde::{Deserialize, Serialize};

use crate::comm::{Communicator, Group, self_test};
use crate::device::Found;
use crate::{DeviceChoice, Error, Job, RankFailure, Result, launch};

/// What one rank found.
#[derive(Clone, Serialize, Deserialize)]
pub struct Findings {
    /// Its host, its device and the fast paths in use there, in a line or a few.
    pub summary: String,
    /// For each fast path that failed its self-test, what went wrong.
    pub warnings: Vec<String>,
}

/// Tests each rank's device with a product, its fast paths, and the transport, all on known values.
///
/// Without a launcher it starts `threads` ranks in this process.
pub fn examine(choice: DeviceChoice, threads: usize) -> Result<Vec<Findings>, RankFailure<Error>> {
    let job = Job::current().map_err(|error| RankFailure { rank: None, error })?;
    let mut by_rank = launch(
        if job.processes() > 1 {
            job.processes()
        } else {
            threads
        },
        None,
        |host| {
            let (found, world) = choice.connect(true, &KernelChoice::default(), host.clone())?;
            let x: Tensor<2> =
                host::send_to(host::flat(vec![1.0, 2.0, 3.0, 4.0]), found.device.clone())
                    .reshape([2, 2]);
            if *Values::of(x.clone().matmul(x)) != [7.0, 10.0, 15.0, 22.0] {
                return Err(Error::Communication(format!(
                    "{} multiplies wrongly; check its driver",
                    found.name
                )));
            }
            // NCCL, if it is in use, has passed the same test while it was connected.
            self_test(&*host, &found.device)?;
            let findings = findings(job, &found, &*world)?;
            Group::plain("world", host).exchange("the doctor's findings", findings)
        },
    )?;
    Ok(by_rank.swap_remove(0))
}

fn findings(job: &Job, found: &Found, world: &dyn Communicator) -> Result<Findings> {
    let threads = rayon::current_num_threads();
    let mut summary = format!(
        "rank {} on {}: {threads} thread(s), {}",
        world.rank(),
        job.host(),
        found.name
    );
    let mut warnings = Vec::new();
    if host::is_cpu(&found.device) {
        return Ok(Findings { summary, warnings });
    }
    if world.carries(&found.device) {
        summary.push_str(", through NCCL");
    }
    for precision in [Precision::F32, Precision::Bf16]
        .into_iter()
        .filter(|&precision| found.check(precision).is_ok())
    {
        let selected = found.select_kernels(
            &KernelChoice {
                precision,
                ..KernelChoice::default()
            },
            None,
        )?;
        let names: Vec<_> = selected
            .fast_paths
            .into_iter()
            .map(FastPath::name)
            .collect();
        let _ = write!(
            summary,
            "\n  fast paths in {precision}: {}",
            if names.is_empty() {
                "none".into()
            } else {
                names.join(" ")
            }
        );
        warnings.extend(
            selected
                .warnings
                .iter()
                .map(|warning| format!("on rank {}, in {precision}, {warning}", world.rank())),
        );
    }
    Ok(Findings { summary, warnings })
}
