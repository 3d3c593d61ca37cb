//! What every transport must do.

use ashloom_core::engine::host::{self, Values};
use ashloom_store::balanced;

use super::{Collective, Communicator, Message};
use crate::{Error, RankFailure, Result, launch};

/// Lengths shorter than the group, uneven, and long enough for every algorithm.
const LENS: [usize; 4] = [1, 7, 12, 5003];

fn conforms(group: &dyn Communicator) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let own = |len: usize| (0..len).map(move |at| (at * (rank + 1)) as f32);
    let total = |len: usize| -> Vec<f32> { (0..len).map(|at| (at * size * (size + 1) / 2) as f32).collect() };
    let share = |len: usize| total(len)[balanced(len, size, rank)].to_vec();
    let bucket = || LENS.map(|len| host::flat(own(len).collect())).to_vec();

    // All three are under way at once.
    let started = [
        group.start(Collective::AllReduce, bucket())?,
        group.start(Collective::ReduceScatter, bucket())?,
        group.start(Collective::AllGather(LENS.into()), LENS.map(|len| host::flat(share(len))).into())?,
    ];
    for (pending, expected) in started.into_iter().zip([LENS.map(total), LENS.map(share), LENS.map(total)]) {
        let results: Vec<_> = pending.finish()?.into_iter().map(|tensor| Values::of(tensor).to_vec()).collect();
        assert_eq!(results, expected);
    }

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for (tag, byte) in [(1, 10), (2, 20), (1, 11)] {
        group.send(next, tag, Message { header: vec![byte], tensors: vec![host::flat(vec![rank as f32])] })?;
    }
    for (tag, byte) in [(2, 20), (1, 10), (1, 11)] {
        let mut message = group.receive(previous, tag)?;
        assert_eq!((message.header, Values::of(message.tensors.remove(0))[0]), (vec![byte], previous as f32));
    }
    assert_eq!(
        group.exchange("test", vec![rank as u8; rank])?,
        (0..size).map(|r| vec![r as u8; r]).collect::<Vec<_>>()
    );
    Ok(())
}

#[test]
fn the_local_transport_conforms() {
    for ranks in 1..=5 {
        launch(ranks, Some(1), |world| {
            conforms(&*world)?;
            let same_parity: Vec<_> = (world.rank() % 2..ranks).step_by(2).collect();
            conforms(&*world.subgroup("parity", &same_parity)?)
        })
        .unwrap();
    }
}

fn failure_of(rank_two: impl Fn(&dyn Communicator) -> Result<()> + Sync) -> RankFailure<Error> {
    let work = |world: &dyn Communicator| world.exchange("training", Vec::new()).map(drop);
    launch(4, Some(1), |world| if world.rank() == 2 { rank_two(&*world) } else { work(&*world) }).unwrap_err()
}

#[test]
fn a_rank_that_fails_or_panics_ends_all_and_is_named() {
    assert_eq!(failure_of(|_| Err(Error::Misuse("no disk".into()))).to_string(), "rank 2: no disk");
    assert_eq!(failure_of(|_| panic!("a test's own panic")).to_string(), "rank 2: panicked: a test's own panic");
}

#[test]
fn ranks_that_make_different_calls_get_an_error_naming_both() {
    let message = failure_of(|world| world.exchange("saving", Vec::new()).map(drop)).to_string();
    assert!(message.contains("`training`") && message.contains("`saving`"), "{message}");
    let message = failure_of(|world| world.receive(0, 9).map(drop)).to_string();
    assert!(message.contains("`training`") && message.contains("rank 2 waits for rank 0"), "{message}");
    assert!(failure_of(|_| Ok(())).to_string().contains("rank 2 has ended"));
}
