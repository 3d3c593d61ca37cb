//! Choosing experts, and moving rows to them and back.

use burn::tensor::{DType, Int};
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid, grid_of_units, units_for_row, vector_size};
use super::reduce::{cube_sum, sum_of_lanes};
use crate::Result;
use crate::kernels::expert_spec::RowSources;

/// A unit takes one row. Each choice is the best column that ranks below the choice before it.
#[cube(launch)]
fn top_k(scores: &[f32], chosen: &mut [f32], width: usize, k: usize) {
    if ABSOLUTE_POS < chosen.len() / k {
        let start = ABSOLUTE_POS * width;
        let mut last = 0usize;
        for place in 0..k {
            let last_score = scores[start + last];
            let mut best = width;
            let mut best_score = 0.0f32;
            for column in 0..width {
                let score = scores[start + column];
                let is_left =
                    place == 0 || score < last_score || (score == last_score && column > last);
                if is_left && (best == width || score > best_score) {
                    best = column;
                    best_score = score;
                }
            }
            // Only scores that are not numbers leave no column, and then any will do.
            last = best.min(width - 1);
            chosen[ABSOLUTE_POS * k + place] = f32::cast_from(last);
        }
    }
}

/// Sources are read as unsigned, so a negative one lies beyond the last row.
#[cube(launch)]
fn gather_rows<F: Float, O: Float, N: Size>(
    x: &[Vector<F, N>],
    sources: &[u32],
    weights: &[f32],
    output: &mut [Vector<O, N>],
    width: usize,
    per_row: usize,
    is_weighted: u32,
    #[define(F, O)] _dtypes: [ElemType; 2],
) {
    if ABSOLUTE_POS < output.len() {
        let first_slot = ABSOLUTE_POS / width * per_row;
        let mut sum = Vector::<f32, N>::new(0.0f32);
        for slot in first_slot..first_slot + per_row {
            let source = sources[slot] as usize;
            if source < x.len() / width {
                let mut values =
                    Vector::<f32, N>::cast_from(x[source * width + ABSOLUTE_POS % width]);
                if is_weighted != 0 {
                    values *= Vector::new(weights[slot]);
                }
                sum += values;
            }
        }
        output[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

/// A cube takes one source of one row.
#[cube(launch)]
fn dot_rows<F: Float, N: Size>(
    a: &[Vector<f32, N>],
    x: &[Vector<F, N>],
    sources: &[u32],
    dots: &mut [f32],
    width: usize,
    per_row: usize,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    let slot = CUBE_POS.min(dots.len() - 1);
    let source = sources[slot] as usize;
    let mut sum = Vector::<f32, N>::new(0.0f32);
    if source < x.len() / width {
        let mut column = UNIT_POS as usize;
        while column < width {
            sum +=
                a[slot / per_row * width + column] * Vector::cast_from(x[source * width + column]);
            column += units;
        }
    }
    let total = cube_sum(sum_of_lanes(sum), units);
    if UNIT_POS == 0 && CUBE_POS == slot {
        dots[slot] = total;
    }
}

impl Gpu {
    pub(super) fn top_k(&self, scores: Tensor<2>, k: usize) -> Result<Tensor<1, Int>> {
        let [rows, width] = scores.dims();
        let chosen = self.empty(rows * k, DType::F32)?;
        top_k::launch(
            &self.client,
            grid_of_units(rows),
            full_cube(),
            Buffer::of(scores)?.arg(),
            chosen.arg(),
            width,
            k,
        );
        Ok(chosen.into_flat().int())
    }

    pub(super) fn gather_rows(
        &self,
        x: Tensor<2>,
        sources: &RowSources,
        weights: Option<Tensor<1>>,
        dtype: DType,
    ) -> Result<Tensor<2>> {
        let width = x.dims()[1];
        let rows = sources.result_rows();
        let x = Buffer::of(x)?;
        let output = self.empty(rows * width, dtype)?;
        let is_weighted = weights.is_some();
        let weights = match weights {
            Some(weights) => Buffer::of(weights)?,
            // The kernel does not read it.
            None => self.empty(1, DType::F32)?,
        };

        let vector = vector_size(width);
        gather_rows::launch(
            &self.client,
            grid_of_units(output.count() / vector),
            full_cube(),
            vector,
            x.arg(),
            Buffer::of_ints(sources.rows.clone())?.arg(),
            weights.arg(),
            output.arg(),
            width / vector,
            sources.per_row,
            is_weighted.into(),
            [x.elem(), output.elem()],
        );
        Ok(output.into_tensor([rows, width]))
    }

    pub(super) fn dot_rows(
        &self,
        a: Tensor<2>,
        x: Tensor<2>,
        sources: &RowSources,
    ) -> Result<Tensor<1>> {
        let width = x.dims()[1];
        let x = Buffer::of(x)?;
        let slots = Buffer::of_ints(sources.rows.clone())?;
        let dots = self.empty(slots.count(), DType::F32)?;

        let vector = vector_size(width);
        let units = units_for_row(width / vector);
        dot_rows::launch(
            &self.client,
            grid(dots.count()),
            CubeDim::new_1d(units as u32),
            vector,
            Buffer::of(a)?.arg(),
            x.arg(),
            slots.arg(),
            dots.arg(),
            width / vector,
            sources.per_row,
            units,
            x.elem(),
        );
        Ok(dots.into_flat())
    }
}
