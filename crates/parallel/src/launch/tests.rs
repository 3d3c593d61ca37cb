//! Ranks as threads, and the transport between them.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ashloom_core::Key;
use ashloom_core::host::{self, Values};
use ashloom_store::balanced;
use burn::tensor::Device;

use super::KeepAwake;
use super::threads::{launch_threads, launch_watched};
use crate::comm::{Collective, Communicator, Message, self_test};
use crate::error::{Error, Result};

#[test]
fn the_thread_transport_conforms() {
    for ranks in [1, 2, 3, 4, 5, 19, 32] {
        launch_threads(ranks, Some(1), |world| self_test(&*world, &Device::flex())).unwrap();
    }
}

#[test]
fn every_algorithm_adds_in_rank_order() {
    let value = |rank: usize, at: usize| Key::new((at << 8 | rank) as u64).uniform() as f32 - 0.5;
    // Few ranks add everything or divide the work. Many relay a small bucket, but not a large one.
    for (ranks, len) in [(2, 5000), (3, 100), (3, 5000), (17, 100), (17, 300_000)] {
        let sum_at = |at| (1..ranks).fold(value(0, at), |sum, rank| sum + value(rank, at));
        let expected: Vec<_> = (0..len).map(sum_at).collect();
        launch_threads(ranks, Some(1), |world| {
            let own = host::flat((0..len).map(|at| value(world.rank(), at)).collect());
            let run = |collective| world.start(collective, vec![own.clone()])?.finish();
            assert!(*Values::of(run(Collective::AllReduce)?.remove(0)) == expected[..]);
            let share = balanced(len, ranks, world.rank());
            assert!(*Values::of(run(Collective::ReduceScatter)?.remove(0)) == expected[share]);
            Ok::<_, Error>(())
        })
        .unwrap();
    }
}

#[test]
fn two_subgroups_of_one_name_keep_their_messages_apart() {
    launch_threads(2, Some(1), |world| {
        let first = world.subgroup("saves", &[0, 1])?;
        let second = world.subgroup("saves", &[0, 1])?;
        let peer = 1 - world.rank();
        first.send(peer, 0, Message::new(vec![1], Vec::new()))?;
        second.send(peer, 0, Message::new(vec![2], Vec::new()))?;
        assert_eq!(second.receive(peer, 0)?.header, [2]);
        assert_eq!(first.receive(peer, 0)?.header, [1]);
        Ok::<_, Error>(())
    })
    .unwrap();
}

fn train(world: &dyn Communicator) -> Result<()> {
    world.exchange("training", Vec::new()).map(drop)
}

/// The error of four ranks, of which rank 2 does its own thing; `None` if all goes well.
fn failure_of(rank_two: impl Fn(&dyn Communicator) -> Result<()> + Sync) -> Option<String> {
    let rank_main = |world: Arc<dyn Communicator>| {
        if world.rank() == 2 {
            rank_two(&*world)
        } else {
            train(&*world)
        }
    };
    let result = launch_watched(4, Some(1), || Duration::from_secs(1), rank_main);
    result.err().map(|failure| failure.to_string())
}

#[test]
fn a_rank_that_fails_or_panics_ends_all_and_is_named() {
    let message = failure_of(|_| Err(Error::Misuse("no disk".into()))).unwrap();
    assert_eq!(message, "rank 2: no disk");
    let message = failure_of(|_| panic!("a test's own panic")).unwrap();
    assert_eq!(message, "rank 2: panicked: a test's own panic");
}

#[test]
fn ranks_that_make_different_calls_get_an_error_naming_both() {
    let message = failure_of(|world| world.exchange("saving", Vec::new()).map(drop)).unwrap();
    assert!(
        message.contains("`training`") && message.contains("`saving`"),
        "{message}"
    );
    let message = failure_of(|world| world.receive(0, 9).map(drop)).unwrap();
    assert!(
        message.contains("`training`") && message.contains("rank 2 waits for rank 0"),
        "{message}"
    );
    let message = failure_of(|_| Ok(())).unwrap();
    assert!(message.contains("rank 2 has ended"), "{message}");
}

#[test]
fn a_rank_that_makes_no_progress_is_named_and_a_slow_one_is_waited_for() {
    let stuck = |world: &dyn Communicator| {
        while world.failed_rank().is_none() {
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    };
    let message = failure_of(stuck).unwrap();
    assert!(
        message.starts_with("rank 2: it has made no progress for 1s"),
        "{message}"
    );

    let slow = |world: &dyn Communicator| {
        for _ in 0..100 {
            thread::sleep(Duration::from_millis(20));
            world.note_progress();
        }
        train(world)
    };
    assert_eq!(failure_of(slow), None);
}

#[test]
fn the_threads_of_ranks_have_ended_when_a_launch_returns() {
    struct SlowToEnd(#[expect(dead_code)] Arc<()>);
    impl Drop for SlowToEnd {
        fn drop(&mut self) {
            thread::sleep(Duration::from_millis(200));
        }
    }
    thread_local!(static STATE: Cell<Option<SlowToEnd>> = const { Cell::new(None) });

    let alive = Arc::new(());
    let rank_main = |_| {
        rayon::broadcast(|_| STATE.set(Some(SlowToEnd(alive.clone()))));
        Ok::<_, Error>(())
    };
    launch_threads(2, Some(2), rank_main).unwrap();
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn threads_that_are_kept_awake_do_all_work_and_let_the_rank_end() {
    use rayon::prelude::*;

    assert!(KeepAwake::start().is_none(), "a test is in no pool");
    launch_threads(2, Some(3), |_| {
        for round in 1..200u64 {
            let _awake = KeepAwake::start().unwrap();
            let triangle = |n: u64| (0..=n).into_par_iter().sum::<u64>();
            let sum: u64 = (0..round).into_par_iter().map(triangle).sum();
            assert_eq!(sum, (round - 1) * round * (round + 1) / 6);
        }
        // Dropping the pool waits for its threads, which must give up by themselves.
        std::mem::forget(KeepAwake::start());
        Ok::<_, Error>(())
    })
    .unwrap();
}
