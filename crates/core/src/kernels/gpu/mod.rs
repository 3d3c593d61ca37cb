//! Fused kernels in CubeCL, which compiles them for CUDA, Vulkan, Metal or DirectX when they are first launched.
//!
//! CubeCL's words differ from CUDA's: a *cube* is a thread block, a *unit* is a thread, and a *plane* is a warp.
//!
//! Each file has some `#[cube(launch)]` kernels, and the functions that allocate their results and launch them. Buffers
//! may hold `f32` or a 16-bit type, and all arithmetic is in `f32`. Every sum has a fixed order, so results repeat.

// `#[cube]` code is a subset of Rust: it has no iterators over slices, no `div_ceil` on every type, and kernels take
// each buffer as an argument.
#![allow(
    clippy::needless_range_loop,
    clippy::too_many_arguments,
    clippy::manual_div_ceil,
    clippy::collapsible_if
)]

mod activation;
mod attention;
mod bias;
mod buffer;
mod core_tile;
mod dispatch;
mod dropout;
mod embedding;
mod fixed_point;
mod grouped;
mod loss;
mod matmul;
mod multi_tensor;
mod norm;
pub mod profile;
mod reduce;
mod rope;
mod routing;

pub use buffer::{Buffer, Gpu};
pub(crate) use dispatch::GpuKernels;
