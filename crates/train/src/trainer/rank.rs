//! The training loop of one rank.
//!
//! Every rank runs the same loop: take a step, validate if due, report, and save if due. The engine
//! does all communication for data, tensor and pipeline parallelism, so the loop is the same under
//! every layout.
//!
//! The loss and the gradient norm are global, so all ranks skip the same updates without asking
//! each other. Clocks, signals and hooks are local, so the ranks vote on whether to save or stop.
//!
//! A checkpoint is written in the background while the next steps run. At most one save is under
//! way, and a step's metrics reach the disk before its checkpoint is committed.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ashloom_parallel::comm::Communicator;
use ashloom_parallel::{Engine, EngineBuilder, HookError, Losses, Save};
use ashloom_store::Retention;
use indicatif::BinaryBytes;

use super::damage::Outcome;
use super::divergence::{self, Symptom};
use super::hooks::{Moment, TrainHook};
use super::setup::{Attempt, build_engine};
use super::summary::Summary;
use super::{param_norms, validation};
use crate::data::{Prefetcher, tokens_without_padding, trim_pairs};
use crate::optim::clip_scale;
use crate::progress::Progress;
use crate::run::{Best, Log, MetricsFile, RunState, StepMetrics};
use crate::{Error, Result};

/// The name of the vote on whether to save or stop, in messages.
const END_OF_STEP: &str = "the end of a step";

/// The whole life of one rank in one attempt. An error is also written to the rank's log.
pub(super) fn rank_main(
    attempt: &Attempt,
    builder: &EngineBuilder,
    world: Arc<dyn Communicator>,
) -> Result<Outcome<Summary>> {
    let log = Log::append_to(&attempt.plan.folder.log(world.rank()))?;
    let train = || match build_engine(builder, &world)? {
        Outcome::Done(engine) => Rank::new(attempt, engine, &log)?.run().map(Outcome::Done),
        Outcome::Damaged(damage) => Ok(Outcome::Damaged(damage)),
    };
    train().inspect_err(|error| log.line(&format!("error: {error}")))
}

struct Rank<'a> {
    attempt: &'a Attempt<'a>,
    engine: Engine,
    state: RunState,
    batches: Prefetcher,
    log: &'a Log,
    progress: Progress,
    /// On rank 0 only.
    metrics_file: Option<MetricsFile>,
    /// The current step's line of `metrics.jsonl`, so far.
    metrics: StepMetrics,
    /// Whether a hook on this rank has asked to stop, or validation no longer improves.
    wants_stop: bool,
    /// What is wrong with the current step.
    symptom: Option<Symptom>,
    last_save: LastSave,
}

/// The newest save, which may still be under way. Before any save, the start of the attempt.
struct LastSave {
    step: u64,
    started: Instant,
    /// Whether the save kept an older checkpoint only because this one was not yet known to be good.
    has_spared: bool,
    /// Whether this is a checkpoint of the run, and no step has been judged since.
    awaits_verdict: bool,
}

/// What all ranks have agreed to do at the end of a step.
struct Decision {
    save: bool,
    stop: bool,
    /// Whether the stop flag ends the run before its last step.
    interrupted: bool,
}

impl<'a> Rank<'a> {
    fn new(attempt: &'a Attempt<'a>, engine: Engine, log: &'a Log) -> Result<Self> {
        let state = attempt.start.state.clone();
        let is_first_rank = engine.rank() == 0;

        attempt.take_over_checkpoints(&engine)?;
        // Every rank has its weights, so the checkpoint that they came from may now be removed.
        attempt.plan.source.lease.release();

        let is_shown = is_first_rank && !attempt.plan.options.is_quiet;
        let progress = Progress::new("step", state.step, state.config.run.steps, is_shown)
            .stopping_at(attempt.last_step);
        let metrics_file = if is_first_rank {
            Some(attempt.prepare_folder(|text| progress.say(text))?)
        } else {
            None
        };
        let last_save = LastSave {
            step: state.step,
            started: Instant::now(),
            has_spared: false,
            awaits_verdict: attempt.start.is_in_own_series,
        };

        let run = &state.config.run;
        let own_rows = engine.rows(run.batch);
        let steps_left = attempt.last_step - state.step;
        let batches = Prefetcher::start(
            attempt.plan.data.train.clone(),
            run.seed,
            state.position(),
            (run.batch, own_rows),
            steps_left,
        )?;

        Ok(Self {
            attempt,
            engine,
            state,
            batches,
            log,
            progress,
            metrics_file,
            metrics: StepMetrics::default(),
            wants_stop: false,
            symptom: None,
            last_save,
        })
    }

