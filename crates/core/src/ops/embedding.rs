use std::ops::Range;

use burn::Tensor;
use burn::tensor::{IndexingUpdateOp, Int};

use super::param::Handle;
use crate::engine::Extent;
use crate::engine::host::{self, Values};
use crate::{Context, Param, Result};

/// The row of `table` for each id, where this rank holds `rows`; zeros for other ids.
pub(crate) fn lookup(
    ctx: &Context,
    table: &Param,
    ids: Tensor<2, Int>,
    rows: Range<usize>,
    extent: Extent,
) -> Result<Tensor<3>> {
    let ([batch, seq], width) = (ids.dims(), table.axes()[1].values());
    if ctx.cpu().is_none() {
        let wanted = ids.reshape([batch * seq]) - rows.start as i32;
        let nearest = wanted.clone().clamp(0, rows.len() as i32 - 1);
        let is_held = wanted.equal(nearest.clone()).float().unsqueeze_dim::<2>(1);
        let ((op, handle, values), shape) = (Handle::begin_alone(ctx, table, extent)?, [rows.len(), width]);
        let found = values.reshape(shape).select(0, nearest.clone()) * is_held.clone();
        return Ok(op.finish(found.reshape([batch, seq, width]), move |gradient| {
            let gradient = gradient.flatten(0, 1) * is_held;
            handle.accumulate(move |sum| {
                let sum = sum.map_or_else(|| Tensor::zeros(shape, &gradient.device()), |sum| sum.reshape(shape));
                sum.select_assign(0, nearest, gradient, IndexingUpdateOp::Add).flatten(0, 1)
            });
            Ok([None])
        }));
    }
    let ids: Vec<i64> = ids.into_data().iter().collect();
    let axis = table.axes()[0];
    if let Some(id) = ids.iter().find(|id| !(0..axis.values() as i64).contains(id)) {
        return Err(ctx.mistake(format!("`{}` was asked for row {id}, outside its axis {axis}", table.path())));
    }
    let starts: Vec<_> =
        ids.iter().map(|&id| rows.contains(&(id as usize)).then(|| (id as usize - rows.start) * width)).collect();
    let (op, handle, values) = Handle::begin_alone(ctx, table, extent)?;
    let (values, mut y) = (Values::of(values), vec![0.0; ids.len() * width]);
    for (start, row) in starts.iter().zip(y.chunks_exact_mut(width)) {
        if let Some(start) = *start {
            row.copy_from_slice(&values[start..start + width]);
        }
    }
    Ok(op.finish(host::tensor(y, [batch, seq, width]), move |gradient| {
        handle.accumulate(move |sum| {
            let mut sum = Values::of(sum.unwrap_or_else(|| host::flat(vec![0.0; rows.len() * width])));
            let table = sum.make_mut();
            for (start, row) in starts.iter().zip(Values::of(gradient).chunks_exact(width)) {
                if let Some(start) = *start {
                    table[start..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                }
            }
            sum.into_tensor()
        });
        Ok([None])
    }))
}
