//! What release 6349b87 computed, accepted and stored, from files that its binary wrote. Never regenerate them.
//!
//! `.ci/release` checks the API against the same release.

use std::fs;
use std::path::Path;

use ashloom::train::RunConfig;
use ashloom_core::engine::Cpu;
use serde::Deserialize;
use serde_json::Value;

use crate::command::Workspace;
use crate::common::*;

fn recorded(name: &str) -> String {
    fs::read_to_string(fixture("release-1").join(name)).unwrap()
}

/// A few steps of training on `text/corpus.txt`.
#[derive(Deserialize)]
struct Golden {
    flags: String,
    loss: Vec<f64>,
    grad_norm: Vec<f64>,
}

/// Burn's own sums depend on the instruction set, so each has its own record. A change to the order of any sum changes
/// these bits; renew the records then, in a commit of its own that says why.
#[test]
fn losses_and_gradient_norms_are_the_golden_ones_bit_for_bit() {
    let cpu = Cpu::best();
    let has_own_record = ["AVX-512", "AVX2"].contains(&cpu.name());
    let file = if cpu.name() == "AVX2" {
        "golden-avx2.json"
    } else {
        "golden-avx512.json"
    };
    let workspace = Workspace::new();
    workspace.write("corpus.txt", fs::read(fixture("text/corpus.txt")).unwrap());
    for (run, golden) in serde_json::from_str::<Vec<Golden>>(&recorded(file))
        .unwrap()
        .into_iter()
        .enumerate()
    {
        let Golden {
            flags,
            loss,
            grad_norm,
        } = golden;
        // Processors that multiply bf16 themselves, and other instruction sets, sum in orders that have no record.
        let tolerance = match flags.contains("bf16") {
            true if cpu.has_bf16() || !has_own_record => 2e-2,
            false if !has_own_record => 1e-4,
            _ => 0.0,
        };
        workspace.expect(0, &format!("train --data corpus.txt --out {run} {flags}"));
        let metrics = workspace.metrics(&run.to_string());
        assert_eq!(metrics.len(), loss.len());
        for (step, line) in metrics.iter().enumerate() {
            assert_close(
                line["loss"].as_f64().unwrap(),
                loss[step],
                tolerance,
                &flags,
            );
            assert_close(
                line["grad_norm"].as_f64().unwrap(),
                grad_norm[step],
                tolerance,
                &flags,
            );
        }
    }
}

pub fn copy_folder(from: &Path, workspace: &Workspace, to: &str) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let name = format!("{to}/{}", entry.file_name().display());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), workspace, &name);
        } else {
            workspace.write(&name, fs::read(entry.path()).unwrap());
        }
    }
}

/// The run was stopped at step 4 of 8. `whole.jsonl` holds the metrics of the same run left to finish.
#[test]
fn a_half_finished_run_on_conversations_goes_on_as_it_would_have() {
    for layout in ["", "--dp 1 --tp 2 --zero 0"] {
        let workspace = Workspace::new();
        copy_folder(&fixture("run-v1-chat"), &workspace, ".");
        workspace.expect(0, "checkpoint verify run");
        let (_, log) = workspace.expect(0, &format!("train run.toml --out run {layout}"));
        assert!(log.contains("resuming from"), "{log}");

        let resumed = workspace.metrics("run");
        let whole: Vec<Value> = workspace
            .read("whole.jsonl")
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        assert_eq!(resumed.len(), whole.len());
        for (got, expected) in resumed.iter().zip(&whole) {
            for key in ["step", "loss", "grad_norm", "lr", "tokens", "val_loss"] {
                assert_close(
                    got[key].as_f64().unwrap_or(0.0),
                    expected[key].as_f64().unwrap_or(0.0),
                    1e-5,
                    key,
                );
            }
        }
    }
}

#[test]
fn every_command_still_has_every_flag() {
    let workspace = Workspace::new();
    for line in recorded("flags.txt").lines() {
        let (command, flags) = line.split_once(':').unwrap();
        let help = workspace.expect(0, &format!("{command} -h")).0;
        let offered: Vec<_> = help
            .lines()
            .filter_map(|line| line.split_whitespace().find(|word| word.starts_with("--")))
            .collect();
        for flag in flags.split_whitespace() {
            assert!(offered.contains(&flag), "`{command}` has lost {flag}");
        }
    }
}

/// Asserts that `now` has all that `then` has.
fn assert_includes(now: &Value, then: &Value, key: &str) {
    match then {
        Value::Object(entries) => entries
            .iter()
            .for_each(|(name, then)| assert_includes(&now[name], then, &format!("{key}.{name}"))),
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{key}");
            items
                .iter()
                .enumerate()
                .for_each(|(at, then)| assert_includes(&now[at], then, key));
        }
        _ => assert_eq!(now, then, "{key}"),
    }
}

#[test]
fn every_config_key_keeps_its_meaning_and_its_default() {
    let as_json = |config: &RunConfig| serde_json::to_value(config).unwrap();
    let then: Value = serde_json::from_str(&recorded("config.json")).unwrap();
    let every_key = RunConfig::from_file(fixture("release-1/every-key.toml")).unwrap();
    assert_includes(&as_json(&every_key), &then["every_key"], "");
    assert_includes(&as_json(&RunConfig::default()), &then["default"], "");
}