    fn run(mut self) -> Result<Summary> {
        self.attempt
            .introduce(&self.engine, self.log, |text| self.say(text));

        loop {
            self.train_step()?;
            self.validate_if_due()?;
            let decision = self.decide()?;
            self.report()?;

            if decision.save {
                self.finish_save()?;
                self.start_save(decision.stop)?;
            }

            // A background save that has ended is collected at once, so that an error shows early.
            let must_wait = decision.stop || !self.state.config.checkpoint.background;
            if must_wait || !self.engine.is_saving() {
                self.finish_save()?;
                self.remove_spared_checkpoint()?;
            }

            if decision.stop {
                self.check_last_step()?;
                return Ok(self.finish(decision.interrupted));
            }
        }
    }

    /// Forward, backward, clip and update, on one global batch.
    fn train_step(&mut self) -> Result<()> {
        let started = Instant::now();
        let plan = self.attempt.plan;
        let step = self.state.step + 1;

        // The prefetcher reads only this rank's rows of the global batch.
        let batch = self.state.config.run.batch;
        let (samples, data_position) = self.batches.next()?;
        let first_row = self.engine.rows(batch).start;
        let sample_at = |row: usize| Ok::<_, Error>(samples[row - first_row].clone());
        let mut micro_batches = self
            .engine
            .micro_batches(batch, plan.micro_batch, sample_at)?;
        // A captured graph has one shape.
        if !self.state.config.run.graphs {
            micro_batches = trim_pairs(micro_batches, &self.engine)?;
        }

        self.engine
            .set_epoch(plan.data.train.epochs_at(&self.state.position()));
        let mut losses = self.engine.forward_backward(step, &micro_batches)?;
        if plan.data.holds_pairs {
            losses.tokens = tokens_without_padding(&samples, &self.engine)?;
        }
        let grad_norm = self.engine.gradient_norm()?;
        let lr = self.attempt.lr_schedule.lr(step);

        let tokens = losses.tokens;
        self.state.move_to(data_position);
        self.record_step(step, losses, grad_norm, lr);
        let mut before_update = None;
        if step.is_multiple_of(self.state.config.run.param_norms_every) {
            before_update = Some(param_norms::log_gradients(
                &self.engine,
                &mut self.metrics.named,
            )?);
        }
        self.call_hooks(|hook, moment| hook.after_gradients(moment))?;

        if let Some(reason) = self.metrics.skipped {
            self.say(&format!(
                "warning: skipped the update of step {step}: {reason}"
            ));
        } else {
            let grad_scale = clip_scale(grad_norm, self.state.config.optim.clip);
            self.engine.update(lr, grad_scale)?;
            if let Some(before_update) = before_update {
                before_update.log_update(&self.engine, &mut self.metrics.named)?;
            }
            self.call_hooks(|hook, moment| hook.after_update(moment))?;
        }

        let tokens_per_second = tokens as f64 / started.elapsed().as_secs_f64();
        self.metrics.tokens_per_second = tokens_per_second;
        self.metrics.model_flops_per_second = tokens_per_second * plan.flops_per_token;

        // No further step will show what new settings did to the weights, so the batch is scored again.
        if self.is_first_under_new_settings()
            && step == self.attempt.last_step
            && self.symptom.is_none()
        {
            let after = self.engine.evaluate(step, &micro_batches)?;
            let vocab_size = plan.source.model().vocab_size();
            self.symptom = Symptom::of(after.loss, 0.0, self.state.first_loss, vocab_size);
            self.state.skips += u64::from(self.symptom.is_some());
        }
        self.check_divergence()
    }

    fn is_first_under_new_settings(&self) -> bool {
        let start = self.attempt.start;
        !start.changes.is_empty() && self.state.step == start.state.step + 1
    }

    /// Advances the run's state to `step`, and starts the step's metrics. The metrics also say
    /// whether the update is to be skipped.
    fn record_step(&mut self, step: u64, losses: Losses, grad_norm: f64, lr: f64) {
        let is_finite = grad_norm.is_finite() && losses.loss.is_finite();
        let skipped = if losses.targets == 0 {
            Some("every target is masked")
        } else if !is_finite && self.state.config.run.exact {
            Some("a gradient is not finite, or too large for the integers of --exact")
        } else if !is_finite {
            Some("the gradient is not finite")
        } else {
            None
        };

        if losses.targets > 0 || !is_finite {
            self.judge(losses.loss, grad_norm);
        }

        let state = &mut self.state;
        state.step = step;
        state.tokens += losses.tokens;
        state.loss = is_finite.then_some(losses.loss);
        state.val_loss = None;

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
    }

