//! All-gathers the stored windows into the weights that layers compute with.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::comm::{Collective, Started};
use crate::error::Result;
use crate::mesh::Mesh;
use crate::plan::Plan;
use crate::state::WeightStore;

/// The all-gather of one part's weights.
struct Gathering {
    part: usize,
    /// For each kind of holders, the part's parameters that were not in memory yet.
    all_gathers: Vec<(Vec<usize>, Started)>,
}

/// Makes each part's weights usable in time, and prefetches the next part's while this one runs.
pub(crate) struct Gatherer {
    plan: Arc<Plan>,
    mesh: Arc<Mesh>,
    weights: Arc<WeightStore>,
    prefetched: Option<Gathering>,
    twin: Option<Twin>,
}

/// Another store of the same model, which is spared gathering the weights that both have alike.
struct Twin {
    weights: Arc<WeightStore>,
    differing: Arc<BTreeSet<usize>>,
}

impl Gatherer {
    pub(crate) fn new(plan: Arc<Plan>, mesh: Arc<Mesh>, weights: Arc<WeightStore>) -> Self {
        Self {
            plan,
            mesh,
            weights,
            prefetched: None,
            twin: None,
        }
    }

    /// Also hands to `weights` each gathered weight that stays in memory, unless it is among the `differing`.
    pub(crate) fn sharing_with(
        self,
        weights: Arc<WeightStore>,
        differing: Arc<BTreeSet<usize>>,
    ) -> Self {
        Self {
            twin: Some(Twin { weights, differing }),
            ..self
        }
    }

    /// Waits until the weights of `part` are in memory. `next` is the part that will run after it.
    pub(crate) fn gather(&mut self, part: usize, next: Option<usize>) -> Result<()> {
        let gathering = match self.prefetched.take() {
            Some(prefetched) if prefetched.part == part => prefetched,
            _ => self.start_all_gather(part)?,
        };
        if let Some(next) = next {
            self.prefetched = Some(self.start_all_gather(next)?);
        }

        for (params, started) in gathering.all_gathers {
            for (param, values) in params.into_iter().zip(started.finish()?) {
                if let Some(twin) = &self.twin
                    && !twin.differing.contains(&param)
                    && !self.is_freed(param)
                {
                    twin.weights.set_gathered(param, values.clone());
                }
                self.weights.set_gathered(param, values);
            }
        }
        Ok(())
    }

    /// Notes that `part` has run, and frees those of its gathered weights that do not stay.
    pub(crate) fn release(&self, part: usize) {
        self.mesh.world.transport().note_progress();
        for &param in self.plan.params_of(part) {
            if self.is_freed(param) {
                self.weights.drop_gathered(param);
            }
        }
    }

    fn is_freed(&self, param: usize) -> bool {
        let is_widened = self.weights.widens_bf16()
            && !self.plan.keeps_narrow
            && self.plan.narrowed.contains(&param);
        self.frees_weights() || is_widened
    }

    /// Below ZeRO 3 gathered weights stay until the next update, so each is gathered once a step.
    fn frees_weights(&self) -> bool {
        self.plan.layout.zero == 3
    }

    fn start_all_gather(&self, part: usize) -> Result<Gathering> {
        let mut all_gathers = Vec::new();
        for (&holders, groups) in &self.mesh.holders {
            let mut params = self.plan.params_of(part).to_vec();
            params.retain(|param| self.plan.placements[param].holders == holders);
            params.retain(|&param| self.weights.gathered(param).is_none());

            let declared: Vec<_> = params.iter().map(|&param| self.plan.param(param)).collect();
            let is_gathered_again = self.frees_weights();
            let windows = match self.plan.keeps_narrow {
                true => params
                    .iter()
                    .map(|&param| self.weights.stored(param))
                    .collect(),
                false => self
                    .weights
                    .windows_to_gather(&declared, is_gathered_again)?,
            };

            let whole_len = |param| self.plan.placements[param].held.len();
            let all_gather = Collective::AllGather(params.iter().map(whole_len).collect());
            all_gathers.push((params, groups.shards.start(all_gather, windows)?));
        }
        Ok(Gathering { part, all_gathers })
    }
}
