use std::ops::Range;

use ashloom_kernels::{DropoutMask, Key};
use burn::Tensor;
use burn::tensor::TensorData;

use super::custom::Op;
use crate::Context;
use crate::engine::host::{self, Values};

/// The factors of `columns` in each keyed row.
pub(crate) fn factors(mask: DropoutMask, rows: impl Iterator<Item = Key>, columns: Range<usize>) -> Vec<f32> {
    rows.flat_map(|key| columns.clone().map(move |column| mask.factor(key, column))).collect()
}

/// Dropout on a tensor that starts at `first_position` and `first_column` of the whole one.
pub(crate) fn dropout(ctx: &Context, x: Tensor<3>, rate: f64, first_position: usize, first_column: usize) -> Tensor<3> {
    let (shape @ [_, seq, width], mask) = (x.dims(), DropoutMask::new(rate));
    let keys =
        ctx.sample_keys().flat_map(|key| (first_position..first_position + seq).map(move |at| key.at(at as u64)));
    let Some(cpu) = ctx.cpu() else {
        let factors = factors(mask, keys, first_column..first_column + width);
        return x * Tensor::from_data(TensorData::new(factors, shape), &ctx.device());
    };
    let keys: Vec<Key> = keys.collect();
    let apply = move |x| host::tensor(cpu.dropout(&Values::of(x), mask, &keys, first_column), shape);
    let (op, [x]) = Op::begin([x], None);
    op.finish(apply(x), move |gradient| Ok([Some(apply(gradient))]))
}
