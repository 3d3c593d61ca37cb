//! `ashloom checkpoint average`.

use crate::command::{Workspace, tensors_at};
use crate::common::*;

#[test]
fn an_average_is_the_weighted_mean_whatever_the_models_are_stored_as() {
    let workspace = Workspace::new();
    workspace.train("--out a --save-every 6 --tp 2 --dp 2 --zero 3");
    workspace.train("--out b --seed 1");
    workspace.expect(0, "checkpoint export b --to exported");
    workspace.expect(
        0,
        "checkpoint average a@6 a exported --weights 1,2,5 --to mean",
    );

    let mean = tensors_at(workspace.path("mean"));
    let [early, late, other] =
        [("a", 6), ("a", 12), ("b", 12)].map(|(run, step)| workspace.tensors(run, step));
    assert!(mean.len() > 20);
    for (name, values) in &mean {
        for (at, value) in values.iter().enumerate() {
            let expected = (early[name][at] + 2.0 * late[name][at] + 5.0 * other[name][at]) / 8.0;
            assert!((value - expected).abs() < 1e-6, "{name}");
        }
    }
    workspace.expect(0, "checkpoint verify mean");
    workspace.expect(0, "eval mean --data text.txt --seq-len 16");
}

#[test]
fn models_that_have_no_mean_are_refused() {
    let workspace = Workspace::new();
    workspace.train("--out a");
    workspace.train("--out wide --set model.n_inner=24");
    workspace.train("--out deep --set model.n_layer=3");
    workspace.expect(
        0,
        "train --model a --data text.txt --steps 1 --seq-len 16 --out adapted --lora-rank 2",
    );
    workspace.expect(0, "checkpoint import a --to copy");
    let llama = fixture("llama");
    for (arguments, expected) in [
        (
            "a wide --to mean",
            "is [22] in a/checkpoints/step-00000012 and [24] in wide",
        ),
        ("a deep --to mean", "is absent in a/"),
        (&format!("a {} --to mean", llama.display()), "of one shape"),
        (
            "a model.json --to mean",
            "model 2 is an architecture without weights",
        ),
        ("a adapted --to mean", "merge them first"),
        ("a a --weights 1 --to mean", "give one for each"),
        ("a a --weights -1,2 --to mean", "at least 0"),
        ("a a --weights nan,2 --to mean", "at least 0"),
        ("a a --memory-budget 4MiB --to mean", "--memory-budget 8MiB"),
        ("a copy --to copy --overwrite", "is the model itself"),
    ] {
        workspace.assert_refused(&format!("checkpoint average {arguments}"), expected);
    }
    assert!(!workspace.path("mean").exists());
}
