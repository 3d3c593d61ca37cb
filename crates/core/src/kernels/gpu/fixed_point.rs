//! Sums in 64-bit integers. Not every GPU has that type, so each is two `u32`, the low half first.

use ashloom_kernels::Quantization;
use burn::tensor::DType;
use burn::{Tensor, cubecl};
use cubecl::prelude::*;

use super::buffer::{Buffer, Gpu, full_cube, grid_of_units};
use crate::kernels::fixed_point::FixedSum;
use crate::{Result, host};

const TWO_TO_32: f32 = 4_294_967_296.0;
/// The units that share the sum of squares.
const SQUARE_UNITS: usize = if cfg!(test) { 256 } else { 1 << 15 };
/// Each has a sum of four words, and a word that is set by a value out of range.
const SQUARE_WORDS: usize = 5;

/// The bits of a float's magnitude. They order as magnitudes do, with NaN on top, whatever the compiler assumes of floats.
#[cube]
fn magnitude_bits(x: f32) -> u32 {
    u32::reinterpret(x) & 0x7fff_ffffu32
}

/// Adds `addend` to the word at `at`, and returns the carry.
#[cube]
fn add_word(words: &mut [u32], at: usize, addend: u32) -> u32 {
    let sum = words[at] + addend;
    words[at] = sum;
    select(sum < addend, 1u32, 0u32)
}

#[cube(launch)]
fn add_quantized(
    words: &mut [u32],
    values: &[f32],
    overflow: &mut [f32],
    scale: f32,
    most_bits: u32,
) {
    if ABSOLUTE_POS < values.len() {
        let value = values[ABSOLUTE_POS];
        if magnitude_bits(value) > most_bits {
            overflow[0] = 1.0f32;
        } else {
            // Both halves of a float are floats, so nothing is rounded but the low half's fraction.
            let scaled = value.abs() * scale;
            let high_value = (scaled * (1.0f32 / TWO_TO_32)).floor();
            let mut high = u32::cast_from(high_value);
            let mut low = u32::cast_from((scaled - high_value * TWO_TO_32).round());
            if value < 0.0f32 {
                high = (high ^ 0xffff_ffffu32) + select(low == 0u32, 1u32, 0u32);
                low = (low ^ 0xffff_ffffu32) + 1u32;
            }
            let carry = add_word(words, 2 * ABSOLUTE_POS, low);
            words[2 * ABSOLUTE_POS + 1] += high + carry;
        }
    }
}

#[cube(launch)]
fn add_integers(words: &mut [u32], addend: &[u32]) {
    let at = 2 * ABSOLUTE_POS;
    if ABSOLUTE_POS < words.len() / 2 {
        let carry = add_word(words, at, addend[at]);
        words[at + 1] += addend[at + 1] + carry;
    }
}

#[cube(launch)]
fn dequantize(words: &[u32], values: &mut [f32], unit: f32) {
    if ABSOLUTE_POS < values.len() {
        let mut low = words[2 * ABSOLUTE_POS];
        let mut high = words[2 * ABSOLUTE_POS + 1];
        let mut signed_unit = unit;
        if high >= 0x8000_0000u32 {
            high = (high ^ 0xffff_ffffu32) + select(low == 0u32, 1u32, 0u32);
            low = (low ^ 0xffff_ffffu32) + 1u32;
            signed_unit = -unit;
        }
        values[ABSOLUTE_POS] =
            (f32::cast_from(high) * TWO_TO_32 + f32::cast_from(low)) * signed_unit;
    }
}

#[cube(launch)]
fn add_squares(values: &[f32], totals: &mut [u32], most_bits: u32) {
    let units = totals.len() / SQUARE_WORDS;
    let total = SQUARE_WORDS * ABSOLUTE_POS;
    let mut at = ABSOLUTE_POS;
    while ABSOLUTE_POS < units && at < values.len() {
        let value = values[at];
        if magnitude_bits(value) >= most_bits {
            totals[total + 4] = 1u32;
        } else {
            let square = value * value;
            let whole = square.floor();
            let rest = (square - whole) * TWO_TO_32;
            let middle = rest.floor();
            let low = ((rest - middle) * TWO_TO_32).round();

            // A float below 2^32 is at most 2^32 - 256, which leaves room for a carry.
            let low_carry = add_word(totals, total, u32::cast_from(low));
            let middle_carry = add_word(totals, total + 1, u32::cast_from(middle) + low_carry);
            let whole_carry = add_word(totals, total + 2, u32::cast_from(whole) + middle_carry);
            totals[total + 3] += whole_carry;
        }
        at += units;
    }
}

impl Gpu {
    pub(super) fn add_quantized(
        &self,
        sum: FixedSum,
        addend: Tensor<1>,
        how: Quantization,
    ) -> Result<FixedSum> {
        let addend = Buffer::of(addend)?;
        let overflow = Buffer::writable(sum.overflow)?;
        let words = match sum.words {
            Some(words) => Buffer::writable(words)?,
            None => self.zeros(2 * addend.count())?,
        };
        add_quantized::launch(
            &self.client,
            grid_of_units(addend.count()),
            full_cube(),
            words.arg(),
            addend.arg(),
            overflow.arg(),
            how.scale,
            (how.limit / how.scale).to_bits(),
        );
        Ok(FixedSum {
            words: Some(words.into_flat()),
            overflow: overflow.into_flat(),
        })
    }

    pub(super) fn add_integers(&self, words: Tensor<1>, addend: Tensor<1>) -> Result<Tensor<1>> {
        let words = Buffer::writable(words)?;
        let grid = grid_of_units(words.count() / 2);
        add_integers::launch(
            &self.client,
            grid,
            full_cube(),
            words.arg(),
            Buffer::of(addend)?.arg(),
        );
        Ok(words.into_flat())
    }

    pub(super) fn dequantize(&self, words: Tensor<1>, scale: f32) -> Result<Tensor<1>> {
        let words = Buffer::of(words)?;
        let values = self.empty(words.count() / 2, DType::F32)?;
        let grid = grid_of_units(values.count());
        dequantize::launch(
            &self.client,
            grid,
            full_cube(),
            words.arg(),
            values.arg(),
            scale.recip(),
        );
        Ok(values.into_flat())
    }

    pub(super) fn integer_sum_of_squares(&self, tensors: Vec<Tensor<1>>) -> Result<Option<i128>> {
        let totals = self.zeros(SQUARE_WORDS * SQUARE_UNITS)?;
        for tensor in tensors {
            let values = Buffer::of(tensor)?;
            let grid = grid_of_units(values.count().min(SQUARE_UNITS));
            add_squares::launch(
                &self.client,
                grid,
                full_cube(),
                values.arg(),
                totals.arg(),
                65_536f32.to_bits(),
            );
        }

        let words = host::read_all(vec![totals.into_flat()])?;
        let mut sum = Some(0i128);
        for of_unit in words.as_chunks::<SQUARE_WORDS>().0 {
            let [low, middle, whole, top, out_of_range] =
                of_unit.map(|word| i128::from(word.to_bits()));
            let total = top << 96 | whole << 64 | middle << 32 | low;
            sum = sum
                .filter(|_| out_of_range == 0)
                .and_then(|sum| sum.checked_add(total));
        }
        Ok(sum)
    }
}
