//! Values along an axis that a layout may cut.

use burn::Tensor;

use crate::engine::{GradientPlacement, Share};
use crate::ops::{self, exchange};
use crate::param::padded_shape;
use crate::{Axis, Context, Param, Result, host};

/// A `[batch, seq, axis]` value whose last axis a layout may cut, such as queries along `heads`.
///
/// It is no Burn tensor, because each rank may hold only some entries: a sum or mean over them would look right and
/// be wrong. Layers take it as it is, and Burn operations reach it through [`Split::map`], which says what they mix.
///
/// So a projection of it must go through [`Linear::contract`](crate::nn::Linear::contract):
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
pub struct Split {
    /// The entries held here, at all positions. Where ranks hold the same entries, their gradients add up.
    ///
    /// It is `f32` or in the kernels' compute type. A model's own code gets it in `f32`.
    pub(crate) tensor: Tensor<3>,
    pub(crate) axis: Axis,
}

/// A further argument of [`Split::map_with`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operand {
    /// A value along the same axis; it arrives as `[batch, seq, entries, width]`.
    Split(Split),
    /// A `[batch, seq, width]` tensor; it arrives as `[batch, seq, 1, width]`.
    Whole(Tensor<3>),
    /// A parameter. If its first axis is the value's, it arrives as `[1, 1, entries, rest]`; otherwise in its own
    /// shape after leading ones.
    Param(Param),
}

impl From<Split> for Operand {
    fn from(split: Split) -> Self {
        Self::Split(split)
    }
}

impl From<Tensor<3>> for Operand {
    fn from(tensor: Tensor<3>) -> Self {
        Self::Whole(tensor)
    }
}

impl From<&Param> for Operand {
    fn from(param: &Param) -> Self {
        Self::Param(param.clone())
    }
}

impl Split {
    /// Views the last dimension of a whole tensor as `axis`.
    pub fn from_whole(x: Tensor<3>, axis: Axis, ctx: &Context) -> Result<Self> {
        ops::check_features(ctx, &x, axis)?;
        let held = ctx.runtime().share(axis).values(axis);
        Ok(Self {
            tensor: exchange::enter(ctx, x)?.narrow(2, held.start, held.len()),
            axis,
        })
    }

    /// The whole `[batch, seq, axis]` tensor. Under tensor parallelism this costs communication.
    pub fn into_whole(self, ctx: &Context) -> Result<Tensor<3>> {
        let share = self.share(ctx);
        let placed = host::place(
            ops::cast::widen(self.tensor),
            2,
            share.values(self.axis),
            self.axis.values(),
        );
        exchange::leave(ctx, share.once(placed))
    }

    /// The axis.
    pub fn axis(&self) -> Axis {
        self.axis
    }

    /// Applies Burn operations to `[batch, seq, entries, width]`, where `entries` is however many are at hand.
    ///
    /// `mixes` names every axis along which `operations` combine or move values: `"seq"`, or a name for the values
    /// within an entry such as `"head_dim"`. The value's own axis is refused: use [`Split::into_whole`] for that.
    /// The width may change. The closure can capture numbers but no tensors, whose gradients would be left partial;
    /// pass those to [`Split::map_with`].
    ///
    /// Now and then the engine tests the claim, by running `operations` again on more entries. So take their number
    /// from the tensor, never from the configuration.
    pub fn map(
        self,
        mixes: &[&str],
        ctx: &Context,
        operations: impl FnOnce(Tensor<4>) -> Tensor<4> + Copy + 'static,
    ) -> Result<Self> {
        self.map_with([], mixes, ctx, move |x, []| operations(x))
    }

