//! Weighted sources and named validation sets.

use std::sync::{Arc, Mutex};

use ashloom::parallel::{Edge, HookError, MicroStep, MicroStepHook, Work};
use ashloom::prelude::*;
use ashloom::train::config::MixtureSource;

use crate::command::Workspace;
use crate::common::*;

/// Records the step, row and first token of every training sample.
#[derive(Default)]
struct Seen(Mutex<Vec<(u64, usize, u32)>>);

impl MicroStepHook for Seen {
    fn name(&self) -> &str {
        "seen"
    }

    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        if (event.work, event.edge, event.chunk, event.training)
            == (Work::Forward, Edge::Begin, 0, true)
        {
            let rows = event.batch.rows().zip(event.batch.samples());
            self.0
                .lock()
                .unwrap()
                .extend(rows.map(|(row, sample)| (event.step, row, sample.inputs[0])));
        }
        Ok(())
    }
}

/// The first tokens of the samples up to `stop`. Source `n` holds the ids from `400 * n` on, each a sample of its own.
fn drawn(
    workspace: &Workspace,
    out: &str,
    weights: &[(u16, f64)],
    dp: usize,
    stop: u64,
) -> ashloom::train::Result<Vec<u32>> {
    let mut config = RunConfig::default();
    let seen = Arc::<Seen>::default();
    config.run.out = Some(workspace.path(out));
    config.run.seq_len = Some(1);
    config.parallel.dp = dp;
    for (place, &(source, weight)) in weights.iter().enumerate() {
        let name = format!("{place}.bin");
        workspace.write(
            &name,
            (400 * source..=400 * source + 400)
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
        );
        config
            .data
            .source
            .push(MixtureSource::new(&name, [workspace.path(&name)], weight));
    }
    let trainer = Trainer::new(
        ModelSource::fresh(&llama(1, |model| model.vocab_size = 1201))?,
        config,
    );
    let trainer = trainer
        .micro_step_hook(seen.clone())
        .stop_after(stop)
        .quiet();
    if out == "changing" {
        trainer.allow_change()
    } else {
        trainer
    }
    .run()?;
    let mut seen = seen.0.lock().unwrap().clone();
    seen.sort_unstable();
    Ok(seen.into_iter().map(|(.., token)| token).collect())
}

fn of_source(tokens: &[u32], source: u32) -> Vec<u32> {
    tokens
        .iter()
        .copied()
        .filter(|token| token / 400 == source)
        .collect()
}

#[test]
fn a_mixture_keeps_its_proportions_and_resumes_on_any_layout() {
    let workspace = Workspace::new();
    let weights = [(0, 3.0), (1, 1.0)];
    let unbroken = drawn(&workspace, "unbroken", &weights, 1, 20).unwrap();
    assert!(
        unbroken
            .chunks(40)
            .all(|stretch| of_source(stretch, 1).len().abs_diff(10) <= 1)
    );
    let start = drawn(&workspace, "run", &weights, 4, 7).unwrap();
    // Other names, another order and another scale are the same mixture.
    let rest = drawn(&workspace, "run", &[(1, 0.25), (0, 0.75)], 3, 20).unwrap();
    assert_eq!([start, rest].concat(), unbroken);
    let refusal = drawn(&workspace, "run", &[(0, 1.0), (1, 1.0)], 1, 21)
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("the training data was") && refusal.contains("--allow-change"),
        "{refusal}"
    );
}

#[test]
fn a_mixture_that_changes_neither_repeats_nor_skips_a_sample() {
    let workspace = Workspace::new();
    let phases: [&[_]; 4] = [
        &[(0, 1.0)],
        &[(0, 1.0), (1, 2.0)],
        &[(0, 0.0), (1, 1.0), (2, 1.0)],
        &[(2, 1.0), (0, 5.0)],
    ];
    let phase =
        |(phase, weights)| drawn(&workspace, "changing", weights, phase, 5 * phase as u64).unwrap();
    let all: Vec<_> = (1..).zip(phases).flat_map(phase).collect();
    for source in 0..3 {
        let alone = drawn(
            &workspace,
            &format!("alone-{source}"),
            &[(source, 1.0)],
            1,
            20,
        )
        .unwrap();
        let mixed = of_source(&all, source.into());
        assert!(
            mixed.len() > 30 && alone.starts_with(&mixed),
            "source {source}"
        );
    }
}

#[test]
fn validation_sets_are_logged_by_name() {
    let workspace = Workspace::new();
    let text = workspace.read("text.txt");
    workspace.write("other.txt", text.to_uppercase().repeat(2));
    workspace.write(
        "set.jsonl",
        serde_json::json!({"body": &text[..200]}).to_string(),
    );
    let config = "[run]\nmodel = 'model.json'\nsteps = 3\nseq_len = 16\n[data]\nvalidation = 0.2\n\
                  [[data.source]]\nname = 'a'\npaths = 'text.txt'\nweight = 1\n\
                  [[data.source]]\nname = 'b'\npaths = ['other.txt']\nweight = 2\n\
                  [[eval.set]]\nname = 'é \"c\"'\npaths = 'set.jsonl'\nfield = 'body'\n";
    workspace.write("run.toml", config);
    workspace.expect(0, "train run.toml --out run --dp 2");
    let last = workspace.metrics("run").pop().unwrap();
    let [pooled, a, b, c] =
        ["", "/a", "/b", "/é \"c\""].map(|name| last[format!("val_loss{name}")].as_f64().unwrap());
    assert_close(
        pooled,
        (9.0 * a + 18.0 * b) / 27.0,
        1e-9,
        "the held-out parts together",
    );
    let scores = workspace
        .expect(
            0,
            "eval run --data set.jsonl --field body --seq-len 16 --json",
        )
        .0;
    assert_close(
        c,
        serde_json::from_str::<serde_json::Value>(&scores).unwrap()["loss"]
            .as_f64()
            .unwrap(),
        1e-6,
        "the set",
    );
    assert!(
        workspace
            .expect(0, "train run/config.toml")
            .1
            .contains("already at step 3")
    );

    for (from, to, expected) in [
        ("weight = 2", "weight = -2", "the weight of `b` is -2.0"),
        ("name = 'b'", "name = 'a'", "give each its own"),
        (
            "other.txt",
            "text.txt",
            "the source `a` and the source `b` hold the same data",
        ),
        (
            "[data]",
            "[data]\npaths = 'text.txt'",
            "both data.paths and [[data.source]]",
        ),
    ] {
        workspace.write("bad.toml", config.replace(from, to));
        workspace.assert_refused("train bad.toml --out bad", expected);
    }
}
