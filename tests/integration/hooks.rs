//! Micro-step hooks, and what can be counted with them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ashloom::parallel::{
    Action, Communication, Edge, HookError, MicroStep, MicroStepHook, Schedule, Work,
};
use ashloom::prelude::*;

use crate::common::*;

#[derive(Clone, Debug, PartialEq)]
enum Event {
    Work {
        step: u64,
        action: Action,
        edge: Edge,
        stage: usize,
        is_first: bool,
        is_last: bool,
        tensors: usize,
    },
    Talk {
        group: &'static str,
        operation: &'static str,
        values: usize,
    },
}

#[derive(Default)]
struct Recorder(Mutex<Vec<(usize, Event)>>);

impl MicroStepHook for Recorder {
    fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
        let MicroStep {
            step,
            edge,
            stage,
            is_first,
            is_last,
            ..
        } = *event;
        // Writing to a tensor that a hook was shown must not reach the run.
        event
            .tensors
            .iter()
            .for_each(|tensor| drop(tensor.clone() * 2.0));
        let action = Action::new(event.work, event.chunk, event.micro_batch);
        let tensors = event.tensors.len();
        assert!(event.training);
        self.0.lock().unwrap().push((
            event.rank,
            Event::Work {
                step,
                action,
                edge,
                stage,
                is_first,
                is_last,
                tensors,
            },
        ));
        Ok(())
    }

    fn on_communication(
        &self,
        &Communication {
            rank,
            group,
            operation,
            values,
            ..
        }: &Communication,
    ) -> Result<(), HookError> {
        self.0.lock().unwrap().push((
            rank,
            Event::Talk {
                group,
                operation,
                values,
            },
        ));
        Ok(())
    }
}

/// Each rank's events in one step, having checked that recording them changes no bit.
fn events(blocks: usize, layout: &Layout, micro_batches: usize) -> Vec<Vec<Event>> {
    let model = built(&llama(blocks, |_| ()));
    let batches = random_batches(1, micro_batches * layout.dp);
    let engine = adamw_engine(&model, layout);
    let recorder = Arc::new(Recorder::default());
    let run = |engine| run_steps(&engine, layout.ranks(), 1, &batches);
    assert!(run(engine.clone().hook(recorder.clone())) == run(engine));
    let all = recorder.0.lock().unwrap();
    (0..layout.ranks())
        .map(|rank| {
            all.iter()
                .filter(|event| event.0 == rank)
                .map(|event| event.1.clone())
                .collect()
        })
        .collect()
}

#[test]
fn a_block_costs_two_activation_all_reduces_each_way() {
    for blocks in [1, 2, 5] {
        let mut is_forward = true;
        let mut counts = [0, 0];
        for event in &events(blocks, &Layout::new(1, 2, 1), 1)[0] {
            match *event {
                Event::Work { action, .. } => is_forward = action.work == Work::Forward,
                Event::Talk {
                    operation: "all-reduce",
                    values,
                    ..
                } => {
                    assert_eq!(values, SEQ_LEN * 16, "only activations are reduced");
                    counts[usize::from(!is_forward)] += 1;
                }
                // The loss gathers two numbers per token, and no logits.
                Event::Talk { values, .. } => assert!(values <= 2 * SEQ_LEN),
            }
        }
        // One more forward for the split embedding, and one more backward for the split head.
        assert_eq!(counts, [2 * blocks + 1, 2 * blocks + 1]);
    }
}

#[test]
fn the_hook_trace_equals_the_schedule() {
    let kinds = [
        ScheduleKind::Gpipe,
        ScheduleKind::OneFOneB,
        ScheduleKind::Interleaved,
        ScheduleKind::ZeroBubble,
    ];
    for layout in kinds
        .into_iter()
        .flat_map(|kind| [1, 3].map(|pp| layout(1, 1, pp, |layout| layout.schedule = kind)))
    {
        let schedule = Schedule::of(&layout, 6).unwrap();
        let last_chunk = layout.chunks() - 1;
        for (stage, mut events) in events(6, &layout, 6).into_iter().enumerate() {
            let expected = schedule.actions(stage).iter().flat_map(|&action| {
                let from_before = usize::from(action.chunk > 0);
                let to_after = usize::from(action.chunk < last_chunk);
                let tensors = match action.work {
                    Work::Forward => [from_before, to_after],
                    Work::BackwardWeights => [0, 0],
                    _ => [to_after, from_before],
                };
                let is_first = action.micro_batch == 0;
                let is_last = action.micro_batch == 5;
                [Edge::Begin, Edge::End]
                    .into_iter()
                    .zip(tensors)
                    .map(move |(edge, tensors)| Event::Work {
                        step: 1,
                        action,
                        edge,
                        stage,
                        is_first,
                        is_last,
                        tensors,
                    })
            });
            events.retain(|event| matches!(event, Event::Work { .. }));
            assert_eq!(events, expected.collect::<Vec<_>>(), "{layout}");
        }
    }
}

