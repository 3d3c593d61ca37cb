//! The CUDA and NCCL paths without a GPU, against the recording stand-ins of `stand_ins.c`.
//!
//! These show structure only: that kernels compile, and that calls have the right streams, layouts, bounds and order.
//! Nothing is computed, so they say nothing of values or speed.
//!
//! They need a C compiler, and `CUDA_PATH` with CUDA's headers, NVRTC and `ptxas`, on a machine whose own library path has
//! none of NVIDIA's libraries. `.ci/gpu-tests` arranges that.

mod calls;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ashloom::parallel::{EngineBuilder, Error, FastPath, Job, Precision};
use ashloom::prelude::*;
use calls::{BF16, Call, F32, Operation};

use crate::command::Workspace;
use crate::common::*;

const DRIVER: &str = "libcuda.so.1";
const NVRTC: &str = "libnvrtc.so.13";
const CUBLASLT: &str = "libcublasLt.so.13";
const NCCL: &str = "libnccl.so.2";
const ALL: [&str; 4] = [DRIVER, NVRTC, CUBLASLT, NCCL];

fn cuda_path() -> PathBuf {
    std::env::var_os("CUDA_PATH")
        .expect("these tests need CUDA_PATH")
        .into()
}

/// A workspace whose commands find the stand-in under each of these names.
fn with_stand_ins(libraries: &[&str]) -> Workspace {
    let mut workspace = Workspace::new();
    workspace.write("stand_ins.c", include_str!("stand_ins.c"));
    let include = cuda_path().join("include");
    let flags = format!(
        "-shared -fPIC -Wall -Werror -I {} -o stand_ins.so stand_ins.c",
        include.display()
    );
    assert!(workspace.program("cc", &flags).status().unwrap().success());
    for name in libraries {
        std::os::unix::fs::symlink("stand_ins.so", workspace.path(name)).unwrap();
    }
    let folder = workspace.path("").display().to_string();
    workspace.1.extend([
        ("LD_LIBRARY_PATH", folder.clone()),
        ("STAND_IN_FOLDER", folder),
    ]);
    workspace
}

/// A process reads its library path when it starts. So a test that uses the engine runs itself again, as a child process.
fn is_child() -> bool {
    std::env::var_os("STAND_IN_FOLDER").is_some()
}

/// Runs the current test in a child process, which must pass, and returns the calls that it made.
fn calls_of_child(workspace: &Workspace) -> Vec<Call> {
    let test = std::thread::current().name().unwrap().to_owned();
    let program = std::env::current_exe().unwrap();
    let output = workspace
        .program(
            program.to_str().unwrap(),
            &format!("--exact {test} --ignored"),
        )
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    workspace
        .read("calls.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn on_stand_in(config: &impl Architecture, layout: &Layout, precision: Precision) -> EngineBuilder {
    adamw_engine(&built(config), layout)
        .device("cuda".parse().unwrap())
        .precision(precision)
        .untested()
}

/// Steps of eight sequences, in micro-batches of two.
fn take_steps(builder: &EngineBuilder, ranks: usize, steps: u64) -> Result<(), String> {
    let result = launch(ranks, Some(1), |world| {
        let mut engine = builder.build(world)?;
        for step in 1..=steps {
            let micro_batches =
                engine.micro_batches(8, 2, |row| Ok::<_, Error>(random_sample(row as u64, 16)))?;
            engine.forward_backward(step, &micro_batches)?;
            engine.gradient_norm()?;
            engine.update(0.01, 1.0)?;
        }
        Ok::<_, Error>(())
    });
    result.map(drop).map_err(|error| error.to_string())
}

fn assert_rules_hold(calls: &[Call]) {
    for check in [
        calls::check_bounds,
        calls::check_layouts,
        calls::check_streams,
        calls::check_order,
    ] {
        check(calls).unwrap();
    }
}

/// The names of the `#[cube(launch)]` functions in the Rust files under `folder`.
fn kernels_in(folder: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            names.extend(kernels_in(&path));
            continue;
        }
        for item in fs::read_to_string(path)
            .unwrap()
            .split("\n#[cube(launch)]\n")
            .skip(1)
        {
            names.insert(
                item.split_once("fn ")
                    .unwrap()
                    .1
                    .split(['<', '('])
                    .next()
                    .unwrap()
                    .to_owned(),
            );
        }
    }
    names
}

