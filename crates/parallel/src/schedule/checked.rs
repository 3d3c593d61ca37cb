//! A schedule as a list of actions per stage, and the checks that every schedule has passed.

use std::collections::HashSet;
use std::fmt;

use super::action::{Action, Work};
use super::simulate::end_times;
use crate::error::{Error, Result};

/// The order of one step's work on each stage. Every value of this type is complete and free of deadlock.
///
/// It prints a line per stage: `F`, `B`, `I` and `W` are the kinds of [`Work`], followed by the micro-batch, and by
/// `@` and the chunk if stages have several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    stages: Vec<Vec<Action>>,
    chunks: usize,
    micro_batches: usize,
}

impl Schedule {
    /// Checks a list of actions for each stage: each chunk must take each micro-batch forward and backward once,
    /// on its own stage, in an order that cannot deadlock.
    pub fn new(stages: Vec<Vec<Action>>, chunks: usize, micro_batches: usize) -> Result<Self> {
        let schedule = Self {
            stages,
            chunks,
            micro_batches,
        };
        if let Err(why) = schedule.check_complete() {
            return Err(Error::Layout(format!("the schedule {why}")));
        }
        // The simulation fails if the stages would deadlock.
        end_times(&schedule.stages, chunks, |_| 1.0)?;
        Ok(schedule)
    }

    /// The actions of one stage, in order.
    ///
    /// # Panics
    /// If there is no such stage.
    pub fn actions(&self, stage: usize) -> &[Action] {
        &self.stages[stage]
    }

    /// The number of stages.
    pub fn stages(&self) -> usize {
        self.stages.len()
    }

    /// The number of chunks over all stages.
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// The number of micro-batches.
    pub fn micro_batches(&self) -> usize {
        self.micro_batches
    }

    /// How long the average stage waits in a step, if each kind of work takes `cost` and sending is free.
    pub fn idle_time(&self, cost: impl Fn(Work) -> f64) -> f64 {
        let Ok(ends) = end_times(&self.stages, self.chunks, &cost) else {
            return f64::INFINITY;
        };
        let step_time = ends.into_values().fold(0.0, f64::max);
        let all_actions = self.stages.iter().flatten();
        let busy_time: f64 = all_actions.map(|action| cost(action.work)).sum();
        step_time - busy_time / self.stages() as f64
    }

    /// The most activations that `stage` holds at once, counted in micro-batches of one chunk.
    pub fn peak_activations(&self, stage: usize) -> usize {
        let mut held = 0;
        let mut peak = 0;
        for action in self.actions(stage) {
            match action.work {
                Work::Forward => held += 1,
                Work::Backward | Work::BackwardWeights => held -= 1,
                // The weights' gradients still need the activations.
                Work::BackwardInput => {}
            }
            peak = peak.max(held);
        }
        peak
    }

    /// Whether any backward pass is done in two halves.
    pub(crate) fn splits_backward(&self) -> bool {
        let mut all_actions = self.stages.iter().flatten();
        all_actions.any(|action| action.work == Work::BackwardInput)
    }

    /// Checks that all work is done once, on the right stage. An error continues "the schedule".
    fn check_complete(&self) -> Result<(), String> {
        let pp = self.stages();
        if pp == 0 || self.chunks < pp || self.micro_batches == 0 {
            return Err("needs a stage, a chunk for each stage, and a micro-batch".into());
        }

        let mut listed = HashSet::new();
        for (stage, actions) in self.stages.iter().enumerate() {
            for &action in actions {
                let exists = action.chunk < self.chunks && action.micro_batch < self.micro_batches;
                if !exists || action.chunk % pp != stage {
                    return Err(format!(
                        "gives stage {stage} the {action}, which is not its work"
                    ));
                }
                if !listed.insert(action) {
                    return Err(format!("repeats the {action}"));
                }
            }
        }

        for chunk in 0..self.chunks {
            for micro_batch in 0..self.micro_batches {
                check_both_passes(&listed, chunk, micro_batch)?;
            }
        }
        Ok(())
    }
}

/// Checks that `chunk` takes `micro_batch` forward, and backward either whole or in two halves.
fn check_both_passes(
    listed: &HashSet<Action>,
    chunk: usize,
    micro_batch: usize,
) -> Result<(), String> {
    let action = |work| Action::new(work, chunk, micro_batch);
    let is_listed = |work| listed.contains(&action(work));
    if !is_listed(Work::Forward) {
        return Err(format!("skips the {}", action(Work::Forward)));
    }

    let backward = action(Work::Backward);
    let halves = [Work::BackwardInput, Work::BackwardWeights];
    if is_listed(Work::Backward) {
        if halves.into_iter().any(is_listed) {
            return Err(format!("does the {backward} both whole and in halves"));
        }
    } else if !halves.into_iter().all(is_listed) {
        return Err(format!("skips all or half of the {backward}"));
    }
    Ok(())
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (stage, actions) in self.stages.iter().enumerate() {
            write!(f, "stage {stage}:")?;
            for action in actions {
                let letter = match action.work {
                    Work::Forward => 'F',
                    Work::Backward => 'B',
                    Work::BackwardInput => 'I',
                    Work::BackwardWeights => 'W',
                };
                write!(f, " {letter}{}", action.micro_batch)?;
                if self.chunks > self.stages() {
                    write!(f, "@{}", action.chunk)?;
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
