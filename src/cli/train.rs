//! `ashloom train`.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ashloom_train::follow_moved_run;
use clap::Args;

use super::flags::{
    ABOUT_MODELS, CommonFlags, DataFlags, ExactFlag, LayoutFlags, LoraFlag, ValidationDataFlag,
    override_with, parse_count,
};
use super::output::{note, print_once};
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
    /// The run's length as passes over the data, in place of --steps
    #[arg(long, value_name = "X", conflicts_with_all = ["steps", "tokens"])]
    epochs: Option<f64>,
    /// The run's length as tokens, such as 2.5B, 300M or 1e9, in place of --steps
    #[arg(long, value_name = "N", conflicts_with = "steps", value_parser = parse_count)]
    tokens: Option<u64>,
    /// The peak learning rate [default: 0.001]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    #[command(flatten)]
    lora: LoraFlag,
    #[command(flatten)]
    exact: ExactFlag,
    /// Distill this model's distribution over the next token
    #[arg(long, value_name = "MODEL")]
    teacher: Option<String>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    validation: ValidationDataFlag,
    /// Steps between validations [default: 250]
    #[arg(long, value_name = "N")]
    eval_every: Option<u64>,
    /// Save each step with a new lowest val_loss, and keep the best as RUN@best
    #[arg(long)]
    keep_best: bool,
    /// Stop after N validations in a row without a new lowest val_loss; implies --keep-best
    #[arg(long, value_name = "N")]
    patience: Option<u64>,
    /// Log what the model writes after this prompt at each validation; may be repeated
    #[arg(long, value_name = "PROMPT", allow_hyphen_values = true)]
    sample: Option<Vec<String>>,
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
        // This comes first, so that processes which take long to get their model are known to be alive.
        let job = Job::current()?;
        let config = self.config()?;
        self.layout.check_against(job, &config)?;
        let source = self.source(&self.common.base.applied_to(registry), &config)?;
        let frozen_name = config.frozen_model_name();
        let frozen = frozen_name.map(|name| registry.resolve(name)).transpose()?;

        let mut trainer = Trainer::new(source, config).stop_on(stop_flag);
        if let Some(frozen) = frozen {
            trainer = trainer.frozen_model(frozen);
        }
        if let Some(step) = self.stop_after {
            trainer = trainer.stop_after(step);
        }
        if let Some(checkpoint) = &self.resume_from {
            trainer = trainer.resume_from(Location::parse(checkpoint)?);
        }
        if let Some(path) = self.trace {
            trainer = trainer.trace(path);
        }
        if self.allow_change {
            trainer = trainer.allow_change();
        }

        let summary = trainer.run()?;
        let printed = print_once(&result_line(&summary));
        // After a hang-up there is no terminal to print to, and the status must still say that the run saved.
        if !summary.interrupted {
            printed?;
        }
        Ok(summary)
    }

    /// The file's configuration, with the flags applied.
    fn config(&self) -> Result<RunConfig> {
        let mut config = match &self.file {
            Some(file) => RunConfig::from_file(file)?,
            None => RunConfig::default(),
        };
        if let Some(file) = &self.file
            && self.out.is_none()
            && let Some(moved) = follow_moved_run(&mut config, file)
        {
            note(&moved);
        }
        if let Some(steps) = self.save_every {
            config.set(&format!("checkpoint.every={steps}"))?;
        }
        // A length among the flags replaces the file's, in whichever unit.
        if self.steps.is_some() || self.epochs.is_some() || self.tokens.is_some() {
            config.run.epochs = self.epochs;
            config.run.tokens = self.tokens;
        }
        override_with! {
            config.run.model => self.model,
            config.run.out => self.out,
            config.run.steps => self.steps,
            config.optim.lr => self.lr,
            config.eval.every => self.eval_every,
            config.eval.patience => self.patience,
            config.eval.sample => self.sample,
            config.distill.teacher => self.teacher,
        }
        self.lora.apply(&mut config);
        self.exact.apply(&mut config);
        config.run.graphs |= self.graphs;
        config.checkpoint.keep_best |= self.keep_best;
        self.validation.apply(&mut config);
        self.data.apply(&mut config)?;
        self.layout.apply(&mut config)?;
        self.common.apply(&mut config)?;
        Ok(config)
    }

    /// A run that has a checkpoint no longer needs the model it started from, which may have moved or
    /// been pruned.
    fn source(&self, registry: &Registry, config: &RunConfig) -> Result<ModelSource> {
        let Some(model) = &config.run.model else {
            let source = self.source_in_checkpoint(registry, config)?;
            return source.ok_or_else(|| {
                Error::Input("there is no model; name one with --model, such as llama-tiny".into())
            });
        };

        let is_stored_path = self.model.is_none() && model.contains(path::MAIN_SEPARATOR);
        if (is_stored_path && !Path::new(model).exists()) || self.common.base.is_given() {
            if let Some(source) = self.source_in_checkpoint(registry, config)? {
                return Ok(source);
            }
        } else if let Ok(Some(source)) = self.source_in_checkpoint(registry, config)
            && source.descends_from(model)
        {
            // A name on the hub may by now stand for another commit, or be out of reach.
            return Ok(source);
        }
        registry.resolve(model)
    }

    /// The model in the run's newest checkpoint, or else in the one to resume from.
    fn source_in_checkpoint(
        &self,
        registry: &Registry,
        config: &RunConfig,
    ) -> Result<Option<ModelSource>> {
        // The leading `./` and the last `/` keep a folder's name from being read as a URL, a preset or another run's step.
        let out = config
            .run
            .out
            .as_ref()
            .map(|out| Path::new(".").join(out).join(""));
        let out = out.map(|out| out.to_string_lossy().into_owned());
        for place in [&config.checkpoint.url, &out, &self.resume_from]
            .into_iter()
            .flatten()
        {
            if let Some(checkpoint) = registry.find_checkpoint(place)? {
                return Ok(Some(registry.open_checkpoint(checkpoint)?));
            }
        }
        Ok(None)
    }
}

fn result_line(summary: &Summary) -> String {
    let mut line = format!("step {}", summary.step);
    if let Some(loss) = summary.loss {
        line += &format!("  loss {loss:.4}");
    }
    if let Some(val_loss) = summary.val_loss {
        line += &format!("  val_loss {val_loss:.4}");
    }
    if let (Some(step), Some(val_loss)) = (summary.best_step, summary.best_val_loss) {
        line += &format!("  best {val_loss:.4} at step {step}");
    }
    format!("{line}  checkpoint {}\n", summary.checkpoint)
}