#[test]
#[ignore = "needs CUDA's compiler and no GPU"]
fn every_kernel_compiles_for_sm_90a_without_spills() {
    if is_child() {
        // One block of Llama 3.2 1B, Llama 3 8B and GPT-2 124M, with thin MLPs and vocabularies, which change no kernel.
        let llama = |width, heads, dropout| {
            llama(1, |config| {
                config.hidden_size = width;
                config.num_attention_heads = heads;
                config.num_key_value_heads = Some(8);
                config.intermediate_size = 64;
                config.vocab_size = 4096;
                config.attention_dropout = dropout;
            })
        };
        let gpt = gpt(1, |config| {
            config.n_embd = 768;
            config.n_head = 12;
            config.n_inner = Some(64);
            config.vocab_size = 4097;
            config.resid_pdrop = 0.1;
            config.attn_pdrop = 0.1;
        });
        let sparse = moe(1, |config| {
            config.hidden_size = 2048;
            config.num_attention_heads = 32;
            config.num_key_value_heads = Some(8);
            config.vocab_size = 4096;
            config.variant.moe_intermediate_size = 64;
            config.variant.experts.num_experts = Some(8);
        });
        let mut capped = ashloom::models::Gemma2Config::default();
        (capped.num_hidden_layers, capped.vocab_size, capped.head_dim) = (1, 4096, 64);
        (capped.hidden_size, capped.intermediate_size) = (1024, 64);
        let mut partly_rotated = ashloom::models::GptNeoxConfig::default();
        (partly_rotated.num_hidden_layers, partly_rotated.vocab_size) = (1, 4096);
        (
            partly_rotated.hidden_size,
            partly_rotated.num_attention_heads,
            partly_rotated.intermediate_size,
        ) = (512, 8, 64);
        let one_rank = Layout::default();
        for builder in [
            on_stand_in(&capped, &one_rank, Precision::Bf16),
            on_stand_in(&partly_rotated, &one_rank, Precision::Bf16),
            on_stand_in(&sparse, &one_rank, Precision::Bf16),
            on_stand_in(&llama(2048, 32, 0.0), &one_rank, Precision::Bf16),
            on_stand_in(&llama(4096, 32, 0.1), &one_rank, Precision::Bf16),
            on_stand_in(&gpt, &one_rank, Precision::Bf16),
            on_stand_in(&llama(2048, 16, 0.0), &one_rank, Precision::F32)
                .disable(FastPath::Cublaslt),
        ] {
            take_steps(&builder, 1, 1).unwrap();
        }
        // An exact run has kernels of its own, one of which adds the gradients of other ranks.
        let two_ranks = Layout::new(2, 1, 1);
        let exact = on_stand_in(&llama(2048, 32, 0.0), &two_ranks, Precision::Bf16).exact();
        take_steps(&exact, 2, 1).unwrap();
        return;
    }
    let mut workspace = with_stand_ins(&[DRIVER, CUBLASLT, NCCL]);
    let libraries = format!(
        "{}:{}",
        workspace.path("").display(),
        cuda_path().join("lib").display()
    );
    workspace.1.push(("LD_LIBRARY_PATH", libraries));
    let calls = calls_of_child(&workspace);
    assert_rules_hold(&calls);

    let launched: BTreeSet<_> = calls
        .iter()
        .filter_map(|call| {
            if let Call::Launch { kernel, .. } = call {
                Some(kernel)
            } else {
                None
            }
        })
        .collect();
    let kernels =
        kernels_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/core/src/kernels/gpu"));
    assert!(kernels.contains("attention_forward"), "{kernels:?}");
    for name in kernels {
        assert!(
            launched.iter().any(|kernel| kernel.starts_with(&name)),
            "`{name}` is not among {launched:?}"
        );
    }

    let mut uses_tensor_cores = 0;
    for file in workspace
        .list("")
        .into_iter()
        .filter(|name| name.ends_with(".ptx"))
    {
        let ptx = workspace.read(&file);
        // The backward pass of a router's `gather` adds only once to each score, so no order matters.
        let has_atomics = ptx.contains("atom.") && !ptx.contains(".entry scatter_add_atomic");
        assert!(
            ptx.contains(".target sm_90a") && !has_atomics,
            "{file} has another target, or atomics"
        );
        uses_tensor_cores += usize::from(ptx.contains("wmma.mma.sync"));
        let mut ptxas = Command::new(cuda_path().join("bin/ptxas"));
        let output = ptxas
            .args(["-arch=sm_90a", "-v", "-o", "/dev/null"])
            .arg(workspace.path(&file))
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        println!("{report}");
        assert!(
            output.status.success()
                && report.contains(" 0 bytes spill stores, 0 bytes spill loads"),
            "{report}"
        );
    }
    // Attention's three kernels in four forms, and the grouped product with two types of result. The exact run's second
    // device loads one form of attention for itself.
    assert_eq!(uses_tensor_cores, 4 * 3 + 2 + 3);

    for call in &calls {
        let Call::Matmul(call) = call else { continue };
        let rows_are_aligned = [&call.a, &call.b, &call.d]
            .iter()
            .all(|matrix| matrix.leading.is_multiple_of(8));
        assert!(
            call.a.dtype == BF16 && rows_are_aligned,
            "this would not run on tensor cores at full speed: {call:?}"
        );
    }
}

