//! Where a job's processes are.

use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Process {
    pub host: String,
    id: u32,
    /// Equal for processes that may run on the same cores.
    affinity: u64,
    cores: usize,
}

impl Process {
    pub(crate) fn this(host: String) -> Self {
        let (status, mut affinity) = (
            std::fs::read_to_string("/proc/self/status").unwrap_or_default(),
            DefaultHasher::new(),
        );
        status
            .lines()
            .find(|line| line.starts_with("Cpus_allowed_list"))
            .hash(&mut affinity);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            host,
            id: std::process::id(),
            affinity: affinity.finish(),
            cores,
        }
    }

    /// An equal share of its cores among those of `all` that have the same ones.
    pub(super) fn share_of_cores(&self, all: &[Self]) -> usize {
        let sharers = all
            .iter()
            .filter(|other| (&other.host, other.affinity) == (&self.host, self.affinity))
            .count();
        (self.cores / sharers.max(1)).max(1)
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "process {} on {}", self.id, self.host)
    }
}

/// The launcher's ranks, with each host's together. Tensor groups are neighbours, and so stay on one host.
#[cfg(any(feature = "mpi", test))]
pub(crate) fn order_by_host(all: &[Process]) -> Vec<usize> {
    let (mut first_on, mut order) = (HashMap::new(), (0..all.len()).collect::<Vec<_>>());
    order
        .iter()
        .for_each(|&index| _ = first_on.entry(&all[index].host).or_insert(index));
    order.sort_by_key(|&index| first_on[&all[index].host]);
    order
}

/// The number of processes on each host.
pub(super) fn host_sizes(all: &[Process]) -> HashMap<&str, usize> {
    let mut sizes = HashMap::new();
    all.iter()
        .for_each(|process| *sizes.entry(&*process.host).or_default() += 1);
    sizes
}

#[test]
fn hosts_are_kept_together_and_cores_are_shared() {
    let all = [("b", 1), ("a", 1), ("b", 1), ("a", 2), ("b", 1)].map(|(host, affinity)| Process {
        host: host.into(),
        id: 0,
        affinity,
        cores: 8,
    });
    assert_eq!(order_by_host(&all), [0, 2, 4, 1, 3]);
    assert_eq!(
        all.each_ref().map(|process| process.share_of_cores(&all)),
        [2, 8, 2, 8, 2]
    );
}
