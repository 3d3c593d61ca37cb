//! Learning-rate schedules.
//!
//! A schedule is a pure function of the step, so a resumed run needs no scheduler state. Every
//! built-in schedule has three phases: a linear warm-up, a plateau at the peak, and a decay that
//! reaches the final rate at the last step.
//!
//! | name | the decay starts | its shape |
//! |---|---|---|
//! | `cosine` | after the warm-up | half a cosine wave |
//! | `linear` | after the warm-up | a line |
//! | `wsd` (warm-up, stable, decay) | `decay_steps` before the end | a line |
//! | `constant` | never | |

use std::f64::consts::PI;

use crate::config::OptimSection;
use crate::error::suggest;
use crate::{Error, Result};

/// The learning rate as a function of the step. Closures are schedules too.
#[doc(alias = "LRScheduler")]
pub trait LrSchedule: Send + Sync {
    /// The rate at `step`, which counts from 1.
    fn lr(&self, step: u64) -> f64;
}

impl<F: Fn(u64) -> f64 + Send + Sync> LrSchedule for F {
    fn lr(&self, step: u64) -> f64 {
        self(step)
    }
}

pub(crate) struct BuiltinSchedule {
    peak_lr: f64,
    final_lr: f64,
    /// The step at which the rate reaches its peak.
    warmup: u64,
    /// The last step at the peak.
    decay_start: u64,
    last_step: u64,
    decay: Decay,
}

enum Decay {
    Cosine,
    Linear,
}

impl LrSchedule for BuiltinSchedule {
    fn lr(&self, step: u64) -> f64 {
        if step < self.warmup {
            return self.peak_lr * step as f64 / self.warmup as f64;
        }
        if step <= self.decay_start {
            return self.peak_lr;
        }

        // Over the decay, `progress` goes from 0 to 1 and `remaining` from 1 to 0.
        let decay_steps = self.last_step - self.decay_start;
        let progress = (step - self.decay_start) as f64 / decay_steps as f64;
        let remaining = match self.decay {
            Decay::Cosine => 0.5 + 0.5 * (PI * progress).cos(),
            Decay::Linear => 1.0 - progress,
        };
        self.final_lr + (self.peak_lr - self.final_lr) * remaining
    }
}

/// The schedule that `optim.schedule` names, for a run of `steps` steps.
pub(crate) fn builtin_schedule(optim: &OptimSection, steps: u64) -> Result<BuiltinSchedule> {
    let warmup = optim.warmup.unwrap_or(0);
    let (decay, decay_start) = match optim.schedule.as_str() {
        "cosine" => (Decay::Cosine, warmup),
        "linear" => (Decay::Linear, warmup),
        "wsd" => {
            let decay_steps = optim.decay_steps.unwrap_or(steps.div_ceil(10));
            (Decay::Linear, warmup.max(steps.saturating_sub(decay_steps)))
        }
        "constant" => (Decay::Linear, u64::MAX),
        other => {
            let suggestion = suggest(other, ["cosine", "linear", "wsd", "constant"]);
            return Err(Error::Input(format!(
                "optim.schedule cannot be `{other}`; {suggestion}"
            )));
        }
    };

    Ok(BuiltinSchedule {
        peak_lr: optim.lr,
        final_lr: optim.final_lr(),
        warmup,
        decay_start,
        last_step: steps,
        decay,
    })
}

#[test]
fn schedules_pass_through_their_defining_points() {
    for (name, expected) in [
        (
            "cosine",
            [
                0.5,
                1.0,
                0.1 + 0.9 * 0.853_553_390_593,
                0.1 + 0.9 * 0.038_060_233_744,
                0.1,
            ],
        ),
        ("linear", [0.5, 1.0, 0.775, 0.2125, 0.1]),
        ("wsd", [0.5, 1.0, 1.0, 0.55, 0.1]),
        ("constant", [0.5, 1.0, 1.0, 1.0, 1.0]),
    ] {
        let optim = OptimSection {
            lr: 1.0,
            warmup: Some(20),
            decay_steps: Some(20),
            schedule: name.into(),
            ..Default::default()
        };
        let schedule = builtin_schedule(&optim, 100).unwrap();
        for (step, expected) in [10, 20, 40, 90, 100].into_iter().zip(expected) {
            assert!(
                (schedule.lr(step) - expected).abs() < 1e-9,
                "{name} at {step}"
            );
        }
    }
}
