//! Ranks as processes of Open MPI's `mpirun`.

use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ashloom::Key;
use ashloom::burn::tensor::{DType, Device, TensorData};
use ashloom::parallel::comm::{Collective, Communicator, Message, self_test};
use ashloom::parallel::{Error, Job};
use ashloom::prelude::*;

use crate::command::{RUN, Workspace};
use crate::common::*;

const ISOLATED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/isolated");
const MPIRUN: &str =
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader";

fn mpirun(workspace: &Workspace, programs: &[(usize, &str)]) -> Command {
    let mut command = workspace.program(ISOLATED, MPIRUN);
    for (index, (ranks, arguments)) in programs.iter().enumerate() {
        command.args((index > 0).then_some(":")).args([
            "-n",
            &ranks.to_string(),
            env!("CARGO_BIN_EXE_ashloom"),
        ]);
        command.args(arguments.split_whitespace());
    }
    command
}

#[track_caller]
fn outputs(output: Output, status: i32) -> (String, String) {
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{stdout}{stderr}");
    (stdout, stderr)
}

#[track_caller]
fn expect(workspace: &Workspace, status: i32, ranks: usize, arguments: &str) -> (String, String) {
    outputs(
        mpirun(workspace, &[(ranks, arguments)]).output().unwrap(),
        status,
    )
}

fn all_reduce(world: &dyn Communicator, lens: &[usize]) -> Result<(), Error> {
    let tensors = lens.iter().map(|&len| Tensor::ones([len], &Device::flex()));
    world
        .start(Collective::AllReduce, tensors.collect())?
        .finish()?;
    Ok(())
}

/// Checks the bits of sums in a bucket of small and large tensors of both types, in a ring of pairs
/// whose communicators each rank needs in another order than its neighbour.
fn check_sums(world: &dyn Communicator) -> Result<(), Error> {
    let rank = world.rank();
    let size = world.size();
    let pair_from = |first: usize| world.subgroup("pair", &[first, (first + 1) % size]);
    let mut pending = Vec::new();
    for pair in [pair_from(rank)?, pair_from((rank + size - 1) % size)?] {
        pending.push(pair.start(
            Collective::AllReduce,
            vec![Tensor::ones([3], &Device::flex())],
        )?);
    }
    for pending in pending {
        assert_eq!(
            pending.finish()?[0].to_data().as_slice::<f32>().unwrap(),
            [2.0; 3]
        );
    }

    let kinds = [
        (5, DType::F32),
        (400_001, DType::F32),
        (0, DType::F32),
        (77, DType::BF16),
        (2, DType::F32),
        (300_000, DType::BF16),
    ];
    let of_rank = |rank: usize| {
        kinds.map(|(len, dtype)| {
            let values =
                (0..len as u64).map(|at| Key::new(at).at(rank as u64).uniform() as f32 - 0.5);
            Tensor::<1>::from_data(TensorData::new(values.collect(), [len]), &Device::flex())
                .cast(dtype)
        })
    };
    let mut sums = of_rank(0).map(|tensor| tensor.cast(DType::F32));
    for other in 1..size {
        for (sum, tensor) in sums.iter_mut().zip(of_rank(other)) {
            *sum = sum.clone() + tensor.cast(DType::F32);
        }
    }

    let run = |collective, tensors| world.start(collective, tensors)?.finish();
    let own = of_rank(rank).to_vec();
    let all_reduced = run(Collective::AllReduce, own.clone())?;
    let shares = run(Collective::ReduceScatter, own.clone())?;
    let gathered = run(
        Collective::AllGather(kinds.map(|(len, _)| len).into()),
        shares,
    )?;
    for (index, (sum, (_, dtype))) in sums.into_iter().zip(kinds).enumerate() {
        let expected = sum.cast(dtype).into_data();
        assert!(all_reduced[index].to_data() == expected && gathered[index].to_data() == expected);
        // An all-reduce may work in place, but never on a tensor that has another owner.
        assert!(own[index].to_data() == of_rank(rank)[index].to_data());
    }
    Ok(())
}

