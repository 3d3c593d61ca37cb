//! Checkpoints of adapters, their bases, and PEFT folders. `tests/post_training.py` exchanges those with PEFT.

use std::fs;

use ashloom::store::{Budget, Checkpoint};
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;
use crate::objectives::workspace;

const TRAIN: &str =
    "train --data text.txt --steps 4 --batch 4 --seq-len 16 --lr 0.02 --lora-rank 2";

fn loss(workspace: &Workspace, arguments: &str) -> f64 {
    let (stdout, _) = workspace.expect(
        0,
        &format!("eval {arguments} --data text.txt --seq-len 16 --json"),
    );
    serde_json::from_str::<Value>(&stdout).unwrap()["loss"]
        .as_f64()
        .unwrap()
}

fn last_checkpoint(workspace: &Workspace, run: &str) -> Checkpoint {
    Checkpoint::open(
        workspace.path(&format!("{run}/checkpoints/step-00000004")),
        Budget::default(),
    )
    .unwrap()
}

/// With case L6.
#[test]
fn a_checkpoint_holds_what_trains_and_means_the_same_in_every_form() {
    let workspace = workspace();
    workspace.expect(
        0,
        &format!(
            "{TRAIN} --model base --out run --dp 2 --tp 2 --zero 3 --set lora.train_whole=ln_f"
        ),
    );
    let checkpoint = last_checkpoint(&workspace, "run");
    let manifest = checkpoint.manifest();
    assert_eq!(manifest.version(), 3);
    assert!(
        manifest
            .tensors
            .keys()
            .all(|name| name.contains(".lora_") || name.contains(".ln_f."))
    );
    assert_eq!(
        manifest.tensors["transformer.h.1.mlp.c_proj.lora_A.weight"].shape,
        [2, 22]
    );

    let trained = loss(&workspace, "run");
    assert!(trained < loss(&workspace, "base") - 0.05);
    for (command, to) in [
        ("export --adapter", "peft"),
        ("export --memory-budget 4MiB", "merged"),
        ("import", "whole"),
        ("reshard --pp 2", "resharded"),
    ] {
        workspace.expect(0, &format!("checkpoint {command} run --to {to}"));
        workspace.expect(
            0,
            &format!("checkpoint {command} run --to {to} --overwrite"),
        );
        workspace.expect(0, &format!("checkpoint verify {to}"));
        assert_close(loss(&workspace, &format!("{to} --tp 2")), trained, 1e-5, to);
    }
    let generate = |model: &str| {
        workspace
            .expect(
                0,
                &format!("generate {model} --prompt line --max-tokens 8 --temperature 0"),
            )
            .0
    };
    assert_eq!(generate("peft"), generate("merged"));

    // An import has its base within it.
    fs::remove_dir_all(workspace.path("base")).unwrap();
    assert_close(loss(&workspace, "whole"), trained, 1e-6, "without the base");
}

#[test]
fn what_no_base_has_is_saved() {
    let workspace = workspace();
    workspace.expect(0, &format!("{TRAIN} --model model.json --out fresh"));
    assert!(
        last_checkpoint(&workspace, "fresh")
            .manifest()
            .base
            .is_none()
    );
    assert_eq!(
        loss(&workspace, "fresh --seed 1"),
        loss(&workspace, "fresh --seed 2")
    );

    let train = format!(
        "{TRAIN} --model base --out grown --tokenizer bytes --set model.vocab_size=260 --set load.initialize=*.wpe.*"
    );
    workspace.expect(0, &format!("{train} --stop-after 2"));
    workspace.expect(0, &train);
    let checkpoint = last_checkpoint(&workspace, "grown");
    let own: Vec<_> = checkpoint
        .manifest()
        .tensors
        .keys()
        .filter(|name| !name.contains(".lora_"))
        .collect();
    assert_eq!(own, ["transformer.wpe.weight", "transformer.wte.weight"]);
    workspace.expect(0, "checkpoint export grown --adapter --to peft");
    assert_close(
        loss(&workspace, "peft --tokenizer bytes"),
        loss(&workspace, "grown"),
        1e-6,
        "through PEFT's form",
    );
}

