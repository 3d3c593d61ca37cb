//! `ashloom eval` beyond the loss: multiple-choice questions, bits per byte, and scores by source and by example.

use std::f64::consts::LN_2;

use ashloom::prelude::*;
use ashloom::train::Error;
use ashloom::{Batch, Key};
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;

/// Short and long contexts, with choices of any length, of one letter, and equal ones.
fn questions() -> Vec<Value> {
    let text = |key: Key, most: u64| -> String {
        let letter = |at| char::from(b'a' + (key.at(at).bits() % 5) as u8);
        (0..=key.bits() % most).map(letter).collect()
    };
    let question = |number: u64| {
        let key = Key::new(number);
        let longest_choice = if number.is_multiple_of(3) { 1 } else { 9 };
        let choices: Vec<String> = (0..2 + number % 3)
            .map(|index| text(key.at(index), longest_choice))
            .collect();
        json!({"context": text(key.named("context"), 24), "choices": choices, "label": number % 2})
    };
    (0..23).map(question).collect()
}

fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

fn scores(workspace: &Workspace, flags: &str) -> (Value, Vec<Value>) {
    let (total, _) = workspace.expect(0, &format!("eval {flags} --json --examples scores.jsonl"));
    let examples = workspace.read("scores.jsonl");
    let examples = examples
        .lines()
        .map(|line| serde_json::from_str(line).unwrap());
    (serde_json::from_str(&total).unwrap(), examples.collect())
}

/// Each choice's log-probability, from the whole logits of a pass of its own over at most `seq_len` tokens.
fn one_at_a_time(model: &std::path::Path, seq_len: usize) -> Vec<Vec<f64>> {
    let source = ashloom::registry()
        .resolve(model.to_str().unwrap())
        .unwrap();
    let builder = Engine::builder(source.model().clone(), Layout::default());
    let mut results = launch(1, Some(1), |world| {
        let engine = builder.build(world)?;
        let log_prob = |context: &str, choice: &str| {
            let tokens: Vec<u32> = format!("{context} {choice}")
                .bytes()
                .map(u32::from)
                .collect();
            let tokens = &tokens[tokens.len().saturating_sub(seq_len + 1)..];
            let batch = Batch::of_tokens(&tokens[..tokens.len() - 1]).unwrap();
            let logits: Vec<f64> = engine
                .logits(&batch)
                .unwrap()
                .unwrap()
                .into_data()
                .iter::<f64>()
                .collect();
            let of_token = |(row, &token): (&[f64], &u32)| {
                row[token as usize] - row.iter().map(|x| x.exp()).sum::<f64>().ln()
            };
            logits
                .chunks(256)
                .zip(&tokens[1..])
                .rev()
                .take(choice.len() + 1)
                .map(of_token)
                .sum()
        };
        let of_question = |question: &Value| {
            let choices = question["choices"].as_array().unwrap().iter();
            choices
                .map(|choice| {
                    log_prob(
                        question["context"].as_str().unwrap(),
                        choice.as_str().unwrap(),
                    )
                })
                .collect()
        };
        Ok::<_, Error>(questions().iter().map(of_question).collect())
    });
    results.as_mut().unwrap().remove(0)
}

#[test]
fn choices_score_as_they_do_one_at_a_time_for_each_kind_of_layer_and_layout() {
    let workspace = Workspace::new();
    workspace.write("questions.jsonl", lines(&questions()));
    for (family, seq_len, layouts) in [
        (
            "gpt2",
            16,
            &["", "--tp 2 --pp 2", "--dp 3 --zero 3 --micro-batch 2"][..],
        ),
        (
            "llama",
            40,
            &["--cp 2 --dp 2", "--tp 2 --sequence-parallel --dp 2 --pp 2"],
        ),
        ("qwen3.5", 40, &["", "--dp 2 --pp 2"]),
        ("gpt-oss", 40, &["--dp 2 --ep 2"]),
        ("deepseek-v3", 40, &["--tp 2"]),
    ] {
        let config = std::fs::read_to_string(fixture(family).join("config.json")).unwrap();
        let mut config: Value = serde_json::from_str(&config).unwrap();
        config["vocab_size"] = 256.into();
        config["initializer_range"] = 0.3.into();
        if family != "gpt2" {
            config["max_position_embeddings"] = 64.into();
        }
        workspace.write("family.json", config.to_string());
        let expected = one_at_a_time(&workspace.path("family.json"), seq_len);

        for layout in layouts {
            let flags = format!("family.json --data questions.jsonl --seq-len {seq_len} {layout}");
            let (total, examples) = scores(&workspace, &flags);
            assert_eq!(examples.len(), expected.len());
            for (example, expected) in examples.iter().zip(&expected) {
                assert_eq!(
                    example["log_probs"].as_array().unwrap().len(),
                    expected.len()
                );
                for (choice, &expected) in expected.iter().enumerate() {
                    let got = example["log_probs"][choice].as_f64().unwrap();
                    assert_close(
                        got,
                        expected,
                        1e-5,
                        format_args!("{family} {layout}, {example}"),
                    );
                }
            }
            let right = examples
                .iter()
                .filter(|example| example["prediction"] == example["label"]);
            assert_eq!(total["accuracy"], right.count() as f64 / 23.0);
        }
    }
}

