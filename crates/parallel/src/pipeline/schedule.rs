//! A schedule as a list of actions per stage, and the simulation that checks it.

use std::collections::{HashMap, HashSet};
use std::fmt;

use crate::{Error, Result};

/// A kind of work on one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// The forward pass.
    Forward,
    /// The whole backward pass.
    Backward,
    /// The half of the backward pass that the previous chunk waits for.
    BackwardInput,
    /// The other half: the weights' gradients.
    BackwardWeights,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::BackwardInput => "backward (input)",
            Self::BackwardWeights => "backward (weights)",
        })
    }
}

/// One chunk's work on one micro-batch. Receiving its input and sending its output are implied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Action {
    /// What is done.
    pub work: Work,
    /// To which chunk; it runs on stage `chunk % pp`.
    pub chunk: usize,
    /// On which micro-batch.
    pub micro_batch: usize,
}

impl Action {
    /// An action.
    pub fn new(work: Work, chunk: usize, micro_batch: usize) -> Self {
        Self {
            work,
            chunk,
            micro_batch,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} of micro-batch {} in chunk {}",
            self.work, self.micro_batch, self.chunk
        )
    }
}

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
        schedule
            .check_complete()
            .and_then(|()| schedule.simulate(|_| 1.0))
            .map_err(|why| Error::Layout(format!("the schedule {why}")))?;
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
        let busy: f64 = self
            .stages
            .iter()
            .flatten()
            .map(|action| cost(action.work))
            .sum();
        self.simulate(&cost).map_or(f64::INFINITY, |ends| {
            ends.into_values().fold(0.0, f64::max) - busy / self.stages() as f64
        })
    }

    /// The most activations that `stage` holds at once, counted in micro-batches of one chunk.
    pub fn peak_activations(&self, stage: usize) -> usize {
        let held = self
            .actions(stage)
            .iter()
            .scan(0, |held: &mut usize, action| {
                *held += usize::from(action.work == Work::Forward);
                *held -= usize::from(matches!(
                    action.work,
                    Work::Backward | Work::BackwardWeights
                ));
                Some(*held)
            });
        held.max().unwrap_or(0)
    }

    fn check_complete(&self) -> Result<(), String> {
        let (
            pp,
            Self {
                chunks,
                micro_batches,
                ..
            },
        ) = (self.stages(), self);
        if pp == 0 || *chunks < pp || *micro_batches == 0 {
            return Err("needs a stage, a chunk for each stage, and a micro-batch".into());
        }
        let mut seen = HashSet::new();
        for (stage, &action) in self
            .stages
            .iter()
            .enumerate()
            .flat_map(|(stage, list)| list.iter().map(move |a| (stage, a)))
        {
            if action.chunk >= *chunks
                || action.micro_batch >= *micro_batches
                || action.chunk % pp != stage
            {
                return Err(format!(
                    "gives stage {stage} the {action}, which is not its work"
                ));
            }
            if !seen.insert(action) {
                return Err(format!("repeats the {action}"));
            }
        }
        for (chunk, micro_batch) in
            (0..*chunks).flat_map(|chunk| (0..*micro_batches).map(move |micro| (chunk, micro)))
        {
            let action = |work| Action {
                work,
                chunk,
                micro_batch,
            };
            let kinds = [
                Work::Forward,
                Work::Backward,
                Work::BackwardInput,
                Work::BackwardWeights,
            ];
            match kinds.map(|work| seen.contains(&action(work))) {
                [true, true, false, false] | [true, false, true, true] => {}
                [false, ..] => return Err(format!("skips the {}", action(Work::Forward))),
                [_, true, ..] => {
                    return Err(format!(
                        "does the {} both whole and in halves",
                        action(Work::Backward)
                    ));
                }
                _ => {
                    return Err(format!(
                        "skips all or half of the {}",
                        action(Work::Backward)
                    ));
                }
            }
        }
        Ok(())
    }

    /// When each action of `stages`, which may be forward passes alone, ends if each takes one unit of time.
    ///
    /// A whole backward pass is listed as [`Work::BackwardInput`].
    pub(super) fn end_times(
        stages: Vec<Vec<Action>>,
        chunks: usize,
    ) -> Result<HashMap<Action, f64>> {
        Self {
            stages,
            chunks,
            micro_batches: 0,
        }
        .simulate(|_| 1.0)
        .map_err(|why| Error::Layout(format!("the schedule {why}")))
    }

    /// When each action ends.
    fn simulate(&self, cost: impl Fn(Work) -> f64) -> Result<HashMap<Action, f64>, String> {
        // Ends are keyed by what others wait for, which a whole backward pass and its first half both provide.
        let mut ends = HashMap::<Action, f64>::new();
        let mut progress = vec![(0, 0.0f64); self.stages()];
        let mut awake: Vec<usize> = (0..self.stages()).collect();
        while let Some(stage) = awake.pop() {
            let (next, clock) = &mut progress[stage];
            while let Some(&action) = self.stages[stage].get(*next) {
                let Some(start) = self
                    .needs(action)
                    .try_fold(*clock, |start, need| Some(start.max(*ends.get(&need)?)))
                else {
                    break;
                };
                (*next, *clock) = (*next + 1, start + cost(action.work));
                let work = if action.work == Work::Backward {
                    Work::BackwardInput
                } else {
                    action.work
                };
                ends.insert(Action { work, ..action }, *clock);
                let waiter = if work == Work::Forward {
                    action.chunk + 1
                } else {
                    action.chunk.saturating_sub(1)
                };
                awake.push(waiter % self.stages());
            }
        }
        let stuck = progress.iter().zip(&self.stages).enumerate().filter_map(
            |(stage, ((next, _), list))| Some(format!("stage {stage} at the {}", list.get(*next)?)),
        );
        match stuck.take(4).collect::<Vec<_>>() {
            stuck if stuck.is_empty() => Ok(ends),
            stuck => Err(format!("would deadlock, with {}", stuck.join(" and "))),
        }
    }

    fn needs(&self, action: Action) -> impl Iterator<Item = Action> {
        let at = |work, chunk| Action {
            work,
            chunk,
            ..action
        };
        let chunk = action.chunk;
        let needs = match action.work {
            Work::Forward => [
                chunk
                    .checked_sub(1)
                    .map(|previous| at(Work::Forward, previous)),
                None,
            ],
            Work::BackwardWeights => [Some(at(Work::BackwardInput, chunk)), None],
            Work::Backward | Work::BackwardInput => [
                Some(at(Work::Forward, chunk)),
                (chunk + 1 < self.chunks).then(|| at(Work::BackwardInput, chunk + 1)),
            ],
        };
        needs.into_iter().flatten()
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (stage, actions) in self.stages.iter().enumerate() {
            write!(f, "stage {stage}:")?;
            for Action {
                work,
                chunk,
                micro_batch,
            } in actions
            {
                write!(f, " {}{micro_batch}", ['F', 'B', 'I', 'W'][*work as usize])?;
                if self.chunks > self.stages() {
                    write!(f, "@{chunk}")?;
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
