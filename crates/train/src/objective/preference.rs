//! Direct preference optimization, as in Rafailov et al. (2023), and what its relatives share with it.

use ashloom_core::{Context, Error, Logits, Loss, Objective, Result};
use burn::Tensor;
use burn::tensor::activation::log_sigmoid;

use crate::config::check::positive;
use crate::data::IS_REJECTED;

/// The names of DPO's metrics, which are TRL's.
pub(crate) mod metric {
    pub(crate) const CHOSEN_REWARD: &str = "rewards/chosen";
    pub(crate) const REJECTED_REWARD: &str = "rewards/rejected";
    pub(crate) const MARGIN: &str = "rewards/margins";
    pub(crate) const ACCURACY: &str = "rewards/accuracies";
}

/// What a model makes of the two answers of each [pair](crate::data::preference_pair). Each tensor is `[batch]`.
///
/// # Example
/// SimPO, which compares the mean log-probabilities and needs no frozen model:
///
/// ```
/// # use ashloom_core::{Context, Logits, Loss, Objective, Result};
/// # use ashloom_train::objective::Answers;
/// # use burn::tensor::activation::log_sigmoid;
/// struct SimPo {
///     beta: f32,
///     gamma: f32,
/// }
///
/// impl Objective for SimPo {
///     fn loss(&self, logits: Logits, ctx: &Context) -> Result<Loss> {
///         let answers = Answers::of(logits, ctx)?;
///         let chosen = answers.chosen / answers.chosen_len;
///         let rejected = answers.rejected / answers.rejected_len;
///         let margin = (chosen - rejected) * self.beta - self.gamma;
///         Ok(Loss::PerSequence(log_sigmoid(margin).neg()))
///     }
/// }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answers {
    /// The log-probability of the chosen answer, summed over its tokens.
    pub chosen: Tensor<1>,
    /// That of the rejected answer.
    pub rejected: Tensor<1>,
    /// The number of tokens in the chosen answer, at least 1.
    pub chosen_len: Tensor<1>,
    /// That in the rejected answer.
    pub rejected_len: Tensor<1>,
}

impl Answers {
    /// Scores the micro-batch's pairs by `logits`.
    ///
    /// # Errors
    /// [`Error::Data`] if the samples are not pairs of answers.
    pub fn of(logits: Logits, ctx: &Context) -> Result<Self> {
        let Some(is_rejected) = ctx.field(IS_REJECTED) else {
            return Err(Error::Data(
                "the loss needs pairs of answers; train on records with `chosen` and `rejected`"
                    .into(),
            ));
        };
        let is_answer = ctx.target_mask().unsqueeze_dim::<3>(2); // [batch, seq, 1]
        let in_answers = Tensor::cat(vec![1.0 - is_rejected.clone(), is_rejected], 2) * is_answer; // [batch, seq, 2]

        let log_probs = logits.cross_entropy(ctx)?.loss.neg().unsqueeze_dim::<3>(2); // [batch, seq, 1]
        let sums = ctx.sum_over_sequence(log_probs * in_answers.clone())?; // [batch, 2]
        let lens = ctx.sum_over_sequence(in_answers)?.clamp_min(1.0); // [batch, 2]

        let column = |x: &Tensor<2>, index: usize| x.clone().narrow(1, index, 1).flatten(0, 1);
        Ok(Self {
            chosen: column(&sums, 0),
            rejected: column(&sums, 1),
            chosen_len: column(&lens, 0),
            rejected_len: column(&lens, 1),
        })
    }
}

/// Makes the model prefer each chosen answer to the rejected one, by more than the frozen model does.
///
/// ```text
/// reward = beta · (log p(answer) − log p_frozen(answer))
/// loss   = −log sigmoid(reward of chosen − reward of rejected)
/// ```
///
/// As in TRL, dropout is off.
///
/// # Example
/// ```no_run
/// # use ashloom_train::{ModelSource, RunConfig, Trainer, objective::Dpo};
/// # fn example(source: ModelSource, mut config: RunConfig) -> ashloom_train::Result<()> {
/// config.data.paths = vec!["pairs.jsonl".into()];
/// Trainer::new(source, config).objective(Dpo::new(0.1)?).run()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
#[doc(alias = "DPOTrainer")]
pub struct Dpo {
    beta: f32,
}

impl Dpo {
    /// A larger `beta` keeps the model closer to the reference. The usual value is 0.1.
    ///
    /// # Errors
    /// [`Error::Input`](crate::Error::Input) unless `beta` is positive.
    pub fn new(beta: f32) -> crate::Result<Self> {
        positive("DPO's beta", beta.into())?;
        Ok(Self { beta })
    }
}

impl Objective for Dpo {
    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Loss> {
        let frozen = Answers::of(ctx.frozen_logits()?, ctx)?;
        let own = Answers::of(logits, ctx)?;
        let chosen_reward = (own.chosen.clone() - frozen.chosen) * self.beta;
        let rejected_reward = (own.rejected.clone() - frozen.rejected) * self.beta;
        let margin = chosen_reward.clone() - rejected_reward.clone();

        ctx.add_sequence_metric(metric::CHOSEN_REWARD, chosen_reward);
        ctx.add_sequence_metric(metric::REJECTED_REWARD, rejected_reward);
        ctx.add_sequence_metric(metric::MARGIN, margin.clone());
        ctx.add_sequence_metric(
            metric::ACCURACY,
            margin.clone().inner().greater_elem(0.0).float(),
        );
        ctx.add_sequence_metric("logps/chosen", own.chosen);
        ctx.add_sequence_metric("logps/rejected", own.rejected);
        Ok(Loss::PerSequence(log_sigmoid(margin).neg()))
    }

    fn needs_frozen_model(&self) -> bool {
        true
    }

    fn allows_dropout(&self) -> bool {
        false
    }
}
