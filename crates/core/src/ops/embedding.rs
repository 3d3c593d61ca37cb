use std::ops::Range;

use burn::Tensor;
use burn::tensor::Int;

use super::param::{Handle, held};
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
        let is_held = wanted.equal(nearest.clone()).float().unsqueeze_dim(1);
        let found = held(ctx, table, extent)?.reshape([rows.len(), width]).select(0, nearest);
        return Ok((found * is_held).reshape([batch, seq, width]));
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
