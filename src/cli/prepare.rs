use std::path::PathBuf;

use clap::Args;

use super::flags::TextFlags;
use crate::train::data::{Preparation, Prepared, prepare};
use crate::train::{Result, Tokenizer};

#[derive(Args)]
#[command(after_help = "Example:
  ashloom prepare corpus/ more.jsonl.zst --tokenizer openai-community/gpt2 --out tokens/corpus")]
pub(super) struct Prepare {
    /// Text files, JSON Lines (both also gzip or zstd), Parquet, or folders of them
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// `bytes`, a tokenizer.json, a folder with one, or a name on the Hugging Face Hub
    #[arg(long, value_name = "TOKENIZER")]
    tokenizer: String,
    /// Writes PREFIX.bin and PREFIX.idx
    #[arg(long, value_name = "PREFIX")]
    out: PathBuf,
    #[command(flatten)]
    text: TextFlags,
    /// Threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Replace PREFIX.bin and PREFIX.idx
    #[arg(long)]
    overwrite: bool,
    /// Print {"documents", "tokens"} as JSON
    #[arg(long)]
    json: bool,
}

impl Prepare {
    pub(super) fn run(self) -> Result<()> {
        let mut options = Preparation::default();
        (options.field, options.end_of_text) = (self.text.field, self.text.end_of_text);
        (options.threads, options.overwrite) = (self.threads, self.overwrite);
        let prefix = if self.out.extension().is_some_and(|own| own == "bin") {
            self.out.with_extension("")
        } else {
            self.out
        };
        let prepared @ Prepared {
            documents, tokens, ..
        } = prepare(
            &self.inputs,
            &Tokenizer::named(&self.tokenizer)?,
            &prefix,
            &options,
        )?;
        let text = match self.json {
            true => serde_json::json!(prepared).to_string(),
            false => format!(
                "wrote {0}.bin and {0}.idx: {documents} documents, {tokens} tokens",
                prefix.display()
            ),
        };
        super::print(&(text + "\n")).map(drop)
    }
}
