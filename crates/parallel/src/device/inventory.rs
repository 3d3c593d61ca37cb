//! The devices that a process can use, as their drivers list them.

use ashloom_core::engine::Cpu;
use ashloom_core::kernels::{KernelChoice, Precision, Selected};
use burn::tensor::{DType, Device};

use super::Backend;
use crate::plan::Plan;
use crate::{Error, Result};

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
    fn new(device: Device, name: String, identity: Option<String>) -> Self {
        Self {
            device,
            name,
            identity,
            ordinal: 0,
            is_shared: false,
        }
    }

    pub(crate) fn check(&self, precision: Precision) -> Result<()> {
        if precision == Precision::F32
            || self.device == Device::flex()
            || self.device.supports_dtype(DType::BF16)
        {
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
        if self.device != Device::flex() {
            let most = ashloom_core::kernels::gpu::Gpu::new(&self.device)?.most_values(DType::F32);
            if let Some((&param, placement)) = plan
                .placements
                .iter()
                .find(|(_, placement)| placement.held.len() > most)
            {
                return Err(Error::Device(format!(
                    "`{}` needs {} MiB on one rank, and {} allows {} MiB in one buffer; use a larger --tp, or another device",
                    plan.param(param).path(),
                    placement.held.len().div_ceil(1 << 18),
                    self.name,
                    most >> 18
                )));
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

/// At least one.
pub(super) fn of(backend: Backend) -> Result<Vec<Found>> {
    match backend {
        Backend::Cpu => Ok(vec![Found::new(
            Device::flex(),
            format!("the CPU, with {} kernels", Cpu::best().name()),
            None,
        )]),
        #[cfg(feature = "wgpu")]
        Backend::Wgpu => wgpu(),
        #[cfg(feature = "cuda")]
        Backend::Cuda => cuda(),
        #[cfg(not(all(feature = "wgpu", feature = "cuda")))]
        _ => Err(Error::Device(format!(
            "this build has no {backend} backend; build it with `--features {backend}`, or give cpu"
        ))),
    }
}

/// Those of the best kind that there is: ranks should not be spread over a discrete and an integrated GPU.
#[cfg(feature = "wgpu")]
fn wgpu() -> Result<Vec<Found>> {
    use burn::tensor::{DeviceKind, DeviceType};

    let all = Device::enumerate(DeviceType::Wgpu).into_vec();
    let kinds: [fn(usize) -> DeviceKind; 3] = [
        DeviceKind::DiscreteGpu,
        DeviceKind::IntegratedGpu,
        DeviceKind::VirtualGpu,
    ];
    let of_kind = |kind: fn(usize) -> DeviceKind| -> Vec<_> {
        (0..all.len())
            .map(|index| Device::wgpu(kind(index)))
            .filter(|device| all.contains(device))
            .collect()
    };
    let best = kinds
        .map(of_kind)
        .into_iter()
        .find(|devices| !devices.is_empty())
        .unwrap_or(all);
    if best.is_empty() {
        return Err(Error::Device(
            "wgpu finds no adapter; install a Vulkan, Metal or DirectX 12 driver, or give cpu"
                .into(),
        ));
    }
    let describe = |device: Device| {
        let about = device.identity().unwrap_or_default();
        let identity = about.physical.map(|card| {
            card.pci_address
                .map_or_else(|| format!("{:?}", card.luid), |address| address.to_string())
        });
        let name = format!(
            "{} through wgpu{}",
            about.name,
            if identity.is_none() {
                ", a software driver and no GPU"
            } else {
                ""
            }
        );
        Found::new(device, name, identity)
    };
    Ok(best.into_iter().map(describe).collect())
}

#[cfg(feature = "cuda")]
fn cuda() -> Result<Vec<Found>> {
    use cudarc::driver::{DriverError, result, sys};

    let none = |cause: String| {
        let visible = std::env::var("CUDA_VISIBLE_DEVICES")
            .map(|list| format!(", with CUDA_VISIBLE_DEVICES set to `{list}`"));
        Error::Device(format!(
            "no CUDA device is visible ({cause}){}; ask for a GPU, or give cpu",
            visible.unwrap_or_default()
        ))
    };
    // SAFETY: this only tries to load NVIDIA's driver library. Any other call would panic without it.
    #[expect(unsafe_code)]
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device(
            "no CUDA device is visible, as NVIDIA's driver (libcuda.so.1) is not found; install it, or give cpu".into(),
        ));
    }
    let describe = |ordinal: i32| {
        let handle = result::device::get(ordinal)?;
        let uuid = result::device::get_uuid(handle)?
            .bytes
            .iter()
            .map(|byte| format!("{:02x}", byte.to_le_bytes()[0]))
            .collect();
        Ok(Found::new(
            Device::cuda(ordinal as usize),
            format!("{} through CUDA", result::device::get_name(handle)?),
            Some(uuid),
        ))
    };
    let found: Result<Vec<_>, DriverError> = result::init()
        .and_then(|()| result::device::get_count())
        .and_then(|count| (0..count).map(describe).collect());
    let found = found.map_err(|error| none(error.to_string()))?;
    if found.is_empty() {
        return Err(none("the driver lists none".into()));
    }
    ashloom_core::kernels::cuda::check_compiler()
        .map_err(|error| Error::Device(error.to_string()))?;
    Ok(found)
}
