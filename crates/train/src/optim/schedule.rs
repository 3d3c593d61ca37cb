use crate::config::OptimSection;
use crate::error::suggest;
use crate::{Error, Result};

/// The learning rate as a function of the step. Closures are schedules too.
pub trait LrSchedule: Send + Sync {
    /// The rate at `step`, which counts from 1.
    fn lr(&self, step: u64) -> f64;
}

impl<F: Fn(u64) -> f64 + Send + Sync> LrSchedule for F {
    fn lr(&self, step: u64) -> f64 {
        self(step)
    }
}

/// A linear rise to `lr` at step `warmup`, then a fall that reaches `min_lr` at the last step.
pub(crate) fn builtin_schedule(
    optim: &OptimSection,
    steps: u64,
) -> Result<impl LrSchedule + use<>> {
    let (peak, floor, warmup) = (
        optim.lr,
        optim.min_lr.unwrap_or(optim.lr / 10.0),
        optim.warmup.unwrap_or(0),
    );
    let linear: fn(f64) -> f64 = |progress| 1.0 - progress;
    let (fall_start, height): (u64, fn(f64) -> f64) = match &*optim.schedule {
        "cosine" => (warmup, |progress| {
            0.5 + 0.5 * (std::f64::consts::PI * progress).cos()
        }),
        "linear" => (warmup, linear),
        "wsd" => (
            warmup.max(steps.saturating_sub(optim.decay_steps.unwrap_or(steps.div_ceil(10)))),
            linear,
        ),
        "constant" => (u64::MAX, linear),
        other => {
            let known = suggest(other, ["cosine", "linear", "wsd", "constant"]);
            return Err(Error::Input(format!(
                "optim.schedule cannot be `{other}`; {known}"
            )));
        }
    };
    Ok(move |step: u64| match step {
        _ if step < warmup => peak * step as f64 / warmup as f64,
        _ if step <= fall_start => peak,
        _ => {
            floor
                + (peak - floor) * height((step - fall_start) as f64 / (steps - fall_start) as f64)
        }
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
