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
    /// The status and the text that a download gets in place of its file.
    wrong_download: Option<(u16, &'static str)>,
    /// The status of every answer, or 0 for no answer at all.
    outage: Option<u16>,
    /// The address of another server, which weights are redirected to.
    storage: Option<String>,
    has_storage_seen_token: bool,
    /// The most bytes of a file that one connection carries before it breaks.
    bytes_per_connection: Option<usize>,
    /// What every file's tag begins with.
    etag_prefix: &'static str,
    /// The method and the file of each request to the hub itself.
    requests: Vec<(String, String)>,
}

impl Hub {
    fn files_asked_by(&self, method: &str) -> Vec<&str> {
        let matching = self.requests.iter().filter(|request| request.0 == method);
        matching.map(|request| request.1.as_str()).collect()
    }
}

fn answer(stream: &mut TcpStream, hub: &Mutex<Hub>, is_storage: bool) {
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
    let has_token = request.iter().any(|line| line.ends_with("Bearer dummy"));
    let range_start = request.iter().find_map(|line| {
        let range = line.strip_prefix("range: bytes=")?;
        range.trim_end_matches('-').parse::<usize>().ok()
    });

    let mut hub = hub.lock().unwrap();
    if is_storage {
        hub.has_storage_seen_token |= has_token;
    } else {
        hub.requests.push((method.into(), file.into()));
    }
    let revisions = [
        ("main", hub.main),
        ("v2", 1),
        ("refs%2Fpr%2F1", 1),
        (COMMITS[0], 0),
        (COMMITS[1], 1),
    ];
    let commit = revisions.iter().find(|known| known.0 == revision);
    let commit = commit.map(|known| known.1);
    let folder = commit.map(|commit| match name {
        "words" => "text/byte-level",
        _ => ["llama-scaled", "qwen3"][commit],
    });
    let contents = folder.and_then(|folder| fs::read(fixture(folder).join(file)).ok());
    let hash = COMMITS[commit.unwrap_or(0)];
    let etag = format!(
        "{}{}-{}",
        hub.etag_prefix,
        &hash[..1],
        file.replace('/', "-")
    );

    let (status, headers, body) = match contents {
        _ if name == "silent" || hub.outage == Some(0) => {
            return std::mem::forget(stream.try_clone());
        }
        _ if let Some(status) = hub.outage => (status, String::new(), Vec::new()),
        _ if name == "gated" && !has_token && !is_storage => (401, String::new(), Vec::new()),
        None if commit.is_some() => (404, "x-error-code: EntryNotFound\r\n".into(), Vec::new()),
        None => (404, "x-error-code: RevisionNotFound\r\n".into(), Vec::new()),
        // The real hub redirects the name of a renamed repository, and a large file.
        Some(_) if name == "renamed" => {
            let location = format!("location: {}\r\n", path.replace("renamed", "model"));
            (307, location, b"moved".to_vec())
        }
        Some(body)
            if let Some(storage) = &hub.storage
                && file.ends_with(".safetensors")
                && !is_storage =>
        {
            let headers = format!(
                "location: {storage}{path}\r\nx-linked-size: {}\r\nx-linked-etag: \"large-{etag}\"\r\n",
                body.len()
            );
            (302, headers, b"found".to_vec())
        }
        Some(_) if let (Some((status, text)), "GET") = (hub.wrong_download, method) => {
            (status, String::new(), text.into())
        }
        Some(body) if let Some(start) = range_start => (206, String::new(), body[start..].into()),
        Some(body) => (200, String::new(), body),
    };
    let len = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {len}\r\netag: W/\"{etag}\"\r\nx-repo-commit: {hash}\r\n{headers}\r\n"
    );
    let sent_len = match method {
        "GET" => len.min(hub.bytes_per_connection.unwrap_or(len)),
        _ => 0,
    };
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent_len]].concat());
}

