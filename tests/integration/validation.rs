//! A run's length, its best step, stopping early, and its samples.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::command::{RUN, Workspace};

/// 46 samples.
const PLAIN: &str = "train --model model.json --data text.txt --seq-len 16";
/// Other text improves at first, and then gets worse.
const OVERFIT: &str = "train --model model.json --data text.txt --val-data other.txt --steps 300 --batch 12 --seq-len 16 \
                       --lr 0.01 --eval-every 4 --patience 3 --set checkpoint.keep=1 --set optim.warmup=4";

fn workspace_with_other_text() -> Workspace {
    let workspace = Workspace::new();
    workspace.write(
        "other.txt",
        "these lines tell a tale of 12 cafes: a nice one is in the attic\n".repeat(3),
    );
    workspace
}

/// Each validated step, with its loss.
fn validations(workspace: &Workspace, run: &str) -> Vec<(u64, f64)> {
    let of_line = |line: &Value| Some((line["step"].as_u64()?, line["val_loss"].as_f64()?));
    workspace.metrics(run).iter().filter_map(of_line).collect()
}

fn lowest(validations: &[(u64, f64)]) -> (u64, f64) {
    *validations
        .iter()
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .unwrap()
}

fn loss_of(workspace: &Workspace, model: &str) -> f64 {
    let (printed, _) = workspace.expect(
        0,
        &format!("eval {model} --data other.txt --seq-len 16 --json"),
    );
    serde_json::from_str::<Value>(&printed).unwrap()["loss"]
        .as_f64()
        .unwrap()
}

#[test]
fn epochs_and_tokens_give_the_same_run_as_their_steps() {
    let workspace = Workspace::new();
    // 2.5 × 46 = 115 samples, and 1,800 / 16 = 112.5, are both 10 batches of 12.
    workspace.expect(0, &format!("{PLAIN} --out steps --steps 10"));
    workspace.expect(0, &format!("{PLAIN} --out tokens --tokens 1.8K"));
    assert_eq!(workspace.metrics("tokens"), workspace.metrics("steps"));

    workspace.expect(
        0,
        &format!("{PLAIN} --out epochs --epochs 2.5 --stop-after 3"),
    );
    workspace.expect(0, "train epochs/config.toml --dp 2 --pp 2");
    workspace.assert_same_metrics("epochs", "steps");
    let (_, said) = workspace.expect(0, "train epochs/config.toml");
    assert!(said.contains("already at step 10"), "{said}");

    // A flag replaces the file's length, whatever its unit.
    workspace.expect(0, "train epochs/config.toml --out short --steps 2");
    workspace.expect(
        0,
        "train tokens/config.toml --out shorter --set run.steps=1",
    );
    assert_eq!(workspace.metrics("short").len(), 2);
    assert_eq!(workspace.metrics("shorter").len(), 1);
}

#[test]
fn a_length_holds_when_the_batch_changes() {
    let workspace = Workspace::new();
    for (run, length) in [("epochs", "--epochs 2"), ("tokens", "--tokens 1472")] {
        workspace.expect(0, &format!("{PLAIN} --out {run} {length} --stop-after 3"));
        // Of 92 samples, 56 are left.
        let changed = format!("{PLAIN} --out {run} {length} --batch 4");
        workspace.expect(0, &format!("{changed} --allow-change --stop-after 5"));
        workspace.expect(0, &changed);
        let metrics = workspace.metrics(run);
        assert_eq!(metrics.len(), 3 + 14);
        assert_eq!(metrics[16]["tokens"], 1472);
    }
}

