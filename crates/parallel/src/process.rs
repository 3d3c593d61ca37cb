//! Where a job's processes are, and which cores they have.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::{fmt, fs, thread};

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
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let allowed_cores = status
            .lines()
            .find(|line| line.starts_with("Cpus_allowed_list"));
        let mut affinity = DefaultHasher::new();
        allowed_cores.hash(&mut affinity);

        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self {
            host,
            id: std::process::id(),
            affinity: affinity.finish(),
            cores,
        }
    }

    /// An equal share of its cores among the processes of `all` that have the same cores.
    pub(crate) fn share_of_cores(&self, all: &[Self]) -> usize {
        let has_same_cores =
            |other: &&Self| other.host == self.host && other.affinity == self.affinity;
        let sharers = all.iter().filter(has_same_cores).count();
        (self.cores / sharers.max(1)).max(1)
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "process {} on {}", self.id, self.host)
    }
}

/// The launcher's ranks, with each host's together. Tensor groups are neighbours, and so stay on one
/// host.
#[cfg(any(feature = "mpi", test))]
pub(crate) fn order_by_host(all: &[Process]) -> Vec<usize> {
    let mut first_on_host = HashMap::new();
    for (rank, process) in all.iter().enumerate() {
        first_on_host.entry(&process.host).or_insert(rank);
    }
    let mut order: Vec<_> = (0..all.len()).collect();
    order.sort_by_key(|&rank| first_on_host[&all[rank].host]);
    order
}

/// The number of processes on each host.
pub(crate) fn host_sizes(all: &[Process]) -> HashMap<&str, usize> {
    let mut sizes = HashMap::new();
    for process in all {
        *sizes.entry(process.host.as_str()).or_default() += 1;
    }
    sizes
}

#[test]
fn hosts_are_kept_together_and_cores_are_shared() {
    let process = |(host, affinity): (&str, u64)| Process {
        host: host.into(),
        id: 0,
        affinity,
        cores: 8,
    };
    let all = [("b", 1), ("a", 1), ("b", 1), ("a", 2), ("b", 1)].map(process);
    assert_eq!(order_by_host(&all), [0, 2, 4, 1, 3]);
    let shares = all.each_ref().map(|process| process.share_of_cores(&all));
    assert_eq!(shares, [2, 8, 2, 8, 2]);
}
