//! Saving and loading beside PyTorch, and the pause of a background save.

use std::fs;
use std::path::Path;
use std::time::Instant;

use ashloom::parallel::Save;
use ashloom::prelude::*;
use ashloom::store::{
    Budget, Checkpoint, Dtype, Error, Location, Manifest, Region, SplitRule, TensorRecord,
    write_shard,
};
use serde_json::{Value, json};

use crate::common::{Result, measure, median, python};
use crate::{Options, alone, llama_of, page_cache, train_step};

/// The peer's state: four such tensors to the GiB.
const SHAPE: [usize; 2] = [4096, 16_384];
const GIB: f64 = 4.0;

/// Saves or loads resident tensors, as the peer does. Checksums and syncs are included.
pub fn measure_alone(operation: &str, folder: &Path, gib: f64) -> Result<Value> {
    let location = Location::from(folder);
    let budget = Budget::default();
    let mut manifest = Manifest::default();
    let random = |tensor: usize| {
        (0..SHAPE[0] * SHAPE[1])
            .map(|at| ashloom::Key::new(tensor as u64).at(at as u64).uniform() as f32)
            .collect()
    };
    let mut state: std::collections::BTreeMap<_, Vec<f32>> = (0..4 * gib as usize)
        .map(|tensor| (format!("w{tensor}"), random(tensor)))
        .collect();
    if page_cache::resident(folder) > 1.0 {
        return Err("the checkpoint is in the page cache, so loading it would not be cold".into());
    }
    let started = Instant::now();
    if operation == "save" {
        manifest.tensors = state
            .keys()
            .map(|name| {
                (
                    name.clone(),
                    TensorRecord::new(Dtype::F32, SHAPE.into(), SplitRule::whole(0)),
                )
            })
            .collect();
        let source = |name: &str, region: &Region, out: &mut [f32]| {
            out.copy_from_slice(&state[name][region.window()]);
            Ok::<_, Error>(())
        };
        manifest.files = write_shard(&location, &manifest, 0, budget, source)?.files;
        manifest.commit(&location)?;
    } else {
        let mut checkpoint = Checkpoint::open(location, budget)?;
        state
            .iter_mut()
            .try_for_each(|(name, values)| checkpoint.read(name, &Region::whole(&SHAPE), values))?;
    }
    Ok(json!({"seconds": started.elapsed().as_secs_f64()}))
}

pub fn compare(scratch: &Path, options: &Options) -> Result<()> {
    let folder = &scratch.join("state");
    let seconds = |command: &mut std::process::Command| -> Result<f64> {
        Ok(measure::<Value>(command)?["seconds"]
            .as_f64()
            .ok_or("no time")?)
    };
    let own = |operation| seconds(&mut alone("speed", operation, folder, GIB)?);
    let peer = |mode| {
        seconds(
            python("mkl")
                .arg(&options.peer)
                .arg(mode)
                .arg(folder)
                .arg(GIB.to_string()),
        )
    };
    let mut ratios = Vec::new();
    for round in 1..=options.rounds {
        let save = own("save")?;
        let load = own("load")?;
        fs::remove_dir_all(folder)?;
        let peer_save = peer("dcp")?;
        let peer_load = peer("dcp-load")?;
        fs::remove_dir_all(folder)?;
        let plain = peer("raw")?;
        fs::remove_dir_all(folder)?;
        println!(
            "round {round}: save {save:.2} s, PyTorch {peer_save:.2} s, plain write {plain:.2} s; cold load {load:.2} s, PyTorch {peer_load:.2} s"
        );
        ratios.push([peer_save / save, plain / save, peer_load / load]);
    }
    let [save, plain, load] =
        [0, 1, 2].map(|which| median(ratios.iter().map(|round| round[which])));
    println!(
        "{GIB} GiB: save {save:.2}x PyTorch's speed and {plain:.2}x a plain synced write's; cold load {load:.2}x PyTorch's (medians)"
    );
    Ok(())
}

pub fn compare_pauses(scratch: &Path, rounds: usize) -> Result<()> {
    let builder = llama_of(0.8)?.1;
    let folder = &scratch.join("saved");
    let on_one_rank = |world| -> Result<f64> {
        let mut engine = builder.build(world)?;
        let mut ratios = Vec::new();
        train_step(&mut engine, 1, 1)?;
        for round in 1..=rounds {
            let blocking = engine.save(Save::new(folder))?.pause.as_secs_f64();
            fs::remove_dir_all(folder)?;
            engine.start_save(Save::new(folder))?;
            let started = Instant::now();
            train_step(&mut engine, 8, 256)?;
            let step = started.elapsed().as_secs_f64();
            let report = engine.finish_save()?.ok_or("no save")?;
            let pause = report.pause.as_secs_f64();
            let write = report.duration.as_secs_f64();
            fs::remove_dir_all(folder)?;
            println!(
                "round {round}: blocking {blocking:.3} s; in the background {pause:.4} s, writing {write:.2} s of a {step:.2} s step"
            );
            ratios.push(pause / blocking);
        }
        Ok(median(ratios))
    };
    let ratio = launch(1, None, on_one_rank).map_err(|failure| failure.error)?[0];
    println!(
        "0.8 GiB: a background save pauses training for {ratio:.4} of a blocking one (median)"
    );
    Ok(())
}
