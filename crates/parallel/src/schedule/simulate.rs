//! Plays a schedule through on paper, to find deadlocks and idle time.

use std::collections::HashMap;

use super::action::{Action, Work};
use crate::error::{Error, Result};

/// A message names at most this many of the stages that are stuck.
const MOST_STUCK_STAGES_NAMED: usize = 4;

/// How far one stage has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    actions_done: usize,
    clock: f64,
}

/// When each action ends, if each kind of work takes `cost` and sending is free.
///
/// The keys are [`Action::as_sender`]. The lists may hold forward passes alone.
pub(crate) fn end_times(
    stages: &[Vec<Action>],
    chunks: usize,
    cost: impl Fn(Work) -> f64,
) -> Result<HashMap<Action, f64>> {
    let mut ends = HashMap::new();
    let mut progress = vec![Progress::default(); stages.len()];

    // The stages that may be able to go on. Each runs until it needs an action that has not ended.
    let mut awake: Vec<usize> = (0..stages.len()).collect();
    while let Some(stage) = awake.pop() {
        let own = &mut progress[stage];
        while let Some(&action) = stages[stage].get(own.actions_done) {
            let Some(inputs_ready) = ready_time(action, chunks, &ends) else {
                break;
            };
            own.clock = own.clock.max(inputs_ready) + cost(action.work);
            own.actions_done += 1;
            ends.insert(action.as_sender(), own.clock);

            let receiving_chunk = match action.work {
                Work::Forward => action.chunk + 1,
                _ => action.chunk.saturating_sub(1),
            };
            awake.push(receiving_chunk % stages.len());
        }
    }

    let mut stuck = Vec::new();
    for (stage, actions) in stages.iter().enumerate() {
        if let Some(action) = actions.get(progress[stage].actions_done) {
            stuck.push(format!("stage {stage} at the {action}"));
        }
    }
    if !stuck.is_empty() {
        stuck.truncate(MOST_STUCK_STAGES_NAMED);
        let stuck = stuck.join(" and ");
        return Err(Error::Layout(format!(
            "the schedule would deadlock, with {stuck}"
        )));
    }
    Ok(ends)
}

/// When all that `action` depends on has ended, or `None` if some of it has not run yet.
fn ready_time(action: Action, chunks: usize, ends: &HashMap<Action, f64>) -> Option<f64> {
    let end_of = |work, chunk| {
        ends.get(&Action::new(work, chunk, action.micro_batch))
            .copied()
    };
    let chunk = action.chunk;
    match action.work {
        Work::Forward if chunk == 0 => Some(0.0),
        Work::Forward => end_of(Work::Forward, chunk - 1),
        Work::Backward | Work::BackwardInput => {
            let own_forward = end_of(Work::Forward, chunk)?;
            if chunk + 1 == chunks {
                return Some(own_forward);
            }
            let next_backward = end_of(Work::BackwardInput, chunk + 1)?;
            Some(own_forward.max(next_backward))
        }
        Work::BackwardWeights => end_of(Work::BackwardInput, chunk),
    }
}
