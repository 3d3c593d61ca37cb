//! `ashloom checkpoint`.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::command::{RUN, Workspace, tensors_at};
use crate::common::*;
use crate::published::{EVAL, publish, stored_in};

fn json_of(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn import_reshard_and_export_give_back_the_published_bytes() {
    for (name, layout) in [
        ("gpt2", "--tp 4 --dp 3 --zero 1"),
        ("llama", "--tp 2 --pp 2"),
        ("llama-scaled", "--tp 2"),
    ] {
        let workspace = publish(name, |config, _| {
            config["their_own_key"] = json!({"a": [1, "é"]});
            // An export adds this key to a GPT-2 that lacks it.
            config["n_ctx"] = 16.into();
        });
        let companions = [
            "tokenizer.json",
            "tokenizer_config.json",
            "chat_template.jinja",
            "generation_config.json",
            "merges.txt",
        ];
        companions.iter().for_each(|file| {
            workspace.write(
                &format!("model/{file}"),
                format!("{{\"was\": \"{file}\"}}\r\n"),
            )
        });
        for command in [
            "import model --to one".into(),
            format!("reshard one --to many {layout}"),
            "export many --to back --max-shard-size 8kB".into(),
        ] {
            workspace.expect(0, &format!("checkpoint {command}"));
        }
        assert!(tensors_at(workspace.path("many")) == tensors_at(workspace.path("one")));
        let exported = stored_in(&workspace.path("back"), Dtype::F32);
        assert!(exported == stored_in(&fixture(name), Dtype::F32), "{name}");
        assert_eq!(
            json_of(&workspace.read("back/config.json")),
            json_of(&workspace.read("model/config.json"))
        );
        assert!(
            companions
                .iter()
                .all(|file| workspace.read(&format!("back/{file}"))
                    == workspace.read(&format!("model/{file}")))
        );

        let index = json_of(&workspace.read("back/model.safetensors.index.json"));
        assert_eq!(
            index["metadata"]["total_size"],
            exported
                .values()
                .map(|(_, bytes)| bytes.len())
                .sum::<usize>()
        );
        assert!(
            index["weight_map"]
                .as_object()
                .unwrap()
                .keys()
                .eq(exported.keys())
        );
        let first = index["weight_map"]
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap()
            .as_str()
            .unwrap();
        let bytes = fs::read(workspace.path("back").join(first)).unwrap();
        assert!(first.starts_with("model-00001-of-0000") && !first.contains("of-00001"));
        assert_eq!(
            safetensors::SafeTensors::read_metadata(&bytes)
                .unwrap()
                .1
                .metadata()
                .as_ref()
                .unwrap()["format"],
            "pt"
        );
    }
}

#[test]
fn a_fused_tensor_larger_than_a_window_survives_the_round_trip() {
    let workspace = Workspace::new();
    let model = "gpt-tiny --set model.n_layer=1 --set model.n_embd=300 --memory-budget 4MiB";
    workspace.expect(0, &format!("checkpoint import {model} --to direct"));
    workspace.expect(0, &format!("checkpoint export {model} --to exported"));
    workspace.expect(0, "checkpoint import exported --to imported");
    assert!(tensors_at(workspace.path("imported")) == tensors_at(workspace.path("direct")));
}

#[test]
fn half_precision_is_rounded_once_and_remembered_through_training() {
    for (flag, dtype, name, bits) in [
        ("bf16", Dtype::BF16, "bfloat16", 8),
        ("f16", Dtype::F16, "float16", 11),
    ] {
        let workspace = publish("gpt2", |_, _| ());
        for command in [
            &format!("export model --to half --dtype {flag}"),
            "import half --to rounded",
            "import model --to exact",
        ] {
            workspace.expect(0, &format!("checkpoint {command}"));
        }
        let rounded = tensors_at(workspace.path("rounded"));
        let exact = tensors_at(workspace.path("exact"));
        let pairs = || rounded.values().flatten().zip(exact.values().flatten());
        assert!(
            pairs()
                .all(|(got, exact)| (got - exact).abs() <= exact.abs() / (1 << bits) as f32 + 3e-8)
                && pairs().any(|(a, b)| a != b)
        );

        workspace.expect(
            0,
            "train --model half --data tokens.bin --seq-len 16 --out run --steps 1 --lr 0 --tp 2",
        );
        workspace.expect(0, "checkpoint export run --to again");
        assert!(
            stored_in(&workspace.path("again"), dtype) == stored_in(&workspace.path("half"), dtype)
        );
        assert_eq!(json_of(&workspace.read("again/config.json"))["dtype"], name);
    }
    let huge = publish("llama", |_, tensors| {
        tensors.get_mut("model.norm.weight").unwrap().1[..4].copy_from_slice(&1e5f32.to_le_bytes())
    });
    assert!(
        huge.expect(2, "checkpoint export model --to half --dtype f16")
            .1
            .contains("`model.norm.weight` has values too large for f16")
    );
    assert!(huge.list("half").is_empty());
}

#[test]
fn a_resharded_checkpoint_is_what_those_ranks_would_write_and_resumes() {
    let workspace = Workspace::new();
    workspace.train("--out whole --tp 2 --pp 2");
    workspace.train("--out run --tp 2 --pp 2 --stop-after 5");
    workspace.expect(0, "checkpoint reshard run --to other --dp 3 --zero 3");
    workspace.expect(0, "checkpoint reshard other --to back --tp 2 --pp 2");
    for file in workspace.list("back") {
        let [back, saved] = ["back", "run/checkpoints/step-00000005"]
            .map(|folder| fs::read(workspace.path(folder).join(&file)).unwrap());
        assert!(back == saved, "{file}");
    }
    workspace.train("--out branch --tp 2 --pp 2 --resume-from other");
    assert!(workspace.tensors("branch", 12) == workspace.tensors("whole", 12));
    workspace.expect(0, "checkpoint import run --to weights");
    workspace.assert_refused(
        &format!("{RUN} --out no --resume-from weights"),
        "holds weights but no run to resume",
    );
}

#[test]
fn nothing_is_overwritten_or_mixed_unasked() {
    let workspace = publish("llama", |_, _| ());
    workspace.write("out/notes.txt", "mine");
    workspace.write(
        "out/model.safetensors",
        "an older model, which transformers would prefer",
    );
    for command in ["export", "import", "reshard"] {
        workspace.assert_refused(
            &format!("checkpoint {command} model --to out"),
            "out is not empty",
        );
        workspace.assert_refused(
            &format!("checkpoint {command} model --to ./model/ --overwrite"),
            "is the model itself",
        );
        workspace.assert_refused(
            &format!("checkpoint {command} model --to tokens.bin --overwrite"),
            "or a file",
        );
    }
    workspace.assert_refused(
        "checkpoint reshard model --to new --tp 3",
        "use tp 1, 2 or 4",
    );
    workspace.assert_refused(
        "checkpoint export model --to out --overwrite",
        "model.safetensors is in the way",
    );
    std::fs::remove_file(workspace.path("out/model.safetensors")).unwrap();
    workspace.expect(0, "checkpoint export model --to out --overwrite");
    assert_eq!(
        workspace.list("out"),
        [
            "config.json",
            "model-00001-of-00001.safetensors",
            "model.safetensors.index.json",
            "notes.txt"
        ]
    );
    assert_eq!(
        workspace.expect(0, &EVAL.replace("model", "out")).0,
        workspace.expect(0, EVAL).0
    );
}

#[test]
fn inspect_reads_the_manifest_alone_and_verify_everything() {
    let workspace = Workspace::new();
    workspace.train("--out run --tp 2");
    assert_eq!(
        json_of(&workspace.expect(0, "checkpoint verify run --json").0)["ok"],
        true
    );
    let file = workspace.path("run/checkpoints/step-00000012/shard-00001-000.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    // In the optimizer's state, which only a resume would read.
    let at = bytes.len() / 2;
    bytes[at] ^= 1;
    fs::write(&file, bytes).unwrap();
    assert!(
        workspace
            .expect(2, "checkpoint verify run")
            .1
            .contains("shard-00001-000.safetensors is damaged: the block at byte")
    );

    fs::remove_file(file).unwrap();
    let found = json_of(&workspace.expect(0, "checkpoint inspect run --json").0);
    assert_eq!(
        (&found["step"], &found["model_type"], &found["layout"]),
        (&json!(12), &json!("gpt2"), &json!("dp 1 x tp 2 x pp 1"))
    );
    assert_eq!(
        found["bytes"].as_u64(),
        found["parameters"].as_u64().map(|count| 12 * count)
    );
    assert!(
        workspace
            .expect(0, "checkpoint inspect run")
            .0
            .contains("transformer.wte.weight")
    );
    // The counts are transformers'.
    for (preset, count) in [("gpt2-124m", 124_439_808u64), ("llama3-8b", 8_030_261_248)] {
        assert_eq!(
            json_of(
                &workspace
                    .expect(0, &format!("checkpoint inspect {preset} --json"))
                    .0
            )["parameters"],
            count
        );
    }
    let published = publish("llama", |_, _| ());
    assert!(
        published
            .expect(0, "checkpoint verify model")
            .0
            .contains("it has no checksums")
    );
    published.write(
        "model/model.safetensors",
        "version https://git-lfs.github.com/spec/v1",
    );
    published.assert_refused("checkpoint verify model", "git lfs pull");
}

/// Written by format version 1, at dp 2 x tp 2 x pp 2 with ZeRO 1. Never regenerate it: every release must read it.
#[test]
fn a_version_1_run_opens_whole_and_resumes() {
    let workspace = Workspace::new();
    let old = fixture("run-v1");
    let checkpoint = "old/checkpoints/step-00000003";
    for file in fs::read_dir(old.join("step-00000003"))
        .unwrap()
        .map(Result::unwrap)
    {
        workspace.write(
            &format!("{checkpoint}/{}", file.file_name().display()),
            fs::read(file.path()).unwrap(),
        );
    }
    ["config.toml", "text.txt"]
        .iter()
        .for_each(|name| workspace.write(name, fs::read(old.join(name)).unwrap()));
    workspace.expect(0, "checkpoint verify old");
    assert!(
        !workspace
            .expect(
                0,
                "generate old --prompt one --max-tokens 2 --temperature 0"
            )
            .0
            .is_empty()
    );
    fs::copy(
        workspace.path(checkpoint).join("tokenizer.json"),
        workspace.path("tokenizer.json"),
    )
    .unwrap();
    workspace.expect(0, "train config.toml --out old --dp 1 --tp 1 --pp 1");

    let recorded = fs::read_to_string(old.join("metrics.jsonl")).unwrap();
    let resumed = workspace.metrics("old");
    assert_eq!(resumed.len(), 3);
    for (got, expected) in resumed.iter().zip(recorded.lines().skip(3).map(json_of)) {
        for key in ["step", "loss", "grad_norm", "lr", "tokens"] {
            assert_close(
                got[key].as_f64().unwrap(),
                expected[key].as_f64().unwrap(),
                1e-5,
                key,
            );
        }
    }
}
