//! `ashloom generate`.

use std::io::{IsTerminal, stdout};
use std::ops::ControlFlow;

use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, LayoutFlags, override_with};
use super::output::{Reader, print, print_piece};
use crate::train::{Registry, Result, RunConfig, Sampling, generate_with};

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
    /// Take the prompt as a user's message, and put it through the model's chat template
    #[arg(long)]
    chat: bool,
    /// The most tokens to generate [default: 200]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: 1]
    #[arg(long, value_name = "X")]
    temperature: Option<f64>,
    /// Choose among the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Choose among the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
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
        let mut sampling = Sampling::default();
        override_with! {
            sampling.max_tokens => self.max_tokens,
            sampling.temperature => self.temperature,
            sampling.top_k => self.top_k,
            sampling.top_p => self.top_p,
        }
        sampling.seed = config.run.seed;
        sampling.chat = self.chat;

        let reader = registry.rereading(&self.model, || {
            let source = self.common.base.applied_to(registry).resolve(&self.model)?;
            let mut reader = Ok(Reader::Listening);
            generate_with(&source, &config, &self.prompt, &sampling, |piece| {
                reader = print_piece(piece);
                match reader {
                    Ok(Reader::Listening) => ControlFlow::Continue(()),
                    _ => ControlFlow::Break(()),
                }
            })?;
            Ok(reader)
        })?;

        // A script gets the continuation alone; a person gets their shell's prompt on a new line.
        if reader? == Reader::Listening && stdout().is_terminal() {
            print("\n")?;
        }
        Ok(())
    }
}
