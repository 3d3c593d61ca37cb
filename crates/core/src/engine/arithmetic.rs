use std::fmt;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::Cpu;
use super::host::{self, Values};

/// The type of the values that are multiplied, and of those kept for the backward pass.
///
/// Sums, weights, gradients and optimizer state are `f32` under either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// 32-bit floats.
    #[default]
    F32,
    /// 16-bit floats with the range of `f32`.
    Bf16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::F32 { "f32" } else { "bf16" })
    }
}

/// How operations are computed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    /// The fused kernels, or `None` for the portable definitions.
    pub kernels: Option<Cpu>,
    /// The precision.
    pub precision: Precision,
}

/// An activation that waits for the backward pass.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
pub(crate) enum Kept<const D: usize> {
    Tensor(Tensor<D>),
    Narrow(Cpu, Arc<Vec<u16>>, [usize; D]),
}

impl Arithmetic {
    pub(crate) fn is_bf16(self) -> bool {
        self.precision == Precision::Bf16
    }

    /// `x` in this precision if `is_needed`; otherwise as it is, which costs nothing.
    pub(crate) fn keep<const D: usize>(self, x: Tensor<D>, is_needed: bool) -> Kept<D> {
        match self.kernels {
            _ if !(is_needed && self.is_bf16()) => Kept::Tensor(x),
            Some(cpu) => Kept::Narrow(cpu, cpu.narrow(&Values::of(x.clone())).into(), x.dims()),
            None => Kept::Tensor(x.cast(DType::BF16)),
        }
    }

    /// The portable product.
    pub(crate) fn matmul<const D: usize>(self, a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
        let [a, b] = [a, b].map(|x| if self.is_bf16() { x.cast(DType::BF16) } else { x });
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        if let Some(product) = super::gpu_product::product(&a, &b) {
            return product;
        }
        a.cast(DType::F32).matmul(b.cast(DType::F32))
    }
}

impl<const D: usize> Kept<D> {
    pub(crate) fn restored(self) -> Tensor<D> {
        match self {
            Self::Tensor(x) if x.dtype() == DType::F32 => x,
            Self::Tensor(x) => x.cast(DType::F32),
            Self::Narrow(cpu, bits, shape) => host::tensor(cpu.widen(&bits), shape),
        }
    }
}
