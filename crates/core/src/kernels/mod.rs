//! The arithmetic behind the differentiable operations.
//!
//! An operation in `ops` records the tape and calls the collectives, and leaves all computing to one trait, [`Kernels`].
//! The trait's defaults are the portable definitions in Burn operations. They run on any device, and every faster kernel
//! is tested against them. [`CpuKernels`] overrides them with the SIMD kernels of `ashloom-kernels`, and `GpuKernels`
//! with fused CubeCL kernels and cuBLASLt.
//!
//! Every kernel is repeatable: the same inputs give the same bits. None uses float atomics or chooses by timing.

mod bf16_bits;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod expert_spec;
mod fast_path;
mod fixed_point;
#[cfg(feature = "gpu")]
pub mod gpu;
#[cfg(all(test, feature = "gpu"))]
pub(crate) mod gpu_tests;
mod interface;
mod portable;
mod recurrent_spec;
mod select;
#[cfg(feature = "gpu")]
mod self_test;
mod spec;

pub use ashloom_kernels::{ClampedSwiglu, Quantization};
pub use cpu::CpuKernels;
pub use expert_spec::{RowGroups, RowSources};
pub use fast_path::FastPath;
pub use fixed_point::FixedSum;
pub use interface::{Kernels, PortableKernels};
pub(crate) use recurrent_spec::DeltaShape;
pub use recurrent_spec::{DeltaInputs, DeltaOutput, ShortConvGradients, ShortConvSpec};
pub use select::{KernelChoice, Selected};
pub use spec::*;