/// Answers on a new port of loopback, and returns its address.
fn serve(hub: &Arc<Mutex<Hub>>, is_storage: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let hub = hub.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            answer(&mut stream, &hub, is_storage);
        }
    });
    address
}

fn with_hub() -> (Workspace, Arc<Mutex<Hub>>) {
    let mut workspace = Workspace::new();
    let hub = Arc::<Mutex<Hub>>::default();
    workspace.1 = vec![
        ("HF_ENDPOINT", serve(&hub, false)),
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
        hub.lock().unwrap().files_asked_by("GET"),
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
        hub.lock().unwrap().files_asked_by("GET"),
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

    for (wrong_download, cause) in [
        ((403, "expired"), "the server answered 403"),
        ((200, "please log in"), "the server sent something else"),
    ] {
        hub.lock().unwrap().wrong_download = Some(wrong_download);
        let (_, message) = workspace.expect(1, "eval lab/model --data ids.bin");
        assert!(message.contains(cause), "{message}");
        let blobs = fs::read_dir(workspace.path(".hub/models--lab--model/blobs"));
        assert_eq!(blobs.unwrap().count(), 0);
    }
    hub.lock().unwrap().wrong_download = None;

    // A tag becomes a file's name, so it must not lead out of the cache.
    hub.lock().unwrap().etag_prefix = "../";
    let (_, message) = workspace.expect(1, "eval lab/model --data ids.bin");
    assert!(message.contains("sent something else"), "{message}");
    hub.lock().unwrap().etag_prefix = "";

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

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let (mut workspace, hub) = with_hub();
    let storage = serve(&hub, true);
    hub.lock().unwrap().storage = Some(storage);
    workspace.1.push(("HF_TOKEN", "dummy".into()));

    let expected = score(&workspace, fixture("qwen3").display());
    assert_eq!(score(&workspace, "lab/gated@refs/pr/1"), expected);
    assert_eq!(score(&workspace, "lab/renamed@v2"), expected);
    assert!(!hub.lock().unwrap().has_storage_seen_token);
    let blob = workspace.path(".hub/models--lab--gated/blobs/large-b-model.safetensors");
    assert!(blob.is_file());
}

#[test]
fn a_download_goes_on_after_broken_connections_unless_they_bring_nothing() {
    let (workspace, hub) = with_hub();
    hub.lock().unwrap().bytes_per_connection = Some(0);
    let (_, message) = workspace.expect(1, "eval lab/model@v2 --data ids.bin");
    assert!(message.contains("cannot download config.json"), "{message}");

    let weights = fixture("qwen3").join("model.safetensors");
    let fifth = weights.metadata().unwrap().len().div_ceil(5);
    hub.lock().unwrap().bytes_per_connection = Some(fifth as usize);
    score(&workspace, "lab/model@v2");
    let snapshot = workspace.path(&format!(".hub/models--lab--model/snapshots/{}", COMMITS[1]));
    let downloaded = fs::read(snapshot.join("model.safetensors"));
    assert!(downloaded.unwrap() == fs::read(weights).unwrap());

    let hub = hub.lock().unwrap();
    let mut downloads = hub.files_asked_by("GET");
    downloads.retain(|&file| file == "model.safetensors");
    assert_eq!(downloads.len(), 5);
}

#[test]
fn commands_at_one_time_share_each_download_and_later_ones_ask_only_about_the_branch() {
    let (workspace, hub) = with_hub();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| score(&workspace, "lab/model@v2"));
        }
    });
    assert_eq!(
        hub.lock().unwrap().files_asked_by("GET"),
        ["config.json", "generation_config.json", "model.safetensors"]
    );

    hub.lock().unwrap().requests.clear();
    score(&workspace, format!("lab/model@{}", COMMITS[1]));
    assert_eq!(hub.lock().unwrap().requests, []);
    score(&workspace, "lab/model@v2");
    let mut asked = hub.lock().unwrap().requests.clone();
    asked.dedup();
    assert_eq!(asked, [("HEAD".into(), "config.json".into())]);
}
