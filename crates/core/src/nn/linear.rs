//! Linear layers, with Megatron's column and row parallelism.
//!
//! A column-parallel layer holds a shard of the output features. Every rank multiplies the whole
//! input and keeps its own shard of the result. A row-parallel layer holds a shard of the input
//! features. Every rank multiplies its shard of the input, and the ranks add up their results. So
//! the pair needs one reduction in each pass, and none in between.

use burn::Tensor;
use burn::tensor::DType;

use crate::ops::linear::{LinearInput, Weight, add_bias};
use crate::ops::{self, exchange};
use crate::param::{Fused, FusedSlot, LinearUsage};
use crate::pass::GradientPlacement;
use crate::{Axis, Context, Init, Param, Result, Scope, Split};

/// How [`Linear`] layers are initialized and stored. One configuration usually serves a whole
/// model.
///
/// # Example
/// GPT-2's projection to queries, keys and values, which its files hold as one tensor:
///
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let heads = Axis::new("heads", 2).of_width(8);
/// let linear = nn::LinearConfig::new(Init::Normal(0.02)).with_bias(true).input_first();
/// let outputs = [("q", heads), ("k", heads), ("v", heads)];
/// let qkv_proj = linear.init_fused(&scope.at("c_attn"), embed, outputs);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let [q, k, v] = nn::Linear::expand_all(qkv_proj.each_ref(), x, ctx)?;
/// assert_eq!([q.axis(), k.axis(), v.axis()], [heads; 3]);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Copy, Debug)]
pub struct LinearConfig {
    pub(super) init: Init,
    pub(super) bias: bool,
    pub(super) input_first: bool,
    /// False for a router, which PEFT does not count among the linear layers.
    pub(super) takes_adapter: bool,
}

impl LinearConfig {
    /// Weights drawn by `init` and stored `[output, input]`, as PyTorch does; no bias.
    pub fn new(init: Init) -> Self {
        Self {
            init,
            bias: false,
            input_first: false,
            takes_adapter: true,
        }
    }

    /// Whether to add a bias, which starts as zeros.
    #[must_use]
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Stores weights `[input, output]`, as GPT-2 does.
    #[must_use]
    #[doc(alias = "Conv1D")]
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

    /// Declares several layers on one input whose published weights are one tensor, joined along
    /// the output.
    ///
    /// Each layer gets its own parameters, at `<scope>.<name>.weight`, so that a layout can cut
    /// each layer by its own axis.
    pub fn init_fused<const N: usize>(
        &self,
        scope: &Scope,
        input: Axis,
        outputs: [(&str, Axis); N],
    ) -> [Linear; N] {
        FusedSlot::of_each(outputs).map(|(name, output, slot)| {
            self.declare(&scope.at(name), input, output, |param_name, dim| {
                Some(slot.within(scope.path_of(param_name), dim))
            })
        })
    }

    /// `fused` takes a parameter's name and its output dimension, and says where the parameter
    /// lies in a fused tensor.
    fn declare(
        &self,
        scope: &Scope,
        input: Axis,
        output: Axis,
        fused: impl Fn(&str, usize) -> Option<Fused>,
    ) -> Linear {
        let weight = if self.input_first {
            scope.declare("weight", &[input, output], self.init, fused("weight", 1))
        } else {
            scope.declare("weight", &[output, input], self.init, fused("weight", 0))
        };
        let bias = self
            .bias
            .then(|| scope.declare("bias", &[output], Init::Constant(0.0), fused("bias", 0)));

        if self.takes_adapter {
            weight.note_linear(LinearUsage {
                input_first: self.input_first,
                is_table: false,
            });
        }
        Linear {
            weight: weight.multiplied(),
            bias,
            input,
            output,
            input_first: self.input_first,
        }
    }
}

/// A linear layer, made by a [`LinearConfig`].
///
/// ```text
/// y = x · weightᵀ + bias
/// ```
///
/// # Shapes
/// `[batch, seq, input]` to `[batch, seq, output]`. `weight` is `[output, input]` unless the
/// configuration is [`input_first`](LinearConfig::input_first), and `bias` is `[output]`.
///
/// The three methods compute the same formula. They differ in which side is a [`Split`]:
///
/// | Method | Input | Output | Under tensor parallelism |
/// |---|---|---|---|
/// | [`expand`](Self::expand) | whole | split | a column-parallel linear |
/// | [`contract`](Self::contract) | split | whole | a row-parallel linear |
/// | [`forward`](Self::forward) | whole | whole | replicated, unless one of its axes is cut |
///
/// # Example
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let mlp = Axis::new("mlp", 64);
/// let linear = nn::LinearConfig::new(Init::Normal(0.02));
/// let up_proj = linear.init(&scope.at("up_proj"), embed, mlp);
/// let down_proj = linear.init(&scope.at("down_proj"), mlp, embed);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let hidden = up_proj.expand(x, ctx)?;
/// let y = down_proj.contract(nn::gelu(hidden, ctx)?, ctx)?;
/// assert_eq!(y.dims(), [2, 4, 16]);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
#[doc(
    alias = "ColumnParallelLinear",
    alias = "RowParallelLinear",
    alias = "Dense"
)]
pub struct Linear {
    weight: Param,
    bias: Option<Param>,
    input: Axis,
    output: Axis,
    input_first: bool,
}

