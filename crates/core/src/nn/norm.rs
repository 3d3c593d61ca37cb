//! RMS norm and layer norm.
//!
//! A norm takes a mean over its axis, so every rank must hold all of that axis, unless the ranks add up
//! their squares as [`RmsNorm::forward_across`] does. A layer norm is
//! implemented as an RMS norm that also removes the mean and adds a bias.

use burn::Tensor;

use crate::ops::norm::{Norm, scale_of};
use crate::ops::{cast, exchange};
use crate::pass::GradientPlacement;
use crate::{Axis, Context, Init, Param, Result, Scope, Split, ops};

/// Divides by the root mean square along an axis, and scales by the parameter `weight`.
///
/// ```text
/// y = x / sqrt(mean(x²) + eps) * weight
/// ```
///
/// # Shapes
/// `[batch, seq, axis]`, unchanged. `weight` is `[axis]`.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let norm = nn::RmsNorm::new(&scope.at("norm"), Axis::new("embed", 16), 1e-5);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::full([2, 4, 16], 3.0, &ctx.device());
/// let y = norm.forward(x, ctx)?;
/// assert!(y.to_data().iter::<f32>().all(|value| (value - 1.0).abs() < 1e-4));
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Param,
    adds_one: bool,
    eps: f32,
}

impl RmsNorm {
    /// Declares `weight`, which starts as ones.
    pub fn new(scope: &Scope, axis: Axis, eps: f32) -> Self {
        Self::declare(scope, axis, eps, false)
    }

    /// A norm that scales by `1 + weight`, as Gemma's does. Its `weight` starts as zeros.
    #[doc(alias = "GemmaRMSNorm", alias = "zero_centered_gamma")]
    pub fn zero_centered(scope: &Scope, axis: Axis, eps: f32) -> Self {
        Self::declare(scope, axis, eps, true)
    }

    fn declare(scope: &Scope, axis: Axis, eps: f32, adds_one: bool) -> Self {
        if !(eps > 0.0 && eps.is_finite()) {
            scope.refuse(format!(
                "a norm's epsilon of {eps} is impossible; give a small positive one, such as 1e-5"
            ));
        }
        Self {
            weight: scope.param(
                "weight",
                &[axis],
                Init::Constant(if adds_one { 0.0 } else { 1.0 }),
            ),
            adds_one,
            eps,
        }
    }

    /// Normalizes each token of `x`.
    ///
    /// # Shapes
    /// `[batch, seq, axis]`, unchanged.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let norm = self.operation_for(&x, None, ctx)?;
        norm.forward(ctx, x)
    }

    /// Adds a residual branch and normalizes, in one pass over memory. Returns `x + branch`, and
    /// the norm of that sum.
    ///
    /// # Shapes
    /// All are `[batch, seq, axis]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` and `branch` differ in shape or do not have the
    /// norm's width, or if the layout cuts the norm's axis.
    #[doc(alias = "fused_add_rms_norm")]
    pub fn forward_residual(
        &self,
        x: Tensor<3>,
        branch: Tensor<3>,
        ctx: &Context,
    ) -> Result<(Tensor<3>, Tensor<3>)> {
        let norm = self.operation_for(&x, None, ctx)?;
        add_and_normalize(norm, x, branch, ctx)
    }

    /// Normalizes each entry of `x` on its own, such as each head of the queries. The norm's axis
    /// must be as long as an entry.
    #[doc(alias = "qk_norm")]
    pub fn forward_within(&self, x: Split, ctx: &Context) -> Result<Split> {
        let entry_width = self.uncut_axis(ctx)?.values();
        x.check_axis(x.axis.of_width(entry_width), ctx)?;

        // Each rank sees only its own entries, and so only part of the weight's gradient.
        let norm = Norm {
            weight: &self.weight,
            bias: None,
            adds_one: self.adds_one,
            eps: self.eps,
            placement: GradientPlacement::Partial,
        };
        x.apply(|x| norm.forward(ctx, x))
    }

    /// Normalizes over all entries of `x` together, such as all heads of the queries. `x` must lie
    /// along the norm's own axis, which a layout may then cut.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` lies along another axis.
    pub fn forward_across(&self, x: Split, ctx: &Context) -> Result<Split> {
        let axis = self.weight.axes()[0];
        x.check_axis(axis, ctx)?;
        let placement = GradientPlacement::Partial;
        if !ctx.is_cut(axis) {
            let norm = Norm {
                weight: &self.weight,
                bias: None,
                adds_one: self.adds_one,
                eps: self.eps,
                placement,
            };
            return x.apply(|x| norm.forward(ctx, x));
        }

        let share = x.share(ctx);
        x.apply(|x| {
            let x = cast::to_f32(x);
            let local_squares = share.once(x.clone().square().sum_dim(2)); // [batch, seq, 1]
            let mean_square =
                exchange::sum_within_region(ctx, local_squares)? / axis.values() as f32;
            let weight = ops::param::local_shard(ctx, &self.weight, placement)?;
            Ok(x / (mean_square + self.eps).sqrt() * scale_of(weight, self.adds_one).unsqueeze())
        })
    }

    /// Checks the whole tensor `x`, and returns the operation that normalizes it.
    fn operation_for<'a>(
        &'a self,
        x: &Tensor<3>,
        bias: Option<&'a Param>,
        ctx: &Context,
    ) -> Result<Norm<'a>> {
        ops::check_features(ctx, x, self.uncut_axis(ctx)?)?;
        Ok(Norm {
            weight: &self.weight,
            bias,
            adds_one: self.adds_one,
            eps: self.eps,
            placement: ctx.placement(),
        })
    }

    /// The norm's axis, or an error if the layout cuts that axis.
    fn uncut_axis(&self, ctx: &Context) -> Result<Axis> {
        let axis = self.weight.axes()[0];
        if ctx.is_cut(axis) {
            let path = self.weight.path();
            return Err(ctx.model_error(format!(
                "`{path}` takes a mean over {axis}, which the layout cuts; \
                 give it an axis of its own"
            )));
        }
        Ok(axis)
    }
}

