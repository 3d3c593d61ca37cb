//! Looks for the parts of CUDA that are needed at run time. CubeCL and cudarc would panic without them.
#![expect(unsafe_code)]

use cubecl_cuda::install::cuda_path;

use crate::{Error, Result};

/// The headers that CubeCL's kernels include, each with the Python package that has it.
const HEADERS: [(&str, &str); 3] = [
    ("cuda_runtime.h", "nvidia-cuda-runtime"),
    ("mma.h", "nvidia-cuda-runtime"),
    ("crt/mma.h", "nvidia-cuda-crt"),
];

/// Checks that kernels can be compiled: that NVRTC and CUDA's headers are installed.
pub fn check_compiler() -> Result<()> {
    // SAFETY: this only tries to load NVIDIA's library.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err(Error::Device(
            "NVRTC (libnvrtc.so.13 or .12) is not found; install the CUDA toolkit or the Python package \
             nvidia-cuda-nvrtc, and add its `lib` folder to LD_LIBRARY_PATH"
                .into(),
        ));
    }
    let include = cuda_path()
        .unwrap_or_else(|| "/usr/local/cuda".into())
        .join("include");
    for (header, package) in HEADERS {
        if !include.join(header).is_file() {
            return Err(Error::Device(format!(
                "CUDA's header {header} is not in {}; install the CUDA toolkit or the Python package {package}, \
                 and set CUDA_PATH to the folder that holds `include`",
                include.display()
            )));
        }
    }
    Ok(())
}

pub(super) fn check_cublaslt() -> Result<()> {
    // SAFETY: this only tries to load NVIDIA's library.
    if unsafe { cudarc::cublaslt::sys::is_culib_present() } {
        return Ok(());
    }
    Err(Error::Device(
        "cuBLASLt (libcublasLt.so.13 or .12) is not found; install the CUDA toolkit or the Python package \
         nvidia-cublas, and add its `lib` folder to LD_LIBRARY_PATH; or set run.disabled_fast_paths to \
         [\"cublaslt\"], which is much slower"
            .into(),
    ))
}
