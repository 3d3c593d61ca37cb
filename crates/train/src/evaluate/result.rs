//! What an evaluation gives.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::text::escape_controls;

/// A model's score on some data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss per target, in nats. On pairs of answers it is DPO's, per pair.
    pub loss: f64,
    /// `e` to the power of the loss.
    pub perplexity: f64,
    /// The number of targets.
    pub tokens: u64,
    /// The targets' loss in bits, over the bytes of their text. Unlike the loss, it can be compared between tokenizers.
    /// It is given for text that the model's own loss scores, if the model has a tokenizer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bits_per_byte: Option<f64>,
    /// On multiple-choice records, how often the model picks the right choice. The loss is then that of the right choices.
    #[serde(flatten)]
    pub choices: Option<Choices>,
    /// On pairs of answers, how the model's preferences have moved from its reference's.
    #[serde(flatten)]
    pub preferences: Option<Preferences>,
}

/// DPO's metrics, each a mean over the pairs. An answer's reward is `dpo.beta` times how much the model has raised
/// its log-probability above the reference's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Preferences {
    /// The number of pairs.
    pub pairs: u64,
    /// The share of pairs whose chosen answer has the higher reward.
    pub accuracy: f64,
    /// The chosen answer's reward less the rejected one's.
    pub margin: f64,
    /// The chosen answer's reward.
    pub chosen_reward: f64,
    /// The rejected answer's reward.
    pub rejected_reward: f64,
}

/// The metrics of lm-evaluation-harness on multiple-choice records.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Choices {
    /// The number of records.
    pub questions: u64,
    /// The share of them whose right choice has the highest log-probability.
    #[doc(alias = "acc")]
    pub accuracy: f64,
    /// The same, with each log-probability divided by the choice's length in characters.
    #[doc(alias = "acc_norm")]
    pub accuracy_norm: f64,
}

/// A model's score on all the data, and on each source that has a name.
#[derive(Clone, Debug, Serialize)]
pub struct Scores {
    /// On all the data.
    #[serde(flatten)]
    pub total: Evaluation,
    /// By name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sources: BTreeMap<String, Evaluation>,
}

impl Evaluation {
    pub(super) fn of_loss(loss: f64, tokens: u64) -> Self {
        Self {
            loss,
            perplexity: loss.exp(),
            tokens,
            bits_per_byte: None,
            choices: None,
            preferences: None,
        }
    }
}

impl fmt::Display for Evaluation {
    /// One line.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(found) = self.choices {
            return write!(
                f,
                "accuracy {:.4}  accuracy_norm {:.4}  questions {}",
                found.accuracy, found.accuracy_norm, found.questions
            );
        }
        write!(f, "loss {:.4}", self.loss)?;
        if let Some(found) = self.preferences {
            return write!(
                f,
                "  accuracy {:.3}  margin {:.4}  chosen_reward {:.4}  rejected_reward {:.4}  pairs {}",
                found.accuracy,
                found.margin,
                found.chosen_reward,
                found.rejected_reward,
                found.pairs
            );
        }
        write!(
            f,
            "  perplexity {:.3}  tokens {}",
            self.perplexity, self.tokens
        )?;
        match self.bits_per_byte {
            Some(bits) => write!(f, "  bits_per_byte {bits:.4}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Scores {
    /// A line for all the data, and then one for each source.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.total)?;
        for (name, evaluation) in &self.sources {
            writeln!(f, "{evaluation}  {}", escape_controls(name))?;
        }
        Ok(())
    }
}
