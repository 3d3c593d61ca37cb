//! A run with its own data, optimizer, learning-rate schedule, parameter groups and hooks, on four ranks.
//!
//! `cargo run --release --example custom_training [STEPS]`

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ashloom::Key;
use ashloom::parallel::{Edge, HookError, MicroStep, MicroStepHook};
use ashloom::prelude::*;
use ashloom::train::config::ParamGroup;
use ashloom::train::data::DataSource;
use ashloom::train::optim::{Optimizer, StateSpec, Update, Updated};
use ashloom::train::testing::check_layouts;
use ashloom::train::{Moment, TrainHook};

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

const SUMS_PER_SAMPLE: usize = 8;
/// `3+4=07` has six tokens, of which the last is only a target.
const INPUTS_PER_SUM: usize = 5;

/// Sums of two digits, packed as separate documents, with the loss on the answers alone.
struct Sums(Key);

impl DataSource for Sums {
    fn count(&self) -> u64 {
        1000
    }

    fn sample(&self, index: u64) -> ashloom::train::Result<Sample> {
        let mut inputs = Vec::new();
        let mut targets = Vec::new();
        let mut documents = Vec::new();
        for document in 0..SUMS_PER_SAMPLE as u32 {
            let key = self.0.at(index).at(document.into());
            let a = key.named("a").bits() % 10;
            let b = key.named("b").bits() % 10;
            let text = format!("{a}+{b}={:02}", a + b);
            let tokens: Vec<u32> = text.bytes().map(u32::from).collect();

            inputs.extend(&tokens[..INPUTS_PER_SUM]);
            targets.extend([None, None, None, Some(tokens[4]), Some(tokens[5])]);
            documents.extend([document; INPUTS_PER_SUM]);
        }

        let mut sample = Sample::new(inputs, targets);
        sample.documents = Some(documents);
        Ok(sample)
    }

    fn fingerprint(&self) -> String {
        format!("sums {:x}", self.0.bits())
    }
}

/// Steps by the sign of a blend of the gradient and its running mean.
struct Lion;

impl Optimizer for Lion {
    fn state(&self, _: &Param) -> Vec<StateSpec> {
        vec![StateSpec::per_value("mean")]
    }

    fn update(&self, update: Update) -> ashloom::Result<Updated> {
        let Update {
            weight,
            gradient,
            mut state,
            lr,
            weight_decay,
            ..
        } = update;
        let gradient = gradient.into_tensor();
        let mean = state.remove(0);
        let direction = (mean.clone() * 0.9 + gradient.clone() * 0.1).sign();
        let weight = weight * (1.0 - lr * weight_decay) - direction * lr;
        let mean = mean * 0.99 + gradient * 0.01;
        Ok((weight, vec![mean]))
    }
}

/// Logs the best validation loss so far, which survives a resume, and stops once it is low enough.
struct StopWhenSolved;

impl TrainHook for StopWhenSolved {
    fn name(&self) -> &str {
        "stop when solved"
    }

    fn after_evaluation(&self, moment: &mut Moment) -> Result<(), HookError> {
        let loss = moment
            .metric("val_loss")
            .ok_or("the validation loss is not finite")?;
        let best = moment.state().as_f64().map_or(loss, |best| best.min(loss));
        *moment.state() = best.into();
        if best < 0.05 {
            moment.stop();
        }
        moment.log("best_val_loss", best)
    }
}

#[derive(Default)]
struct CountMicroSteps(AtomicUsize);

impl MicroStepHook for CountMicroSteps {
    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        if event.training && event.edge == Edge::End {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let source = ModelSource::fresh(&LlamaConfig::tiny())?;
    let layout = Layout::new(1, 2, 2);
    let out = tempfile::tempdir()?;
    check_layouts(source.model().clone(), std::slice::from_ref(&layout))?;

    let mut config = RunConfig::default();
    config.run.out = Some(out.path().into());
    config.run.steps = match std::env::args().nth(1) {
        Some(steps) => steps.parse()?,
        None => 600,
    };
    config.run.seq_len = Some(SUMS_PER_SAMPLE * INPUTS_PER_SUM);
    config.parallel = layout;
    config.eval.every = 25;
    config.eval.batches = 2;
    config.optim.name = "muon".into();
    config.optim.schedule = "inverse root".into();
    let mut head = ParamGroup::new("lm_head.*");
    head.optimizer = Some("lion".into());
    head.lr_scale = Some(0.3);
    config.optim.group = vec![head, ParamGroup::frozen("*layernorm*")];

    let counter = Arc::new(CountMicroSteps::default());
    let summary = Trainer::new(source, config)
        .data(
            Arc::new(Sums(Key::new(1))),
            Some(Arc::new(Sums(Key::new(2)))),
        )
        .optimizer("lion", Lion)
        .lr_schedule("inverse root", |step| {
            3e-3 * (step as f64 / 20.0).min((20.0 / step as f64).sqrt())
        })
        .hook(Arc::new(StopWhenSolved))
        .micro_step_hook(counter.clone())
        .run()?;
    println!(
        "stopped at step {} after {} micro-steps",
        summary.step,
        counter.0.load(Ordering::Relaxed)
    );
    Ok(())
}
