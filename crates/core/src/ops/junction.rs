//! A node on the tape whose gradient its users build up together.
//!
//! Burn would give each user of a tensor a gradient of its own and then add them, one pass over memory for each. The
//! users of a junction instead add to, or fill in, one shared value, and the junction's backward pass takes it from there.

use std::sync::{Arc, Mutex, PoisonError};

use burn::Tensor;

use super::custom::{InputGradients, Op};
use crate::Result;

pub(super) struct Junction<T> {
    /// The node's output: one value that is never read. Users record their operations on it.
    pub stand_in: Tensor<3>,
    shared: Arc<Mutex<Option<T>>>,
}

impl<T: Send + 'static> Junction<T> {
    /// Finishes `op` as a junction. `backward` runs after the backward passes of all users, on what they built.
    pub(super) fn finish<const N: usize>(
        op: Op<N>,
        like: &Tensor<3>,
        backward: impl FnOnce(Option<T>) -> InputGradients<N> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Mutex::new(None));
        let built = shared.clone();
        let stand_in = op.finish(Tensor::empty([1, 1, 1], &like.device()), move |_| {
            backward(built.lock().unwrap_or_else(PoisonError::into_inner).take())
        });
        Self { stand_in, shared }
    }

    /// What a user's backward pass needs to add its part.
    pub(super) fn contributor(&self) -> Contributor<T> {
        Contributor {
            stand_in: self.stand_in.clone().inner(),
            shared: self.shared.clone(),
        }
    }
}

pub(super) struct Contributor<T> {
    stand_in: Tensor<3>,
    shared: Arc<Mutex<Option<T>>>,
}

impl<T> Contributor<T> {
    /// Replaces the shared value with what `update` makes of it, and returns the user's gradient for the stand-in.
    ///
    /// Burn needs one gradient for the junction's node. Only the first user gives one, so that Burn has nothing to add.
    pub(super) fn contribute(
        self,
        update: impl FnOnce(Option<T>) -> Result<T>,
    ) -> InputGradients<1> {
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let is_first = shared.is_none();
        *shared = Some(update(shared.take())?);
        Ok([is_first.then_some(self.stand_in)])
    }
}
