//! Which device a rank computes on. Everything else uses the answer given here.

mod inventory;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ashloom_core::kernels::KernelChoice;
use burn::tensor::Device;
pub(crate) use inventory::Found;
use serde::{Deserialize, Serialize};

use crate::comm::{Communicator, Group};
use crate::{Error, Job, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Backend {
    #[default]
    Cpu,
    Wgpu,
    Cuda,
}

const BACKENDS: [(&str, Backend); 3] = [
    ("cpu", Backend::Cpu),
    ("wgpu", Backend::Wgpu),
    ("cuda", Backend::Cuda),
];

/// Where to compute: `cpu`; `wgpu` or `cuda`, for a device of its own for each rank; or one device for all, as `cuda:1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DeviceChoice {
    pub(crate) backend: Backend,
    index: Option<usize>,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, index) = text
            .split_once(':')
            .map_or((text, None), |(name, index)| (name, Some(index.parse())));
        match (
            BACKENDS
                .iter()
                .find(|(known, _)| known.eq_ignore_ascii_case(name)),
            index.transpose(),
        ) {
            (Some(&(_, backend)), Ok(index)) if backend != Backend::Cpu || index.is_none() => {
                Ok(Self { backend, index })
            }
            _ => Err(Error::Device(format!(
                "there is no device `{text}`; give cpu, wgpu or cuda, or one GPU as in cuda:1"
            ))),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        choice.to_string()
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(BACKENDS[*self as usize].0)
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.backend)?;
        self.index
            .iter()
            .try_for_each(|index| write!(f, ":{index}"))
    }
}

impl DeviceChoice {
    /// Whether this is the CPU, with Ashloom's own kernels.
    #[doc(hidden)]
    pub fn is_cpu(self) -> bool {
        self.backend == Backend::Cpu
    }

    /// The name of each device of this kind that the process can use, or why there is none.
    pub fn visible(self) -> Result<Vec<String>> {
        Ok(inventory::of(self.backend)?
            .into_iter()
            .map(|found| found.name)
            .collect())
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

    /// Checks what can be known before there are ranks, and returns the first one's device.
    pub(crate) fn check(self, local_ranks: usize, may_share: bool) -> Result<Found> {
        let mut visible = inventory::of(self.backend)?;
        self.ordinal(visible.len(), 0, local_ranks, may_share)
            .map(|ordinal| visible.swap_remove(ordinal))
    }

    /// This rank's device, and the best transport for its tensors. Collective, unless it is the CPU.
    #[cfg_attr(not(feature = "nccl"), expect(unused_variables))]
    pub(crate) fn connect(
        self,
        may_share: bool,
        kernels: &KernelChoice,
        world: Arc<dyn Communicator>,
    ) -> Result<(Found, Arc<dyn Communicator>)> {
        let found = self.resolve(may_share, &Group::plain("world", world.clone()))?;
        #[cfg(feature = "nccl")]
        {
            use crate::comm::nccl::Nccl;

            // NCCL refuses two ranks on one GPU.
            let is_possible = self.backend == Backend::Cuda && world.size() > 1 && !found.is_shared;
            if is_possible && !kernels.disabled.contains(&crate::FastPath::Nccl) {
                if !kernels.untested {
                    Nccl::test(world.clone(), &found.device, found.ordinal)?;
                }
                let world = Arc::new(Nccl::over(world, &found.device, found.ordinal)?);
                return Ok((found, world));
            }
        }
        Ok((found, world))
    }

    fn resolve(self, may_share: bool, world: &Group) -> Result<Found> {
        let mut visible = inventory::of(self.backend)?;
        if self.is_cpu() {
            return Ok(visible.swap_remove(0));
        }
        let host = Job::current()?.host();
        let hosts = world.exchange("choosing devices", host.to_owned())?;
        let on_host = |hosts: &[String]| hosts.iter().filter(|other| *other == host).count();
        let ordinal = self.ordinal(
            visible.len(),
            on_host(&hosts[..world.rank()]),
            on_host(&hosts),
            may_share,
        )?;
        let found = visible.swap_remove(ordinal);
        let identities = world.exchange(
            "comparing devices",
            found
                .identity
                .as_ref()
                .map(|identity| format!("{identity} on {host}")),
        )?;
        match first_shared(&identities).filter(|_| !may_share && self.index.is_none()) {
            Some((a, b, identity)) => Err(Error::Device(format!(
                "ranks {a} and {b} would both use the GPU {identity}; give each its own, or add --share-devices"
            ))),
            None => Ok(Found {
                ordinal,
                is_shared: first_shared(&identities).is_some(),
                ..found
            }),
        }
    }
}

/// Two ranks with one device. Numbers cannot show that, since under Slurm each rank's own may be number 0.
fn first_shared(identities: &[Option<String>]) -> Option<(usize, usize, &str)> {
    let mut seen = std::collections::HashMap::new();
    let mut known = identities
        .iter()
        .enumerate()
        .filter_map(|(rank, identity)| Some((rank, identity.as_deref()?)));
    known.find_map(|(rank, identity)| Some((seen.insert(identity, rank)?, rank, identity)))
}

/// Waits for all work that this thread has given `device`.
pub(crate) fn synchronize(device: &Device) -> Result<()> {
    device
        .sync()
        .map_err(|error| Error::Communication(format!("the device failed: {error}")))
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
