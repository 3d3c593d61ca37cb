//! Products with a weight, and biases.

use std::cell::OnceCell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ashloom_kernels::Matrix;
use burn::Tensor;

use super::custom::Op;
use super::flatten;
use super::param::Handle;
use crate::engine::host::{self, Values};
use crate::engine::{Arithmetic, Extent, Kept};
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
        return sum.into_iter().fold(flatten(arithmetic.matmul(a.tensor(), b.tensor())), |product, sum| sum + product);
    };
    let (left, right) = (Values::of(a.values.clone()), Values::of(b.values.clone()));
    let (left, right) = (a.matrix(&left), b.matrix(&right));
    let products = cpu.products(arithmetic.is_bf16());
    let Some(mut sum) = sum.map(Values::of) else { return host::flat(products.matmul(left, right)) };
    products.matmul_add(left, right, sum.make_mut());
    sum.into_tensor()
}

/// The input of one or more products. They keep one copy of it, and add their parts of its gradient in place.
pub(crate) struct Input {
    values: Tensor<3>,
    kept: OnceCell<Kept<3>>,
    /// Stands for it on the tape. Its own gradient means nothing but that the real one is ready.
    stand_in: Tensor<3>,
    gradient: Arc<Mutex<Option<Tensor<1>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Input {
    pub(crate) fn new(x: Tensor<3>) -> Self {
        let ((op, [values]), gradient) = (Op::begin([x], None), Arc::<Mutex<Option<Tensor<1>>>>::default());
        let (sum, shape) = (gradient.clone(), values.dims());
        let stand_in = op.finish(Tensor::empty([1, 1, 1], &values.device()), move |_| {
            Ok([lock(&sum).take().map(|sum| sum.reshape(shape))])
        });
        Self { values, kept: OnceCell::new(), stand_in, gradient }
    }

    /// Its product with a weight that is stored `[input, output]` if `input_first`, and otherwise `[output, input]`.
    pub(crate) fn times(&self, ctx: &Context, weight: &Param, input_first: bool, extent: Extent) -> Result<Tensor<3>> {
        let (op, handle, stand_in, values) = Handle::begin(ctx, self.stand_in.clone(), weight, extent)?;
        let ([batch, seq, input], arithmetic) = (self.values.dims(), ctx.arithmetic());
        let output = values.dims()[0] / input;
        let weight =
            move |values| Operand { values, cols: if input_first { output } else { input }, transposed: !input_first };
        let y = product(arithmetic, Operand::rows_of(self.values.clone()), weight(values), None)
            .reshape([batch, seq, output]);
        let kept = handle.is_trained().then(|| self.kept.get_or_init(|| op.keep(ctx, self.values.clone())).clone());
        let of_input = op.tracks(0).then(|| self.gradient.clone());
        Ok(op.finish(y, move |gradient| {
            if let Some(mut sum) = of_input.as_deref().map(lock) {
                let (left, right) = (Operand::rows_of(gradient.clone()), weight(handle.values()?).transposed());
                *sum = Some(product(arithmetic, left, right, sum.take()));
            }
            if let Some(x) = kept {
                handle.accumulate(move |sum| {
                    let (left, right) = if input_first { (x.restored(), gradient) } else { (gradient, x.restored()) };
                    product(arithmetic, Operand::rows_of(left).transposed(), Operand::rows_of(right), sum)
                });
            }
            Ok([Some(stand_in)])
        }))
    }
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