/// Whether a product on the same device may run while one of these NCCL calls does.
fn overlaps_a_product(calls: &[Call], operation: Operation) -> bool {
    let scheduled = calls::schedule(calls);
    scheduled.iter().enumerate().any(|(at, nccl)| {
        let is_product = |later: &calls::Scheduled| matches!(later.call, Call::Matmul(_));
        matches!(nccl.call, Call::Nccl(call) if call.operation == operation)
            && scheduled[at..]
                .iter()
                .any(|later| is_product(later) && later.may_overlap(nccl))
    })
}

#[test]
#[ignore = "needs CUDA's headers and no GPU"]
fn steps_on_eight_ranks_keep_the_rules_of_streams_layouts_bounds_and_order() {
    const STEPS: u64 = 3;
    let layout = layout(2, 2, 2, |layout| {
        (layout.zero, layout.sequence_parallel) = (3, true)
    });
    if is_child() {
        // The table is large enough to be a bucket of its own.
        let model = llama(4, |config| config.vocab_size = 140_000);
        return take_steps(&on_stand_in(&model, &layout, Precision::Bf16), 8, STEPS).unwrap();
    }
    let calls = calls_of_child(&with_stand_ins(&ALL));
    assert_rules_hold(&calls);
    assert!(
        overlaps_a_product(&calls, Operation::AllGather)
            && overlaps_a_product(&calls, Operation::ReduceScatter)
    );

    let has_nccl = |operation, value_bytes| {
        calls.iter().any(
            |call| matches!(call, Call::Nccl(call) if call.operation == operation && call.value_bytes == value_bytes),
        )
    };
    assert!(has_nccl(Operation::AllReduce, 4) && has_nccl(Operation::Send, 4));
    assert!(
        has_nccl(Operation::AllGather, 2),
        "weights are not gathered in bf16"
    );
    assert!(
        !has_nccl(Operation::ReduceScatter, 2) && !has_nccl(Operation::AllReduce, 2),
        "a sum is not in f32"
    );
    assert!(
        calls.iter().any(
            |call| matches!(call, Call::Matmul(call) if call.beta == 1.0 && call.d.dtype == F32)
        )
    );
    let host_reads = calls
        .iter()
        .filter(|call| matches!(call, Call::Copy { to: 0, .. }))
        .count();
    // Steps 1 and 2 also test each of a stage's two blocks under sequence parallelism, with two reads.
    assert_eq!(host_reads as u64, 8 * (STEPS + 2 * 2 * 2));
    let connected = calls.iter().filter_map(|call| {
        if let Call::Connect { comm } = call {
            Some(comm)
        } else {
            None
        }
    });
    let aborted = calls.iter().filter_map(|call| {
        if let Call::Abort { comm } = call {
            Some(comm)
        } else {
            None
        }
    });
    assert_eq!(
        connected.collect::<BTreeSet<_>>(),
        aborted.collect(),
        "a communicator was not freed"
    );

    // The checks notice what they are there for.
    let without = |is_left_out: fn(&Call) -> bool| -> Vec<_> {
        calls
            .iter()
            .filter(|call| !is_left_out(call))
            .cloned()
            .collect()
    };
    assert!(
        calls::check_streams(&without(|call| matches!(call, Call::StreamWaits { .. }))).is_err()
    );
    assert!(
        calls::check_bounds(&without(|call| matches!(
            call,
            Call::Allocate { device: 3, .. }
        )))
        .is_err()
    );
    assert!(
        calls::check_order(&without(
            |call| matches!(call, Call::Nccl(call) if call.operation == Operation::Send)
        ))
        .is_err()
    );
}

#[test]
#[ignore = "needs CUDA's headers and no GPU"]
fn replicas_and_every_schedule_keep_those_rules_too() {
    if is_child() {
        let with_schedule = |schedule| layout(1, 1, 2, |layout| layout.schedule = schedule);
        for layout in [
            Layout::new(2, 1, 1),
            layout(4, 1, 1, |layout| {
                (layout.zero, layout.shard_group) = (1, Some(2))
            }),
            with_schedule(ScheduleKind::Gpipe),
            with_schedule(ScheduleKind::Interleaved),
            with_schedule(ScheduleKind::ZeroBubble),
        ] {
            take_steps(
                &on_stand_in(&gpt(4, |_| ()), &layout, Precision::F32),
                layout.ranks(),
                1,
            )
            .unwrap();
        }
        return;
    }
    let calls = calls_of_child(&with_stand_ins(&ALL));
    assert_rules_hold(&calls);
    assert!(overlaps_a_product(&calls, Operation::AllReduce));
}

