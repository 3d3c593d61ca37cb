//! Rotary positions.

use burn::Tensor;

use crate::host::{cast, join, widen};
use crate::kernels::spec::RopeLayout;

pub fn rope(x: Tensor<3>, angles: Tensor<3>, layout: RopeLayout, inverse: bool) -> Tensor<3> {
    let shape @ [batch, seq, width] = x.dims();
    let dtype = x.dtype();
    let RopeLayout {
        head_dim,
        start,
        pairs,
        is_interleaved,
    } = layout;
    let tokens = batch * seq;
    let heads = width / head_dim;
    let x = widen(x).reshape([tokens, heads, head_dim]);

    // The two values of a pair lie along `pair_dim`.
    let (pair_dim, [outer, inner]) = if is_interleaved {
        (3, [pairs, 2])
    } else {
        (2, [2, pairs])
    };
    let paired = x
        .clone()
        .narrow(2, start, 2 * pairs)
        .reshape([tokens, heads, outer, inner]);
    let [first, second] = [0, 1].map(|at| paired.clone().narrow(pair_dim, at, 1));

    let mut angles_shape = [tokens, 1, outer, inner];
    angles_shape[pair_dim] = 1;
    let [cos, sin] = [0, pairs].map(|at| angles.clone().narrow(2, at, pairs).reshape(angles_shape));
    let sin = if inverse { -sin } else { sin };

    let rotated_first = first.clone() * cos.clone() - second.clone() * sin.clone();
    let rotated_second = second * cos + first * sin;
    let rotated = Tensor::cat(vec![rotated_first, rotated_second], pair_dim);

    let end = layout.rotated().end;
    let mut pieces = Vec::new();
    pieces.extend((start > 0).then(|| x.clone().narrow(2, 0, start)));
    pieces.push(rotated.reshape([tokens, heads, 2 * pairs]));
    pieces.extend((end < head_dim).then(|| x.narrow(2, end, head_dim - end)));
    cast(join(pieces, 2).reshape(shape), dtype)
}
