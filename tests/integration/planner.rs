//! The planner, and checkpoints at the sizes that it plans for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ashloom::parallel::{Communication, HookError, MicroStepHook};
use ashloom::prelude::*;
use ashloom::store::{Budget, Checkpoint, Dtype, Manifest, Region, TensorRecord};
use ashloom::train::planner::{PlanOptions, plan_with};
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;

fn planned(workspace: &Workspace, flags: &str) -> Value {
    serde_json::from_str(&workspace.expect(0, &format!("plan --json {flags}")).0).unwrap()
}

/// transformers' `num_parameters()` for the same configurations.
#[test]
fn parameter_counts_are_those_of_transformers() {
    let workspace = Workspace::new();
    let counts = [
        ("gpt2-124m", 124_439_808_u64),
        ("gpt3-175b", 174_604_259_328),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("gpt2", 4_668),
        ("llama-scaled", 5_128),
        ("mistral", 4_912),
        ("qwen2", 4_976),
        ("qwen3", 5_888),
    ];
    for (model, count) in counts {
        let model = if fixture(model).exists() {
            fixture(model).display().to_string()
        } else {
            model.into()
        };
        assert_eq!(
            planned(
                &workspace,
                &format!("--model {model} --ranks 1 --memory 1GiB")
            )["parameters"],
            count,
            "{model}"
        );
    }
}

#[test]
fn large_models_get_layouts_that_fit_and_use_all_ranks() {
    let workspace = Workspace::new();
    for (model, ranks) in [("llama3-405b", 16_384), ("gpt3-175b", 1024)] {
        let found = planned(
            &workspace,
            &format!("--model {model} --ranks {ranks} --memory 80GiB --seq-len 2048"),
        );
        let layouts = found["layouts"].as_array().unwrap();
        let parameters = found["parameters"].as_u64().unwrap();
        assert!(layouts.len() > 3);
        for layout in layouts {
            assert_eq!(
                ["dp", "cp", "tp", "pp"]
                    .map(|key| layout[key].as_u64().unwrap())
                    .iter()
                    .product::<u64>(),
                ranks
            );
            let memory = |key: &str| layout["memory"][key].as_u64().unwrap();
            assert!(memory("total") <= 72 << 30, "{layout}");
            if layout["zero"] == 0 {
                assert_eq!(memory("optimizer"), 2 * memory("weights"), "{layout}");
            }
            assert_eq!(layout["checkpoint_bytes"], 12 * parameters);
        }
    }
    let (table, advice) = workspace.expect(0, "plan --model llama3-70b --ranks 2 --memory 80GiB");
    assert!(
        table.contains("no layout fits") && advice.contains("the leanest layout"),
        "{table}{advice}"
    );
}

#[test]
fn the_flags_of_every_layout_train_and_its_checkpoint_has_the_stated_size() {
    let workspace = Workspace::new();
    let found = planned(
        &workspace,
        "--model model.json --ranks 4 --memory 1GiB --seq-len 16",
    );
    let mut layouts = found["layouts"].as_array().unwrap().clone();
    for fixed in [
        "--tp 4",
        "--tp 2 --pp 2",
        "--dp 4 --zero 2 --set parallel.shard_group=2",
        "--pp 2 --tp 1",
    ] {
        let flags = format!("--model model.json --ranks 4 --memory 1GiB --seq-len 16 {fixed}");
        layouts.push(planned(&workspace, &flags)["layouts"][0].clone());
    }
    for (out, layout) in layouts.iter().enumerate() {
        workspace.train(&format!(
            "--out {out} --stop-after 1 {}",
            layout["flags"].as_str().unwrap()
        ));
        assert_eq!(
            layout["checkpoint_bytes"],
            workspace
                .tensors(&out.to_string(), 1)
                .values()
                .map(|values| 4 * values.len())
                .sum::<usize>()
        );
    }
}

const ON_80_GIB: &str = "--memory 80GiB --precision bf16";

fn seconds(layout: &Value) -> f64 {
    layout["step_seconds"].as_f64().unwrap()
}

/// Tables 3 and 5 of Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models".
#[test]
fn megatrons_layouts_are_among_the_first_five_with_times_near_the_published_ones() {
    let workspace = Workspace::new();
    let larger = "--set model.n_embd=20480 --set model.n_layer=105 --set model.n_head=128";
    for (size, ranks, pp, published) in [("", 64, 8, 13.75), (larger, 280, 35, 37.83)] {
        let flags = format!(
            "--model gpt3-175b {size} --ranks {ranks} --batch {ranks} --hardware a100 {ON_80_GIB}"
        );
        let found = planned(&workspace, &flags);
        let mut first_five = found["layouts"].as_array().unwrap().iter().take(5);
        let layout =
            first_five.find(|layout| layout["tp"] == 8 && layout["pp"] == pp && layout["cp"] == 1);
        assert_close(seconds(layout.unwrap()), published, 0.3, flags);
    }
}

