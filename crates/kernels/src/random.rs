//! Counter-based randomness: a value is a function of a key and an index, never of what was drawn before.
//!
//! Seeds must give the same run in every release, so these functions are fixed here and not taken from a crate.

use std::ops::Range;

use crate::Cpu;
use crate::rows::{Unwritten, for_rows, new_rows, row};
use crate::simd::vectorized;

/// Names a source of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

/// SplitMix64's output function, a bijection that spreads every input bit.
#[inline(always)]
fn mix64(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// MurmurHash3's finalizer; 32-bit multiplies vectorize on every instruction set.
#[inline(always)]
fn mix32(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

impl Key {
    /// The root key of a seed.
    pub fn new(seed: u64) -> Self {
        Self(0).at(seed)
    }

    /// An independent key for each `index`.
    #[must_use]
    #[inline]
    pub fn at(self, index: u64) -> Self {
        Self(mix64(
            self.0 ^ mix64(index.wrapping_add(0x9e37_79b9_7f4a_7c15)),
        ))
    }

    /// An independent key for each `name`.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        name.bytes()
            .fold(self.at(name.len() as u64), |key, byte| key.at(byte.into()))
    }

    /// 64 random bits.
    pub fn bits(self) -> u64 {
        self.0
    }

    /// The key whose [`Key::bits`] are these.
    #[doc(hidden)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// A draw from `[0, 1)`.
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A draw from the standard normal distribution, by the Box-Muller transform.
    pub fn normal(self) -> f32 {
        let unit = |bits: u64| ((bits & 0xff_ffff) + 1) as f32 / (1 << 24) as f32;
        (-2.0 * unit(self.0).ln()).sqrt() * (std::f32::consts::TAU * unit(self.0 >> 32)).cos()
    }
}

/// Dropout at one rate: the factor, zero or `1 / (1 - rate)`, of each column of a keyed row.
#[derive(Clone, Copy, Debug)]
pub struct DropoutMask {
    threshold: u32,
    scale: f32,
}

impl DropoutMask {
    /// `rate` is the probability of dropping, in `[0, 1)`.
    pub fn new(rate: f64) -> Self {
        Self {
            threshold: (rate * (1u64 << 32) as f64) as u32,
            scale: (1.0 / (1.0 - rate)) as f32,
        }
    }

    /// The least hash that keeps a value, and the factor of those kept.
    pub fn threshold_and_scale(self) -> (u32, f32) {
        (self.threshold, self.scale)
    }

    /// The factor at `column` of the row named by `key`.
    #[inline(always)]
    pub fn factor(self, key: Key, column: usize) -> f32 {
        let bits = mix32(mix32((column as u32).wrapping_add(key.0 as u32)) ^ (key.0 >> 32) as u32);
        if bits >= self.threshold {
            self.scale
        } else {
            0.0
        }
    }

    #[inline(always)]
    pub(crate) fn apply(self, key: Key, first_column: usize, values: &mut [f32]) {
        for (column, value) in values.iter_mut().enumerate() {
            *value *= self.factor(key, first_column + column);
        }
    }
}

impl Cpu {
    /// Applies `mask` to rows that have one key each and start at `first_column`. It is its own gradient.
    pub fn dropout(
        self,
        x: &[f32],
        mask: DropoutMask,
        keys: &[Key],
        first_column: usize,
    ) -> Vec<f32> {
        let width = x.len() / keys.len();
        let task = |rows: Range<usize>, out: &mut [Unwritten]| {
            vectorized!(
                self,
                |_V| for (index, out) in rows.clone().zip(out.chunks_exact_mut(width)) {
                    for (column, (out, x)) in out.iter_mut().zip(row(x, width, index)).enumerate() {
                        out.write(x * mask.factor(keys[index], first_column + column));
                    }
                }
            )
        };
        // SAFETY: the task writes every column of every row.
        unsafe { new_rows(x.len(), width, task).0 }
    }

    /// Sets each element to `value` of its index, in parallel.
    pub fn tabulate(self, values: &mut [f32], value: impl Fn(usize) -> f32 + Sync) {
        for_rows(values, 1, |range, out| {
            range.zip(out).for_each(|(index, out)| *out = value(index))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normal_draws_have_the_right_moments() {
        let draws: Vec<f64> = (0..200_000)
            .map(|i| Key::new(1).at(i).normal().into())
            .collect();
        let moment = |power| draws.iter().map(|x| x.powi(power)).sum::<f64>() / draws.len() as f64;
        assert!(
            moment(1).abs() < 0.01
                && (moment(2) - 1.0).abs() < 0.01
                && (moment(4) - 3.0).abs() < 0.1
        );
    }

    #[test]
    fn dropout_keeps_the_right_share_and_neighbours_are_independent() {
        let kept =
            |row: u64, column| DropoutMask::new(0.25).factor(Key::new(7).at(row), column) > 0.0;
        let share = |test: &dyn Fn(u64, usize) -> bool| {
            (0..300)
                .flat_map(|row| (0..300).map(move |column| (row, column)))
                .filter(|&(r, c)| test(r, c))
                .count() as f64
                / 9e4
        };
        assert!((share(&kept) - 0.75).abs() < 0.005);
        assert!((share(&|r, c| kept(r, c) && kept(r, c + 1)) - 0.5625).abs() < 0.006);
        assert!((share(&|r, c| kept(r, c) && kept(r + 1, c)) - 0.5625).abs() < 0.006);
    }
}
