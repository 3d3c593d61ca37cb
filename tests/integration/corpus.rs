//! From files as people save them to tokens: `ashloom prepare`, the cache, and token files.

use std::fs;
use std::io::Write;

use ashloom::prelude::*;
use ashloom::train::{Tokenizer, data};

use crate::command::Workspace;
use crate::common::*;

pub const KINDS: [&str; 3] = ["byte-level", "prepended", "metaspace"];
const END: u16 = 1;
const DOCUMENTS: [&str; 3] = ["the loom", "café\n日本語", "🦀"];

fn ids_in(bytes: &[u8]) -> Vec<u16> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|id| u16::from_le_bytes(*id))
        .collect()
}

fn text_fixture(name: &str) -> String {
    fixture("text").join(name).display().to_string()
}

fn prepared(workspace: &Workspace, inputs: &str, kind: &str) -> Vec<u16> {
    workspace.expect(
        0,
        &format!(
            "prepare {inputs} --tokenizer {} --out out/a --overwrite",
            text_fixture(kind)
        ),
    );
    ids_in(&fs::read(workspace.path("out/a.bin")).unwrap())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder
        .write_all(bytes)
        .and_then(|()| encoder.finish())
        .unwrap()
}

#[test]
fn a_text_cut_into_pieces_gives_the_python_packages_ids_for_the_whole() {
    let workspace = Workspace::new();
    let corpus = text_fixture("corpus.txt");
    workspace.write(
        "one.jsonl",
        serde_json::json!({"text": fs::read_to_string(&corpus).unwrap()}).to_string(),
    );
    for kind in KINDS {
        let expected = [
            ids_in(&fs::read(text_fixture(&format!("{kind}/corpus.ids"))).unwrap()),
            vec![END],
        ]
        .concat();
        for threads in [1, 3] {
            let got = prepared(
                &workspace,
                &format!("{corpus} one.jsonl --threads {threads}"),
                kind,
            );
            assert!(got == expected.repeat(2), "{kind}");
        }
    }
}

