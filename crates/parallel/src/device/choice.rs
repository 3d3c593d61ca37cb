//! The device that a user asks for, and its name in flags and files.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Backend {
    #[default]
    Cpu,
    Wgpu,
    Cuda,
}

impl Backend {
    const ALL: [Self; 3] = [Self::Cpu, Self::Wgpu, Self::Cuda];

    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Wgpu => "wgpu",
            Self::Cuda => "cuda",
        }
    }
}

/// Where to compute: `cpu`; `wgpu` or `cuda`, for a device of its own for each rank; or one device for
/// all, as `cuda:1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DeviceChoice {
    pub(crate) backend: Backend,
    pub(super) index: Option<usize>,
}

impl DeviceChoice {
    /// Whether this is the CPU, with Ashloom's own kernels.
    #[doc(hidden)]
    pub fn is_cpu(self) -> bool {
        self.backend == Backend::Cpu
    }

    fn parse(text: &str) -> Option<Self> {
        let (name, index) = match text.split_once(':') {
            Some((name, index)) => (name, Some(index.parse().ok()?)),
            None => (text, None),
        };
        let backend = Backend::ALL
            .into_iter()
            .find(|backend| backend.name().eq_ignore_ascii_case(name))?;
        let is_numbered_cpu = backend == Backend::Cpu && index.is_some();
        (!is_numbered_cpu).then_some(Self { backend, index })
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            Error::Device(format!(
                "there is no device `{text}`; give cpu, wgpu or cuda, or one GPU as in cuda:1"
            ))
        })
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
        f.write_str(self.name())
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.index {
            Some(index) => write!(f, "{}:{index}", self.backend),
            None => write!(f, "{}", self.backend),
        }
    }
}
