//! Gives each rank one of the visible devices, and the best transport for its tensors.

use std::collections::HashMap;
use std::sync::Arc;

use ashloom_core::kernels::KernelChoice;

use super::choice::DeviceChoice;
use super::found::Found;
use super::inventory;
use crate::comm::{Communicator, Group};
use crate::error::{Error, Result};
use crate::job::Job;

impl DeviceChoice {
    /// The name of each device of this kind that the process can use, or why there is none.
    pub fn visible(self) -> Result<Vec<String>> {
        let devices = inventory::of(self.backend)?;
        Ok(devices.into_iter().map(|found| found.name).collect())
    }

    /// Checks what can be known before there are ranks, and returns the first rank's device.
    pub(crate) fn check(self, local_ranks: usize, may_share: bool) -> Result<Found> {
        let mut visible = inventory::of(self.backend)?;
        let ordinal = self.ordinal(visible.len(), 0, local_ranks, may_share)?;
        Ok(visible.swap_remove(ordinal))
    }

    /// This rank's device, and the best transport for its tensors. Collective, unless it is the CPU.
    #[cfg_attr(not(feature = "nccl"), expect(unused_variables))]
    pub(crate) fn connect(
        self,
        may_share: bool,
        kernels: &KernelChoice,
        world: Arc<dyn Communicator>,
    ) -> Result<(Found, Arc<dyn Communicator>)> {
        let found = self.assign(may_share, &Group::plain("world", world.clone()))?;
        #[cfg(feature = "nccl")]
        {
            use ashloom_core::kernels::FastPath;

            use super::choice::Backend;
            use crate::comm::nccl::Nccl;

            // NCCL refuses two ranks on one GPU.
            let is_possible = self.backend == Backend::Cuda && world.size() > 1 && !found.is_shared;
            if is_possible && !kernels.disabled.contains(&FastPath::Nccl) {
                let nccl = || {
                    Nccl::over(
                        world.clone(),
                        &found.device,
                        found.ordinal,
                        crate::job::deadline(),
                    )
                };
                if !kernels.untested {
                    nccl()?.test()?;
                }
                let world = Arc::new(nccl()?);
                return Ok((found, world));
            }
        }
        Ok((found, world))
    }

    fn assign(self, may_share: bool, world: &Group) -> Result<Found> {
        let mut visible = inventory::of(self.backend)?;
        if self.is_cpu() {
            return Ok(visible.swap_remove(0));
        }

        let host = Job::current()?.host();
        let hosts = world.exchange("choosing devices", host.to_owned())?;
        let count_here = |hosts: &[String]| hosts.iter().filter(|other| *other == host).count();
        let local_rank = count_here(&hosts[..world.rank()]);
        let ordinal = self.ordinal(visible.len(), local_rank, count_here(&hosts), may_share)?;
        let found = visible.swap_remove(ordinal);

        let own_identity = found
            .identity
            .as_ref()
            .map(|identity| format!("{identity} on {host}"));
        let identities = world.exchange("comparing devices", own_identity)?;
        let shared = first_shared(&identities);
        // Naming one device for all ranks asks for sharing too.
        let is_sharing_meant = may_share || self.index.is_some();
        if let Some((first, second, identity)) = shared
            && !is_sharing_meant
        {
            return Err(Error::Device(format!(
                "ranks {first} and {second} would both use the GPU {identity}; give each its own, or add --share-devices"
            )));
        }
        Ok(Found {
            ordinal,
            is_shared: shared.is_some(),
            ..found
        })
    }

    /// The device of a rank, among the `visible` ones, from its place among the ranks on its machine.
    fn ordinal(
        self,
        visible: usize,
        local_rank: usize,
        local_ranks: usize,
        may_share: bool,
    ) -> Result<usize> {
        let backend = self.backend;
        match self.index {
            Some(index) if index < visible => Ok(index),
            Some(_) => Err(Error::Device(format!(
                "there is no device {self}, as {visible} are visible; count from {backend}:0"
            ))),
            // A launcher may show each rank its own device alone. If they are the same one, that is found later.
            None if visible == 1 || local_ranks <= visible || may_share => Ok(local_rank % visible),
            None => Err(Error::Device(format!(
                "{local_ranks} ranks on one machine see {visible} {backend} devices; start at most {visible}, or add --share-devices"
            ))),
        }
    }
}

/// Two ranks with one device, and that device. Numbers cannot show this, since under Slurm each rank's
/// own device may be number 0.
fn first_shared(identities: &[Option<String>]) -> Option<(usize, usize, &str)> {
    let mut users = HashMap::new();
    for (rank, identity) in identities.iter().enumerate() {
        if let Some(identity) = identity.as_deref()
            && let Some(earlier_rank) = users.insert(identity, rank)
        {
            return Some((earlier_rank, rank, identity));
        }
    }
    None
}

#[test]
fn each_rank_gets_the_device_that_its_place_and_the_choice_call_for() {
    let ordinal = |choice: &str, visible, rank, ranks, may_share| {
        choice
            .parse::<DeviceChoice>()
            .and_then(|choice| choice.ordinal(visible, rank, ranks, may_share))
            .map_err(|error| error.to_string())
    };
    // The driver numbers the visible devices from 0, so `2,3` and `3,1` are both just two.
    assert_eq!(
        [
            ordinal("cuda", 2, 1, 2, false),
            ordinal("cuda", 2, 0, 2, false)
        ],
        [Ok(1), Ok(0)]
    );
    assert_eq!(ordinal("cuda", 1, 3, 4, false), Ok(0));
    assert!(
        ordinal("cuda", 2, 0, 4, false)
            .unwrap_err()
            .contains("--share-devices")
    );
    assert_eq!(
        [
            ordinal("cuda", 2, 3, 4, true),
            ordinal("wgpu:1", 2, 0, 4, false)
        ],
        [Ok(1), Ok(1)]
    );
    assert!(
        ordinal("cuda:2", 2, 0, 1, false)
            .unwrap_err()
            .contains("no device cuda:2")
    );
    assert!(["gpu", "cpu:0", "cuda:"].iter().all(|name| {
        ordinal(name, 1, 0, 1, false)
            .unwrap_err()
            .contains("give cpu")
    }));

    let named = |names: [Option<&str>; 4]| {
        first_shared(&names.map(|name| name.map(String::from))).map(|(a, b, _)| (a, b))
    };
    assert_eq!(named([Some("a"), None, Some("b"), None]), None);
    assert_eq!(
        named([Some("a"), Some("b"), Some("c"), Some("b")]),
        Some((1, 3))
    );
}
