//! The training loop of one rank.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ashloom_parallel::comm::Communicator;
use ashloom_parallel::{Engine, EngineBuilder, HookError, Save, SaveReport};
use ashloom_store::Retention;
use indicatif::BinaryBytes;

use super::attempt::{Attempt, Damage};
use super::{Moment, Plan, Start, TrainHook};
use crate::data::{DataSource, Prefetcher};
use crate::evaluate::{Evaluation, score};
use crate::optim::LrSchedule;
use crate::run::{Log, MetricsFile, Progress, RunState, StepMetrics};
use crate::{Error, Result};

/// What all ranks of one attempt are given.
pub(super) struct Shared<'a> {
    pub plan: &'a Plan<'a>,
    pub start: &'a Start,
    pub notes: &'a [String],
    pub lr_schedule: &'a dyn LrSchedule,
    pub last_step: u64,
}

struct Rank<'a> {
    shared: &'a Shared<'a>,
    engine: Engine,
    state: RunState,
    batches: Prefetcher,
    log: &'a Log,
    progress: Progress,
    /// On rank 0 only.
    metrics_file: Option<MetricsFile>,
    /// This step's line so far.
    metrics: StepMetrics,
    wants_stop: bool,
    /// When the last save started, and its step.
    last_save: (Instant, u64),
}

pub(super) fn say_finished(plan: &Plan, start: &Start, notes: &[String]) {
    let progress = Progress::new(
        "step",
        0,
        1,
        !plan.trainer.is_quiet && plan.job.index() == 0,
    );
    notes.iter().for_each(|note| progress.say(note));
    progress.say(&format!("the run is already at step {}", start.state.step));
}

impl Shared<'_> {
    /// Returns the last state, and whether the stop flag ended the run early.
    pub(super) fn rank_main(
        &self,
        engine: &EngineBuilder,
        world: Arc<dyn Communicator>,
    ) -> Attempt<(RunState, bool)> {
        let (log, is_first) = (
            Log::append_to(&self.plan.folder.log(world.rank()))?,
            world.rank() == 0,
        );
        let run = || {
            // Nothing in the run folder changes until every rank has its weights.
            let built = Damage::share(engine.build(world.clone()).map_err(Error::from), |own| {
                let all =
                    world.exchange("starting", serde_json::to_vec(&own).unwrap_or_default())?;
                Ok(all
                    .iter()
                    .map(|bytes| serde_json::from_slice(bytes).ok().flatten())
                    .collect())
            });
            let (engine, state) = match built? {
                Ok(engine) => (engine, self.start.state.clone()),
                Err(damage) => return Ok(Err(damage)),
            };
            self.take_over(&engine)?;
            let metrics_file = is_first.then(|| self.prepare_folder()).transpose()?;
            let progress = Progress::new(
                "step",
                state.step,
                self.last_step,
                is_first && !self.plan.trainer.is_quiet,
            );
            let (metrics, last_save) = (StepMetrics::default(), (Instant::now(), state.step));
            let (run, steps) = (&state.config.run, self.last_step - state.step);
            let (mixture, rows) = (
                self.plan.data.train.clone(),
                (run.batch, engine.rows(run.batch)),
            );
            Rank {
                shared: self,
                batches: Prefetcher::start(mixture, run.seed, state.position(), rows, steps)?,
                engine,
                state,
                log: &log,
                progress,
                metrics_file,
                metrics,
                wants_stop: false,
                last_save,
            }
            .run()
            .map(Ok)
        };
        run().inspect_err(|error| log.line(&format!("error: {error}")))
    }

    /// Makes this attempt the checkpoints' owner, which also shows whether all ranks see the same ones.
    fn take_over(&self, engine: &Engine) -> Result<()> {
        let series = &self.plan.series;
        if engine.rank() == 0 {
            series.take_over()?;
        }
        engine.exchange("taking over", ())?;
        match engine
            .exchange("looking for the checkpoints", series.is_owned()?)?
            .iter()
            .position(|&sees| !sees)
        {
            Some(rank) => Err(Error::Input(format!(
                "rank {rank} does not see what rank 0 wrote to {}; use a folder that all ranks share, \
                 or an object store with checkpoint.url",
                series.root()
            ))),
            None => Ok(()),
        }
    }

    fn prepare_folder(&self) -> Result<MetricsFile> {
        let (Plan { folder, series, .. }, state) = (self.plan, &self.start.state);
        series.settle()?;
        // Oldest first, so that a kill halfway leaves the run as it was.
        for step in series
            .steps()?
            .into_iter()
            .filter(|&step| step > state.step)
        {
            series.set_aside(step, "superseded")?;
        }
        folder.write_config(&state.config)?;
        MetricsFile::continue_after(folder.metrics(), state.step)
    }
}

