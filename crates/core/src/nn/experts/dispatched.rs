//! Tokens at their experts.
//!
//! For tensor parallelism an expert is an MLP like any other: the tokens enter the parallel region
//! before they are dispatched, and leave it after they are combined.

use burn::Tensor;

use super::linear::{ExpertLinear, Experts};
use super::routing::{Routing, check_shape};
use crate::ops::dispatch::Routes;
use crate::ops::expert_bias::add_expert_bias;
use crate::ops::linear::{LinearInput, Weight};
use crate::ops::{self, exchange};
use crate::pass::GradientPlacement;
use crate::{Context, Result, Split};

/// The tokens that this rank's experts work on, from [`Routing::dispatch`].
///
/// Between its two methods a value is a [`Split`] with a row for each choice of each token, in no
/// useful order. Activations and [`Split::map`] work on it; layers that need positions do not.
///
/// # Example
/// Experts with a GELU:
///
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let mlp = Axis::new("mlp", 32);
/// let experts = nn::Experts::new(scope, 8, 2);
/// let router = nn::RouterConfig::softmax(Init::Normal(0.02)).init(&scope.at("gate"), embed, experts);
/// let linear = nn::LinearConfig::new(Init::Normal(0.02));
/// let up = linear.init_experts(&scope.at("experts"), "up", experts, embed, mlp);
/// let down = linear.init_experts(&scope.at("experts"), "down", experts, mlp, embed);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let tokens = router.forward(x.clone(), ctx)?.dispatch(x, ctx)?;
/// let [hidden] = tokens.expand_all([&up], ctx)?;
/// let y = tokens.contract(&down, nn::gelu(hidden, ctx)?, ctx)?;
/// assert_eq!(y.dims(), [2, 4, 16]);
/// # Ok(()) }}).unwrap();
/// ```
pub struct Dispatched {
    experts: Experts,
    routes: Routes,
    /// `[1, rows, width]`.
    rows: LinearInput,
    width: usize,
    /// `[batch, seq, per_token]`, within the parallel region.
    weights: Tensor<3>,
}

impl Routing {
    /// Takes each token of `x` to its experts, and logs the experts' load.
    ///
    /// # Shapes
    /// `x` is `[batch, seq, any]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` does not have the axes `batch` and `seq`.
    #[doc(alias = "permute", alias = "all_to_all")]
    pub fn dispatch(&self, x: Tensor<3>, ctx: &Context) -> Result<Dispatched> {
        let width = x.dims()[2];
        check_shape(ctx, "the tokens to dispatch", x.dims(), width)?;
        if ctx.has_global_batch() {
            ctx.add_expert_load(&self.local_load(ctx));
        }

        let routes = Routes::new(
            ctx,
            &self.choices,
            self.experts.per_token(),
            self.experts.count(),
        )?;
        let x = exchange::enter_parallel_region(ctx, x)?;
        let rows = routes.dispatch(ctx, x)?;
        Ok(Dispatched {
            experts: self.experts,
            routes,
            rows: LinearInput::new(ctx, rows),
            width,
            weights: exchange::enter_parallel_region(ctx, self.weights())?,
        })
    }
}

impl Dispatched {
    /// Applies each of `layers` to the tokens, each token with its own expert's weights.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if a layer was declared for other [`Experts`], or if
    /// its input axis does not have the tokens' width or is cut by the layout.
    #[doc(alias = "grouped_gemm")]
    pub fn expand_all<const N: usize>(
        &self,
        layers: [&ExpertLinear; N],
        ctx: &Context,
    ) -> Result<[Split; N]> {
        ops::try_map(layers, |layer| {
            if ctx.is_cut(layer.input) || layer.input.values() != self.width {
                return Err(ctx.model_error(format!(
                    "`{}` expands from {}; that must be an axis of {} values which the layout does not cut",
                    layer.weight.path(), layer.input, self.width
                )));
            }
            Ok(Split {
                tensor: self.apply(&self.rows, layer, 1.0, ctx)?,
                axis: layer.output,
            })
        })
    }

    /// Applies `layer` to `hidden`, and gives each token the weighted sum of its experts' results.
    ///
    /// # Shapes
    /// A value along the layer's input to `[batch, seq, output]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `hidden` is not a value of these tokens along the
    /// layer's input, if the layer was declared for other [`Experts`], or if the layout cuts its
    /// output axis.
    #[doc(alias = "combine", alias = "unpermute")]
    pub fn contract(
        &self,
        layer: &ExpertLinear,
        hidden: Split,
        ctx: &Context,
    ) -> Result<Tensor<3>> {
        let path = layer.weight.path();
        hidden.check_axis(layer.input, ctx)?;
        if hidden.tensor.dims()[..2] != [1, self.routes.groups.end() + 1] {
            return Err(ctx.model_error(format!(
                "`{path}` was given a value that is not of these tokens; take it from `expand_all`"
            )));
        }
        if ctx.is_cut(layer.output) {
            return Err(ctx.model_error(format!(
                "`{path}` contracts to {}, which the layout cuts; give it an axis of its own",
                layer.output
            )));
        }

        let shard = LinearInput::new(ctx, hidden.share(ctx).once(hidden.tensor));
        // The ranks' results are added up, so only the first rank adds the bias.
        let bias_share = f32::from(ctx.runtime().tp_group().rank == 0);
        let rows = self.apply(&shard, layer, bias_share, ctx)?; // [1, rows, output]
        let partial = self.routes.combine(ctx, rows, self.weights.clone())?;
        exchange::leave_parallel_region(ctx, partial)
    }

    fn apply(
        &self,
        x: &LinearInput,
        layer: &ExpertLinear,
        bias_share: f32,
        ctx: &Context,
    ) -> Result<Tensor<3>> {
        if layer.experts != self.experts {
            return Err(ctx.model_error(format!(
                "`{}` was declared for {:?}, and the routing is for {:?}; use one `Experts` for both",
                layer.weight.path(), layer.experts, self.experts
            )));
        }
        let weight = Weight {
            param: &layer.weight,
            input_first: layer.input_first,
            placement: GradientPlacement::Partial,
            groups: Some(&self.routes.groups),
        };
        let rows = x.matmul(ctx, weight, ctx.kernels().compute_dtype())?;
        match &layer.bias {
            Some(bias) => add_expert_bias(ctx, rows, bias, &self.routes.groups, bias_share),
            None => Ok(rows),
        }
    }
}
