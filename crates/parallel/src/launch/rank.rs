//! What every rank does, however it was started.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use burn::tensor::Device;

use crate::comm::{Communicator, self_test};
use crate::error::Error;

/// Tests the transport, and then runs the rank. A panic becomes an error.
pub(super) fn run_rank<T, E: From<Error>>(
    world: Arc<dyn Communicator>,
    rank_main: impl Fn(Arc<dyn Communicator>) -> Result<T, E>,
) -> Result<T, E> {
    if world.size() > 1 {
        self_test(&*world, &Device::flex())?;
    }
    match catch_unwind(AssertUnwindSafe(|| rank_main(world))) {
        Ok(result) => result,
        Err(panic) => Err(Error::of_panic(&*panic).into()),
    }
}
