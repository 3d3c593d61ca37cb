//! Containers and shapes of records: each gives what the plainest spelling does, or is refused.
//!
//! `tests/containers.py` checks the binary containers, as their own libraries write them.

use std::collections::BTreeSet;
use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::command::{RUN, Workspace};
use crate::common::fixture;
use crate::fine_tuning::{Example, unpacked};

/// The tokens that `prepare` makes of a file, which with the byte tokenizer are text.
fn documents(workspace: &Workspace, arguments: &str) -> String {
    workspace.expect(
        0,
        &format!("prepare {arguments} --tokenizer bytes --out out/a --overwrite"),
    );
    let ids = fs::read(workspace.path("out/a.bin")).unwrap();
    String::from_utf8(ids.into_iter().step_by(2).collect()).unwrap()
}

#[test]
fn every_text_container_gives_the_same_documents() {
    let workspace = Workspace::new();
    // The long document does not fit one read of the file.
    let long = "word ".repeat(40_000);
    let records = json!([{"id": 1, "text": "a, \"b\"\né"}, {"id": 2, "text": long}]);
    for (name, contents) in [
        ("array.json", records.to_string()),
        ("indented.json", format!("\u{feff}{records:#}\r\n")),
        ("array.jsonl", records.to_string()),
        ("jq.json", format!("{:#}\n{:#}\n", records[0], records[1])),
        (
            "joined.json",
            format!("[{},][][{}]", records[0], records[1]),
        ),
        (
            "a.csv",
            format!("id,text\r\n1,\"a, \"\"b\"\"\r\né\"\r\n,\r\n2,{long}"),
        ),
        (
            "excel.csv",
            format!("sep=;\nid; Text ;\n1;\"a, \"\"b\"\"\né\";\n2;{long};;\n"),
        ),
        (
            "a.tsv",
            format!("text\tid\n\"a, \"\"b\"\"\né\"\t1\n{long}\t2\n"),
        ),
    ] {
        workspace.write(&format!("{name}.d/{name}"), contents);
        workspace.write(&format!("{name}.d/stats.json"), "{\n  \"rows\": 2\n}\n");
        workspace.write(
            &format!("{name}.d/files.json"),
            r#"[{"name": "a"}, {"name": "b"}]"#,
        );
        for path in [format!("{name}.d/{name}"), format!("{name}.d")] {
            assert!(
                documents(&workspace, &path) == format!("a, \"b\"\né\n{long}"),
                "{path}"
            );
        }
    }
}

