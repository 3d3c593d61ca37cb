//! `ashloom eval`.

use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, DataFlags, LayoutFlags};
use super::output::{json_line, print_once};
use crate::parallel::Job;
use crate::train::{Evaluation, Registry, Result, RunConfig, evaluate};

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

Example:
  ashloom eval runs/first --data held-out.txt --seq-len 64 --json"))]
pub(super) struct Eval {
    /// The model to score
    model: String,
    #[command(flatten)]
    data: DataFlags,
    /// Print {"loss", "perplexity", "tokens"} as JSON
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

        let read = || evaluate(&registry.resolve(&self.model)?, &config);
        // The processes of a job could not agree on starting again.
        let scores = if job.processes() == 1 {
            registry.rereading(&self.model, read)?
        } else {
            read()?
        };
        if self.json {
            return print_once(&json_line(&scores));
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
