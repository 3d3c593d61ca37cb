//! The figures of a device and its links, from which a step's time is estimated.

use ashloom_core::kernels::Precision;
use serde::Serialize;

use crate::error::{Error, Result};

/// What one rank computes and sends in a second. Change any figure to suit your machines.
///
/// ```
/// # use ashloom_parallel::{Precision, estimate::Hardware};
/// let mut on_ethernet = Hardware::h100(Precision::Bf16);
/// on_ethernet.link_between = 12.5;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Hardware {
    /// The peak of dense matrix products, in TFLOP/s.
    pub tflops: f64,
    /// The share of that peak which large products reach.
    pub efficiency: f64,
    /// The speed of the rank's own memory, in GB/s.
    pub memory_bandwidth: f64,
    /// The ranks in one machine.
    pub machine_ranks: usize,
    /// What a rank sends to others in its machine, in GB/s.
    pub link_within: f64,
    /// What a rank sends to other machines, in GB/s.
    pub link_between: f64,
    /// The microseconds that a message takes between machines, however short it is.
    pub latency: f64,
}

/// Collectives reach about this share of a link's nominal speed.
const LINK_EFFICIENCY: f64 = 0.8;
/// A message within a machine takes this share of the latency between machines.
const LATENCY_WITHIN: f64 = 0.2;

/// Ranks that take part in a collective.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub ranks: usize,
    /// From one of them to the next.
    pub stride: usize,
}

impl Hardware {
    /// H100 SXM, eight to a machine, with NVLink and 400 Gb/s for each.
    pub fn h100(precision: Precision) -> Self {
        Self {
            tflops: if precision == Precision::Bf16 {
                989.0
            } else {
                67.0
            },
            efficiency: 0.75,
            memory_bandwidth: 3350.0,
            machine_ranks: 8,
            link_within: 450.0,
            link_between: 50.0,
            latency: 5.0,
        }
    }

    /// H200 SXM: an H100 with faster memory.
    pub fn h200(precision: Precision) -> Self {
        Self {
            memory_bandwidth: 4800.0,
            ..Self::h100(precision)
        }
    }

    /// A100 SXM of 80 GB, eight to a machine, with NVLink and 200 Gb/s for each.
    pub fn a100(precision: Precision) -> Self {
        Self {
            tflops: if precision == Precision::Bf16 {
                312.0
            } else {
                19.5
            },
            memory_bandwidth: 2039.0,
            link_within: 300.0,
            link_between: 25.0,
            ..Self::h100(precision)
        }
    }

    /// One core with AVX-512 for each rank, 64 to a machine, and 100 Gb/s for each machine.
    pub fn cpu() -> Self {
        Self {
            tflops: 0.12,
            efficiency: 0.75,
            memory_bandwidth: 10.0,
            machine_ranks: 64,
            link_within: 5.0,
            link_between: 0.2,
            latency: 20.0,
        }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        for (name, figure, most) in [
            ("tflops", self.tflops, 1e9),
            ("efficiency", self.efficiency, 1.0),
            ("memory-bandwidth", self.memory_bandwidth, 1e9),
            ("machine-ranks", self.machine_ranks as f64, 1e9),
            ("link-within", self.link_within, 1e9),
            ("link-between", self.link_between, 1e9),
            ("latency", self.latency, 1e9),
        ] {
            if !(1e-6..=most).contains(&figure) {
                return Err(Error::Layout(format!(
                    "--{name} is {figure}; give a number from 0.000001 to {most}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn seconds_to_compute(&self, flops: f64) -> f64 {
        flops / (1e12 * self.tflops * self.efficiency)
    }

    pub(super) fn seconds_in_memory(&self, bytes: f64) -> f64 {
        bytes / (1e9 * self.memory_bandwidth)
    }

    /// For a rank to send `bytes` to the others of `group`, in `calls` collectives, over its own link.
    pub(super) fn seconds_to_send(&self, bytes: f64, calls: f64, group: Group) -> f64 {
        self.seconds_over_links(bytes, calls, group, 1)
    }

    /// [`Hardware::seconds_to_send`] around a ring. It leaves each machine once, so the group's ranks in a machine can
    /// share their links to the next.
    pub(super) fn seconds_in_ring(&self, bytes: f64, calls: f64, group: Group) -> f64 {
        self.seconds_over_links(
            bytes,
            calls,
            group,
            (self.machine_ranks / group.stride).max(1),
        )
    }

    fn seconds_over_links(&self, bytes: f64, calls: f64, group: Group, links: usize) -> f64 {
        let hops = calls * (group.ranks - 1) as f64;
        let span = group.ranks * group.stride;
        // A group that does not divide a machine comes to lie across two, if there are two.
        let (speed, latency) = if self.machine_ranks.is_multiple_of(span) {
            (self.link_within, LATENCY_WITHIN * self.latency)
        } else {
            (
                self.link_within.min(links as f64 * self.link_between),
                self.latency,
            )
        };
        bytes / (1e9 * LINK_EFFICIENCY * speed) + 1e-6 * latency * hops
    }

    /// The same figures for a job of `ranks`, which may leave a machine partly empty.
    pub(super) fn for_ranks(mut self, ranks: usize) -> Self {
        self.machine_ranks = self.machine_ranks.min(ranks);
        self
    }
}
