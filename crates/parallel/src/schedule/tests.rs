use super::{Action, Schedule, Work};
use crate::layout::{Layout, ScheduleKind};

fn schedule(kind: ScheduleKind, pp: usize, interleave: usize, micro_batches: usize) -> Schedule {
    Schedule::of(
        &Layout {
            schedule: kind,
            interleave,
            ..Layout::new(1, 1, pp)
        },
        micro_batches,
    )
    .unwrap()
}

/// The formulas are those of Narayanan et al. 2021 (section 2.2) and Qi et al. 2023 (table 2, ZB-H1).
#[test]
fn idle_times_match_the_published_formulas() {
    for (forward, input, weights) in [(1.0, 1.0, 1.0), (4.0, 5.0, 3.0)] {
        let cost = |work| match work {
            Work::Forward => forward,
            Work::Backward => input + weights,
            Work::BackwardInput => input,
            Work::BackwardWeights => weights,
        };
        for (pp, rounds) in (1..=64).flat_map(|pp| [(pp, 1), (pp, 2)]) {
            let idle =
                |kind, interleave| schedule(kind, pp, interleave, rounds * pp).idle_time(cost);
            let plain = (pp - 1) as f64 * (forward + input + weights);
            assert_eq!(idle(ScheduleKind::Gpipe, 1), plain, "pp {pp}");
            assert_eq!(idle(ScheduleKind::OneFOneB, 1), plain, "pp {pp}");
            // Costs are per chunk, and a chunk is 1/v of a stage: the same number is 1/v of the idle time.
            assert_eq!(
                idle(ScheduleKind::Interleaved, 2 + pp % 2),
                plain,
                "pp {pp}"
            );
            assert_eq!(
                idle(ScheduleKind::ZeroBubble, 1),
                (pp - 1) as f64 * (forward + input - weights),
                "pp {pp}"
            );
        }
    }
}

#[test]
fn only_gpipe_holds_more_than_pp_micro_batches() {
    for (pp, micro_batches) in (1..=8).flat_map(|pp| (1..=20).map(move |count| (pp, count))) {
        for stage in 0..pp {
            let peak = |kind| schedule(kind, pp, 1, micro_batches).peak_activations(stage);
            assert_eq!(peak(ScheduleKind::Gpipe), micro_batches);
            assert_eq!(peak(ScheduleKind::OneFOneB), micro_batches.min(pp - stage));
            assert_eq!(peak(ScheduleKind::ZeroBubble), micro_batches.min(pp));
        }
    }
}

#[test]
fn schedules_print() {
    assert_eq!(
        schedule(ScheduleKind::OneFOneB, 2, 1, 3).to_string(),
        "stage 0: F0 F1 B0 F2 B1 B2\nstage 1: F0 B0 F1 B1 F2 B2\n"
    );
    assert!(
        schedule(ScheduleKind::Interleaved, 2, 2, 2)
            .to_string()
            .starts_with("stage 0: F0@0 F1@0 F0@2 F1@2 B0@2")
    );
}

#[test]
fn the_checker_refuses_deadlocks_and_skipped_repeated_or_misplaced_work() {
    let sound = schedule(ScheduleKind::ZeroBubble, 2, 1, 2);
    let refusal = |edit: &dyn Fn(&mut Vec<Vec<Action>>)| {
        let mut stages = vec![sound.actions(0).to_vec(), sound.actions(1).to_vec()];
        edit(&mut stages);
        Schedule::new(stages, 2, 2).unwrap_err().to_string()
    };
    for (stage, index) in (0..2).flat_map(|stage| (0..6).map(move |index| (stage, index))) {
        let action = sound.actions(stage)[index];
        assert!(
            refusal(&|stages| stages[stage].retain(|other| *other != action)).contains("skips")
        );
        assert!(refusal(&|stages| stages[stage].push(action)).contains("repeats"));
        assert!(refusal(&|stages| stages[1 - stage].push(action)).contains("not its work"));
    }
    assert!(
        refusal(&|stages| stages[0].push(Action::new(Work::Backward, 0, 0)))
            .contains("both whole and in halves")
    );
    assert!(refusal(&|stages| stages[1].swap(0, 1)).contains("deadlock"));
    // Each order is sound alone, but stage 0 wants a gradient before it sends what stage 1 wants first.
    let crossed = |stages: &mut Vec<Vec<Action>>| {
        stages[0].swap(1, 2);
        stages[1].swap(1, 2);
    };
    assert!(refusal(&crossed).contains("deadlock"));
}
