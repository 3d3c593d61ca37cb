//! No command changes a byte that Ashloom did not write, or one of its own inputs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ashloom::Key;

use crate::command::{RUN, Workspace};
use crate::common::fixture;
use crate::release::copy_folder;

type Contents = BTreeMap<PathBuf, Vec<u8>>;

/// The bytes of every file under `path`, links not followed.
fn contents_of(path: &Path) -> Contents {
    let Ok(entry) = path.symlink_metadata() else {
        return Contents::new();
    };
    if entry.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        entries
            .flat_map(|entry| contents_of(&entry.unwrap().path()))
            .collect()
    } else if entry.is_file() {
        Contents::from([(path.to_owned(), fs::read(path).unwrap())])
    } else {
        Contents::new()
    }
}

#[test]
fn overwrite_replaces_only_the_earlier_output() {
    let workspace = Workspace::new();
    workspace.train("--out run --stop-after 1");
    for command in ["export run", "import run", "reshard run --dp 2"] {
        let folder = &command[..6];
        workspace.expect(0, &format!("checkpoint {command} --to {folder}"));
        let first = workspace.list(folder);
        workspace.write(&format!("{folder}/ema.safetensors"), "mine");
        // Each kind of output replaces each other kind.
        for other in [
            "export run --max-shard-size 8KiB",
            "reshard run --tp 2",
            command,
        ] {
            workspace.expect(0, &format!("checkpoint {other} --to {folder} --overwrite"));
        }
        let mut last = workspace.list(folder);
        last.retain(|name| name != "ema.safetensors");
        assert_eq!(last, first);
        assert_eq!(workspace.read(&format!("{folder}/ema.safetensors")), "mine");
    }

    workspace.write("export/manifest.json", "{}");
    workspace.expect(0, "checkpoint export run --to export --overwrite");
    workspace.expect(0, "checkpoint verify export");
    workspace.assert_refused(
        "checkpoint import run --to export --overwrite",
        "manifest.json is in the way",
    );
    workspace.write(
        "export/config.json",
        workspace.read("export/config.json") + "\n",
    );
    workspace.assert_refused(
        "checkpoint export run --to export --overwrite",
        "config.json is in the way",
    );
}

#[test]
fn the_first_releases_outputs_are_replaced_and_a_killed_conversion_is_repeated() {
    let workspace = Workspace::new();
    copy_folder(&fixture("release-1/export"), &workspace, "old");
    workspace.expect(0, "checkpoint import model.json --to old --overwrite");
    assert!(
        !workspace.path("old/config.json").exists()
            && !workspace.path("old/tokenizer.json").exists()
    );

    workspace.write(
        "killed/.ashloom-replacing",
        r#"["model-00001-of-00001.safetensors"]"#,
    );
    workspace.write(
        "killed/model-00001-of-00001.safetensors",
        "moved in before the index",
    );
    workspace.expect(0, "checkpoint export model.json --to killed --overwrite");
    assert!(!workspace.path("killed/.ashloom-replacing").exists());
}

#[test]
fn outputs_that_would_harm_an_input_or_a_run_are_refused() {
    let workspace = Workspace::new();
    workspace.train("--out run --stop-after 2 --save-every 1 --trace trace.json");
    workspace.expect(0, "checkpoint export run --to hf");
    workspace.expect(0, "prepare text.txt --tokenizer bytes --out tokens");
    workspace.write("theirs/logs/a.log", "mine");
    workspace.write("theirs/config.toml", "mine");
    workspace.write("logged/logs/a.log", "mine");
    workspace.write("logged/metrics.jsonl", "{\"step\":1}\n");
    workspace.write("weights.bin", "mine");
    let before = contents_of(&workspace.path(""));

    let checkpoint = "run/checkpoints/step-00000001";
    let reading = |data: &str| RUN.replace("text.txt", data);
    for (arguments, expected) in [
        (
            format!("{RUN} --out theirs"),
            "config.toml would be replaced",
        ),
        (
            format!("{RUN} --out logged"),
            "metrics.jsonl would be replaced",
        ),
        (format!("{RUN} --out {checkpoint}/new"), "lies in"),
        (format!("{RUN} --out new --trace text.txt"), "is an input"),
        (
            format!("{RUN} --out new --trace hf/../model.json"),
            "is an input",
        ),
        (
            format!("{RUN} --out new --trace weights.bin"),
            "did not write it",
        ),
        (
            format!("{RUN} --out new --trace new/config.toml"),
            "belongs to the run",
        ),
        (
            format!("{} --out new --trace trace.json", reading("trace.json")),
            "is an input",
        ),
        (
            format!("{} --out run", reading("run/logs")),
            "cannot be that run's data",
        ),
        (
            "checkpoint export hf/config.json --to hf --overwrite".into(),
            "is an input",
        ),
        (
            "checkpoint export run --tokenizer hf --to hf --overwrite".into(),
            "is an input",
        ),
        (
            format!("checkpoint export hf --to {checkpoint} --overwrite"),
            "its run may need",
        ),
        (
            format!("checkpoint export run --to {checkpoint}/hf"),
            "its run may need",
        ),
        (
            "checkpoint reshard run --to run/checkpoints/step-00000009".into(),
            "its run may need",
        ),
        (
            "checkpoint import run --to run --overwrite".into(),
            "belongs to a run",
        ),
        (
            "checkpoint import run --to run/checkpoints --overwrite".into(),
            "belongs to a run",
        ),
        (
            "prepare text.txt --tokenizer bytes --out weights --overwrite".into(),
            "did not write it",
        ),
        (
            format!("prepare text.txt --tokenizer bytes --out {checkpoint}/a"),
            "its run may need",
        ),
    ] {
        workspace.assert_refused(&arguments, expected);
    }
    assert!(contents_of(&workspace.path("")) == before);
}

