//! What a plan is told besides the run's configuration.

use std::collections::BTreeSet;

use ashloom_parallel::estimate::Hardware;

use crate::RunConfig;

/// The machines to plan for, and what is not the planner's to choose.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PlanOptions {
    /// By default CPUs if the run's device is the CPU, and otherwise H100s.
    pub hardware: Option<Hardware>,
    /// The keys of `[parallel]`, such as `tp`, whose values are those of the configuration in every layout.
    pub fixed: BTreeSet<String>,
}

impl PlanOptions {
    /// The figures that a plan for `config` uses.
    #[doc(hidden)]
    pub fn hardware_for(&self, config: &RunConfig) -> Hardware {
        match self.hardware {
            Some(hardware) => hardware,
            None if config.run.device.is_cpu() => Hardware::cpu(),
            None => Hardware::h100(config.run.precision),
        }
    }

    /// The values to try for `key`: the `stated` one if it is fixed, and otherwise the `usual` ones.
    pub(super) fn values<T>(
        &self,
        key: &str,
        stated: T,
        usual: impl IntoIterator<Item = T>,
    ) -> Vec<T> {
        match self.fixed.contains(key) {
            true => vec![stated],
            false => usual.into_iter().collect(),
        }
    }
}