impl Linear {
    /// Applies the layer to a whole tensor, and returns a whole tensor.
    ///
    /// # Shapes
    /// `[batch, seq, input]` to `[batch, seq, output]`.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        if ctx.is_cut(self.input) {
            let x = Split::from_whole(x, self.input, ctx)?;
            return self.contract(x, ctx);
        }
        if ctx.is_cut(self.output) {
            return self.expand(x, ctx)?.into_whole(ctx);
        }

        ops::check_features(ctx, &x, self.input)?;
        let x = LinearInput::new(ctx, x);
        self.matmul_and_bias(&x, ctx.placement(), DType::F32, ctx)
    }

    /// Applies the layer as a column-parallel linear: each rank computes its shard of the output.
    ///
    /// # Shapes
    /// `[batch, seq, input]` to a value along `output`.
    #[doc(alias = "column_parallel", alias = "column-parallel")]
    pub fn expand(&self, x: Tensor<3>, ctx: &Context) -> Result<Split> {
        let [y] = Self::expand_all([self], x, ctx)?;
        Ok(y)
    }

    /// [`Linear::expand`] for several layers on one input. Prefer this to separate calls: under
    /// tensor parallelism the layers then share one collective.
    #[doc(alias = "column_parallel", alias = "column-parallel")]
    pub fn expand_all<const N: usize>(
        layers: [&Self; N],
        x: Tensor<3>,
        ctx: &Context,
    ) -> Result<[Split; N]> {
        for layer in layers {
            check_whole_input(ctx, &x, &layer.weight, layer.input)?;
        }

        let x = exchange::enter_parallel_region(ctx, x)?;
        let x = LinearInput::new(ctx, x);
        let dtype = ctx.kernels().compute_dtype();
        ops::try_map(layers, |layer| {
            Ok(Split {
                tensor: layer.matmul_and_bias(&x, GradientPlacement::Partial, dtype, ctx)?,
                axis: layer.output,
            })
        })
    }

    /// Applies the layer as a row-parallel linear: each rank multiplies its shard of the input, and
    /// the ranks add up their products.
    ///
    /// # Shapes
    /// A value along `input` to `[batch, seq, output]`.
    #[doc(alias = "row_parallel", alias = "row-parallel")]
    pub fn contract(&self, x: Split, ctx: &Context) -> Result<Tensor<3>> {
        x.check_axis(self.input, ctx)?;
        if ctx.is_cut(self.output) {
            return self.forward(x.into_whole(ctx)?, ctx);
        }

        let shard = x.share(ctx).once(x.tensor);
        let shard = LinearInput::new(ctx, shard);
        let partial = shard.matmul(ctx, self.weight(GradientPlacement::Partial), DType::F32)?;
        let y = exchange::leave_parallel_region(ctx, partial)?;

        // The bias comes after the reduction, which would otherwise add it once for each rank.
        add_bias(ctx, y, self.bias.as_ref(), ctx.placement())
    }

    fn weight(&self, placement: GradientPlacement) -> Weight<'_> {
        Weight {
            param: &self.weight,
            input_first: self.input_first,
            placement,
            groups: None,
        }
    }

    fn matmul_and_bias(
        &self,
        x: &LinearInput,
        placement: GradientPlacement,
        output_dtype: DType,
        ctx: &Context,
    ) -> Result<Tensor<3>> {
        let y = x.matmul(ctx, self.weight(placement), output_dtype)?;
        add_bias(ctx, y, self.bias.as_ref(), placement)
    }
}

/// Checks that `x` can be the input of a column-parallel product with `weight`.
pub(super) fn check_whole_input(
    ctx: &Context,
    x: &Tensor<3>,
    weight: &Param,
    input: Axis,
) -> Result<()> {
    if ctx.is_cut(input) {
        let path = weight.path();
        return Err(ctx.model_error(format!(
            "`{path}` expands from {input}, which the layout cuts; use `contract`"
        )));
    }
    ops::check_features(ctx, x, input)
}
