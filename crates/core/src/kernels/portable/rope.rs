//! Rotary positions.

use burn::Tensor;

use crate::host::{cast, widen};

fn halves(x: Tensor<4>) -> [Tensor<4>; 2] {
    let half = x.dims()[3] / 2;
    [x.clone().narrow(3, 0, half), x.narrow(3, half, half)]
}

pub fn rope(x: Tensor<3>, angles: Tensor<3>, inverse: bool) -> Tensor<3> {
    let shape @ [batch, seq, width] = x.dims();
    let dtype = x.dtype();
    let head_dim = angles.dims()[2];
    let [cos, sin] = halves(angles.reshape([batch, seq, 1, head_dim]));
    let sin = if inverse { -sin } else { sin };

    let [first, second] = halves(widen(x).reshape([batch, seq, width / head_dim, head_dim]));
    let rotated_first = first.clone() * cos.clone() - second.clone() * sin.clone();
    let rotated_second = second * cos + first * sin;
    cast(
        Tensor::cat(vec![rotated_first, rotated_second], 3).reshape(shape),
        dtype,
    )
}
