//! Checkpoints in a real S3 server. `.ci/s3-tests` starts one on loopback and runs these.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use ashloom_store::*;

use crate::command::{RUN, Workspace, tensors_at};

const KEYS: [(&str, &str); 3] = [
    ("AWS_ACCESS_KEY_ID", "dummy"),
    ("AWS_SECRET_ACCESS_KEY", "dummy-secret"),
    ("AWS_REGION", "us-east-1"),
];

fn server() -> String {
    let port: u16 = std::env::var("ASHLOOM_TEST_S3_PORT")
        .expect("run these tests through .ci/s3-tests")
        .parse()
        .unwrap();
    format!("127.0.0.1:{port}")
}

/// A workspace whose commands reach `address`, with a fresh URL in the test bucket and that URL's location.
fn connect(address: &str) -> (Workspace, String, Location) {
    let mut workspace = Workspace::new();
    let endpoint = format!("http://{address}");
    workspace.1 = KEYS
        .iter()
        .map(|&(name, value)| (name, value.into()))
        .chain([("AWS_ENDPOINT_URL", endpoint.clone())])
        .collect();
    let url = format!(
        "s3://ashloom/run{}",
        workspace.path("").file_name().unwrap().display()
    );
    let settings = [
        ("aws_endpoint", &*endpoint),
        ("aws_access_key_id", KEYS[0].1),
        ("aws_secret_access_key", KEYS[1].1),
    ];
    let location = Location::parse_with(&url, &settings).unwrap();
    (workspace, url, location)
}

#[test]
#[ignore = "needs an S3 server"]
fn a_run_resumes_from_the_store_alone_and_converts() {
    let (workspace, url, location) = connect(&server());
    // Each rank's file has several parts.
    let flags = "--set model.n_inner=50000 --set model.n_layer=1 --tp 2 --save-every 4 --set checkpoint.keep=2 --memory-budget 16MiB";
    workspace.train(&format!("{flags} --out local"));
    workspace.train(&format!(
        "{flags} --out first --set checkpoint.url={url} --stop-after 6"
    ));
    // The run keeps its URL.
    assert!(
        workspace
            .train(&format!("{flags} --out first --stop-after 6"))
            .contains("already at step 6")
    );
    workspace.train(&format!("{flags} --out second --set checkpoint.url={url}"));
    assert!(!workspace.path("second/checkpoints").exists());
    assert_eq!(workspace.metrics("second"), workspace.metrics("local")[6..]);
    let series = Series::new(location.join("checkpoints"));
    assert_eq!(series.steps().unwrap(), [8, 12]);
    assert!(tensors_at(series.at(12)) == workspace.tensors("local", 12));

    for command in [
        "verify second".into(),
        format!("reshard {url} --to copy --dp 2"),
        format!("export copy --to {url}/exported"),
        format!("import {url}/exported --to weights"),
    ] {
        workspace.expect(0, &format!("checkpoint {command}"));
    }
    let eval = |model: &str| {
        workspace
            .expect(
                0,
                &format!("eval {model} --data text.txt --seq-len 16 --json"),
            )
            .0
    };
    assert!(eval("weights") == eval("local") && eval(&url) == eval("local"));
    workspace.assert_refused(
        &format!("{RUN} --out small --set checkpoint.url={url} --memory-budget 8MiB"),
        "cannot hold two parts",
    );
    assert!(!workspace.path("small").exists());
}

#[test]
#[ignore = "needs an S3 server"]
fn damage_and_rollbacks_are_shelved() {
    let (workspace, url, location) = connect(&server());
    let flags = format!("--out run --save-every 4 --set checkpoint.url={url}");
    let series = Series::new(location.join("checkpoints"));
    workspace.train(&format!("{flags} --stop-after 8"));
    let shard = series
        .at(8)
        .list()
        .unwrap()
        .into_iter()
        .find(|name| name.starts_with("shard"))
        .unwrap();
    series.at(8).join(shard).replace(b"overwritten").unwrap();
    assert!(workspace.train(&flags).contains("fell back"));
    let first = tensors_at(series.at(12));

    workspace.train(&format!(
        "{flags} --resume-from {url}/checkpoints/step-00000008"
    ));
    assert!(
        tensors_at(series.root().join("superseded/step-00000012")) == first
            && tensors_at(series.at(12)) == first
    );
    assert_eq!(
        series.root().join("damaged").list().unwrap(),
        ["step-00000008"]
    );
}

