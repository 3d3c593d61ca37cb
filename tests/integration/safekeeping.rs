//! A run keeps its settings, its record and a good checkpoint, whatever is done to it.

use std::fs;
use std::process::Stdio;

use crate::command::{RUN, Workspace};
use crate::common::fixture;
use crate::published::{EVAL, publish};
use crate::release::copy_folder;

fn steps_in(workspace: &Workspace, run: &str) -> Vec<u64> {
    let names = workspace.list(&format!("{run}/checkpoints"));
    names
        .iter()
        .filter_map(|name| name.strip_prefix("step-")?.parse().ok())
        .collect()
}

#[test]
fn a_resume_keeps_the_retention_settings_unless_told_otherwise() {
    let workspace = Workspace::new();
    workspace.train("--out run --save-every 1 --set checkpoint.keep=1 --set checkpoint.keep_every=4 --stop-after 5");
    workspace.train("--out run --stop-after 10");
    assert_eq!(steps_in(&workspace, "run"), [4, 8, 10]);
    // Stating a default is being told otherwise.
    workspace.train("--out run --set checkpoint.keep_every=0");
    assert_eq!(steps_in(&workspace, "run"), [12]);
}

#[test]
fn a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint() {
    let workspace = Workspace::new();
    for (model, keep, every, steps) in [
        ("model.json", 3, 2, 40),
        ("model.json", 1, 1, 8),
        ("model.json", 1, 4, 5),
        ("llama-tiny", 3, 2, 40),
        ("llama-tiny", 1, 1, 40),
    ] {
        let run = format!("{model}-{keep}-{every}");
        let command = format!(
            "train --model {model} --data text.txt --out {run} --batch 2 --seq-len 16 --steps {steps} \
             --set checkpoint.keep={keep} --save-every {every}"
        );
        workspace.expect(0, &format!("{command} --stop-after 4"));
        let good = workspace.tensors(&run, 4);

        // After the first time, the run goes on from a diverged checkpoint.
        for flags in ["", "", "--set run.steps=60"] {
            let stderr = workspace
                .expect(1, &format!("{command} --lr 1e6 --allow-change {flags}"))
                .1;
            assert!(
                stderr.contains("last good checkpoint is that of step 4"),
                "{stderr}"
            );
            assert!(workspace.tensors(&run, 4) == good);
        }
        workspace.expect(
            0,
            &format!("{command} --resume-from {run}/checkpoints/step-00000004 --stop-after 5"),
        );
    }
}

#[test]
fn a_moved_or_copied_run_goes_on_where_its_file_is() {
    let workspace = Workspace::new();
    workspace.train("--out whole");
    workspace.write("first/text.txt", workspace.read("text.txt"));
    workspace.expect(
        0,
        &format!(
            "{} --out first --stop-after 3",
            RUN.replace("text.txt", "first/text.txt")
        ),
    );

    copy_folder(&workspace.path("first"), &workspace, "copy");
    workspace.expect(0, "train copy/config.toml");
    assert_eq!(steps_in(&workspace, "first"), [3]);

    // An `out` that was edited is no move.
    let original = workspace.read("first/config.toml");
    workspace.write(
        "first/config.toml",
        original.replace("/first\"", "/edited\""),
    );
    workspace.expect(0, "train first/config.toml --stop-after 1");
    assert_eq!(steps_in(&workspace, "edited"), [1]);
    workspace.write("first/config.toml", original);

    fs::rename(workspace.path("first"), workspace.path("moved")).unwrap();
    fs::remove_dir_all(workspace.path("moved/logs")).unwrap();
    workspace.expect(0, "train moved/config.toml");
    assert!(!workspace.path("first").exists());
    for run in ["copy", "moved"] {
        assert_eq!(workspace.metrics(run), workspace.metrics("whole"));
    }
}

#[test]
fn starting_again_keeps_the_old_record_aside() {
    let workspace = Workspace::new();
    workspace.train("--out run");
    let record = workspace.read("run/metrics.jsonl");
    fs::remove_dir_all(workspace.path("run/checkpoints")).unwrap();
    assert!(
        workspace
            .train("--out run --stop-after 1")
            .contains("metrics.1.jsonl")
    );
    assert_eq!(workspace.read("run/metrics.1.jsonl"), record);
}

