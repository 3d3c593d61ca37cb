//! The usual top-k routers. They are plain tensor code, and a model to follow for one of your own.

use burn::Tensor;
use burn::tensor::Int;
use burn::tensor::activation::{sigmoid, softmax};

use super::balance::BalancingBias;
use super::linear::Experts;
use super::routing::Routing;
use crate::nn::linear::{Linear, LinearConfig};
use crate::{Axis, Context, Init, Result, Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scoring {
    Softmax,
    Sigmoid,
}

/// How a [`Router`] scores the experts, and how it is kept balanced.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RouterConfig {
    linear: LinearConfig,
    scoring: Scoring,
    is_normalized: bool,
    scale: f32,
    balance_loss: f32,
    z_loss: f32,
    bias_rate: Option<f32>,
    groups: Option<Groups>,
}

/// Equal runs of experts, of which a token may use only some.
#[derive(Clone, Copy, Debug)]
struct Groups {
    count: usize,
    per_token: usize,
}

impl RouterConfig {
    /// Scores by a softmax over all experts, as in Mixtral, Qwen3-MoE and OLMoE. `init` draws the
    /// router's weight.
    pub fn softmax(init: Init) -> Self {
        Self {
            linear: LinearConfig {
                takes_adapter: false,
                ..LinearConfig::new(init)
            },
            scoring: Scoring::Softmax,
            is_normalized: false,
            scale: 1.0,
            balance_loss: 0.0,
            z_loss: 0.0,
            bias_rate: None,
            groups: None,
        }
    }

    /// Scores each expert by a sigmoid, as in DeepSeek-V3.
    pub fn sigmoid(init: Init) -> Self {
        Self {
            scoring: Scoring::Sigmoid,
            ..Self::softmax(init)
        }
    }

    /// Whether the logits have a learned `bias`, as in gpt-oss.
    pub fn with_bias(self, bias: bool) -> Self {
        Self {
            linear: self.linear.with_bias(bias),
            ..self
        }
    }

    /// Whether the weights of a token's chosen experts are scaled to add up to 1.
    #[doc(alias = "norm_topk_prob")]
    pub fn with_normalization(self, is_normalized: bool) -> Self {
        Self {
            is_normalized,
            ..self
        }
    }

    /// Multiplies the weights, after any normalization.
    #[doc(alias = "routed_scaling_factor")]
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The weight of the [balance loss](Routing::add_balance_loss), which is logged even at 0.
    #[doc(alias = "router_aux_loss_coef")]
    pub fn with_balance_loss(self, balance_loss: f32) -> Self {
        Self {
            balance_loss,
            ..self
        }
    }

    /// The weight of the [z-loss](Routing::add_z_loss).
    pub fn with_z_loss(self, z_loss: f32) -> Self {
        Self { z_loss, ..self }
    }

    /// Adds a [`BalancingBias`] that moves by `rate`.
    pub fn with_balancing_bias(self, rate: f32) -> Self {
        Self {
            bias_rate: Some(rate),
            ..self
        }
    }

    /// Divides the experts into `count` equal groups, and lets a token choose only within its best
    /// `per_token` groups, as DeepSeek-V3 does. A group counts by the sum of its two highest scores.
    #[doc(alias = "n_group", alias = "topk_group")]
    pub fn with_groups(self, count: usize, per_token: usize) -> Self {
        Self {
            groups: Some(Groups { count, per_token }),
            ..self
        }
    }

    /// Declares `weight`, as `[experts, embed]`, and any balancing bias as `e_score_correction_bias`.
    pub fn init(&self, scope: &Scope, embed: Axis, experts: Experts) -> Router {
        for weight in [self.balance_loss, self.z_loss] {
            if !(weight >= 0.0 && weight.is_finite()) {
                scope.refuse(format!("a router's loss cannot have the weight {weight}; give 0 or a small positive one"));
            }
        }
        if let Some(Groups { count, per_token }) = self.groups {
            let is_possible = (1..=count).contains(&per_token)
                && experts.count().is_multiple_of(count)
                && experts.count() / count * per_token >= experts.per_token();
            if !is_possible {
                scope.refuse(format!(
                    "a token cannot find {} of {} experts in {per_token} of {count} groups; give a number of groups \
                     that divides the experts, and let a token use enough of them",
                    experts.per_token(), experts.count()
                ));
            }
        }
        Router {
            gate: self.linear.init(scope, embed, experts.axis()),
            bias: self
                .bias_rate
                .map(|rate| BalancingBias::new(scope, "e_score_correction_bias", experts, rate)),
            experts,
            config: *self,
        }
    }
}