#[test]
fn one_f_one_b_holds_at_most_pp_micro_batches() {
    for (stage, events) in events(4, &Layout::new(1, 1, 4), 12).into_iter().enumerate() {
        let mut held = 0;
        let mut peak = 0;
        for event in events {
            match event {
                Event::Work {
                    action,
                    edge: Edge::Begin,
                    ..
                } if action.work == Work::Forward => held += 1,
                Event::Work {
                    action,
                    edge: Edge::End,
                    ..
                } if action.work == Work::Backward => held -= 1,
                _ => {}
            }
            peak = peak.max(held);
        }
        assert_eq!((peak, held), (4 - stage, 0));
    }
}

#[test]
fn gradients_are_reduced_in_buckets_during_the_last_backward_pass() {
    let events = events(8, &Layout::new(2, 1, 1), 3).remove(0);
    let is_last_backward = |event: &Event| matches!(event, Event::Work { action, is_last: true, .. } if action.work == Work::Backward);
    let [begin, end] = [
        events.iter().position(is_last_backward),
        events.iter().rposition(is_last_backward),
    ]
    .map(Option::unwrap);
    let buckets = |events: &[Event]| {
        events
            .iter()
            .filter(|event| {
                matches!(
                    event,
                    Event::Talk {
                        group: "replicas",
                        ..
                    }
                )
            })
            .count()
    };
    assert_eq!(buckets(&events[..begin]), 0);
    assert!(
        buckets(&events[begin..end]) >= 2 && buckets(&events) <= 5,
        "{events:?}"
    );
}

#[test]
fn a_schedule_of_ones_own_is_run() {
    let model = built(&llama(2, |_| ()));
    let batches = random_batches(2, 3);
    let layout = Layout::new(1, 1, 2);
    let last_in_first_out = |chunk| {
        [(Work::Forward, [0, 1, 2]), (Work::Backward, [2, 1, 0])]
            .into_iter()
            .flat_map(move |(work, order)| order.map(|micro| Action::new(work, chunk, micro)))
            .collect()
    };
    let schedule = Schedule::new(vec![last_in_first_out(0), last_in_first_out(1)], 2, 3).unwrap();
    let recorder = Arc::new(Recorder::default());
    let steps = run_steps(
        &sgd_engine(&model, &layout)
            .schedule(schedule)
            .hook(recorder.clone()),
        2,
        1,
        &batches,
    );
    steps.assert_as(
        &run_steps(&sgd_engine(&model, &Layout::default()), 1, 3, &batches),
        "a custom schedule",
    );
    let starts_backwards = |(_, event): &(usize, Event)| matches!(event, Event::Work { action, is_first: true, .. } if action.micro_batch == 2);
    assert!(recorder.0.lock().unwrap().iter().any(starts_backwards));
}

#[test]
fn an_error_in_a_hook_stops_all_ranks_and_names_it() {
    /// Fails at rank 7's first all-reduce of a backward pass, which happens inside Burn's.
    #[derive(Default)]
    struct Tripwire(AtomicBool);

    impl MicroStepHook for Tripwire {
        fn name(&self) -> &str {
            "tripwire"
        }
        fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
            self.0.fetch_or(
                event.rank == 7 && event.work == Work::Backward,
                Ordering::Relaxed,
            );
            Ok(())
        }
        fn on_communication(&self, event: &Communication) -> Result<(), HookError> {
            if event.rank == 7 && self.0.load(Ordering::Relaxed) {
                Err("tripped".into())
            } else {
                Ok(())
            }
        }
    }

    struct InForward;

    impl MicroStepHook for InForward {
        fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
            if event.rank == 5 && event.micro_batch == 1 {
                Err("tripped".into())
            } else {
                Ok(())
            }
        }
    }

    let model = built(&llama(2, |config| config.num_key_value_heads = Some(1)));
    let layout = Layout::new(2, 2, 2);
    let failure = |hook| {
        try_steps(
            &sgd_engine(&model, &layout).hook(hook),
            8,
            1,
            &random_batches(1, 4),
            |world| world,
        )
        .unwrap_err()
        .to_string()
    };
    assert_eq!(
        failure(Arc::new(Tripwire::default())),
        "rank 7: the hook `tripwire` failed: tripped"
    );
    let message = failure(Arc::new(InForward));
    assert!(
        message.starts_with("rank 5: the hook `")
            && message.ends_with("InForward` failed: tripped"),
        "{message}"
    );
}

#[test]
fn evaluation_is_forward_only_and_says_so() {
    #[derive(Default)]
    struct Seen(Mutex<Vec<(bool, Work, u64)>>);

    impl MicroStepHook for Seen {
        fn on_micro_step(&self, event: &MicroStep) -> Result<(), HookError> {
            self.0
                .lock()
                .unwrap()
                .push((event.training, event.work, event.step));
            Ok(())
        }
    }

    let seen = Arc::new(Seen::default());
    let builder = sgd_engine(&built(&llama(2, |_| ())), &Layout::new(1, 1, 2)).hook(seen.clone());
    let batch = [ashloom::Batch::new(random_batches(1, 2).remove(0), 0).unwrap()];
    launch(2, Some(1), |world| {
        builder.build(world)?.evaluate(9, &batch)
    })
    .unwrap();
    assert_eq!(*seen.0.lock().unwrap(), [(false, Work::Forward, 9); 4]);
}
