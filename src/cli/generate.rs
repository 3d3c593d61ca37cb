//! `ashloom generate`.

use std::io::{IsTerminal, stdout};
use std::path::PathBuf;

use ashloom_train::read_prompts;
use clap::Args;
use serde_json::json;

use super::flags::{ABOUT_MODELS, CommonFlags, LayoutFlags, SamplingFlags, override_with};
use super::output::{Printer, json_line};
use crate::train::{Registry, Result, RunConfig, Sampling, generate_each, generate_with};

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

Example:
  ashloom generate runs/first --prompt 'ROMEO:' --max-tokens 200 --temperature 0.8"))]
pub(super) struct Generate {
    /// The model to sample from
    model: String,
    /// The text to continue; only the continuation is printed
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    prompt: String,
    /// A file with a prompt, or a JSON record with a `prompt`, in each line; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// The most prompts to continue at a time [default: 12]
    #[arg(long, value_name = "N", requires = "prompts")]
    batch: Option<usize>,
    /// Take the prompt as a user's message, and put it through the model's chat template
    #[arg(long)]
    chat: bool,
    /// Print {"prompt", "completion", "tokens", "finished"} as JSON, as --prompts always does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    common: CommonFlags,
}

impl Generate {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        let mut config = RunConfig::default();
        self.layout.apply(&mut config)?;
        self.common.apply(&mut config)?;
        override_with! { config.run.batch => self.batch }
        let mut sampling = self.sampling.sampling(&config);
        sampling.chat = self.chat;

        let registry = &self.common.base.applied_to(registry);
        match &self.prompts {
            Some(file) => self.print_records(registry, &config, &sampling, &read_prompts(file)?),
            None if self.json => self.print_records(
                registry,
                &config,
                &sampling,
                std::slice::from_ref(&self.prompt),
            ),
            None => self.print_text(registry, &config, &sampling),
        }
    }

    fn print_text(
        &self,
        registry: &Registry,
        config: &RunConfig,
        sampling: &Sampling,
    ) -> Result<()> {
        let mut printer = Printer::default();
        registry.rereading(&self.model, || {
            let source = registry.resolve(&self.model)?;
            generate_with(&source, config, &self.prompt, sampling, |piece| {
                printer.print(piece)
            })
        })?;

        // A script gets the continuation alone; a person gets their shell's prompt on a new line.
        if stdout().is_terminal() {
            let _ = printer.print("\n");
        }
        printer.finish()
    }

    fn print_records(
        &self,
        registry: &Registry,
        config: &RunConfig,
        sampling: &Sampling,
        prompts: &[String],
    ) -> Result<()> {
        let mut printer = Printer::default();
        registry.rereading(&self.model, || {
            let source = registry.resolve(&self.model)?;
            generate_each(&source, config, prompts, sampling, |index, completion| {
                printer.print(&json_line(&json!({
                    "prompt": prompts[index],
                    "completion": completion.text,
                    "tokens": completion.tokens,
                    "finished": completion.is_finished,
                })))
            })
        })?;
        printer.finish()
    }
}
