//! Which experts each token goes to, and with which weights.
//!
//! The choices are read to the host, because they decide the sizes of the all-to-alls and of the
//! grouped products. On a GPU that is one wait for each expert layer.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::Int;

use super::linear::Experts;
use crate::host::{self, Values};
use crate::ops::exchange;
use crate::{Context, Result};

/// Each token's choice of experts, with the weight of each in the token's result.
///
/// # Example
/// A router of your own, which takes the softmax after choosing:
///
/// ```
/// # use ashloom_core::{Axis, Context, Init, Result, nn};
/// # use burn::Tensor;
/// # use burn::tensor::activation::softmax;
/// # ashloom_core::doctest::run(|scope| {
/// let embed = Axis::new("embed", 16);
/// let experts = nn::Experts::new(scope, 8, 2);
/// let gate = nn::LinearConfig::new(Init::Normal(0.02)).init(&scope.at("gate"), embed, experts.axis());
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::ones([2, 4, 16], &ctx.device());
/// let logits = gate.forward(x, ctx)?; // [batch, seq, experts]
/// let chosen = experts.top_k(logits.clone(), ctx)?; // [batch, seq, 2]
/// let weights = softmax(logits.gather(2, chosen.clone()), 2);
/// let routing = nn::Routing::new(experts, chosen, weights, ctx)?;
/// assert_eq!(routing.weights().dims(), [2, 4, 2]);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Routing {
    pub(super) experts: Experts,
    /// `[batch, positions, per_token]` flattened, at all positions of this rank's context shard.
    pub(super) choices: Arc<[usize]>,
    /// `[batch, seq, per_token]`, as a whole tensor.
    pub(super) weights: Tensor<3>,
}

impl Experts {
    /// The experts with each token's highest `scores`, the highest first. Of equal scores the
    /// lower expert wins, so a recomputation chooses the same.
    ///
    /// # Shapes
    /// `[batch, seq, experts]` to `[batch, seq, per_token]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `scores` has another shape.
    pub fn top_k(self, scores: Tensor<3>, ctx: &Context) -> Result<Tensor<3, Int>> {
        check_shape(ctx, "a router's scores", scores.dims(), self.count())?;
        let [batch, seq, _] = scores.dims();
        let scores = host::widen(scores.inner()).flatten(0, 1);
        let chosen = ctx.kernels().top_k(scores, self.per_token())?;
        Ok(chosen.reshape([batch, seq, self.per_token()]))
    }
}

impl Routing {
    /// Sends each token to its `chosen` experts. Gradients flow back through `weights`.
    ///
    /// # Shapes
    /// Both are `[batch, seq, per_token]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if either has another shape, or if a chosen expert
    /// does not exist.
    pub fn new(
        experts: Experts,
        chosen: Tensor<3, Int>,
        weights: Tensor<3>,
        ctx: &Context,
    ) -> Result<Self> {
        check_shape(
            ctx,
            "the chosen experts",
            chosen.dims(),
            experts.per_token(),
        )?;
        check_shape(
            ctx,
            "the experts' weights",
            weights.dims(),
            experts.per_token(),
        )?;

        // An `f32` holds the number of any expert exactly.
        let mut chosen = chosen.inner().float();
        if ctx.sequence_split {
            chosen = exchange::gather_sequence(ctx, chosen)?;
        }
        let chosen = Values::of(host::try_fetch(host::flatten(chosen))?);

        let count = experts.count();
        if let Some(stray) = chosen
            .iter()
            .find(|&&expert| !(0.0..count as f32).contains(&expert))
        {
            return Err(ctx.model_error(format!(
                "a token chose expert {stray}; the {count} experts are numbered from 0"
            )));
        }
        let choices: Arc<[usize]> = chosen.iter().map(|&expert| expert as usize).collect();
        ctx.routings.borrow_mut().push(choices.clone());
        Ok(Self {
            experts,
            choices,
            weights,
        })
    }

    /// The weight of each token's experts, `[batch, seq, per_token]`.
    pub fn weights(&self) -> Tensor<3> {
        self.weights.clone()
    }

    /// How often each sequence's tokens at `positions` chose each expert, `[batch, experts]`
    /// flattened. Padding is not counted.
    pub(super) fn counts_by_sequence(&self, positions: Range<usize>, ctx: &Context) -> Vec<usize> {
        let shard = ctx.context_positions();
        let per_token = self.experts.per_token();
        let samples = ctx.pass.inputs.batch.samples();

        let mut counts = Vec::new();
        for (sample, choices) in samples
            .iter()
            .zip(self.choices.chunks(shard.len() * per_token))
        {
            let end = sample
                .len_without_padding()
                .clamp(positions.start, positions.end);
            let slots =
                (positions.start - shard.start) * per_token..(end - shard.start) * per_token;
            let mut of_sequence = vec![0; self.experts.count()];
            for &expert in &choices[slots] {
                of_sequence[expert] += 1;
            }
            counts.extend(of_sequence);
        }
        counts
    }

    /// How often the tokens of whole tensors on this rank chose each expert.
    pub(super) fn local_load(&self, ctx: &Context) -> Vec<usize> {
        let mut load = vec![0; self.experts.count()];
        let by_sequence = self.counts_by_sequence(ctx.local_positions(), ctx);
        for counts in by_sequence.chunks(load.len()) {
            for (total, count) in load.iter_mut().zip(counts) {
                *total += count;
            }
        }
        load
    }
}

/// Checks that `dims` is `[batch, seq, width]`.
pub(super) fn check_shape(ctx: &Context, what: &str, dims: [usize; 3], width: usize) -> Result<()> {
    let [batch, seq] = ctx.token_shape();
    let expected = [batch, seq, width];
    if dims == expected {
        return Ok(());
    }
    Err(ctx.model_error(format!(
        "{what} have the shape {dims:?}, and must have {expected:?}"
    )))
}
