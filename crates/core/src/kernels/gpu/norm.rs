//! RMS norm and layer norm, fused with the residual sum before them.
//!
//! A cube holds a row in its units' registers, so each value is read from memory once.

use burn::tensor::DType;
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, grid, units_for_row, vector_size};
use super::reduce::{cube_sum, sum_of_lanes};
use crate::Result;
use crate::kernels::spec::{NormGradients, NormSpec, Normed};

/// The backward pass has at most this many cubes, each of which writes one row of the weight's gradient.
const MOST_BACKWARD_CUBES: usize = if cfg!(test) { 7 } else { 1024 };

/// How a cube holds a row. Unit `u` has the vectors `u`, `u + units`, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RowLayout {
    /// Values in a row.
    width: usize,
    /// Vectors in a row.
    vectors: usize,
    units: usize,
    /// Vectors that a unit holds. The last may be beyond the row.
    slots: usize,
    centered: bool,
}

impl RowLayout {
    fn of(spec: &NormSpec) -> Self {
        let width = spec.weight.dims()[0];
        let vectors = width / vector_size(width);
        let units = units_for_row(vectors);
        Self {
            width,
            vectors,
            units,
            slots: vectors.div_ceil(units),
            centered: spec.centered,
        }
    }
}

/// The number within its row of the vector in this unit's `slot`.
#[cube]
fn column_of(slot: usize, #[comptime] layout: RowLayout) -> usize {
    slot * layout.units + UNIT_POS as usize
}

/// Subtracts the row's mean, in a layer norm. Slots beyond the row stay zero.
#[cube]
fn center<N: Size>(row: &mut Array<Vector<f32, N>>, #[comptime] layout: RowLayout) {
    if layout.centered {
        let mut sum = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for slot in 0..layout.slots {
            sum += row[slot];
        }
        let mean = cube_sum(sum_of_lanes(sum), layout.units) / comptime![layout.width as f32];
        #[unroll]
        for slot in 0..layout.slots {
            if column_of(slot, layout) < layout.vectors {
                row[slot] -= Vector::new(mean);
            }
        }
    }
}

/// Normalizes the row, and returns one over its deviation.
#[cube]
fn normalize<N: Size>(
    row: &mut Array<Vector<f32, N>>,
    eps: f32,
    #[comptime] layout: RowLayout,
) -> f32 {
    center(row, layout);
    let mut squares = Vector::<f32, N>::new(0.0f32);
    #[unroll]
    for slot in 0..layout.slots {
        squares += row[slot] * row[slot];
    }
    let mean_square =
        cube_sum(sum_of_lanes(squares), layout.units) / comptime![layout.width as f32];
    let scale = 1.0f32 / (mean_square + eps).sqrt();
    #[unroll]
    for slot in 0..layout.slots {
        row[slot] *= Vector::new(scale);
    }
    scale
}

/// One cube for each row. If there is a `branch`, it is replaced with `x + branch`, which is then normalized.
#[cube(launch)]
fn norm_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    branch: ComptimeOption<&mut [Vector<F, N>]>,
    weight: &[Vector<f32, N>],
    bias: ComptimeOption<&[Vector<f32, N>]>,
    output: &mut [Vector<F, N>],
    eps: f32,
    #[comptime] layout: RowLayout,
    #[define(F)] _dtype: ElemType,
) {
    let start = CUBE_POS * layout.vectors;
    let held = select(CUBE_POS < x.len() / layout.vectors, layout.vectors, 0usize);
    let mut row = Array::<Vector<f32, N>>::new(layout.slots);
    #[unroll]
    for slot in 0..layout.slots {
        row[slot] = Vector::new(0.0f32);
        if column_of(slot, layout) < held {
            row[slot] = Vector::cast_from(x[start + column_of(slot, layout)]);
        }
    }
    #[comptime]
    if let ComptimeOption::Some(branch) = branch {
        #[unroll]
        for slot in 0..layout.slots {
            let column = column_of(slot, layout);
            if column < held {
                row[slot] += Vector::cast_from(branch[start + column]);
                branch[start + column] = Vector::cast_from(row[slot]);
            }
        }
    }

    normalize(&mut row, eps, layout);
    #[unroll]
    for slot in 0..layout.slots {
        let column = column_of(slot, layout);
        if column < held {
            let mut values = row[slot] * weight[column];
            #[comptime]
            if let ComptimeOption::Some(bias) = bias {
                values += bias[column];
            }
            output[start + column] = Vector::cast_from(values);
        }
    }
}

