//! RMS norm and layer norm.

use burn::Tensor;

use crate::host::{cast, widen};
use crate::kernels::spec::{NormGradients, NormSpec, Normed};

/// `x` in `f32`, with a row for each run of values that is normalized.
fn rows_of(spec: &NormSpec, x: Tensor<3>) -> Tensor<2> {
    let width = spec.weight.dims()[0];
    let rows = x.shape().num_elements() / width;
    widen(x).reshape([rows, width])
}

fn without_mean(spec: &NormSpec, rows: Tensor<2>) -> Tensor<2> {
    if spec.centered {
        rows.clone() - rows.mean_dim(1)
    } else {
        rows
    }
}

/// The normalized rows, and the deviation `[rows, 1]` that they were divided by.
fn normalize(spec: &NormSpec, x: Tensor<3>) -> (Tensor<2>, Tensor<2>) {
    let rows = without_mean(spec, rows_of(spec, x));
    let deviation = (rows.clone().square().mean_dim(1) + spec.eps).sqrt();
    (rows / deviation.clone(), deviation)
}

pub fn norm(
    spec: NormSpec,
    x: Tensor<3>,
    branch: Option<Tensor<3>>,
    bias: Option<Tensor<1>>,
) -> Normed {
    let input = match branch {
        Some(branch) => x + branch,
        None => x,
    };
    let (normalized, _) = normalize(&spec, input.clone());
    let mut output = normalized * spec.weight.unsqueeze();
    if let Some(bias) = bias {
        output = output + bias.unsqueeze();
    }
    Normed {
        output: cast(output.reshape(input.dims()), input.dtype()),
        input,
    }
}

pub fn norm_backward(
    spec: NormSpec,
    input: Tensor<3>,
    grad_output: Tensor<3>,
    grad_residual: Option<Tensor<3>>,
) -> NormGradients {
    let shape = input.dims();
    let dtype = input.dtype();
    let (normalized, deviation) = normalize(&spec, input);
    let grad_output = rows_of(&spec, grad_output);
    let grad_normalized = grad_output.clone() * spec.weight.clone().unsqueeze();

    // Scaling a row does not change its normalized values, so the gradient loses its component along them.
    let along_row = (grad_normalized.clone() * normalized.clone()).mean_dim(1) * normalized.clone();
    let mut grad_input =
        ((without_mean(&spec, grad_normalized) - along_row) / deviation).reshape(shape);
    if let Some(grad_residual) = grad_residual {
        grad_input = grad_input + widen(grad_residual);
    }
    NormGradients {
        input: cast(grad_input, dtype),
        weight_rows: (grad_output * normalized).sum_dim(0),
    }
}
