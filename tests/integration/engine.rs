//! What the engine promises besides its numbers: how often it communicates, who does which work, and
//! what a failure leaves behind.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ashloom::parallel::{
    Communication, Edge, Error, HookError, LoadRules, MicroStep, MicroStepHook, Save, Trace,
    Weights, Work,
};
use ashloom::prelude::*;
use ashloom::store::Budget;
use ashloom::train::optim::{Muon, Optimizer, Sgd, StateSpec, Update, Updated};
use ashloom::train::testing::Snapshot;
use serde_json::Value;

use crate::command::{RUN, Workspace};
use crate::common::*;

fn step(engine: &mut Engine, step: u64) -> Result<(), Error> {
    let batch = &random_batches(1, 2 * engine.layout().dp)[0];
    let micro_batches =
        engine.micro_batches(batch.len(), 1, |row| Ok::<_, Error>(batch[row].clone()))?;
    engine.forward_backward(step, &micro_batches)?;
    Ok(())
}

/// Rank 0's events, in words.
#[derive(Default)]
struct Diary(Mutex<Vec<String>>);

impl Diary {
    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl MicroStepHook for Diary {
    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        if event.rank == 0 && event.edge == Edge::End {
            self.0
                .lock()
                .unwrap()
                .push(format!("end of {}", event.work));
        }
        Ok(())
    }

    fn on_communication(&self, event: &Communication) -> Result<(), HookError> {
        if event.rank == 0 {
            self.0
                .lock()
                .unwrap()
                .push(format!("{} {}", event.group, event.operation));
        }
        Ok(())
    }
}

#[test]
fn a_steady_step_of_the_trainer_has_three_small_collectives() {
    let exchanges_in = |steps: u64| {
        let workspace = Workspace::new();
        let mut config = RunConfig::default();
        config.run.out = Some(workspace.path("run"));
        config.run.steps = steps;
        config.run.seq_len = Some(8);
        config.data.paths = vec![workspace.path("text.txt")];
        config.parallel = Layout::new(2, 2, 2);
        let source = ashloom::registry().resolve("llama-tiny").unwrap();
        let diary = Arc::new(Diary::default());
        Trainer::new(source, config)
            .micro_step_hook(diary.clone())
            .quiet()
            .run()
            .unwrap();
        diary
            .take()
            .iter()
            .filter(|event| event.ends_with("exchange"))
            .count()
    };
    assert_eq!(exchanges_in(5) - exchanges_in(3), 2 * 3);
}

#[test]
fn hybrid_sharding_all_reduces_in_buckets_during_the_backward_pass() {
    let model = built(&llama(8, |_| ()));
    for zero in 1..=3 {
        let layout = layout(4, 1, 1, |layout| {
            layout.zero = zero;
            layout.shard_group = Some(2);
        });
        let diary = Arc::new(Diary::default());
        let builder = sgd_engine(&model, &layout).hook(diary.clone());
        launch(4, Some(1), |world| step(&mut builder.build(world)?, 1)).unwrap();

        let events = diary.take();
        let is_all_reduce = |event: &String| event == "replicas all-reduce";
        let first_all_reduce = events.iter().position(is_all_reduce).unwrap();
        let last_backward = events
            .iter()
            .rposition(|event| *event == format!("end of {}", Work::Backward));
        assert!(
            first_all_reduce < last_backward.unwrap(),
            "ZeRO {zero}: {events:?}"
        );
        let all_reduces = events.iter().filter(|event| is_all_reduce(event)).count();
        assert!(
            all_reduces <= model.parts().len(),
            "ZeRO {zero}: {events:?}"
        );
    }
}

/// Muon, counting its calls by parameter.
#[derive(Default)]
struct CountingMuon(Mutex<BTreeMap<String, usize>>);

impl Optimizer for CountingMuon {
    fn state(&self, param: &Param) -> Vec<StateSpec> {
        Muon::default().state(param)
    }

    fn needs_whole(&self, _: &Param) -> bool {
        true
    }

    fn update(&self, update: Update) -> ashloom::Result<Updated> {
        *self
            .0
            .lock()
            .unwrap()
            .entry(update.param.path().into())
            .or_default() += 1;
        Muon::default().update(update)
    }
}

