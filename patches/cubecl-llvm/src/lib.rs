//! Takes the place of `cubecl-llvm`, so that Ashloom's CUDA build needs no LLVM.
//!
//! `cubecl-cuda` has two compilers. One writes CUDA C++ for NVRTC; the other goes through LLVM, which its build script
//! downloads. Ashloom selects the first, but `cubecl-cuda` depends on both. This crate declares the items of the second
//! that `cubecl-cuda` names, and refuses to compile any kernel.

use std::ffi::c_char;

use cubecl_core::ir::nvidia::SmArch;
use cubecl_runtime::compiler::CompilationError;
use cubecl_runtime::kernel::{BufferIOAttr, KernelDefinition};

use crate::nvptx::ptx_version::PtxVersion;

/// What the LLVM compiler would generate code for.
#[derive(Clone, Copy, Debug)]
pub enum LlvmTarget {
    /// NVIDIA's PTX.
    Nvptx,
}

/// A compiler that refuses every kernel.
#[derive(Clone, Debug)]
pub struct PlironCompiler {
    /// Not read.
    pub target: LlvmTarget,
}

impl PlironCompiler {
    /// The language that the real compiler emits.
    pub fn lang_tag(&self) -> &'static str {
        "llvm"
    }

    /// Fails, naming the feature that selects the other compiler.
    pub fn compile(&mut self, _: KernelDefinition, _: &PlironOptions) -> Result<PlironArtifact, CompilationError> {
        Err(CompilationError::Generic {
            reason: "this build has no LLVM; turn on the `cpp` feature of cubecl-cuda to compile with NVRTC".into(),
            backtrace: Default::default(),
        })
    }
}

/// The options that `cubecl-cuda` fills in. None is read.
#[derive(Clone, Debug, Default)]
pub struct PlironOptions {
    /// An AMD architecture.
    pub arch: Option<()>,
    /// An NVIDIA architecture.
    pub sm_arch: Option<SmArch>,
    /// The PTX version to emit.
    pub ptx_version: Option<PtxVersion>,
    /// Whether scalars are passed as grid constants.
    pub grid_constants: bool,
    /// Stands for the options that `cubecl-cuda` leaves at their defaults.
    pub others: (),
}

/// A compiled kernel. This crate never makes one.
#[non_exhaustive]
pub enum PlironArtifact {
    /// A kernel for an NVIDIA GPU.
    NvptxCode(NvptxModule),
}

/// A kernel compiled to PTX. This crate never makes one.
#[derive(Clone, Debug)]
pub struct NvptxModule {
    /// The PTX, as a C string.
    pub ptx: Vec<c_char>,
    /// The kernel's name.
    pub entrypoint: String,
    /// The LLVM IR.
    pub ir: String,
    /// Bytes of shared memory.
    pub shared_memory_size: usize,
    /// Whether each buffer is read or written.
    pub io: Vec<BufferIOAttr>,
}

/// Items about NVIDIA's PTX.
pub mod nvptx {
    /// The version of PTX.
    pub mod ptx_version {
        use std::fmt;

        /// A version of PTX. NVRTC chooses its own, so there is no value of this type.
        #[derive(Clone, Copy, Debug)]
        pub enum PtxVersion {}

        impl PtxVersion {
            /// No version, whatever the driver.
            pub fn for_driver(_driver_version: i32) -> Option<Self> {
                None
            }
        }

        impl fmt::Display for PtxVersion {
            fn fmt(&self, _: &mut fmt::Formatter) -> fmt::Result {
                match *self {}
            }
        }
    }
}

/// Items that the real crate shares among its targets.
pub mod shared {
    /// The device features that the LLVM compiler can lower.
    pub mod lowered_features {
        use cubecl_core::ir::DeviceProperties;

        /// A kind of GPU.
        pub enum GpuTarget {
            /// NVIDIA's.
            Nvptx,
        }

        /// Leaves the properties as they are. `cubecl-cuda` calls this only when the LLVM compiler is selected.
        pub fn restrict_features(_: &mut DeviceProperties, _: GpuTarget) {}
    }
}