#[test]
fn what_is_ambiguous_is_refused_with_the_record_and_the_remedy() {
    let workspace = Workspace::new();
    let wide_ids: Vec<u8> = (0..200u32).flat_map(u32::to_le_bytes).collect();
    workspace.write("wide.bin", &wide_ids);
    workspace.write("described/README.md", "About the data, at some length.");
    workspace.write("described/data.json", r#"{"data": ["a"]}"#);
    workspace.assert_refused(
        "eval model.json --data described",
        "no records of a known shape",
    );

    workspace.write("olmo/part-0.npy", &wide_ids);
    workspace.write("olmo/part-0.csv.gz", "0,200,first,a.jsonl,0\n");
    workspace.write("nano/train.bin", &wide_ids);
    workspace.write("nano/prepare.py", "pass");
    let score = |data| {
        workspace
            .expect(0, &format!("eval model.json --seq-len 16 --data {data}"))
            .0
    };
    assert_eq!(score("olmo"), score("nano --format uint32"));

    for (name, contents, expected) in [
        (
            "a.txt",
            "{\"text\": \"a\"}\n{\"text\": \"b\"}\n",
            "a.txt, line 1, looks like JSON",
        ),
        (
            "a.json",
            "[{\"text\": \"a\"},\n {\"text\": b}]",
            "record 2, is not valid JSON (expected value at line 2)",
        ),
        (
            "a.json",
            "[{\"text\": \"a\"},\n",
            "ends before its array's `]`",
        ),
        (
            "a.json",
            "[{\"text\": \"a\"} {\"text\": \"b\"}]",
            "lacks a `,`",
        ),
        ("a.json", "[\"a\"]", "record 1, is no JSON object"),
        (
            "a.csv",
            "id,body\n1,a\n",
            "only `id`, `body`; name the field",
        ),
        (
            "a.csv",
            "id,text\n1,a\n2,a, b\n",
            "line 3, has 3 value(s) for the header's 2",
        ),
        (
            "a.csv",
            "id,text\n1,\"a\n2,b\n",
            "line 2, opens a quote that is not closed",
        ),
        (
            "a.tsv",
            "id\ttext\n1\t\"He left\n2\tShe said \"hi\"\n",
            "line 2, opens a quote",
        ),
        ("a.csv", "text,text\na,b\n", "two columns named `text`"),
        (
            "a.jsonl",
            r#"{"prompt": null, "completion": "a"}"#,
            "line 1, has null as `prompt`",
        ),
        (
            "a.jsonl",
            "{\"prompt\": \"a\", \"completion\": \"b\"}\n{\"prompt\": \"a\", \"chosen\": \"b\", \"rejected\": \"c\"}",
            "`chosen` and `rejected`",
        ),
        (
            "a.jsonl",
            r#"{"prompt": "a", "completion": "b", "label": false}"#,
            "marks a bad answer",
        ),
        (
            "a.jsonl",
            r#"{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}"#,
            "not shifted",
        ),
        ("a.jsonl", r#"{"input_ids": [1, 256]}"#, "token id 256"),
        (
            "a.jsonl",
            r#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#,
            "the type `image`",
        ),
        (
            "a.jsonl",
            r#"{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}"#,
            "`weight` is 0.5",
        ),
    ] {
        workspace.write(name, contents);
        workspace.assert_refused(&format!("eval model.json --data {name}"), expected);
    }
    workspace.assert_refused(
        "eval model.json --data wide.bin --seq-len 16",
        "--format uint32",
    );

    workspace.write("a.txt", "{\"text\": \"a\"}\n");
    assert_eq!(documents(&workspace, "a.txt --format json"), "a");
    assert_eq!(
        documents(&workspace, "a.txt --format text"),
        "{\"text\": \"a\"}\n"
    );
    workspace.write("a.txt", "{\"text\": \"a\"} is a record.");
    assert!(documents(&workspace, "a.txt").ends_with("record."));
}

/// A workspace with a tokenizer whose chat template is `template`.
fn with_template(template: Value) -> Workspace {
    let workspace = Workspace::new();
    let stored = fs::read(fixture("text/byte-level/tokenizer.json")).unwrap();
    let mut tokenizer: Value = serde_json::from_slice(&stored).unwrap();
    tokenizer["decoder"] = tokenizer["pre_tokenizer"]["pretokenizers"][1].clone();
    workspace.write("tokenizer.json", tokenizer.to_string());
    workspace.write(
        "tokenizer_config.json",
        json!({"chat_template": template}).to_string(),
    );
    workspace
}

fn examples(workspace: &Workspace, record: &str) -> BTreeSet<Example> {
    workspace.write("a.jsonl", record);
    unpacked(
        workspace.path("a.jsonl"),
        workspace.path("tokenizer.json").to_str().unwrap(),
        400,
    )
}

/// The text of the one example in `record`, with each stretch of targets in brackets.
fn shown(workspace: &Workspace, record: &str) -> String {
    let tokenizer = ashloom::train::Tokenizer::from_file(workspace.path("tokenizer.json")).unwrap();
    let (inputs, targets) = examples(workspace, record).pop_first().unwrap();
    let mut tokens = vec![(inputs[0], false)];
    for (at, target) in targets.iter().enumerate() {
        tokens.push((target.unwrap_or_else(|| inputs[at + 1]), target.is_some()));
    }

    let show = |stretch: &[(u32, bool)]| {
        let ids: Vec<u32> = stretch.iter().map(|token| token.0).collect();
        let text = tokenizer.decode(&ids).unwrap();
        if stretch[0].1 {
            format!("«{text}»")
        } else {
            text
        }
    };
    tokens.chunk_by(|a, b| a.1 == b.1).map(show).collect()
}

#[test]
fn the_usual_shapes_give_the_text_and_targets_of_messages() {
    let template = "{% if tools is not none %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:\
        {% if m.role == 'assistant' %}OPEN{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}CLOSE\
        {% else %}{{ m.content }}{% endif %}</s>{% endfor %}";
    let marked = template
        .replace("OPEN", "{% generation %}")
        .replace("CLOSE", "{% endgeneration %}");
    let plain = template.replace("OPEN", "").replace("CLOSE", "");

    for (template, end) in [(marked, "»"), (plain, "</s>»")] {
        let workspace = with_template(template.into());
        let expected = format!("user:Hi</s>assistant:«Hello{end}");
        for record in [
            r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}], "tools": [], "text": "x"}"#,
            r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "Hello"}]}"#,
            r#"{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}], "tools": ""}"#,
            r#"{"instruction": "Hi", "input": "", "output": "Hello"}"#,
            r#"{"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant", "content": "Hello"}]}"#,
        ] {
            assert_eq!(shown(&workspace, record), expected, "{record}");
        }

        let weighted = r#"{"messages": [{"role": "assistant", "content": "No", "weight": 0}, {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Hello", "weight": 1}]}"#;
        assert_eq!(
            shown(&workspace, &weighted.replace('\n', "")),
            format!("assistant:No</s>{expected}")
        );

        let with_call = r#"{"conversations": [{"from": "function_call", "value": "{\"name\": \"add\"}"}], "system": "S", "tools": "[{\"name\": \"add\"}]"}"#;
        let tools = r#"[{"type": "function", "function": {"name": "add"}}]"#;
        assert_eq!(
            shown(&workspace, with_call),
            format!("{tools}system:S</s>assistant:«add{end}")
        );
    }
}