/// Table 4 of "The Llama 3 Herd of Models" gives TFLOP/s for each GPU. Its layout needs more than 80 GiB here.
#[test]
fn llama_3s_layout_has_a_time_near_the_published_one() {
    let workspace = Workspace::new();
    let flops_per_step = 2.52e12 * 2048.0 * 8192.0;
    for (ranks, tflops) in [(8192, 430.0), (16_384, 400.0)] {
        let flags = format!(
            "--model llama3-405b --ranks {ranks} --batch 2048 --hardware h100 --memory 400GiB --precision bf16 \
             --tp 8 --pp 16 --cp 1"
        );
        let published = flops_per_step / (f64::from(ranks) * tflops * 1e12);
        assert_close(
            seconds(&planned(&workspace, &flags)["layouts"][0]),
            published,
            0.3,
            flags,
        );
    }
}

#[test]
fn a_plan_keeps_what_is_fixed_follows_the_hardware_and_lists_nothing_that_is_beaten() {
    let workspace = Workspace::new();
    let usual = format!("--model llama3-70b --ranks 512 --hardware h100 --tokens 1T {ON_80_GIB}");
    let found = planned(&workspace, &usual);
    assert_eq!(found["seq_len"], 8192);
    let layouts = found["layouts"].as_array().unwrap();
    let best = &layouts[0];
    assert!(best["zero"] != 0 && layouts.iter().any(|layout| layout["shard_group"].is_u64()));
    assert!(
        found["command"]
            .as_str()
            .unwrap()
            .ends_with(best["flags"].as_str().unwrap())
    );
    let days = 1e12 / (512.0 * 8192.0) * seconds(best) / 86_400.0;
    assert_close(best["days"].as_f64().unwrap(), days, 1e-4, "days");

    for (index, layout) in layouts.iter().enumerate() {
        for faster in &layouts[..index] {
            let needs_less = |pointer| {
                layout.pointer(pointer).unwrap().as_u64()
                    < faster.pointer(pointer).unwrap().as_u64()
            };
            assert!(seconds(faster) <= 1.001 * seconds(layout));
            assert!(
                needs_less("/memory/total") || needs_less("/communication_bytes"),
                "{layout}"
            );
        }
    }

    // A value is fixed even where it is the default.
    let fixed = planned(
        &workspace,
        &format!("{usual} --tp 8 --set parallel.cp=1 --set parallel.recompute=true --zero 1"),
    );
    assert!(!fixed["layouts"].as_array().unwrap().is_empty());
    for layout in fixed["layouts"].as_array().unwrap() {
        assert_eq!(
            json!([
                layout["tp"],
                layout["cp"],
                layout["recompute"],
                layout["zero"]
            ]),
            json!([8, 1, true, 1])
        );
    }

    // On a slow network, the best layout sends less.
    let slow = &planned(&workspace, &format!("{usual} --link-between 2"))["layouts"][0];
    assert!(seconds(slow) > seconds(best) && slow["pp"].as_u64() > best["pp"].as_u64());

    let (_, advice) = workspace.expect(0, &format!("plan {usual} --tp 7"));
    assert!(advice.contains("with the given tp"), "{advice}");
    workspace.assert_refused(
        &format!("plan {usual} --efficiency 75"),
        "--efficiency is 75",
    );
}

/// Adds up the values that rank 0 sends, as a ring of two would.
#[derive(Default)]
struct Sent(AtomicUsize);

impl MicroStepHook for Sent {
    fn on_communication(&self, event: &Communication) -> Result<(), HookError> {
        let values = if event.operation == "reduce-scatter" {
            event.values / 2
        } else {
            event.values
        };
        self.0
            .fetch_add(if event.rank == 0 { values } else { 0 }, Relaxed);
        Ok(())
    }
}

