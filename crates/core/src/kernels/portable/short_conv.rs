//! The short causal convolution, as a sum of shifted copies of its input.

use burn::Tensor;

use crate::host::{cast, flatten, place, widen};
use crate::kernels::recurrent_spec::{ShortConvGradients, ShortConvSpec};

/// The input of a convolution, after enough zeros for every tap of every output.
struct Padded {
    spec: ShortConvSpec,
    /// `[batch, taps - 1 + history + seq, channels]`.
    x: Tensor<3>,
    taps: usize,
    seq: usize,
}

impl Padded {
    fn new(spec: ShortConvSpec, x: Tensor<3>) -> Self {
        let taps = spec.weight.dims()[1];
        let len = taps - 1 + x.dims()[1];
        Self {
            seq: spec.positions.dims()[1],
            x: place(widen(x), 1, taps - 1..len, len),
            spec,
            taps,
        }
    }

    /// Where the inputs start that lie `distance` before the outputs.
    fn start(&self, distance: usize) -> usize {
        self.x.dims()[1] - self.seq - distance
    }

    fn inputs(&self, distance: usize) -> Tensor<3> {
        self.x.clone().narrow(1, self.start(distance), self.seq)
    }

    /// `[1, 1, channels]`.
    fn weight(&self, distance: usize) -> Tensor<3> {
        let column = self
            .spec
            .weight
            .clone()
            .narrow(1, self.taps - 1 - distance, 1);
        column.reshape([1, 1, -1])
    }

    /// `y`, with zeros for the outputs whose document does not reach back by `distance`.
    fn within_document(&self, y: Tensor<3>, distance: usize) -> Tensor<3> {
        let is_too_early = self.spec.positions.clone().lower_elem(distance as i32);
        let mask = is_too_early.unsqueeze_dim::<3>(2).expand(y.dims());
        y.mask_fill(mask, 0.0)
    }
}

pub fn short_conv(spec: ShortConvSpec, x: Tensor<3>) -> Tensor<3> {
    let dtype = x.dtype();
    let padded = Padded::new(spec, x);
    let mut output = padded.inputs(0) * padded.weight(0);
    for distance in 1..padded.taps {
        output = output
            + padded.within_document(padded.inputs(distance), distance) * padded.weight(distance);
    }
    cast(output, dtype)
}

pub fn short_conv_backward(
    spec: ShortConvSpec,
    x: Tensor<3>,
    grad_output: Tensor<3>,
) -> ShortConvGradients {
    let dtype = x.dtype();
    let padded = Padded::new(spec, x);
    let len = padded.x.dims()[1];
    let grad_output = widen(grad_output);

    let mut grad_padded = padded.x.zeros_like();
    let mut grad_taps = Vec::new();
    for distance in (0..padded.taps).rev() {
        let grad = padded.within_document(grad_output.clone(), distance);
        let start = padded.start(distance);
        grad_padded = grad_padded
            + place(
                grad.clone() * padded.weight(distance),
                1,
                start..start + padded.seq,
                len,
            );
        grad_taps.push(
            (grad * padded.inputs(distance))
                .flatten::<2>(0, 1)
                .sum_dim(0),
        ); // [1, channels]
    }
    ShortConvGradients {
        input: cast(grad_padded.slice_dim(1, padded.taps - 1..), dtype),
        weight: flatten(Tensor::cat(grad_taps, 0).transpose()),
    }
}
