//! NVIDIA's libraries, called in the order of CubeCL's own stream.
//!
//! All are loaded by name at run time, so a build needs no CUDA toolkit.

mod cublaslt;
mod install;
mod stream;

pub(crate) use cublaslt::CublasLt;
pub use install::check_compiler;
pub use stream::Pinned;
