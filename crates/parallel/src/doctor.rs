//! A check of a machine or a job, before any training.

use std::fmt::Write;
use std::sync::Arc;

use ashloom_core::host::{self, Values};
use ashloom_core::kernels::{FastPath, KernelChoice, Precision};
use serde::{Deserialize, Serialize};

use crate::comm::{Communicator, Group, self_test};
use crate::device::{DeviceChoice, Found};
use crate::error::{Error, Result};
use crate::job::Job;
use crate::launch::{RankFailure, launch};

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
    let job = Job::current().map_err(RankFailure::before_start)?;
    let ranks = if job.processes() > 1 {
        job.processes()
    } else {
        threads
    };
    let mut by_rank = launch(ranks, None, |host_world| {
        examine_rank(job, choice, host_world)
    })?;
    Ok(by_rank.swap_remove(0))
}

/// Examines this rank, and returns the findings of all.
fn examine_rank(
    job: &Job,
    choice: DeviceChoice,
    host_world: Arc<dyn Communicator>,
) -> Result<Vec<Findings>> {
    let may_share_devices = true;
    let (found, world) = choice.connect(
        may_share_devices,
        &KernelChoice::default(),
        host_world.clone(),
    )?;
    check_product(&found)?;
    // NCCL, if it is in use, has passed the same test while it was connected.
    self_test(&*host_world, &found.device)?;

    let findings = findings(job, &found, &*world)?;
    Group::plain("world", host_world).exchange("the doctor's findings", findings)
}

fn check_product(found: &Found) -> Result<()> {
    let values = host::flat(vec![1.0, 2.0, 3.0, 4.0]);
    let matrix = host::send_to(values, found.device.clone()).reshape([2, 2]);
    let square = Values::of(matrix.clone().matmul(matrix));
    if *square != [7.0, 10.0, 15.0, 22.0] {
        return Err(Error::Communication(format!(
            "{} multiplies wrongly; check its driver",
            found.name
        )));
    }
    Ok(())
}

fn findings(job: &Job, found: &Found, world: &dyn Communicator) -> Result<Findings> {
    let rank = world.rank();
    let threads = rayon::current_num_threads();
    let mut summary = format!(
        "rank {rank} on {}: {threads} thread(s), {}",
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

    for precision in [Precision::F32, Precision::Bf16] {
        if found.check(precision).is_err() {
            continue;
        }
        let choice = KernelChoice {
            precision,
            ..KernelChoice::default()
        };
        let selected = found.select_kernels(&choice, None)?;

        let names: Vec<_> = selected
            .fast_paths
            .into_iter()
            .map(FastPath::name)
            .collect();
        let names = if names.is_empty() {
            "none".into()
        } else {
            names.join(" ")
        };
        let _ = write!(summary, "\n  fast paths in {precision}: {names}");
        for warning in selected.warnings {
            warnings.push(format!("on rank {rank}, in {precision}, {warning}"));
        }
    }
    Ok(Findings { summary, warnings })
}
