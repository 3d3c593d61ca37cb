//! Weights in fp8, as DeepSeek and Qwen publish them.
//!
//! A matrix `NAME` in E4M3 is cut into blocks, and `NAME_scale_inv` has a factor for each. The size of a
//! block is in `config.json`. The shapes do not tell it, since the last block of each dimension may be short.

use safetensors::Dtype as FileDtype;
use serde_json::Value;

use super::files::{Files, Stored};
use super::mxfp4::power_of_two;
use crate::{Dtype, Error, Location, Region, Result};

/// What the name of a matrix's scales adds to its own.
pub(super) const SCALES_SUFFIX: &str = "_scale_inv";

/// The block of transformers' `FineGrainedFP8Config`, where a configuration states none.
const DEFAULT_BLOCK: [usize; 2] = [128, 128];
const LARGEST_CONFIG: u64 = 16 << 20;
const DECODED_AT_ONCE: usize = 64 << 10;

/// The rows and columns of a block, for the weights in `folder`.
pub(super) fn block_size(folder: &Location) -> Result<[usize; 2]> {
    let file = folder.join("config.json");
    let config: Value = super::json::json_in(&file, LARGEST_CONFIG, "a configuration")?;
    let stated = &config["quantization_config"]["weight_block_size"];
    match serde_json::from_value::<Option<[usize; 2]>>(stated.clone()) {
        Ok(block) if block.is_none_or(|block| !block.contains(&0)) => {
            Ok(block.unwrap_or(DEFAULT_BLOCK))
        }
        _ => Err(Error::damaged(
            &file.describe(),
            format!("`weight_block_size` is {stated}, and not two positive numbers"),
        )),
    }
}

/// A matrix in fp8, or a stack of them.
pub(super) struct Fp8Tensor {
    pub values: Stored,
    scales: Stored,
    /// The rows and columns of a block.
    block: [usize; 2],
}

impl Fp8Tensor {
    /// The error says how the scales fail to fit.
    pub(super) fn new(
        values: Stored,
        scales: Stored,
        mut block: [usize; 2],
    ) -> Result<Self, String> {
        let shape = &values.tensor.shape;
        let grid = &scales.tensor.shape;
        let &[ref stacked @ .., rows, cols] = shape.as_slice() else {
            return Err(format!("its shape {shape:?} is not that of a matrix"));
        };
        if grid.iter().product::<usize>() == stacked.iter().product::<usize>() {
            // Each matrix has a single scale.
            block = [rows.max(1), cols.max(1)];
        } else if *grid != [stacked, &[rows.div_ceil(block[0]), cols.div_ceil(block[1])]].concat() {
            return Err(format!(
                "its shape {shape:?} in blocks of {block:?} does not give its scales' shape {grid:?}; \
                 correct `weight_block_size` in config.json"
            ));
        }

        let dtype = scales.tensor.dtype;
        if Dtype::from_header(dtype).is_none()
            && !matches!(dtype, FileDtype::U8 | FileDtype::F8_E8M0)
        {
            return Err(format!("its scales are stored as {dtype:?}"));
        }
        Ok(Self {
            values,
            scales,
            block,
        })
    }

    /// Fills `out` with a region that is within the tensor.
    pub(super) fn read(&self, files: &mut Files, region: &Region, out: &mut [f32]) -> Result<()> {
        let Some(last) = region.len().checked_sub(1) else {
            return Ok(());
        };
        let shape = &self.values.tensor.shape;
        let cols = shape[shape.len() - 1];
        let scales_per_row = cols.div_ceil(self.block[1]);

        // Only the rows of scales that the region reaches are read.
        let index_of = region.indices_in(shape);
        let first_scale_row = self.scale_row(index_of(0) / cols);
        let last_scale_row = self.scale_row(index_of(last) / cols);
        let scales = self.read_scales(
            files,
            first_scale_row * scales_per_row..(last_scale_row + 1) * scales_per_row,
        )?;

        let decoded: [f32; 256] = std::array::from_fn(|code| e4m3(code as u8));
        let whole = Region::whole(shape);
        for run in region.runs_in(whole.ranges()) {
            files.read(
                &self.values,
                run.source..run.source + run.len,
                DECODED_AT_ONCE,
                |offset, codes| {
                    let mut done = 0;
                    while done < codes.len() {
                        // The values up to the end of a block, or of the row, share a scale.
                        let index = run.source + offset + done;
                        let col = index % cols;
                        let len = (self.block[1] - col % self.block[1])
                            .min(cols - col)
                            .min(codes.len() - done);
                        let scale = scales[(self.scale_row(index / cols) - first_scale_row)
                            * scales_per_row
                            + col / self.block[1]];
                        for (value, &code) in out[run.target + offset + done..]
                            .iter_mut()
                            .zip(&codes[done..done + len])
                        {
                            *value = decoded[usize::from(code)] * scale;
                        }
                        done += len;
                    }
                },
            )?;
        }
        Ok(())
    }

    /// The row of scales for a row of values, both counted through all stacked matrices.
    fn scale_row(&self, row: usize) -> usize {
        let shape = &self.values.tensor.shape;
        let rows = shape[shape.len() - 2];
        row / rows * rows.div_ceil(self.block[0]) + row % rows / self.block[0]
    }

    fn read_scales(&self, files: &mut Files, wanted: std::ops::Range<usize>) -> Result<Vec<f32>> {
        let dtype = Dtype::from_header(self.scales.tensor.dtype);
        let size = dtype.map_or(1, Dtype::size);
        let mut bytes = Vec::new();
        files.append(
            &self.scales,
            wanted.start * size..wanted.end * size,
            &mut bytes,
        )?;

        let Some(dtype) = dtype else {
            return Ok(bytes.into_iter().map(power_of_two).collect());
        };
        let mut scales = vec![0.0; wanted.len()];
        dtype.decode(&bytes, &mut scales);
        Ok(scales)
    }
}

/// A sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. There is no infinity.
fn e4m3(code: u8) -> f32 {
    let exponent = i32::from(code >> 3 & 0xf);
    let mantissa = f32::from(code & 7) / 8.0;
    let magnitude = match exponent {
        _ if code & 0x7f == 0x7f => f32::NAN,
        0 => mantissa / 64.0,
        _ => (1.0 + mantissa) * (1 << exponent) as f32 / 128.0,
    };
    if code < 0x80 { magnitude } else { -magnitude }
}