/// Each cube takes `run_len` rows, and writes their sum of the weight's gradient as one row of `grad_weight_rows`.
#[cube(launch)]
fn norm_backward<F: Float, N: Size>(
    input: &[Vector<F, N>],
    weight: &[Vector<f32, N>],
    grad_output: &[Vector<F, N>],
    grad_residual: ComptimeOption<&[Vector<F, N>]>,
    grad_input: &mut [Vector<F, N>],
    grad_weight_rows: &mut [Vector<f32, N>],
    eps: f32,
    run_len: usize,
    #[comptime] layout: RowLayout,
    #[define(F)] _dtype: ElemType,
) {
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut normalized = Array::<Vector<f32, N>>::new(layout.slots);
    let mut grad_normalized = Array::<Vector<f32, N>>::new(layout.slots);
    let mut grad_weight = Array::<Vector<f32, N>>::new(layout.slots);
    #[unroll]
    for slot in 0..layout.slots {
        grad_weight[slot] = zero;
    }

    let end = ((CUBE_POS + 1) * run_len).min(input.len() / layout.vectors);
    for row in CUBE_POS * run_len..end {
        let start = row * layout.vectors;
        #[unroll]
        for slot in 0..layout.slots {
            let column = column_of(slot, layout);
            normalized[slot] = zero;
            grad_normalized[slot] = zero;
            if column < layout.vectors {
                normalized[slot] = Vector::cast_from(input[start + column]);
                grad_normalized[slot] = Vector::cast_from(grad_output[start + column]);
            }
        }
        let scale = normalize(&mut normalized, eps, layout);

        // Scaling a row does not change its normalized values, so the gradient loses its component along them.
        let mut along_row = zero;
        #[unroll]
        for slot in 0..layout.slots {
            let column = column_of(slot, layout);
            if column < layout.vectors {
                grad_weight[slot] += grad_normalized[slot] * normalized[slot];
                grad_normalized[slot] *= weight[column];
                along_row += grad_normalized[slot] * normalized[slot];
            }
        }
        let component =
            cube_sum(sum_of_lanes(along_row), layout.units) / comptime![layout.width as f32];
        center(&mut grad_normalized, layout);

        #[unroll]
        for slot in 0..layout.slots {
            let column = column_of(slot, layout);
            if column < layout.vectors {
                let mut values = (grad_normalized[slot]
                    - normalized[slot] * Vector::new(component))
                    * Vector::new(scale);
                #[comptime]
                if let ComptimeOption::Some(grad_residual) = grad_residual {
                    values += Vector::cast_from(grad_residual[start + column]);
                }
                grad_input[start + column] = Vector::cast_from(values);
            }
        }
    }

    #[unroll]
    for slot in 0..layout.slots {
        let column = column_of(slot, layout);
        if column < layout.vectors {
            grad_weight_rows[CUBE_POS * layout.vectors + column] = grad_weight[slot];
        }
    }
}

impl Gpu {
    pub(super) fn norm(
        &self,
        spec: NormSpec,
        x: Tensor<3>,
        branch: Option<Tensor<3>>,
        bias: Option<Tensor<1>>,
    ) -> Result<Normed> {
        let shape = x.dims();
        let layout = RowLayout::of(&spec);
        let x = Buffer::of(x)?;
        let sum = branch.map(Buffer::writable).transpose()?;
        let bias = bias.map(Buffer::of).transpose()?;
        let output = self.empty_like(&x)?;
        norm_forward::launch(
            &self.client,
            grid(x.count() / layout.width),
            CubeDim::new_1d(layout.units as u32),
            vector_size(layout.width),
            x.arg(),
            sum.as_ref().map(Buffer::arg).into(),
            Buffer::of(spec.weight)?.arg(),
            bias.as_ref().map(Buffer::arg).into(),
            output.arg(),
            spec.eps,
            layout,
            x.elem(),
        );
        Ok(Normed {
            input: sum.unwrap_or(x).into_tensor(shape),
            output: output.into_tensor(shape),
        })
    }

    pub(super) fn norm_backward(
        &self,
        spec: NormSpec,
        input: Tensor<3>,
        grad_output: Tensor<3>,
        grad_residual: Option<Tensor<3>>,
    ) -> Result<NormGradients> {
        let shape = input.dims();
        let layout = RowLayout::of(&spec);
        let input = Buffer::of(input)?;
        let grad_residual = grad_residual.map(Buffer::of).transpose()?;
        let rows = input.count() / layout.width;
        let run_len = rows.div_ceil(MOST_BACKWARD_CUBES);
        let cubes = rows.div_ceil(run_len);
        let grad_input = self.empty_like(&input)?;
        let grad_weight_rows = self.empty(cubes * layout.width, DType::F32)?;
        norm_backward::launch(
            &self.client,
            grid(cubes),
            CubeDim::new_1d(layout.units as u32),
            vector_size(layout.width),
            input.arg(),
            Buffer::of(spec.weight)?.arg(),
            Buffer::of(grad_output)?.arg(),
            grad_residual.as_ref().map(Buffer::arg).into(),
            grad_input.arg(),
            grad_weight_rows.arg(),
            spec.eps,
            run_len,
            layout,
            input.elem(),
        );
        Ok(NormGradients {
            input: grad_input.into_tensor(shape),
            weight_rows: grad_weight_rows.into_tensor([cubes, layout.width]),
        })
    }
}
