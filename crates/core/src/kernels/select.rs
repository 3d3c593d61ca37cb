//! Chooses the kernels for a device.

use std::collections::BTreeSet;
use std::sync::Arc;

use ashloom_kernels::Cpu;
use burn::tensor::Device;

use super::cpu::CpuKernels;
use super::fast_path::FastPath;
use super::interface::{Kernels, PortableKernels};
use super::spec::Precision;
use crate::{Result, host};

/// What a run asks of its kernels.
#[derive(Clone, Debug, Default)]
pub struct KernelChoice {
    /// The precision.
    pub precision: Precision,
    /// The fast GPU paths not to use.
    pub disabled: BTreeSet<FastPath>,
    /// Whether to use the portable definitions alone, on any device.
    pub portable: bool,
    /// Whether to use fast paths without testing them, for a driver that only records its calls.
    pub untested: bool,
}

/// The kernels for a device.
pub struct Selected {
    /// The kernels.
    pub kernels: Arc<dyn Kernels>,
    /// The fast GPU paths that they use.
    pub fast_paths: Vec<FastPath>,
    /// For each fast path that failed its test, what went wrong. The caller must show these.
    pub warnings: Vec<String>,
}

impl Selected {
    fn without_fast_paths(kernels: impl Kernels + 'static) -> Self {
        Self {
            kernels: Arc::new(kernels),
            fast_paths: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

impl KernelChoice {
    /// The fastest kernels on `device` that are allowed and pass their test.
    ///
    /// Attention is compiled for each size of head, so it is tested at the model's `head_dim` if that is known.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub fn select(&self, device: &Device, head_dim: Option<usize>) -> Result<Selected> {
        if host::is_cpu(device) && !self.portable {
            return Ok(Selected::without_fast_paths(CpuKernels {
                cpu: Cpu::best(),
                precision: self.precision,
            }));
        }
        #[cfg(feature = "gpu")]
        if !self.portable {
            return self.select_on_gpu(device, head_dim);
        }
        Ok(Selected::without_fast_paths(PortableKernels(
            self.precision.dtype(),
        )))
    }

    #[cfg(feature = "gpu")]
    fn select_on_gpu(&self, device: &Device, head_dim: Option<usize>) -> Result<Selected> {
        use super::gpu::{Gpu, GpuKernels};
        use super::self_test::{self, Sizes};

        let gpu = Gpu::new(device)?;
        let dtype = self.precision.dtype();
        let sizes = Sizes::at_start(head_dim);
        let mut fast_paths = Vec::new();
        let mut warnings = Vec::new();
        for path in GpuKernels::possible_paths(&gpu, dtype) {
            let is_superseded = match path {
                FastPath::Matmul => fast_paths.contains(&FastPath::Cublaslt),
                FastPath::Attention => fast_paths.contains(&FastPath::TensorCoreAttention),
                _ => false,
            };
            if is_superseded || self.disabled.contains(&path) {
                continue;
            }
            let alone = GpuKernels::new(&gpu, dtype, [path].into())?;
            match if self.untested { Ok(()) } else { self_test::check(path, &alone, device, sizes) } {
                Ok(()) => fast_paths.push(path),
                Err(cause) => warnings.push(format!(
                    "the fast path `{path}` failed its self-test, so a slower one is used instead: {cause}. \
                     Update the GPU's driver, or add \"{path}\" to run.disabled_fast_paths to accept that"
                )),
            }
        }
        let kernels = GpuKernels::new(&gpu, dtype, fast_paths.iter().copied().collect())?;
        Ok(Selected {
            kernels: Arc::new(kernels),
            fast_paths,
            warnings,
        })
    }
}
