//! Sums and losses over whole sequences, of which a rank may hold only some positions.
//!
//! Each rank that holds some of a sequence gets its whole sum, and then answers for an equal share of
//! any loss that follows. So the backward pass of the sum is the same sum over the ranks.

use burn::Tensor;

use super::custom::Op;
use super::exchange::sum_within_region;
use crate::pass::{Runtime, TokenGroup};
use crate::{Context, Per, Result, host};

impl Context<'_> {
    /// Each sequence's sum of `x` over all its positions, on whichever ranks those are.
    ///
    /// A part that uses the sums only in [`Context::add_sequence_loss`] is still tokenwise.
    ///
    /// # Shapes
    /// `[batch, seq, any]` to `[batch, any]`.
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
        let mut holders = self.context_group().size;
        if self.sequence_split {
            holders *= self.runtime().tp_group().size;
        }
        self.add_loss(name, losses / holders as f32, Per::Sequence, weight);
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
