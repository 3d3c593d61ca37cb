//! Three ways to keep a router healthy: the balance loss, the z-loss and a balancing bias.
//!
//! Both losses are taken for each layer and each sequence alone, and then averaged. A loss over all
//! tokens that happen to be on a rank would change with the layout and the micro-batch size.

use burn::Tensor;

use super::linear::Experts;
use super::routing::{Routing, check_shape};
use crate::ops::custom::Op;
use crate::ops::param::ParamHandle;
use crate::param::Role;
use crate::pass::TokenGroup;
use crate::{Context, Init, Param, Per, Result, Scope, host};

impl Routing {
    /// Adds `weight` times the load-balancing loss of the Switch Transformer, and logs it as
    /// `balance_loss`.
    ///
    /// ```text
    /// loss = experts * Σₑ (choicesₑ / tokens) * (Σ probabilitiesₑ / tokens)
    /// ```
    ///
    /// This is taken over the tokens of each sequence, and averaged over the sequences and over the
    /// blocks that have experts. Even routing gives `per_token`. The tokens after a sequence's last
    /// target are padding, and are left out.
    ///
    /// # Shapes
    /// `probabilities` is `[batch, seq, experts]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `probabilities` has another shape.
    #[doc(alias = "aux_loss", alias = "load_balancing_loss")]
    pub fn add_balance_loss(
        &self,
        probabilities: Tensor<3>,
        weight: f32,
        ctx: &Context,
    ) -> Result<()> {
        let experts = self.experts.count();
        check_shape(
            ctx,
            "the experts' probabilities",
            probabilities.dims(),
            experts,
        )?;
        if !ctx.has_global_batch() {
            return Ok(());
        }

        // The counts are over whole sequences. The probabilities enter linearly, so each rank adds its own.
        let own_counts = self.counts_by_sequence(ctx.context_positions(), ctx);
        let mut counts = vec![0.0; own_counts.len()];
        for of_rank in ctx
            .runtime()
            .all_gather_counts(TokenGroup::Context, own_counts)?
        {
            for (total, count) in counts.iter_mut().zip(of_rank) {
                *total += count as f32;
            }
        }
        let counts =
            host::send_to(host::flat(counts), ctx.device()).reshape([-1, 1, experts as i32]);

        // One share gives the mean over the tokens, and the other turns counts into fractions.
        let share = token_shares(ctx); // [batch, seq, 1]
        let per_token = (probabilities * counts).sum_dim(2) * share.square() * experts as f32;
        add_averaged(ctx, "balance_loss", per_token, weight);
        Ok(())
    }

    /// Adds `weight` times the router z-loss of ST-MoE, and logs it as `router_z_loss`. It is the
    /// mean of `logsumexp(logits)²`, averaged as the balance loss is, and keeps the logits small.
    ///
    /// # Shapes
    /// `logits` is `[batch, seq, experts]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `logits` has another shape.
    pub fn add_z_loss(&self, logits: Tensor<3>, weight: f32, ctx: &Context) -> Result<()> {
        check_shape(
            ctx,
            "a router's logits",
            logits.dims(),
            self.experts.count(),
        )?;
        if ctx.has_global_batch() {
            let max = logits.clone().inner().max_dim(2); // [batch, seq, 1]
            let log_sum_exp = (logits - max.clone()).exp().sum_dim(2).log() + max;
            add_averaged(
                ctx,
                "router_z_loss",
                log_sum_exp.square() * token_shares(ctx),
                weight,
            );
        }
        Ok(())
    }
}

/// One over the length of each token's sequence, and zero for padding, `[batch, seq, 1]`.
fn token_shares(ctx: &Context) -> Tensor<3> {
    let local = ctx.local_positions();
    let shares = ctx.float_input(format!("token shares in {local:?}"), move |inputs| {
        let mut shares = Vec::new();
        for sample in inputs.batch.samples() {
            let len = sample.len_without_padding();
            let share = |position| {
                if position < len {
                    1.0 / len as f32
                } else {
                    0.0
                }
            };
            shares.extend(local.clone().map(share));
        }
        shares
    });
    let [batch, seq] = ctx.token_shape();
    shares.reshape([batch, seq, 1])
}

