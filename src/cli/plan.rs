//! `ashloom plan`.

use ashloom_store::parse_size;
use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, LoraFlag, override_with};
use super::output::{json_line, note, print};
use crate::train::planner::{leanest, plan};
use crate::train::{Registry, Result, RunConfig};

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

Example:
  ashloom plan --model llama3-70b --ranks 64 --memory 80GiB --seq-len 4096 --precision bf16 --device cuda"))]
pub(super) struct Plan {
    /// The model to train; no weights are read or downloaded
    #[arg(long, value_name = "MODEL")]
    model: String,
    /// The number of ranks
    #[arg(long, value_name = "N")]
    ranks: usize,
    /// The memory of each rank
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: u64,
    /// Sequences per step, over all ranks [default: the least multiple of the ranks from 12 on]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Tokens per sequence [default: 256]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// Sequences per forward pass on a rank [default: chosen for each layout]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,
    /// Print {"parameters", "layouts"} as JSON, with every layout that fits
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lora: LoraFlag,
    #[command(flatten)]
    common: CommonFlags,
}

impl Plan {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        let mut config = RunConfig::default();
        // A number of ranks that makes no sense is refused by the planner.
        let batch_for_ranks = config.run.batch.checked_next_multiple_of(self.ranks);
        config.run.batch = batch_for_ranks.unwrap_or(1);
        override_with! {
            config.run.batch => self.batch,
            config.run.seq_len => self.seq_len,
            config.run.micro_batch => self.micro_batch,
        }
        self.lora.apply(&mut config);
        self.common.apply(&mut config)?;

        let source = self
            .common
            .base
            .applied_to(registry)
            .resolve_architecture(&self.model)?;
        let found = plan(&source, &config, self.ranks, self.memory)?;
        let text = if self.json {
            json_line(&found)
        } else {
            found.to_string()
        };
        print(&text)?;
        if !found.layouts.is_empty() {
            return Ok(());
        }

        match leanest(&source, &config, self.ranks)? {
            Some(layout) => note(&format!(
                "the leanest layout, {}, needs {:.2} GiB for each rank; use more ranks or memory, or a shorter sequence",
                layout.flags,
                layout.memory.total as f64 / f64::from(1 << 30)
            )),
            None => note(
                "these ranks cannot divide the batch, the heads and the blocks; change --ranks or --batch",
            ),
        }
        Ok(())
    }
}