#[test]
#[ignore = "needs CUDA's headers and no GPU"]
fn the_all_to_alls_of_experts_and_of_long_sequences_keep_those_rules_too() {
    if is_child() {
        // No kernel runs here, so all tokens choose the first expert, and some pieces are empty.
        let layout = layout(2, 1, 1, |layout| {
            (layout.cp, layout.ep, layout.zero) = (2, 2, 3)
        });
        return take_steps(
            &on_stand_in(&moe(2, |_| ()), &layout, Precision::Bf16),
            4,
            1,
        )
        .unwrap();
    }
    let calls = calls_of_child(&with_stand_ins(&ALL));
    assert_rules_hold(&calls);
    // There is no pipeline, so each send is part of an all-to-all.
    assert!(
        calls
            .iter()
            .any(|call| matches!(call, Call::Nccl(call) if call.operation == Operation::Send))
    );
}

#[test]
#[ignore = "needs CUDA's headers and no GPU"]
fn the_watchdog_ends_a_call_that_hangs_though_aborting_hangs_too() {
    if is_child() {
        Job::current().unwrap().set_deadline(Duration::from_secs(1));
        let builder = on_stand_in(&llama(1, |_| ()), &Layout::new(2, 1, 1), Precision::F32);
        let error = take_steps(&builder, 2, 1).unwrap_err();
        return assert!(
            error.contains("NCCL did not finish `all-reduce` within 1s"),
            "{error}"
        );
    }
    let mut workspace = with_stand_ins(&ALL);
    workspace.1.push(("STAND_IN_HANG", "1".into()));
    assert!(
        calls_of_child(&workspace)
            .iter()
            .any(|call| matches!(call, Call::Abort { .. }))
    );
}

#[test]
#[ignore = "needs CUDA's headers and no GPU"]
fn ranks_that_make_different_nccl_calls_are_told_before_they_wait() {
    if is_child() {
        let builder = on_stand_in(&llama(1, |_| ()), &Layout::new(1, 2, 1), Precision::F32);
        let failure = launch(2, Some(1), |world| {
            let mut engine = builder.build(world)?;
            let own_sample = |_| Ok::<_, Error>(random_sample(0, 8 + engine.rank()));
            let micro_batches = engine.micro_batches(1, 1, own_sample)?;
            engine.forward_backward(1, &micro_batches)
        });
        let error = failure.unwrap_err().to_string();
        return assert!(
            error.contains("made different NCCL calls in the group `world/tensor"),
            "{error}"
        );
    }
    assert!(calls::check_order(&calls_of_child(&with_stand_ins(&ALL))).is_err());
}

/// The stand-in computes nothing, so every fast path fails its test.
#[test]
#[ignore = "needs CUDA's headers and no GPU"]
fn a_fast_path_that_gives_wrong_values_is_named_and_not_used() {
    let workspace = with_stand_ins(&ALL);
    let (report, log) = workspace.expect(
        0,
        "bench --model model.json --device cuda --seq-len 8 --steps 1 --json",
    );
    for path in ["cublaslt", "matmul", "attention", "norm", "loss", "adamw"] {
        assert!(
            log.contains(&format!(
                "warning: on rank 0, the fast path `{path}` failed its self-test"
            )),
            "{log}"
        );
    }
    assert!(
        report.contains(r#""fast_paths":[]"#) && !report.contains("cuBLASLt"),
        "{report}"
    );
    let (_, log) = workspace.expect(1, "doctor --device cuda");
    assert!(log.contains("multiplies wrongly"), "{log}");
}

#[test]
#[ignore = "needs CUDA's headers and no GPU"]
fn what_is_missing_is_named_with_what_to_install() {
    let train = "train --model model.json --data text.txt --out run --steps 1 --seq-len 8 --device cuda --dp 2";
    let without = |missing: &str| {
        with_stand_ins(
            &ALL.into_iter()
                .filter(|&name| name != missing)
                .collect::<Vec<_>>(),
        )
    };
    without(DRIVER).assert_refused(
        train,
        "NVIDIA's driver (libcuda.so.1) is not found; install it",
    );
    without(NVRTC).assert_refused(train, "the Python package nvidia-cuda-nvrtc");
    without(NCCL).assert_refused(train, "the Python package nvidia-nccl-cu13");
    without(CUBLASLT).assert_refused(
        &format!("{train} --set run.disabled_fast_paths=nccl"),
        "the Python package nvidia-cublas",
    );

    let mut workspace = with_stand_ins(&ALL);
    workspace
        .1
        .push(("CUDA_PATH", workspace.path("").display().to_string()));
    workspace.assert_refused(train, "CUDA's header cuda_runtime.h is not in");
}
