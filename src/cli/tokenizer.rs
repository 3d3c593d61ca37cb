//! `ashloom tokenizer`, and its subcommand.

use std::path::PathBuf;

use clap::Subcommand;

use super::output::{note, print};
use crate::train::data::train_tokenizer;
use crate::train::{Result, RunConfig};

#[derive(Subcommand)]
#[command(after_help = "Example:
  ashloom tokenizer train corpus/ --vocab-size 8192 --out tokenizer")]
pub(super) enum Tokenizer {
    /// Learn a byte-level BPE tokenizer, with an end token and a chat template
    Train {
        /// Text, records (JSON, CSV, TSV, Parquet, Arrow), also under gzip or zstd, or folders of them
        #[arg(value_name = "INPUT", required = true)]
        inputs: Vec<PathBuf>,
        /// The number of tokens, special ones included
        #[arg(long, value_name = "N")]
        vocab_size: usize,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// The field or column of a record that holds a document [default: text]
        #[arg(long, value_name = "NAME")]
        field: Option<String>,
        /// How to read the files [default: as their names say]
        #[arg(long, value_name = "NAME", value_parser = ["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow"])]
        format: Option<String>,
    },
}

impl Tokenizer {
    pub(super) fn run(self) -> Result<()> {
        let Self::Train {
            inputs,
            vocab_size,
            out,
            field,
            format,
        } = self;
        let mut config = RunConfig::default();
        if let Some(name) = format {
            config.set(&format!("data.format={name}"))?;
        }
        config.data.paths = inputs;
        config.data.field = field;

        let learned = train_tokenizer(&config.data, vocab_size, &out)?.vocab_size()?;
        if learned < vocab_size {
            note(&format!(
                "warning: the text has only enough different words for {learned} tokens"
            ));
        }
        print(&format!("wrote {}: {learned} tokens\n", out.display()))
    }
}
