//! `ashloom prepare`.

use std::path::PathBuf;

use clap::Args;

use super::flags::TextFlags;
use super::output::{json_line, print};
use crate::train::data::{Preparation, Prepared, prepare};
use crate::train::{Result, RunConfig, Tokenizer};

#[derive(Args)]
#[command(after_help = "Example:
  ashloom prepare corpus/ more.jsonl.zst --tokenizer openai-community/gpt2 --out tokens/corpus")]
pub(super) struct Prepare {
    /// Text, records (JSON, CSV, TSV, Parquet, Arrow), also under gzip or zstd, or folders of them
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
        let mut config = RunConfig::default();
        self.text.apply(&mut config)?;
        let mut options = Preparation::default();
        options.field = config.data.field;
        options.format = config.data.format;
        options.shape = config.data.shape;
        options.end_of_text = config.data.end_of_text;
        options.threads = self.threads;
        options.overwrite = self.overwrite;

        let mut prefix = self.out;
        if prefix
            .extension()
            .is_some_and(|extension| extension == "bin")
        {
            prefix.set_extension("");
        }
        let tokenizer = Tokenizer::named(&self.tokenizer)?;
        let prepared = prepare(&self.inputs, &tokenizer, &prefix, &options)?;

        if self.json {
            return print(&json_line(&prepared));
        }
        let Prepared {
            documents, tokens, ..
        } = prepared;
        let prefix = prefix.display();
        print(&format!(
            "wrote {prefix}.bin and {prefix}.idx: {documents} documents, {tokens} tokens\n"
        ))
    }
}
