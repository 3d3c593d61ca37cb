//! One rank's memory at its peak. All sums are in `f32` values until the end.

use ashloom_core::kernels::{LogitsSize, Precision};

use super::stage::{Holdings, Stage, VALUE_BYTES};
use super::types::Memory;
use crate::data_parallel::BUCKET_VALUES;
use crate::layout::ScheduleKind;

/// For huge pages, and freed buffers that the allocator keeps.
const ALLOCATOR_SLACK: f64 = 1.05;

/// What each parameter takes besides its values: its tensors' handles, its nodes on the tape, and its
/// records in a save. It shows in a deep and narrow model.
const PARAM_BYTES: f64 = 9216.0;

impl Stage<'_> {
    pub(super) fn memory(&self) -> Memory {
        let weights = self.weights();
        let gradients = self.gradients();
        let state = self.holdings.state;
        let saved = self.saved_activations() + self.logits();
        let working = self.working_activations();

        let gradients_and_saved = if self.micro_batches == 1 {
            // Gradients then come into being as activations are let go of.
            gradients.max(saved + self.largest_part().min(gradients))
        } else {
            gradients + saved
        };
        let tensor_bytes = VALUE_BYTES * (weights + state + gradients_and_saved + working);
        let total = tensor_bytes * ALLOCATOR_SLACK
            + self.saving_bytes()
            + PARAM_BYTES * self.holdings.params;

        let bytes = |values: f64| (VALUE_BYTES * values) as u64;
        Memory {
            weights: bytes(weights),
            gradients: bytes(gradients),
            optimizer: bytes(state),
            activations: bytes(saved + working),
            total: total as u64,
        }
    }

    fn largest_part(&self) -> f64 {
        self.parts
            .iter()
            .map(|&part| self.cost(part).weights)
            .fold(0.0, f64::max)
    }

    /// A part's weights are gathered, and its gradients reduced, while its neighbour works.
    fn largest_two_parts(&self) -> f64 {
        let of_pair = |pair: &[usize]| self.cost(pair[0]).weights + self.cost(pair[1]).weights;
        self.parts
            .windows(2)
            .map(of_pair)
            .fold(self.largest_part(), f64::max)
    }

    fn weights(&self) -> f64 {
        let Holdings {
            held,
            stored,
            sharded,
            ..
        } = self.holdings;
        let gathered = if self.layout.zero == 3 {
            self.largest_two_parts().min(sharded)
        } else {
            sharded
        };

        let copies = match self.has_bf16_copies() {
            true if self.layout.zero == 3 => (stored + gathered) / 2.0,
            true => held / 2.0,
            false => gathered,
        };
        let in_graphs = if self.work.has_graphs { held } else { 0.0 };
        stored + copies + in_graphs
    }

    fn gradients(&self) -> f64 {
        let Holdings {
            trained,
            trained_stored,
            reduced,
            ..
        } = self.holdings;
        let in_graphs = if self.work.has_graphs { trained } else { 0.0 };
        let own = if self.layout.zero >= 2 && trained_stored < trained {
            trained_stored + self.largest_two_parts().min(reduced)
        } else {
            let bucket = (reduced / 4.0).min(BUCKET_VALUES as f64);
            trained + bucket
        };
        if self.work.is_exact {
            // Integers take two words, and each is made from a weight's gradient in floats.
            return 2.0 * own + self.holdings.largest_trained;
        }
        in_graphs + own
    }

    /// What `part` saves for each token when it records its tape.
    fn saved_on_tape(&self, part: usize) -> f64 {
        let narrowing = if self.work.precision == Precision::Bf16 {
            0.5
        } else {
            1.0
        };
        self.cost(part).saved * narrowing
    }

    /// What it keeps for each token until its backward pass.
    fn saved_by(&self, part: usize) -> f64 {
        if self.is_recomputed(part) {
            self.costs.passed
        } else {
            self.saved_on_tape(part)
        }
    }

    /// How many micro-batches' activations of the whole stage wait at one time.
    fn micro_batches_waiting(&self) -> f64 {
        self.chunks_waiting as f64 * self.layout.pp as f64 / self.layout.chunks() as f64
    }

    fn saved_activations(&self) -> f64 {
        let per_token: f64 = self.parts.iter().map(|&part| self.saved_by(part)).sum();
        // The forward graph and the backward graph each have buffers for one micro-batch.
        let micro_batches = if self.work.has_graphs {
            2.0
        } else {
            self.micro_batches_waiting()
        };
        self.tokens as f64 * per_token * micro_batches
    }

    /// What exists only while one part works: gradients of activations, and all that it recomputes.
    fn working_activations(&self) -> f64 {
        let of_part = |&part: &usize| {
            let recomputed = (self.saved_on_tape(part) - self.saved_by(part)).max(0.0);
            2.0 * (self.cost(part).widest + self.costs.hidden) + recomputed
        };
        self.tokens as f64 * self.parts.iter().map(of_part).fold(0.0, f64::max)
    }

    /// The logits, or the block of them that the loss has at a time.
    fn logits(&self) -> f64 {
        let Self {
            work,
            layout,
            costs,
            ..
        } = self;
        if !self.parts.contains(&(costs.parts.len() - 1)) {
            return 0.0;
        }
        let size = LogitsSize {
            tokens: self.tokens,
            vocab: costs.logits as usize,
            width: costs.hidden as usize,
        };
        let backward_follows = matches!(
            layout.schedule,
            ScheduleKind::OneFOneB | ScheduleKind::Interleaved
        );

        if work.is_on_cpu && !size.is_cut_on_cpu(layout.tp == 1 && backward_follows) {
            // Under GPipe and zero-bubble schedules the last stage holds several micro-batches too.
            let micro_batches = if layout.chunks() == layout.pp {
                self.micro_batches_waiting()
            } else {
                1.0
            };
            return costs.logits * self.tokens as f64 * micro_batches;
        }

        let block_tokens = if work.is_on_cpu {
            size.block_on_cpu()
        } else {
            size.block_on_gpu()
        };
        // The table's gradient is summed apart, beside that of earlier micro-batches.
        let second_table_rows = if self.micro_batches > 1 {
            costs.hidden
        } else {
            0.0
        };
        costs.logits * (block_tokens as f64 + second_table_rows)
    }

    /// The buffers of a save, in bytes.
    fn saving_bytes(&self) -> f64 {
        let written = VALUE_BYTES * self.holdings.written;
        written.min(self.work.budget as f64) / 4.0
    }
}
