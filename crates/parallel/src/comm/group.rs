//! A communicator as the engine uses it: free when it has one rank, and reported to hooks otherwise.

use std::sync::Arc;
use std::time::Instant;

use ashloom_core::host;
use burn::Tensor;
use burn::tensor::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Collective, Communicator, Message, Pending};
use crate::hooks::Hooks;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Group {
    name: &'static str,
    transport: Arc<dyn Communicator>,
    hooks: Hooks,
    /// Where tensors come from and go to.
    device: Device,
}

/// A collective that was started.
pub(crate) enum Started {
    Done(Vec<Tensor<1>>),
    Running {
        group: Group,
        operation: &'static str,
        values: usize,
        pending: Box<dyn Pending>,
    },
}

fn count(tensors: &[Tensor<1>]) -> usize {
    tensors.iter().map(|tensor| tensor.dims()[0]).sum()
}

impl Group {
    pub(crate) fn new(
        name: &'static str,
        transport: Arc<dyn Communicator>,
        hooks: Hooks,
        device: Device,
    ) -> Self {
        Self {
            name,
            transport,
            hooks,
            device,
        }
    }

    /// A group for small values, which no hook sees.
    pub(crate) fn plain(name: &'static str, transport: Arc<dyn Communicator>) -> Self {
        let hooks = Hooks {
            rank: transport.rank(),
            all: Arc::new([]),
        };
        Self::new(name, transport, hooks, Device::flex())
    }

    pub(crate) fn transport(&self) -> &dyn Communicator {
        &*self.transport
    }

    /// Where its tensors are.
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    fn outgoing(&self, tensors: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        if self.transport.carries(&self.device) {
            tensors
        } else {
            tensors.into_iter().map(host::fetch).collect()
        }
    }

    fn incoming(&self, tensors: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        tensors
            .into_iter()
            .map(|tensor| host::send_to(tensor, self.device.clone()))
            .collect()
    }

    /// `label` tells apart groups of one name that share members.
    pub(crate) fn subgroup(
        &self,
        name: &'static str,
        label: &str,
        members: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let transport = self
            .transport
            .subgroup(&format!("{name}{label}"), &members.collect::<Vec<_>>())?;
        Ok(Self::new(
            name,
            transport,
            self.hooks.clone(),
            self.device.clone(),
        ))
    }

    /// For use off the rank's own thread, which is the only one that calls hooks.
    pub(crate) fn unobserved(self) -> Self {
        Self {
            hooks: Hooks {
                all: Arc::new([]),
                ..self.hooks
            },
            ..self
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.transport.rank()
    }

    pub(crate) fn size(&self) -> usize {
        self.transport.size()
    }

    pub(crate) fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Started> {
        if self.size() == 1 || tensors.is_empty() {
            return Ok(Started::Done(tensors));
        }
        let (operation, values) = (collective.name(), count(&tensors));
        Ok(Started::Running {
            group: self.clone(),
            operation,
            values,
            pending: self.transport.start(collective, self.outgoing(tensors))?,
        })
    }

    /// A whole collective on one tensor.
    pub(crate) fn run(&self, collective: Collective, tensor: Tensor<1>) -> Result<Tensor<1>> {
        let result = self.start(collective, vec![tensor])?.finish()?.pop();
        result.ok_or_else(|| Error::Communication("the transport returned no tensor".into()))
    }

    pub(crate) fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        let (start, values) = (Instant::now(), count(&message.tensors));
        self.transport.send(
            to,
            tag,
            Message {
                tensors: self.outgoing(message.tensors),
                ..message
            },
        )?;
        self.hooks
            .communicated(self.name, "send", values, start, start)
    }

    pub(crate) fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        let start = Instant::now();
        let message = self.transport.receive(from, tag)?;
        self.hooks.communicated(
            self.name,
            "receive",
            count(&message.tensors),
            start,
            Instant::now(),
        )?;
        Ok(Message {
            tensors: self.incoming(message.tensors),
            ..message
        })
    }

    /// Every rank's `value`, in rank order. JSON has no NaN, so send floats as their bits.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        operation: &str,
        value: T,
    ) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(vec![value]);
        }
        let garbled =
            |error| Error::Communication(format!("ranks cannot exchange `{operation}`: {error}"));
        let start = Instant::now();
        let all = self
            .transport
            .exchange(operation, serde_json::to_vec(&value).map_err(garbled)?)?;
        self.hooks
            .communicated(self.name, "exchange", 0, start, Instant::now())?;
        all.iter()
            .map(|bytes| serde_json::from_slice(bytes).map_err(garbled))
            .collect()
    }
}

impl Started {
    pub(crate) fn finish(self) -> Result<Vec<Tensor<1>>> {
        match self {
            Self::Done(tensors) => Ok(tensors),
            Self::Running {
                group,
                operation,
                values,
                mut pending,
            } => {
                let start = Instant::now();
                pending.wait()?;
                let (ready, tensors) = (Instant::now(), group.incoming(pending.finish()?));
                group
                    .hooks
                    .communicated(group.name, operation, values, start, ready)?;
                Ok(tensors)
            }
        }
    }
}
