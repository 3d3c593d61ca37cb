//! Stopping and resuming, each time in a new process.

use std::fs;

use crate::command::{RUN, Workspace};
use crate::common::*;

#[test]
fn a_resumed_run_is_bit_identical() {
    let workspace = Workspace::new();
    for (name, layout) in ["", "--dp 2 --tp 2 --pp 2", "--dp 3 --zero 3 --save-every 1"]
        .iter()
        .enumerate()
    {
        workspace.train(&format!("--out whole{name} {layout}"));
        // Mid-epoch and mid-warm-up, with dropout.
        for stop in [2, 5, 9, 12] {
            workspace.train(&format!("--out broken{name} {layout} --stop-after {stop}"));
        }
        let [whole, broken] = ["whole", "broken"].map(|run| format!("{run}{name}"));
        assert_eq!(workspace.metrics(&broken), workspace.metrics(&whole));
        assert!(
            workspace.tensors(&broken, 12) == workspace.tensors(&whole, 12),
            "{layout}"
        );
        assert_eq!(
            workspace
                .read(&format!("{broken}/logs/workerlog.0"))
                .matches("resuming from")
                .count(),
            3
        );
    }
}

#[test]
fn a_run_goes_on_within_rounding_on_other_layouts() {
    let workspace = Workspace::new();
    workspace.train("--out whole");
    for (stop, layout) in [
        (3, "--tp 2 --pp 2"),
        (6, "--dp 2"),
        (8, "--dp 4 --zero 2"),
        (10, "--dp 3 --micro-batch 1"),
        (12, "--pp 2"),
    ] {
        workspace.train(&format!("--out moved {layout} --stop-after {stop}"));
    }
    assert_eq!(workspace.metrics("moved").len(), 12);
    workspace.assert_same_metrics("moved", "whole");
    // The keys' bias has no true gradient, so what Adam makes of it is scaled-up rounding noise.
    let [moved, whole] = ["moved", "whole"].map(|run| {
        workspace
            .tensors(run, 12)
            .into_iter()
            .filter(|(name, _)| !name.ends_with("k.bias"))
            .collect()
    });
    assert_match(&moved, &whole, "the last checkpoint");
}

#[test]
fn steps_after_the_last_checkpoint_are_logged_once() {
    let workspace = Workspace::new();
    workspace.train("--out run --save-every 5");
    let whole = workspace.metrics("run");
    // As after a kill during the last save, with a line half written.
    fs::rename(
        workspace.path("run/checkpoints/step-00000012"),
        workspace.path("run/checkpoints/step-00000012.partial"),
    )
    .unwrap();
    workspace.write(
        "run/metrics.jsonl",
        workspace.read("run/metrics.jsonl") + "{\"step\":13,\"lo",
    );
    assert!(workspace.train("--out run").contains("step-00000010"));
    assert_eq!(workspace.metrics("run"), whole);
    assert_eq!(
        workspace.list("run/checkpoints"),
        ["step-00000005", "step-00000010", "step-00000012"]
    );
}

#[test]
fn a_change_that_would_alter_the_run_is_named_and_needs_consent() {
    let workspace = Workspace::new();
    workspace.train("--out run --stop-after 4");
    workspace.write(
        "other.txt",
        workspace.read("text.txt").replace("café", "cafè"),
    );
    let run_with = |old, new| format!("{} --out run", RUN.replace(old, new));
    workspace.assert_refused(
        &run_with("--steps 12", "--steps 40"),
        "run.steps was 12 and is 40",
    );
    workspace.assert_refused(
        &run_with("--batch 12", "--batch 6 --lr 0.1"),
        "optim.lr was 0.001 and is 0.1",
    );
    workspace.assert_refused(
        &run_with("text.txt", "other.txt"),
        "the training data was 600 tokens with checksum",
    );
    workspace.assert_refused(
        &run_with("model.json", "llama-tiny --allow-change"),
        "model_type was \"gpt2\" and is \"llama\"",
    );
    workspace.assert_refused(
        &run_with("model.json", "model.json --set model.n_layer=3"),
        "n_layer was 2 and is 3",
    );

    // Data is known by its contents, and an extended run keeps its warm-up.
    fs::rename(workspace.path("text.txt"), workspace.path("moved.txt")).unwrap();
    let extended = run_with("text.txt --steps 12", "moved.txt --steps 40 --stop-after 8")
        .replace("--set optim.warmup=6", "");
    assert!(
        workspace
            .expect(0, &format!("{extended} --allow-change"))
            .1
            .contains("accepted a change: run.steps was 12 and is 40")
    );
    assert_eq!(workspace.metrics("run")[5]["lr"], 1e-3);
    assert!(
        workspace
            .read("run/checkpoints/step-00000008/manifest.json")
            .contains("run.steps was 12 and is 40")
    );
    workspace.expect(0, &extended);
}