/// One rank of a scenario, in a process of its own.
#[test]
#[ignore = "started by the tests below, under mpirun"]
fn rank_of_a_scenario() {
    let scenario = env::var("SCENARIO").unwrap();
    let job = Job::current().unwrap();
    job.set_deadline(Duration::from_secs(if scenario == "large" {
        60
    } else {
        2
    }));
    // A scenario is played once with the ranks at an exchange, and once at one of MPI's collectives.
    let at_all_reduce = env::var_os("AT_ALL_REDUCE").is_some();
    let train = |world: &dyn Communicator| {
        if at_all_reduce {
            all_reduce(world, &[10])
        } else {
            world.exchange("training", Vec::new()).map(drop)
        }
    };
    let result = launch(job.processes(), Some(1), |world| {
        match (&*scenario, world.rank()) {
            ("conformance", rank) => {
                self_test(&*world, &Device::flex())?;
                let long = |rank: usize| vec![rank as u8; 100_001];
                assert!(
                    world.exchange("long", long(rank))?
                        == (0..world.size()).map(long).collect::<Vec<_>>()
                );
                Ok(())
            }
            ("sums", _) => check_sums(&*world),
            ("longer", 2) => all_reduce(&*world, &[11]),
            ("cut otherwise", 2) => all_reduce(&*world, &[4, 6]),
            ("large", rank) => {
                const LEN: usize = (1 << 29) + 3;
                let value = |at: usize| (at % 1_000_003) as f32;
                if rank == 0 {
                    let tensor = Tensor::from_data(
                        TensorData::new((0..LEN).map(value).collect(), [LEN]),
                        &Device::flex(),
                    );
                    return world.send(1, 0, Message::new(Vec::new(), vec![tensor]));
                }
                let data = world.receive(0, 0)?.tensors.remove(0).into_data();
                assert!(
                    data.as_slice::<f32>()
                        .unwrap()
                        .iter()
                        .copied()
                        .eq((0..LEN).map(value))
                );
                Ok(())
            }
            ("slow", 2) => {
                for _ in 0..25 {
                    thread::sleep(Duration::from_millis(200));
                    world.note_progress();
                }
                train(&*world)
            }
            ("error", 2) => Err(Error::Misuse("no disk".into())),
            ("panic", 2) => panic!("a test's own panic"),
            ("saving", 2) => world.exchange("saving", Vec::new()).map(drop),
            ("cycle", 2) => world.receive(0, 9).map(drop),
            ("early", 2) => Ok(()),
            ("hang" | "absent", 2) => loop {
                thread::park();
            },
            // Each waits for the next, so only rank 1 waits for the one that hangs.
            ("hang", rank) => world.receive((rank + 1) % 4, 0).map(drop),
            _ => train(&*world),
        }
    });
    Job::conclude(
        result.is_err().into(),
        result
            .err()
            .map(|error| move || eprintln!("error: {error}")),
    );
}

fn scenario(name: &str, ranks: usize, status: i32) -> String {
    scenario_with(name, ranks, status, &[])
}

fn scenario_with(name: &str, ranks: usize, status: i32, variables: &[(&str, &str)]) -> String {
    let workspace = Workspace::new();
    let mut command = workspace.program(ISOLATED, &format!("{MPIRUN} -n {ranks}"));
    command.arg(env::current_exe().unwrap()).args([
        "--exact",
        "mpi::rank_of_a_scenario",
        "--ignored",
        "--nocapture",
    ]);
    command.envs(variables.iter().copied());
    let (stdout, stderr) = outputs(command.env("SCENARIO", name).output().unwrap(), status);
    assert_eq!(stdout.matches("running 1 test").count(), ranks);
    assert_eq!(
        stderr.matches("error: ").count(),
        usize::from(status != 0),
        "{stderr}"
    );
    stderr
}

