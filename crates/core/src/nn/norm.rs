use burn::Tensor;

use crate::engine::GradientPlacement;
use crate::ops::norm::Norm;
use crate::{Axis, Context, Init, Param, Result, Scope, Split, ops};

/// Divides by the root mean square along an axis, and multiplies by the parameter `weight`.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Param,
    eps: f32,
}

impl RmsNorm {
    /// Declares `weight`, of ones.
    pub fn new(scope: &Scope, axis: Axis, eps: f32) -> Self {
        if !(eps > 0.0 && eps.is_finite()) {
            scope.refuse(format!(
                "a norm's epsilon of {eps} is impossible; give a small positive one, such as 1e-5"
            ));
        }
        Self {
            weight: scope.param("weight", &[axis], Init::Constant(1.0)),
            eps,
        }
    }

    /// # Shapes
    /// `[batch, seq, axis]`, unchanged.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        self.on_whole(&x, None, ctx)?.forward(ctx, x)
    }

    /// Adds a residual branch and normalizes, in one pass over memory. Returns `x + branch`, and the norm of that.
    ///
    /// # Shapes
    /// All are `[batch, seq, axis]`.
    pub fn forward_residual(
        &self,
        x: Tensor<3>,
        branch: Tensor<3>,
        ctx: &Context,
    ) -> Result<(Tensor<3>, Tensor<3>)> {
        add_and_normalize(self.on_whole(&x, None, ctx)?, x, branch, ctx)
    }

    /// Normalizes each entry of `x` on its own, such as each head. The norm's axis must be as long as an entry.
    pub fn forward_within(&self, x: Split, ctx: &Context) -> Result<Split> {
        x.check_axis(x.axis.of_width(self.uncut_axis(ctx)?.values()), ctx)?;
        let norm = Norm {
            weight: &self.weight,
            bias: None,
            eps: self.eps,
            placement: GradientPlacement::Partial,
        };
        x.apply(|x| norm.forward(ctx, x))
    }

    /// The operation on a whole tensor such as `x`.
    fn on_whole<'a>(
        &'a self,
        x: &Tensor<3>,
        bias: Option<&'a Param>,
        ctx: &Context,
    ) -> Result<Norm<'a>> {
        ops::check_features(ctx, x, self.uncut_axis(ctx)?)?;
        Ok(Norm {
            weight: &self.weight,
            bias,
            eps: self.eps,
            placement: ctx.placement(),
        })
    }

    fn uncut_axis(&self, ctx: &Context) -> Result<Axis> {
        let axis = self.weight.axes()[0];
        if ctx.runtime().share(axis).is_cut(axis) {
            let path = self.weight.path();
            return Err(ctx.mistake(format!(
                "`{path}` takes a mean over {axis}, which the layout cuts; give it an axis of its own"
            )));
        }
        Ok(axis)
    }
}

/// Removes the mean and divides by the deviation along an axis, then applies the parameters `weight` and `bias`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    scaling: RmsNorm,
    bias: Param,
}

impl LayerNorm {
    /// Declares `weight`, of ones, and `bias`, of zeros.
    pub fn new(scope: &Scope, axis: Axis, eps: f32) -> Self {
        Self {
            scaling: RmsNorm::new(scope, axis, eps),
            bias: scope.param("bias", &[axis], Init::Constant(0.0)),
        }
    }

    /// # Shapes
    /// `[batch, seq, axis]`, unchanged.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        self.scaling
            .on_whole(&x, Some(&self.bias), ctx)?
            .forward(ctx, x)
    }

    /// Adds a residual branch and normalizes, in one pass over memory. Returns `x + branch`, and the norm of that.
    ///
    /// # Shapes
    /// All are `[batch, seq, axis]`.
    pub fn forward_residual(
        &self,
        x: Tensor<3>,
        branch: Tensor<3>,
        ctx: &Context,
    ) -> Result<(Tensor<3>, Tensor<3>)> {
        add_and_normalize(
            self.scaling.on_whole(&x, Some(&self.bias), ctx)?,
            x,
            branch,
            ctx,
        )
    }
}

fn add_and_normalize(
    norm: Norm,
    x: Tensor<3>,
    branch: Tensor<3>,
    ctx: &Context,
) -> Result<(Tensor<3>, Tensor<3>)> {
    if branch.dims() != x.dims() {
        return Err(ctx.mistake(format!(
            "a residual branch of shape {:?} cannot be added to {:?}; give them one shape",
            branch.dims(),
            x.dims()
        )));
    }
    let normed = norm.forward_residual(ctx, x, branch)?;
    Ok((normed.input, normed.output))
}
