use burn::Tensor;

use crate::Result;
use crate::ops::custom::{self, Op};

/// What one call of one part recorded for its backward pass.
pub struct Tape {
    pub(crate) leaves: Vec<Tensor<3>>,
    pub(crate) outputs: Vec<Tensor<3>>,
    /// Tracked loss terms, each times its weight in the global loss.
    pub(crate) losses: Vec<Tensor<1>>,
}

impl Tape {
    /// Takes the gradient of each output, hands parameter gradients to the runtime, and returns the gradient of each
    /// input if those were recorded.
    pub fn backward(self, output_gradients: Vec<Tensor<3>>) -> Result<Vec<Tensor<3>>> {
        // Burn starts from one tensor with a gradient of ones, so each output gets a node that supplies its own.
        // The values of these nodes are never read.
        let seed = |(output, gradient): (Tensor<3>, Tensor<3>)| {
            let (op, _) = Op::begin([output], None);
            op.finish(Tensor::empty([1, 1, 1], &gradient.device()), |_| {
                Ok([Some(gradient)])
            })
        };
        let seeds = self
            .outputs
            .into_iter()
            .zip(output_gradients)
            .filter(|(output, _)| output.is_tracked())
            .map(seed);
        let losses = self.losses.into_iter().map(Tensor::unsqueeze);
        let mut gradients = seeds
            .chain(losses)
            .reduce(|a, b| a + b)
            .map(custom::backward)
            .transpose()?;
        let gradient_of = |leaf: Tensor<3>| {
            gradients
                .as_mut()
                .and_then(|gradients| leaf.grad_remove(gradients))
                .unwrap_or_else(|| leaf.inner().zeros_like())
        };
        Ok(self.leaves.into_iter().map(gradient_of).collect())
    }
}