    /// Looks for signs of divergence. The first step after a save shows whether that checkpoint is good.
    fn judge(&mut self, loss: f64, grad_norm: f64) {
        let is_first_since_save = std::mem::take(&mut self.last_save.awaits_verdict);
        let state = &mut self.state;
        let vocab_size = self.attempt.plan.source.model().vocab_size();
        self.symptom = Symptom::of(loss, grad_norm, state.first_loss, vocab_size);
        if self.symptom.is_some() {
            state.skips += 1;
            return;
        }

        state.skips = 0;
        state.first_loss.get_or_insert(loss);
        if is_first_since_save {
            state.good_step = Some(self.last_save.step);
        }
    }

    /// Ends the run after `optim.max_skips` steps in a row with signs of divergence.
    fn check_divergence(&mut self) -> Result<()> {
        match self.symptom {
            Some(symptom) if self.state.skips >= self.state.config.optim.max_skips => {
                self.report()?;
                self.give_up(symptom)
            }
            _ => Ok(()),
        }
    }

    /// Does not let a run end as a success with ruined weights.
    fn check_last_step(&mut self) -> Result<()> {
        let is_last = self.state.step == self.attempt.last_step;
        match self.symptom {
            Some(symptom) if is_last && divergence::is_ruined(&self.state) => self.give_up(symptom),
            _ => Ok(()),
        }
    }

    fn give_up(&mut self, symptom: Symptom) -> Result<()> {
        self.finish_save()?;
        // A barrier: the first rank to fail stops the others, which may still be writing.
        self.engine.exchange("giving up", ())?;
        Err(symptom.error(&self.state, &self.attempt.plan.series))
    }

    fn validate_if_due(&mut self) -> Result<()> {
        let plan = self.attempt.plan;
        let state = &mut self.state;
        let step = state.step;
        if step != state.config.run.steps && !step.is_multiple_of(state.config.eval.every) {
            return Ok(());
        }

        let window = self.attempt.start.source.context_len;
        self.metrics.samples = validation::samples(plan, &self.engine, window)?;
        if plan.data.validation.is_empty() {
            return Ok(());
        }

        let val_loss = validation::measure(plan, &self.engine, state, &mut self.metrics.named)?;
        self.metrics.val_loss = Some(val_loss);
        state.val_loss = val_loss.is_finite().then_some(val_loss);
        if state.config.checkpoint.keep_best {
            Best::update(
                &mut state.best,
                step,
                val_loss,
                &plan.data.validation_fingerprint(),
            );
            self.wants_stop |= state.reason_to_stop_early().is_some();
        }
        self.call_hooks(|hook, moment| hook.after_evaluation(moment))
    }

    /// Agrees with the other ranks on whether to save and stop. Calls the `before_save` hooks.
    fn decide(&mut self) -> Result<Decision> {
        let step = self.state.step;
        let settings = &self.state.config.checkpoint;

        // These depend only on the step and on global losses, so they are the same on all ranks.
        let is_last = step == self.attempt.last_step;
        let is_scheduled =
            step.is_multiple_of(settings.every) || step.is_multiple_of(settings.keep_every);
        let is_best = self.state.best_step() == Some(step);

        // Clocks, signals and hooks may differ between ranks, so the ranks vote on these.
        let seconds_since_save = self.last_save.started.elapsed().as_secs_f64();
        let is_overdue =
            settings.every_minutes > 0.0 && seconds_since_save >= 60.0 * settings.every_minutes;
        let is_flagged = self.attempt.plan.options.stop_flag.load(Ordering::Relaxed);
        let [mut stop, is_overdue, is_flagged] = self.engine.any_rank(
            END_OF_STEP,
            [self.wants_stop || is_last, is_overdue, is_flagged],
        )?;

        let save = stop || is_flagged || is_overdue || is_scheduled || is_best;
        if save {
            // A `before_save` hook may ask to stop too, which takes a second vote.
            self.call_hooks(|hook, moment| hook.before_save(moment))?;
            [stop] = self
                .engine
                .any_rank(END_OF_STEP, [stop || is_flagged || self.wants_stop])?;
        }
        Ok(Decision {
            save,
            stop,
            interrupted: is_flagged && !is_last,
        })
    }

    /// Starts to write a checkpoint of the current step, in the background. `is_final` says that no
    /// further step will show whether the checkpoint is good.
    fn start_save(&mut self, is_final: bool) -> Result<()> {
        let step = self.state.step;
        let settings = &self.state.config.checkpoint;
        let source = &self.attempt.start.source;
        let series = self.attempt.plan.series.clone();

        let sync_metrics = match &self.metrics_file {
            Some(file) => Some(file.syncer()?),
            None => None,
        };

        // A final checkpoint is trusted if its step was sound, unless new settings are still untried.
        let is_untried = self.is_first_under_new_settings() && step != self.attempt.last_step;
        let is_trusted = is_final && self.symptom.is_none() && !is_untried;
        let mut retention = self.retention();
        if !is_trusted {
            retention.spared = self.state.good_step;
        }

        let save = Save::new(series.staging(step))
            .budget(settings.memory_budget)
            .metadata(source.metadata(source.context_len))
            .metadata([self.state.metadata()?])
            .files(source.files().clone())
            .commit_with(move |manifest| {
                // A run resumed from this checkpoint must find the metrics of every step up to it.
                if let Some(sync_metrics) = sync_metrics {
                    sync_metrics()?;
                }
                series.commit(step, manifest, retention)
            });

        self.last_save = LastSave {
            step,
            started: Instant::now(),
            has_spared: retention.spared.is_some(),
            awaits_verdict: true,
        };
        Ok(self.engine.start_save(save)?)
    }

