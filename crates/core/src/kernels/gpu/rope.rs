//! Rotary positions.

use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid_of_units, vector_size};
use crate::Result;

/// Each unit rotates a vector in the first half of a head together with its partner, `half` vectors later.
#[cube(launch)]
fn rope<F: Float, N: Size>(
    x: &[Vector<F, N>],
    angles: &[Vector<f32, N>],
    output: &mut [Vector<F, N>],
    half: usize,
    heads: usize,
    direction: f32,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < x.len() / 2 {
        let head = ABSOLUTE_POS / half;
        let at = head * 2 * half + ABSOLUTE_POS % half;
        let angle_at = head / heads * 2 * half + ABSOLUTE_POS % half;
        let cos = angles[angle_at];
        let sin = angles[angle_at + half] * Vector::new(direction);
        let first = Vector::<f32, N>::cast_from(x[at]);
        let second = Vector::<f32, N>::cast_from(x[at + half]);
        output[at] = Vector::cast_from(first * cos - second * sin);
        output[at + half] = Vector::cast_from(second * cos + first * sin);
    }
}

impl Gpu {
    pub(super) fn rope(&self, x: Tensor<3>, angles: Tensor<3>, inverse: bool) -> Result<Tensor<3>> {
        let shape @ [.., width] = x.dims();
        let head_dim = angles.dims()[2];
        let x = Buffer::of(x)?;
        let output = self.empty_like(&x)?;
        let vector = vector_size(head_dim / 2);
        rope::launch(
            &self.client,
            grid_of_units(x.count() / 2 / vector),
            full_cube(),
            vector,
            x.arg(),
            Buffer::of(angles)?.arg(),
            output.arg(),
            head_dim / 2 / vector,
            width / head_dim,
            if inverse { -1.0 } else { 1.0 },
            x.elem(),
        );
        Ok(output.into_tensor(shape))
    }
}
