//! Dropout whose mask is never stored.
//!
//! Each row has a random key, and the mask at a column is a hash of that key and the column's
//! number. Both passes compute the mask from the keys. Rows and columns are numbered as in the
//! whole tensor of the global batch, so every layout drops the same values.

use ashloom_kernels::{DropoutMask, Key};
use burn::Tensor;
use burn::tensor::Int;

use super::custom::Op;
use crate::kernels::DropoutSpec;
use crate::pass::Site;
use crate::{Context, Result};

/// Where this rank's shard starts within the whole `[batch, seq, columns]` tensor.
#[derive(Clone, Copy)]
pub(crate) struct ShardOffset {
    pub position: usize,
    pub column: usize,
}

/// Dropout with a row for each token of `x`.
pub(crate) fn dropout(
    ctx: &Context,
    x: Tensor<3>,
    rate: f64,
    offset: ShardOffset,
) -> Result<Tensor<3>> {
    let spec = spec_at(ctx, ctx.next_site(), x.dims()[1], rate, offset);

    let kernels = ctx.kernels().clone();
    let (op, [x]) = Op::begin([x]);
    let output = kernels.dropout(&spec, x)?;

    Ok(op.finish(output, move |grad_output| {
        let grad_x = kernels.dropout(&spec, grad_output)?;
        Ok([Some(grad_x)])
    }))
}

/// The dropout at `site`, for `seq` positions of each sample.
pub(super) fn spec_at(
    ctx: &Context,
    site: Site,
    seq: usize,
    rate: f64,
    offset: ShardOffset,
) -> DropoutSpec {
    let row_keys = row_keys_input(ctx, site, seq, move |sample_key, row_keys| {
        let positions = offset.position..offset.position + seq;
        row_keys.extend(positions.map(|position| sample_key.at(position as u64)));
    });
    DropoutSpec {
        mask: DropoutMask::new(rate),
        row_keys,
        first_column: offset.column,
    }
}

/// The keys of the dropout at `site`, on the device and in the form of [`DropoutSpec::row_keys`].
///
/// `append_rows` is called with each sample's key, and appends the keys of that sample's rows.
/// `positions` tells apart two runs of one site on different shards of the sequence.
pub(super) fn row_keys_input(
    ctx: &Context,
    site: Site,
    positions: usize,
    append_rows: impl Fn(Key, &mut Vec<Key>) + Send + 'static,
) -> Tensor<1, Int> {
    ctx.int_input(format!("dropout at {site:?}, {positions}"), move |inputs| {
        let mut row_keys = Vec::new();
        for sample_key in site.sample_keys(inputs) {
            append_rows(sample_key, &mut row_keys);
        }

        let halves = |key: &Key| [key.bits() as i32, (key.bits() >> 32) as i32];
        row_keys.iter().flat_map(halves).collect()
    })
}
