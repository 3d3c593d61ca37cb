//! Which runs graphs can capture.

use ashloom_core::Model;

use crate::device::{Backend, DeviceChoice};
use crate::error::{Error, Result};
use crate::job::Job;
use crate::layout::{Layout, ScheduleKind};
use crate::schedule::Schedule;

/// Refuses a run in which something other than the device's own work happens within a chunk.
pub(crate) fn check(
    model: &Model,
    layout: &Layout,
    custom_schedule: Option<&Schedule>,
    device: DeviceChoice,
) -> Result<()> {
    let refuse = |what: &str, remedy: &str| {
        Err(Error::Layout(format!(
            "graphs cannot capture {what}; {remedy}, or leave out --graphs"
        )))
    };
    let splits_backward = match custom_schedule {
        Some(schedule) => schedule.splits_backward(),
        None => layout.schedule == ScheduleKind::ZeroBubble,
    };

    if layout.tp > 1 {
        return refuse(
            "tensor parallelism, which communicates within a block",
            "use tp 1",
        );
    }
    if layout.cp > 1 {
        return refuse(
            "context parallelism, which communicates within a block",
            "use cp 1",
        );
    }
    if model.experts().is_some() {
        return refuse(
            "experts, whose work depends on each batch's routing",
            "use a dense model",
        );
    }
    if layout.zero == 3 {
        return refuse(
            "ZeRO 3, which gathers weights within a chunk",
            "use ZeRO 2 or less",
        );
    }
    if splits_backward {
        return refuse(
            "a zero-bubble schedule, which splits the backward pass",
            "use 1f1b or interleaved",
        );
    }
    if device.is_cpu() {
        return refuse("work on the CPU", "use --device wgpu or cuda");
    }
    // CubeCL captures in CUDA's global mode, in which a wait or an allocation on any other thread
    // spoils the capture.
    if device.backend == Backend::Cuda && layout.ranks() > Job::current()?.processes() {
        return refuse(
            "on CUDA while other ranks work in the same process",
            "start the ranks with mpirun or srun",
        );
    }
    Ok(())
}