    fn retention(&self) -> Retention {
        let settings = &self.state.config.checkpoint;
        let mut retention = Retention::new(settings.keep, settings.keep_every);
        retention.best = self.state.best_step();
        retention
    }

    /// Applies retention again once the last save is known to be good. No save may be under way.
    fn remove_spared_checkpoint(&mut self) -> Result<()> {
        let step = self.last_save.step;
        if !self.last_save.has_spared || self.state.good_step != Some(step) {
            return Ok(());
        }
        self.last_save.has_spared = false;
        if self.engine.rank() == 0 {
            self.attempt
                .plan
                .series
                .apply_retention(step, self.retention())?;
        }
        Ok(())
    }

    /// Waits for the save under way, if there is one, and reports it.
    fn finish_save(&mut self) -> Result<()> {
        let finished = self.engine.finish_save();
        // A save refuses values that are not finite, which may end the run before `optim.max_skips`.
        if finished.is_err() && self.symptom.is_some() {
            self.say(&divergence::remedy(&self.state, &self.attempt.plan.series));
        }
        let Some(report) = finished? else {
            return Ok(());
        };

        let checkpoint = self.attempt.plan.series.at(self.last_save.step);
        let bytes = BinaryBytes(report.bytes);
        let duration = report.duration.as_secs_f64();
        let pause = report.pause.as_secs_f64();
        let memory = BinaryBytes(report.peak_memory);
        self.say(&format!(
            "saved {checkpoint}: {bytes} in {duration:.2} s, paused {pause:.3} s, peak memory {memory}"
        ));
        Ok(())
    }

    /// Draws the loss curve, and sums up the run.
    fn finish(&self, interrupted: bool) -> Summary {
        if let Some(curve) = self.metrics_file.as_ref().and_then(MetricsFile::curve) {
            self.progress.say(&curve);
        }
        if let Some(reason) = self.state.reason_to_stop_early() {
            self.say(&reason);
        }
        let checkpoint = self.attempt.plan.series.at(self.state.step);
        Summary {
            interrupted,
            ..Summary::new(&self.state, checkpoint)
        }
    }

    fn call_hooks(
        &mut self,
        call: impl Fn(&dyn TrainHook, &mut Moment) -> Result<(), HookError>,
    ) -> Result<()> {
        for hook in &self.attempt.plan.options.hooks {
            let hook_state = self.state.hooks.entry(hook.name().to_owned()).or_default();
            let mut moment = Moment {
                engine: &self.engine,
                metrics: &mut self.metrics,
                state: hook_state,
                stop: &mut self.wants_stop,
            };
            let weights_set = self.engine.weights_set();
            if let Err(error) = call(hook.as_ref(), &mut moment) {
                return Err(ashloom_parallel::Error::hook(hook.name(), error).into());
            }
            if self.state.config.run.exact
                && self.engine.weights_set() > weights_set
                && !hook.is_exact()
            {
                return Err(Error::Input(format!(
                    "the hook `{}` sets weights, so the run may not be exact; if the new values are the same under every \
                     layout, return true from its `is_exact`, and otherwise leave out --exact",
                    hook.name()
                )));
            }
        }
        Ok(())
    }

    /// Shows the current step's metrics, and appends them to `metrics.jsonl`.
    fn report(&mut self) -> Result<()> {
        let metrics = &self.metrics;
        let status = metrics.to_string();
        let is_notable = metrics.val_loss.is_some();
        if let Some(line) = self.progress.advance(metrics.step, &status, is_notable) {
            self.log.line(&line);
        }
        for sample in &metrics.samples {
            // `{:?}` writes control characters as escapes, so that the model cannot steer the terminal.
            self.say(&format!(
                "sample: {:?} -> {:?}",
                sample.prompt, sample.completion
            ));
        }
        if let Some(file) = &mut self.metrics_file {
            file.append(metrics)?;
        }
        Ok(())
    }

    /// Writes a line to this rank's log, and on rank 0 also to standard error.
    fn say(&self, text: &str) {
        self.log.line(text);
        self.progress.say(text);
    }
}
