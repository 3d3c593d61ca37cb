//! A node on the tape whose gradient its users build up together.
//!
//! Burn would give each user of a tensor a gradient of its own and then add those gradients, with a
//! pass over memory for each. The users of a junction instead add to, or fill in, one shared value.
//! Burn runs the junction's backward pass after those of all its users, and that pass takes the
//! shared value.

use std::sync::{Arc, Mutex, PoisonError};

use burn::Tensor;
use burn::tensor::Device;

use super::custom::{InputGradients, Op, placeholder};
use crate::Result;

pub(super) struct Junction<T> {
    /// The node's output, whose value is never read. Users record their operations on the stand-in,
    /// which tells Burn to run their backward passes first.
    pub stand_in: Tensor<3>,
    shared: Arc<Mutex<Option<T>>>,
}

impl<T: Send + 'static> Junction<T> {
    /// Finishes `op` as a junction. `backward` is given the value that the users have built.
    pub(super) fn finish<const N: usize>(
        op: Op<N>,
        device: &Device,
        backward: impl FnOnce(Option<T>) -> InputGradients<N> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Mutex::new(None));
        let built = shared.clone();
        let stand_in = op.finish(placeholder(device), move |_| {
            let value = built.lock().unwrap_or_else(PoisonError::into_inner).take();
            backward(value)
        });
        Self { stand_in, shared }
    }

    pub(super) fn contributor(&self) -> Contributor<T> {
        Contributor {
            stand_in: self.stand_in.clone().inner(),
            shared: self.shared.clone(),
        }
    }
}

/// What a user's backward pass needs to add its part to a junction.
pub(super) struct Contributor<T> {
    stand_in: Tensor<3>,
    shared: Arc<Mutex<Option<T>>>,
}

impl<T> Contributor<T> {
    /// Replaces the shared value with the result of `update`, and returns the user's gradient for
    /// the stand-in.
    ///
    /// Burn needs a gradient for the junction's node. Only the first user gives one, so that Burn
    /// has nothing to add.
    pub(super) fn contribute(
        self,
        update: impl FnOnce(Option<T>) -> Result<T>,
    ) -> Result<Option<Tensor<3>>> {
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let is_first = shared.is_none();
        *shared = Some(update(shared.take())?);
        Ok(is_first.then_some(self.stand_in))
    }
}
