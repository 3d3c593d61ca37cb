//! Dropout by key, with the same masks as `DropoutMask::factor`.

use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid_of_units, vector_size};
use crate::Result;
use crate::kernels::spec::DropoutSpec;

/// MurmurHash3's finalizer.
#[cube]
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)) * 0x85eb_ca6bu32;
    let x = (x ^ (x >> 13)) * 0xc2b2_ae35u32;
    x ^ (x >> 16)
}

/// A [`DropoutSpec`] inside a kernel.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Dropout {
    row_keys: Box<[u32]>,
    first_column: u32,
    threshold: u32,
    scale: f32,
}

#[cube]
impl Dropout {
    /// Zero for a value that is dropped, and `1 / (1 - rate)` for one that is kept.
    pub(super) fn factor(&self, row: usize, column: usize) -> f32 {
        let bits = mix(
            mix(column as u32 + self.first_column + self.row_keys[2 * row])
                ^ self.row_keys[2 * row + 1],
        );
        select(bits >= self.threshold, self.scale, 0.0f32)
    }
}

pub(super) fn dropout_arg(spec: &DropoutSpec) -> Result<DropoutLaunch> {
    let (threshold, scale) = spec.mask.threshold_and_scale();
    let row_keys = Buffer::of_ints(spec.row_keys.clone())?;
    Ok(DropoutLaunch::new(
        row_keys.arg(),
        spec.first_column as u32,
        threshold,
        scale,
    ))
}

#[cube(launch)]
fn apply_dropout<F: Float, N: Size>(
    x: &[Vector<F, N>],
    output: &mut [Vector<F, N>],
    dropout: &Dropout,
    width: usize,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < output.len() {
        let mut values = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        let start = ABSOLUTE_POS * values.vector_size();
        #[unroll]
        for lane in 0..values.vector_size() {
            values.insert(
                lane,
                values.extract(lane) * dropout.factor(start / width, start % width + lane),
            );
        }
        output[ABSOLUTE_POS] = Vector::cast_from(values);
    }
}

impl Gpu {
    pub(super) fn dropout(&self, spec: &DropoutSpec, x: Tensor<3>) -> Result<Tensor<3>> {
        let shape @ [.., width] = x.dims();
        let x = Buffer::of(x)?;
        let output = self.empty_like(&x)?;
        let vector = vector_size(width);
        apply_dropout::launch(
            &self.client,
            grid_of_units(x.count() / vector),
            full_cube(),
            vector,
            x.arg(),
            output.arg(),
            dropout_arg(spec)?,
            width,
            x.elem(),
        );
        Ok(output.into_tensor(shape))
    }
}
