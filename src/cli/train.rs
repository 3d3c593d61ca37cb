use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, DataFlags, LayoutFlags, override_with};
use crate::parallel::Job;
use crate::store::Location;
use crate::train::{Error, ModelSource, Registry, Result, RunConfig, Summary, Trainer};

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

The same command again resumes from the newest checkpoint in --out, on any layout.

Example:
  ashloom train --model llama-tiny --data corpus.txt --out runs/first --steps 500 --dp 2"))]
pub(super) struct Train {
    /// The run's configuration; flags override it
    #[arg(value_name = "RUN.toml")]
    file: Option<PathBuf>,
    /// The architecture and first weights of a new run
    #[arg(long, value_name = "MODEL")]
    model: Option<String>,
    /// The run folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Steps in the whole run [default: 1000]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// The peak learning rate [default: 0.001]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    #[command(flatten)]
    data: DataFlags,
    /// Save every N steps, besides every 30 minutes and at the end
    #[arg(long, value_name = "N")]
    save_every: Option<u64>,
    /// Save and exit after this step, the schedule unchanged
    #[arg(long, value_name = "STEP")]
    stop_after: Option<u64>,
    /// Branch or roll back from a checkpoint, with its optimizer state and data position
    #[arg(long, value_name = "CHECKPOINT")]
    resume_from: Option<String>,
    /// Accept a changed schedule, batch, optimizer or data on a resume
    #[arg(long)]
    allow_change: bool,
    /// Write a timeline of each rank's compute, communication and waiting, in Chrome's trace format
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// On a GPU, capture each chunk's forward and backward work once and replay it
    #[arg(long)]
    graphs: bool,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    common: CommonFlags,
}

impl Train {
    pub(super) fn run(self, registry: &Registry, stop_flag: Arc<AtomicBool>) -> Result<Summary> {
        // First, so that processes which take long to get their model are known to be alive.
        let job = Job::current()?;
        let mut config = self
            .file
            .as_ref()
            .map_or_else(|| Ok(RunConfig::default()), RunConfig::from_file)?;
        override_with! {
            config.run.model => self.model,
            config.run.out => self.out,
            config.run.steps => self.steps,
            config.optim.lr => self.lr,
            config.checkpoint.every => self.save_every,
        }
        self.data.apply(&mut config);
        self.layout.apply(&mut config)?;
        config.run.graphs |= self.graphs;
        self.common.apply(&mut config)?;
        self.layout.check_against(job, &config)?;

        let mut trainer = Trainer::new(self.source(registry, &config)?, config).stop_on(stop_flag);
        trainer = self
            .stop_after
            .into_iter()
            .fold(trainer, Trainer::stop_after);
        trainer = self
            .resume_from
            .as_deref()
            .map(Location::parse)
            .transpose()?
            .into_iter()
            .fold(trainer, Trainer::resume_from);
        trainer = self.trace.into_iter().fold(trainer, Trainer::trace);
        let summary = if self.allow_change {
            trainer.allow_change()
        } else {
            trainer
        }
        .run()?;

        let losses = [("loss", summary.loss), ("val_loss", summary.val_loss)];
        let losses: String = losses
            .iter()
            .filter_map(|(name, loss)| loss.map(|loss| format!("  {name} {loss:.4}")))
            .collect();
        super::print_once(&format!(
            "step {}{losses}  checkpoint {}\n",
            summary.step, summary.checkpoint
        ))
        .map(|()| summary)
    }

    /// A run that has a checkpoint no longer needs the model it started from, which may have moved or been pruned.
    fn source(&self, registry: &Registry, config: &RunConfig) -> Result<ModelSource> {
        let of_checkpoint = || {
            let out = config
                .run
                .out
                .as_ref()
                .map(|out| Path::new(".").join(out).to_string_lossy().into_owned());
            let mut places = [&config.checkpoint.url, &out, &self.resume_from]
                .into_iter()
                .flatten();
            let found = places
                .find_map(|place| registry.find_checkpoint(place).transpose())
                .transpose()?;
            found
                .map(|checkpoint| registry.open_checkpoint(checkpoint))
                .transpose()
        };
        let Some(model) = &config.run.model else {
            return of_checkpoint()?.ok_or_else(|| {
                Error::Input("there is no model; name one with --model, such as llama-tiny".into())
            });
        };
        let has_gone = self.model.is_none()
            && model.contains(path::MAIN_SEPARATOR)
            && !Path::new(model).exists();
        // A name on the hub may by now stand for another commit, or be out of reach.
        let started_from = || {
            of_checkpoint()
                .ok()
                .flatten()
                .filter(|source| source.descends_from(model))
        };
        match if has_gone {
            of_checkpoint()?
        } else {
            started_from()
        } {
            Some(source) => Ok(source),
            None => registry.resolve(model),
        }
    }
}
