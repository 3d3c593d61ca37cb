use crate::{Context, Result, Split, ops};

/// `silu(gate) * up`, for two values along the same axis.
pub fn swiglu(gate: Split, up: Split, ctx: &Context) -> Result<Split> {
    up.check_axis(gate.axis, ctx)?;
    gate.apply(|gate| ops::activation::swiglu(ctx, gate, up.tensor))
}

/// GELU in its `tanh` form, which transformers calls `gelu_new`.
pub fn gelu(x: Split, ctx: &Context) -> Result<Split> {
    x.apply(|x| ops::activation::gelu(ctx, x))
}