#[test]
fn each_matrix_has_one_owner_and_the_update_of_one_rank() {
    // One KV head gives tensor-parallel ranks copies, and these sizes give uneven windows.
    let model = built(&llama(2, |config| {
        config.num_key_value_heads = Some(1);
        config.tie_word_embeddings = false;
    }));
    let is_matrix = |param: &Param| param.axes().len() == 2;
    let hybrid = |layout: &mut Layout| {
        layout.zero = 2;
        layout.shard_group = Some(3);
    };
    for layout in [
        Layout::new(3, 1, 1),
        Layout::new(1, 4, 2),
        layout(3, 2, 1, |layout| layout.zero = 3),
        layout(6, 2, 1, hybrid),
    ] {
        let muon = Arc::new(CountingMuon::default());
        let engine = |layout: &Layout, muon: Arc<CountingMuon>| {
            sgd_engine(&model, layout).training(|param| {
                let optimizer: Arc<dyn Optimizer> = if is_matrix(param) {
                    muon.clone()
                } else {
                    Arc::new(Sgd::new(0.9))
                };
                Some(Training::new(optimizer, 0.1))
            })
        };
        let batches = random_batches(2, 6);
        let steps = run_steps(&engine(&layout, muon.clone()), layout.ranks(), 1, &batches);
        let reference = run_steps(&engine(&Layout::default(), Arc::default()), 1, 6, &batches);
        steps.assert_as(&reference, &layout);
        assert_match(&steps.last.weights, &reference.last.weights, &layout);

        let matrices = model.params().iter().filter(|param| is_matrix(param));
        let once_a_step: BTreeMap<_, _> =
            matrices.map(|param| (param.path().to_owned(), 2)).collect();
        assert_eq!(*muon.0.lock().unwrap(), once_a_step, "{layout}");
    }
}

/// SGD, except that it fails on the final norm.
struct FailingOptimizer;

impl Optimizer for FailingOptimizer {
    fn state(&self, _: &Param) -> Vec<StateSpec> {
        Vec::new()
    }

    fn update(&self, update: Update) -> ashloom::Result<Updated> {
        if update.param.path() == "model.norm.weight" {
            return Err(ashloom::Error::Model("no luck".into()));
        }
        Ok((
            update.weight - update.gradient.into_tensor() * update.lr,
            Vec::new(),
        ))
    }
}

#[test]
fn after_a_failed_update_the_engine_neither_computes_nor_saves() {
    let model = built(&llama(1, |_| ()));
    let builder = sgd_engine(&model, &Layout::default()).training(with_decay(FailingOptimizer));
    let folder = tempfile::tempdir().unwrap();
    launch(1, Some(1), |world| {
        let mut engine = builder.build(world)?;
        // Asking for an update too early is refused, and spoils nothing.
        assert!(
            engine
                .update(0.1, 1.0)
                .unwrap_err()
                .to_string()
                .contains("no gradient")
        );
        step(&mut engine, 1)?;
        assert!(
            engine
                .update(0.1, 1.0)
                .unwrap_err()
                .to_string()
                .contains("no luck")
        );

        for shard in engine.shards() {
            assert_eq!(shard.weight().dims(), [shard.region().len()]);
        }
        let refusals = [
            step(&mut engine, 2).unwrap_err(),
            engine.update(0.1, 1.0).unwrap_err(),
            engine.generation(8).extend(&[1]).unwrap_err(),
            engine
                .save(Save::new(folder.path().join("saved")))
                .unwrap_err(),
        ];
        for refusal in refusals {
            assert!(
                refusal.to_string().contains("an update failed"),
                "{refusal}"
            );
        }
        Ok::<_, Error>(())
    })
    .unwrap();
    assert!(!folder.path().join("saved").exists());
}

/// Fails once, when armed, after a backward pass has added to the gradients.
#[derive(Default)]
struct Tripwire(AtomicBool);

impl MicroStepHook for Tripwire {
    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        if event.work == Work::Backward
            && event.edge == Edge::End
            && self.0.swap(false, Ordering::Relaxed)
        {
            return Err("tripped".into());
        }
        Ok(())
    }
}