#[test]
fn the_bytes_sent_are_those_that_hooks_count() {
    let source = ModelSource::fresh(&llama(4, |model| model.tie_word_embeddings = false)).unwrap();
    let mut config = RunConfig::default();
    config.run.batch = 8;
    config.run.seq_len = Some(SEQ_LEN);
    config.run.micro_batch = Some(2);
    let mut options = PlanOptions::default();
    options.fixed.extend(["dp", "tp", "pp"].map(String::from));
    for sizes in [
        Layout::new(2, 1, 1),
        Layout::new(1, 2, 1),
        Layout::new(1, 1, 2),
    ] {
        config.parallel = sizes;
        let planned = plan_with(&source, &config, 2, 1 << 30, &options)
            .unwrap()
            .layouts
            .remove(0);
        let sent = Arc::<Sent>::default();
        let builder = sgd_engine(source.model(), &planned.layout);
        // The second step is free of the first one's probes, which the third is too.
        let after = |steps| {
            run_steps(
                &builder.clone().hook(sent.clone()),
                2,
                2,
                &random_batches(steps, 8),
            );
            sent.0.swap(0, Relaxed)
        };
        let in_third_step = 4 * (after(3) - after(2));
        assert_close(
            planned.communication_bytes as f64,
            in_third_step as f64,
            0.1,
            &planned.flags,
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_that_cannot_fit_is_refused_with_a_layout_that_would() {
    let workspace = Workspace::new();
    let huge = "train --model llama3-405b --data text.txt --tokenizer bytes --out run --dp 12";
    workspace.assert_refused(
        huge,
        "training 405853388800 parameters under dp 12 x tp 1 x pp 1 needs about",
    );
    workspace.assert_refused(huge, "no layout fits here");
    // Some terabytes of activations.
    let wasteful = "train --model llama-tiny --set model.num_hidden_layers=40 --data text.txt --out run --seq-len 512 \
                    --batch 65536 --micro-batch 65536";
    workspace.assert_refused(
        wasteful,
        "it would fit with --dp 1 --tp 1 --pp 1 --micro-batch 2.",
    );
    // The check is passed, and the next one refuses.
    workspace.assert_refused(
        &format!("{huge} --no-memory-check --seq-len 4096"),
        "one sample needs 4097",
    );
}

#[test]
fn the_manifest_of_405b_on_16384_ranks_gives_each_value_one_owner_and_opens() {
    let model = ashloom::registry()
        .resolve("llama3-405b")
        .unwrap()
        .model()
        .clone();
    let layout = layout(128, 8, 16, |layout| layout.zero = 3);
    let mut manifest = Manifest::default();
    for (param, rules) in model
        .params()
        .iter()
        .zip(layout.split_rules(&model).unwrap())
    {
        for name in [
            param.path().into(),
            format!("optimizer/{}/m", param.path()),
            format!("optimizer/{}/v", param.path()),
        ] {
            manifest.tensors.insert(
                name,
                TensorRecord::new(Dtype::F32, param.shape(), rules.per_value),
            );
        }
    }
    let mut alike = BTreeMap::<_, (&TensorRecord, u64)>::new();
    manifest
        .tensors
        .values()
        .for_each(|tensor| alike.entry(format!("{tensor:?}")).or_insert((tensor, 0)).1 += 1);
    let mut bytes_of = vec![0; layout.ranks()];
    for (tensor, count) in alike.into_values() {
        let mut boxes = BTreeMap::<_, Vec<Region>>::new();
        for (writer, bytes) in bytes_of.iter_mut().enumerate() {
            for piece in tensor.pieces_of(writer) {
                *bytes += 4 * count * piece.len() as u64;
                boxes
                    .entry(
                        piece
                            .ranges()
                            .iter()
                            .map(|range| (range.start, range.end))
                            .collect::<Vec<_>>(),
                    )
                    .or_default()
                    .push(piece);
            }
        }
        // Boxes that do not overlap and add up to the tensor, each tiled by its windows.
        let ranges = boxes.keys().cloned().collect::<Vec<_>>();
        let mut values = 0;
        let are_apart = |a: &[(usize, usize)], b: &[(usize, usize)]| {
            a.iter().zip(b).any(|(a, b)| a.1 <= b.0 || b.1 <= a.0)
        };
        assert!((0..ranges.len()).all(|a| (0..a).all(|b| are_apart(&ranges[a], &ranges[b]))));
        for (ranges, mut pieces) in boxes {
            pieces.sort_by_key(|piece| piece.window().start);
            let end = pieces.iter().try_fold(0, |end, piece| {
                (piece.window().start == end).then_some(piece.window().end)
            });
            assert_eq!(
                end,
                Some(ranges.iter().map(|(start, end)| end - start).product())
            );
            assert!(
                ranges
                    .iter()
                    .zip(&tensor.shape)
                    .all(|(range, &len)| range.1 <= len)
            );
            values += end.unwrap();
        }
        assert_eq!(values, tensor.shape.iter().product::<usize>());
    }
    assert!(
        bytes_of.iter().sum::<u64>() == 12 * 405_853_388_800
            && bytes_of
                .iter()
                .all(|bytes| (200 << 20..400 << 20).contains(bytes))
    );

    let file = |(writer, bytes)| json!({"name": format!("shard-{writer:05}-000.safetensors"), "writer": writer, "bytes": bytes, "digest": "0".repeat(16)});
    manifest.files =
        serde_json::from_value(bytes_of.into_iter().enumerate().map(file).collect()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    manifest.commit(&folder.path().into()).unwrap();
    // Opening reads this one file and nothing else, so its size is what opening costs.
    assert!(
        folder
            .path()
            .join("manifest.json")
            .metadata()
            .unwrap()
            .len()
            < 3 << 20
    );
    let opened = Checkpoint::open(folder.path(), Budget::default()).unwrap();
    assert_eq!(
        (
            opened.manifest().tensors.len(),
            opened.manifest().files.len()
        ),
        (3 * 1137, 16_384)
    );
}
