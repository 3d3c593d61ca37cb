//! A communicator as the engine uses it: what PyTorch calls a process group.
//!
//! A group of one rank costs nothing. A larger one reports each communication to the hooks, and
//! copies tensors through the CPU if its transport cannot reach their device.

use std::sync::Arc;
use std::time::Instant;

use ashloom_core::host;
use burn::Tensor;
use burn::tensor::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::communicator::{Collective, Communicator, Message, Pending};
use crate::error::{Error, Result};
use crate::hooks::Hooks;

#[derive(Clone)]
pub(crate) struct Group {
    name: &'static str,
    transport: Arc<dyn Communicator>,
    hooks: Hooks,
    /// Where tensors come from and go to.
    device: Device,
}

/// A collective that was started, like the handle that `async_op=True` gives in PyTorch.
pub(crate) enum Started {
    Done(Vec<Tensor<1>>),
    Running {
        group: Group,
        operation: &'static str,
        values: usize,
        pending: Box<dyn Pending>,
    },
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
        let hooks = Hooks::none(transport.rank());
        Self::new(name, transport, hooks, Device::flex())
    }

    /// `label` tells apart groups of one name that share members.
    pub(crate) fn subgroup(
        &self,
        name: &'static str,
        label: &str,
        members: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let members: Vec<usize> = members.collect();
        let transport = self
            .transport
            .subgroup(&format!("{name}{label}"), &members)?;
        Ok(Self::new(
            name,
            transport,
            self.hooks.clone(),
            self.device.clone(),
        ))
    }

    /// The same group, hidden from the hooks. They watch steps, on the rank's own thread.
    pub(crate) fn unobserved(self) -> Self {
        Self {
            hooks: Hooks::none(self.hooks.rank),
            ..self
        }
    }

    pub(crate) fn transport(&self) -> &dyn Communicator {
        &*self.transport
    }

    /// Where the group's tensors are.
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn rank(&self) -> usize {
        self.transport.rank()
    }

    pub(crate) fn size(&self) -> usize {
        self.transport.size()
    }

    /// Starts a collective on a bucket of flat tensors, without waiting for the other ranks.
    pub(crate) fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Started> {
        if self.size() == 1 || tensors.is_empty() {
            return Ok(Started::Done(tensors));
        }
        let operation = collective.name();
        let values = total_len(&tensors);
        let pending = self.transport.start(collective, self.outgoing(tensors))?;
        Ok(Started::Running {
            group: self.clone(),
            operation,
            values,
            pending,
        })
    }

    /// The sum of every rank's `tensor`.
    pub(crate) fn all_reduce(&self, tensor: Tensor<1>) -> Result<Tensor<1>> {
        self.run(Collective::AllReduce, tensor)
    }

    /// This rank's share of the sum of every rank's `tensor`.
    pub(crate) fn reduce_scatter(&self, tensor: Tensor<1>) -> Result<Tensor<1>> {
        self.run(Collective::ReduceScatter, tensor)
    }

    /// [`Group::reduce_scatter`] in which `add` does the sums, in rank order, whatever the transport. The tensor is cut
    /// between runs of `unit` values.
    pub(crate) fn reduce_scatter_by(
        &self,
        tensor: Tensor<1>,
        unit: usize,
        add: impl Fn(Tensor<1>, Tensor<1>) -> Result<Tensor<1>>,
    ) -> Result<Tensor<1>> {
        if self.size() == 1 {
            return Ok(tensor);
        }
        let share_of = |rank| {
            let units = ashloom_store::balanced(tensor.dims()[0] / unit, self.size(), rank);
            host::window(&tensor, unit * units.start..unit * units.end)
        };
        let pieces: Vec<Tensor<1>> = (0..self.size()).map(share_of).collect();
        let lens = vec![pieces[self.rank()].dims()[0]; self.size()];

        let mut versions = self.all_to_all(pieces, &lens)?;
        let mut sum = versions.remove(0);
        for version in versions {
            sum = add(sum, version)?;
        }
        Ok(sum)
    }

    /// Every rank's `share`, joined into one tensor of `whole_len` values.
    pub(crate) fn all_gather(&self, share: Tensor<1>, whole_len: usize) -> Result<Tensor<1>> {
        self.run(Collective::AllGather(vec![whole_len]), share)
    }

    /// Sends `pieces[peer]` to each rank, and returns the `receive_lens[peer]` values from each.
    pub(crate) fn all_to_all(
        &self,
        pieces: Vec<Tensor<1>>,
        receive_lens: &[usize],
    ) -> Result<Vec<Tensor<1>>> {
        if self.size() == 1 {
            return Ok(pieces);
        }
        let start = Instant::now();
        let values = total_len(&pieces);
        let received = self
            .transport
            .all_to_all(pieces, receive_lens, &self.device)?;
        self.hooks
            .communicated(self.name, "all-to-all", values, start, start)?;
        Ok(received)
    }

    pub(crate) fn send(&self, to: usize, tag: u64, mut message: Message) -> Result<()> {
        let start = Instant::now();
        let values = total_len(&message.tensors);
        message.tensors = self.outgoing(message.tensors);
        self.transport.send(to, tag, message)?;
        self.hooks
            .communicated(self.name, "send", values, start, start)
    }

    pub(crate) fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        let start = Instant::now();
        let mut message = self.transport.receive(from, tag)?;
        let values = total_len(&message.tensors);
        self.hooks
            .communicated(self.name, "receive", values, start, Instant::now())?;
        message.tensors = self.incoming(message.tensors);
        Ok(message)
    }

    /// The sum over all ranks of each of a few `numbers`.
    ///
    /// They are added in `f64` and in rank order, so every rank gets the same bits.
    pub(crate) fn all_reduce_numbers(&self, operation: &str, numbers: &[f64]) -> Result<Vec<f64>> {
        let own: Vec<u8> = numbers
            .iter()
            .flat_map(|number| number.to_le_bytes())
            .collect();
        let mut sums = vec![0.0; numbers.len()];
        for (rank, bytes) in self.exchange_bytes(operation, own)?.iter().enumerate() {
            if bytes.len() != size_of_val(numbers) {
                return Err(Error::Communication(format!(
                    "ranks {rank} and {} give different counts of numbers for `{operation}`",
                    self.rank()
                )));
            }
            let (encoded, _) = bytes.as_chunks();
            for (sum, &number) in sums.iter_mut().zip(encoded) {
                *sum += f64::from_le_bytes(number);
            }
        }
        Ok(sums)
    }

    /// Every rank's `value`, in rank order, like `all_gather_object`. Values travel as JSON, which
    /// has no NaN.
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
        let own = serde_json::to_vec(&value).map_err(garbled)?;
        let all = self.exchange_bytes(operation, own)?;
        all.iter()
            .map(|bytes| serde_json::from_slice(bytes).map_err(garbled))
            .collect()
    }

    /// This rank's `own` result, unless another rank's is an error. Then it is what `describe` makes
    /// of the first such rank's number and message.
    pub(crate) fn all_or_none<T>(
        &self,
        operation: &str,
        own: Result<T>,
        describe: impl FnOnce(usize, String) -> Error,
    ) -> Result<T> {
        let own_failure = own.as_ref().err().map(Error::to_string);
        let failures = self.exchange(operation, own_failure);
        let value = own?;
        for (rank, failure) in failures?.into_iter().enumerate() {
            if let Some(message) = failure {
                return Err(describe(rank, message));
            }
        }
        Ok(value)
    }

    fn run(&self, collective: Collective, tensor: Tensor<1>) -> Result<Tensor<1>> {
        let result = self.start(collective, vec![tensor])?.finish()?.pop();
        result.ok_or_else(|| Error::Communication("the transport returned no tensor".into()))
    }

    fn exchange_bytes(&self, operation: &str, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if self.size() == 1 {
            return Ok(vec![own]);
        }
        let start = Instant::now();
        let all = self.transport.exchange(operation, own)?;
        self.hooks
            .communicated(self.name, "exchange", 0, start, Instant::now())?;
        Ok(all)
    }

    fn outgoing(&self, tensors: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        if self.transport.carries(&self.device) {
            return tensors;
        }
        tensors.into_iter().map(host::fetch).collect()
    }

    fn incoming(&self, tensors: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        let to_device = |tensor| host::send_to(tensor, self.device.clone());
        tensors.into_iter().map(to_device).collect()
    }
}

impl Started {
    /// Waits for the collective, and returns its results in the order of its inputs.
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
                let ready = Instant::now();
                let tensors = group.incoming(pending.finish()?);
                group
                    .hooks
                    .communicated(group.name, operation, values, start, ready)?;
                Ok(tensors)
            }
        }
    }
}

fn total_len(tensors: &[Tensor<1>]) -> usize {
    tensors.iter().map(|tensor| tensor.dims()[0]).sum()
}
