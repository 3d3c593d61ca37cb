//! `ashloom plan`.

use ashloom_store::parse_size;
use clap::Args;

use super::flags::{
    ABOUT_MODELS, CommonFlags, ExactFlag, LayoutFlags, LoraFlag, override_with, parse_count,
};
use super::output::{json_line, note, print};
use crate::train::planner::{self, Hardware, PlanOptions, USABLE_MEMORY, leanest_with, plan_with};
use crate::train::{Registry, Result, RunConfig};

/// The default sequence length is the model's context length, up to this.
const MAX_DEFAULT_SEQ_LEN: usize = 8192;

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = format!("{ABOUT_MODELS}

A layout flag, or --set parallel.KEY=VALUE, fixes that part of the layout. The planner chooses the rest.

Example:
  ashloom plan --model llama3-70b --ranks 512 --memory 80GiB --hardware h100 --precision bf16 --tokens 2T"))]
pub(super) struct Plan {
    /// The model to train; no weights are read or downloaded
    #[arg(long, value_name = "MODEL")]
    model: String,
    /// The number of ranks
    #[arg(long, value_name = "N")]
    ranks: usize,
    /// The memory of each rank, of which a tenth is left free
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: u64,
    /// Sequences per step, over all ranks [default: the least multiple of the ranks from 12 on]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Tokens per sequence [default: the model's context length, up to 8192]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// Sequences per forward pass on a rank [default: chosen for each layout]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,
    /// The tokens to estimate the days for, such as 300B [default: 20 for each parameter]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    tokens: Option<u64>,
    /// Print {"parameters", "layouts"} as JSON, with every layout that fits
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lora: LoraFlag,
    #[command(flatten)]
    exact: ExactFlag,
    #[command(flatten)]
    hardware: HardwareFlags,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    common: CommonFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Hardware")]
struct HardwareFlags {
    /// The machines, whose figures the flags below change; a GPU implies --device cuda [default: cpu, or h100 for a GPU]
    #[arg(long, value_name = "NAME", value_parser = ["cpu", "a100", "h100", "h200"])]
    hardware: Option<String>,
    /// A rank's peak for matrix products, in TFLOP/s
    #[arg(long, value_name = "X")]
    tflops: Option<f64>,
    /// The share of that peak which large products reach
    #[arg(long, value_name = "X")]
    efficiency: Option<f64>,
    /// The speed of a rank's memory, in GB/s
    #[arg(long, value_name = "X")]
    memory_bandwidth: Option<f64>,
    /// The ranks in one machine
    #[arg(long, value_name = "N")]
    machine_ranks: Option<usize>,
    /// What a rank sends within its machine, in GB/s
    #[arg(long, value_name = "X")]
    link_within: Option<f64>,
    /// What a rank sends to other machines, in GB/s
    #[arg(long, value_name = "X")]
    link_between: Option<f64>,
    /// The time of a short message between machines, in microseconds
    #[arg(long, value_name = "X")]
    latency: Option<f64>,
}

impl HardwareFlags {
    fn names_a_gpu(&self) -> bool {
        self.hardware.as_ref().is_some_and(|name| name != "cpu")
    }

    fn hardware(&self, config: &RunConfig) -> Hardware {
        let precision = config.run.precision;
        let mut hardware = match self.hardware.as_deref() {
            Some("a100") => Hardware::a100(precision),
            Some("h100") => Hardware::h100(precision),
            Some("h200") => Hardware::h200(precision),
            Some(_) => Hardware::cpu(),
            None => PlanOptions::default().hardware_for(config),
        };
        override_with! {
            hardware.tflops => self.tflops,
            hardware.efficiency => self.efficiency,
            hardware.memory_bandwidth => self.memory_bandwidth,
            hardware.machine_ranks => self.machine_ranks,
            hardware.link_within => self.link_within,
            hardware.link_between => self.link_between,
            hardware.latency => self.latency,
        }
        hardware
    }
}

impl Plan {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        let mut config = self.config()?;
        let source = self
            .common
            .base
            .applied_to(registry)
            .resolve_architecture(&self.model)?;
        let context_len = planner::context_len(&source, &config)?;
        config
            .run
            .seq_len
            .get_or_insert(context_len.min(MAX_DEFAULT_SEQ_LEN));

        let mut options = PlanOptions::default();
        options.hardware = Some(self.hardware.hardware(&config));
        let set_keys = self
            .common
            .set
            .iter()
            .filter_map(|setting| key_of(setting).strip_prefix("parallel."));
        options.fixed.extend(set_keys.map(str::to_owned));
        options
            .fixed
            .extend(self.layout.given_keys().map(str::to_owned));

        let found = plan_with(&source, &config, self.ranks, self.memory, &options)?;
        let command = self.train_command(&found, &config);
        if self.json {
            let mut json = serde_json::json!(found);
            for (index, candidate) in found.layouts.iter().enumerate() {
                json["layouts"][index]["days"] = found.days(candidate).into();
            }
            json["command"] = command.into();
            print(&json_line(&json))?;
        } else {
            print(&found.to_string())?;
            if let Some(command) = command {
                print(&format!("\nTo train with the first layout:\n  {command}\n"))?;
            }
        }

        if config.run.device.is_cpu()
            && self.common.device.is_none()
            && self.hardware.hardware.is_none()
        {
            note(
                "note: this plan is for CPUs; for GPUs add, say, --hardware h100 --precision bf16",
            );
        }
        if !found.layouts.is_empty() {
            return Ok(());
        }
        match leanest_with(&source, &config, self.ranks, &options)? {
            Some(layout) => note(&format!(
                "the leanest layout, {}, needs {:.2} GiB for each rank, with a tenth left free; use more ranks or memory, \
                 or a shorter sequence",
                layout.flags,
                layout.memory.total as f64 / USABLE_MEMORY / f64::from(1 << 30)
            )),
            None if options.fixed.is_empty() => {
                note(
                    "these ranks cannot divide the batch, the heads and the blocks; change --ranks or --batch",
                );
            }
            None => note(&format!(
                "with the given {}, these ranks cannot divide the batch, the heads and the blocks; fix less of the layout, \
                 or change --ranks or --batch",
                Vec::from_iter(options.fixed).join(", ")
            )),
        }
        Ok(())
    }

    fn config(&self) -> Result<RunConfig> {
        let mut config = RunConfig::default();
        // A number of ranks that makes no sense is refused by the planner.
        let batch_for_ranks = config.run.batch.checked_next_multiple_of(self.ranks);
        config.run.batch = batch_for_ranks.unwrap_or(1);
        override_with! {
            config.run.batch => self.batch,
            config.run.seq_len => self.seq_len,
            config.run.micro_batch => self.micro_batch,
            config.run.tokens => self.tokens,
        }
        if self.hardware.names_a_gpu() {
            config.set("run.device=cuda")?;
        }
        self.layout.apply(&mut config)?;
        self.lora.apply(&mut config);
        self.exact.apply(&mut config);
        self.common.apply(&mut config)?;
        Ok(config)
    }

    /// The command for the best layout, to which the user gives the data and the run folder.
    fn train_command(&self, plan: &planner::Plan, config: &RunConfig) -> Option<String> {
        let best = plan.layouts.first()?;
        let run = &config.run;
        let mut command = format!(
            "ashloom train --model {} --data DATA --out RUN --tokens {} --batch {} --seq-len {} --device {} --precision {} {}",
            quoted(&self.model),
            plan.tokens,
            plan.batch,
            plan.seq_len,
            run.device,
            run.precision,
            best.flags
        );
        if run.exact {
            command += " --exact";
        }
        if let Some(rank) = config.lora.rank {
            command += &format!(" --lora-rank {rank}");
        }
        if let Some(tokenizer) = &config.data.tokenizer {
            command += &format!(" --tokenizer {}", quoted(tokenizer));
        }
        for setting in &self.common.set {
            command += &format!(" --set {}", quoted(setting));
        }
        Some(command)
    }
}

fn key_of(setting: &str) -> &str {
    let (key, _) = setting.split_once('=').unwrap_or_default();
    key.trim()
}

/// `word` as a POSIX shell reads it back.
fn quoted(word: &str) -> String {
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || "-_./=:@,+".contains(character);
    match word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