#[test]
fn sources_are_scored_apart_and_together() {
    let workspace = Workspace::new();
    workspace.write("a.jsonl", lines(&questions()[..7]));
    workspace.write("b.json", json!(questions()[7..]).to_string());
    let (both, examples) = scores(&workspace, "model.json --data a.jsonl b.json --per-source");
    let (alone, _) = scores(&workspace, "model.json --data b.json");
    assert_eq!(both["questions"], 23);
    assert_eq!(
        both["sources"]["b.json"]["accuracy_norm"],
        alone["accuracy_norm"]
    );
    assert_eq!(
        json!([examples[8]["source"], examples[8]["example"]]),
        json!(["b.json", 1])
    );

    workspace.write("more.txt", "é and other text, ".repeat(9));
    let (both, _) = scores(
        &workspace,
        "model.json --data text.txt more.txt --seq-len 16 --per-source",
    );
    let (alone, _) = scores(&workspace, "model.json --data more.txt --seq-len 16");
    assert_eq!(both["sources"]["more.txt"], alone);
}

#[test]
fn the_scores_of_examples_add_up_to_the_loss_on_any_layout() {
    let workspace = Workspace::new();
    let example = |number: usize| json!({"prompt": format!("{number} and 1?"), "completion": format!(" {}", number + 1)});
    workspace.write(
        "sums.jsonl",
        lines(&(0..13).map(example).collect::<Vec<_>>()),
    );
    for (data, count) in [
        ("text.txt --seq-len 32", 23),
        ("sums.jsonl --seq-len 40", 13),
    ] {
        for layout in ["", "--dp 3 --tp 2 --pp 2", "--cp 2 --zero 3"] {
            let (total, examples) =
                scores(&workspace, &format!("model.json --data {data} {layout}"));
            let number = |example: &Value, key| example[key].as_f64().unwrap();
            let sum: f64 = examples
                .iter()
                .map(|example| number(example, "loss") * number(example, "tokens"))
                .sum();
            assert_eq!(examples.len(), count);
            assert_close(
                sum / number(&total, "tokens"),
                number(&total, "loss"),
                1e-6,
                layout,
            );
        }
    }
    assert!(
        workspace
            .read("scores.jsonl")
            .contains(r#""text":"12 and 1? 13\n""#)
    );
    workspace.assert_refused(
        "eval model.json --data text.txt --examples sums.jsonl",
        "Ashloom did not write it",
    );
}

#[test]
fn bits_per_byte_counts_the_bytes_of_the_targets_under_any_tokenizer() {
    let workspace = Workspace::new();
    let text = "The café had 日本語 and a 🦀 in it, said the loom";
    workspace.write("short.txt", text);
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let as_in_llama_2 = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    // Both start with a BOS token, so all the text is targets. The second puts a space before it.
    for (name, decoder, expected) in [
        ("byte-level", byte_level, text.len()),
        ("prepended", as_in_llama_2, text.len() + 1),
    ] {
        let tokenizer =
            std::fs::read_to_string(fixture("text").join(name).join("tokenizer.json")).unwrap();
        let mut tokenizer: Value = serde_json::from_str(&tokenizer).unwrap();
        tokenizer["decoder"] = decoder;
        workspace.write(&format!("{name}.json"), tokenizer.to_string());
        let flags = format!("llama-tiny --data short.txt --tokenizer {name}.json --seq-len 1");
        let (total, _) = scores(&workspace, &flags);

        let number = |key| total[key].as_f64().unwrap();
        let bytes = number("loss") * number("tokens") / LN_2 / number("bits_per_byte");
        assert_close(bytes, expected as f64, 1e-9, name);
    }
}

#[test]
fn a_bad_question_is_refused_by_its_line() {
    let workspace = Workspace::new();
    let good = json!({"context": "a", "choices": ["b", "c"], "label": "1"});
    for (key, value, expected) in [
        ("label", json!(2), "from 0 to 1"),
        ("label", json!("B"), "give the index"),
        ("label", json!(0.5), "give the index"),
        ("label", json!(null), "has null as `label`"),
        ("choices", json!("b, c"), "not a list"),
        ("choices", json!([]), "not a list"),
        ("choices", json!(["b", 3]), "not a list"),
        ("choices", json!(["b", "c".repeat(200)]), "raise --seq-len"),
        ("context", json!(7), "make it a string"),
        ("context", json!(""), "--end-of-text"),
    ] {
        let mut bad = good.clone();
        bad[key] = value;
        workspace.write("bad.jsonl", lines(&[good.clone(), bad]));
        let (_, error) = workspace.expect(2, "eval model.json --data bad.jsonl");
        assert!(
            error.contains("bad.jsonl, line 2,") && error.contains(expected),
            "{error}"
        );
    }
    let from_pandas = json!({"context": "a", "choices": ["b", "c"], "label": 1.0});
    workspace.write("good.jsonl", lines(&[good, from_pandas]));
    workspace.expect(0, "eval model.json --data good.jsonl");
    workspace.assert_refused(
        "eval model.json --data good.jsonl text.txt",
        "text.txt does not",
    );
    workspace.assert_refused(
        "eval model.json --data good.jsonl text.txt --per-source",
        "each kind on its own",
    );
}