#[test]
fn a_base_that_has_moved_or_changed_is_named() {
    let workspace = workspace();
    workspace.expect(0, &format!("{TRAIN} --model base --out whole"));
    workspace.expect(0, &format!("{TRAIN} --model base --out run --stop-after 2"));
    workspace.expect(0, "checkpoint export run --adapter --to peft");
    let before = loss(&workspace, "run");

    fs::rename(workspace.path("base"), workspace.path("moved")).unwrap();
    workspace.expect(0, "checkpoint import moved --to imported");
    let commands = [
        "eval run --data text.txt",
        "generate run --prompt a",
        "checkpoint verify run",
        "checkpoint export run --to merged",
        "train run/config.toml",
    ];
    for command in commands.into_iter().chain(["eval peft --data text.txt"]) {
        workspace.assert_refused(command, "say where the base is now with --base");
    }
    assert!(
        workspace
            .expect(0, "checkpoint inspect run")
            .0
            .contains("/base\n")
    );
    for model in [
        "run --base moved",
        "run --base imported",
        "peft --base moved",
    ] {
        assert_eq!(loss(&workspace, model), before);
    }

    // One bit of one weight differs.
    workspace.expect(0, "checkpoint export moved --to base");
    let weights = workspace.path("base/model-00001-of-00001.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    let at = bytes.len() - 400;
    bytes[at] ^= 1;
    fs::write(weights, bytes).unwrap();
    for command in commands {
        workspace.assert_refused(command, "base is not the base that they were trained on");
    }

    workspace.expect(0, "train run/config.toml --base moved --stop-after 3");
    workspace.expect(0, &format!("{TRAIN} --model base --out run"));
    assert_eq!(workspace.metrics("run"), workspace.metrics("whole"));
}

/// With case L7.
#[test]
fn settings_that_do_not_fit_the_adapters_are_refused() {
    let workspace = workspace();
    workspace.expect(0, &format!("{TRAIN} --model base --out run --stop-after 2"));
    for (flags, expected) in [
        (
            "--model base --out new --set lora.targets=c_atn",
            "did you mean `c_attn`",
        ),
        (
            "--model base --out new --set lora.targets=wte",
            "matches no layer",
        ),
        (
            "--model base --out new --set lora.train_whole=nothing",
            "matches no module",
        ),
        (
            "--model base --out new --set lora.rank=0",
            "lora.rank (--lora-rank) is 0",
        ),
        (
            "--model base --out new --set lora.dropout=1",
            "lora.dropout is 1.0",
        ),
        (
            "--model run --out new --set lora.rank=4",
            "has adapters of rank 2",
        ),
        (
            "--model base --out run --set lora.alpha=1",
            "another model: it has adapters of rank 2 and alpha 4",
        ),
        (
            "--model base --out run --set lora.dropout=0.5",
            "lora.dropout was 0 and is 0.5",
        ),
    ] {
        workspace.assert_refused(&format!("{TRAIN} {flags}"), expected);
    }
    workspace.assert_refused(
        "train --model base --data text.txt --out new --set lora.alpha=4",
        "add --lora-rank",
    );
    workspace.assert_refused(
        "checkpoint export base --adapter --to new",
        "has no adapters",
    );

    workspace.expect(0, "checkpoint export run --adapter --to peft");
    workspace.assert_refused("checkpoint export run --to base --overwrite", "base");
    let llama = fixture("llama");
    workspace.assert_refused(
        &format!("eval peft --data text.txt --base {}", llama.display()),
        "belongs to no linear layer",
    );
    let config: Value = serde_json::from_str(&workspace.read("peft/adapter_config.json")).unwrap();
    for (key, value, expected) in [
        (
            "target_modules",
            json!(["q_proj"]),
            "`target_modules` does not match",
        ),
        ("r", json!(3), "has the shape"),
        ("r", json!("two"), "`r` is wrong"),
        ("peft_type", json!("IA3"), "not implemented"),
        ("use_something_new", json!(true), "not implemented"),
        ("alpha_pattern", json!({"(": 1}), "no regular expression"),
        ("base_model_name_or_path", json!("peft"), "--base"),
        ("base_model_name_or_path", json!(null), "names no base"),
    ] {
        let mut edited = config.clone();
        edited[key] = value;
        workspace.write("peft/adapter_config.json", edited.to_string());
        workspace.assert_refused("eval peft --data text.txt", expected);
    }
}

/// The fixture is two steps on `tests/fixtures/llama` with adapters on `v_proj`. The loss is PEFT's, of their export.
#[test]
fn a_version_3_checkpoint_opens_whole() {
    let workspace = Workspace::new();
    workspace.write(
        "ids.bin",
        Vec::from_iter((0..16u16).flat_map(|at| (at * at % 37).to_le_bytes())),
    );
    let model = format!(
        "{} --base {}",
        fixture("checkpoint-v3").display(),
        fixture("llama").display()
    );
    workspace.expect(0, &format!("checkpoint verify {model}"));
    let (stdout, _) = workspace.expect(
        0,
        &format!("eval {model} --data ids.bin --seq-len 15 --json"),
    );
    let loss = serde_json::from_str::<Value>(&stdout).unwrap()["loss"]
        .as_f64()
        .unwrap();
    assert_close(loss, 4.208_280_6, 1e-5, "the loss");

    let resume =
        "train --data ids.bin --seq-len 15 --batch 1 --steps 4 --lr 0.01 --out run --resume-from";
    workspace.expect(0, &format!("{resume} {model}"));
    assert_close(
        workspace.metrics("run")[0]["loss"].as_f64().unwrap(),
        loss,
        1e-6,
        "resumed",
    );
}
