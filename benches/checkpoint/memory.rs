//! For each operation, the rise of the peak resident memory plus the most pages that its files had in the cache.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ashloom::parallel::{LoadRules, Save, Weights};
use ashloom::prelude::*;
use serde_json::{Value, json};

use crate::common::{Result, measure, status_mib};
use crate::{alone, llama_of, page_cache, train_step};

const LOAD_IN_SMALL_PAGES: &str = "load, with huge pages off";
/// Each with a folder that is no longer needed after it.
const OPERATIONS: [(&str, Option<&str>); 10] = [
    // Huge pages make the gaps between tensors resident too, with or without a checkpoint. These tell the two apart.
    ("allocate without reading", None),
    (LOAD_IN_SMALL_PAGES, None),
    ("load", None),
    ("save", Some("saved")),
    ("background save", Some("saved")),
    ("reshard state --to cut --dp 2 --tp 2 --pp 2", None),
    ("reshard cut --to joined", Some("joined")),
    ("verify cut", Some("state")),
    ("export cut --to exported", Some("cut")),
    ("import exported --to imported", Some("exported")),
];

pub fn report(scratch: &Path, gib: f64) -> Result<()> {
    let folder = &scratch.join(gib.to_string());
    fs::create_dir(folder)?;
    measure::<Value>(&mut alone("memory", "create", folder, gib)?)?;
    for (operation, finished) in OPERATIONS {
        let mut command = alone("memory", operation, folder, gib)?;
        let mut cached = 0.0f64;
        let mut samples = 0;
        command.envs((operation == LOAD_IN_SMALL_PAGES).then_some(("MIMALLOC_ALLOW_THP", "0")));
        let result: Value = std::thread::scope(|scope| {
            let child = scope.spawn(|| measure(&mut command));
            while !child.is_finished() {
                cached = cached.max(page_cache::resident(folder));
                samples += 1;
                std::thread::sleep(Duration::from_millis(10));
            }
            child.join().map_err(|_| "the measurement panicked")?
        })?;
        let [resident, seconds] =
            ["resident_mib", "seconds"].map(|key| result[key].as_f64().unwrap_or(f64::NAN));
        println!(
            "{gib} GiB, {operation}: {resident:.1} MiB resident + {cached:.1} MiB cached ({samples} samples), {seconds:.1} s"
        );
        finished
            .iter()
            .try_for_each(|name| fs::remove_dir_all(folder.join(name)))?;
    }
    Ok(fs::remove_dir_all(folder)?)
}

/// Resets the peak, runs `operation`, and reports the rise beyond the `kept` MiB that it is meant to allocate.
fn rise_of(kept: f64, operation: impl FnOnce() -> Result<()>) -> Result<Value> {
    fs::write("/proc/self/clear_refs", "5")?;
    let before = status_mib("VmRSS")?;
    let started = Instant::now();
    operation()?;
    Ok(
        json!({"resident_mib": status_mib("VmHWM")? - before - kept, "seconds": started.elapsed().as_secs_f64()}),
    )
}

pub fn measure_alone(operation: &str, folder: &Path, gib: f64) -> Result<Value> {
    std::env::set_current_dir(folder)?;
    let (source, fresh) = llama_of(gib)?;
    let loader = fresh
        .clone()
        .weights(Weights::Resume("state".into()), LoadRules::default());
    let save = |name| Save::new(name).metadata([("model".to_owned(), source.config().clone())]);
    let state_mib = 12.0 * source.model().param_count() as f64 / f64::from(1 << 20);
    let on_one_rank = |world| match operation {
        "create" => rise_of(0.0, || {
            let mut engine = fresh.build(world)?;
            train_step(&mut engine, 1, 1)?;
            Ok(engine.save(save("state")).map(drop)?)
        }),
        "allocate without reading" => rise_of(state_mib, || {
            let counts = || source.model().params().iter().map(Param::count);
            let tensors: Vec<_> = counts()
                .chain(counts().flat_map(|count| [count; 2]))
                .map(|count| vec![1f32; count])
                .collect();
            drop(std::hint::black_box(tensors));
            Ok(())
        }),
        "load" | LOAD_IN_SMALL_PAGES => rise_of(state_mib, || Ok(loader.build(world).map(drop)?)),
        "save" => {
            let mut engine = loader.build(world)?;
            rise_of(0.0, || Ok(engine.save(save("saved")).map(drop)?))
        }
        // The hardest case: the update comes at once, and must wait rather than copy.
        "background save" => {
            let mut engine = loader.build(world)?;
            engine.forward_backward(
                1,
                &[ashloom::Batch::new(vec![Sample::next_token(&[1, 2])], 0)?],
            )?;
            rise_of(0.0, || {
                Ok(engine
                    .start_save(save("saved"))
                    .and_then(|()| engine.update(1e-4, 1.0))
                    .and_then(|()| engine.finish_save())
                    .map(drop)?)
            })
        }
        command => rise_of(0.0, || {
            match ashloom::cli::run(
                &ashloom::registry(),
                format!("ashloom checkpoint {command}").split(' '),
            ) {
                ExitCode::SUCCESS => Ok(()),
                _ => Err("the command failed".into()),
            }
        }),
    };
    Ok(launch(1, None, on_one_rank)
        .map_err(|failure| failure.error)?
        .remove(0))
}