impl Rank<'_> {
    fn run(mut self) -> Result<(RunState, bool)> {
        self.introduce();
        loop {
            self.train_step()?;
            self.validate()?;
            let (step, saving) = (self.state.step, &self.state.config.checkpoint);
            let is_overdue = saving.every_minutes > 0.0
                && self.last_save.0.elapsed().as_secs_f64() >= 60.0 * saving.every_minutes;
            let is_regular =
                step.is_multiple_of(saving.every) || step.is_multiple_of(saving.keep_every);
            // Clocks and hooks may differ between ranks, so they agree on what to do.
            let (is_last, is_flagged) = (
                step == self.shared.last_step,
                self.shared.plan.trainer.stop_flag.load(Ordering::Relaxed),
            );
            let [mut stops, is_overdue, is_flagged] =
                self.any_rank([self.wants_stop || is_last, is_overdue, is_flagged])?;
            let saves = stops || is_flagged || is_overdue || is_regular;
            if saves {
                self.call_hooks(|hook, moment| hook.before_save(moment))?;
                [stops] = self.any_rank([stops || is_flagged || self.wants_stop])?;
            }
            self.report()?;
            if saves {
                self.finish_save()?;
                self.start_save()?;
            }
            if stops || !self.engine.is_saving() || !self.state.config.checkpoint.background {
                self.finish_save()?;
            }
            if stops {
                self.metrics_file
                    .iter()
                    .filter_map(MetricsFile::curve)
                    .for_each(|curve| self.progress.say(&curve));
                return Ok((self.state, is_flagged && !is_last));
            }
        }
    }

    fn train_step(&mut self) -> Result<()> {
        let (
            started,
            Shared {
                plan, lr_schedule, ..
            },
        ) = (Instant::now(), self.shared);
        let (step, config) = (self.state.step + 1, &self.state.config);
        let (batch, clip, (samples, position)) =
            (config.run.batch, config.optim.clip, self.batches.next()?);
        let first_row = self.engine.rows(batch).start;
        let sample = |row: usize| Ok::<_, Error>(samples[row - first_row].clone());
        let micro_batches = self.engine.micro_batches(batch, plan.micro_batch, sample)?;
        let losses = self.engine.forward_backward(step, &micro_batches)?;
        let (grad_norm, lr) = (self.engine.gradient_norm()?, lr_schedule.lr(step));

        let is_finite = grad_norm.is_finite() && losses.loss.is_finite();
        let skipped = match losses.targets {
            0 => Some("every target is masked"),
            _ => (!is_finite).then_some("the gradient is not finite"),
        };
        let state = &mut self.state;
        (state.step, state.tokens) = (step, state.tokens + losses.tokens);
        state.move_to(position);
        (state.skips, state.loss, state.val_loss) = (
            if is_finite { 0 } else { state.skips + 1 },
            is_finite.then_some(losses.loss),
            None,
        );
        self.metrics = StepMetrics {
            step,
            loss: losses.loss,
            grad_norm,
            lr,
            tokens: state.tokens,
            skipped,
            named: losses.terms,
            ..Default::default()
        };
        self.call_hooks(|hook, moment| hook.after_gradients(moment))?;
        match skipped {
            Some(reason) => self.say(&format!(
                "warning: skipped the update of step {step}: {reason}"
            )),
            None => {
                // The small addend is PyTorch's.
                self.engine.update(
                    lr,
                    if clip > 0.0 {
                        (clip / (grad_norm + 1e-6)).min(1.0)
                    } else {
                        1.0
                    },
                )?;
                self.call_hooks(|hook, moment| hook.after_update(moment))?;
            }
        }
        self.metrics.tokens_per_second = losses.tokens as f64 / started.elapsed().as_secs_f64();
        self.metrics.model_flops_per_second = self.metrics.tokens_per_second * plan.flops_per_token;
        if self.state.skips >= self.state.config.optim.max_skips {
            self.report()?;
            self.finish_save()?;
            self.engine.exchange("giving up", ())?;
            return Err(Error::Diverged(format!(
                "training diverged at step {step}: the gradient was not finite for {} steps in a row. \
                 Resume with a lower --lr and --allow-change, from an earlier checkpoint if need be",
                self.state.skips
            )));
        }
        Ok(())
    }

    fn validate(&mut self) -> Result<()> {
        let (plan, step, config) = (self.shared.plan, self.state.step, &self.state.config);
        if plan.data.validation.is_empty()
            || !(step == config.run.steps || step.is_multiple_of(config.eval.every))
        {
            return Ok(());
        }
        let most = if step == config.run.steps {
            u64::MAX
        } else {
            config.eval.batches.saturating_mul(config.run.batch as u64)
        };
        let mut pooled = Vec::new();
        for set in &plan.data.validation {
            let scores = score(
                &self.engine,
                &*set.data,
                most,
                step,
                (config.run.batch, plan.micro_batch),
                |_, _| (),
            )?;
            self.metrics.named.extend(
                set.name
                    .iter()
                    .map(|name| (format!("val_loss/{name}"), scores.loss)),
            );
            pooled.extend(set.is_pooled.then_some(scores));
        }
        let loss = Evaluation::pooled(&pooled).loss;
        (self.metrics.val_loss, self.state.val_loss) =
            (Some(loss), loss.is_finite().then_some(loss));
        self.call_hooks(|hook, moment| hook.after_evaluation(moment))
    }

    fn start_save(&mut self) -> Result<()> {
        let (source, series, step) = (
            &self.shared.start.source,
            self.shared.plan.series.clone(),
            self.state.step,
        );
        let settings = &self.state.config.checkpoint;
        let (retention, sync_metrics) = (
            Retention::new(settings.keep, settings.keep_every),
            self.metrics_file
                .as_ref()
                .map(MetricsFile::syncer)
                .transpose()?,
        );
        let save = Save::new(series.staging(step))
            .budget(settings.memory_budget)
            .metadata(
                source
                    .metadata(source.context_len)
                    .into_iter()
                    .chain([self.state.metadata()?]),
            )
            .files(source.files().clone())
            .commit_with(move |manifest| {
                sync_metrics
                    .map_or(Ok(()), |sync| sync())
                    .and_then(|()| series.commit(step, manifest, retention))
            });
        self.last_save = (Instant::now(), step);
        Ok(self.engine.start_save(save)?)
    }

    fn finish_save(&mut self) -> Result<()> {
        if let Some(SaveReport {
            bytes,
            duration,
            pause,
            peak_memory,
            ..
        }) = self.engine.finish_save()?
        {
            let (checkpoint, [bytes, memory]) = (
                self.shared.plan.series.at(self.last_save.1),
                [bytes, peak_memory].map(BinaryBytes),
            );
            let [duration, pause] = [duration, pause].map(|time| time.as_secs_f64());
            self.say(&format!(
                "saved {checkpoint}: {bytes} in {duration:.2} s, paused {pause:.3} s, peak memory {memory}"
            ));
        }
        Ok(())
    }

    fn any_rank<const N: usize>(&self, own: [bool; N]) -> Result<[bool; N]> {
        let all = self.engine.exchange("the end of a step", own.to_vec())?;
        Ok(std::array::from_fn(|flag| {
            all.iter().any(|flags| flags.get(flag) == Some(&true))
        }))
    }

    fn call_hooks(
        &mut self,
        call: impl Fn(&dyn TrainHook, &mut Moment) -> Result<(), HookError>,
    ) -> Result<()> {
        for hook in &self.shared.plan.trainer.hooks {
            let state = self.state.hooks.entry(hook.name().to_owned()).or_default();
            let mut moment = Moment {
                engine: &self.engine,
                metrics: &mut self.metrics,
                state,
                stop: &mut self.wants_stop,
            };
            call(&**hook, &mut moment)
                .map_err(|source| ashloom_parallel::Error::hook(hook.name(), source))?;
        }
        Ok(())
    }

    fn introduce(&self) {
        let (
            Shared {
                plan, start, notes, ..
            },
            layout,
        ) = (self.shared, self.engine.layout());
        notes.iter().for_each(|note| self.say(note));
        self.log.line(&format!(
            "rank {} of {}, process {}, {} thread(s)",
            self.engine.rank(),
            layout.ranks(),
            std::process::id(),
            rayon::current_num_threads()
        ));
        if plan.job.processes() > 1 {
            self.say(&format!(
                "{}; rank 0 has {} thread(s)",
                plan.job.describe(),
                rayon::current_num_threads()
            ));
        }
        self.say(&format!(
            "training {} parameters on {} samples; {layout}; micro-batches of {}; {} on {}",
            plan.source.model().param_count(),
            plan.data
                .train
                .sources()
                .map(DataSource::count)
                .sum::<u64>(),
            plan.micro_batch,
            plan.config.run.precision,
            self.engine.device_name()
        ));
        if !plan.config.run.device.is_cpu() {
            let names: Vec<_> = self
                .engine
                .fast_paths()
                .iter()
                .map(|path| path.name())
                .collect();
            self.say(&format!(
                "fast paths: {}",
                if names.is_empty() {
                    "none".into()
                } else {
                    names.join(" ")
                }
            ));
        }
        for warning in self.engine.warnings() {
            self.log.line(&format!("warning: {warning}"));
        }
        start
            .checkpoint
            .iter()
            .for_each(|checkpoint| self.say(&format!("resuming from {checkpoint}")));
        start
            .changes
            .iter()
            .for_each(|change| self.say(&format!("accepted a change: {change}")));
    }

    fn report(&mut self) -> Result<()> {
        let metrics = &self.metrics;
        if let Some(line) = self.progress.advance(
            metrics.step,
            &metrics.to_string(),
            metrics.val_loss.is_some(),
        ) {
            self.log.line(&line);
        }
        self.metrics_file
            .as_mut()
            .map_or(Ok(()), |file| file.append(metrics))
    }

    fn say(&self, text: &str) {
        self.log.line(text);
        self.progress.say(text);
    }
}
