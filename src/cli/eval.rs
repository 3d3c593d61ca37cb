//! `ashloom eval`.

use std::path::PathBuf;

use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, DataFlags, LayoutFlags};
use super::output::{json_line, print_once};
use crate::parallel::Job;
use crate::train::config::MixtureSource;
use crate::train::{Registry, Result, RunConfig, evaluate_in_detail};

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

Examples:
  ashloom eval runs/first --data held-out.txt --seq-len 64 --json
  ashloom eval runs/first --data history.jsonl physics.jsonl --per-source --examples scores.jsonl"))]
pub(super) struct Eval {
    /// The model to score
    model: String,
    #[command(flatten)]
    data: DataFlags,
    /// Also score each path of --data on its own
    #[arg(long)]
    per_source: bool,
    /// Write each example's score to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    examples: Option<PathBuf>,
    /// Print {"loss", "perplexity", "tokens", ...} as JSON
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
        if self.per_source {
            split_into_sources(&mut config);
        }

        let read = || {
            let source = self.common.base.applied_to(registry).resolve(&self.model)?;
            let frozen = match (config.frozen_model_name(), source.stated_reference()) {
                (Some(name), _) => Some(registry.resolve(name)?),
                // The run's reference may be gone, which matters only on pairs of answers.
                (None, Some(name)) => registry.resolve(name).ok(),
                (None, None) => None,
            };
            evaluate_in_detail(&source, frozen.as_ref(), &config, self.examples.as_deref())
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
        print_once(&scores.to_string())
    }
}

/// Makes each of `data.paths` a source, named by its path.
fn split_into_sources(config: &mut RunConfig) {
    for path in std::mem::take(&mut config.data.paths) {
        let name = path.display().to_string();
        config
            .data
            .source
            .push(MixtureSource::new(&name, [path], 1.0));
    }
}
