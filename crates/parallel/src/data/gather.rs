//! All-gathers the stored windows into the weights that layers compute with.

use crate::Result;
use crate::comm::{Collective, Group, Started};
use crate::plan::Plan;
use crate::state::WeightStore;

/// The all-gather of one part's weights.
struct Gathering {
    part: usize,
    /// Those that were not in memory yet.
    params: Vec<usize>,
    started: Started,
}

/// Makes each part's weights usable in time, gathering the next part's while this one runs.
pub(crate) struct Gatherer<'a> {
    plan: &'a Plan,
    /// The ranks that store the other windows.
    shards: &'a Group,
    weights: &'a WeightStore,
    ahead: Option<Gathering>,
}

impl<'a> Gatherer<'a> {
    pub(crate) fn new(plan: &'a Plan, shards: &'a Group, weights: &'a WeightStore) -> Self {
        Self {
            plan,
            shards,
            weights,
            ahead: None,
        }
    }

    /// Runs `work` with the weights of `part`; `next` is the part that will run after it.
    pub(crate) fn with<R>(
        &mut self,
        part: usize,
        next: Option<usize>,
        work: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let gathering = match self.ahead.take() {
            Some(ahead) if ahead.part == part => ahead,
            _ => self.start(part)?,
        };
        self.ahead = next.map(|next| self.start(next)).transpose()?;
        for (param, values) in gathering
            .params
            .into_iter()
            .zip(gathering.started.finish()?)
        {
            self.weights.set_gathered(param, Some(values));
        }
        let result = work();
        self.shards.transport().note_progress();
        if self.frees_weights() {
            for &param in self.plan.params_of(part) {
                self.weights.set_gathered(param, None);
            }
        }
        result
    }

    /// Below ZeRO 3 gathered weights stay until the next update, so each is gathered once a step.
    fn frees_weights(&self) -> bool {
        self.plan.layout.zero == 3
    }

    fn start(&self, part: usize) -> Result<Gathering> {
        let is_missing = |&param: &usize| self.weights.gathered(param).is_none();
        let params: Vec<usize> = self
            .plan
            .params_of(part)
            .iter()
            .copied()
            .filter(is_missing)
            .collect();
        let declared: Vec<_> = params.iter().map(|&param| self.plan.param(param)).collect();
        let windows = self
            .weights
            .windows_to_gather(&declared, self.frees_weights())?;
        let lens = params
            .iter()
            .map(|param| self.plan.placements[param].held.len())
            .collect();
        Ok(Gathering {
            part,
            params,
            started: self.shards.start(Collective::AllGather(lens), windows)?,
        })
    }
}
