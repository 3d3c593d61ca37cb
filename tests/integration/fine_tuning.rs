//! Examples with answers: their ids and masks against transformers', and their packing.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use ashloom::prelude::*;
use ashloom::train::data;
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;
use crate::corpus::KINDS;

pub type Example = (Vec<u32>, Vec<Option<u32>>);

/// The inputs and targets of each packed example, without the padding.
pub fn unpacked(path: PathBuf, tokenizer: &str, seq_len: usize) -> BTreeSet<Example> {
    try_unpacked(path, tokenizer, seq_len).unwrap()
}

fn try_unpacked(
    path: PathBuf,
    tokenizer: &str,
    seq_len: usize,
) -> ashloom::train::Result<BTreeSet<Example>> {
    let mut config = RunConfig::default();
    config.data.paths = vec![path];
    config.data.tokenizer = Some(tokenizer.into());
    config.run.seq_len = Some(seq_len);
    let source = ModelSource::fresh(&llama(1, |model| {
        model.vocab_size = 400;
        model.max_position_embeddings = seq_len;
    }))
    .unwrap();
    let samples = data::open(&source, &config)?;
    let mut examples = BTreeSet::new();
    for sample in (0..samples.count()).map(|index| samples.sample(index).unwrap()) {
        let positions: Vec<_> = sample
            .documents
            .unwrap()
            .into_iter()
            .zip(sample.inputs.into_iter().zip(sample.targets))
            .collect();
        examples.extend(
            positions
                .chunk_by(|a, b| a.0 == b.0)
                .map(|example| example.iter().map(|at| at.1).unzip()),
        );
    }
    examples.retain(|(_, targets): &Example| targets.iter().any(Option::is_some));
    Ok(examples)
}

#[test]
fn conversations_have_the_ids_and_answers_that_transformers_finds() {
    let workspace = Workspace::new();
    for kind in KINDS {
        let read = |name: &str| fs::read_to_string(fixture("text").join(kind).join(name)).unwrap();
        let recorded: Vec<[Vec<u32>; 2]> =
            serde_json::from_str(&read("conversations.json")).unwrap();
        let example = |[ids, mask]: &[Vec<u32>; 2]| -> Example {
            let last = mask.iter().rposition(|&is_answer| is_answer == 1).unwrap();
            (
                ids[..last].to_vec(),
                (1..=last)
                    .map(|at| (mask[at] == 1).then_some(ids[at]))
                    .collect(),
            )
        };
        let settings = read("tokenizer_config.json");
        workspace.write("tokenizer.json", read("tokenizer.json"));
        let tokenizer = workspace.path("tokenizer.json").display().to_string();
        let untagged = settings
            .replace("{% generation %}", "{% if 1 %}")
            .replace("{% endgeneration %}", "{% endif %}");
        for settings in [settings, untagged] {
            workspace.write("tokenizer_config.json", settings);
            let got = unpacked(fixture("text/conversations.jsonl"), &tokenizer, 400);
            assert_eq!(got, recorded.iter().map(example).collect(), "{kind}");
        }
        if cfg!(feature = "parquet") {
            let got = unpacked(fixture("text/conversations.parquet"), &tokenizer, 400);
            assert_eq!(got, recorded[..2].iter().map(example).collect(), "{kind}");
        }
    }
}

/// What is wrong with Ashloom's reading of one of the cases of `tests/chat_templates.py`, if anything.
fn disagreement(workspace: &Workspace, case: &Value) -> Option<String> {
    let ids: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
    let mask: Option<Vec<u8>> = serde_json::from_value(case["mask"].clone()).unwrap();
    workspace.write("chat_template.jinja", case["template"].as_str().unwrap());
    let tokenizer_file = workspace.path("tokenizer.json");
    let (inputs, targets) = match try_unpacked(
        workspace.path("a.jsonl"),
        tokenizer_file.to_str().unwrap(),
        ids.len() + 100,
    ) {
        Ok(mut examples) => examples.pop_first().unwrap(),
        Err(error) => return Some(error.to_string()),
    };

    let tokenizer = ashloom::train::Tokenizer::from_file(&tokenizer_file).unwrap();
    let decode = |ids: &[u32]| tokenizer.decode(ids).unwrap();
    if !ids.starts_with(&inputs) {
        return Some(format!(
            "the text is {:?}, not {:?}",
            decode(&inputs),
            decode(&ids)
        ));
    }

    let trained = decode(&targets.iter().flatten().copied().collect::<Vec<_>>());
    let is_right = match mask {
        Some(mask) => (1..ids.len())
            .all(|at| targets.get(at - 1).copied().flatten() == (mask[at] == 1).then_some(ids[at])),
        None => {
            let has_answers = trained.contains("Answer one.") && trained.contains("Answer two.");
            has_answers
                && !["Question", "Result: rain", "Be brief"]
                    .iter()
                    .any(|other| trained.contains(other))
        }
    };
    (!is_right).then(|| format!("{trained:?} is trained"))
}

