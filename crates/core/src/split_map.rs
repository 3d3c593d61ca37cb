//! How a model's own code reaches the values of a [`Split`].
//!
//! It gets this rank's shard only through [`Split::map`], whose operations must treat each entry on
//! its own. That rule is what makes a model's result the same under every layout.

use burn::Tensor;

use crate::ops::{self, exchange};
use crate::pass::{GradientPlacement, Share};
use crate::{Axis, Context, Error, Param, Result, Split, host};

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

impl Operand {
    /// Whether the operand has an entry for each entry of `axis`, of whatever width.
    fn lies_along(&self, axis: Axis) -> bool {
        let own_axis = match self {
            Self::Split(split) => Some(&split.axis),
            Self::Param(param) => param.axes().first(),
            Self::Whole(_) => None,
        };
        own_axis.is_some_and(|own_axis| own_axis.of_width(1) == axis.of_width(1))
    }

    /// The operand in a shape that broadcasts against the entries of a value along `axis`.
    fn into_tensor(self, axis: Axis, ctx: &Context) -> Result<Tensor<4>> {
        let has_entries = self.lies_along(axis);
        let mismatch = |other: Axis| {
            ctx.model_error(format!(
                "values along {other} and along {axis} cannot be combined"
            ))
        };

        match self {
            Self::Split(split) if has_entries => Ok(split.into_entries()),
            Self::Split(split) => Err(mismatch(split.axis)),
            Self::Whole(tensor) => {
                let tensor = exchange::enter_parallel_region(ctx, tensor)?;
                Ok(tensor.unsqueeze_dim(2))
            }
            Self::Param(param) => {
                let other_axes = if has_entries {
                    &param.axes()[1..]
                } else {
                    param.axes()
                };
                if let Some(&cut_axis) = other_axes.iter().find(|&&other| ctx.is_cut(other)) {
                    return Err(mismatch(cut_axis));
                }

                let shape = if has_entries {
                    let local_entries = ctx.runtime().share(axis).entries.len();
                    [1, 1, local_entries, param.count() / axis.size()]
                } else {
                    param.padded_shape()?
                };
                let shard = ops::param::local_shard(ctx, &param, GradientPlacement::Partial)?;
                Ok(shard.reshape(shape))
            }
        }
    }
}

impl Split {
    /// Views the last dimension of a whole tensor as `axis`.
    pub fn from_whole(x: Tensor<3>, axis: Axis, ctx: &Context) -> Result<Self> {
        ops::check_features(ctx, &x, axis)?;
        let local = ctx.runtime().share(axis).values(axis);
        let x = exchange::enter_parallel_region(ctx, x)?;
        Ok(Self {
            tensor: x.narrow(2, local.start, local.len()),
            axis,
        })
    }

    /// The whole `[batch, seq, axis]` tensor. Under tensor parallelism this costs communication.
    #[doc(alias = "gather")]
    pub fn into_whole(self, ctx: &Context) -> Result<Tensor<3>> {
        // Each rank puts its shard among zeros, and the reduction joins the shards.
        let share = self.share(ctx);
        let shard = ops::cast::to_f32(self.tensor);
        let padded = host::place(shard, 2, share.values(self.axis), self.axis.values());
        exchange::leave_parallel_region(ctx, share.once(padded))
    }

    /// Applies Burn operations to `[batch, seq, entries, width]`, where `entries` is the number of entries on this rank.
    ///
    /// `mixes` names every axis along which `operations` combine or move values: `"seq"`, or a name for the values
    /// within an entry such as `"head_dim"`. The value's own axis is refused: use [`Split::into_whole`] for that.
    /// The width may change. The closure can capture numbers but no tensors, whose gradients would be left partial;
    /// pass tensors to [`Split::map_with`].
    ///
    /// Now and then the engine tests the claim, by running `operations` again on more entries. So take the number of entries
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
        let axis = self.axis;
        if mixes.contains(&axis.name()) {
            return Err(mixes_entries_error(axis, ctx));
        }
        if mixes.contains(&"seq") && ctx.part.is_tokenwise() {
            let message = "operations mix the axis `seq`, so `is_tokenwise` must return false";
            return Err(ctx.model_error(message.into()));
        }

        let has_entries = operands.each_ref().map(|operand| operand.lies_along(axis));
        let operands = ops::try_map(operands, |operand| operand.into_tensor(axis, ctx))?;
        let x = self.into_entries();
        let [batch, seq, entries, _] = x.dims();
        if ctx.pass.probing && mixes_entries(&x, &operands, has_entries, operations) {
            return Err(mixes_entries_error(axis, ctx));
        }

        let y = operations(x, operands);
        let [y_batch, y_seq, y_entries, width] = y.dims();
        if y_entries != entries {
            return Err(mixes_entries_error(axis, ctx));
        }
        if [y_batch, y_seq] != [batch, seq] {
            return Err(ctx.model_error("`map` must keep the axes `batch` and `seq`".into()));
        }

        Ok(Self {
            tensor: y.reshape([batch, seq, entries * width]),
            axis: axis.of_width(width),
        })
    }

    pub(crate) fn share(&self, ctx: &Context) -> Share {
        ctx.runtime().share(self.axis)
    }

    /// Checks that the value has a row for each position, as one inside an expert does not.
    pub(crate) fn check_positions(&self, layer: &str, ctx: &Context) -> Result<()> {
        let expected = [ctx.token_shape()[0], ctx.context_positions().len()];
        if self.tensor.dims()[..2] == expected {
            return Ok(());
        }
        Err(ctx.model_error(format!(
            "{layer} needs the axes `batch` and `seq`, not the shape {:?}; inside an expert, tokens have no positions",
            self.tensor.dims()
        )))
    }

    pub(crate) fn check_axis(&self, expected: Axis, ctx: &Context) -> Result<()> {
        if self.axis == expected {
            return Ok(());
        }
        Err(ctx.model_error(format!(
            "a value along {} was given where one along {expected} is needed",
            self.axis
        )))
    }
}

/// Tests whether `operations` mix the entries of `x`, on the first sample.
///
/// Operations that treat each entry on its own do not notice further entries. So the test appends
/// made-up entries, and compares the results for the real entries.
fn mixes_entries<const N: usize>(
    x: &Tensor<4>,
    operands: &[Tensor<4>; N],
    has_entries: [bool; N],
    operations: impl FnOnce(Tensor<4>, [Tensor<4>; N]) -> Tensor<4> + Copy,
) -> bool {
    let first_sample = |tensor: &Tensor<4>| tensor.clone().inner().narrow(0, 0, 1);
    let extend = |tensor: Tensor<4>| Tensor::cat(vec![tensor.clone(), tensor * 2.0 + 1.0], 2);

    let plain = operations(first_sample(x), operands.each_ref().map(first_sample));

    let extended_x = extend(first_sample(x));
    let extended_operands = std::array::from_fn(|index| {
        let operand = first_sample(&operands[index]);
        if has_entries[index] {
            extend(operand)
        } else {
            operand
        }
    });
    let extended = operations(extended_x, extended_operands);

    let entries = x.dims()[2];
    let keeps_entries = plain.dims()[2] == entries && extended.dims()[2] == 2 * entries;
    let keeps_width = plain.dims()[3] == extended.dims()[3];
    !keeps_entries || !keeps_width || ops::differ(plain, extended.narrow(2, 0, entries))
}

fn mixes_entries_error(axis: Axis, ctx: &Context) -> Error {
    let name = axis.name();
    ctx.model_error(format!(
        "operations mix the axis `{name}`, of which a rank may hold only part; \
         call `into_whole` first"
    ))
}