/// Adds a loss whose values for a sequence's tokens add up to that sequence's loss in this block.
fn add_averaged(ctx: &Context, name: &str, per_token: Tensor<3>, weight: f32) {
    let mut sum = host::total(per_token) / ctx.part.sparse_parts.max(1) as f32;
    if weight == 0.0 {
        // The term is only logged, so it needs no backward pass.
        sum = sum.inner();
    }
    ctx.add_loss(name, sum, Per::Sequence, weight);
}

/// DeepSeek-V3's way to balance experts without a loss: a bias that takes part in choosing the
/// experts, but not in weighting them.
///
/// ```text
/// biasₑ += rate * sign(mean load − loadₑ)
/// ```
///
/// The load is counted over the global batch, and the bias moves once in each step. It is a
/// parameter, so it is saved and can be frozen, but it takes no optimizer and is no part of the
/// gradient norm.
///
/// # Example
/// In a router of your own.
/// [`RouterConfig::with_balancing_bias`](super::RouterConfig::with_balancing_bias) does the same
/// for the usual router.
///
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # use burn::tensor::activation::sigmoid;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let experts = nn::Experts::new(scope, 8, 2);
/// let gate = nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at("gate"), embed, experts.axis());
/// let bias = nn::BalancingBias::new(&scope.at("gate"), "e_score_correction_bias", experts, 0.001);
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let scores = sigmoid(gate.forward(x, ctx)?); // [batch, seq, experts]
/// let chosen = experts.top_k(scores.clone().inner() + bias.value(ctx)?, ctx)?;
/// let weights = scores.gather(2, chosen.clone());
/// let routing = bias.observe(nn::Routing::new(experts, chosen, weights, ctx)?, ctx);
/// assert_eq!(routing.weights().dims(), [2, 4, 2]);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "e_score_correction_bias", alias = "expert_bias")]
pub struct BalancingBias {
    bias: Param,
}

impl BalancingBias {
    /// Declares the parameter `name`, which starts as zeros. DeepSeek-V3's `rate` is 0.001.
    pub fn new(scope: &Scope, name: &str, experts: Experts, rate: f32) -> Self {
        if !(rate >= 0.0 && rate.is_finite()) {
            scope.refuse(format!(
                "a balancing bias cannot move by {rate}; give a small positive rate, such as 0.001"
            ));
        }
        let role = Role::BalancingBias { rate };
        Self {
            bias: scope.declare_as(role, name, &[experts.axis()], Init::Constant(0.0), None),
        }
    }

    /// The bias, `[1, 1, experts]`, to add to the scores that choose. It has no gradient.
    pub fn value(&self, ctx: &Context) -> Result<Tensor<3>> {
        Ok(ctx.param_values(&self.bias)?.unsqueeze())
    }

    /// Counts the choices of `routing` towards the bias's next move. Use the routing that this returns.
    pub fn observe(&self, mut routing: Routing, ctx: &Context) -> Routing {
        // The excess load travels as the bias's gradient. So it is summed over all micro-batches and
        // ranks, and only once under recomputation. Whole numbers keep that sum exact.
        let load = routing.local_load(ctx);
        let total: usize = load.iter().sum();
        let excess = load
            .iter()
            .map(|&tokens| (tokens * load.len()) as f32 - total as f32);
        let excess = host::flat(excess.collect());

        let handle = ParamHandle::new(ctx, &self.bias, ctx.placement());
        let device = ctx.device();
        let (op, [weights]) = Op::begin_with_params(ctx, [routing.weights], handle.is_trained());
        routing.weights = op.finish(weights, move |grad_weights| {
            handle.add(host::send_to(excess, device))?;
            Ok([Some(grad_weights)])
        });
        routing
    }
}
