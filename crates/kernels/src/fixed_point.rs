//! Sums in 64-bit integers, whose result does not depend on their order.
//!
//! An integer is stored in two `f32` *words*, the low half first, so that tensors and transports can carry it. The words
//! are bits, and mean nothing as floats.
//!
//! The loops are plain arithmetic without branches, which the compiler vectorizes.

use rayon::prelude::*;

use crate::Cpu;
use crate::rows::{TASK_VALUES, Unwritten, new_rows};
use crate::simd::vectorized;

const TWO_TO_32: f64 = (1u64 << 32) as f64;
/// Adding this to a number below 2^51 rounds it, and leaves the integer in the low bits of the sum.
const ROUNDER: f64 = (3u64 << 51) as f64;
/// A run of this many zeros is not added. Most rows of an embedding's gradient are zero.
const RUN_VALUES: usize = 256;

type Integer = [u8; 8];

/// How floats become integers.
#[derive(Clone, Copy, Debug)]
pub struct Quantization {
    /// The integer that stands for 1: a power of two.
    pub scale: f32,
    /// The largest magnitude of a value times `scale`, at most 2^62. Any other value is out of range.
    pub limit: f32,
}

/// The integer nearest to `x`, as a float and as itself.
#[inline(always)]
fn nearest(x: f64) -> (f64, i64) {
    let shifted = x + ROUNDER;
    let integer = shifted.to_bits().wrapping_sub(ROUNDER.to_bits());
    (shifted - ROUNDER, integer.cast_signed())
}

impl Quantization {
    /// Rounds half to even. The result means nothing if `x` is out of range.
    #[inline(always)]
    fn integer(self, x: f32) -> i64 {
        let scaled = f64::from(x * self.scale);
        let (high_value, high) = nearest(scaled * (1.0 / TWO_TO_32));
        let (_, low) = nearest(scaled - high_value * TWO_TO_32);
        (high << 32).wrapping_add(low)
    }

    #[inline(always)]
    fn allows(self, magnitude: f32) -> bool {
        magnitude * self.scale <= self.limit
    }
}

/// The largest magnitude, or NaN if there is one. Magnitudes order as their bits do.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    let magnitudes = values.iter().map(|value| value.abs().to_bits());
    f32::from_bits(magnitudes.fold(0, u32::max))
}

impl Cpu {
    /// The words of `values` as integers, and whether all were in range.
    pub fn quantize(self, values: &[f32], how: Quantization) -> (Vec<f32>, bool) {
        let task = |range: std::ops::Range<usize>, words: &mut [Unwritten]| {
            let values = &values[range];
            vectorized!(self, |_V| {
                let integers = words.as_mut_ptr().cast::<i64>();
                for (at, &value) in values.iter().enumerate() {
                    // SAFETY: there are two words for each value.
                    unsafe { integers.add(at).write_unaligned(how.integer(value).to_le()) };
                }
                how.allows(largest_magnitude(values))
            })
        };
        // SAFETY: each task writes both words of all its values.
        let (words, in_range) = unsafe { new_rows(2 * values.len(), 2, task) };
        (words, !in_range.contains(&false))
    }

    /// Adds `values` to the integers in `words`, and returns whether all were in range.
    pub fn add_quantized(self, words: &mut [f32], values: &[f32], how: Quantization) -> bool {
        assert_eq!(words.len(), 2 * values.len());
        let sums: &mut [Integer] = bytemuck::cast_slice_mut(words);
        let task = |(sums, values): (&mut [Integer], &[f32])| {
            vectorized!(self, |_V| {
                let mut is_in_range = true;
                for (sums, values) in sums.chunks_mut(RUN_VALUES).zip(values.chunks(RUN_VALUES)) {
                    let largest = largest_magnitude(values);
                    is_in_range &= how.allows(largest);
                    if largest == 0.0 {
                        continue;
                    }
                    for (sum, &value) in sums.iter_mut().zip(values) {
                        *sum = i64::from_le_bytes(*sum)
                            .wrapping_add(how.integer(value))
                            .to_le_bytes();
                    }
                }
                is_in_range
            })
        };
        let tasks = sums
            .par_chunks_mut(TASK_VALUES)
            .zip(values.par_chunks(TASK_VALUES));
        tasks.map(task).reduce(|| true, |a, b| a && b)
    }

    /// Adds the integers in `addend` to those in `words`.
    pub fn add_integers(self, words: &mut [f32], addend: &[f32]) {
        assert_eq!(words.len(), addend.len());
        let sums: &mut [Integer] = bytemuck::cast_slice_mut(words);
        let addend: &[Integer] = bytemuck::cast_slice(addend);
        let tasks = sums
            .par_chunks_mut(TASK_VALUES)
            .zip(addend.par_chunks(TASK_VALUES));
        tasks.for_each(|(sums, addend)| {
            vectorized!(
                self,
                |_V| for (sum, &other) in sums.iter_mut().zip(addend) {
                    *sum = i64::from_le_bytes(*sum)
                        .wrapping_add(i64::from_le_bytes(other))
                        .to_le_bytes();
                }
            )
        });
    }

