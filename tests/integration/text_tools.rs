//! `ashloom data show` and `ashloom tokenizer train`.

use ashloom::train::Tokenizer;
use serde_json::Value;

use crate::command::Workspace;

/// The numbers in the row of the table that ends in `label`.
fn row(printed: &str, label: &str) -> Vec<u64> {
    let line = printed
        .lines()
        .find(|line| line.starts_with(' ') && line.ends_with(label));
    let words = line
        .unwrap_or_else(|| panic!("{printed}"))
        .split_whitespace();
    words.map_while(|word| word.parse().ok()).collect()
}

#[test]
fn data_is_shown_with_its_targets_marked_and_counted() {
    let workspace = Workspace::new();
    let records = [
        r#"{"prompt": "red\u001b[31m:", "completion": "yes⟧\r"}"#,
        r#"{"prompt": "q:", "completion": "no"}"#,
    ];
    workspace.write("answers.jsonl", records.join("\n"));
    let show = "data show --model model.json --seq-len 32";
    let (printed, _) =
        workspace.expect(0, &format!("{show} --data answers.jsonl --end-of-text 10"));
    assert!(
        printed.contains("red\\u{1b}[31m:⟦yes\\u{27e7}\\r\n⟧\n"),
        "{printed}"
    );
    assert!(
        printed.contains("q:⟦no\n⟧\n") && printed.contains("-- next document --"),
        "{printed}"
    );
    assert!(
        printed.contains("0 truncated") && !printed.contains('\u{1b}'),
        "{printed}"
    );
    // The examples have 17 and 5 tokens, of which 8 and 3 are targets. An example's last token is no input.
    assert_eq!(row(&printed, "the data"), [1, 20, 11, 12]);

    workspace.write("run.toml", "[[data.source]]\nname = 'lines'\npaths = 'text.txt'\nweight = 3\n\
                                 [[data.source]]\nname = 'answers'\npaths = 'answers.jsonl'\nweight = 1");
    let (printed, _) = workspace.expect(
        0,
        &format!("{show} run.toml --val-data text.txt --samples 0"),
    );
    assert_eq!(
        row(&printed, "`lines`, 75.0% of the draws"),
        [23, 736, 736, 0]
    );
    assert_eq!(row(&printed, "validation"), [23, 736, 736, 0]);
    assert!(!printed.contains("sample 1"));
}

#[test]
fn a_preset_grows_to_fit_a_new_tokenizer_and_resumes() {
    let workspace = Workspace::new();
    workspace.expect(
        0,
        "tokenizer train text.txt --vocab-size 280 --out tokenizer",
    );
    let tokenizer = Tokenizer::from_file(workspace.path("tokenizer")).unwrap();
    assert_eq!(tokenizer.encode("line the café").unwrap().len(), 3);
    let unseen = " 日本語 🦀\0\r\n  end<|endoftext|>";
    assert_eq!(
        tokenizer
            .decode(&tokenizer.encode(unseen).unwrap())
            .unwrap(),
        unseen
    );

    let train = "train --model gpt-tiny --tokenizer tokenizer --data text.txt --out run --steps 3 --batch 2 --seq-len 8";
    workspace.expect(0, &format!("{train} --stop-after 1"));
    workspace.expect(0, &format!("{train} --stop-after 2 --tp 2"));
    workspace.expect(0, "train run/config.toml");
    workspace.expect(0, "checkpoint export run --to exported");
    let config: Value = serde_json::from_str(&workspace.read("exported/config.json")).unwrap();
    assert_eq!(config["vocab_size"], 280);
    assert_eq!(
        config["eos_token_id"],
        tokenizer.encode("<|endoftext|>").unwrap()[0]
    );

    // A size that the user states is meant.
    workspace.assert_refused(
        &format!("{train} --set model.vocab_size=260"),
        "the model only 260",
    );
}

#[test]
fn a_tokenizer_needs_text_room_for_the_bytes_and_a_folder_of_its_own() {
    let workspace = Workspace::new();
    workspace.write("tokens.bin", [0; 64]);
    workspace.write("empty.txt", "");
    workspace.write("bad.jsonl", "{\"text\": \"fine\"}\n{\"text\": 3}\n");
    workspace.write("taken/notes.txt", "mine");
    for (arguments, expected) in [
        ("text.txt --vocab-size 256 --out new", "give 259 to"),
        (
            "tokens.bin --vocab-size 300 --out new",
            "learns from documents",
        ),
        ("empty.txt --vocab-size 300 --out new", "no text"),
        ("bad.jsonl --vocab-size 300 --out new", "bad.jsonl, line 2"),
        (
            "text.txt --vocab-size 300 --out taken",
            "no new or empty folder",
        ),
        (
            "text.txt --vocab-size 300 --out text.txt",
            "no new or empty folder",
        ),
    ] {
        workspace.assert_refused(&format!("tokenizer train {arguments}"), expected);
    }
    assert!(!workspace.path("new").exists());

    let (_, said) = workspace.expect(0, "tokenizer train text.txt --vocab-size 5000 --out new");
    assert!(said.contains("only enough different words"), "{said}");
}