#[test]
fn the_mpi_transport_conforms() {
    [2, 3, 5, 18]
        .into_iter()
        .for_each(|ranks| drop(scenario("conformance", ranks, 0)));
    scenario("large", 2, 0);
    scenario("sums", 3, 0);
}

#[test]
fn a_rank_that_is_missing_from_a_collective_or_makes_another_call_is_named() {
    let at_all_reduce = [("AT_ALL_REDUCE", "1")];
    scenario_with("slow", 4, 0, &at_all_reduce);
    let all_reduce = "`all-reduce of 10 values in world`";
    for (name, expected) in [
        ("error", ["error: rank 2: no disk"; 2]),
        ("saving", ["`saving`", all_reduce]),
        ("longer", ["`all-reduce of 11 values in world`", all_reduce]),
        ("cut otherwise", ["different lengths", all_reduce]),
        (
            "cycle",
            [
                "rank 2 waits for rank 0 at `message`",
                "rank 0 waits for rank 2 at `all-reduce",
            ],
        ),
        ("absent", ["rank 2 (process", "has made no progress for 2s"]),
    ] {
        let stderr = scenario_with(name, 4, 1, &at_all_reduce);
        assert!(
            expected.iter().all(|part| stderr.contains(part)),
            "{name}: {stderr}"
        );
    }
}

#[test]
fn a_rank_that_fails_strays_or_hangs_is_named_and_a_slow_one_is_waited_for() {
    scenario("slow", 4, 0);
    for (name, expected) in [
        ("error", ["error: rank 2: no disk"; 2]),
        ("panic", ["error: rank 2: panicked: a test's own panic"; 2]),
        ("saving", ["`saving`", "`training`"]),
        (
            "cycle",
            [
                "rank 2 waits for rank 0 at `message`",
                "rank 0 waits for rank 2 at `training`",
            ],
        ),
        ("early", ["`the end of the run`", "`training`"]),
        (
            "hang",
            [
                "error: rank 1: rank 2 (process",
                "has made no progress for 2s",
            ],
        ),
    ] {
        let stderr = scenario(name, 4, 1);
        assert!(
            expected.iter().all(|part| stderr.contains(part)),
            "{name}: {stderr}"
        );
    }
}

#[test]
fn processes_give_the_same_bits_as_threads_and_share_their_checkpoints() {
    let workspace = Workspace::new();
    let layouts = [
        (8, 2, "--tp 2 --pp 2"),
        (4, 4, "--zero 3"),
        (4, 2, "--tp 2 --sequence-parallel --zero 1"),
        (2, 1, "--pp 2 --schedule gpipe"),
        (2, 1, "--pp 2 --schedule interleaved --set model.n_layer=4"),
        (4, 2, "--pp 2 --schedule zero-bubble --zero 2"),
        (
            4,
            4,
            "--zero 2 --set parallel.shard_group=2 --set optim.name=muon",
        ),
    ];
    for (index, (ranks, dp, layout)) in layouts.into_iter().enumerate() {
        let threads = format!("threads-{index}");
        let mixed = format!("mixed-{index}");
        workspace.train(&format!("--out {threads} --dp {dp} {layout}"));
        workspace.train(&format!("--out {mixed} --dp {dp} {layout} --stop-after 2"));
        let (stdout, stderr) = expect(
            &workspace,
            0,
            ranks,
            &format!("{RUN} --out {mixed} {layout} --stop-after 10 --save-every 3"),
        );
        assert!(
            stdout.lines().count() == 1 && stderr.matches("step 10/12").count() == 1,
            "{stdout}{stderr}"
        );
        workspace.train(&format!("--out {mixed} --dp {dp} {layout}"));
        assert_eq!(
            workspace.metrics(&mixed),
            workspace.metrics(&threads),
            "{layout}"
        );
        assert!(
            workspace.tensors(&mixed, 12) == workspace.tensors(&threads, 12),
            "{layout}"
        );
        for rank in 0..ranks {
            assert_eq!(
                workspace
                    .read(&format!("{mixed}/logs/workerlog.{rank}"))
                    .matches(&format!("rank {rank} of"))
                    .count(),
                3
            );
        }
    }
    let eval = "eval mixed-0 --data text.txt --seq-len 16 --json --tp 2";
    assert_eq!(
        expect(&workspace, 0, 4, eval).0,
        workspace.expect(0, &format!("{eval} --dp 2")).0
    );
    let report = expect(&workspace, 0, 3, "doctor").0;
    assert!(
        report.contains("3 MPI processes")
            && report.contains("rank 2 on")
            && report.contains("ok: "),
        "{report}"
    );
}

