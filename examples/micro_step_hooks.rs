//! Watches a pipeline at work: prints the order in which each stage ran, and the size of what it passed on.
//!
//! `cargo run --release --example micro_step_hooks`

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ashloom::parallel::{Action, Edge, HookError, MicroStep, MicroStepHook, Schedule, Work};
use ashloom::prelude::*;

#[global_allocator]
static ALLOCATOR: ashloom::Allocator = ashloom::Allocator;

// ANCHOR: hook
/// Each stage's work in step 1.
#[derive(Default)]
struct Watcher(Mutex<BTreeMap<usize, Vec<String>>>);

impl MicroStepHook for Watcher {
    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        if event.step != 1 || event.edge != Edge::End {
            return Ok(());
        }
        let mut line = format!("{} of micro-batch {}", event.work, event.micro_batch);
        if let Some(output) = event.tensors.first() {
            let size: f32 = output.clone().square().mean().sqrt().into_scalar();
            line += &format!(", passing on values of about {size:.1e}");
        }

        let mut lines = self.0.lock().map_err(|_| "another rank panicked")?;
        lines.entry(event.stage).or_default().push(line);
        Ok(())
    }
}
// ANCHOR_END: hook

// ANCHOR: schedule
/// Two micro-batches through two stages: both forward, and then the last one back first.
fn last_in_first_out() -> ashloom::parallel::Result<Schedule> {
    let order = [
        (Work::Forward, 0),
        (Work::Forward, 1),
        (Work::Backward, 1),
        (Work::Backward, 0),
    ];
    let of_stage = |chunk| {
        order
            .map(|(work, micro_batch)| Action::new(work, chunk, micro_batch))
            .to_vec()
    };
    Schedule::new(vec![of_stage(0), of_stage(1)], 2, 2)
}
// ANCHOR_END: schedule

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out = tempfile::tempdir()?;
    let watcher = Arc::<Watcher>::default();
    let mut config = RunConfig::default();
    config.data.paths = vec![concat!(env!("CARGO_MANIFEST_DIR"), "/README.md").into()];
    config.run.out = Some(out.path().into());
    config.run.steps = 2;
    config.run.seq_len = Some(32);
    config.run.batch = 4;
    config.run.micro_batch = Some(2);
    config.parallel = Layout::new(1, 1, 2);
    let trainer = Trainer::new(ModelSource::fresh(&LlamaConfig::tiny())?, config);
    trainer
        .pipeline_schedule(last_in_first_out()?)
        .micro_step_hook(watcher.clone())
        .quiet()
        .run()?;

    for (stage, lines) in watcher.0.lock().map_err(|_| "a rank panicked")?.iter() {
        println!("stage {stage}\n  {}", lines.join("\n  "));
    }
    Ok(())
}
