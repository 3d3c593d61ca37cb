//! `ashloom checkpoint`, and its subcommands.

use std::fmt::Display;

use ashloom_store::parse_size;
use clap::{Args, Subcommand, ValueEnum};
use serde::Serialize;

use super::flags::{ABOUT_MODELS, BaseFlag, CommonFlags, LayoutFlags, override_with};
use super::output::{json_line, print};
use crate::store::{Budget, Dtype, Location};
use crate::train::convert::{self, Destination, Export};
use crate::train::{Error, ModelSource, Registry, Result, RunConfig};

/// 1 GiB in `f32`, which takes about a second.
const MOST_WEIGHTS_READ_UNASKED: u64 = 1 << 28;

#[derive(Subcommand)]
#[command(after_help = format!("{ABOUT_MODELS}

Examples:
  ashloom checkpoint verify runs/first
  ashloom checkpoint export runs/first --to exported --dtype bf16"))]
pub(super) enum Checkpoint {
    /// List a model's tensors, with a digest of its weights
    Inspect {
        #[command(flatten)]
        examine: Examine,
        /// Give the digest also where that means reading over 1 GiB of weights
        #[arg(long)]
        digest: bool,
    },
    /// Name the tensors that differ between two models, and by how much
    Diff {
        #[command(flatten)]
        examine: Examine,
        /// The model to compare it with
        other: String,
    },
    /// Read every byte of a model, and check every checksum
    Verify(Examine),
    /// Write a model's weights, configuration and tokenizer as a checkpoint
    Import(Convert),
    /// Write a model as a Hugging Face folder
    Export {
        #[command(flatten)]
        convert: Convert,
        /// The type of the weights [default: as published, else as stored]
        #[arg(long, help_heading = None)]
        dtype: Option<WeightType>,
        /// The most bytes in one file [default: 4GiB]
        #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = None)]
        max_shard_size: Option<u64>,
        /// Stack each layer's experts in two tensors, which only transformers 5 reads
        #[arg(long, help_heading = None)]
        fuse_experts: bool,
        /// Write the moving average that the run kept with optim.ema_decay
        #[arg(long, help_heading = None)]
        ema: bool,
        /// Write only the adapters, as a folder for PEFT; without this they are merged into the weights
        #[arg(long, help_heading = None, conflicts_with_all = ["max_shard_size", "fuse_experts"])]
        adapter: bool,
    },
    /// Write the mean of several models' weights as a checkpoint
    Average {
        /// Models of one shape
        #[arg(value_name = "MODEL", required = true)]
        models: Vec<String>,
        /// Each model's weight in the mean, as in 1,1,2 [default: all equal]
        #[arg(
            long,
            value_name = "X,...",
            value_delimiter = ',',
            allow_hyphen_values = true
        )]
        weights: Option<Vec<f64>>,
        #[command(flatten)]
        output: Output,
    },
    /// Copy a checkpoint into the files that another layout would write
    Reshard {
        #[command(flatten)]
        convert: Convert,
        #[command(flatten)]
        layout: LayoutFlags,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum WeightType {
    F32,
    Bf16,
    F16,
}

impl From<WeightType> for Dtype {
    fn from(dtype: WeightType) -> Self {
        match dtype {
            WeightType::F32 => Self::F32,
            WeightType::Bf16 => Self::Bf16,
            WeightType::F16 => Self::F16,
        }
    }
}

#[derive(Args)]
pub(super) struct Examine {
    /// The model
    model: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Memory for reading weights
    #[arg(long, value_name = "SIZE", default_value_t)]
    memory_budget: Budget,
    #[command(flatten)]
    base: BaseFlag,
}

#[derive(Args)]
pub(super) struct Convert {
    /// The model
    model: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct Output {
    /// A new or empty folder, or an s3:// URL
    #[arg(long, value_name = "DIR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    to: String,
    /// Replace a checkpoint or export that Ashloom wrote in that folder, and leave all other files
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    common: CommonFlags,
}

impl Output {
    fn destination(&self) -> Result<Destination> {
        let mut to = Destination::from(Location::parse(&self.to)?);
        to.overwrite = self.overwrite;
        Ok(to)
    }
}

fn average(
    registry: &Registry,
    names: &[String],
    weights: Option<Vec<f64>>,
    output: &Output,
) -> Result<()> {
    let weights = weights.unwrap_or_else(|| vec![1.0; names.len()]);
    if weights.len() != names.len() {
        return Err(Error::Input(format!(
            "--weights has {} numbers for {} models; give one for each",
            weights.len(),
            names.len()
        )));
    }
    let mut config = RunConfig::default();
    output.common.apply(&mut config)?;
    let registry = output.common.base.applied_to(registry);

    let mut models = Vec::new();
    for (name, weight) in names.iter().zip(weights) {
        models.push((registry.resolve(name)?, weight));
    }
    let to = output.destination()?;
    convert::average(&models, &to, &config)?;
    print(&format!("wrote {}\n", to.folder))
}

impl Convert {
    fn run(
        &self,
        registry: &Registry,
        mut config: RunConfig,
        convert: impl Fn(&ModelSource, &Destination, &RunConfig) -> Result<()>,
    ) -> Result<()> {
        self.output.common.apply(&mut config)?;
        let registry = &self.output.common.base.applied_to(registry);
        let to = self.output.destination()?;
        registry.rereading(&self.model, || {
            convert(&registry.resolve(&self.model)?, &to, &config)
        })?;
        print(&format!("wrote {}\n", to.folder))
    }
}

impl Examine {
    fn inspect(&self, registry: &Registry, needs_digest: bool) -> Result<()> {
        let registry = &self.base.applied_to(registry);
        let digest = || convert::digest(registry, &self.model, self.memory_budget);
        let read = || {
            let mut found = convert::inspect(registry, &self.model, self.memory_budget)?;
            if needs_digest {
                found.digest = Some(digest()?);
            } else if found.kind != "config" && found.parameters <= MOST_WEIGHTS_READ_UNASKED {
                // A damaged checkpoint is still worth describing.
                found.digest = digest().ok();
            }
            Ok(found)
        };
        self.print(&registry.rereading(&self.model, read)?)
    }

    fn diff(&self, registry: &Registry, other: &str) -> Result<()> {
        let registry = &self.base.applied_to(registry);
        self.print(&convert::diff(
            registry,
            &self.model,
            other,
            self.memory_budget,
        )?)
    }

    fn print(&self, result: &(impl Serialize + Display)) -> Result<()> {
        match self.json {
            true => print(&json_line(result)),
            false => print(&result.to_string()),
        }
    }

    fn verify(&self, registry: &Registry) -> Result<()> {
        let registry = &self.base.applied_to(registry);
        let read = || convert::verify(registry, &self.model, self.memory_budget);
        let found = registry.rereading(&self.model, read)?;
        let location = found.location;
        let tensors = found.tensors.len();
        let bytes = found.bytes;
        // Only Ashloom's own format has a version, and checksums.
        let has_checksums = found.format_version.is_some();

        let text = if self.json {
            json_line(&serde_json::json!({
                "ok": true,
                "location": location,
                "tensors": tensors,
                "bytes": bytes,
                "checksums": has_checksums,
            }))
        } else if has_checksums {
            format!("ok: every checksum of {location} matches ({tensors} tensors, {bytes} bytes)\n")
        } else {
            format!(
                "ok: {location} is whole ({tensors} tensors, {bytes} bytes); it has no checksums\n"
            )
        };
        print(&text)
    }
}

impl Checkpoint {
    pub(super) fn run(self, registry: &Registry) -> Result<()> {
        let mut config = RunConfig::default();
        match self {
            Self::Inspect { examine, digest } => examine.inspect(registry, digest),
            Self::Diff { examine, other } => examine.diff(registry, &other),
            Self::Verify(command) => command.verify(registry),
            Self::Import(command) => command.run(registry, config, convert::import),
            Self::Average {
                models,
                weights,
                output,
            } => average(registry, &models, weights, &output),
            Self::Reshard {
                convert: command,
                layout,
            } => {
                layout.apply(&mut config)?;
                command.run(registry, config, convert::reshard)
            }
            Self::Export {
                convert: command,
                dtype,
                max_shard_size,
                fuse_experts,
                ema,
                adapter,
            } => {
                config.load.ema = ema;
                let mut options = Export::default();
                options.dtype = dtype.map(Dtype::from);
                options.adapter = adapter;
                options.fuse_experts = fuse_experts;
                override_with! { options.shard_bytes => max_shard_size }
                command.run(registry, config, |source, to, config| {
                    convert::export(source, to, config, &options)
                })
            }
        }
    }
}
