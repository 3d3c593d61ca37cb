//! Values along an axis that a layout may cut.
//!
//! A [`Split`] holds this rank's shard of its axis, at all positions of the rank's context-parallel shard. What a model may do with
//! one is in `split_map.rs`.

use burn::Tensor;

use crate::{Axis, Result};

/// A `[batch, seq, axis]` value whose last axis a layout may cut, such as queries along `heads`.
///
/// A `Split` is not a Burn tensor, because each rank may hold only some entries: a sum or mean over those entries would look right and
/// be wrong. Layers take a `Split` as it is, and Burn operations reach its values through [`Split::map`], which says what they mix.
///
/// So a projection of a `Split` must go through [`Linear::contract`](crate::nn::Linear::contract):
///
/// ```
/// # use ashloom_core::{Context, Result, Split, nn::Linear};
/// # use burn::Tensor;
/// fn residual(x: Tensor<3>, hidden: Split, down: &Linear, ctx: &Context) -> Result<Tensor<3>> {
///     Ok(x + down.contract(hidden, ctx)?)
/// }
/// ```
///
/// A product of your own, which would be one rank's partial sum, does not compile:
///
/// ```compile_fail,E0599
/// # use ashloom_core::{Context, Result, Split, nn::Linear};
/// # use burn::Tensor;
/// fn residual(x: Tensor<3>, hidden: Split, down: Tensor<3>) -> Tensor<3> {
///     x + hidden.matmul(down)
/// }
/// ```
///
/// Nor does using it as if it were whole:
///
/// ```compile_fail,E0277
/// # use ashloom_core::Split;
/// # use burn::Tensor;
/// fn residual(x: Tensor<3>, hidden: Split) -> Tensor<3> {
///     x + hidden
/// }
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "DTensor", alias = "shard")]
pub struct Split {
    /// This rank's entries, `[batch, seq, entries * width]`. Where ranks hold the same entries, their gradients add up.
    ///
    /// The tensor is `f32` or in the kernels' compute type. A model's own code gets it in `f32`.
    pub(crate) tensor: Tensor<3>,
    pub(crate) axis: Axis,
}

impl Split {
    /// The axis.
    pub fn axis(&self) -> Axis {
        self.axis
    }

    /// Applies a fused operation that keeps the shape.
    pub(crate) fn apply(
        self,
        operation: impl FnOnce(Tensor<3>) -> Result<Tensor<3>>,
    ) -> Result<Self> {
        Ok(Self {
            tensor: operation(self.tensor)?,
            axis: self.axis,
        })
    }
}
