//! `ashloom bench`, on the CPU.

use serde_json::Value;

use crate::command::Workspace;
use crate::common::*;

pub fn report(workspace: &Workspace, flags: &str) -> Value {
    serde_json::from_str(
        &workspace
            .expect(0, &format!("bench --json --steps 1 {flags}"))
            .0,
    )
    .unwrap()
}

#[test]
fn the_figures_agree_with_each_other_and_nothing_is_written() {
    let workspace = Workspace::new();
    let files = workspace.list("");
    let report = report(
        &workspace,
        "--model model.json --batch 4 --seq-len 16 --dp 2 --zero 3 --peak-tflops 0.001",
    );
    let number = |key: &str| report[key].as_f64().unwrap();
    assert_close(
        number("tokens_per_second") * number("step_seconds"),
        4.0 * 16.0,
        1e-9,
        "tokens",
    );
    // Two blocks of four square matrices, an MLP and attention over 16 positions; and the head.
    let flops_per_token = 6.0 * (2.0 * 16.0 * (4.0 * 16.0 + 2.0 * 22.0 + 16.0) + 16.0 * 256.0);
    assert_close(
        number("mfu"),
        number("tokens_per_second") * flops_per_token / 2e9,
        1e-9,
        "mfu",
    );
    assert_eq!(
        [number("launches_per_step"), number("host_reads_per_step")],
        [0.0; 2]
    );
    assert_eq!(report["peak_memory"].is_u64(), cfg!(target_os = "linux"));

    let table = workspace
        .expect(0, "bench --model model.json --seq-len 16 --steps 2")
        .0;
    assert!(
        table.contains("tokens/s") && table.contains("measured on a large matrix product"),
        "{table}"
    );
    assert_eq!(workspace.list(""), files);
}

#[test]
fn bad_settings_are_refused() {
    let workspace = Workspace::new();
    for (flags, expected) in [
        ("--steps 0", "run.steps (--steps) is 0"),
        ("--peak-tflops 0", "give a positive number"),
        ("--seq-len 500", "the model's positions"),
        (
            "--set run.disabled_fast_paths=flash",
            "tensor_core_attention",
        ),
    ] {
        workspace.assert_refused(&format!("bench --model model.json {flags}"), expected);
    }
}
