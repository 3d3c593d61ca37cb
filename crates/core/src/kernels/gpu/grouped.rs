//! The products of all of a layer's experts, in one launch.
//!
//! The products differ in size, so the host lists their *bands*: the runs of result rows that are
//! one tile high. A cube looks up its band, and computes one tile of it.

use burn::tensor::{Int, TensorData};
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::attention::TensorCores;
use super::buffer::{Buffer, Gpu, grid};
use super::core_tile::{FRAGMENTS, PLANES, multiply_tile_on_cores};
use super::matmul::{Lines, TILE, Tile, UNITS, multiply_tile, rows_of};
use crate::Result;
use crate::kernels::expert_spec::RowGroups;
use crate::kernels::spec::{Destination, Matrix};

/// The numbers that describe a band: those of its [`Product`], and then its first row.
const BAND_LEN: usize = 6;

/// One group's product. Starts count values from the start of a buffer.
struct Product {
    a_start: usize,
    b_start: usize,
    output_start: usize,
    rows: usize,
    depth: usize,
}

/// `rows` and `columns` give the strides, and the number of columns, that all products share.
/// `side` is that of a tensor core's fragment, or 0 to do without them.
#[cube(launch)]
fn grouped_matmul<F: Float, O: Float>(
    a: &[F],
    b: &[F],
    bands: &[u32],
    output: &mut [O],
    rows: &Lines,
    columns: &Lines,
    accumulates: u32,
    #[comptime] tile_side: usize,
    #[comptime] side: usize,
    #[comptime] plane: usize,
    #[define(F, O)] _dtypes: [ElemType; 2],
) {
    let tiles_across = (columns.count + tile_side - 1) / tile_side;
    let wanted = CUBE_POS / tiles_across * BAND_LEN;
    let band = wanted.min(bands.len() - BAND_LEN);
    let own_rows = Lines {
        start: bands[band] as usize,
        // A cube beyond the last band has no rows, and so writes nothing.
        count: select(band == wanted, bands[band + 3] as usize, 0usize),
        line_stride: rows.line_stride,
        step_stride: rows.step_stride,
    };
    let own_columns = Lines {
        start: bands[band + 1] as usize,
        count: columns.count,
        line_stride: columns.line_stride,
        step_stride: columns.step_stride,
    };
    let tile = Tile {
        output_start: bands[band + 2] as usize,
        depth: bands[band + 4] as usize,
        first_row: bands[band + 5] as usize,
        first_column: CUBE_POS % tiles_across * tile_side,
        accumulates: accumulates != 0,
    };
    if comptime![side > 0] {
        multiply_tile_on_cores::<F, O>(a, b, output, &own_rows, &own_columns, &tile, side, plane);
    } else {
        multiply_tile::<F, O>(a, b, output, &own_rows, &own_columns, &tile);
    }
}

impl Gpu {
    /// Both operands must have one type.
    pub(super) fn grouped_matmul(
        &self,
        x: Matrix,
        weights: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let [total_rows, depth] = x.shape();
        let weight_len = weights.values.dims()[0] / groups.ranges().len();
        let outputs = weight_len / depth;

        let mut products = Vec::new();
        for (group, rows) in groups.ranges().iter().enumerate() {
            products.push(Product {
                a_start: rows.start * depth,
                b_start: group * weight_len,
                output_start: rows.start * outputs,
                rows: rows.len(),
                depth,
            });
        }
        // A product of no depth gives the zeros for the rows that are in no group.
        products.push(Product {
            a_start: 0,
            b_start: 0,
            output_start: groups.end() * outputs,
            rows: total_rows - groups.end(),
            depth: 0,
        });
        self.run_products(&products, [x, weights], outputs, destination)
    }

    /// Both operands must have one type.
    pub(super) fn grouped_weight_gradient(
        &self,
        a: Matrix,
        b: Matrix,
        groups: &RowGroups,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let mut products = Vec::new();
        for (group, rows) in groups.ranges().iter().enumerate() {
            products.push(Product {
                a_start: rows.start * a.row_len,
                b_start: rows.start * b.row_len,
                output_start: group * a.row_len * b.row_len,
                rows: a.row_len,
                depth: rows.len(),
            });
        }
        let columns = b.row_len;
        self.run_products(&products, [a.transposed(), b], columns, destination)
    }

    fn run_products(
        &self,
        products: &[Product],
        [a, b]: [Matrix; 2],
        column_count: usize,
        destination: Destination,
    ) -> Result<Tensor<1>> {
        let cores = TensorCores::of(self, a.values.dtype());
        let (tile_side, units) = match cores {
            Some(cores) => (FRAGMENTS * cores.fragment, PLANES * cores.plane),
            None => (TILE, UNITS),
        };

        let mut bands = Vec::new();
        for product in products {
            for first_row in (0..product.rows).step_by(tile_side) {
                let band = [
                    product.a_start,
                    product.b_start,
                    product.output_start,
                    product.rows,
                    product.depth,
                    first_row,
                ];
                // The kernel reads them as unsigned.
                bands.extend(band.map(|number| number as i32));
            }
        }
        let band_values = bands.len();
        let bands =
            Tensor::<1, Int>::from_data(TensorData::new(bands, [band_values]), self.device());

        let total_rows: usize = products.iter().map(|product| product.rows).sum();
        let (output, accumulates) = self.product_output(destination, total_rows * column_count)?;
        let rows = rows_of(&a);
        let mut columns = rows_of(&b.clone().transposed());
        columns.count = column_count;
        let a = Buffer::of(a.values)?;
        grouped_matmul::launch(
            &self.client,
            grid(band_values / BAND_LEN * column_count.div_ceil(tile_side)),
            CubeDim::new_1d(units as u32),
            a.arg(),
            Buffer::of(b.values)?.arg(),
            Buffer::of_ints(bands)?.arg(),
            output.arg(),
            rows,
            columns,
            accumulates.into(),
            tile_side,
            cores.map_or(0, |cores| cores.fragment),
            cores.map_or(0, |cores| cores.plane),
            [a.elem(), output.elem()],
        );
        Ok(output.into_flat())
    }
}
