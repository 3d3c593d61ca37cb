//! Mixed precision, and results that do not depend on the number of threads.

use ashloom::parallel::{EngineBuilder, Precision};
use ashloom::prelude::*;
use ashloom::train::testing::Tensors;

use crate::command::{RUN, Workspace};
use crate::common::*;
use crate::language::weave;

/// The distance over all tensors, relative to the reference.
pub fn distance(got: &Tensors, reference: &Tensors) -> f32 {
    let pairs = || {
        reference
            .iter()
            .flat_map(|(name, values)| values.iter().zip(&got[name]))
    };
    (pairs().map(|(a, b)| (a - b).powi(2)).sum::<f32>() / pairs().map(|(a, _)| a * a).sum::<f32>())
        .sqrt()
}

/// Each tensor on its own, since the distance over all would hide a wrong one that is small.
///
/// As in the comparison of `f32` gradients, a thousandth of the tolerance is relative to all tensors: some gradients, such
/// as that of the keys' bias, are nothing but rounding.
#[track_caller]
pub fn assert_each_near(
    got: &Tensors,
    reference: &Tensors,
    tolerance: f32,
    what: impl std::fmt::Display,
) {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|value| value * value).sum::<f32>().sqrt()
    };
    let global = norm(&mut reference.values().flatten().copied());
    for (name, expected) in reference {
        let off = norm(
            &mut got[name]
                .iter()
                .zip(expected)
                .map(|(got, expected)| got - expected),
        );
        let size = norm(&mut expected.iter().copied());
        assert!(
            off <= tolerance * (size + 1e-3 * global),
            "{what}: `{name}` is off by {off}, of {size}"
        );
    }
}

/// bf16 keeps 8 bits, so each value is off by up to 0.4%, and a gradient passes some tens of roundings.
pub fn assert_bf16_is_near(
    builder: EngineBuilder,
    layout: &Layout,
    batches: &[Vec<Sample>],
    exact: &Steps,
) {
    let steps = run_steps(
        &builder.precision(Precision::Bf16),
        layout.ranks(),
        2,
        batches,
    );
    let off = distance(&steps.first.gradients, &exact.first.gradients);
    assert!((5e-4..5e-2).contains(&off), "{layout}: off by {off}");
    assert_each_near(&steps.first.gradients, &exact.first.gradients, 0.1, layout);
    assert_close(steps.losses[0].loss, exact.losses[0].loss, 4e-3, layout);
    assert!(
        steps.first.weights == exact.first.weights,
        "the weights are not f32"
    );
}

#[test]
fn bf16_gradients_are_near_those_of_f32_under_every_kind_of_layout() {
    let layouts = [
        Layout::default(),
        layout(2, 2, 2, |layout| {
            (layout.zero, layout.sequence_parallel) = (3, true)
        }),
        layout(2, 1, 2, |layout| {
            (layout.zero, layout.schedule) = (1, ScheduleKind::ZeroBubble)
        }),
        layout(1, 2, 2, |layout| {
            (layout.recompute, layout.schedule) = (true, ScheduleKind::Interleaved)
        }),
    ];
    let batches = random_batches(1, 8);
    for model in [
        built(&llama(4, |_| ())),
        built(&gpt(4, |config| config.attn_pdrop = 0.1)),
        built(&weave()),
    ] {
        let exact = run_steps(&sgd_engine(&model, &layouts[0]), 1, 8, &batches);
        for layout in &layouts {
            let fused = sgd_engine(&model, layout);
            for builder in [fused.clone(), fused.portable()] {
                assert_bf16_is_near(builder, layout, &batches, &exact);
            }
        }
    }
}

#[test]
fn neither_threads_nor_a_resume_change_a_bit_in_either_precision() {
    let workspace = Workspace::new();
    for precision in ["f32", "bf16"] {
        // Large enough for every kernel to be divided among threads.
        let run = format!(
            "train --model llama-tiny --data text.txt --steps 3 --batch 16 --seq-len 64 --precision {precision}"
        );
        workspace.expect(0, &format!("{run} --out {precision} --threads 1"));
        workspace.expect(
            0,
            &format!("{run} --out other-{precision} --threads 2 --stop-after 2"),
        );
        workspace.expect(0, &format!("{run} --out other-{precision} --threads 5"));
        assert!(
            workspace.tensors(precision, 3) == workspace.tensors(&format!("other-{precision}"), 3),
            "{precision}"
        );
    }
    workspace.train("--out run --stop-after 1");
    workspace.assert_refused(
        &format!("{RUN} --out run --precision bf16"),
        "run.precision was \"f32\" and is \"bf16\"",
    );
}
