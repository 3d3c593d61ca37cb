//! What a rank does before its first step.
//!
//! The order matters. Every rank first builds its engine, which reads the checkpoint. Only when all
//! ranks have succeeded does rank 0 take over the checkpoints and change the run folder, so an
//! attempt that cannot start leaves the run as it was.

use std::sync::Arc;

use ashloom_parallel::comm::Communicator;
use ashloom_parallel::{Engine, EngineBuilder};

use super::damage::{Damage, Outcome};
use super::plan::Plan;
use super::start::Start;
use crate::data::DataSource;
use crate::lora::Adapters;
use crate::optim::LrSchedule;
use crate::progress::describe_fast_paths;
use crate::run::{ACCEPTED_CHANGE, Log, MetricsFile, RESUMING_FROM};
use crate::{Error, Result};

/// What all ranks of one attempt are given.
pub(super) struct Attempt<'a> {
    pub plan: &'a Plan<'a>,
    pub start: &'a Start,
    /// Remarks and warnings to show before the first step.
    pub notes: &'a [String],
    pub lr_schedule: &'a dyn LrSchedule,
    /// The run's last step, or the earlier step to stop after.
    pub last_step: u64,
}

/// Builds this rank's engine and loads its weights, then hears whether any rank met a damaged file.
pub(super) fn build_engine(
    builder: &EngineBuilder,
    world: &Arc<dyn Communicator>,
) -> Result<Outcome<Engine>> {
    let built = builder.build(world.clone()).map_err(Error::from);

    // A rank that failed has no engine to exchange through, so the findings travel as plain bytes.
    Damage::share(built, |own_damage| {
        let message = serde_json::to_vec(&own_damage).unwrap_or_default();
        let messages = world.exchange("starting", message)?;
        let findings = messages
            .iter()
            .map(|bytes| serde_json::from_slice(bytes).ok().flatten());
        Ok(findings.collect())
    })
}

impl Attempt<'_> {
    /// Marks this attempt as the owner of the checkpoints. A rank that cannot see the mark does not
    /// share its storage with rank 0, and could not save.
    pub(super) fn take_over_checkpoints(&self, engine: &Engine) -> Result<()> {
        let series = &self.plan.series;
        if engine.rank() == 0 {
            series.take_over()?;
        }
        // A barrier, so that no rank looks for the mark before rank 0 has written it.
        engine.exchange("taking over", ())?;

        let sees_mark = engine.exchange("looking for the checkpoints", series.is_owned()?)?;
        match sees_mark.iter().position(|&sees| !sees) {
            Some(rank) => Err(Error::Input(format!(
                "rank {rank} does not see what rank 0 wrote to {}; use a folder that all ranks share, \
                 or an object store with checkpoint.url",
                series.root()
            ))),
            None => Ok(()),
        }
    }

    /// Takes the run folder back to the starting step, and opens the metrics. For rank 0 only.
    pub(super) fn prepare_folder(&self, say: impl Fn(&str)) -> Result<MetricsFile> {
        let Plan { folder, series, .. } = self.plan;
        let state = &self.start.state;
        series.settle()?;

        // The oldest goes first, so that after a kill halfway the newest checkpoint is unchanged.
        for step in series.steps()? {
            if step > state.step {
                series.set_aside(step, "superseded")?;
            }
        }

        folder.write_config(&state.config)?;
        if state.step == 0
            && let Some(path) = folder.set_metrics_aside()?
        {
            say(&format!(
                "the folder has metrics but no checkpoint, so the run starts again; they are now in {}",
                path.display()
            ));
        }
        MetricsFile::continue_after(folder.metrics(), state.step)
    }

    /// Describes the run. Lines given to `say` are for the user; the others go only to the `log`.
    pub(super) fn introduce(&self, engine: &Engine, log: &Log, say: impl Fn(&str)) {
        let plan = self.plan;
        let layout = engine.layout();
        for note in self.notes {
            say(note);
        }

        let threads = rayon::current_num_threads();
        log.line(&format!(
            "rank {} of {}, process {}, {threads} thread(s)",
            engine.rank(),
            layout.ranks(),
            std::process::id(),
        ));
        if plan.job.processes() > 1 {
            let launcher = plan.job.describe();
            say(&format!("{launcher}; rank 0 has {threads} thread(s)"));
        }

        let model = plan.source.model();
        let params = model.params().iter().zip(&plan.training);
        let trained: u64 = params
            .filter(|(_, training)| training.is_some())
            .map(|(param, _)| param.count() as u64)
            .sum();
        let mut parameters = trained.to_string();
        if trained < model.param_count() {
            parameters += &format!(" of {}", model.param_count());
        }
        let samples: u64 = plan.data.train.sources().map(DataSource::count).sum();
        say(&format!(
            "training {parameters} parameters on {samples} samples; {layout}; micro-batches of {}; {} on {}",
            plan.micro_batch,
            plan.config.run.precision,
            engine.device_name()
        ));
        let run = &self.start.state.config.run;
        if run.derives_steps() {
            say(&format!(
                "the run takes {} steps of {} samples",
                run.steps, run.batch
            ));
        }
        if plan.source.adapters.is_some() {
            say(&format!(
                "with {}",
                Adapters::describe(plan.source.adapters.as_ref())
            ));
        }
        if !plan.config.run.device.is_cpu() {
            let fast_paths = describe_fast_paths(engine.fast_paths());
            say(&format!("fast paths: {fast_paths}"));
        }
        for warning in engine.warnings() {
            log.line(&format!("warning: {warning}"));
        }

        if let Some(checkpoint) = &self.start.checkpoint {
            say(&format!("{RESUMING_FROM}{checkpoint}"));
        }
        for change in &self.start.changes {
            say(&format!("{ACCEPTED_CHANGE}{change}"));
        }
        if let Some(warning) = self.learning_rate_jump() {
            say(&warning);
        }
    }

    /// A warning if the next step's rate is far above the last step's, as when a run whose rate has
    /// decayed is extended.
    fn learning_rate_jump(&self) -> Option<String> {
        let step = self.start.state.step;
        let earlier_config = self.start.earlier_config.as_ref()?;
        let earlier_schedule = self.plan.options.lr_schedule(earlier_config).ok()?;
        let before = earlier_schedule.lr(step);
        let after = self.lr_schedule.lr(step + 1);

        // A warm-up may double the rate from one step to the next, so only a changed run counts.
        let is_jump = !self.start.changes.is_empty() && after > 2.0 * before;
        is_jump.then(|| {
            format!(
                "warning: the learning rate jumps from {before:.3e} at step {step} to {after:.3e} at \
                 the next; to avoid that, lower --lr, or --resume-from a checkpoint before the decay"
            )
        })
    }
}
