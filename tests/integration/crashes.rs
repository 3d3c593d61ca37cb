//! Runs that meet a full disk, a power cut, a kill or a signal, at every moment.

use std::io;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};

use ashloom::parallel::{Error, Save};
use ashloom::prelude::*;
use ashloom::store::storage::{Kind, Sink, Source, Storage};
use ashloom::store::{Budget, Checkpoint, Location};
use ashloom::train::testing::Snapshot;
use ashloom_store::{MANIFEST, Series};

use crate::command::{Workspace, tensors_at};
use crate::common::*;
use crate::simulated_disk::{Fault, SimulatedDisk};
use crate::trainer::trainer;

#[test]
fn a_fault_at_any_storage_operation_loses_nothing() {
    // Three saves by two ranks, of which only the newest is kept. The MLP makes each file several parts long.
    let model = llama(1, |config| config.intermediate_size = 1100);
    let run = |workspace: &Workspace, disk: &SimulatedDisk| {
        let trainer = trainer(workspace, "run", &model, |config| {
            config.parallel = Layout::new(1, 2, 1);
            config.run.steps = 3;
            config.checkpoint.every = 1;
            config.checkpoint.keep = 1;
            config.checkpoint.memory_budget = "4MiB".parse().unwrap();
        });
        trainer.checkpoints_in(disk.at("jobs/run")).run()
    };
    let unbroken = Workspace::new();
    let sound_disk = SimulatedDisk::new(None);
    let last = run(&unbroken, &sound_disk).unwrap().checkpoint;
    let operations = sound_disk.operations();
    let expected = tensors_at(last);
    println!("a run has {operations} storage operations");
    assert!(operations > 100);

    for fault in [
        Fault::Full,
        Fault::Kill,
        Fault::PowerCut,
        Fault::PowerCutKeepingNames,
    ] {
        for at in 1..=operations {
            let workspace = Workspace::new();
            let disk = SimulatedDisk::new(Some((fault, at)));
            let result = run(&workspace, &disk);
            // Two ranks race to create a folder, so a run may have a few operations fewer.
            let is_reached = disk.operations() >= at;
            disk.restart();
            let what = format!("{fault:?} at operation {at}: {result:?}");
            assert!(result.is_err() || !is_reached || at < 6, "{what}");
            assert!(
                result.err().is_none_or(|error| !error.is_bad_input()),
                "{what}"
            );

            let series = Series::new(disk.at("jobs/run/checkpoints"));
            let steps = series.steps().unwrap();
            steps.iter().for_each(|&step| {
                Checkpoint::open(series.at(step), Budget::default())
                    .and_then(|mut found| found.verify(|_| ()))
                    .expect(&what)
            });
            let reported = std::fs::read_to_string(workspace.path("run/logs/workerlog.0"))
                .unwrap_or_default()
                .matches(" saved ")
                .count();
            assert!(
                steps.last().copied().unwrap_or(0) >= reported as u64,
                "{what}: a save that was reported is gone"
            );

            assert!(
                tensors_at(run(&workspace, &disk).expect(&what).checkpoint) == expected,
                "{what}"
            );
            assert_eq!(workspace.metrics("run"), unbroken.metrics("run"), "{what}");
            assert!(
                series
                    .root()
                    .list()
                    .unwrap()
                    .iter()
                    .all(|name| Series::step_of(name.as_ref()).is_some()),
                "{what}"
            );
        }
    }
}

/// A disk whose `create` is preceded by a test's own code, and whose `open` may be answered by another.
struct Intercepted<F>(SimulatedDisk, F, Option<SimulatedDisk>);

impl<F: Fn(&Path) -> io::Result<()> + Send + Sync> Storage for Intercepted<F> {
    fn create(&self, path: &Path, len: u64) -> io::Result<Box<dyn Sink>> {
        self.1(path).and_then(|()| self.0.create(path, len))
    }
    fn open(&self, path: &Path) -> io::Result<Box<dyn Source>> {
        let is_second_rank = std::thread::current()
            .name()
            .is_some_and(|name| name.starts_with("rank-1"));
        self.2
            .as_ref()
            .filter(|_| is_second_rank)
            .unwrap_or(&self.0)
            .open(path)
    }
    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        self.0.list(path)
    }
    fn remove(&self, path: &Path) -> io::Result<()> {
        self.0.remove(path)
    }
    fn kind(&self) -> Kind<'_> {
        self.0.kind()
    }
}