#[test]
fn drawn_layouts_with_experts_and_split_sequences_give_the_same_bits_as_threads() {
    let workspace = Workspace::new().with_experts();
    for case in 0..8 {
        let draw = |name: &str, values: usize| {
            (Key::new(case).named(name).bits() % values as u64) as usize
        };
        let (dp, cp, ep) = [
            (2, 1, 2),
            (1, 2, 2),
            (2, 2, 4),
            (2, 2, 2),
            (1, 3, 3),
            (1, 2, 1),
            (3, 1, 3),
            (4, 1, 2),
        ][case as usize];
        let (others, more) = [
            (1, "--recompute"),
            (2, "--tp 2 --sequence-parallel"),
            (2, "--pp 2 --schedule zero-bubble"),
        ][draw("others", 3)];
        let optimizer = ["adamw", "muon"][draw("optimizer", 2)];
        let layout = format!(
            "--cp {cp} --ep {ep} {more} --zero {} --set optim.name={optimizer} --stop-after 3",
            draw("zero", 4)
        );

        let [threads, processes] = ["threads", "processes"].map(|run| format!("{run}-{case}"));
        workspace.train(&format!("--out {threads} --dp {dp} {layout}"));
        expect(
            &workspace,
            0,
            dp * cp * others,
            &format!("{RUN} --out {processes} {layout}"),
        );
        assert_eq!(
            workspace.metrics(&processes),
            workspace.metrics(&threads),
            "{layout}"
        );
        assert!(
            workspace.tensors(&processes, 3) == workspace.tensors(&threads, 3),
            "{layout}"
        );
    }
}

#[test]
fn an_exact_run_has_one_digest_on_threads_and_on_processes() {
    let workspace = Workspace::new();
    for (case, run) in (0..).zip(crate::exact::runs(&workspace)) {
        // Three tensor-parallel ranks could be summed in another order by each transport.
        let tp = if case == 3 { 3 } else { 1 };
        let run = format!("{run} --exact --tp {tp}");
        workspace.expect(0, &format!("{run} --out threads-{case}"));

        let (ranks, flags) = crate::exact::drawn_flags(100 + case, 4 / tp);
        expect(
            &workspace,
            0,
            ranks * tp,
            &format!("{run} {flags} --out processes-{case}"),
        );
        crate::exact::assert_same_run(
            &workspace,
            &format!("processes-{case}"),
            &format!("threads-{case}"),
        );
    }
}

#[test]
fn ranks_that_disagree_or_do_not_fit_get_one_message() {
    let workspace = Workspace::new();
    workspace.write("other.txt", workspace.read("text.txt").to_uppercase());
    let run = format!("{RUN} --out run");
    for (first, second, expected) in [
        (
            "",
            "--lr 0.5",
            "optim.lr is 0.001 on rank 0 and 0.5 on rank 2",
        ),
        ("", "--data other.txt", "the data is \"600 tokens with"),
        ("", "--data missing.txt", "missing.txt does not exist"),
        (
            "--tp 4",
            "--tp 4",
            "4 ranks are needed and 3 processes were started",
        ),
        (
            "--dp 1",
            "--dp 1",
            "1 ranks are needed and 3 processes were started",
        ),
    ] {
        let with = |flags: &str| {
            format!(
                "{} {flags}",
                if flags.contains("--data") {
                    run.replace("--data text.txt", "")
                } else {
                    run.clone()
                }
            )
        };
        let [first, second] = [first, second].map(with);
        let (_, stderr) = outputs(
            mpirun(&workspace, &[(2, &first), (1, &second)])
                .output()
                .unwrap(),
            2,
        );
        assert!(
            stderr.matches("error: ").count() == 1 && stderr.contains(expected),
            "{stderr}"
        );
        assert!(!workspace.path("run").exists());
    }
    let elsewhere = format!("{RUN} --out unshared");
    let (_, stderr) = outputs(
        mpirun(&workspace, &[(2, &run), (1, &elsewhere)])
            .output()
            .unwrap(),
        2,
    );
    assert!(
        stderr.contains("rank 2 does not see") && stderr.contains("object store"),
        "{stderr}"
    );
}

