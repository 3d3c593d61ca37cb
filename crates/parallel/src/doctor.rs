//! A check of a machine or a job, before any training.

use ashloom_core::engine::host::{self, Values};
use burn::Tensor;

use crate::comm::{Group, self_test};
use crate::{DeviceChoice, Error, Job, RankFailure, launch};

/// Tests each rank's device with a product, and the transport on known values. Returns a line about each rank.
///
/// Without a launcher it starts `threads` ranks in this process.
pub fn examine(choice: DeviceChoice, threads: usize) -> Result<Vec<String>, RankFailure<Error>> {
    let job = Job::current().map_err(|error| RankFailure { rank: None, error })?;
    let mut lines = launch(if job.processes() > 1 { job.processes() } else { threads }, None, |world| {
        let (found, world) = choice.connect(true, world)?;
        let x: Tensor<2> = host::send_to(host::flat(vec![1.0, 2.0, 3.0, 4.0]), found.device.clone()).reshape([2, 2]);
        if *Values::of(x.clone().matmul(x)) != [7.0, 10.0, 15.0, 22.0] {
            return Err(Error::Communication(format!("{} multiplies wrongly; check its driver", found.name)));
        }
        self_test(&*world, &found.device)?;
        let through = if !choice.is_cpu() && world.carries(&found.device) { ", through NCCL" } else { "" };
        let line = format!(
            "rank {} on {}: {} thread(s), {}{through}",
            world.rank(),
            job.host(),
            rayon::current_num_threads(),
            found.name
        );
        Group::plain("world", world).exchange("the doctor's findings", line)
    })?;
    Ok(lines.swap_remove(0))
}
