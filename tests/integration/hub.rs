//! Models by name, from a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use crate::command::Workspace;
use crate::common::*;

const COMMITS: [&str; 2] = [
    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
    "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb",
];

#[derive(Default)]
struct Hub {
    /// Which commit `main` is. The first holds the sharded fixture, and the second Qwen3's.
    main: usize,
    fails_downloads: bool,
    /// The status of every answer, or 0 for no answer at all.
    outage: Option<u16>,
    downloads: Vec<String>,
}

fn answer(stream: &mut TcpStream, hub: &Mutex<Hub>) {
    let request: Vec<_> = BufReader::new(&*stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let [method, path, ..] = request[0].split(' ').collect::<Vec<_>>()[..] else {
        return;
    };
    let [_, _, name, _, revision, file] = path.splitn(6, '/').collect::<Vec<_>>()[..] else {
        return;
    };
    let mut hub = hub.lock().unwrap();
    let commit = [
        ("main", hub.main),
        ("v2", 1),
        (COMMITS[0], 0),
        (COMMITS[1], 1),
    ]
    .into_iter()
    .find(|known| known.0 == revision);
    let folder = commit.map(|(_, commit)| {
        if name == "words" {
            "text/byte-level"
        } else {
            ["llama-scaled", "qwen3"][commit]
        }
    });
    let (status, body) = match folder.and_then(|folder| fs::read(fixture(folder).join(file)).ok()) {
        _ if name == "silent" || hub.outage == Some(0) => {
            return std::mem::forget(stream.try_clone());
        }
        _ if let Some(status) = hub.outage => (status, Vec::new()),
        _ if name == "gated" && !request.iter().any(|line| line.ends_with("Bearer dummy")) => {
            (401, Vec::new())
        }
        Some(_) if method == "GET" && hub.fails_downloads => (403, b"expired".to_vec()),
        Some(body) => (200, body),
        None => (404, Vec::new()),
    };
    let commit = COMMITS[commit.map_or(0, |(_, commit)| commit)];
    let len = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {len}\r\netag: \"{}-{}\"\r\nx-repo-commit: {commit}\r\n\r\n",
        &commit[..1],
        file.replace('/', "-")
    );
    hub.downloads
        .extend((method == "GET").then(|| file.to_owned()));
    let _ =
        stream.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat());
}

fn with_hub() -> (Workspace, Arc<Mutex<Hub>>) {
    let mut workspace = Workspace::new();
    let hub = Arc::<Mutex<Hub>>::default();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    workspace.1 = vec![
        (
            "HF_ENDPOINT",
            format!("http://{}", listener.local_addr().unwrap()),
        ),
        ("HF_HOME", workspace.path(".home").display().to_string()),
        ("HF_HUB_OFFLINE", "0".into()),
        ("HF_TOKEN", String::new()),
        ("NO_PROXY", "127.0.0.1".into()),
    ];
    workspace.write(
        "ids.bin",
        (0..200u16)
            .flat_map(|at| (at * at % 37).to_le_bytes())
            .collect::<Vec<_>>(),
    );
    let served = hub.clone();
    thread::spawn(move || {
        listener
            .incoming()
            .map_while(Result::ok)
            .for_each(|mut stream| answer(&mut stream, &served))
    });
    (workspace, hub)
}

fn score(workspace: &Workspace, model: impl std::fmt::Display) -> String {
    workspace
        .expect(
            0,
            &format!("eval {model} --data ids.bin --seq-len 8 --json"),
        )
        .0
}

#[test]
fn a_name_gives_the_published_model_downloaded_once_and_then_offline() {
    let (mut workspace, hub) = with_hub();
    let expected = score(&workspace, fixture("llama-scaled").display());
    assert_eq!(
        [
            score(&workspace, "lab/model"),
            score(&workspace, "lab/model@main")
        ],
        [&*expected; 2]
    );
    let shards = [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ];
    assert_eq!(
        hub.lock().unwrap().downloads,
        [
            &[
                "config.json",
                "generation_config.json",
                "model.safetensors.index.json"
            ][..],
            &shards
        ]
        .concat()
    );
    assert_eq!(
        workspace.read(".hub/models--lab--model/refs/main"),
        COMMITS[0]
    );
    assert_eq!(
        score(&workspace, "lab/model@v2"),
        score(&workspace, fixture("qwen3").display())
    );
    workspace.expect(0, "prepare text.txt --tokenizer lab/words --out tokens");

    hub.lock().unwrap().main = 1;
    workspace.1.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(score(&workspace, "lab/model"), expected);
    workspace.assert_refused("eval lab/other --data ids.bin", "without HF_HUB_OFFLINE");
}

#[test]
fn showing_data_downloads_no_weights() {
    let (workspace, hub) = with_hub();
    let (shown, _) = workspace.expect(0, "data show --model lab/model --data ids.bin --seq-len 8");
    assert!(shown.contains("sample 1: 8 targets"), "{shown}");
    assert_eq!(
        hub.lock().unwrap().downloads,
        ["config.json", "generation_config.json"]
    );
}

#[test]
fn a_run_records_its_commit_and_resumes_after_the_branch_has_moved() {
    let (workspace, hub) = with_hub();
    let run = "train --model lab/model --data ids.bin --seq-len 8 --steps 4";
    workspace.expect(0, &format!("{run} --out unbroken"));
    workspace.expect(0, &format!("{run} --out run --stop-after 2"));
    hub.lock().unwrap().main = 1;
    workspace.expect(0, &format!("{run} --out run"));
    assert!(
        workspace
            .read("run/config.toml")
            .contains(&format!("model = \"lab/model@{}\"", COMMITS[0]))
    );
    workspace.expect(0, "train run/config.toml --out again");
    assert_eq!(
        [workspace.metrics("run"), workspace.metrics("again")],
        [0; 2].map(|_| workspace.metrics("unbroken"))
    );
}

#[test]
fn failures_name_their_remedy_and_spoil_no_cache() {
    let (mut workspace, hub) = with_hub();
    workspace.assert_refused(
        "eval lab/model@nothing --data ids.bin",
        "check the name and the revision",
    );
    workspace.assert_refused("eval lab/gated --data ids.bin", "set HF_TOKEN");
    workspace.write("runs/first/note", "");
    workspace.assert_refused("eval runs/frist --data ids.bin", "check the path");

    hub.lock().unwrap().fails_downloads = true;
    assert!(
        workspace
            .expect(1, "eval lab/model --data ids.bin")
            .1
            .contains("the server sent something else")
    );
    hub.lock().unwrap().fails_downloads = false;
    workspace.1.push(("HF_TOKEN", "dummy".into()));
    assert_eq!(
        score(&workspace, "lab/model"),
        score(&workspace, "lab/gated")
    );

    workspace.1.push(("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()));
    assert!(
        workspace
            .expect(1, "eval lab/silent --data ids.bin")
            .1
            .contains("nothing came for 1 s")
    );
}

#[test]
fn a_cached_model_is_used_whatever_keeps_the_hub_from_answering() {
    let (mut workspace, hub) = with_hub();
    let expected = score(&workspace, "lab/tiny");
    workspace.1.push(("HF_HUB_DOWNLOAD_TIMEOUT", "2".into()));
    for status in [0, 401, 403, 429] {
        hub.lock().unwrap().outage = Some(status);
        assert_eq!(score(&workspace, "lab/tiny"), expected, "{status}");
    }
}