#[test]
fn examples_without_a_template_train_what_their_records_mark() {
    let workspace = with_template(Value::Null);
    let segments = r#"{"segments": [{"label": false, "text": "a"}, {"label": true, "text": "b"}, {"label": false, "text": "c"}, {"label": true, "text": "d"}]}"#;
    assert_eq!(shown(&workspace, segments), "a«b»c«d»");
    let alpaca = r#"{"instruction": "Add", "input": "1", "output": "2"}"#;
    assert_eq!(
        shown(&workspace, alpaca),
        "<s>### Instruction:\nAdd\n1\n\n### Response:\n«2</s>»"
    );

    let expected = BTreeSet::from([(vec![5, 6], vec![None, Some(7)])]);
    for mask in [
        r#""labels": [-100, -100, 7, 0]"#,
        r#""completion_mask": [false, false, true, true]"#,
    ] {
        let record =
            format!(r#"{{"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], {mask}}}"#);
        assert_eq!(examples(&workspace, &record), expected);
    }
}

#[test]
fn tools_get_the_template_for_them_and_pythons_json() {
    let body =
        "{{ messages[0].content }}{% generation %}{{ messages[1].content }}{% endgeneration %}";
    let for_tools = format!(
        "{{{{ tools | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}}}{body}"
    );
    let record = r#"{"messages": [{"role": "user", "content": "Q:"}, {"role": "assistant", "content": "A"}], "tools": [{"b": "é", "a": [1, 2]}]}"#;
    let expected = r#"[{"a":[1,2],"b":"\u00e9"}]Q:«A»"#;

    let listed = with_template(
        json!([{"name": "default", "template": body}, {"name": "tool_use", "template": for_tools}]),
    );
    assert_eq!(shown(&listed, record), expected);

    let in_files = with_template(Value::Null);
    in_files.write("chat_template.jinja", body);
    in_files.write("additional_chat_templates/tool_use.jinja", for_tools);
    assert_eq!(shown(&in_files, record), expected);
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let workspace = Workspace::new();
    let line = json!({"prompt": "a".repeat(10), "completion": "b", "unused": "c".repeat(50_000)});
    workspace.write("examples.jsonl", format!("{line}\n").repeat(30));
    workspace.write("long.txt", "the loom ".repeat(120_000));

    for (data, extension) in [
        ("examples.jsonl", "examples"),
        ("long.txt", "bin"),
        ("long.txt", "idx"),
    ] {
        let command = format!(
            "train --model model.json --data {data} --steps 1 --batch 2 --seq-len 16 --out"
        );
        workspace.expect(0, &format!("{command} first-{extension}"));
        let names = workspace.list(".cache");
        let name = names.iter().find(|name| name.ends_with(extension)).unwrap();
        let file = fs::File::options()
            .write(true)
            .open(workspace.path(".cache").join(name))
            .unwrap();
        // For the examples, this is one whole sample less.
        let len = file.metadata().unwrap().len();
        file.set_len(len.saturating_sub(16 * 8)).unwrap();

        workspace.expect(0, &format!("{command} second-{extension}"));
        assert_eq!(
            workspace.metrics(&format!("first-{extension}")),
            workspace.metrics(&format!("second-{extension}"))
        );
    }
}

#[cfg(unix)]
#[test]
fn a_failed_write_of_a_small_text_is_reported() {
    let workspace = Workspace::new();
    let mut command = workspace.program("sh", "-c");
    command.args([
        r#"trap "" XFSZ; ulimit -f 1; exec "$0" eval model.json --data text.txt --seq-len 16"#,
        env!("CARGO_BIN_EXE_ashloom"),
    ]);
    let output = command.stdout(Stdio::null()).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && stderr.contains("cannot write"),
        "{stderr}"
    );
}

#[test]
fn a_run_says_how_it_reads_each_source() {
    let workspace = Workspace::new();
    workspace.write("a.csv", format!("id,text\n1,{}", "the loom ".repeat(100)));
    let stderr = workspace
        .expect(
            0,
            &format!(
                "{} --out run --stop-after 1",
                RUN.replace("text.txt", "a.csv text.txt")
            ),
        )
        .1;
    let expected =
        "reading the data: 1 file of CSV, as documents in `text`; 1 file of plain text\n";
    assert!(stderr.starts_with(expected), "{stderr}");
}
