//! Ashloom's CPU kernels: fused, vectorized and threaded, on plain `f32` slices.
//!
//! Every kernel is a method of [`Cpu`], which names an instruction set that this machine has. Work runs on the
//! current rayon pool and is cut in a way that never changes the order of a sum, so results do not depend on the
//! number of threads.
//!
//! This crate is an implementation detail of `ashloom`. Kernels panic on slices of the wrong length.
#![allow(unsafe_code)]

mod activation;
mod adamw;
mod attention;
mod bf16;
mod delta_rule;
mod elementwise;
mod fixed_point;
mod loss;
mod matmul;
mod norm;
mod random;
mod rope;
mod routing;
mod rows;
mod short_conv;
mod simd;
#[cfg(test)]
mod tests;

pub use activation::ClampedSwiglu;
pub use adamw::AdamWStep;
pub use attention::{Attention, AttentionDropout, AttentionGradients};
pub use delta_rule::{DeltaRule, DeltaRuleOutput};
pub use fixed_point::Quantization;
pub use matmul::{Matrix, Operand, Products};
pub use norm::{Norm, NormGradients};
pub use random::{DropoutMask, Key};
pub use rope::RopeLayout;
pub use routing::RowSources;
pub use short_conv::{ShortConv, ShortConvGradients};
pub use simd::Cpu;
