use burn::Tensor;

use super::custom::Op;
use crate::Context;
use crate::engine::Facts;
use crate::engine::host::{self, Values};
use crate::nn::Rotary;

/// Rotates each head of `x` by its position.
pub(crate) fn rope(ctx: &Context, x: Tensor<3>, rotary: &Rotary) -> Tensor<3> {
    let (shape @ [batch, seq, width], head_dim, cached) = (x.dims(), rotary.head_dim(), ctx.cached_len());
    let rotate: Box<dyn Fn(Tensor<3>, bool) -> Tensor<3> + Send> = match ctx.cpu() {
        Some(cpu) => {
            let positions = ctx.pass.facts.batch.positions(cached);
            let table = rotary.table(&positions);
            Box::new(move |x, backward| {
                host::tensor(cpu.rope(&Values::of(x), &table, head_dim, &positions, backward), shape)
            })
        }
        None => {
            let own = rotary.clone();
            let angles = ctx.feed(format!("angles of {}", rotary.identity()), move |facts: Facts| {
                let positions = facts.batch.positions(cached);
                let table = own.table(&positions);
                positions
                    .iter()
                    .flat_map(|&position| &table[position as usize * head_dim..][..head_dim])
                    .copied()
                    .collect()
            });
            let halves = move |x: Tensor<4>| [0, head_dim / 2].map(|start| x.clone().narrow(3, start, head_dim / 2));
            let [cos, sin] = halves(angles.reshape([batch, seq, 1, head_dim]));
            Box::new(move |x, backward| {
                let ([a, b], sin) = (
                    halves(x.reshape([batch, seq, width / head_dim, head_dim])),
                    if backward { -sin.clone() } else { sin.clone() },
                );
                Tensor::cat(vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos.clone() + a * sin], 3)
                    .reshape(shape)
            })
        }
    };
    let (op, [x]) = Op::begin([x], None);
    op.finish(rotate(x, false), move |gradient| Ok([Some(rotate(gradient, true))]))
}
