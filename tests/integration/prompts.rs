//! Many prompts in batches, and conversations.

use std::ops::ControlFlow;

use ashloom::prelude::*;
use ashloom::train::{Completion, Tokenizer, generate_each};
use serde_json::{Value, json};

use crate::command::Workspace;
use crate::common::*;

fn completions(
    source: &ModelSource,
    batch: usize,
    prompts: &[&str],
    sampling: &Sampling,
) -> Vec<Completion> {
    let mut config = RunConfig::default();
    config.run.batch = batch;
    let mut all = Vec::new();
    let keep = |index, completion: &Completion| {
        assert_eq!(index, all.len());
        all.push(completion.clone());
        ControlFlow::Continue(())
    };
    generate_each(source, &config, prompts, sampling, keep).unwrap();
    all
}

#[test]
fn a_prompt_gets_the_same_text_in_a_batch_as_alone() {
    let long = "This prompt is longer than all that the model sees.";
    let prompts = [
        "abc",
        "",
        "a longer one",
        "abc",
        long,
        "xy",
        "twenty-six letters, or so.",
    ];
    for family in [
        "llama",
        "gpt2",
        "gemma3",
        "deepseek-v3",
        "gpt-oss",
        "qwen3.5-moe",
    ] {
        // Fresh weights of the fixture's architecture, over bytes.
        let file = fixture(family).join("config.json");
        let mut config = RunConfig::default();
        let positions = if family == "gpt2" {
            "n_positions"
        } else {
            "max_position_embeddings"
        };
        config.model.insert("vocab_size".into(), 256.into());
        config.model.insert(positions.into(), 32.into());
        let source = ashloom::registry().resolve(file.to_str().unwrap()).unwrap();
        let source = source.configured(&config).unwrap();

        let mut sampling = Sampling::default();
        sampling.max_tokens = 20;
        let drawn = completions(&source, 4, &prompts, &sampling);
        assert_eq!(
            drawn,
            completions(&source, 1, &prompts, &sampling),
            "{family}"
        );
        assert_ne!(
            drawn[0], drawn[3],
            "{family}: a repeated prompt has its own draws"
        );

        sampling.temperature = 0.0;
        for (prompt, completion) in prompts
            .iter()
            .zip(completions(&source, 7, &prompts, &sampling))
        {
            assert_eq!(
                completion.text,
                generate(&source, prompt, &sampling).unwrap(),
                "{family}: {prompt}"
            );
        }
    }
}

#[test]
fn prompts_come_from_a_file_or_a_pipe_as_lines_or_as_records() {
    let workspace = Workspace::new();
    workspace.train("--out run");
    let generate = "generate run --max-tokens 5 --temperature 0";
    workspace.write("lines.txt", "\u{feff}line\r\n\r\nthe\r\n");
    let (printed, _) = workspace.expect(0, &format!("{generate} --prompts lines.txt"));

    let expected = ["line", "the"].map(|prompt| {
        let (completion, _) = workspace.expect(0, &format!("{generate} --prompt {prompt}"));
        json!({"prompt": prompt, "completion": completion, "tokens": 5, "finished": false})
    });
    let records: Vec<Value> = printed
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(records, expected);

    let piped = "{\"prompt\": \"line\", \"id\": 1}\n{\"prompt\": \"the\"}";
    assert_eq!(
        workspace.pipe(piped, &format!("{generate} --prompts - --tp 2")),
        printed
    );
    assert!(
        printed.starts_with(
            &workspace
                .expect(0, &format!("{generate} --prompt line --json"))
                .0
        )
    );

    workspace.write("bad.jsonl", "{\"prompt\": \"a\"}\n\n{\"text\": \"b\"}\n");
    workspace.write("array.json", "[\n{\"prompt\": \"a\"}\n]");
    workspace.assert_refused(
        &format!("{generate} --prompts array.json"),
        "line 1, is no JSON object",
    );
    workspace.write("empty.txt", "\n");
    workspace.assert_refused(
        &format!("{generate} --prompts bad.jsonl"),
        "bad.jsonl, line 3, is no JSON object",
    );
    workspace.assert_refused(&format!("{generate} --prompts empty.txt"), "has no prompts");
    workspace.assert_refused(
        &format!("{generate} --prompts lines.txt --batch 0"),
        "at least 1",
    );
    workspace.assert_refused(
        &format!("{generate} --prompts lines.txt --prompt a"),
        "cannot be used with",
    );
}

#[test]
fn a_chat_remembers_its_system_prompt_and_its_earlier_turns() {
    let workspace = Workspace::new();
    workspace.expect(
        0,
        "tokenizer train text.txt --vocab-size 259 --out tokenizer",
    );
    assert_eq!(
        Tokenizer::from_file(workspace.path("tokenizer"))
            .unwrap()
            .vocab_size()
            .unwrap(),
        259
    );

    // The second answer can be known only from the system prompt and the first message.
    let mut records = String::new();
    for (system, first) in [("A", "1"), ("A", "2"), ("B", "1"), ("B", "2")] {
        let turns = [
            ("system", system),
            ("user", first),
            ("assistant", "ok"),
            ("user", "?"),
            ("assistant", &format!("{system}{first}")),
        ];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        records += &format!("{}\n", json!({"messages": messages}));
    }
    workspace.write("chats.jsonl", records);
    workspace.expect(
        0,
        "train --model llama-tiny --set model.num_hidden_layers=2 --tokenizer tokenizer --data chats.jsonl --out run \
         --steps 200 --batch 4 --seq-len 80 --lr 2e-3",
    );

    let chat = "chat run --temperature 0 --max-tokens 4";
    assert_eq!(
        workspace.pipe("1\n?\n", &format!("{chat} --system B")),
        "ok\nB1\n"
    );
    assert_eq!(
        workspace.pipe("\n2\r\n?", &format!("{chat} --system A --tp 2")),
        "ok\nA2\n"
    );
    // The conversation outgrows the model's window, and goes on.
    assert!(
        workspace
            .pipe(&"1\n".repeat(9), &format!("{chat} --system A"))
            .lines()
            .count()
            >= 9
    );
    workspace.assert_refused("chat model.json", "no chat template");
}

#[test]
fn weights_in_bf16_generate_what_the_same_values_in_f32_do() {
    let workspace = Workspace::new();
    let prompts = "a\nsome more\nthird\n".repeat(3) + &"a prompt of many tokens ".repeat(4);
    let llama = "llama-tiny --set model.initializer_range=0.2 --set model.tie_word_embeddings=true";
    for (name, model) in [
        ("gpt", "model.json"),
        ("llama", llama),
        ("sparse", "moe-tiny"),
    ] {
        workspace.expect(
            0,
            &format!("checkpoint export {model} --to {name}-narrow --dtype bf16"),
        );
        workspace.expect(
            0,
            &format!("checkpoint export {name}-narrow --to {name}-wide --dtype f32"),
        );
        let generate = |flags: &str| {
            workspace.pipe(
                &prompts,
                &format!("generate {name}-{flags} --prompts - --max-tokens 6"),
            )
        };
        let expected = generate("wide --batch 1");
        for flags in [
            "narrow --batch 1",
            "narrow",
            "narrow --tp 2 --dp 2 --zero 3",
        ] {
            assert_eq!(generate(flags), expected, "{name}-{flags}");
        }
    }
}
