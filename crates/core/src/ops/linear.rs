//! Products with a weight, and biases.

use ashloom_kernels::Matrix;
use burn::Tensor;

use super::flatten;
use super::param::Handle;
use crate::engine::host::{self, Values};
use crate::engine::{Arithmetic, Extent};
use crate::{Context, Param, Result};

/// A row-major matrix, read as it is or transposed.
#[derive(Clone)]
pub(super) struct Operand {
    values: Tensor<1>,
    cols: usize,
    transposed: bool,
}

impl Operand {
    pub(super) fn rows_of<const D: usize>(x: Tensor<D>) -> Self {
        Self { cols: x.dims()[D - 1], values: flatten(x), transposed: false }
    }

    pub(super) fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    fn tensor(self) -> Tensor<2> {
        let rows = self.values.dims()[0] / self.cols;
        let matrix = self.values.reshape([rows, self.cols]);
        if self.transposed { matrix.transpose() } else { matrix }
    }

    fn matrix<'a>(&self, values: &'a [f32]) -> Matrix<'a> {
        let matrix = Matrix::new(values, values.len() / self.cols, self.cols);
        if self.transposed { matrix.transposed() } else { matrix }
    }
}

/// `sum + a · b`, flat.
pub(super) fn product(arithmetic: Arithmetic, a: Operand, b: Operand, sum: Option<Tensor<1>>) -> Tensor<1> {
    let Some(cpu) = arithmetic.kernels else {
        return sum.into_iter().fold(flatten(a.tensor().matmul(b.tensor())), |product, sum| sum + product);
    };
    let (left, right) = (Values::of(a.values.clone()), Values::of(b.values.clone()));
    let (left, right) = (a.matrix(&left), b.matrix(&right));
    let Some(mut sum) = sum.map(Values::of) else { return host::flat(cpu.matmul(left, right)) };
    cpu.matmul_add(left, right, sum.make_mut());
    sum.into_tensor()
}

/// `x` times a weight that is stored `[input, output]` if `input_first`, and otherwise `[output, input]`.
pub(crate) fn linear(
    ctx: &Context,
    x: Tensor<3>,
    weight: &Param,
    input_first: bool,
    extent: Extent,
) -> Result<Tensor<3>> {
    let (op, handle, x, values) = Handle::begin(ctx, x, weight, extent)?;
    let ([batch, seq, input], arithmetic, tracks_input) = (x.dims(), ctx.arithmetic(), op.tracks(0));
    let output = values.dims()[0] / input;
    let weight =
        move |values| Operand { values, cols: if input_first { output } else { input }, transposed: !input_first };
    let y = product(arithmetic, Operand::rows_of(x.clone()), weight(values), None).reshape([batch, seq, output]);
    Ok(op.finish(y, move |gradient| {
        let mut input_gradient = None;
        if tracks_input {
            let flat =
                product(arithmetic, Operand::rows_of(gradient.clone()), weight(handle.values()?).transposed(), None);
            input_gradient = Some(flat.reshape([batch, seq, input]));
        }
        let (left, right) = if input_first { (x, gradient) } else { (gradient, x) };
        handle.accumulate(move |sum| {
            product(arithmetic, Operand::rows_of(left).transposed(), Operand::rows_of(right), sum)
        });
        Ok([input_gradient])
    }))
}

pub(crate) fn add_bias(ctx: &Context, x: Tensor<3>, bias: Option<&Param>, extent: Extent) -> Result<Tensor<3>> {
    let Some(bias) = bias else { return Ok(x) };
    let Some(cpu) = ctx.cpu() else { return Ok(x + super::param::held(ctx, bias, extent)?.unsqueeze()) };
    let (op, handle, x, bias) = Handle::begin(ctx, x, bias, extent)?;
    let (width, mut y) = (x.dims()[2], Values::of(x));
    cpu.add_to_rows(y.make_mut(), &Values::of(bias));
    Ok(op.finish(y.into_tensor(), move |gradient| {
        let rows = Values::of(gradient.clone());
        handle.add(move || host::flat(cpu.sum_rows(&rows, width)));
        Ok([Some(gradient)])
    }))
}
