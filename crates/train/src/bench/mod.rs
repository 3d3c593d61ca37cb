//! Times training steps on random tokens. Nothing is read but the model's weights, and nothing is
//! written.

mod peak;
mod report;

use std::time::Instant;

use ashloom_core::{Batch, Key, Sample, host};
use ashloom_parallel::estimate::flops_per_token;
use ashloom_parallel::{DeviceProfile, Engine, Job, launch};
use peak::Peak;
pub use report::Report;

use crate::optim::clip_scale;
use crate::{Error, ModelSource, Result, RunConfig, memory, optim};

/// These compile the kernels, make the optimizer's state and fill the allocator's pools.
const WARM_UP_STEPS: u64 = 2;

/// Times `config.run.steps` steps of `source` under `config`. Processes other than the first return
/// `None`.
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

    let seq_len = config.seq_len(model) as u64;
    let random_sample = |row: usize| {
        let key = Key::new(config.run.seed).named("bench").at(row as u64);
        let token = |at| (key.at(at).bits() % model.vocab_size() as u64) as u32;
        let tokens: Vec<_> = (0..=seq_len).map(token).collect();
        Ok::<_, Error>(Sample::next_token(&tokens))
    };
    let mut reports = launch(config.parallel.ranks(), config.run.threads, |world| {
        let mut engine = builder.build(world)?;
        let micro_batches = engine.micro_batches(config.run.batch, micro_batch, random_sample)?;
        let steps = Steps {
            config,
            micro_batches,
            done: 0,
        };
        steps.measure(&mut engine, peak_flops)
    })?;
    Ok(reports.swap_remove(0))
}

/// A step that is repeated.
struct Steps<'a> {
    config: &'a RunConfig,
    micro_batches: Vec<Batch>,
    done: u64,
}

impl Steps<'_> {
    fn measure(mut self, engine: &mut Engine, given_peak: Option<f64>) -> Result<Option<Report>> {
        let run = &self.config.run;
        let step_seconds = self.median_seconds(engine)?;

        // At steps that are powers of two, the engine does extra work to test what the model claims
        // about its axes.
        if (self.done + 1).is_power_of_two() {
            self.take(engine)?;
        }
        let reads_before = host::device_reads();
        let profile = self.take_profiled(engine)?;
        let host_reads_per_step = host::device_reads() - reads_before;
        let peak_memory = match &profile {
            Some(profile) => Some(profile.peak_bytes),
            None => peak_of_process(),
        };

        let peak = Peak::of(engine, run.precision, given_peak)?;
        if engine.rank() != 0 {
            return Ok(None);
        }
        let seq_len = self.config.seq_len(engine.model());
        let tokens_per_second = (run.batch * seq_len) as f64 / step_seconds;
        let model_flops = tokens_per_second * flops_per_token(engine.model(), seq_len);
        let reserved_memory = profile.as_ref().map(|profile| profile.reserved_bytes);
        let kernels = profile.unwrap_or_default().kernels;
        Ok(Some(Report {
            tokens_per_second,
            mfu: model_flops / (peak.flops * engine.layout().ranks() as f64),
            peak_memory,
            reserved_memory,
            launches_per_step: kernels.iter().map(|kernel| kernel.launches).sum(),
            host_reads_per_step,
            step_seconds,
            peak_flops: peak.flops,
            peak_source: peak.source,
            device: engine.device_name().to_owned(),
            fast_paths: engine.fast_paths().to_vec(),
            kernels,
        }))
    }

    fn median_seconds(&mut self, engine: &mut Engine) -> Result<f64> {
        for _ in 0..WARM_UP_STEPS {
            self.take(engine)?;
        }
        let mut seconds = Vec::new();
        for _ in 0..self.config.run.steps {
            // A GPU is still at work on the update when a step returns. But the next step waits for
            // it, so each time holds exactly one.
            let started = Instant::now();
            self.take(engine)?;
            seconds.push(started.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[seconds.len() / 2])
    }

    /// A step whose kernels rank 0 records, if it is on a GPU.
    fn take_profiled(&mut self, engine: &mut Engine) -> Result<Option<DeviceProfile>> {
        if engine.rank() != 0 {
            self.take(engine)?;
            return Ok(None);
        }
        let (stepped, profile) = engine.profile(|engine| self.take(engine))?;
        stepped?;
        Ok(profile)
    }

    /// A whole step, as the trainer takes it.
    fn take(&mut self, engine: &mut Engine) -> Result<()> {
        self.done += 1;
        let step = self.done;
        engine.forward_backward(step, &self.micro_batches)?;
        let grad_norm = engine.gradient_norm()?;
        if !grad_norm.is_finite() {
            return Err(Error::Diverged(format!(
                "the gradient of step {step} is not finite; lower optim.lr"
            )));
        }
        let optim = &self.config.optim;
        Ok(engine.update(optim.lr, clip_scale(grad_norm, optim.clip))?)
    }
}

/// The peak resident memory of this process, on Linux.
fn peak_of_process() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    memory::bytes_in(&status, "VmHWM:")
}
