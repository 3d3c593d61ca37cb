//! What a run measures every `eval.every` steps: its loss on held-out data, and what it writes after some prompts.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use ashloom_parallel::Engine;

use super::plan::Plan;
use crate::evaluate::{BatchSizes, Score, score};
use crate::run::{LoggedSample, RunState};
use crate::{Error, Result};

/// Scores the validation sets, and returns `val_loss`. The other scores go into `named`. Collective.
pub(super) fn measure(
    plan: &Plan,
    engine: &Engine,
    state: &RunState,
    named: &mut BTreeMap<String, f64>,
) -> Result<f64> {
    let config = &state.config;
    // Only the last validation covers all held-out data.
    let max_samples = if state.step == config.run.steps {
        u64::MAX
    } else {
        config.eval.batches.saturating_mul(config.run.batch as u64)
    };
    let sizes = BatchSizes {
        batch: config.run.batch,
        micro_batch: plan.micro_batch,
    };

    let mut pooled_scores = Vec::new();
    for set in &plan.data.validation {
        let scores = score(
            engine,
            &*set.data,
            max_samples,
            state.step,
            sizes,
            |_, _| (),
        )?;
        if let Some(name) = &set.name {
            named.insert(format!("val_loss/{name}"), scores.loss());
        }
        if set.is_pooled {
            pooled_scores.push(scores);
        }
    }

    let pooled = Score::pooled(&pooled_scores);
    if plan.choice.objective.is_some() {
        for (name, mean) in pooled.term_means() {
            named.insert(format!("val_{name}"), mean);
        }
    }
    Ok(pooled.loss())
}

/// The continuations of the prompts in `eval.sample`, by a model that sees `window` tokens. Collective.
pub(super) fn samples(plan: &Plan, engine: &Engine, window: usize) -> Result<Vec<LoggedSample>> {
    let Some(sampler) = &plan.sampler else {
        return Ok(Vec::new());
    };

    let mut samples = Vec::new();
    for prompt in &plan.config.eval.sample {
        let tokens = sampler.encode_prompt(prompt)?;
        let mut generation = engine.generation(window);
        match sampler.continue_one(engine, &mut generation, 0, &tokens, |_| {
            ControlFlow::Continue(())
        }) {
            Ok(completion) => samples.push(LoggedSample {
                prompt: prompt.clone(),
                completion: completion.text,
            }),
            // Whether the run has diverged is for its steps to show.
            Err(Error::Diverged(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(samples)
}