#[test]
fn all_ranks_fall_back_when_one_finds_damage() {
    let workspace = Workspace::new();
    workspace.train("--out unbroken --dp 2 --zero 3");
    workspace.train("--out run --dp 2 --zero 3 --save-every 2 --stop-after 4");
    let path = workspace.path("run/checkpoints/step-00000004/shard-00001-000.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.iter_mut().nth_back(5000).unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    assert!(
        expect(&workspace, 0, 2, &format!("{RUN} --out run --zero 3"))
            .1
            .contains("fell back")
    );
    assert_eq!(workspace.metrics("run"), workspace.metrics("unbroken"));
}

/// Starts four ranks, and returns their process ids once they have saved a checkpoint.
fn under_way(workspace: &Workspace, arguments: &str) -> (Child, Vec<i32>) {
    let steps = || {
        fs::read_to_string(workspace.path("run/metrics.jsonl"))
            .map_or(0, |text| text.lines().count())
    };
    let before = steps();
    let started = Instant::now();
    let child = mpirun(workspace, &[(4, arguments)])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    while steps() < before + 8 {
        assert!(
            started.elapsed() < Duration::from_secs(120),
            "the run does not start"
        );
        thread::sleep(Duration::from_millis(5));
    }
    let id = |rank| {
        workspace
            .read(&format!("run/logs/workerlog.{rank}"))
            .rsplit_once(", process ")?
            .1
            .split(',')
            .next()?
            .parse()
            .ok()
    };
    (child, (0..4).map(|rank| id(rank).unwrap()).collect())
}

#[test]
fn a_killed_stopped_or_signalled_rank_ends_the_job_and_the_same_command_resumes() {
    let workspace = Workspace::new();
    let run = RUN.replace("--steps 12", "--steps 250")
        + " --pp 2 --save-every 3 --set run.deadline_seconds=4";
    let arguments = format!("{run} --out run");
    for (signal, status, expected) in [
        ("KILL", 137, "rank 2"),
        ("STOP", 1, "rank 2 (process"),
        ("USR1", 75, "saved "),
    ] {
        let (child, ids) = under_way(&workspace, &arguments);
        assert!(
            Command::new("kill")
                .args([format!("-{signal}"), ids[2].to_string()])
                .status()
                .unwrap()
                .success()
        );
        let (_, stderr) = outputs(child.wait_with_output().unwrap(), status);
        assert!(stderr.contains(expected), "{signal}: {stderr}");
        // One that was killed a moment ago may not have been reaped yet.
        let is_gone = |id: &i32| {
            fs::read_to_string(format!("/proc/{id}/status"))
                .map_or(true, |status| status.contains("zombie"))
        };
        assert!(
            (0..200)
                .any(|_| ids.iter().all(is_gone)
                    || (thread::sleep(Duration::from_millis(25)), false).1),
            "{signal}"
        );
    }
    expect(&workspace, 0, 4, &arguments);
    workspace.expect(0, &format!("{run} --out unbroken --dp 2"));
    assert_eq!(workspace.metrics("run"), workspace.metrics("unbroken"));
    assert_match(
        &workspace.tensors("run", 250),
        &workspace.tensors("unbroken", 250),
        "the weights",
    );
}
