//! `ashloom bench`.

use clap::Args;

use super::flags::{ABOUT_MODELS, CommonFlags, ExactFlag, LayoutFlags, LoraFlag, override_with};
use super::output::{json_line, print_once};
use crate::parallel::Job;
use crate::train::bench::bench;
use crate::train::{Error, Registry, Result, RunConfig};

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

Example:
  ashloom bench --model gpt2-124m --device cuda --precision bf16 --batch 32 --micro-batch 32 --seq-len 1024"))]
pub(super) struct Bench {
    /// The model to train
    #[arg(long, value_name = "MODEL")]
    model: String,
    /// Sequences per step, over all ranks [default: 12]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Tokens per sequence [default: 256]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// Sequences per forward pass on a rank [default: about 1,024 tokens' worth]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,
    /// Steps to time, after two that warm up
    #[arg(long, value_name = "N", default_value_t = 10)]
    steps: u64,
    /// One rank's peak, which mfu is a share of [default: from the GPU's data sheet, or else measured]
    #[arg(long, value_name = "X")]
    peak_tflops: Option<f64>,
    /// Print {"tokens_per_second", "mfu", "peak_memory", "launches_per_step", "host_reads_per_step", ...} as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lora: LoraFlag,
    #[command(flatten)]
    exact: ExactFlag,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    common: CommonFlags,
}

impl Bench {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        if let Some(peak) = self.peak_tflops
            && !(peak.is_finite() && peak > 0.0)
        {
            return Err(Error::Input(format!(
                "--peak-tflops is {peak}; give a positive number"
            )));
        }
        let mut config = RunConfig::default();
        config.run.steps = self.steps;
        override_with! {
            config.run.batch => self.batch,
            config.run.seq_len => self.seq_len,
            config.run.micro_batch => self.micro_batch,
        }
        self.layout.apply(&mut config)?;
        self.lora.apply(&mut config);
        self.exact.apply(&mut config);
        self.common.apply(&mut config)?;
        self.layout.check_against(Job::current()?, &config)?;
        let peak_flops = self.peak_tflops.map(|peak| 1e12 * peak);
        let Some(report) = bench(
            &self.common.base.applied_to(registry).resolve(&self.model)?,
            &config,
            peak_flops,
        )?
        else {
            return Ok(());
        };
        let text = if self.json {
            json_line(&report)
        } else {
            report.to_string()
        };
        print_once(&text)
    }
}
