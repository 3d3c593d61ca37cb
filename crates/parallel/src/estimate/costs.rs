//! What a model costs one rank, read from its declarations.
//!
//! A matrix is taken to keep one activation along its axis that is not the hidden one, and a vector of
//! gains to keep its norm's input and output. That is exact for the blocks of Llama and GPT-2. An
//! expert counts as often as a token uses one, and all experts are taken to be equally busy.

use ashloom_core::{Axis, Model, Param};

use crate::layout::{Coordinates, Layout};
use crate::plan::{Placement, tensor_parallel};

/// A weight is multiplied and added once going forward, and twice going backward.
const FLOPS_PER_WEIGHT: f64 = 6.0;

/// One part's costs for each token, on the first rank of a tensor group.
#[derive(Clone, Copy, Default)]
pub(super) struct PartCost {
    /// The operations of the forward and backward passes that multiply by weights.
    weight_flops: f64,
    /// Those of attention, for each position in the sequence.
    flops_per_key: f64,
    /// Values saved for the backward pass.
    pub saved: f64,
    /// The most values in one activation.
    pub widest: f64,
    /// The queries, keys, values and outputs of attention, which context parallelism trades.
    pub attended: f64,
    /// The values that go to experts and come back.
    pub dispatched: f64,
    /// The values of the part's parameters that the rank computes with. This is not per token.
    pub weights: f64,
}

impl PartCost {
    pub(super) fn flops(&self, seq_len: usize) -> f64 {
        self.weight_flops + self.flops_per_key * seq_len as f64
    }
}

pub(super) struct Costs {
    /// The values of each parameter that the rank computes with.
    pub held: Vec<f64>,
    pub parts: Vec<PartCost>,
    /// The width of the hidden state.
    pub hidden: f64,
    /// The share of that width which passes between parts on one rank.
    pub passed: f64,
    /// Logits for each token.
    pub logits: f64,
}

impl Costs {
    pub(super) fn of(model: &Model, layout: &Layout) -> Self {
        // The stages of a parameter make no difference to the box that a rank holds of it.
        let held_of = |param| {
            Placement::of(param, layout, &[0], Coordinates::default())
                .held
                .len() as f64
        };
        let hidden = hidden_width(model);
        let mut costs = Self {
            held: model.params().iter().map(held_of).collect(),
            parts: Vec::new(),
            hidden,
            passed: if layout.sequence_parallel {
                hidden / layout.tp as f64
            } else {
                hidden
            },
            logits: 0.0,
        };

        for (index, part) in model.parts().iter().enumerate() {
            let mut cost = PartCost {
                widest: hidden,
                ..PartCost::default()
            };
            for &param in part.params() {
                cost.weights += costs.held[param];
                costs.add_param(&mut cost, model, layout, index, &model.params()[param]);
            }
            costs.parts.push(cost);
        }
        costs
    }

    /// Adds what using `param` costs to the `cost` of `part`.
    fn add_param(
        &mut self,
        cost: &mut PartCost,
        model: &Model,
        layout: &Layout,
        part: usize,
        param: &Param,
    ) {
        let hidden = self.hidden;
        let is_hidden = |axis: &Axis| {
            axis.values() as f64 == hidden && !tensor_parallel::is_split(layout, axis.name())
        };

        let uses = param.experts_per_token().unwrap_or(1) as f64;
        let matrix = param.of_one_expert();
        let axes = matrix.axes();
        if let [axis] = axes
            && is_hidden(axis)
            && !param.path().ends_with("bias")
        {
            cost.saved += self.passed + hidden;
        }
        if param.is_adapter() {
            // What a factor saves is its layer's input, which counts for the layer's weight.
            cost.weight_flops += FLOPS_PER_WEIGHT * self.held[param.index()];
            return;
        }
        // The embedding's tables are looked up, not multiplied.
        if axes.len() < 2 || part == 0 {
            return;
        }
        if is_convolution(param) {
            // The activation after it and a query's or key's norm save their inputs too.
            let channels = tensor_parallel::share(layout, axes[0], 0).values(axes[0]);
            cost.saved += 3.0 * channels.len() as f64;
            return;
        }

        let mut matrix_values = self.held[param.index()];
        if let Some(experts) = param.experts() {
            matrix_values /= experts.div_ceil(layout.ep) as f64;
            if cost.dispatched == 0.0 {
                // An expert's input and its result are both saved.
                cost.dispatched = 2.0 * uses * hidden;
                cost.saved += cost.dispatched;
                cost.widest = cost.widest.max(uses * hidden);
            }
        }
        // A weight under adapters has no gradient, which spares one product of the three.
        let products = if model.is_frozen_by_adapters(param) {
            2.0 / 3.0
        } else {
            1.0
        };
        cost.weight_flops += FLOPS_PER_WEIGHT * products * uses * matrix_values;

        let inner = axes
            .iter()
            .copied()
            .find(|axis| !is_hidden(axis))
            .unwrap_or(axes[0]);
        let inner_width =
            uses * tensor_parallel::share(layout, inner, 0).values(inner).len() as f64;
        if matches!(inner.name(), "heads" | "kv_heads") {
            cost.attended += inner_width;
        }
        // Heads after a convolution are taken for linear attention, whose cost is the same at any length.
        let mut in_part = model.parts()[part].params().iter();
        if inner.name() == "heads" && !in_part.any(|&other| is_convolution(&model.params()[other]))
        {
            // The part has one causal attention: two products, each over half of the keys.
            cost.flops_per_key = FLOPS_PER_WEIGHT * inner_width;
        }

        let is_head = part == model.parts().len() - 1;
        if is_head && inner.values() == model.vocab_size() {
            self.logits = inner_width;
        } else {
            cost.saved += inner_width;
            cost.widest = cost.widest.max(inner_width);
        }
    }
}

/// The width of the embedding's first table.
fn hidden_width(model: &Model) -> f64 {
    for &param in model.parts()[0].params() {
        if let [_, width] = model.params()[param].axes() {
            return width.values() as f64;
        }
    }
    0.0
}

/// The operations of the forward and backward passes for one token: six for each weight that it is multiplied by,
/// and attention.
pub fn flops_per_token(model: &Model, seq_len: usize) -> f64 {
    let costs = Costs::of(model, &Layout::default());
    costs.parts.iter().map(|part| part.flops(seq_len)).sum()
}

fn is_convolution(param: &Param) -> bool {
    param
        .axes()
        .last()
        .is_some_and(|axis| axis.name() == "taps")
}
