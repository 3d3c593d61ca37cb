//! The activations between the two halves of an MLP. They are elementwise, so each rank applies
//! them to its own shard.

use crate::kernels::ClampedSwiglu;
use crate::{Context, Result, Split, ops};

/// The gated activation of Llama's MLP: `silu(gate) * up`, where `silu(x) = x * sigmoid(x)`.
///
/// # Shapes
/// `gate`, `up` and the result are `[batch, seq, axis]`, along one axis.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let mlp = Axis::new("mlp", 64);
/// let linear = nn::LinearConfig::new(Init::Normal(0.02));
/// let gate_proj = linear.init(&scope.at("gate_proj"), embed, mlp);
/// let up_proj = linear.init(&scope.at("up_proj"), embed, mlp);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let [gate, up] = nn::Linear::expand_all([&gate_proj, &up_proj], x, ctx)?;
/// let hidden = nn::swiglu(gate, up, ctx)?;
/// assert_eq!(hidden.axis(), mlp);
/// # Ok(()) }}).unwrap();
/// ```
pub fn swiglu(gate: Split, up: Split, ctx: &Context) -> Result<Split> {
    up.check_axis(gate.axis, ctx)?;
    gate.apply(|gate| ops::activation::swiglu(ctx, gate, up.tensor))
}

/// GELU in its `tanh` form, which transformers calls `gelu_new`.
///
/// ```text
/// y = x / 2 * (1 + tanh(sqrt(2 / π) * (x + 0.044715 * x³)))
/// ```
///
/// # Shapes
/// `[batch, seq, axis]`, unchanged.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let mlp = Axis::new("mlp", 64);
/// let up_proj = nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at("up_proj"), embed, mlp);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let hidden = nn::gelu(up_proj.expand(x, ctx)?, ctx)?;
/// assert_eq!(hidden.axis(), mlp);
/// # Ok(()) }}).unwrap();
/// ```
#[doc(alias = "gelu_new")]
pub fn gelu(x: Split, ctx: &Context) -> Result<Split> {
    x.apply(|x| ops::activation::gelu(ctx, x))
}

/// GELU with the error function, which transformers calls `gelu`. It is used as [`gelu`] is.
///
/// ```text
/// y = x / 2 * (1 + erf(x / sqrt(2)))
/// ```
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let mlp = Axis::new("mlp", 64);
/// let up_proj = nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at("up_proj"), embed, mlp);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let hidden = nn::exact_gelu(up_proj.expand(x, ctx)?, ctx)?;
/// assert_eq!(hidden.axis(), mlp);
/// # Ok(()) }}).unwrap();
/// ```
pub fn exact_gelu(x: Split, ctx: &Context) -> Result<Split> {
    x.apply(|x| ops::activation::exact_gelu(ctx, x))
}

/// `x * sigmoid(x)`. [`ShortConv`](super::ShortConv) has an example.
///
/// # Shapes
/// `[batch, seq, axis]`, unchanged.
#[doc(alias = "swish")]
pub fn silu(x: Split, ctx: &Context) -> Result<Split> {
    x.apply(|x| ops::activation::silu(ctx, x))
}

/// The bounded SwiGLU of gpt-oss, which has an `alpha` of 1.702 and a `limit` of 7.
///
/// ```text
/// gate = min(gate, limit)
/// y = gate * sigmoid(alpha * gate) * (clamp(up, -limit, limit) + 1)
/// ```
///
/// # Shapes
/// Each entry of `gate_up` has two values, `gate` and `up`, and each entry of the result has one.
///
/// # Errors
/// [`Error::Model`](crate::Error::Model) if the entries of `gate_up` do not have two values, or if
/// `limit` is not positive.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let mlp = Axis::new("mlp", 64);
/// let linear = nn::LinearConfig::new(Init::Normal(0.02));
/// let gate_up_proj = linear.init(&scope.at("gate_up_proj"), Axis::new("embed", 16), mlp.of_width(2));
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let hidden = nn::clamped_swiglu(gate_up_proj.expand(x, ctx)?, 1.702, 7.0, ctx)?;
/// assert_eq!(hidden.axis(), mlp);
/// # Ok(()) }}).unwrap();
/// ```
pub fn clamped_swiglu(gate_up: Split, alpha: f32, limit: f32, ctx: &Context) -> Result<Split> {
    gate_up.check_axis(gate_up.axis.of_width(2), ctx)?;
    if limit.is_nan() || limit <= 0.0 {
        return Err(ctx.model_error(format!(
            "SwiGLU cannot be clamped to {limit}; give a positive limit"
        )));
    }
    Ok(Split {
        tensor: ops::activation::clamped_swiglu(
            ctx,
            ClampedSwiglu { alpha, limit },
            gate_up.tensor,
        )?,
        axis: gate_up.axis.of_width(1),
    })
}
