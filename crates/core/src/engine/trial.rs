//! The results of one call of a part, and how two calls that should agree are compared.

use std::sync::Arc;

use burn::Tensor;

use crate::pass::Term;
use crate::{Context, Result, host, ops};

/// What a test needs to know of one call.
pub(super) struct Trial {
    /// Untracked, each `[batch, seq, any]`.
    pub outputs: Vec<Tensor<3>>,
    /// The name of each term of the loss, and its sum over this rank's tokens.
    pub losses: Vec<(String, Tensor<1>)>,
    /// The experts that each routing chose.
    routings: Vec<Arc<[usize]>>,
}

impl Trial {
    pub(super) fn of(ctx: &Context, outputs: &[Tensor<3>]) -> Self {
        let terms = ctx.terms.borrow();
        let losses = terms.iter().filter(|added| added.loss_weight.is_some());
        Self {
            outputs: outputs.to_vec(),
            losses: losses
                .map(|added| (added.term.name.clone(), added.term.sum.clone().inner()))
                .collect(),
            routings: ctx.routings.borrow().clone(),
        }
    }

    /// Whether the part added any loss but the main one.
    pub(super) fn has_auxiliary_loss(&self) -> bool {
        self.losses.iter().any(|(name, _)| name != Term::LOSS)
    }

    /// The sums of the losses as one tensor, or `None` if there is no loss.
    pub(super) fn loss_sums(&self) -> Option<Tensor<1>> {
        let sums: Vec<_> = self.losses.iter().map(|(_, sum)| sum.clone()).collect();
        (!sums.is_empty()).then(|| host::join(sums, 0))
    }

    /// The names of the losses whose sums, over `tokens` tokens, differ from `other_sums` by more
    /// than the relative `tolerance`.
    pub(super) fn losses_unlike(
        &self,
        other_sums: Tensor<1>,
        tokens: usize,
        tolerance: f64,
    ) -> Result<Vec<&str>> {
        let mut sums: Vec<_> = self.losses.iter().map(|(_, sum)| sum.clone()).collect();
        sums.push(other_sums);
        let sums = host::read_all(sums)?;
        let (own_sums, other_sums) = sums.split_at(self.losses.len());

        // A sum whose terms cancel is all rounding.
        let noise = 1e-6 * tokens as f64;
        let mut names = Vec::new();
        for (((name, _), &own), &other) in self.losses.iter().zip(own_sums).zip(other_sums) {
            if f64::from(own - other).abs() > tolerance * f64::from(own).abs() + noise {
                names.push(name.as_str());
            }
        }
        Ok(names)
    }

    /// Checks this call, in `ctx` on the whole sequence, against the `split` one under sequence
    /// parallelism. Collective.
    pub(super) fn check_sequence_split(&self, split: &Self, ctx: &Context) -> Result<()> {
        let [batch, shard_len] = ctx.token_shape();
        let local = ctx.runtime().tp_group().range_of(shard_len);
        let tolerance = ops::rounding_in(ctx.kernels().compute_dtype());
        let mixes = |what: &str| {
            ctx.model_error(format!(
                "{what} the axis `seq`, which sequence parallelism cuts; `is_tokenwise` must return false"
            ))
        };

        let is_comparable = host::tensor(
            self.same_choices(split, batch * shard_len),
            [batch, shard_len, 1],
        );
        for (expected, actual) in self.outputs.iter().zip(&split.outputs) {
            let mut expected = host::fetch(expected.clone());
            let mut is_comparable = is_comparable.clone();
            // A split value has all positions in both runs, and a whole tensor does not.
            if expected.dims() != actual.dims() {
                expected = expected.narrow(1, local.start, local.len());
                is_comparable = is_comparable.narrow(1, local.start, local.len());
            }
            let actual = host::fetch(actual.clone()) * is_comparable.clone();
            if ops::any_token_differs(expected * is_comparable, actual, tolerance) {
                return Err(mixes("operations mix"));
            }
        }

        if let Some(partial_sums) = split.loss_sums().filter(|_| !ctx.part.is_built_in()) {
            let sums = ctx.runtime().all_reduce(partial_sums)?;
            if let [name, ..] = self.losses_unlike(sums, batch * shard_len, tolerance)?[..] {
                return Err(mixes(&format!(
                    "unless it uses `ctx.sum_over_sequence`, the loss `{name}` mixes"
                )));
            }
        }
        Ok(())
    }

    /// For each of the `tokens`, 1 if both calls chose the same experts for it, and otherwise 0.
    /// Rounding may tip a router's choice, which changes that token's result without any mistake.
    fn same_choices(&self, other: &Self, tokens: usize) -> Vec<f32> {
        let mut is_same = vec![1.0; tokens];
        for (own, other) in self.routings.iter().zip(&other.routings) {
            let per_token = own.len() / tokens;
            for (slot, (own, other)) in own.iter().zip(other.iter()).enumerate() {
                if own != other {
                    is_same[slot / per_token] = 0.0;
                }
            }
        }
        is_same
    }
}
