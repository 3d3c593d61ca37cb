//! A device that is there, and what it can do.

use ashloom_core::host;
use ashloom_core::kernels::{KernelChoice, Precision, Selected};
use burn::tensor::{DType, Device};

use crate::error::{Error, Result};
use crate::plan::Plan;

#[derive(Clone)]
#[cfg_attr(not(feature = "nccl"), expect(dead_code))]
pub(crate) struct Found {
    pub device: Device,
    pub name: String,
    /// What tells it from the machine's other GPUs in any process; `None` for the CPU, also under a software driver.
    pub identity: Option<String>,
    /// Its number among the visible ones.
    pub ordinal: usize,
    /// Whether any two ranks of the run have one GPU.
    pub is_shared: bool,
}

impl Found {
    pub(super) fn new(device: Device, name: String, identity: Option<String>) -> Self {
        Self {
            device,
            name,
            identity,
            ordinal: 0,
            is_shared: false,
        }
    }

    pub(crate) fn check(&self, precision: Precision) -> Result<()> {
        let has_bf16 = || host::is_cpu(&self.device) || self.device.supports_dtype(DType::BF16);
        if precision == Precision::F32 || has_bf16() {
            return Ok(());
        }
        Err(Error::Device(format!(
            "{} has no {precision}; use --precision f32, or another device",
            self.name
        )))
    }

    /// Checks that each parameter of a rank fits in one of the device's buffers.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub(crate) fn check_buffers(&self, plan: &Plan) -> Result<()> {
        #[cfg(feature = "gpu")]
        if !host::is_cpu(&self.device) {
            const VALUES_PER_MIB: usize = 1 << 18;

            let gpu = ashloom_core::kernels::gpu::Gpu::new(&self.device)?;
            let most_values = gpu.most_values(DType::F32);
            for (&param, placement) in &plan.placements {
                if placement.held.len() > most_values {
                    return Err(Error::Device(format!(
                        "`{}` needs {} MiB on one rank, and {} allows {} MiB in one buffer; use a larger --tp, or another device",
                        plan.param(param).path(),
                        placement.held.len().div_ceil(VALUES_PER_MIB),
                        self.name,
                        most_values / VALUES_PER_MIB
                    )));
                }
            }
        }
        Ok(())
    }

    /// The device's kernels. A library that is missing is a fault of the machine's set-up, as a missing device is.
    pub(crate) fn select_kernels(
        &self,
        choice: &KernelChoice,
        head_dim: Option<usize>,
    ) -> Result<Selected> {
        choice
            .select(&self.device, head_dim)
            .map_err(|error| Error::Device(error.to_string()))
    }
}

/// Waits for all work that this thread has given `device`.
pub(crate) fn synchronize(device: &Device) -> Result<()> {
    device
        .sync()
        .map_err(|error| Error::Communication(format!("the device failed: {error}")))
}