#[test]
#[ignore = "needs the cases that tests/chat_templates.py records"]
fn every_template_of_trl_gives_what_transformers_does() {
    let path = std::env::var("ASHLOOM_TEST_TEMPLATE_CASES")
        .expect("name the output of tests/chat_templates.py");
    let recorded = fs::read_to_string(path).unwrap();
    let parsed: Value = serde_json::from_str(&recorded).unwrap();
    let workspace = Workspace::new();
    workspace.write("tokenizer.json", parsed["tokenizer"].as_str().unwrap());
    workspace.write("tokenizer_config.json", parsed["settings"].to_string());

    let cases = parsed["cases"].as_array().unwrap();
    let mut failures = Vec::new();
    for case in cases {
        workspace.write("a.jsonl", case["record"].as_str().unwrap());
        failures.extend(
            disagreement(&workspace, case).map(|problem| format!("{}: {problem}", case["name"])),
        );
    }
    assert!(
        cases.len() > 300 && failures.is_empty(),
        "{} of {} differ:\n{}",
        failures.len(),
        cases.len(),
        failures.join("\n")
    );
}

fn sums(count: usize) -> String {
    (0..count)
        .map(|n| {
            json!({"prompt": format!("{}+1=", n * n), "completion": (n * n + 1).to_string()})
                .to_string()
                + "\n"
        })
        .collect()
}

#[test]
fn the_loss_covers_a_completion_and_its_end_token_only() {
    let workspace = Workspace::new();
    workspace.write(
        "a.jsonl",
        r#"{"prompt": "the lo", "completion": "om weaves"}"#,
    );
    let folder = fixture("text/byte-level").display().to_string();
    let encode = |text| {
        ashloom::train::Tokenizer::named(&folder)
            .unwrap()
            .encode(text)
            .unwrap()
    };
    let prompt = encode("the lo");
    let completion = encode("om weaves");
    let targets = prompt
        .iter()
        .map(|_| None)
        .chain(completion.iter().copied().chain([1]).map(Some))
        .collect();
    let expected = ([vec![0], prompt, completion].concat(), targets);
    assert_eq!(
        unpacked(workspace.path("a.jsonl"), &folder, 32),
        [expected].into()
    );
}

#[test]
fn packed_examples_score_as_they_do_alone() {
    let workspace = Workspace::new();
    workspace.write(
        "model.json",
        ModelSource::fresh(&llama(2, |model| model.vocab_size = 256))
            .unwrap()
            .config()
            .to_string(),
    );
    let score = |lines: &str, flags: &str| {
        workspace.write("a.jsonl", lines);
        let scores: Value = serde_json::from_str(
            &workspace
                .expect(0, &format!("eval model.json --data a.jsonl --json {flags}"))
                .0,
        )
        .unwrap();
        (
            scores["loss"].as_f64().unwrap() * scores["tokens"].as_f64().unwrap(),
            scores["tokens"].as_u64().unwrap(),
        )
    };
    let alone: Vec<_> = sums(12)
        .lines()
        .map(|line| score(line, "--seq-len 16"))
        .collect();
    let (sum, tokens) = score(&sums(12), "--seq-len 32 --tp 2 --pp 2");
    assert_eq!(tokens, alone.iter().map(|one| one.1).sum::<u64>());
    assert_close(sum, alone.iter().map(|one| one.0).sum(), 1e-5, "the loss");
}

#[test]
fn packing_loses_no_example_and_reports_truncation() {
    let workspace = Workspace::new();
    workspace.write("a.jsonl", sums(500));
    assert_eq!(unpacked(workspace.path("a.jsonl"), "bytes", 50).len(), 500);
    let long = json!({"prompt": "a", "completion": "b".repeat(20)}).to_string();
    let lost = json!({"prompt": "a".repeat(20), "completion": "b"}).to_string();
    workspace.write("a.jsonl", format!("{}{long}\n{lost}", sums(8)));
    let (_, log) = workspace.expect(
        0,
        "train --model model.json --data a.jsonl --out run --steps 2 --seq-len 16 --dp 2",
    );
    assert!(
        log.contains("packed the 10 examples of the data into 5 samples; 2 truncated at 16 tokens, 1 left out"),
        "{log}"
    );
}

#[test]
fn bad_examples_are_refused_by_line() {
    let workspace = Workspace::new();
    let good = r#"{"prompt": "a", "completion": "b"}"#;
    for (line, expected) in [
        (
            r#"{"prompt": "a"}"#,
            "a.jsonl, line 2, has the fields `prompt`; give every example",
        ),
        (
            r#"{"prompt": "a", "completion": 2}"#,
            "line 2, has no proper conversation",
        ),
        (
            r#"{"messages": [{"speaker": "human", "value": "a"}]}"#,
            "line 2, has no proper conversation",
        ),
        (
            r#"{"messages": [{"role": "user", "content": "a"}]}"#,
            "the tokenizer has no chat template",
        ),
    ] {
        workspace.write("a.jsonl", format!("{good}\n{line}"));
        workspace.assert_refused("eval model.json --data a.jsonl", expected);
    }
    workspace.assert_refused(
        "eval model.json --data a.jsonl text.txt",
        "make each a [[data.source]]",
    );
}
