//! Dropout that drops the same values under every layout.

use burn::Tensor;

use crate::ops::dropout::{ShardOffset, dropout};
use crate::{Context, Result, Scope, Split};

/// Zeroes random values during training, and scales the others up to keep the expected value.
///
/// ```text
/// y = 0 with probability rate, and otherwise x / (1 - rate)
/// ```
///
/// The mask depends on the seed, the step and each value's place in the global batch, and not on
/// the layout. Outside training the layer returns its input.
///
/// # Shapes
/// `[batch, seq, any]`, unchanged.
///
/// # Example
/// ```
/// # use ashloom_core::{Context, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let dropout = nn::Dropout::new(scope, 0.5);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let y = dropout.forward(x, ctx)?;
/// assert!(y.to_data().iter::<f32>().all(|value| value == 0.0 || value == 2.0));
/// # Ok(()) }}).unwrap();
/// ```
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

    /// Applies dropout to a whole tensor.
    ///
    /// # Shapes
    /// `[batch, seq, any]`, unchanged.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let Some(rate) = self.active_rate(ctx) else {
            return Ok(x);
        };
        if x.dims()[..2] != ctx.token_shape() {
            return Err(ctx.model_error(format!(
                "dropout needs the axes `batch` and `seq`, not the shape {:?}",
                x.dims()
            )));
        }

        // A whole tensor has all columns, but under sequence parallelism only some positions.
        let offset = ShardOffset {
            position: ctx.local_positions().start,
            column: 0,
        };
        dropout(ctx, x, rate, offset)
    }

    /// Applies dropout to a value along an axis.
    pub fn forward_split(&self, x: Split, ctx: &Context) -> Result<Split> {
        let Some(rate) = self.active_rate(ctx) else {
            return Ok(x);
        };

        x.check_positions("dropout", ctx)?;

        // Sequence parallelism does not cut a split value, but tensor parallelism cuts its columns.
        let offset = ShardOffset {
            position: ctx.context_positions().start,
            column: x.share(ctx).values(x.axis).start,
        };
        x.apply(|x| dropout(ctx, x, rate, offset))
    }

    /// The rate, or `None` if this pass drops nothing.
    pub(crate) fn active_rate(&self, ctx: &Context) -> Option<f64> {
        (ctx.is_training() && self.rate > 0.0).then_some(self.rate)
    }
}
