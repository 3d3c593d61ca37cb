//! `ashloom eval`.

use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, DataFlags, LayoutFlags};
use super::output::{json_line, print_once};
use crate::parallel::Job;
use crate::train::{Evaluation, Registry, Result, RunConfig, evaluate_against};

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

Example:
  ashloom eval runs/first --data held-out.txt --seq-len 64 --json"))]
pub(super) struct Eval {
    /// The model to score
    model: String,
    #[command(flatten)]
    data: DataFlags,
    /// Print {"loss", "perplexity", "tokens"} as JSON; for pairs of answers also {"accuracy", "margin", ...}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    common: CommonFlags,
}

impl Eval {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        let job = Job::current()?;
        let mut config = RunConfig::default();
        self.data.apply(&mut config)?;
        self.layout.apply(&mut config)?;
        self.common.apply(&mut config)?;
        self.layout.check_against(job, &config)?;

        let read = || {
            let source = self.common.base.applied_to(registry).resolve(&self.model)?;
            let frozen = match (config.frozen_model_name(), source.stated_reference()) {
                (Some(name), _) => Some(registry.resolve(name)?),
                // The run's reference may be gone, which matters only on pairs of answers.
                (None, Some(name)) => registry.resolve(name).ok(),
                (None, None) => None,
            };
            evaluate_against(&source, frozen.as_ref(), &config)
        };
        // The processes of a job could not agree on starting again.
        let scores = if job.processes() == 1 {
            registry.rereading(&self.model, read)?
        } else {
            read()?
        };
        if self.json {
            return print_once(&json_line(&scores));
        }
        if let Some(found) = scores.preferences {
            return print_once(&format!(
                "loss {:.4}  accuracy {:.3}  margin {:.4}  chosen_reward {:.4}  rejected_reward {:.4}  pairs {}\n",
                scores.loss,
                found.accuracy,
                found.margin,
                found.chosen_reward,
                found.rejected_reward,
                found.pairs
            ));
        }
        let Evaluation {
            loss,
            perplexity,
            tokens,
            ..
        } = scores;
        print_once(&format!(
            "loss {loss:.4}  perplexity {perplexity:.3}  tokens {tokens}\n"
        ))
    }
}
