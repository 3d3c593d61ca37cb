//! Experts in MXFP4, as gpt-oss is published.
//!
//! The tensor `NAME`, `[experts, inputs, outputs]`, is stored transposed. `NAME_blocks` is
//! `[experts, outputs, inputs / 32, 16]`: blocks of 32 values of 4 bits, the first of each byte in its
//! low half. `NAME_scales` has a power of two for each block.

use std::ops::Range;

use safetensors::Dtype as FileDtype;

use super::files::{Files, Stored};
use crate::{Region, Result};

pub(super) const BLOCKS_SUFFIX: &str = "_blocks";
pub(super) const SCALES_SUFFIX: &str = "_scales";

const BLOCK_VALUES: usize = 32;
const BLOCK_BYTES: usize = BLOCK_VALUES / 2;
/// The value of each code of E2M1.
const VALUES: [f32; 16] = [
    0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0,
];
/// Stored rows are transposed this many at a time, so that each write fills whole cache lines.
const OUTPUTS_AT_ONCE: usize = 64;

/// A scale in E8M0: `2^(exponent - 127)`.
pub(super) fn power_of_two(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

/// Stacked matrices in MXFP4.
pub(super) struct Mxfp4Tensor {
    blocks: Stored,
    scales: Stored,
    /// `[experts, inputs, outputs]`.
    pub shape: [usize; 3],
}

impl Mxfp4Tensor {
    /// The error says how the two tensors fail to fit.
    pub(super) fn new(blocks: Stored, scales: Stored) -> Result<Self, String> {
        let has_byte_scales = matches!(scales.tensor.dtype, FileDtype::U8 | FileDtype::F8_E8M0);
        match blocks.tensor.shape[..] {
            [experts, outputs, per_row, BLOCK_BYTES]
                if has_byte_scales && scales.tensor.shape == [experts, outputs, per_row] =>
            {
                let shape = [experts, per_row.saturating_mul(BLOCK_VALUES), outputs];
                Ok(Self {
                    blocks,
                    scales,
                    shape,
                })
            }
            _ => Err(format!(
                "blocks of the shape {:?} and {:?} scales of the shape {:?} are not MXFP4",
                blocks.tensor.shape, scales.tensor.dtype, scales.tensor.shape
            )),
        }
    }

    /// Fills `out` with a region that is within the tensor.
    pub(super) fn read(&self, files: &mut Files, region: &Region, out: &mut [f32]) -> Result<()> {
        let [experts, inputs, outputs] = [0, 1, 2].map(|dim| region.ranges()[dim].clone());
        let per_expert = inputs.len() * outputs.len();
        let window = region.window();
        for (place, expert) in experts.enumerate() {
            let start = window.start.max(place * per_expert);
            let end = window.end.min((place + 1) * per_expert);
            if start < end {
                let part = ExpertPart {
                    expert,
                    first_input: inputs.start,
                    outputs: outputs.clone(),
                    window: start - place * per_expert..end - place * per_expert,
                };
                self.read_expert(
                    files,
                    &part,
                    &mut out[start - window.start..end - window.start],
                )?;
            }
        }
        Ok(())
    }

    fn read_expert(&self, files: &mut Files, part: &ExpertPart, out: &mut [f32]) -> Result<()> {
        let ExpertPart {
            outputs, window, ..
        } = part;
        let width = outputs.len();
        let rows = window.start / width..window.end.div_ceil(width);
        let blocks = (part.first_input + rows.start) / BLOCK_VALUES
            ..(part.first_input + rows.end).div_ceil(BLOCK_VALUES);
        let first_block_of = |output: usize| {
            (part.expert * self.shape[2] + output) * (self.shape[1] / BLOCK_VALUES) + blocks.start
        };

        // All scales come first, so that the reads of each tensor go forward through its file.
        let mut scales = Vec::new();
        for start in outputs.clone().map(first_block_of) {
            files.append(&self.scales, start..start + blocks.len(), &mut scales)?;
        }

        let mut codes = Vec::new();
        for first_column in (0..width).step_by(OUTPUTS_AT_ONCE) {
            let columns = first_column..width.min(first_column + OUTPUTS_AT_ONCE);
            codes.clear();
            for column in columns.clone() {
                let start = first_block_of(outputs.start + column);
                files.append(
                    &self.blocks,
                    start * BLOCK_BYTES..(start + blocks.len()) * BLOCK_BYTES,
                    &mut codes,
                )?;
            }

            for row in rows.clone() {
                let input = part.first_input + row - blocks.start * BLOCK_VALUES;
                for column in columns
                    .clone()
                    .filter(|column| window.contains(&(row * width + column)))
                {
                    let byte =
                        codes[(column - first_column) * blocks.len() * BLOCK_BYTES + input / 2];
                    let code = byte >> (input % 2 * 4) & 0xf;
                    let scale = power_of_two(scales[column * blocks.len() + input / BLOCK_VALUES]);
                    out[row * width + column - window.start] = VALUES[usize::from(code)] * scale;
                }
            }
        }
        Ok(())
    }
}

/// A window of a box within one expert's matrix.
struct ExpertPart {
    expert: usize,
    /// The box's first row.
    first_input: usize,
    /// The box's columns.
    outputs: Range<usize>,
    /// Among the box's values, in row-major order.
    window: Range<usize>,
}
