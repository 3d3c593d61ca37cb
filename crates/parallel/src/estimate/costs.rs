//! What a model costs one rank, read from its declarations.

use ashloom_core::{Axis, Model, Param};

use crate::{Layout, tensor};

/// One part's costs for each token, on the first rank of a tensor group.
#[derive(Clone, Copy, Default)]
pub(super) struct PartCost {
    /// Of the forward and backward passes, as weights multiplied and as keys attended to.
    weight_flops: f64,
    flops_per_key: f64,
    /// Values kept for the backward pass.
    pub kept: f64,
    /// The most values in one activation.
    pub widest: f64,
}

pub(super) struct Costs {
    /// The values of each parameter that the rank computes with.
    pub held: Vec<f64>,
    pub parts: Vec<PartCost>,
    /// The width of the hidden state, and the share of it that passes between parts on one rank.
    pub hidden: f64,
    pub passed: f64,
    /// Logits for each token.
    pub logits: f64,
}

impl PartCost {
    pub(super) fn flops(&self, seq_len: usize) -> f64 {
        self.weight_flops + self.flops_per_key * seq_len as f64
    }
}

impl Costs {
    /// A matrix is taken to keep one activation along its axis that is not the hidden one, and a vector of gains its
    /// norm's input and output. That is exact for the blocks of Llama and GPT-2.
    pub(super) fn of(model: &Model, layout: &Layout) -> Self {
        let values = |axis: Axis| tensor::share(layout, axis, 0).values(axis).len() as f64;
        let held: Vec<f64> = model
            .params()
            .iter()
            .map(|param| param.axes().iter().copied().map(values).product())
            .collect();
        let first_table = model.parts()[0]
            .params()
            .iter()
            .map(|&param| model.params()[param].axes())
            .find(|axes| axes.len() == 2);
        let hidden = first_table.map_or(0.0, |axes| axes[1].values() as f64);
        let passed = if layout.sequence_parallel {
            hidden / layout.tp as f64
        } else {
            hidden
        };
        let is_hidden = |axis: &Axis| {
            axis.values() as f64 == hidden
                && !layout.split_axes.iter().any(|name| name == axis.name())
        };
        let (head, mut logits) = (model.parts().len() - 1, 0.0);
        let mut add = |cost: &mut PartCost, part: usize, param: &Param| match param.axes() {
            [_, _, ..] if part == 0 => {}
            axes @ [_, _, ..] => {
                let inner = axes
                    .iter()
                    .copied()
                    .find(|axis| !is_hidden(axis))
                    .unwrap_or(axes[0]);
                cost.weight_flops += 6.0 * held[param.index()];
                if inner.name() == "heads" {
                    // One causal attention in the part: two products, each over half of the keys.
                    cost.flops_per_key = 6.0 * values(inner);
                }
                if part == head && inner.values() == model.vocab_size() {
                    logits = values(inner);
                } else {
                    (cost.kept, cost.widest) =
                        (cost.kept + values(inner), cost.widest.max(values(inner)));
                }
            }
            [axis] if is_hidden(axis) && !param.path().ends_with("bias") => {
                cost.kept += passed + hidden
            }
            _ => {}
        };
        let of_part = |(index, part): (usize, &ashloom_core::engine::Part)| {
            let mut cost = PartCost {
                widest: hidden,
                ..PartCost::default()
            };
            part.params()
                .iter()
                .for_each(|&param| add(&mut cost, index, &model.params()[param]));
            cost
        };
        let parts = model.parts().iter().enumerate().map(of_part).collect();
        Self {
            held,
            parts,
            hidden,
            passed,
            logits,
        }
    }
}

/// The operations of the forward and backward passes for one token: six for each weight of a product, and attention.
pub fn flops_per_token(model: &Model, seq_len: usize) -> f64 {
    Costs::of(model, &Layout::default())
        .parts
        .iter()
        .map(|part| part.flops(seq_len))
        .sum()
}