    /// Divides the integers in `words` by `scale`, and puts the results in the first half of `words`.
    pub fn dequantize(self, words: &mut [f32], scale: f32) {
        let unit = f64::from(scale).recip();
        let convert = |values: &mut [f32], words: &[f32]| {
            let integers: &[Integer] = bytemuck::cast_slice(words);
            vectorized!(
                self,
                |_V| for (value, &integer) in values.iter_mut().zip(integers) {
                    // Few instruction sets convert 64-bit integers, so the halves go apart.
                    let integer = i64::from_le_bytes(integer);
                    let whole =
                        f64::from((integer >> 32) as i32) * TWO_TO_32 + f64::from(integer as u32);
                    *value = (whole * unit) as f32;
                }
            )
        };

        let len = words.len() / 2;
        let mut done = len.min(RUN_VALUES);
        let first_words = words[..2 * done].to_vec();
        convert(&mut words[..done], &first_words);
        // The next `done` results go where the words of earlier ones were.
        while done < len {
            let count = done.min(len - done);
            let (values, rest) = words[done..].split_at_mut(done);
            let tasks = values[..count]
                .par_chunks_mut(TASK_VALUES)
                .zip(rest.par_chunks(2 * TASK_VALUES));
            tasks.for_each(|(values, words)| convert(values, words));
            done += count;
        }
    }

    /// The sum of the squares in units of 2^-64, each square rounded on its own. It is `None` unless all values are below 2^16.
    pub fn integer_sum_of_squares(self, values: &[f32]) -> Option<i128> {
        let task = |values: &[f32]| {
            vectorized!(self, |_V| {
                let mut sums = [0i64; 3];
                for &value in values {
                    let square = f64::from(value) * f64::from(value);
                    let (whole_value, whole) = nearest(square);
                    let rest = (square - whole_value) * TWO_TO_32;
                    let (middle_value, middle) = nearest(rest);
                    let (_, low) = nearest((rest - middle_value) * TWO_TO_32);
                    sums[0] = sums[0].wrapping_add(whole);
                    sums[1] = sums[1].wrapping_add(middle);
                    sums[2] = sums[2].wrapping_add(low);
                }
                let [whole, middle, low] = sums.map(i128::from);
                (largest_magnitude(values) < 65_536.0).then(|| (whole << 64) + (middle << 32) + low)
            })
        };
        values
            .par_chunks(TASK_VALUES)
            .map(task)
            .try_reduce(|| 0, i128::checked_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    const HOW: Quantization = Quantization {
        scale: (1u64 << 48) as f32,
        limit: (1u64 << 61) as f32,
    };

    /// From far below one unit up to the limit, with runs of zeros and exact halves of a unit.
    fn values(seed: u64) -> Vec<f32> {
        let value = |at: u64| match at / 700 % 5 {
            0 => 0.0,
            1 => (at as f32 - 999.5) / HOW.scale,
            _ => Key::new(seed).at(at).normal() * 2f32.powi((at % 66) as i32 - 56),
        };
        (0..70_001).map(value).collect()
    }

    #[test]
    fn sums_are_those_of_the_rounded_values_on_every_instruction_set() {
        let [a, b] = [1, 2].map(values);
        let rounded = |x: f32| f64::from(x * HOW.scale).round_ties_even() as i64;
        let expected: Vec<i64> = a
            .iter()
            .zip(&b)
            .map(|(&a, &b)| 2 * rounded(a) + rounded(b))
            .collect();
        let squares = a
            .iter()
            .map(|&x| (f64::from(x).powi(2) * TWO_TO_32 * TWO_TO_32).round_ties_even() as i128);

        for cpu in Cpu::available() {
            let (mut words, is_in_range) = cpu.quantize(&a, HOW);
            assert!(is_in_range && cpu.add_quantized(&mut words, &b, HOW));
            cpu.add_integers(&mut words, &cpu.quantize(&a, HOW).0);

            let integers = bytemuck::cast_slice(&words)
                .iter()
                .copied()
                .map(i64::from_le_bytes);
            assert!(integers.eq(expected.iter().copied()), "{}", cpu.name());
            let floats = expected.iter().map(|&sum| sum as f64 as f32 / HOW.scale);
            cpu.dequantize(&mut words, HOW.scale);
            assert!(floats.eq(words[..a.len()].iter().copied()));
            assert_eq!(cpu.integer_sum_of_squares(&a), Some(squares.clone().sum()));
        }
    }

    #[test]
    fn one_value_out_of_range_is_reported() {
        let cpu = Cpu::best();
        for bad in [-70_000.0, f32::MAX, f32::INFINITY, f32::NAN] {
            let mut values = values(1);
            values[40_000] = bad;
            let (mut words, is_in_range) = cpu.quantize(&values, HOW);
            assert!(!is_in_range && !cpu.add_quantized(&mut words, &values, HOW));
            assert_eq!(cpu.integer_sum_of_squares(&values), None);
        }
    }
}
