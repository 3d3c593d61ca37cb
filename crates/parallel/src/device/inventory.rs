//! The devices that a process can use, as their drivers list them.

use ashloom_core::engine::Cpu;
use burn::tensor::Device;

use super::choice::Backend;
use super::found::Found;
use crate::error::{Error, Result};

/// At least one device.
pub(super) fn of(backend: Backend) -> Result<Vec<Found>> {
    match backend {
        Backend::Cpu => {
            let name = format!("the CPU, with {} kernels", Cpu::best().name());
            Ok(vec![Found::new(Device::flex(), name, None)])
        }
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

/// The devices of the best kind that there is: ranks should not be spread over a discrete and an
/// integrated GPU.
#[cfg(feature = "wgpu")]
fn wgpu() -> Result<Vec<Found>> {
    use burn::tensor::{DeviceKind, DeviceType};

    let all = Device::enumerate(DeviceType::Wgpu).into_vec();
    if all.is_empty() {
        return Err(Error::Device(
            "wgpu finds no adapter; install a Vulkan, Metal or DirectX 12 driver, or give cpu"
                .into(),
        ));
    }

    for kind in [
        DeviceKind::DiscreteGpu,
        DeviceKind::IntegratedGpu,
        DeviceKind::VirtualGpu,
    ] {
        let candidates = (0..all.len()).map(|index| Device::wgpu(kind(index)));
        let of_kind: Vec<_> = candidates.filter(|device| all.contains(device)).collect();
        if !of_kind.is_empty() {
            return Ok(of_kind.into_iter().map(describe_wgpu).collect());
        }
    }
    Ok(all.into_iter().map(describe_wgpu).collect())
}

#[cfg(feature = "wgpu")]
fn describe_wgpu(device: Device) -> Found {
    let about = device.identity().unwrap_or_default();
    let Some(card) = about.physical else {
        let name = format!("{} through wgpu, a software driver and no GPU", about.name);
        return Found::new(device, name, None);
    };
    let identity = match card.pci_address {
        Some(address) => address.to_string(),
        None => format!("{:?}", card.luid),
    };
    Found::new(
        device,
        format!("{} through wgpu", about.name),
        Some(identity),
    )
}

#[cfg(feature = "cuda")]
fn cuda() -> Result<Vec<Found>> {
    // SAFETY: this only tries to load NVIDIA's driver library. Any other call would panic without it.
    #[expect(unsafe_code)]
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(Error::Device(
            "no CUDA device is visible, as NVIDIA's driver (libcuda.so.1) is not found; install it, or give cpu".into(),
        ));
    }

    let cause = match list_cuda_devices() {
        Ok(found) if found.is_empty() => "the driver lists none".into(),
        Ok(found) => {
            ashloom_core::kernels::cuda::check_compiler()
                .map_err(|error| Error::Device(error.to_string()))?;
            return Ok(found);
        }
        Err(error) => error.to_string(),
    };
    let setting = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => format!(", with CUDA_VISIBLE_DEVICES set to `{list}`"),
        Err(_) => String::new(),
    };
    Err(Error::Device(format!(
        "no CUDA device is visible ({cause}){setting}; ask for a GPU, or give cpu"
    )))
}

#[cfg(feature = "cuda")]
fn list_cuda_devices() -> Result<Vec<Found>, cudarc::driver::DriverError> {
    use cudarc::driver::result::{device, init};

    init()?;
    let mut found = Vec::new();
    for ordinal in 0..device::get_count()? {
        let handle = device::get(ordinal)?;
        let uuid = device::get_uuid(handle)?.bytes;
        let uuid = uuid.iter().map(|byte| format!("{byte:02x}")).collect();
        let name = format!("{} through CUDA", device::get_name(handle)?);
        found.push(Found::new(Device::cuda(ordinal as usize), name, Some(uuid)));
    }
    Ok(found)
}