#[test]
#[ignore = "needs an S3 server"]
fn a_wrong_key_or_url_is_named_before_any_step() {
    let (mut workspace, url, _) = connect(&server());
    workspace.1.push(("AWS_SECRET_ACCESS_KEY", "wrong".into()));
    let said = workspace
        .expect(1, &format!("{RUN} --out run --set checkpoint.url={url}"))
        .1;
    assert!(
        said.contains(&url) && said.contains("the credentials") && !workspace.path("run").exists(),
        "{said}"
    );
    workspace.assert_refused(
        &format!("{RUN} --out run --set checkpoint.url=s3://"),
        "name a bucket",
    );
}

/// Uploads a tensor of 12 MiB, all `value`, that `abandons` halfway if asked to.
fn upload(series: &Series, step: u64, value: f32, abandons: bool) -> Result<Manifest> {
    let mut manifest = Manifest::default();
    manifest.tensors.insert(
        "w".into(),
        TensorRecord::new(Dtype::F32, vec![3 << 20], SplitRule::whole(0)),
    );
    let source = |_: &str, region: &Region, out: &mut [f32]| {
        out.fill(value);
        if abandons && region.window().start > 2 << 20 {
            Err(Error::Request("abandoned".into()))
        } else {
            Ok(())
        }
    };
    manifest.files = write_shard(
        &series.staging(step),
        &manifest,
        0,
        "16MiB".parse()?,
        source,
    )?
    .files;
    Ok(manifest)
}

#[test]
#[ignore = "needs an S3 server"]
fn a_stale_writer_and_an_abandoned_upload_harm_nothing() {
    let (_, _, location) = connect(&server());
    let stale = Series::new(location.clone());
    let fresh = Series::new(location);
    let keep_one = Retention::new(1, 0);
    let value_at = |step| {
        tensors_at(fresh.at(step))["w"]
            .iter()
            .copied()
            .reduce(|a, b| if a == b { a } else { f32::NAN })
    };
    stale.take_over().unwrap();
    stale
        .commit(1, upload(&stale, 1, 1.0, false).unwrap(), keep_one)
        .unwrap();
    upload(&stale, 2, 1.0, true).unwrap_err();
    let before_takeover = upload(&stale, 3, 1.0, false).unwrap();

    fresh.take_over().unwrap();
    assert!(fresh.steps().unwrap() == [1] && fresh.at(3).list().unwrap().is_empty());
    // The stale writer uploads the same step after the new one has, and tries to commit before and after it.
    let ours = upload(&fresh, 2, 2.0, false).unwrap();
    let theirs = upload(&stale, 2, 1.0, false).unwrap();
    assert!(matches!(
        stale.commit(2, theirs.clone(), keep_one),
        Err(Error::TakenOver(_))
    ));
    // Its last check passed just before the takeover, so this manifest gets in, naming files that are gone.
    before_takeover.commit(&stale.at(3)).unwrap();
    fresh.commit(2, ours, keep_one).unwrap();
    assert!(matches!(theirs.commit(&stale.at(2)), Err(Error::Exists(_))));
    assert_eq!(value_at(2), Some(2.0));

    fresh
        .commit(3, upload(&fresh, 3, 3.0, false).unwrap(), keep_one)
        .unwrap();
    assert_eq!((fresh.steps().unwrap(), value_at(3)), (vec![3], Some(3.0)));
}

