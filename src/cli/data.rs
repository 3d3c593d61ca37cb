//! `ashloom data`, and its subcommand.

use std::path::PathBuf;

use ashloom_train::data::preview;
use clap::{Args, Subcommand};

use super::flags::{ABOUT_MODELS, CommonFlags, DataFlags, ValidationDataFlag, override_with};
use super::output::print;
use crate::train::{Error, Registry, Result, RunConfig};

#[derive(Subcommand)]
#[command(after_help = format!("{ABOUT_MODELS}

Example:
  ashloom data show --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --seq-len 512"))]
pub(super) enum Data {
    /// Print a run's first samples with their targets marked, and the counts of each source
    Show(Show),
}

#[derive(Args)]
pub(super) struct Show {
    /// The run's configuration; flags override it
    #[arg(value_name = "RUN.toml")]
    file: Option<PathBuf>,
    /// The model, for its tokenizer and its chat template
    #[arg(long, value_name = "MODEL")]
    model: Option<String>,
    /// How many samples to print
    #[arg(long, value_name = "N", default_value_t = 3)]
    samples: usize,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    validation: ValidationDataFlag,
    #[command(flatten)]
    common: CommonFlags,
}

impl Data {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        let Self::Show(show) = self;
        let mut config = match &show.file {
            Some(file) => RunConfig::from_file(file)?,
            None => RunConfig::default(),
        };
        override_with! { config.run.model => show.model }
        show.data.apply(&mut config)?;
        show.validation.apply(&mut config);
        show.common.apply(&mut config)?;
        // The samples are the same under every layout, and the run's own may not fit this machine.
        config.parallel = Default::default();
        config.run.micro_batch = None;

        let Some(model) = &config.run.model else {
            return Err(Error::Input(
                "there is no model; name one with --model, such as llama-tiny".into(),
            ));
        };
        let source = show
            .common
            .base
            .applied_to(registry)
            .resolve_for_data(model)?;
        print(&preview(&source, &config, show.samples)?)
    }
}
