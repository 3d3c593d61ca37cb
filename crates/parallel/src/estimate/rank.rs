//! One rank's work, communication and memory.

use ashloom_core::kernels::{LogitsSize, Precision};

use super::costs::Costs;
use super::{Memory, VALUE_BYTES, Workload};
use crate::data::BUCKET_VALUES;
use crate::{Layout, ScheduleKind};

/// Huge pages, and freed buffers that are kept.
const ALLOCATOR_SLACK: f64 = 1.05;

/// Values of one stage's parameters, on one rank of a tensor group.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    held: f64,
    trained: f64,
    state: f64,
}

impl Sums {
    pub(super) fn add(&mut self, held: f64, state: Option<(f64, f64)>, shards: f64) {
        self.held += held;
        if let Some((times, other)) = state {
            (self.trained, self.state) = (
                self.trained + held,
                self.state + times * held / shards + other,
            );
        }
    }
}

/// One rank of one stage.
pub(super) struct Rank<'a> {
    pub work: &'a Workload<'a>,
    pub layout: &'a Layout,
    pub costs: &'a Costs,
    pub parts: Vec<usize>,
    pub sums: Sums,
    /// In a micro-batch.
    pub tokens: usize,
    pub micro_batches: usize,
    pub chunks_held: usize,
}