/// Forwards to the server, but drops the first reply to each kind of request that ends a write, and refuses a few.
fn unreliable_proxy(faults: Arc<[AtomicUsize; 3]>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let serve =
        move |mut client: TcpStream, faults: Arc<[AtomicUsize; 3]>| -> std::io::Result<()> {
            let mut server = TcpStream::connect(server())?;
            let loses_reply = Arc::new(AtomicUsize::new(0));
            let mut replies = server.try_clone()?;
            let mut to_client = client.try_clone()?;
            let lost = loses_reply.clone();
            thread::spawn(move || {
                let mut bytes = [0; 16_384];
                while let Ok(len @ 1..) = replies.read(&mut bytes) {
                    if lost.load(SeqCst) > 0 || to_client.write_all(&bytes[..len]).is_err() {
                        break;
                    }
                }
                to_client.shutdown(Shutdown::Both)
            });
            let mut bytes = [0; 16_384];
            while let len @ 1.. = client.read(&mut bytes)? {
                let line = String::from_utf8_lossy(
                    bytes[..len]
                        .split(|&byte| byte == b'\r')
                        .next()
                        .unwrap_or_default(),
                );
                let is = |method: &str, part: &str, fault: usize, times| {
                    line.starts_with(method)
                        && line.contains(part)
                        && faults[fault].fetch_add(1, SeqCst) < times
                };
                if is("HEAD /", ".safetensors", 2, 2) {
                    return client.write_all(
                        b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
                    );
                }
                loses_reply.fetch_add(
                    usize::from(is("PUT /", MANIFEST, 0, 1) || is("POST /", "uploadId=", 1, 1)),
                    SeqCst,
                );
                server.write_all(&bytes[..len])?;
            }
            server.shutdown(Shutdown::Both)
        };
    thread::spawn(move || {
        for client in listener.incoming().flatten().take(500) {
            let faults = faults.clone();
            thread::spawn(move || serve(client, faults));
        }
    });
    address
}

#[test]
#[ignore = "needs an S3 server"]
fn lost_replies_and_refusals_are_ridden_out() {
    let faults = Arc::<[AtomicUsize; 3]>::default();
    let series = Series::new(connect(&unreliable_proxy(faults.clone())).2);
    series.take_over().unwrap();
    series
        .commit(
            1,
            upload(&series, 1, 7.0, false).unwrap(),
            Retention::new(1, 0),
        )
        .unwrap();
    assert!(
        tensors_at(series.at(1))["w"]
            .iter()
            .all(|&value| value == 7.0)
    );
    let seen = faults.each_ref().map(|count| count.load(SeqCst));
    assert!(seen[0] >= 1 && seen[1] >= 1 && seen[2] >= 3, "{seen:?}");
}

#[test]
#[ignore = "needs an S3 server"]
fn keys_come_from_a_profile_and_foreign_objects_stay() {
    let (mut workspace, url, location) = connect(&server());
    let [(_, id), (_, secret), _] = KEYS;
    workspace.write(
        ".aws/credentials",
        format!(
            "[default]\naws_access_key_id = wrong\naws_secret_access_key = wrong\n\n\
         [lab]\r\naws_access_key_id = {id}\r\naws_secret_access_key={secret}\r\n"
        ),
    );
    workspace.write(
        ".aws/config",
        "[profile lab]\nregion = us-east-1\ns3 =\n  addressing_style = path\n",
    );
    workspace.1.retain(|(name, _)| *name == "AWS_ENDPOINT_URL");
    workspace
        .1
        .push(("HOME", workspace.path("").display().to_string()));
    // Should the profile be missed, the client must not ask a cloud for keys.
    workspace
        .1
        .push(("AWS_METADATA_ENDPOINT", format!("http://{}", server())));

    workspace.1.push(("AWS_PROFILE", "absent".into()));
    workspace.assert_refused(
        &format!("checkpoint export model.json --to {url}"),
        "`absent` has no keys",
    );
    workspace.1.push(("AWS_PROFILE", "lab".into()));

    let foreign = [
        "model/ema.safetensors",
        "checkpoints/step-00000001/notes.txt",
    ];
    for name in foreign {
        location.join(name).replace(b"mine").unwrap();
    }
    workspace.train(&format!(
        "--out run --set checkpoint.url={url} --stop-after 4 --save-every 1 --set checkpoint.keep=1"
    ));
    for command in ["import", "export", "export"] {
        workspace.expect(
            0,
            &format!("checkpoint {command} run --to {url}/model --overwrite"),
        );
    }
    workspace.assert_refused(
        &format!("checkpoint import run --to {url} --overwrite"),
        "belongs to a run",
    );

    for name in foreign {
        assert_eq!(location.join(name).read(100).unwrap(), b"mine");
    }
    assert_eq!(
        Series::new(location.join("checkpoints")).steps().unwrap(),
        [1, 4]
    );
    assert!(!location.join("model/manifest.json").is_file().unwrap());
}