fn intercepted(
    disk: &SimulatedDisk,
    before_create: impl Fn(&Path) -> io::Result<()> + Send + Sync + 'static,
) -> Location {
    Location::new(
        Arc::new(Intercepted(disk.clone(), before_create, None)),
        "saved",
    )
}

#[test]
fn a_writer_that_fails_gives_every_rank_the_error_and_commits_nothing() {
    for failing in ["shard-00002", MANIFEST] {
        let disk = SimulatedDisk::new(None);
        let folder = intercepted(&disk, move |path| {
            if path.to_string_lossy().contains(failing) {
                Err(io::ErrorKind::StorageFull.into())
            } else {
                Ok(())
            }
        });
        let builder = adamw_engine(&built(&llama(2, |_| ())), &Layout::new(1, 2, 2));
        let errors = launch(4, Some(1), |world| {
            let mut engine = builder.build(world)?;
            engine.start_save(Save::new(folder.clone()))?;
            let error = engine.finish_save().unwrap_err().to_string();
            engine.exchange("done", ()).map(|_| error)
        });
        assert!(
            errors
                .unwrap()
                .iter()
                .all(|error| error.contains(failing) && error.contains("free some space"))
        );
        assert!(!folder.join(MANIFEST).is_file().unwrap());
    }
}

#[test]
fn a_background_save_holds_the_state_of_its_start_while_training_goes_on() {
    let gate = Arc::new((Mutex::new(false), Condvar::new()));
    let waiting = gate.clone();
    let folder = intercepted(&SimulatedDisk::new(None), move |_| {
        drop(
            waiting
                .1
                .wait_while(waiting.0.lock().unwrap(), |is_open| !*is_open),
        );
        Ok(())
    });
    let builder = adamw_engine(&built(&llama(2, |_| ())), &Layout::new(1, 2, 1));
    let batch = random_batches(1, 2).remove(0);
    let snapshots = launch(2, Some(1), |world| {
        let mut engine = builder.build(world)?;
        let batch = engine.micro_batches(2, 2, |row| Ok::<_, Error>(batch[row].clone()))?;
        let step = |engine: &mut Engine| {
            engine
                .forward_backward(1, &batch)
                .and_then(|_| engine.update(0.1, 1.0))
        };
        step(&mut engine)?;
        let at_start = Snapshot::of(&engine);
        engine.start_save(Save::new(folder.clone()))?;
        // Not a byte is written yet. These updates do not wait, since the state fits the budget.
        (0..2).try_for_each(|_| step(&mut engine))?;
        assert!(engine.is_saving());
        engine.exchange("both have stepped", ())?;
        *gate.0.lock().unwrap() = true;
        gate.1.notify_all();
        engine.finish_save().map(|_| at_start)
    });
    let expected = Snapshot::merge(snapshots.unwrap()).unwrap();
    let state = expected
        .optimizer
        .into_iter()
        .map(|(name, values)| (format!("optimizer/{name}"), values));
    assert!(tensors_at(folder) == expected.weights.into_iter().chain(state).collect());
}

#[test]
fn ranks_that_see_different_folders_are_found_before_the_first_step() {
    let workspace = Workspace::new();
    let apart = Intercepted(
        SimulatedDisk::new(None),
        |_: &Path| Ok(()),
        Some(SimulatedDisk::new(None)),
    );
    let trainer = trainer(&workspace, "run", &llama(1, |_| ()), |config| {
        config.parallel = Layout::new(2, 1, 1)
    });
    let message = trainer
        .checkpoints_in(Location::new(Arc::new(apart), "run"))
        .run()
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("rank 1 does not see what rank 0 wrote")
            && message.contains("an object store"),
        "{message}"
    );
    assert!(!workspace.path("run/metrics.jsonl").exists());
}

#[cfg(unix)]
mod processes {
    use std::process::{Child, Stdio};
    use std::time::{Duration, Instant};

    use ashloom::Key;

    use super::*;

    const RUN: &str = "train --model model.json --data text.txt --batch 2 --seq-len 8 --tp 2 --set model.n_layer=1";

    /// A training process, which is killed when this is dropped.
    struct Running(Child);

    impl Drop for Running {
        fn drop(&mut self) {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }

    impl Running {
        fn start(workspace: &Workspace, flags: &str) -> Self {
            Self(
                workspace
                    .command(&format!("{RUN} {flags}"))
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .spawn()
                    .unwrap(),
            )
        }

        #[allow(unsafe_code)]
        fn signal(&self, signal: i32) {
            // SAFETY: it takes two integers, and the id is that of a child that has not been waited for.
            assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
        }