#[test]
fn a_failed_step_leaves_no_gradient_for_the_update_or_for_the_next_step() {
    let tripwire = Arc::new(Tripwire::default());
    let builder = sgd_engine(&built(&llama(2, |_| ())), &Layout::default()).hook(tripwire.clone());
    launch(1, Some(1), |world| {
        let mut engine = builder.build(world)?;
        step(&mut engine, 1)?;
        let clean = Snapshot::merge([Snapshot::of(&engine)]).unwrap();

        tripwire.0.store(true, Ordering::Relaxed);
        step(&mut engine, 1).unwrap_err();
        assert!(
            engine
                .update(0.1, 1.0)
                .unwrap_err()
                .to_string()
                .contains("no gradient")
        );

        step(&mut engine, 1)?;
        assert!(Snapshot::merge([Snapshot::of(&engine)]).unwrap() == clean);
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn many_replicas_read_a_checkpoint_together_and_all_find_its_damage() {
    // The table is longer than a batch of reading is under the least budget.
    let model = built(&llama(1, |config| config.vocab_size = 5003));
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("saved");
    let sharded = adamw_engine(&model, &layout(5, 1, 1, |layout| layout.zero = 3));
    let saved = launch(5, Some(1), |world| {
        let mut engine = sharded.build(world)?;
        step(&mut engine, 1)?;
        engine.update(0.01, 1.0)?;
        engine.save(Save::new(checkpoint.clone()))?;
        Ok::<_, Error>(Snapshot::of(&engine))
    });
    let saved = Snapshot::merge(saved.unwrap()).unwrap();

    let mut rules = LoadRules::default();
    rules.budget = "4MiB".parse::<Budget>().unwrap();
    let hybrid = layout(18, 1, 1, |layout| {
        layout.zero = 1;
        layout.shard_group = Some(2);
    });
    let resume = |layout: &Layout| {
        let builder = adamw_engine(&model, layout)
            .weights(Weights::Resume(checkpoint.clone().into()), rules.clone());
        let rank_main =
            |world| Ok::<_, Error>(builder.build(world).map(|engine| Snapshot::of(&engine)));
        launch(layout.ranks(), Some(1), rank_main).unwrap()
    };
    for layout in [Layout::new(12, 1, 1), Layout::new(9, 2, 1), hybrid] {
        let snapshots = resume(&layout).into_iter().map(Result::unwrap);
        assert!(Snapshot::merge(snapshots).unwrap() == saved, "{layout}");
    }

    let path = checkpoint.join("shard-00003-000.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    for result in resume(&Layout::new(12, 1, 1)) {
        let error = result.map(drop).unwrap_err();
        assert!(
            matches!(error, Error::Store(ashloom::store::Error::Damaged { .. })),
            "{error}"
        );
    }
}

#[test]
fn two_engines_on_one_world_save_at_the_same_time() {
    let builders =
        [1, 2].map(|layers| adamw_engine(&built(&llama(layers, |_| ())), &Layout::new(3, 1, 1)));
    let folder = tempfile::tempdir().unwrap();
    let place = |round: usize, engine: usize| folder.path().join(format!("{round}-{engine}"));
    launch(3, Some(1), |world| {
        let mut engines = [builders[0].build(world.clone())?, builders[1].build(world)?];
        for round in 0..10 {
            for (index, engine) in engines.iter_mut().enumerate() {
                engine.start_save(Save::new(place(round, index)))?;
            }
            for engine in &mut engines {
                engine.finish_save()?;
            }
        }
        Ok::<_, Error>(())
    })
    .unwrap();

    for round in 0..10 {
        for index in 0..2 {
            let mut checkpoint =
                ashloom::store::Checkpoint::open(place(round, index), Budget::default()).unwrap();
            checkpoint.verify(|_| ()).unwrap();
        }
    }
}

const PHASES: [&str; 9] = [
    "forward_backward",
    "load",
    "loss_and_norm",
    "reduce_gradients",
    "save_commit",
    "save_snapshot",
    "save_wait",
    "save_write",
    "update",
];

#[test]
fn the_phases_of_a_step_and_a_save_reach_the_timeline() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let trace = Arc::new(Trace::create(&path).unwrap());
    let builder = sgd_engine(&built(&llama(1, |_| ())), &Layout::default()).hook(trace.clone());
    launch(1, Some(1), |world| {
        let mut engine = builder.build(world)?;
        step(&mut engine, 1)?;
        engine.update(0.1, 1.0)?;
        engine.save(Save::new(folder.path().join("saved")))
    })
    .unwrap();
    trace.finish().unwrap();

    let events: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let phases = events.iter().filter(|event| event["cat"] == "phase");
    let rows: BTreeMap<_, _> = phases
        .map(|event| (event["name"].as_str().unwrap(), &event["tid"]))
        .collect();
    assert!(rows.keys().eq(&PHASES), "{rows:?}");
    // The thread that saves runs beside the rank's own, so it has a row to itself.
    assert_eq!(rows["update"], 0);
    assert_ne!(rows["save_write"], 0);
}

#[test]
fn rust_log_shows_the_phases_with_their_times() {
    let workspace = Workspace::new();
    let log_of = |out: &str, filter: Option<&str>| {
        let mut command =
            workspace.program(env!("CARGO_BIN_EXE_ashloom"), &format!("{RUN} --out {out}"));
        command
            .env_remove("RUST_LOG")
            .envs(filter.map(|filter| ("RUST_LOG", filter)));
        let output = command.output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(!log_of("quiet", None).contains("time.busy"));
    let log = log_of("logged", Some("ashloom=debug"));
    for phase in PHASES {
        let span = format!("{phase}{{rank=0}}: ");
        assert!(
            log.lines()
                .any(|line| line.contains(&span) && line.contains("time.busy")),
            "{phase}: {log}"
        );
    }
}
