use burn::Tensor;

use crate::{Context, Result, Scope, Split, ops};

/// Dropout whose masks depend on the seed, the step and each value's place in the global batch, not on the layout.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropout {
    rate: f64,
}

impl Dropout {
    /// Drops each value with probability `rate`, which must be at least 0 and below 1.
    pub fn new(scope: &Scope, rate: f64) -> Self {
        if !(0.0..1.0).contains(&rate) {
            scope.refuse(format!(
                "a dropout rate of {rate} is impossible; give one of at least 0 and below 1"
            ));
        }
        Self { rate }
    }

    /// # Shapes
    /// `[batch, seq, any]`, unchanged.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let Some(rate) = self.active_rate(ctx) else {
            return Ok(x);
        };
        if x.dims()[..2] != ctx.token_shape() {
            return Err(ctx.mistake(format!(
                "dropout needs the axes `batch` and `seq`, not the shape {:?}",
                x.dims()
            )));
        }
        ops::dropout::dropout(ctx, x, rate, ctx.held_positions().start, 0)
    }

    /// The same, on a value along an axis.
    pub fn forward_split(&self, x: Split, ctx: &Context) -> Result<Split> {
        let Some(rate) = self.active_rate(ctx) else {
            return Ok(x);
        };
        let first_column = x.share(ctx).values(x.axis).start;
        x.apply(|x| ops::dropout::dropout(ctx, x, rate, 0, first_column))
    }

    pub(crate) fn active_rate(&self, ctx: &Context) -> Option<f64> {
        (ctx.is_training() && self.rate > 0.0).then_some(self.rate)
    }
}