#[test]
fn a_run_that_overfits_stops_early_and_keeps_its_best_step() {
    let workspace = workspace_with_other_text();
    let (result, said) = workspace.expect(0, &format!("{OVERFIT} --out runs/whole"));
    let measured = validations(&workspace, "runs/whole");
    let (best, best_loss) = lowest(&measured);
    let last = best + 3 * 4;
    assert!(best > 4 && last < 300, "{measured:?}");
    assert_eq!(workspace.metrics("runs/whole").len() as u64, last);
    assert!(
        said.contains(&format!("stopped early at step {last}")),
        "{said}"
    );
    assert!(
        result.contains(&format!("best {best_loss:.4} at step {best}")),
        "{result}"
    );

    let kept = [best, last].map(|step| format!("step-{step:08}"));
    assert_eq!(workspace.list("runs/whole/checkpoints"), kept);
    assert!((loss_of(&workspace, "runs/whole@best") - best_loss).abs() < 1e-5);
    assert!((loss_of(&workspace, &format!("runs/whole@{best}")) - best_loss).abs() < 1e-5);
    assert!(loss_of(&workspace, &format!("runs/whole@{last}")) > best_loss + 1e-4);

    // The run has ended, until it is given more patience.
    assert_eq!(
        workspace
            .expect(0, &format!("{OVERFIT} --out runs/whole"))
            .0,
        result
    );
    let whole = workspace.metrics("runs/whole");
    assert_eq!(whole.len() as u64, last);

    let mut killed = workspace.command(&format!("{OVERFIT} --out killed --save-every 3"));
    killed.stdout(Stdio::null()).stderr(Stdio::null());
    for lines in [best - 1, best, best + 5] {
        let mut child = killed.spawn().unwrap();
        let logged = || {
            fs::read_to_string(workspace.path("killed/metrics.jsonl"))
                .unwrap_or_default()
                .lines()
                .count()
        };
        while (logged() as u64) < lines && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
    workspace.expect(0, &format!("{OVERFIT} --out killed"));
    assert_eq!(workspace.metrics("killed"), whole);
    assert!(workspace.tensors("killed", best) == workspace.tensors("runs/whole", best));

    workspace.expect(
        0,
        &format!("{OVERFIT} --out moved --dp 2 --stop-after {}", best + 5),
    );
    workspace.expect(0, &format!("{OVERFIT} --out moved --tp 2 --pp 2"));
    assert_eq!(workspace.list("moved/checkpoints"), kept);

    workspace.expect(0, "train runs/whole/config.toml --patience 4");
    assert!(workspace.metrics("runs/whole").len() > whole.len());
}

#[test]
fn the_best_step_belongs_to_one_run_and_one_validation_set() {
    let workspace = workspace_with_other_text();
    workspace.expect(0, &format!("{OVERFIT} --out first --stop-after 10"));
    workspace.expect(
        0,
        &format!("{OVERFIT} --out branch --resume-from first@best --stop-after 9"),
    );
    assert_eq!(
        workspace.metrics("branch")[0],
        workspace.metrics("first")[8]
    );
    workspace.assert_refused("checkpoint verify branch@best", "has no best step");

    workspace.write(
        "other.txt",
        "something else, which the model has not seen at all\n",
    );
    workspace.assert_refused(
        &format!("{OVERFIT} --out first"),
        "step 8 is no longer kept as the best",
    );
    workspace.expect(
        0,
        &format!("{OVERFIT} --out first --allow-change --stop-after 13"),
    );
    let (printed, _) = workspace.expect(0, "checkpoint verify first@best");
    assert!(printed.contains("step-00000012"), "{printed}");
}

#[test]
fn samples_are_what_generate_writes_on_every_layout_and_change_no_number() {
    let workspace = Workspace::new();
    let flags = "--lr 0.02 --set checkpoint.keep_every=5";
    workspace.train(&format!("--out plain {flags}"));

    let sampled = format!("{flags} --sample line --sample the --set eval.sample_tokens=10");
    let said = workspace.train(&format!("--out one {sampled}"));
    assert_eq!(said.matches("sample: \"line\" -> ").count(), 3, "{said}");
    for (stop, layout) in [
        (5, "--pp 2 --tp 2 --sequence-parallel"),
        (10, "--dp 2 --zero 3 --cp 2"),
        (12, "--pp 2 --dp 2"),
    ] {
        workspace.train(&format!(
            "--out moved {sampled} {layout} --stop-after {stop}"
        ));
    }

    let mut metrics = workspace.metrics("one");
    let moved = workspace.metrics("moved");
    for step in [5, 10, 12] {
        let samples = metrics[step - 1]
            .as_object_mut()
            .unwrap()
            .remove("samples")
            .unwrap();
        let generate = format!("generate one@{step} --prompt the --max-tokens 10 --temperature 0");
        assert_eq!(samples[1]["completion"], workspace.expect(0, &generate).0);
        assert_eq!(samples, moved[step - 1]["samples"]);
    }
    assert_eq!(metrics, workspace.metrics("plain"));
}

#[test]
fn lengths_validation_data_and_steps_that_make_no_sense_are_refused() {
    let workspace = workspace_with_other_text();
    workspace.write("empty.txt", "");
    workspace.write("both.toml", "[run]\nsteps = 5\nepochs = 2");
    for (flags, expected) in [
        ("--steps 5 --epochs 1", "cannot be used with"),
        ("--tokens 5 --epochs 1", "cannot be used with"),
        ("both.toml --batch 2", "both as run.steps and as run.epochs"),
        ("--epochs 0", "give a positive number"),
        ("--epochs 1e30", "fewer --epochs"),
        ("--tokens 1.5", "such as 2500000"),
        (
            "--epochs 1 --set optim.decay_steps=5",
            "1 to 4, the run's steps",
        ),
        ("--keep-best", "add --val-data"),
        ("--patience 0 --val-data other.txt", "at least 1"),
        (
            "--val-data other.txt --set data.validation=0.1",
            "remove one",
        ),
        ("--val-data empty.txt", "the validation data"),
        ("--sample a --set eval.sample_chat=true", "no chat template"),
    ] {
        workspace.assert_refused(&format!("{PLAIN} --out refused {flags}"), expected);
    }
    assert!(!workspace.path("refused").exists());

    workspace.expect(0, &format!("{RUN} --out runs/a --save-every 5"));
    workspace.assert_refused("checkpoint verify runs/a@7", "such as 5, 10, 12");
    workspace.assert_refused("checkpoint verify runs/a@best", "--keep-best");
    workspace.assert_refused(
        "checkpoint verify runs/b@best",
        "neither a path that exists",
    );
    // A run may have such a name itself.
    workspace.expect(0, &format!("{PLAIN} --out runs/a@5 --steps 2"));
    assert!(
        workspace
            .expect(0, "checkpoint verify runs/a@5")
            .0
            .contains("step-00000002")
    );
}