    /// [`Split::map`] with further arguments.
    pub fn map_with<const N: usize>(
        self,
        operands: [Operand; N],
        mixes: &[&str],
        ctx: &Context,
        operations: impl FnOnce(Tensor<4>, [Tensor<4>; N]) -> Tensor<4> + Copy + 'static,
    ) -> Result<Self> {
        let name = self.axis.name();
        let mixes_entries = || {
            ctx.mistake(format!(
                "operations mix the axis `{name}`, of which a rank may hold only part; call `into_whole` first"
            ))
        };
        if mixes.contains(&name) {
            return Err(mixes_entries());
        }
        if mixes.contains(&"seq") && ctx.part.is_tokenwise() {
            return Err(ctx.mistake(
                "operations mix the axis `seq`, so `is_tokenwise` must return false".into(),
            ));
        }
        let has_entries = operands
            .each_ref()
            .map(|operand| self.shares_entries_with(operand));
        let operands = ops::try_map(operands, |operand| self.operand(operand, ctx))?;
        let (axis, x) = (self.axis, self.into_entries());
        let [batch, seq, entries, _] = x.dims();
        if ctx.pass.probing {
            // Operations that treat each entry on its own do not notice further ones.
            let on_first_sample = |extend: bool| {
                let prepare = |tensor: &Tensor<4>, has_entries| {
                    let tensor = tensor.clone().inner().narrow(0, 0, 1);
                    if extend && has_entries {
                        Tensor::cat(vec![tensor.clone(), tensor * 2.0 + 1.0], 2)
                    } else {
                        tensor
                    }
                };
                operations(
                    prepare(&x, true),
                    std::array::from_fn(|i| prepare(&operands[i], has_entries[i])),
                )
            };
            let (alone, among_more) = (on_first_sample(false), on_first_sample(true));
            let keeps_entries = alone.dims()[2] == entries && among_more.dims()[2] == 2 * entries;
            if !keeps_entries
                || alone.dims()[3] != among_more.dims()[3]
                || ops::differ(alone, among_more.narrow(2, 0, entries))
            {
                return Err(mixes_entries());
            }
        }
        let y = operations(x, operands);
        let [.., width] = y.dims();
        match y.dims() {
            dims if dims[2] != entries => Err(mixes_entries()),
            dims if dims[..2] != [batch, seq] => {
                Err(ctx.mistake("`map` must keep the axes `batch` and `seq`".into()))
            }
            _ => Ok(Self {
                tensor: y.reshape([batch, seq, entries * width]),
                axis: axis.of_width(width),
            }),
        }
    }

    fn shares_entries_with(&self, operand: &Operand) -> bool {
        let axis = match operand {
            Operand::Split(split) => Some(&split.axis),
            Operand::Param(param) => param.axes().first(),
            Operand::Whole(_) => None,
        };
        axis.is_some_and(|axis| axis.of_width(1) == self.axis.of_width(1))
    }

    fn operand(&self, operand: Operand, ctx: &Context) -> Result<Tensor<4>> {
        let has_entries = self.shares_entries_with(&operand);
        let other_axis = |axis: Axis| {
            ctx.mistake(format!(
                "values along {axis} and along {} cannot be combined",
                self.axis
            ))
        };
        match operand {
            Operand::Split(split) if has_entries => Ok(split.into_entries()),
            Operand::Split(split) => Err(other_axis(split.axis)),
            Operand::Whole(tensor) => Ok(exchange::enter(ctx, tensor)?.unsqueeze_dim(2)),
            Operand::Param(param) => {
                let along = usize::from(has_entries);
                if let Some(&axis) = param.axes()[along..]
                    .iter()
                    .find(|&&axis| ctx.runtime().share(axis).is_cut(axis))
                {
                    return Err(other_axis(axis));
                }
                let shape = match along {
                    1 => [
                        1,
                        1,
                        self.share(ctx).entries.len(),
                        param.count() / self.axis.size(),
                    ],
                    _ => padded_shape(&param, &param.shape())?,
                };
                Ok(ops::param::held(ctx, &param, GradientPlacement::Partial)?.reshape(shape))
            }
        }
    }

    pub(crate) fn share(&self, ctx: &Context) -> Share {
        ctx.runtime().share(self.axis)
    }

    /// `[batch, seq, entries, width]`, in `f32`.
    pub(crate) fn into_entries(self) -> Tensor<4> {
        let [batch, seq, values] = self.tensor.dims();
        ops::cast::widen(self.tensor).reshape([
            batch,
            seq,
            values / self.axis.width(),
            self.axis.width(),
        ])
    }

    pub(crate) fn widened(self) -> Self {
        Self {
            tensor: ops::cast::widen(self.tensor),
            axis: self.axis,
        }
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

    pub(crate) fn check_axis(&self, expected: Axis, ctx: &Context) -> Result<()> {
        if self.axis == expected {
            return Ok(());
        }
        Err(ctx.mistake(format!(
            "a value along {} was given where one along {expected} is needed",
            self.axis
        )))
    }
}