#[test]
fn a_jump_in_the_rate_is_announced_and_stopping_early_counts_to_the_runs_end() {
    let workspace = Workspace::new();
    let flags = "--out run --set optim.schedule=wsd";
    assert!(
        workspace
            .train(&format!("{flags} --stop-after 1"))
            .contains("step 1/12")
    );
    assert!(!workspace.train(flags).contains("jumps"));
    let stderr = workspace.train(&format!("{flags} --set run.steps=20 --allow-change"));
    let before_first_step = stderr.split("step 13/20").next().unwrap();
    assert!(
        before_first_step.contains("jumps from 1.000e-4 at step 12 to 1.000e-3"),
        "{stderr}"
    );
}

#[test]
fn a_context_is_extended_with_a_new_rope_theta() {
    let workspace = Workspace::new();
    let command = "train --model llama-tiny --set model.num_hidden_layers=1 --data text.txt --batch 1 --steps 4";
    workspace.expect(
        0,
        &format!("{command} --out short --seq-len 16 --stop-after 2"),
    );
    let longer = format!(
        "{command} --out long --seq-len 32 --resume-from short --set model.rope_theta=500000.0"
    );
    workspace.assert_refused(&longer, "rope_theta was 10000.0 and is 500000.0");
    workspace.expect(0, &format!("{longer} --allow-change"));
    workspace.expect(0, "checkpoint export long --to exported");
    assert!(workspace.read("exported/config.json").contains("500000.0"));
}

#[test]
fn a_rotary_override_counts_in_either_spelling() {
    let workspace = Workspace::new();
    let eval = |model: &str, setting: &str| {
        let model = fixture(model);
        let command =
            "--data text.txt --tokenizer bytes --set model.vocab_size=256 --seq-len 32 --json";
        format!("eval {} {command} {setting}", model.display())
    };
    // All these fixtures have `rope_parameters`, and the last setting of each case spells the change out there.
    for (model, older, newer) in [
        ("llama", "rope_theta=50", "rope_parameters={rope_theta=50}"),
        (
            "llama-scaled",
            "rope_scaling={rope_type='linear',factor=2}",
            "rope_parameters={rope_type='linear',factor=2,rope_theta=30}",
        ),
        (
            "gemma3",
            "rope_local_base_freq=3",
            "rope_parameters={full_attention={rope_type='linear',factor=2,rope_theta=100},sliding_attention={rope_theta=3}}",
        ),
    ] {
        let loss = |setting: &str| workspace.expect(0, &eval(model, setting)).0;
        let overridden = loss(&format!("--set model.{older}"));
        assert_ne!(overridden, loss(""), "{model}");
        assert_eq!(overridden, loss(&format!("--set model.{newer}")), "{model}");
    }

    workspace.write(
        "scaled.json",
        r#"{"model_type": "llama", "rope_scaling": {"rope_type": "linear", "factor": 2}}"#,
    );
    workspace.assert_refused(
        "plan --model scaled.json --ranks 8 --memory 80GiB --set model.rope_parameters.rope_theta=50",
        "would have no effect",
    );
}

#[test]
fn eval_does_not_pass_off_a_meaningless_loss() {
    let workspace = publish("llama", |_, tensors| {
        // These bytes are a NaN.
        tensors.get_mut("model.norm.weight").unwrap().1.fill(0xff);
    });
    let (stdout, stderr) = workspace.expect(1, EVAL);
    assert!(
        stdout.is_empty() && stderr.contains("not finite"),
        "{stderr}"
    );

    let [own, other] =
        ["text/byte-level", "text/metaspace"].map(|name| fixture(name).display().to_string());
    workspace.expect(
        0,
        &format!(
            "checkpoint import model.json --set model.vocab_size=400 --tokenizer {own} --to own"
        ),
    );
    for (tokenizer, warns) in [(own, false), (other, true)] {
        let stderr = workspace
            .expect(
                0,
                &format!("eval own --data text.txt --seq-len 16 --tokenizer {tokenizer}"),
            )
            .1;
        assert_eq!(stderr.contains("another tokenizer"), warns, "{stderr}");
    }
}

