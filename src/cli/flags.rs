//! The flags that several subcommands share. Each overrides one key of the run's configuration.

use std::path::PathBuf;

use clap::Args;

use crate::parallel::{DeviceChoice, Job};
use crate::store::Budget;
use crate::train::{Registry, Result, RunConfig, Sampling};

pub(super) const ABOUT_MODELS: &str = "\
MODEL is a preset (gpt-tiny, llama-tiny, moe-tiny, gpt2-124m, llama3-8b, ...) or a config.json, both with fresh weights; a \
Hugging Face or PEFT folder, or a name on the hub (owner/name[@revision]); a checkpoint; a run folder, meaning its newest checkpoint; \
or RUN@STEP or RUN@best.";

/// Replaces each setting whose flag was given.
macro_rules! override_with {
    ($($setting:expr => $flag:expr),* $(,)?) => {
        $(if let Some(value) = $flag.clone() {
            $setting = value.into();
        })*
    };
}
pub(super) use override_with;

#[derive(Args)]
pub(super) struct DataFlags {
    /// Text, records (JSON, CSV, TSV, Parquet, Arrow), token files (.bin, .npy), or folders of them
    #[arg(long, value_name = "PATH", num_args = 1..)]
    data: Option<Vec<PathBuf>>,
    /// Tokens per sequence
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// Sequences per step, over all ranks [default: 12]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Sequences per forward pass on a rank [default: about 1,024 tokens' worth]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,
    #[command(flatten)]
    text: TextFlags,
}

#[derive(Args)]
pub(super) struct ValidationDataFlag {
    /// The data that val_loss is measured on
    #[arg(long, value_name = "PATH", num_args = 1..)]
    val_data: Option<Vec<PathBuf>>,
}

impl ValidationDataFlag {
    pub(super) fn apply(&self, config: &mut RunConfig) {
        override_with! { config.eval.paths => self.val_data }
    }
}

#[derive(Args)]
pub(super) struct TextFlags {
    /// The field or column of a record that holds a document [default: text]
    #[arg(long, value_name = "NAME")]
    field: Option<String>,
    /// How to read the files [default: as their names say]
    #[arg(long, value_name = "NAME", value_parser = ["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "uint16", "uint32", "uint64"])]
    format: Option<String>,
    /// What the records are [default: as their fields say]
    #[arg(long, value_name = "NAME", conflicts_with = "field", value_parser = ["text", "messages", "completion", "sharegpt", "alpaca", "segments", "tokens", "preference"])]
    shape: Option<String>,
    /// The token after each document, as its text or its id [default: the tokenizer's own]
    #[arg(long, value_name = "TOKEN")]
    end_of_text: Option<String>,
}

impl TextFlags {
    pub(super) fn apply(&self, config: &mut RunConfig) -> Result<()> {
        override_with! {
            config.data.field => self.field,
            config.data.end_of_text => self.end_of_text,
        }
        if let Some(name) = &self.format {
            config.set(&format!("data.format={name}"))?;
        }
        if let Some(name) = &self.shape {
            config.data.field = None;
            config.set(&format!("data.shape={name}"))?;
        }
        Ok(())
    }
}

