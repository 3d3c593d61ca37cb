//! Times training steps on random tokens. Nothing is read but the model's weights, and nothing is written.

use std::fmt;
use std::time::Instant;

use ashloom_core::{Batch, Key, Sample, host};
use ashloom_parallel::estimate::flops_per_token;
use ashloom_parallel::{DeviceProfile, Engine, FastPath, Job, KernelTime, Precision, launch};
use indicatif::BinaryBytes;
use serde::Serialize;

use crate::{Error, ModelSource, Result, RunConfig, memory, optim};

/// These compile the kernels, make the optimizer's state and fill the allocator's pools.
const WARM_UP_STEPS: u64 = 2;

/// Dense TFLOP/s in bf16 and in `f32` from NVIDIA's data sheets, by words that a device's name has. The first match counts.
const DATA_SHEETS: [(&str, f64, f64); 6] = [
    ("H100 PCIe", 756.0, 51.0),
    ("H100 NVL", 835.0, 60.0),
    ("H200 NVL", 835.0, 60.0),
    ("H100", 989.0, 67.0),
    ("H200", 989.0, 67.0),
    ("A100", 312.0, 19.5),
];

/// What a benchmark measured. Memory, launches and reads are those of rank 0.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Over all ranks, in the median step.
    pub tokens_per_second: f64,
    /// The model's floating-point operations a second, as a share of `peak_flops` on every rank.
    pub mfu: f64,
    /// Bytes: the most that tensors took on a GPU, or the process's peak on the CPU where the system tells it.
    pub peak_memory: Option<u64>,
    /// The most bytes that a GPU's allocator held.
    pub reserved_memory: Option<u64>,
    /// The kernels and vendor calls of a step, optimizer included; zero on the CPU.
    pub launches_per_step: u64,
    /// How often a step waits for a GPU to read from it.
    pub host_reads_per_step: u64,
    /// The time of the median step.
    pub step_seconds: f64,
    /// One rank's floating-point operations a second at its peak.
    pub peak_flops: f64,
    /// Where that figure is from.
    pub peak_source: &'static str,
    /// The device, in words.
    pub device: String,
    /// The fast GPU paths in use.
    pub fast_paths: Vec<FastPath>,
    /// The time of each kernel in one further step, in which each was waited for. The longest comes first.
    pub kernels: Vec<KernelTime>,
}

/// A step that is repeated.
struct Steps<'a> {
    config: &'a RunConfig,
    micro_batches: Vec<Batch>,
    done: u64,
}

impl Steps<'_> {
    /// A whole step, as the trainer takes it. Returns its time in seconds.
    fn take(&mut self, engine: &mut Engine) -> Result<f64> {
        let started = Instant::now();
        self.done += 1;
        engine.forward_backward(self.done, &self.micro_batches)?;
        let norm = engine.gradient_norm()?;
        if !norm.is_finite() {
            return Err(Error::Diverged(format!(
                "the gradient of step {} is not finite; lower optim.lr",
                self.done
            )));
        }
        let clip = self.config.optim.clip;
        engine.update(
            self.config.optim.lr,
            if clip > 0.0 {
                (clip / (norm + 1e-6)).min(1.0)
            } else {
                1.0
            },
        )?;
        // A GPU is still at work on the update, but the next step waits for it, so each time holds exactly one.
        Ok(started.elapsed().as_secs_f64())
    }
}

/// Times `config.run.steps` steps of `source` under `config`. Other processes than the first return `None`.
///
/// `peak_flops` is one rank's, for a device that has no known data sheet.
pub fn bench(
    source: &ModelSource,
    config: &RunConfig,
    peak_flops: Option<f64>,
) -> Result<Option<Report>> {
    let mut config = config.clone();
    let (job, _) = config.join_job()?;
    bench_in(job, source, &config, peak_flops).inspect_err(|_| job.fail())
}

fn bench_in(
    job: &Job,
    source: &ModelSource,
    config: &RunConfig,
    peak_flops: Option<f64>,
) -> Result<Option<Report>> {
    let source = source.configured(config)?;
    let model = source.model();
    let micro_batch = config.check_shape(model)?;
    config.check_training()?;
    let training = optim::assign(model, &config.optim, &Default::default())?;
    memory::check_training(job, &source, config, &training, micro_batch)?;
    let mut builder = source
        .engine(config)
        .training(|param| training[param.index()].clone());
    if config.run.graphs {
        builder = builder.graphs();
    }
    builder.check()?;

    let seq_len = config.seq_len(model);
    let random_sample = |row: usize| {
        let key = Key::new(config.run.seed).named("bench").at(row as u64);
        let tokens: Vec<_> = (0..=seq_len as u64)
            .map(|at| (key.at(at).bits() % model.vocab_size() as u64) as u32)
            .collect();
        Ok::<_, Error>(Sample::next_token(&tokens))
    };
    let mut reports = launch(config.parallel.ranks(), config.run.threads, |world| {
        let mut engine = builder.build(world)?;
        let micro_batches = engine.micro_batches(config.run.batch, micro_batch, random_sample)?;
        measure(
            &mut engine,
            Steps {
                config,
                micro_batches,
                done: 0,
            },
            peak_flops,
        )
    })?;
    Ok(reports.swap_remove(0))
}

