//! The backward pass of one part.
//!
//! Each tape is a graph of its own in Burn, and gets its own call of Burn's `backward`. After every
//! such call Burn goes through all nodes of all live graphs in the process, to free unused ones. So
//! running `n` tapes that are alive together takes time in `n²`, which shows at hundreds of narrow
//! blocks. Recomputation avoids that cost, because it keeps only one block's tape alive.

use burn::Tensor;

use crate::Result;
use crate::ops::custom::{self, Op, placeholder};

/// What one call of one part recorded for its backward pass.
pub struct Tape {
    /// The part's inputs, if their gradients are needed.
    pub(crate) leaves: Vec<Tensor<3>>,
    pub(crate) outputs: Vec<Tensor<3>>,
    /// Tracked loss terms, each times its weight in the global loss.
    pub(crate) losses: Vec<Tensor<1>>,
}

impl Tape {
    /// Takes the gradient of each output, and hands the parameters' gradients to the runtime.
    /// Returns the gradient of each input, if the inputs were recorded.
    pub fn backward(self, output_gradients: Vec<Tensor<3>>) -> Result<Vec<Tensor<3>>> {
        // Burn starts from a single root, with a gradient of one. So the root is the sum of the
        // losses and of a seed for each output.
        let seeds = self
            .outputs
            .into_iter()
            .zip(output_gradients)
            .filter(|(output, _)| output.is_tracked())
            .map(|(output, grad_output)| seed(output, grad_output));
        let losses = self.losses.into_iter().map(Tensor::unsqueeze);
        let root = seeds.chain(losses).reduce(|sum, addend| sum + addend);
        let mut grads = root.map(custom::backward).transpose()?;

        let mut grad_inputs = Vec::new();
        for leaf in self.leaves {
            // An input that the part did not use has no gradient in Burn.
            let grad_leaf = grads.as_mut().and_then(|grads| leaf.grad_remove(grads));
            grad_inputs.push(grad_leaf.unwrap_or_else(|| leaf.inner().zeros_like()));
        }
        Ok(grad_inputs)
    }
}

/// A node whose value is never read, and whose backward pass gives `output` its gradient.
fn seed(output: Tensor<3>, grad_output: Tensor<3>) -> Tensor<3> {
    let (op, _) = Op::begin([output]);
    op.finish(placeholder(&grad_output.device()), |_| {
        Ok([Some(grad_output)])
    })
}