#[cfg(unix)]
#[test]
fn checkpoints_behind_a_link_are_safe_too() {
    let workspace = Workspace::new();
    workspace.train("--out run --stop-after 1");
    fs::rename(workspace.path("run/checkpoints"), workspace.path("scratch")).unwrap();
    std::os::unix::fs::symlink("../scratch", workspace.path("run/checkpoints")).unwrap();
    for folder in ["run/checkpoints", "scratch"] {
        let command =
            format!("checkpoint import model.json --to {folder}/step-00000001 --overwrite");
        workspace.assert_refused(&command, "its run may need");
    }
}

#[cfg(unix)]
#[test]
fn a_second_conversion_into_one_folder_is_told_of_the_first() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("out")).unwrap();
    let first = fs::File::open(workspace.path("out")).unwrap();
    first.lock().unwrap();
    workspace.assert_refused(
        "checkpoint export model.json --to out",
        "another command is writing",
    );
}

#[test]
fn a_run_is_not_trained_on_its_own_files() {
    let workspace = Workspace::new();
    workspace.train("--out apart");
    for (data, out) in [("beside", "beside/run"), ("within", "within")] {
        workspace.write(&format!("{data}/text.txt"), workspace.read("text.txt"));
        let command = format!(
            "{} --out {out} --trace {data}/trace.json",
            RUN.replace("text.txt", data)
        );
        workspace.expect(0, &format!("{command} --stop-after 3"));
        workspace.expect(0, &format!("checkpoint export {out} --to {data}/exported"));
        workspace.expect(0, &command);
        assert_eq!(workspace.metrics(out), workspace.metrics("apart"));
    }
}

/// The folders that commands are drawn over. `link` leads to `a`.
const FOLDERS: [&str; 9] = [
    "a",
    "b",
    "link",
    "a/../b",
    "a/sub",
    "run",
    "run/checkpoints",
    "run/checkpoints/step-00000001",
    ".",
];
/// The names that some output has or once had, and some others.
const NAMES: [&str; 15] = [
    "config.json",
    "config.toml",
    "ema.safetensors",
    "generation_config.json",
    "logs/notes.txt",
    "manifest.json",
    "metrics.jsonl",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-00001-of-00001.safetensors",
    "notes.txt",
    "tokenizer.json",
    "tokens.bin",
    "tokens.idx",
    "trace.json",
];

/// Draws from a seed.
struct Dice(Key);

impl Dice {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        self.0 = self.0.at(1);
        choices[self.0.bits() as usize % choices.len()]
    }

    fn file(&mut self) -> String {
        format!("{}/{}", self.pick(&FOLDERS), self.pick(&NAMES))
    }

    /// A command, and the path that it reads.
    fn command(&mut self, number: usize) -> (String, String) {
        let folder = self.pick(&FOLDERS);
        let model = self.pick(&["model.json", "run", "a", "link", "b", "a/config.json"]);
        let data = self.pick(&["text.txt", "text.txt", "a/notes.txt", "b/tokens.bin"]);
        let train = format!(
            "train --model model.json --data {data} --batch 1 --seq-len 16 --steps {} --allow-change",
            number + 2
        );
        match self.pick(&["export", "import", "reshard", "train", "trace", "prepare"]) {
            "train" => (
                format!("{train} --out {folder} --save-every 1 --set checkpoint.keep=1"),
                data.into(),
            ),
            "trace" => (
                format!("{train} --out {folder} --trace {}", self.file()),
                data.into(),
            ),
            "prepare" => (
                format!("prepare {data} --tokenizer bytes --out {folder}/tokens --overwrite"),
                data.into(),
            ),
            convert => (
                format!("checkpoint {convert} {model} --to {folder} --overwrite"),
                model.into(),
            ),
        }
    }
}

#[cfg(unix)]
#[test]
fn no_drawn_command_changes_a_foreign_byte_or_an_input() {
    let mut successes = 0;
    for seed in 0..8 {
        let mut dice = Dice(Key::new(seed));
        let workspace = Workspace::new();
        let mut foreign = contents_of(&workspace.path(""));
        workspace.train("--out run --stop-after 1");
        workspace.expect(0, "checkpoint export run --to a");
        std::os::unix::fs::symlink("a", workspace.path("link")).unwrap();

        for number in 0..25 {
            // A foreign file goes only where no file is, as when someone saves their own work there.
            let file = dice.file();
            if number % 2 == 0 && !workspace.path(&file).exists() {
                workspace.write(&file, format!("foreign file {number}\n").repeat(4));
                foreign.extend(contents_of(&workspace.path(&file).canonicalize().unwrap()));
            }

            let (command, input) = dice.command(number);
            let mut unchanged = foreign.clone();
            unchanged.extend(contents_of(
                &workspace.path(&input).canonicalize().unwrap_or_default(),
            ));
            let output = workspace.command(&command).output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(
                matches!(output.status.code(), Some(0 | 2)),
                "seed {seed}: `{command}` said: {stderr}"
            );
            successes += usize::from(output.status.success());

            for (path, bytes) in &unchanged {
                assert!(
                    fs::read(path).ok().as_ref() == Some(bytes),
                    "seed {seed}: `{command}` changed {}",
                    path.display()
                );
            }
        }
    }
    assert!(successes > 30, "only {successes} commands wrote anything");
}
