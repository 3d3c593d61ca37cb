use burn::Tensor;
use burn::tensor::DType;

use crate::engine::GradientPlacement;
use crate::ops::linear::{Input, Weight, add_bias};
use crate::ops::{self, exchange};
use crate::param::Fused;
use crate::{Axis, Context, Init, Param, Result, Scope, Split};

/// How [`Linear`] layers are initialized and stored. One configuration usually serves a whole model.
#[derive(Clone, Copy, Debug)]
pub struct LinearConfig {
    init: Init,
    bias: bool,
    input_first: bool,
}

impl LinearConfig {
    /// Weights drawn by `init` and stored `[output, input]`, as PyTorch does; no bias.
    pub fn new(init: Init) -> Self {
        Self {
            init,
            bias: false,
            input_first: false,
        }
    }

    /// Whether to add a bias, which starts as zeros.
    #[must_use]
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Stores weights `[input, output]`, as GPT-2 does.
    #[must_use]
    pub fn input_first(self) -> Self {
        Self {
            input_first: true,
            ..self
        }
    }

    /// Declares `weight`, and `bias` if there is one.
    pub fn init(&self, scope: &Scope, input: Axis, output: Axis) -> Linear {
        self.declare(scope, input, output, |_, _| None)
    }

    /// Declares several layers on one input whose published weights are one tensor, joined along the output.
    ///
    /// Each gets its own parameters, at `<scope>.<name>.weight`, so that a layout can cut each by its own axis.
    pub fn init_fused<const N: usize>(
        &self,
        scope: &Scope,
        input: Axis,
        outputs: [(&str, Axis); N],
    ) -> [Linear; N] {
        let total = outputs.iter().fold(0usize, |total, (_, axis)| {
            total.saturating_add(axis.values())
        });
        let mut end = 0usize;
        outputs.map(|(name, output)| {
            let offset = end;
            end = end.saturating_add(output.values());
            self.declare(&scope.at(name), input, output, |leaf, dim| {
                Some(Fused {
                    tensor: scope.path_of(leaf),
                    dim,
                    offset,
                    total,
                })
            })
        })
    }

    fn declare(
        &self,
        scope: &Scope,
        input: Axis,
        output: Axis,
        fused: impl Fn(&str, usize) -> Option<Fused>,
    ) -> Linear {
        let axes = if self.input_first {
            [input, output]
        } else {
            [output, input]
        };
        Linear {
            weight: scope
                .declare(
                    "weight",
                    &axes,
                    self.init,
                    fused("weight", usize::from(self.input_first)),
                )
                .multiplied(),
            bias: self
                .bias
                .then(|| scope.declare("bias", &[output], Init::Constant(0.0), fused("bias", 0))),
            input,
            output,
            input_first: self.input_first,
        }
    }
}

/// A linear layer, from a [`LinearConfig`].
///
/// [`Linear::expand`] leads from a whole tensor to a value along an axis such as `heads` or `mlp`, and
/// [`Linear::contract`] leads back. Under tensor parallelism they are the column- and row-parallel layers.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Param,
    bias: Option<Param>,
    input: Axis,
    output: Axis,
    input_first: bool,
}

pub(super) fn check_whole_input(
    ctx: &Context,
    x: &Tensor<3>,
    weight: &Param,
    input: Axis,
) -> Result<()> {
    if ctx.runtime().share(input).is_cut(input) {
        let path = weight.path();
        return Err(ctx.mistake(format!(
            "`{path}` expands from {input}, which the layout cuts; use `contract`"
        )));
    }
    ops::check_features(ctx, x, input)
}

impl Linear {
    /// # Shapes
    /// `[batch, seq, input]` to `[batch, seq, output]`.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let is_cut = |axis| ctx.runtime().share(axis).is_cut(axis);
        if is_cut(self.input) {
            return self.contract(Split::from_whole(x, self.input, ctx)?, ctx);
        }
        if is_cut(self.output) {
            return self.expand(x, ctx)?.into_whole(ctx);
        }
        ops::check_features(ctx, &x, self.input)?;
        self.apply(&Input::new(ctx, x), ctx.placement(), DType::F32, ctx)
    }

    /// # Shapes
    /// `[batch, seq, input]` to a value along `output`.
    pub fn expand(&self, x: Tensor<3>, ctx: &Context) -> Result<Split> {
        Self::expand_all([self], x, ctx).map(|[y]| y)
    }

    /// [`Linear::expand`] for several layers on one input. Prefer it: under tensor parallelism they share one
    /// collective.
    pub fn expand_all<const N: usize>(
        layers: [&Self; N],
        x: Tensor<3>,
        ctx: &Context,
    ) -> Result<[Split; N]> {
        layers
            .iter()
            .try_for_each(|layer| check_whole_input(ctx, &x, &layer.weight, layer.input))?;
        let x = Input::new(ctx, exchange::enter(ctx, x)?);
        let dtype = ctx.kernels().compute_dtype();
        ops::try_map(layers, |layer| {
            Ok(Split {
                tensor: layer.apply(&x, GradientPlacement::Partial, dtype, ctx)?,
                axis: layer.output,
            })
        })
    }

    /// # Shapes
    /// A value along `input` to `[batch, seq, output]`.
    pub fn contract(&self, x: Split, ctx: &Context) -> Result<Tensor<3>> {
        x.check_axis(self.input, ctx)?;
        let output_share = ctx.runtime().share(self.output);
        if output_share.is_cut(self.output) {
            return self.forward(x.into_whole(ctx)?, ctx);
        }
        let x = Input::new(ctx, x.share(ctx).once(x.tensor));
        let y = exchange::leave(
            ctx,
            x.times(ctx, self.weight(GradientPlacement::Partial), DType::F32)?,
        )?;
        add_bias(ctx, y, self.bias.as_ref(), ctx.placement())
    }

    fn weight(&self, placement: GradientPlacement) -> Weight<'_> {
        Weight {
            param: &self.weight,
            input_first: self.input_first,
            placement,
        }
    }

    fn apply(
        &self,
        x: &Input,
        placement: GradientPlacement,
        dtype: DType,
        ctx: &Context,
    ) -> Result<Tensor<3>> {
        add_bias(
            ctx,
            x.times(ctx, self.weight(placement), dtype)?,
            self.bias.as_ref(),
            placement,
        )
    }
}
