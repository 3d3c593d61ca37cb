//! Runs the `ashloom` command in a scratch folder.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use ashloom::store::{Budget, Checkpoint, Location, Region, TensorRecord};
use ashloom::train::ModelSource;
use ashloom::train::testing::Tensors;
use serde_json::Value;

use crate::common::*;

/// A short run of `model.json` on `text.txt`, which has 37 samples of this length after the hold-out.
pub const RUN: &str = "train --model model.json --data text.txt --steps 12 --batch 12 --seq-len 16 --set data.validation=0.2 \
                       --set optim.warmup=6 --set eval.every=5 --set eval.batches=1";

/// A scratch folder, and the environment that commands get in it.
pub struct Workspace(tempfile::TempDir, pub Vec<(&'static str, String)>);

impl Workspace {
    /// Holds `text.txt`, and `model.json`: a tied GPT-2 over bytes, with dropout.
    pub fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap(), Vec::new());
        let model = gpt(2, |config| {
            (
                config.vocab_size,
                config.resid_pdrop,
                config.attn_pdrop,
                config.initializer_range,
            ) = (256, 0.1, 0.1, 0.05)
        });
        workspace.write(
            "model.json",
            ModelSource::fresh(&model).unwrap().config().to_string(),
        );
        workspace.write(
            "text.txt",
            &(0..30)
                .map(|n| format!("line {n:02}: the café is {:3}\n", n * n))
                .collect::<String>()[..750],
        );
        workspace
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Arguments are split at white space.
    pub fn command(&self, arguments: &str) -> Command {
        // Tests that were carried to another machine are told where the command is.
        let ashloom =
            std::env::var("ASHLOOM_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_ashloom").into());
        self.program(&ashloom, arguments)
    }

    pub fn program(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        // No test may reach the real hub, or the user's own caches.
        command
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HUB_CACHE", self.path(".hub"))
            .env("ASHLOOM_CACHE", self.path(".cache"));
        // As on a server, where a graphics driver finds no display.
        command
            .env_remove("XDG_RUNTIME_DIR")
            .env_remove("WAYLAND_DISPLAY");
        command
            .current_dir(self.0.path())
            .args(arguments.split_whitespace())
            .envs(self.1.clone());
        command
    }

    /// Standard output and standard error of a command that must end with `status`.
    #[track_caller]
    pub fn expect(&self, status: i32, arguments: &str) -> (String, String) {
        let Output {
            status: got,
            stdout,
            stderr,
        } = self.command(arguments).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(
            got.code() == Some(status)
                && !stderr.contains("panicked")
                && !stderr.contains("XDG_RUNTIME_DIR"),
            "`{arguments}` ended with {got}: {stderr}"
        );
        (stdout, stderr)
    }

    /// Standard output of a command that reads `input`, and must succeed.
    #[track_caller]
    pub fn pipe(&self, input: &str, arguments: &str) -> String {
        self.write("standard-input", input);
        let input = fs::File::open(self.path("standard-input")).unwrap();
        let output = self.command(arguments).stdin(input).output().unwrap();
        assert!(
            output.status.success(),
            "`{arguments}` said: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// The standard error of [`RUN`] with more flags, which must succeed.
    #[track_caller]
    pub fn train(&self, flags: &str) -> String {
        self.expect(0, &format!("{RUN} {flags}")).1
    }

    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, expected: &str) {
        let (stdout, stderr) = self.expect(2, arguments);
        assert!(
            stdout.is_empty() && stderr.matches("error:").count() == 1 && stderr.contains(expected),
            "`{arguments}` said: {stderr}"
        );
    }

    /// The lines of `metrics.jsonl`, without their speeds.
    pub fn metrics(&self, run: &str) -> Vec<Value> {
        let without_speed = |line| {
            let mut line: Value = serde_json::from_str(line).unwrap();
            for speed in ["tokens_per_second", "model_flops_per_second"] {
                assert!(
                    line.as_object_mut()
                        .unwrap()
                        .remove(speed)
                        .unwrap()
                        .as_f64()
                        .unwrap()
                        > 0.0
                );
            }
            line
        };
        self.read(&format!("{run}/metrics.jsonl"))
            .lines()
            .map(without_speed)
            .collect()
    }

    /// Checks that two runs logged the same numbers, up to rounding.
    #[track_caller]
    pub fn assert_same_metrics(&self, run: &str, reference: &str) {
        let [got, expected] = [run, reference].map(|run| self.metrics(run));
        assert_eq!(got.len(), expected.len());
        for (got, expected) in got.iter().zip(&expected) {
            for (key, value) in expected.as_object().unwrap() {
                let what = format!("{key} at step {}", got["step"]);
                assert_close(
                    got[key].as_f64().unwrap(),
                    value.as_f64().unwrap(),
                    1e-5,
                    what,
                );
            }
        }
    }

    /// Replaces `model.json` by a model with 4 experts.
    pub fn with_experts(self) -> Self {
        let model = moe(2, |config| {
            (config.vocab_size, config.initializer_range) = (256, 0.05)
        });
        self.write(
            "model.json",
            ModelSource::fresh(&model).unwrap().config().to_string(),
        );
        self
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(self.path(folder))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// All tensors of a run's checkpoint.
    pub fn tensors(&self, run: &str, step: u64) -> Tensors {
        tensors_at(self.path(&format!("{run}/checkpoints/step-{step:08}")))
    }
}

pub fn tensors_at(checkpoint: impl Into<Location>) -> Tensors {
    let mut checkpoint = Checkpoint::open(checkpoint, Budget::default()).unwrap();
    let records = checkpoint.manifest().tensors.clone();
    let read = |(name, record): (String, TensorRecord)| {
        let mut values = vec![0.0; record.shape.iter().product()];
        checkpoint
            .read(&name, &Region::whole(&record.shape), &mut values)
            .unwrap();
        (name, values)
    };
    records.into_iter().map(read).collect()
}

#[test]
fn a_run_leaves_the_documented_folder() {
    let workspace = Workspace::new();
    let (stdout, stderr) = workspace.expect(0, &format!("{RUN} --out run --dp 2 --save-every 2"));
    assert!(
        stdout.starts_with("step 12  loss ") && stdout.lines().count() == 1,
        "{stdout}"
    );
    assert!(
        stderr.contains("step 12/12  loss ")
            && stderr.contains("tokens/s")
            && !stderr.contains(['\r', '\x1b']),
        "{stderr}"
    );
    assert_eq!(
        workspace.list("run"),
        [
            ".lock",
            "checkpoints",
            "config.toml",
            "logs",
            "metrics.jsonl",
            "tensorboard"
        ]
    );
    assert!(stderr.contains("    loss  step 1 "), "{stderr}");
    // Two blocks of four square matrices, an MLP and attention over 16 positions; and the head.
    let first: Value =
        serde_json::from_str(workspace.read("run/metrics.jsonl").lines().next().unwrap()).unwrap();
    let per_token = first["model_flops_per_second"].as_f64().unwrap()
        / first["tokens_per_second"].as_f64().unwrap();
    assert_close(
        per_token,
        6.0 * (2.0 * 16.0 * (4.0 * 16.0 + 2.0 * 22.0 + 16.0) + 16.0 * 256.0),
        1e-9,
        "operations",
    );
    assert_eq!(workspace.list("run/logs"), ["workerlog.0", "workerlog.1"]);
    assert_eq!(
        workspace.list("run/checkpoints"),
        ["step-00000008", "step-00000010", "step-00000012"]
    );

    let metrics = workspace.metrics("run");
    for (step, line) in (1..).zip(&metrics) {
        assert_eq!(
            (line["step"].as_u64(), line["tokens"].as_u64()),
            (Some(step), Some(step * 12 * 16))
        );
        assert_eq!(line["val_loss"].is_f64(), [5, 10, 12].contains(&step));
    }
    assert_eq!([&metrics[5]["lr"], &metrics[11]["lr"]], [1e-3, 1e-4]);
    assert!(
        metrics[11]["loss"].as_f64() < metrics[0]["loss"].as_f64()
            && metrics[0]["grad_norm"].is_f64()
    );

    // The resolved configuration gives the same run again, and a finished run is left alone.
    workspace.expect(0, "train run/config.toml --out again");
    assert_eq!(workspace.metrics("again"), metrics);
    assert!(workspace.train("--out run").contains("already at step 12"));
    assert_eq!(workspace.metrics("run"), metrics);
}

#[test]
fn eval_scores_every_whole_sample_under_any_layout() {
    let workspace = Workspace::new();
    workspace.train("--out run");
    workspace.write(
        "held-out.txt",
        &workspace.read("text.txt").as_bytes()[600..],
    );
    for layout in ["", "--tp 2 --pp 2", "--dp 5 --zero 3", "--batch 1"] {
        let (stdout, _) = workspace.expect(
            0,
            &format!("eval run --data held-out.txt --seq-len 16 --json {layout}"),
        );
        let scores: Value = serde_json::from_str(&stdout).unwrap();
        let loss = scores["loss"].as_f64().unwrap();
        assert_close(
            loss,
            workspace.metrics("run")[11]["val_loss"].as_f64().unwrap(),
            1e-6,
            layout,
        );
        assert_eq!(
            (scores["tokens"].as_u64(), scores["perplexity"].as_f64()),
            (Some(149 / 16 * 16), Some(loss.exp()))
        );
    }
}

#[test]
fn generate_prints_what_the_model_learned_and_nothing_else() {
    let workspace = Workspace::new();
    workspace.write("loop.txt", "abcdé ".repeat(200));
    workspace.expect(0, "train --model model.json --data loop.txt --out run --steps 60 --seq-len 16 --lr 2e-2 --tp 2");
    // Far beyond the sequence length of training.
    let (text, _) = workspace.expect(
        0,
        "generate run --prompt abc --max-tokens 70 --temperature 0",
    );
    assert_eq!(text, "dé abc".repeat(10));
    let sample = |seed: u64| {
        workspace
            .expect(
                0,
                &format!("generate run --max-tokens 40 --temperature 3 --seed {seed}"),
            )
            .0
    };
    assert!(sample(1) == sample(1) && sample(1) != sample(2));
}

#[test]
fn a_token_file_trains_as_its_text_does() {
    let workspace = Workspace::new();
    workspace.write(
        "tokens.bin",
        workspace
            .read("text.txt")
            .bytes()
            .flat_map(|byte| u16::from(byte).to_le_bytes())
            .collect::<Vec<_>>(),
    );
    workspace.train("--out text");
    workspace.expect(
        0,
        &format!("{} --out tokens", RUN.replace("text.txt", "tokens.bin")),
    );
    assert_eq!(workspace.metrics("tokens"), workspace.metrics("text"));
}

#[test]
fn a_tokenizer_file_travels_with_the_checkpoint() {
    let workspace = Workspace::new();
    let tokenizer = serde_json::json!({
        "model": {"type": "WordLevel", "vocab": {"?": 0, "one": 1, "two": 2, "three": 3}, "unk_token": "?"},
        "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0},
    });
    workspace.write("words.json", tokenizer.to_string());
    workspace.write("count.txt", "one two three ".repeat(100));
    workspace.expect(
        0,
        "train --model model.json --tokenizer words.json --data count.txt --out run --steps 150 --seq-len 8 --lr 5e-3",
    );
    fs::remove_file(workspace.path("words.json")).unwrap();
    assert_eq!(
        workspace
            .expect(
                0,
                "generate run --prompt two --max-tokens 3 --temperature 0"
            )
            .0,
        " three one two"
    );
}

#[test]
fn a_trace_shows_compute_communication_and_waiting_for_each_rank() {
    let workspace = Workspace::new();
    workspace
        .train("--out run --tp 2 --pp 2 --schedule zero-bubble --trace trace.json --stop-after 1");
    let events: Vec<Value> = serde_json::from_str(&workspace.read("trace.json")).unwrap();
    for rank in 0..4 {
        let count = |key: &str, value: &str| {
            events
                .iter()
                .filter(|event| event["tid"] == rank && event[key] == value)
                .count()
        };
        // Four micro-batches, each in three pieces of work.
        assert_eq!(
            (count("ph", "B"), count("ph", "E"), count("cat", "compute")),
            (12, 12, 24)
        );
        assert!(count("cat", "communication") > 0 && count("cat", "waiting") > 0);
    }
}

#[test]
fn every_command_is_in_the_book_and_the_completions_and_has_an_example() {
    let workspace = Workspace::new();
    let page = concat!(
        include_str!("../../book/src/commands.md"),
        include_str!("../../book/src/configuration.md")
    );
    let completions = workspace.expect(0, "completions bash").0;
    let commands = [
        "train",
        "eval",
        "generate",
        "prepare",
        "plan",
        "doctor",
        "completions",
        "chat",
        "report",
        "data show",
        "tokenizer train",
        "checkpoint average",
        "checkpoint diff",
        "checkpoint export",
        "checkpoint reshard",
        "checkpoint inspect",
    ];
    for command in commands {
        let help = workspace.expect(0, &format!("{command} --help")).0;
        assert!(
            workspace
                .expect(0, &format!("help {}", command.split(' ').next().unwrap()))
                .0
                .contains("Example"),
            "{command}"
        );
        for flag in help
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .filter(|word| word.starts_with("--"))
        {
            assert!(
                page.contains(flag) && completions.contains(flag),
                "{flag} of {command}"
            );
        }
    }
    assert_eq!(
        workspace.expect(0, "--version").0,
        format!("ashloom {}\n", env!("CARGO_PKG_VERSION"))
    );
}
