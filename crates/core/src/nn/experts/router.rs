//! The usual top-k routers. They are plain tensor code, and a model to follow for one of your own.

use burn::Tensor;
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
    init: Init,
    scoring: Scoring,
    is_normalized: bool,
    scale: f32,
    balance_loss: f32,
    z_loss: f32,
    bias_rate: Option<f32>,
}

impl RouterConfig {
    /// Scores by a softmax over all experts, as in Mixtral, Qwen3-MoE and OLMoE. `init` draws the
    /// router's weight.
    pub fn softmax(init: Init) -> Self {
        Self {
            init,
            scoring: Scoring::Softmax,
            is_normalized: false,
            scale: 1.0,
            balance_loss: 0.0,
            z_loss: 0.0,
            bias_rate: None,
        }
    }

    /// Scores each expert by a sigmoid, as in DeepSeek-V3.
    pub fn sigmoid(init: Init) -> Self {
        Self {
            scoring: Scoring::Sigmoid,
            ..Self::softmax(init)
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

    /// Declares `weight`, as `[experts, embed]`, and any bias as `e_score_correction_bias`.
    pub fn init(&self, scope: &Scope, embed: Axis, experts: Experts) -> Router {
        for weight in [self.balance_loss, self.z_loss] {
            if !(weight >= 0.0 && weight.is_finite()) {
                scope.refuse(format!("a router's loss cannot have the weight {weight}; give 0 or a small positive one"));
            }
        }
        Router {
            gate: LinearConfig::new(self.init).init(scope, embed, experts.axis()),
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

/// Each token's values divided by their sum. Sigmoids can all round to zero.
fn normalized(x: Tensor<3>) -> Tensor<3> {
    x.clone() / (x.sum_dim(2) + 1e-20)
}
