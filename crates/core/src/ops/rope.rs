use std::sync::Arc;

use burn::Tensor;
use burn::tensor::TensorData;

use super::custom::Op;
use crate::Context;
use crate::engine::host::{self, Values};

/// Rotates each head of `x`. Row `p` of `table` holds the cosines, then the sines, of position `p`.
pub(crate) fn rope(ctx: &Context, x: Tensor<3>, table: Arc<[f32]>, head_dim: usize, positions: Vec<u32>) -> Tensor<3> {
    let shape @ [batch, seq, width] = x.dims();
    let Some(cpu) = ctx.cpu() else {
        let rows = positions.iter().flat_map(|&position| &table[position as usize * head_dim..][..head_dim]);
        let angles = TensorData::new(rows.copied().collect(), [batch, seq, 1, head_dim]);
        let halves = |x: Tensor<4>| (x.clone().narrow(3, 0, head_dim / 2), x.narrow(3, head_dim / 2, head_dim / 2));
        let (cos, sin) = halves(Tensor::from_data(angles, &ctx.device()));
        let (a, b) = halves(x.reshape([batch, seq, width / head_dim, head_dim]));
        let rotated = vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin];
        return Tensor::cat(rotated, 3).reshape(shape);
    };
    let rotate =
        move |x, backward| host::tensor(cpu.rope(&Values::of(x), &table, head_dim, &positions, backward), shape);
    let (op, [x]) = Op::begin([x], None);
    op.finish(rotate(x, false), move |gradient| Ok([Some(rotate(gradient, true))]))
}