#[test]
fn every_format_and_way_of_saving_gives_the_same_documents() {
    let workspace = Workspace::new();
    let tokenizer = Tokenizer::from_file(text_fixture(KINDS[0])).unwrap();
    let framed = |text| [vec![0], tokenizer.encode(text).unwrap(), vec![END.into()]].concat();
    let expected: Vec<u16> = DOCUMENTS
        .into_iter()
        .flat_map(framed)
        .map(|id| id as u16)
        .collect();

    let lines = DOCUMENTS.map(|text| serde_json::json!({"id": 1, "body": text}).to_string());
    let clean = lines.join("\n") + "\n";
    let untidy = format!(
        "\u{feff}\r\n{}\r\n{{\"body\": null}}\r\n{{\"body\": \"\"}}\r\n \r\n\u{feff}{}",
        lines[0],
        lines[1..].join("\r\n")
    );
    let (head, tail) = clean.as_bytes().split_at(30);
    let files: [(&str, Vec<u8>); 7] = [
        ("clean.jsonl", clean.clone().into()),
        ("UNTIDY.JSONL", untidy.clone().into()),
        (
            "wide.ndjson",
            untidy.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
        ("two-members.json.gz", [gzip(head), gzip(tail)].concat()),
        (
            "a.jsonl.zst",
            zstd::encode_all(clean.as_bytes(), 1).unwrap(),
        ),
        ("unpacked.jsonl.gz", clean.clone().into()),
        ("set/é t/part.json", clean.clone().into()),
    ];
    files
        .iter()
        .for_each(|(name, bytes)| workspace.write(name, bytes));
    let strays: [(&str, &[u8]); 6] = [
        ("README.md", b"About"),
        ("dataset_info.json", b"{\"body\": \"no\"}"),
        (".DS_Store", b"no"),
        (".git/HEAD", b"no"),
        ("logo.png", b"\x89PNG\0"),
        ("weights.bin", b"ab"),
    ];
    strays
        .iter()
        .for_each(|(name, bytes)| workspace.write(&format!("set/{name}"), bytes));
    workspace.write("texts/a.TXT", DOCUMENTS[0]);
    workspace.write("texts/b/empty.txt", "");
    workspace.write(
        "texts/b/x.txt.gz",
        gzip(DOCUMENTS[1].replace('\n', "\r\n").as_bytes()),
    );
    workspace.write("texts/c", format!("\u{feff}{}", DOCUMENTS[2]));

    let mut inputs: Vec<String> = files[..6]
        .iter()
        .map(|file| file.0)
        .chain(["set", "texts"])
        .map(Into::into)
        .collect();
    if cfg!(feature = "parquet") {
        inputs.extend(
            ["snappy", "zstd", "gzip"].map(|codec| text_fixture(&format!("{codec}.parquet"))),
        );
    }
    for input in inputs {
        assert_eq!(
            prepared(&workspace, &format!("{input} --field body"), KINDS[0]),
            expected,
            "{input}"
        );
    }

    // The index, as Megatron reads it.
    let lens = DOCUMENTS.map(|text| framed(text).len() as u64);
    let wide = |numbers: &[u64]| {
        numbers
            .iter()
            .flat_map(|number| number.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let index = [
        [&b"MMIDIDX\0\0"[..], &wide(&[1]), &[8], &wide(&[3, 4])].concat(),
        lens.map(|len| (len as i32).to_le_bytes()).concat(),
        wide(&[0, 2 * lens[0], 2 * (lens[0] + lens[1]), 0, 1, 2, 3]),
    ];
    assert_eq!(
        fs::read(workspace.path("out/a.idx")).unwrap(),
        index.concat()
    );
}

#[test]
fn bad_text_is_refused_by_file_and_line_and_the_earlier_output_stays() {
    let workspace = Workspace::new();
    workspace.expect(0, "prepare text.txt --tokenizer bytes --out out/a");
    let whole = gzip(workspace.read("text.txt").as_bytes());
    let cases: [(&str, &[u8], &str); 11] = [
        (
            "a.jsonl",
            b"{\"text\": \"a\"}\n\n{\"text\": \"b",
            "a.jsonl, line 3, is not valid JSON",
        ),
        (
            "a.jsonl",
            b"{\"text\": \"a\"}\n{\"body\": \"b\"}",
            "line 2, has no field `text`, only `body`",
        ),
        (
            "a.jsonl",
            b"{\"text\": 3}",
            "line 1, has a number as `text`",
        ),
        ("a.jsonl", b"\"a\"", "line 1, is no JSON object"),
        (
            "a.jsonl",
            b"{\"text\": \"a\"}\n{\"text\": \"caf\xe9\"}",
            "line 2, is not valid UTF-8",
        ),
        (
            "a.jsonl",
            b"{\"prompt\": \"a\", \"completion\": \"b\"}",
            "give it to `ashloom train` as it is",
        ),
        ("a.json", b"[\n{\"text\": \"a\"}", "it is cut short"),
        (
            "a.txt.gz",
            &whole[..whole.len() / 2],
            "damaged or cut short",
        ),
        ("a.parquet", b"PAR1 and no more", "a.parquet"),
        ("a.bin", b"ab", "is a token file already"),
        ("a.txt", b"", "holds no text"),
    ];
    for (name, bytes, expected) in cases {
        workspace.write(name, bytes);
        workspace.assert_refused(
            &format!("prepare {name} --tokenizer bytes --out out/a --overwrite"),
            expected,
        );
    }
    workspace.write("long.txt", "a".repeat(9 << 20));
    let tokenizer = text_fixture(KINDS[0]);
    for (flags, expected) in [
        (
            format!("long.txt --tokenizer {tokenizer} --out out/b"),
            "longer than the limit of 8 MiB",
        ),
        (
            format!("text.txt --tokenizer {tokenizer} --out out/b --end-of-text <x>"),
            "no token `<x>`",
        ),
        (
            "text.txt --tokenizer bytes --out out/a".into(),
            "add --overwrite",
        ),
        (
            "text.txt --tokenizer bytes --out out/".into(),
            "give a prefix such as out/corpus",
        ),
    ] {
        workspace.assert_refused(&format!("prepare {flags}"), expected);
    }
    assert_eq!(workspace.list("out"), ["a.bin", "a.idx"]);
    assert_eq!(fs::read(workspace.path("out/a.bin")).unwrap().len(), 1500);
}

#[test]
fn text_is_tokenized_once_and_known_by_its_tokens_not_its_path() {
    let workspace = Workspace::new();
    let text = fs::read_to_string(text_fixture("corpus.txt"))
        .unwrap()
        .repeat(25);
    workspace.write("large.txt", &text);
    let run = "train --model model.json --steps 4 --seq-len 16";
    let cached = || -> Vec<_> {
        let modified = |name| {
            workspace
                .path(&format!(".cache/{name}"))
                .metadata()
                .unwrap()
                .modified()
                .unwrap()
        };
        workspace.list(".cache").into_iter().map(modified).collect()
    };
    workspace.expect(
        0,
        &format!("{run} --data large.txt --out run --stop-after 1"),
    );
    let first = cached();
    workspace.expect(
        0,
        &format!("{run} --data ./large.txt --out run --stop-after 2"),
    );
    assert_eq!((cached(), first.len()), (first, 2));

    workspace.expect(0, "prepare large.txt --tokenizer bytes --out moved");
    workspace.expect(0, &format!("{run} --data moved --out run"));
    workspace.expect(
        0,
        &format!("{run} --data moved.bin moved.idx --out unbroken"),
    );
    assert_eq!(workspace.metrics("run"), workspace.metrics("unbroken"));

    workspace.write("large.txt", text.replace("loom", "LOOM"));
    workspace.assert_refused(
        &format!("{run} --data large.txt --out run"),
        "the training data was",
    );
}

#[test]
fn token_files_of_each_kind_join_into_samples() {
    let workspace = Workspace::new();
    let header = [20_240_801u32, 7, 2].map(u32::to_le_bytes).concat();
    let index = [
        &b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0\x04"[..],
        &[1u64, 2].map(u64::to_le_bytes).concat(),
        &[3, 0, 0, 0],
    ];
    workspace.write("tokens/README.md", "About");
    workspace.write("tokens/a.BIN", [1, 0, 2, 1, 3, 0]);
    workspace.write(
        "tokens/b.bin",
        [&header[..], &[0; 1012], &[4, 0, 1, 0, 9, 0, 0, 0]].concat(),
    );
    workspace.write("tokens/c.bin", [6, 0, 0, 0, 7, 0, 0, 0, 8, 0, 0, 0]);
    workspace.write(
        "tokens/c.idx",
        [index.concat(), [0u64, 0, 1].map(u64::to_le_bytes).concat()].concat(),
    );
    let source = ModelSource::fresh(&llama(1, |model| model.vocab_size = 70_000)).unwrap();
    let mut config = RunConfig::default();
    config.data.paths = vec![workspace.path("tokens")];
    config.run.seq_len = Some(3);
    config.data.document_end = Some(9);

    let samples = data::open(&source, &config).unwrap();
    let mut expected = Sample::next_token(&[65_540, 9, 6, 7]);
    expected.documents = Some(vec![0, 0, 1]);
    assert_eq!(
        (samples.count(), samples.sample(0).unwrap().inputs),
        (2, vec![1, 258, 3])
    );
    assert_eq!(samples.sample(1).unwrap(), expected);

    for (name, bytes, expected) in [
        (
            "c.bin",
            vec![0; 8],
            "c.bin has 8 bytes, and not the 12 that its index states",
        ),
        (
            "c.idx",
            index.concat(),
            "c.idx is no Megatron index: it is cut short",
        ),
        (
            "b.bin",
            [&header[..], &[0; 1016]].concat(),
            "b.bin has 1028 bytes, and not the 1032",
        ),
    ] {
        workspace.write(&format!("tokens/{name}"), bytes);
        let message = data::open(&source, &config).err().unwrap().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_trillion_tokens_start_at_once() {
    let workspace = Workspace::new();
    fs::File::create(workspace.path("sparse.bin"))
        .unwrap()
        .set_len(2_000_000_000_002)
        .unwrap();
    let (_, log) = workspace.expect(
        0,
        "train --model model.json --data sparse.bin --out run --steps 2 --seq-len 16",
    );
    assert!(log.contains("on 62500000000 samples"), "{log}");
}