/// Standardizes along an axis, and then applies the parameters `weight` and `bias`.
///
/// ```text
/// y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias
/// ```
///
/// The variance is the mean of the squared deviations, as in PyTorch.
///
/// # Shapes
/// `[batch, seq, axis]`, unchanged. `weight` and `bias` are `[axis]`.
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let norm = nn::LayerNorm::new(&scope.at("ln_2"), Axis::new("embed", 16), 1e-5);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let branch = Tensor::ones([2, 4, 16], &ctx.device());
/// let (sum, normed) = norm.forward_residual(x, branch, ctx)?;
/// assert!(sum.to_data().iter::<f32>().all(|value| value == 2.0));
/// assert!(normed.to_data().iter::<f32>().all(|value| value.abs() < 1e-3));
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct LayerNorm {
    scaling: RmsNorm,
    bias: Param,
}

impl LayerNorm {
    /// Declares `weight`, which starts as ones, and `bias`, which starts as zeros.
    pub fn new(scope: &Scope, axis: Axis, eps: f32) -> Self {
        Self {
            scaling: RmsNorm::new(scope, axis, eps),
            bias: scope.param("bias", &[axis], Init::Constant(0.0)),
        }
    }

    /// Normalizes each token of `x`.
    ///
    /// # Shapes
    /// `[batch, seq, axis]`, unchanged.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let norm = self.scaling.operation_for(&x, Some(&self.bias), ctx)?;
        norm.forward(ctx, x)
    }

    /// Adds a residual branch and normalizes, in one pass over memory. Returns `x + branch`, and
    /// the norm of that sum.
    ///
    /// # Shapes
    /// All are `[batch, seq, axis]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` and `branch` differ in shape or do not have the
    /// norm's width, or if the layout cuts the norm's axis.
    #[doc(alias = "fused_add_layer_norm")]
    pub fn forward_residual(
        &self,
        x: Tensor<3>,
        branch: Tensor<3>,
        ctx: &Context,
    ) -> Result<(Tensor<3>, Tensor<3>)> {
        let norm = self.scaling.operation_for(&x, Some(&self.bias), ctx)?;
        add_and_normalize(norm, x, branch, ctx)
    }
}

fn add_and_normalize(
    norm: Norm,
    x: Tensor<3>,
    branch: Tensor<3>,
    ctx: &Context,
) -> Result<(Tensor<3>, Tensor<3>)> {
    if branch.dims() != x.dims() {
        return Err(ctx.model_error(format!(
            "a residual branch of shape {:?} cannot be added to {:?}; give them one shape",
            branch.dims(),
            x.dims()
        )));
    }
    let normed = norm.forward_residual(ctx, x, branch)?;
    Ok((normed.input, normed.output))
}