impl DataFlags {
    pub(super) fn apply(&self, config: &mut RunConfig) -> Result<()> {
        if self.data.is_some() {
            config.data.source.clear();
        }
        override_with! {
            config.data.paths => self.data,
            config.run.seq_len => self.seq_len,
            config.run.batch => self.batch,
            config.run.micro_batch => self.micro_batch,
        }
        self.text.apply(config)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Layout")]
pub(super) struct LayoutFlags {
    /// Ranks that divide the batch [default: 1, or under mpirun and srun all that are left]
    #[arg(long, value_name = "N")]
    dp: Option<usize>,
    /// Ranks that divide heads, MLP and vocabulary [default: 1]
    #[arg(long, value_name = "N")]
    tp: Option<usize>,
    /// Ranks that divide the blocks [default: 1]
    #[arg(long, value_name = "N")]
    pp: Option<usize>,
    /// Ranks that divide the positions of each sequence [default: 1]
    #[arg(long, value_name = "N")]
    cp: Option<usize>,
    /// How many of the dp x cp ranks divide the experts [default: 1]
    #[arg(long, value_name = "N")]
    ep: Option<usize>,
    /// Shard over dp x cp: 1 optimizer state, 2 also gradients, 3 also weights [default: 0]
    #[arg(long, value_name = "0|1|2|3")]
    zero: Option<u8>,
    /// Let the tp ranks also divide the positions
    #[arg(long)]
    sequence_parallel: bool,
    /// Keep only each block's input, and run it again in the backward pass
    #[arg(long)]
    recompute: bool,
    /// The pipeline's schedule [default: 1f1b]
    #[arg(long, value_name = "NAME", value_parser = ["gpipe", "1f1b", "interleaved", "zero-bubble"])]
    schedule: Option<String>,
}

impl LayoutFlags {
    /// The library takes a `dp` of 1 as one to fit to the job, but one that was typed is meant.
    pub(super) fn check_against(&self, job: &Job, config: &RunConfig) -> Result<()> {
        if self.dp == Some(1) {
            job.check_ranks(config.parallel.ranks())?;
        }
        Ok(())
    }

    /// The keys of `[parallel]` that these flags set.
    pub(super) fn given_keys(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("dp", self.dp.is_some()),
            ("tp", self.tp.is_some()),
            ("pp", self.pp.is_some()),
            ("cp", self.cp.is_some()),
            ("ep", self.ep.is_some()),
            ("zero", self.zero.is_some()),
            ("sequence_parallel", self.sequence_parallel),
            ("recompute", self.recompute),
            ("schedule", self.schedule.is_some()),
        ];
        flags
            .into_iter()
            .filter_map(|(key, is_given)| is_given.then_some(key))
    }

    pub(super) fn apply(&self, config: &mut RunConfig) -> Result<()> {
        let layout = &mut config.parallel;
        override_with! {
            layout.dp => self.dp,
            layout.tp => self.tp,
            layout.pp => self.pp,
            layout.cp => self.cp,
            layout.ep => self.ep,
            layout.zero => self.zero,
        }
        layout.sequence_parallel |= self.sequence_parallel;
        layout.recompute |= self.recompute;
        if let Some(name) = &self.schedule {
            config.set(&format!("parallel.schedule={name}"))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub(super) struct SamplingFlags {
    /// The most tokens to generate at a time [default: 200]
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
}

impl SamplingFlags {
    pub(super) fn sampling(&self, config: &RunConfig) -> Sampling {
        let mut sampling = Sampling::default();
        override_with! {
            sampling.max_tokens => self.max_tokens,
            sampling.temperature => self.temperature,
            sampling.top_k => self.top_k,
            sampling.top_p => self.top_p,
        }
        sampling.seed = config.run.seed;
        sampling
    }
}

#[derive(Args)]
pub(super) struct BaseFlag {
    /// Where the base of a model with adapters is now [default: where they say]
    #[arg(long, value_name = "MODEL", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    base: Option<String>,
}

impl BaseFlag {
    pub(super) fn is_given(&self) -> bool {
        self.base.is_some()
    }

    pub(super) fn applied_to(&self, registry: &Registry) -> Registry {
        match &self.base {
            Some(base) => registry.clone().with_base(base),
            None => registry.clone(),
        }
    }
}

#[derive(Args)]
pub(super) struct LoraFlag {
    /// Train low-rank adapters of this rank, on every linear layer but the head
    #[arg(long, value_name = "R")]
    lora_rank: Option<usize>,
}

impl LoraFlag {
    pub(super) fn apply(&self, config: &mut RunConfig) {
        override_with! { config.lora.rank => self.lora_rank }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model and machine")]
pub(super) struct CommonFlags {
    /// `bytes`, a tokenizer.json or a name on the hub [default: the model's own; bytes for a vocabulary of 256]
    #[arg(long, value_name = "TOKENIZER")]
    tokenizer: Option<String>,
    #[command(flatten)]
    pub base: BaseFlag,
    /// Fixes fresh weights and every random choice [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Where to compute: cpu, wgpu or cuda; or one GPU, as in cuda:1 [default: cpu]
    #[arg(long, value_name = "DEVICE")]
    pub device: Option<DeviceChoice>,
    /// Let several ranks use one GPU
    #[arg(long)]
    share_devices: bool,
    /// The type of products and kept activations; weights and sums stay f32 [default: f32]
    #[arg(long, value_name = "TYPE", value_parser = ["f32", "bf16"])]
    precision: Option<String>,
    /// Threads per rank [default: an equal share of the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Memory per rank for reading and writing weights [default: 64MiB]
    #[arg(long, value_name = "SIZE")]
    memory_budget: Option<Budget>,
    /// Run even what is not expected to fit into memory
    #[arg(long)]
    no_memory_check: bool,
    /// Set any key of the configuration, such as optim.clip=0.5 or model.num_hidden_layers=2
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    pub set: Vec<String>,
}

impl CommonFlags {
    /// Applied after all other flags, so that `--set` has the last word.
    pub(super) fn apply(&self, config: &mut RunConfig) -> Result<()> {
        override_with! {
            config.data.tokenizer => self.tokenizer,
            config.run.seed => self.seed,
            config.run.device => self.device,
            config.run.threads => self.threads,
        }
        if let Some(budget) = self.memory_budget {
            config.set(&format!("checkpoint.memory_budget={budget}"))?;
        }
        config.run.check_memory &= !self.no_memory_check;
        config.run.share_devices |= self.share_devices;
        if let Some(name) = &self.precision {
            config.set(&format!("run.precision={name}"))?;
        }
        for setting in &self.set {
            config.set(setting)?;
        }
        Ok(())
    }
}

/// A whole number, which may be written as `1e9`, or with K, M, B or T for a power of a thousand.
pub(super) fn parse_count(text: &str) -> Result<u64, String> {
    let mut number = text.to_uppercase().replace('_', "");
    for (suffix, exponent) in [('K', 3), ('M', 6), ('B', 9), ('T', 12)] {
        if let Some(digits) = number.strip_suffix(suffix) {
            number = format!("{digits}E{exponent}");
        }
    }
    match number.parse::<f64>() {
        Ok(count) if count.fract() == 0.0 && (1.0..=1e18).contains(&count) => Ok(count as u64),
        _ => Err("give a whole number from 1 to 1e18, such as 2500000, 2.5M or 2.5e6".into()),
    }
}

#[derive(Args)]
pub(super) struct ExactFlag {
    /// The same bits under any dp, pp, ZeRO stage, schedule, micro-batch size and thread count
    #[arg(long)]
    exact: bool,
}

impl ExactFlag {
    pub(super) fn apply(&self, config: &mut RunConfig) {
        config.run.exact |= self.exact;
    }
}