#[test]
fn a_damaged_checkpoint_is_named_kept_and_passed_over() {
    let workspace = Workspace::new();
    workspace.train("--out whole --tp 2");
    let flip = |bytes: &mut Vec<u8>| {
        // Among the weights, which follow the optimizer's state.
        let at = bytes.len() / 10 * 9;
        bytes[at] ^= 4;
    };
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 4] = [
        ("shard-00001-000.safetensors", &flip),
        ("shard-00000-000.safetensors", &|bytes| bytes.truncate(5000)),
        ("shard-00001-000.safetensors", &Vec::clear),
        ("manifest.json", &flip),
    ];
    for (index, (file, damage)) in damages.into_iter().enumerate() {
        let (run, flags) = (
            format!("run{index}"),
            format!("--out run{index} --tp 2 --save-every 4"),
        );
        workspace.train(&format!("{flags} --stop-after 8"));
        let path = workspace.path(&format!("{run}/checkpoints/step-00000008/{file}"));
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        if bytes.is_empty() {
            fs::remove_file(path).unwrap()
        } else {
            fs::write(path, bytes).unwrap()
        }

        workspace.assert_refused(
            &format!("eval {run} --data text.txt"),
            &format!("step-00000008/{file} is damaged"),
        );
        let said = workspace.train(&flags);
        assert!(
            said.contains(&format!("step-00000008/{file} is damaged"))
                && said.contains("step-00000004"),
            "{said}"
        );
        assert_eq!(
            workspace.list(&format!("{run}/checkpoints/damaged")),
            ["step-00000008"]
        );
        assert_eq!(workspace.metrics(&run), workspace.metrics("whole"));
    }
}

#[test]
fn a_branch_and_a_rollback_lose_nothing() {
    let workspace = Workspace::new();
    workspace.train("--out run --save-every 2 --set checkpoint.keep=9");
    let whole = workspace.metrics("run");
    for stop in [8, 12] {
        workspace.train(&format!(
            "--out branch --resume-from run/checkpoints/step-00000004 --stop-after {stop}"
        ));
    }
    assert_eq!(workspace.metrics("branch"), whole[4..]);
    assert_eq!(
        workspace.list("branch/checkpoints"),
        ["step-00000008", "step-00000012"]
    );
    workspace.assert_refused(
        &format!("{RUN} --out branch --resume-from run/checkpoints/step-00000002"),
        "is not one of them",
    );

    let rollback = "--out run --resume-from run/checkpoints/step-00000006 --lr 5e-4 --allow-change --set checkpoint.keep=1";
    workspace.train(&format!("{rollback} --stop-after 7"));
    assert_eq!(
        workspace.list("run/checkpoints"),
        ["step-00000007", "superseded"]
    );
    // The same command goes on, though retention has removed the checkpoint that it names.
    assert!(
        workspace
            .train(rollback)
            .contains("resuming from run/checkpoints/step-00000007")
    );
    assert_eq!(
        workspace.list("run/checkpoints/superseded"),
        ["step-00000008", "step-00000010", "step-00000012"]
    );
    let rolled = workspace.metrics("run");
    assert!(
        rolled.len() == 12
            && rolled[..6] == whole[..6]
            && rolled[6]["loss"] == whole[6]["loss"]
            && rolled[7]["loss"] != whole[7]["loss"]
    );
}

#[test]
fn a_model_gives_a_new_run_its_weights_but_no_optimizer_state() {
    let workspace = Workspace::new();
    workspace.train("--out first");
    workspace.expect(
        0,
        "train --model first --data text.txt --out second --steps 1 --seq-len 16 --lr 0",
    );
    let first = workspace.tensors("first", 12);
    let second = workspace.tensors("second", 1);
    assert!(
        first
            .iter()
            .all(|(name, values)| (*values == second[name]) != name.starts_with("optimizer/"))
    );
}