/// Chooses the experts with each token's highest scores, made by a [`RouterConfig`].
///
/// ```text
/// scores  = softmax(x · weightᵀ), or sigmoid(x · weightᵀ)
/// chosen  = top_k(scores + bias)
/// weights = scores[chosen], perhaps divided by their sum, times scale
/// ```
///
/// [`Dispatched`](super::Dispatched) has an example.
#[derive(Clone, Debug)]
#[doc(alias = "TopKRouter", alias = "gate")]
pub struct Router {
    gate: Linear,
    bias: Option<BalancingBias>,
    experts: Experts,
    config: RouterConfig,
}

impl Router {
    /// Routes each token of `x`, which is `[batch, seq, embed]`, and adds the router's losses.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` has another shape.
    pub fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Routing> {
        let config = &self.config;
        let logits = self.gate.forward(x, ctx)?; // [batch, seq, experts]
        let scores = match config.scoring {
            Scoring::Softmax => softmax(logits.clone(), 2),
            Scoring::Sigmoid => sigmoid(logits.clone()),
        };

        let mut biased_scores = scores.clone().inner();
        if let Some(bias) = &self.bias {
            biased_scores = biased_scores + bias.value(ctx)?;
        }
        if let Some(groups) = config
            .groups
            .filter(|groups| groups.per_token < groups.count)
        {
            biased_scores = groups.keep_the_best(biased_scores, ctx)?;
        }
        let chosen = self.experts.top_k(biased_scores, ctx)?; // [batch, seq, per_token]

        let mut weights = scores.clone().gather(2, chosen.clone()); // [batch, seq, per_token]
        if config.is_normalized {
            weights = normalized(weights);
        }
        if config.scale != 1.0 {
            weights = weights * config.scale;
        }
        let routing = Routing::new(self.experts, chosen, weights, ctx)?;

        let probabilities = match config.scoring {
            Scoring::Softmax => scores,
            Scoring::Sigmoid => normalized(scores),
        };
        routing.add_balance_loss(probabilities, config.balance_loss, ctx)?;
        if config.z_loss > 0.0 {
            routing.add_z_loss(logits, config.z_loss, ctx)?;
        }
        Ok(match &self.bias {
            Some(bias) => bias.observe(routing, ctx),
            None => routing,
        })
    }
}

impl Groups {
    /// `scores`, lowered beyond any choice outside each token's best groups.
    fn keep_the_best(self, scores: Tensor<3>, ctx: &Context) -> Result<Tensor<3>> {
        let shape @ [batch, seq, experts] = scores.dims();
        let tokens = batch * seq;
        let group_size = experts / self.count;
        let top_k = |x: &Tensor<2>, k: usize| -> Result<Tensor<2, Int>> {
            Ok(ctx.kernels().top_k(x.clone(), k)?.reshape([-1, k as i32]))
        };

        let by_group = scores.reshape([tokens * self.count, group_size]);
        let best_two = by_group
            .clone()
            .gather(1, top_k(&by_group, group_size.min(2))?);
        let group_scores = best_two.sum_dim(1).reshape([tokens, self.count]);
        let best_groups = top_k(&group_scores, self.per_token)?
            .float()
            .unsqueeze_dim::<3>(1); // [tokens, 1, per_token]

        // A group's distance from the nearest of the best ones is 0 only if it is one of them.
        let numbers = Tensor::<1, Int>::arange(0..self.count as i64, &ctx.device()).float();
        let distances = (numbers.reshape([1, self.count, 1]) - best_groups)
            .abs()
            .min_dim(2);
        Ok((by_group - distances.reshape([tokens * self.count, 1]) * 1e30).reshape(shape))
    }
}

/// Each token's values divided by their sum. Sigmoids can all round to zero.
fn normalized(x: Tensor<3>) -> Tensor<3> {
    x.clone() / (x.sum_dim(2) + 1e-20)
}
