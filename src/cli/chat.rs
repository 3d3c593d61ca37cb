//! `ashloom chat`.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::ops::ControlFlow;

use ashloom_train::{ChatUser, chat};
use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, LayoutFlags, SamplingFlags};
use super::output::Printer;
use crate::train::{Error, Registry, Result, RunConfig};

const MAX_MESSAGE_BYTES: u64 = 8 << 20;

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

Each line of standard input is a message, and a \\ at its end continues it on the next. Ctrl-D ends the chat.

Example:
  ashloom chat HuggingFaceTB/SmolLM2-135M-Instruct --system 'Answer in one sentence.'"))]
pub(super) struct Chat {
    /// The model, whose tokenizer needs a chat template
    model: String,
    /// The system prompt [default: the template's own, if any]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    common: CommonFlags,
}

impl Chat {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        let mut config = RunConfig::default();
        self.layout.apply(&mut config)?;
        self.common.apply(&mut config)?;
        let sampling = self.sampling.sampling(&config);

        let source = self.common.base.applied_to(registry).resolve(&self.model)?;
        let mut console = Console::default();
        chat(
            &source,
            &config,
            self.system.as_deref(),
            &sampling,
            &mut console,
        )?;
        console.printer.finish()
    }
}

/// The user at standard input and output.
#[derive(Default)]
struct Console {
    printer: Printer,
}

impl ChatUser for Console {
    fn next_message(&mut self) -> Result<Option<String>> {
        if self.printer.has_stopped {
            return Ok(None);
        }

        let mut message = String::new();
        loop {
            let Some(line) = read_line(if message.is_empty() { "> " } else { "  " })? else {
                return Ok(Some(message).filter(|message| !message.is_empty()));
            };
            match line.strip_suffix('\\') {
                Some(start) => message += &format!("{start}\n"),
                None if message.is_empty() && line.trim().is_empty() => {}
                None => return Ok(Some(message + &line)),
            }
        }
    }

    fn show(&mut self, piece: &str) -> ControlFlow<()> {
        self.printer.print(piece)
    }

    fn end_answer(&mut self) {
        let _ = self.printer.print("\n");
    }
}

/// The next line without its end, or `None` after the last. A person is shown `prompt` first.
fn read_line(prompt: &str) -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        let _ = write!(io::stderr(), "{prompt}");
    }

    let mut line = String::new();
    let mut input = io::stdin().lock().take(MAX_MESSAGE_BYTES);
    let read = input.read_line(&mut line);
    if input.limit() == 0 {
        let limit = MAX_MESSAGE_BYTES >> 20;
        return Err(Error::Input(format!(
            "a message is longer than the limit of {limit} MiB; shorten it"
        )));
    }
    match read {
        Ok(0) => Ok(None),
        Ok(_) => Ok(Some(line.trim_end_matches(['\r', '\n']).to_owned())),
        Err(error) => Err(Error::Input(format!(
            "cannot read a message ({error}); give lines of UTF-8 text"
        ))),
    }
}
