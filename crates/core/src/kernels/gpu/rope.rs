//! Rotary positions.

use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid_of_units, vector_size};
use crate::Result;
use crate::kernels::spec::RopeLayout;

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

/// For partial or interleaved rotations. Each unit writes one value, which it rotates or copies.
#[cube(launch)]
fn rope_by_value<F: Float>(
    x: &[F],
    angles: &[f32],
    output: &mut [F],
    width: usize,
    direction: f32,
    #[comptime] head_dim: usize,
    #[comptime] start: usize,
    #[comptime] pairs: usize,
    #[comptime] is_interleaved: bool,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < output.len() {
        let mut value = f32::cast_from(x[ABSOLUTE_POS]);
        let in_head = ABSOLUTE_POS % head_dim;
        if in_head >= start && in_head < comptime![start + 2 * pairs] {
            let distance = comptime![if is_interleaved { 1 } else { pairs }];
            let at = in_head - start;
            let is_first = at % comptime![2 * distance] < distance;
            let pair = at / comptime![2 * distance] * distance + at % distance;

            let angle_at = ABSOLUTE_POS / width * comptime![2 * pairs] + pair;
            let sin = angles[angle_at + pairs] * select(is_first, -direction, direction);
            let partner = select(is_first, ABSOLUTE_POS + distance, ABSOLUTE_POS - distance);
            value = value * angles[angle_at] + f32::cast_from(x[partner]) * sin;
        }
        output[ABSOLUTE_POS] = F::cast_from(value);
    }
}

impl Gpu {
    pub(super) fn rope(
        &self,
        x: Tensor<3>,
        angles: Tensor<3>,
        layout: RopeLayout,
        inverse: bool,
    ) -> Result<Tensor<3>> {
        let shape @ [.., width] = x.dims();
        let RopeLayout {
            head_dim,
            start,
            pairs,
            is_interleaved,
        } = layout;
        let direction = if inverse { -1.0 } else { 1.0 };
        let x = Buffer::of(x)?;
        let output = self.empty_like(&x)?;
        if is_interleaved || 2 * pairs < head_dim {
            rope_by_value::launch(
                &self.client,
                grid_of_units(x.count()),
                full_cube(),
                x.arg(),
                Buffer::of(angles)?.arg(),
                output.arg(),
                width,
                direction,
                head_dim,
                start,
                pairs,
                is_interleaved,
                x.elem(),
            );
            return Ok(output.into_tensor(shape));
        }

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
            direction,
            x.elem(),
        );
        Ok(output.into_tensor(shape))
    }
}
