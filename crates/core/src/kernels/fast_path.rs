//! The names of the fast GPU paths.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A fast way to do something on a GPU, which can be switched off in favour of a slower and simpler one.
///
/// Each is tested on small known values when an engine starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FastPath {
    /// Matrix products by NVIDIA's cuBLASLt.
    Cublaslt,
    /// Tiled `f32` matrix products, where cuBLASLt is not in use.
    Matmul,
    /// Flash attention on tensor cores, in bf16.
    TensorCoreAttention,
    /// Flash attention without tensor cores.
    Attention,
    /// RMS norm and layer norm, with the residual sum before them.
    Norm,
    /// Adding biases, and summing the gradients of biases and norms.
    Bias,
    /// Rotary positions.
    Rope,
    /// SwiGLU and GELU.
    Activation,
    /// Dropout.
    Dropout,
    /// Embedding tables.
    Embedding,
    /// Cross-entropy.
    Loss,
    /// Casting several weights to bf16 at once.
    Cast,
    /// The gradient norm.
    GradNorm,
    /// AdamW.
    Adamw,
    /// Tensors go between ranks through NCCL, and not through the host.
    Nccl,
    /// Choosing experts, and moving tokens to them and back.
    Routing,
    /// The products of all of a layer's experts in one launch. Without it each expert has a product of its own.
    GroupedMatmul,
    /// The integer sums of an exact run. Without it they are done on the host.
    FixedPoint,
}

impl FastPath {
    /// Its name in a run's configuration.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cublaslt => "cublaslt",
            Self::Matmul => "matmul",
            Self::TensorCoreAttention => "tensor_core_attention",
            Self::Attention => "attention",
            Self::Norm => "norm",
            Self::Bias => "bias",
            Self::Rope => "rope",
            Self::Activation => "activation",
            Self::Dropout => "dropout",
            Self::Embedding => "embedding",
            Self::Loss => "loss",
            Self::Cast => "cast",
            Self::GradNorm => "grad_norm",
            Self::Adamw => "adamw",
            Self::Nccl => "nccl",
            Self::Routing => "routing",
            Self::GroupedMatmul => "grouped_matmul",
            Self::FixedPoint => "fixed_point",
        }
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
