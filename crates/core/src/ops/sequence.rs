//! Sums and losses over whole sequences, of which a rank may hold only some positions.
//!
//! Each rank that holds some of a sequence gets its whole sum, and then answers for an equal share of
//! any loss that follows. So the backward pass of the sum is the same sum over the ranks.

use burn::Tensor;

use super::custom::Op;
use super::exchange::sum_within_region;
use crate::pass::{Divisor, Runtime, Term, TokenGroup};
use crate::{Context, Per, Result, host};

impl Context<'_> {
    /// Each sequence's sum of `x` over all its positions, on whichever ranks those are.
    ///
    /// A part that uses the sums only in [`Context::add_sequence_loss`] is still tokenwise.
    ///
    /// # Shapes
    /// `[batch, seq, any]` to `[batch, any]`.
    ///
    /// # Errors
    /// [`Error::Model`](crate::Error::Model) if `x` does not have the axes `batch` and `seq`.
    ///
    /// # Example
    /// A penalty on the sum of each sequence's hidden states:
    ///
    /// ```
    /// # use ashloom_core::{Context, Result};
    /// # use burn::Tensor;
    /// # fn example(x: Tensor<3>, ctx: &Context) -> Result<()> {
    /// let sums = ctx.sum_over_sequence(x)?; // [batch, embed]
    /// let penalties = sums.square().sum_dim(1).flatten(0, 1); // [batch]
    /// ctx.add_sequence_loss("drift", penalties, 1e-4);
    /// # Ok(()) }
    /// ```
    pub fn sum_over_sequence(&self, x: Tensor<3>) -> Result<Tensor<2>> {
        if x.dims()[..2] != self.token_shape() {
            return Err(self.model_error(format!(
                "a sum over the sequence needs the axes `batch` and `seq`, not the shape {:?}",
                x.dims()
            )));
        }

        let mut sums = x.sum_dim(1); // [batch, 1, any]
        if self.sequence_split {
            sums = sum_within_region(self, sums)?;
        }
        if self.context_group().size > 1 {
            let runtime = self.runtime().clone();
            let (op, [partial]) = Op::begin([sums]);
            let total = sum_over_context(runtime.as_ref(), partial)?;
            sums = op.finish(total, move |grad| {
                Ok([Some(sum_over_context(runtime.as_ref(), grad)?)])
            });
        }
        Ok(sums.flatten(1, 2))
    }

    /// Adds `weight` times the mean of `losses` over the global batch's sequences, and logs that mean
    /// as `name`. `losses` has a value for each sequence, computed from [`Context::sum_over_sequence`].
    pub fn add_sequence_loss(&self, name: &str, losses: Tensor<1>, weight: f32) {
        self.add_loss(name, self.own_share(losses), Per::Sequence, weight);
    }

    /// Logs as `name` the mean of `values` over the global batch's sequences that have a target. `values` has one
    /// for each sequence, computed from [`Context::sum_over_sequence`].
    pub fn add_sequence_metric(&self, name: &str, values: Tensor<1>) {
        self.add_scored_mean(name, values.inner(), None);
    }

    /// Adds the mean of `values` over the sequences that have a target, as a metric or with a weight in the loss.
    pub(crate) fn add_scored_mean(&self, name: &str, values: Tensor<1>, loss_weight: Option<f32>) {
        let is_padding = self.float_input("sequences without targets".into(), |inputs| {
            let samples = inputs.batch.samples().iter();
            samples
                .map(|sample| f32::from(!sample.is_scored()))
                .collect()
        });
        // Padding may give any value, even one that is not finite.
        let values = values.mask_fill(is_padding.greater_elem(0.0), 0.0);
        let term = Term {
            name: name.to_owned(),
            sum: host::total(self.own_share(values)),
            divisor: Divisor::Global(Per::ScoredSequence),
        };
        self.add_term(term, loss_weight);
    }

    /// This rank's share of `values`, which every rank with some of the same sequences has too.
    fn own_share(&self, values: Tensor<1>) -> Tensor<1> {
        let mut holders = self.context_group().size;
        if self.sequence_split {
            holders *= self.runtime().tp_group().size;
        }
        values / holders as f32
    }
}

/// The sum of `x` over the context-parallel ranks, added in rank order.
pub(crate) fn sum_over_context<const D: usize>(
    runtime: &dyn Runtime,
    x: Tensor<D>,
) -> Result<Tensor<D>> {
    let shape = x.dims();
    let x = host::flatten(x);
    let ranks = runtime.rank_in(TokenGroup::Context).size;
    let lens = vec![x.dims()[0]; ranks];
    let pieces = runtime.all_to_all(TokenGroup::Context, vec![x; ranks], &lens)?;
    Ok(Tensor::stack::<2>(pieces, 0).sum_dim(0).reshape(shape))
}