fn measure(
    engine: &mut Engine,
    mut steps: Steps,
    given_peak: Option<f64>,
) -> Result<Option<Report>> {
    let run = &steps.config.run;
    for _ in 0..WARM_UP_STEPS {
        steps.take(engine)?;
    }
    let mut seconds = (0..run.steps)
        .map(|_| steps.take(engine))
        .collect::<Result<Vec<_>>>()?;
    seconds.sort_by(f64::total_cmp);
    let step_seconds = seconds[seconds.len() / 2];

    // At steps that are powers of two, the engine does extra work to test what the model claims about its axes.
    if (steps.done + 1).is_power_of_two() {
        steps.take(engine)?;
    }
    let reads_before = host::device_reads();
    let profile = if engine.rank() == 0 {
        let (stepped, profile) = engine.profile(|engine| steps.take(engine))?;
        stepped.map(|_| profile)?
    } else {
        steps.take(engine).map(|_| None)?
    };
    let host_reads_per_step = host::device_reads() - reads_before;
    let peak_memory = profile
        .as_ref()
        .map(|profile| profile.peak_bytes)
        .or_else(peak_of_process);

    // All ranks take part, since those that share a device share its speed too.
    let (peak_flops, peak_source) = match (
        given_peak,
        data_sheet_peak(engine.device_name(), run.precision),
    ) {
        (Some(given), _) => (given, "as given"),
        (None, Some(known)) => (known, "from the data sheet"),
        (None, None) => (
            engine.product_speed()?,
            "measured on a large matrix product",
        ),
    };
    if engine.rank() != 0 {
        return Ok(None);
    }
    let seq_len = steps.config.seq_len(engine.model());
    let tokens_per_second = (run.batch * seq_len) as f64 / step_seconds;
    let reserved_memory = profile.as_ref().map(|profile| profile.reserved_bytes);
    let DeviceProfile { kernels, .. } = profile.unwrap_or_default();
    Ok(Some(Report {
        tokens_per_second,
        mfu: tokens_per_second * flops_per_token(engine.model(), seq_len)
            / (peak_flops * engine.layout().ranks() as f64),
        peak_memory,
        reserved_memory,
        launches_per_step: kernels.iter().map(|kernel| kernel.launches).sum(),
        host_reads_per_step,
        step_seconds,
        peak_flops,
        peak_source,
        device: engine.device_name().to_owned(),
        fast_paths: engine.fast_paths().to_vec(),
        kernels,
    }))
}

fn data_sheet_peak(device: &str, precision: Precision) -> Option<f64> {
    let (_, bf16, f32) = DATA_SHEETS
        .into_iter()
        .find(|(name, ..)| device.contains(&format!("NVIDIA {name}")))?;
    Some(
        1e12 * if precision == Precision::Bf16 {
            bf16
        } else {
            f32
        },
    )
}

/// The peak resident memory of this process, on Linux.
fn peak_of_process() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?
        .trim()
        .strip_suffix(" kB")?;
    Some(kib.parse::<u64>().ok()? << 10)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "device         {}", self.device)?;
        writeln!(
            f,
            "tokens/s       {:.0}, at {:.1} ms a step",
            self.tokens_per_second,
            1e3 * self.step_seconds
        )?;
        let peak_tflops = self.peak_flops / 1e12;
        writeln!(
            f,
            "mfu            {:.1}% of {peak_tflops:.4} TFLOP/s, {}",
            100.0 * self.mfu,
            self.peak_source
        )?;
        if let Some(peak) = self.peak_memory {
            writeln!(f, "peak memory    {}", BinaryBytes(peak))?;
        }
        let Some(reserved) = self.reserved_memory else {
            return Ok(());
        };
        writeln!(f, "reserved       {}", BinaryBytes(reserved))?;
        writeln!(f, "launches       {} a step", self.launches_per_step)?;
        writeln!(f, "host reads     {} a step", self.host_reads_per_step)?;
        let names: Vec<_> = self.fast_paths.iter().map(|path| path.name()).collect();
        writeln!(
            f,
            "fast paths     {}",
            if names.is_empty() {
                "none".into()
            } else {
                names.join(" ")
            }
        )?;

        let total: f64 = self.kernels.iter().map(|kernel| kernel.seconds).sum();
        writeln!(
            f,
            "\n{:<28} {:>8} {:>10} {:>7}",
            "kernel", "launches", "ms", "share"
        )?;
        for KernelTime {
            name,
            launches,
            seconds,
        } in &self.kernels
        {
            let share = 100.0 * seconds / total.max(f64::MIN_POSITIVE);
            writeln!(
                f,
                "{name:<28} {launches:>8} {:>10.2} {share:>6.1}%",
                1e3 * seconds
            )?;
        }
        Ok(())
    }
}
