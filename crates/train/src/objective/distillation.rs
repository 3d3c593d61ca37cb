//! Knowledge distillation, as in Hinton, Vinyals and Dean (2015).

use ashloom_core::{Context, Logits, Loss, Objective, Per, Result};

use crate::config::check::{at_most_one, positive};

/// Teaches a model the frozen model's distribution over each next token.
///
/// ```text
/// loss = (1 − hard_weight) · T² · KL(teacher / T ‖ student / T) + hard_weight · cross-entropy
/// ```
///
/// The factor `T²` keeps the gradient's size from depending on the temperature. The two parts are logged as
/// `distill/kl` and `distill/hard_loss`, without their factors.
///
/// # Example
/// ```no_run
/// # use ashloom_train::{ModelSource, RunConfig, Trainer, objective::Distillation};
/// # fn example(student: ModelSource, teacher: ModelSource, config: RunConfig) -> ashloom_train::Result<()> {
/// Trainer::new(student, config)
///     .objective(Distillation::new(2.0, 0.1)?)
///     .frozen_model(teacher)
///     .run()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Distillation {
    temperature: f32,
    hard_weight: f32,
}

impl Distillation {
    /// The loss above, with `temperature` as `T`.
    ///
    /// # Errors
    /// [`Error::Input`](crate::Error::Input) unless `temperature` is positive and `hard_weight` is from 0 to 1.
    pub fn new(temperature: f32, hard_weight: f32) -> crate::Result<Self> {
        positive("the temperature", temperature.into())?;
        at_most_one("the weight of the hard loss", hard_weight.into())?;
        Ok(Self {
            temperature,
            hard_weight,
        })
    }
}

impl Objective for Distillation {
    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Loss> {
        let log = |name: &str, per_token: &burn::Tensor<2>| {
            let sum = (per_token.clone().inner() * ctx.target_mask()).sum();
            ctx.add_loss(name, sum, Per::Target, 0.0);
        };

        let divergence =
            logits
                .clone()
                .kl_divergence(ctx.frozen_logits()?, self.temperature, ctx)?; // [batch, seq]
        log("distill/kl", &divergence);
        let mut loss = divergence * ((1.0 - self.hard_weight) * self.temperature.powi(2));

        if self.hard_weight > 0.0 {
            let hard_loss = logits.cross_entropy(ctx)?.loss; // [batch, seq]
            log("distill/hard_loss", &hard_loss);
            loss = loss + hard_loss * self.hard_weight;
        }
        Ok(Loss::PerToken(loss))
    }

    fn needs_frozen_model(&self) -> bool {
        true
    }
}
