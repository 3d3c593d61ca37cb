//! Dropout whose mask is computed from keys, in both passes, and never stored.

use ashloom_kernels::{DropoutMask, Key};
use burn::Tensor;

use super::custom::Op;
use crate::context::Site;
use crate::engine::StepInputs;
use crate::kernels::DropoutSpec;
use crate::{Context, Result};

/// The dropout at `site`, on `positions` positions of each sequence, whose rows have the keys that `row_keys` gives.
pub(super) fn dropout_spec(
    ctx: &Context,
    mask: DropoutMask,
    site: Site,
    positions: usize,
    first_column: usize,
    row_keys: impl Fn(StepInputs) -> Vec<Key> + Send + 'static,
) -> DropoutSpec {
    let halves = |key: &Key| [key.bits() as i32, (key.bits() >> 32) as i32];
    let name = format!("dropout at {site:?}, {positions}");
    let row_keys = ctx.feed_ints(name, move |inputs| {
        row_keys(inputs).iter().flat_map(halves).collect()
    });
    DropoutSpec {
        mask,
        row_keys,
        first_column,
    }
}

/// Dropout on a tensor that starts at `first_position` and `first_column` of the whole one.
pub(crate) fn dropout(
    ctx: &Context,
    x: Tensor<3>,
    rate: f64,
    first_position: usize,
    first_column: usize,
) -> Result<Tensor<3>> {
    let seq = x.dims()[1];
    let site = ctx.next_site();
    let row_keys = move |inputs: StepInputs| -> Vec<Key> {
        let positions = first_position as u64..(first_position + seq) as u64;
        site.sample_keys(inputs)
            .flat_map(|sample| positions.clone().map(move |position| sample.at(position)))
            .collect()
    };
    let spec = dropout_spec(
        ctx,
        DropoutMask::new(rate),
        site,
        seq,
        first_column,
        row_keys,
    );
    let kernels = ctx.kernels().clone();
    let (op, [x]) = Op::begin([x], None);
    let output = kernels.dropout(&spec, x)?;
    Ok(op.finish(output, move |grad_output| {
        Ok([Some(kernels.dropout(&spec, grad_output)?)])
    }))
}
