//! The planner, and checkpoints at the sizes that it plans for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ashloom::parallel::{Communication, HookError, MicroStepHook};
use ashloom::prelude::*;
use ashloom::store::{Budget, Checkpoint, Dtype, Manifest, Region, TensorRecord};
use ashloom::train::planner::plan;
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
        assert!(layouts.len() > 10);
        for layout in layouts {
            assert_eq!(
                ["dp", "cp", "tp", "pp"]
                    .map(|key| layout[key].as_u64().unwrap())
                    .iter()
                    .product::<u64>(),
                ranks
            );
            let memory = |key: &str| layout["memory"][key].as_u64().unwrap();
            assert!(memory("total") <= 80 << 30, "{layout}");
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
    assert_eq!(found["layouts"].as_array().unwrap().len(), 5);
    for (out, layout) in found["layouts"].as_array().unwrap().iter().enumerate() {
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
    let layouts = plan(&source, &config, 2, 1 << 30).unwrap().layouts;
    assert_eq!(layouts.len(), 3);
    for planned in layouts {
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