impl Rank<'_> {
    fn is_block(&self, part: usize) -> bool {
        (1..=self.work.model.block_count()).contains(&part)
    }

    fn is_run_twice(&self, part: usize) -> bool {
        self.work.has_graphs || (self.layout.recompute && self.is_block(part))
    }

    /// For one micro-batch.
    pub(super) fn flops(&self) -> f64 {
        let of_part = |&part: &usize| {
            self.costs.parts[part].flops(self.work.seq_len)
                * if self.is_run_twice(part) {
                    4.0 / 3.0
                } else {
                    1.0
                }
        };
        self.tokens as f64 * self.parts.iter().map(of_part).sum::<f64>()
    }

    /// In a step: within the tensor group, and to all others.
    pub(super) fn bytes_sent(&self) -> [f64; 2] {
        let (
            Self {
                layout,
                costs,
                sums,
                ..
            },
            micro_batches,
        ) = (self, self.micro_batches as f64);
        let (tokens, of_others) = (self.tokens as f64 * micro_batches, |ranks: usize| {
            1.0 - 1.0 / ranks as f64
        });
        let sums_of = |&part: &usize| {
            if !self.is_block(part) {
                1.0
            } else if layout.recompute {
                6.0
            } else {
                4.0
            }
        };
        let tensor = self.parts.iter().map(sums_of).sum::<f64>()
            * 2.0
            * of_others(layout.tp)
            * tokens
            * costs.hidden;
        let pipeline = if layout.pp > 1 {
            (2 * layout.chunks() / layout.pp) as f64 * tokens * costs.passed
        } else {
            0.0
        };
        let (reductions, gathers) = [
            (1.0, 1.0),
            (1.0, 1.0),
            (micro_batches, 1.0),
            (micro_batches, 2.0 * micro_batches),
        ][usize::from(layout.zero)];
        let (shards, replicas) = (layout.shards(), layout.dp / layout.shards());
        let data = (reductions * sums.trained + gathers * sums.held) * of_others(shards)
            + 2.0 * sums.trained / shards as f64 * of_others(replicas);
        [tensor, pipeline + data].map(|values| values * VALUE_BYTES)
    }

    /// Values that wait for the backward pass, and those that are at hand only while one part works.
    fn activations(&self) -> [f64; 2] {
        let (
            Self {
                work,
                layout,
                costs,
                ..
            },
            tokens,
        ) = (self, self.tokens as f64);
        let narrowing = if work.precision == Precision::Bf16 {
            0.5
        } else {
            1.0
        };
        let whole = |part: usize| costs.parts[part].kept * narrowing;
        let kept = |&part: &usize| {
            if layout.recompute && self.is_block(part) {
                costs.passed
            } else {
                whole(part)
            }
        };
        let in_stages = self.chunks_held as f64 * layout.pp as f64 / layout.chunks() as f64;
        let mut waiting = tokens
            * self.parts.iter().map(kept).sum::<f64>()
            * if work.has_graphs { 2.0 } else { in_stages };
        let at_hand = |&part: &usize| {
            2.0 * (costs.parts[part].widest + costs.hidden) + (whole(part) - kept(&part)).max(0.0)
        };
        let working = tokens * self.parts.iter().map(at_hand).fold(0.0, f64::max);
        if self.parts.contains(&(costs.parts.len() - 1)) {
            let size = LogitsSize {
                tokens: self.tokens,
                vocab: costs.logits as usize,
                width: costs.hidden as usize,
            };
            let backward_follows = matches!(
                layout.schedule,
                ScheduleKind::OneFOneB | ScheduleKind::Interleaved
            );
            waiting += costs.logits
                * if work.is_on_cpu && !size.is_cut_on_cpu(layout.tp == 1 && backward_follows) {
                    // Under GPipe and zero-bubble schedules the last stage holds several micro-batches too.
                    tokens
                        * if layout.chunks() == layout.pp {
                            in_stages
                        } else {
                            1.0
                        }
                } else {
                    // The table's gradient is summed apart, beside that of earlier micro-batches.
                    (if work.is_on_cpu {
                        size.block_on_cpu()
                    } else {
                        size.block_on_gpu()
                    }) as f64
                        + if self.micro_batches > 1 {
                            costs.hidden
                        } else {
                            0.0
                        }
                };
        }
        [waiting, working]
    }

    pub(super) fn memory(&self) -> Memory {
        let Self {
            work,
            layout,
            costs,
            sums,
            ..
        } = self;
        let of_part = |&part: &usize| {
            work.model.parts()[part]
                .params()
                .iter()
                .map(|&param| costs.held[param])
                .sum::<f64>()
        };
        let (shards, largest) = (
            layout.shards() as f64,
            self.parts.iter().map(of_part).fold(0.0, f64::max),
        );
        // A part's weights are gathered, and its gradients reduced, while its neighbour works.
        let two_parts = self
            .parts
            .windows(2)
            .map(|pair| pair.iter().map(of_part).sum::<f64>())
            .fold(largest, f64::max);
        let in_graphs = if work.has_graphs { 1.0 } else { 0.0 };
        let gathered = if shards == 1.0 {
            0.0
        } else if layout.zero == 3 {
            two_parts.min(sums.held)
        } else {
            sums.held
        };
        // A GPU computes with bf16 copies of the weights, and gathers those.
        let copies = match (work.is_on_cpu, work.precision) {
            (false, Precision::Bf16) if layout.zero == 3 => (sums.held / shards + gathered) / 2.0,
            (false, Precision::Bf16) => sums.held / 2.0,
            _ => gathered,
        };
        let weights = sums.held / shards + copies + in_graphs * sums.held;
        let gradients = in_graphs * sums.trained
            + match layout.dp {
                1 => sums.trained,
                _ if layout.zero >= 2 && shards > 1.0 => {
                    sums.trained / shards + two_parts.min(sums.trained)
                }
                _ => sums.trained + (sums.trained / 4.0).min(BUCKET_VALUES as f64),
            };
        let [waiting, working] = self.activations();
        // With one micro-batch, gradients come into being as activations are let go of.
        let both = if self.micro_batches == 1 {
            gradients.max(waiting + largest.min(gradients))
        } else {
            gradients + waiting
        };
        let tensors = VALUE_BYTES * (weights + sums.state + both + working);
        let written = VALUE_BYTES * (sums.held + sums.state * shards) / layout.dp as f64;
        let saving = (work.budget as f64).min(written) / 4.0;
        let [weights, gradients, optimizer, activations] =
            [weights, gradients, sums.state, waiting + working]
                .map(|values| (VALUE_BYTES * values) as u64);
        Memory {
            weights,
            gradients,
            optimizer,
            activations,
            total: (tensors * ALLOCATOR_SLACK + saving) as u64,
        }
    }
}