        fn wait_until(&mut self, mut holds: impl FnMut(&Self) -> bool) {
            let started = Instant::now();
            while !holds(self) {
                assert!(
                    self.0.try_wait().unwrap().is_none() && started.elapsed().as_secs() < 120,
                    "the run ended or hangs"
                );
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// The newest finished step, and whether a later one is being saved.
    fn progress(workspace: &Workspace) -> (u64, bool) {
        let names = Location::from(workspace.path("run/checkpoints"))
            .list()
            .unwrap();
        let newest = |suffix| {
            names
                .iter()
                .filter_map(|name| Series::step_of(name.strip_suffix(suffix)?.as_ref()))
                .max()
                .unwrap_or(0)
        };
        (newest(""), newest(".partial") > newest(""))
    }

    #[test]
    fn a_hundred_kills_change_no_bit() {
        let workspace = Workspace::new();
        let flags = "--out run --steps 2000 --save-every 1 --set checkpoint.keep=1";
        let mut inside_saves = 0;
        for kill in 0..100 {
            let draw = |name, below| Key::new(kill).named(name).bits() % below;
            let before = progress(&workspace).0;
            let mut running = Running::start(&workspace, flags);
            if kill % 4 == 0 {
                // At any moment of starting, cleaning up or loading.
                std::thread::sleep(Duration::from_micros(draw("delay", 12_000)));
            } else {
                running.wait_until(|_| progress(&workspace).0 > before);
                std::thread::sleep(Duration::from_micros(draw("delay", 3000)));
                // Frozen while we look, so that the save cannot end between the look and the kill.
                running.wait_until(|running| {
                    running.signal(libc::SIGSTOP);
                    let is_saving = progress(&workspace).1;
                    running.signal(if is_saving {
                        libc::SIGKILL
                    } else {
                        libc::SIGCONT
                    });
                    is_saving
                });
            }
            drop(running);
            let (after, is_saving) = progress(&workspace);
            assert!(after >= before, "kill {kill} lost a checkpoint");
            inside_saves += usize::from(is_saving && kill % 4 != 0);
        }
        let end = progress(&workspace).0 + 3;
        println!("{inside_saves} of 100 kills fell inside saves, over {end} steps");
        assert!(inside_saves >= 50);

        workspace.expect(0, &format!("{RUN} {flags} --stop-after {end}"));
        workspace.expect(
            0,
            &format!("{RUN} --out unbroken --steps 2000 --stop-after {end}"),
        );
        assert_eq!(workspace.metrics("run"), workspace.metrics("unbroken"));
        assert!(workspace.tensors("run", end) == workspace.tensors("unbroken", end));
        assert_eq!(
            workspace.list("run/checkpoints"),
            [format!("step-{end:08}")]
        );
    }

    #[test]
    fn a_signal_saves_and_stops_and_a_second_run_is_kept_out() {
        let workspace = Workspace::new();
        let flags = "--out run --steps 1000000";
        let lines = || {
            std::fs::read_to_string(workspace.path("run/metrics.jsonl"))
                .unwrap_or_default()
                .lines()
                .count() as u64
        };
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGUSR1] {
            let before = lines();
            let mut running = Running::start(&workspace, flags);
            running.wait_until(|_| lines() > before);
            workspace.assert_refused(&format!("{RUN} {flags}"), "another run is using it");
            running.signal(signal);
            assert_eq!(running.0.wait().unwrap().code(), Some(75));
            assert_eq!(progress(&workspace), (lines(), false));
        }
        workspace.expect(
            0,
            &format!(
                "{RUN} --out unbroken --steps 1000000 --stop-after {}",
                lines()
            ),
        );
        assert!(workspace.tensors("run", lines()) == workspace.tensors("unbroken", lines()));
    }

    #[test]
    fn a_last_save_that_fails_is_a_failure_of_the_command() {
        let workspace = Workspace::new();
        // A limit on the size of files, under which the log fits and no shard does.
        let script = format!("trap '' XFSZ; ulimit -f 16; exec \"$0\" {RUN} --out run --steps 2");
        let output = std::process::Command::new("sh")
            .current_dir(workspace.path(""))
            .args(["-c", &script, env!("CARGO_BIN_EXE_ashloom")])
            .output()
            .unwrap();
        assert!(
            output.status.code() == Some(1)
                && String::from_utf8_lossy(&output.stderr).contains(".safetensors"),
            "{output:?}"
        );
        assert_eq!(progress(&workspace).0, 0);
        workspace.expect(0, &format!("{RUN} --out run --steps 2"));
        assert_eq!(workspace.list("run/checkpoints"), ["step-00000002"]);
    }
}