/// The release read this run's CSV file as plain text.
#[test]
fn a_stored_run_resumes_with_the_reading_that_it_began_with() {
    let workspace = Workspace::new();
    copy_folder(&fixture("release-1/csv-run"), &workspace, ".");
    let command = "train --data table.csv --out run --steps 4 --batch 2 --seq-len 16";
    for stop_after in [3, 4] {
        let stderr = workspace
            .expect(0, &format!("{command} --stop-after {stop_after}"))
            .1;
        assert!(stderr.contains("1 file of plain text"), "{stderr}");
    }
    let stderr = workspace
        .expect(
            0,
            "train --model run --data table.csv --out new --steps 1 --seq-len 16",
        )
        .1;
    assert!(stderr.contains("1 file of CSV"), "{stderr}");
}

/// A run that is killed when the test ends.
#[cfg(unix)]
struct Live(std::process::Child);

#[cfg(unix)]
impl Live {
    fn start(mut command: std::process::Command, is_ready: impl Fn() -> bool) -> Self {
        let mut live = Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        live.wait_until(is_ready);
        live
    }

    fn wait_until(&mut self, holds: impl Fn() -> bool) {
        while !holds() {
            assert_eq!(self.0.try_wait().unwrap(), None);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    fn signal(&self, name: &str) {
        let kill = std::process::Command::new("kill")
            .args(["-s", name, &self.0.id().to_string()])
            .status();
        assert!(kill.unwrap().success());
    }
}

#[cfg(unix)]
impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(unix)]
const ENDLESS: &str =
    "train --model model.json --data text.txt --out run --batch 1 --seq-len 16 --steps 100000000";

#[cfg(unix)]
#[test]
fn a_live_runs_checkpoint_is_read_whole() {
    let workspace = Workspace::new();
    let command = workspace.command(&format!("{ENDLESS} --save-every 1 --set checkpoint.keep=1"));
    let has_saved =
        || workspace.path("run/checkpoints").exists() && !steps_in(&workspace, "run").is_empty();
    let _live = Live::start(command, has_saved);
    for _ in 0..8 {
        workspace.expect(0, "eval run --data text.txt");
        workspace.expect(0, "checkpoint export run --to exported --overwrite");
        workspace.expect(0, "checkpoint verify run");
    }
}

#[cfg(unix)]
#[test]
fn a_hang_up_saves_and_stops_a_run_unless_it_is_ignored() {
    let workspace = Workspace::new();
    let steps = || {
        fs::read_to_string(workspace.path("run/metrics.jsonl"))
            .unwrap_or_default()
            .lines()
            .count()
    };
    let under_env = |option: &str| {
        workspace.program(
            "env",
            &format!("{option} {} {ENDLESS}", env!("CARGO_BIN_EXE_ashloom")),
        )
    };

    let mut live = Live::start(under_env("--default-signal=HUP"), || steps() > 0);
    live.signal("HUP");
    assert_eq!(live.0.wait().unwrap().code(), Some(75));
    let saved = steps();
    assert_eq!(steps_in(&workspace, "run"), [saved as u64]);

    let mut live = Live::start(under_env("--ignore-signal=HUP"), || steps() > saved);
    live.signal("HUP");
    let at_signal = steps();
    live.wait_until(|| steps() > at_signal + 5);
}

#[cfg(unix)]
#[test]
fn a_signal_ends_tokenizing() {
    use std::io::Write;

    let workspace = Workspace::new();
    let mut command = workspace.command(&ENDLESS.replace("text.txt", "/dev/stdin"));
    command.stdin(Stdio::piped());
    let mut live = Live::start(command, || true);
    let mut input = live.0.stdin.take().unwrap();

    // More than a pipe holds, so the run is reading by the time that this returns.
    input
        .write_all("the loom ".repeat(50_000).as_bytes())
        .unwrap();
    live.signal("TERM");
    // The text never ends, so only the signal can close the pipe.
    while input.write_all("the loom ".repeat(1000).as_bytes()).is_ok() {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert_eq!(live.0.wait().unwrap().code(), Some(75));
    assert!(!workspace.path("run").exists());
}
