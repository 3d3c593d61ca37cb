//! The vector that every kernel is written in, and what is built from its few operations.

use std::mem::MaybeUninit;
use std::ops::{Add, Div, Mul, Sub};

pub(crate) const LANES: usize = 16;

/// Memory that one `f32` can be stored to.
///
/// # Safety
/// The type must have the layout of `f32` and accept any `f32` as its value.
pub(crate) unsafe trait Slot: Send {}
// SAFETY: it is `f32`.
unsafe impl Slot for f32 {}
// SAFETY: `MaybeUninit<f32>` has the layout of `f32` and accepts any bits.
unsafe impl Slot for MaybeUninit<f32> {}

/// The offset of each vector in a row of `len` values.
#[inline(always)]
pub(crate) fn offsets(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(LANES)).map(|index| index * LANES)
}

/// Sixteen `f32` lanes.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// How many vectors wide a matrix tile is, so that its sums stay in registers.
    const TILE_VECTORS: usize;

    fn splat(value: f32) -> Self;
    fn from_array(lanes: [f32; LANES]) -> Self;
    fn to_array(self) -> [f32; LANES];
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger lane; NaN where `other` is NaN.
    fn max(self, other: Self) -> Self;
    /// The smaller lane; NaN where `other` is NaN.
    fn min(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Zero where `probe < limit`, and `self` elsewhere.
    fn zero_if_less(self, probe: Self, limit: Self) -> Self;
    /// Moves the lowest bits of each lane into its exponent field.
    fn low_bits_to_exponent(self) -> Self;

    /// The same values, which the compiler must have computed into registers by this point. It costs no instruction.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    /// Loads fewer than 16 values, with `fill` in the other lanes.
    #[inline(always)]
    fn load_short(values: &[f32], fill: f32) -> Self {
        let mut lanes = [fill; LANES];
        lanes[..values.len()].copy_from_slice(values);
        Self::from_array(lanes)
    }

    /// Stores the first `count` lanes, fewer than 16.
    ///
    /// # Safety
    /// `to` must be valid for `count` writes.
    #[inline(always)]
    unsafe fn write_short(self, to: *mut f32, count: usize) {
        // SAFETY: the caller vouches for `to`, and the array has at least `count` lanes.
        unsafe { to.copy_from_nonoverlapping(self.to_array().as_ptr(), count.min(LANES)) }
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let mut columns = [[0.0; LANES]; LANES];
        for (i, row) in rows.into_iter().enumerate() {
            for (column, value) in columns.iter_mut().zip(row.to_array()) {
                column[i] = value;
            }
        }
        let mut out = rows;
        for (out, column) in out.iter_mut().zip(columns) {
            *out = Self::from_array(column);
        }
        out
    }

    /// Copies a block of 16 by 16 values with rows and columns exchanged. The strides are those of rows.
    #[inline(always)]
    fn copy_transposed<S: Slot>(from: &[f32], from_stride: usize, to: &mut [S], to_stride: usize) {
        let mut rows = [Self::zero(); LANES];
        for (i, row) in rows.iter_mut().enumerate() {
            // The block below comes soon, and its rows are far apart, which the processor does not foresee.
            prefetch(from.as_ptr().wrapping_add((i + LANES) * from_stride));
            *row = Self::load(&from[i * from_stride..][..LANES]);
        }
        for (i, column) in Self::transpose(rows).iter().enumerate() {
            column.store(&mut to[i * to_stride..][..LANES]);
        }
    }

    /// The compiler makes integer vector instructions of this.
    #[inline(always)]
    fn map_bits(self, map: impl Fn(u32) -> u32) -> Self {
        let mut lanes = self.to_array();
        for lane in &mut lanes {
            *lane = f32::from_bits(map(lane.to_bits()));
        }
        Self::from_array(lanes)
    }

    /// The values of 16 bf16, given by their bits.
    #[inline(always)]
    fn from_bf16(bits: [u16; LANES]) -> Self {
        let mut lanes = [0.0; LANES];
        for (lane, bits) in lanes.iter_mut().zip(bits) {
            *lane = f32::from_bits(u32::from(bits) << 16);
        }
        Self::from_array(lanes)
    }

    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        self.map_bits(bf16_bits)
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// Loads the first 16 values, with `fill` in the lanes past the slice's end.
    #[inline(always)]
    fn load_or(values: &[f32], fill: f32) -> Self {
        match values.first_chunk() {
            Some(lanes) => Self::from_array(*lanes),
            None => Self::load_short(values, fill),
        }
    }

    #[inline(always)]
    fn load(values: &[f32]) -> Self {
        Self::load_or(values, 0.0)
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store<S: Slot>(self, to: &mut [S]) {
        // SAFETY: a `Slot` is laid out as an `f32`, and no more than `to.len()` of them are written.
        unsafe { self.write(to.as_mut_ptr().cast(), to.len()) }
    }

    /// Stores the first `count` lanes, or all 16 if `count` is larger.
    ///
    /// # Safety
    /// `to` must be valid for that many writes.
    #[inline(always)]
    unsafe fn write(self, to: *mut f32, count: usize) {
        // SAFETY: the caller vouches for `to`.
        unsafe {
            if count >= LANES {
                to.cast::<[f32; LANES]>().write(self.to_array());
            } else {
                self.write_short(to, count);
            }
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        reduce(self.to_array(), |a, b| a + b)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        reduce(self.to_array(), |a, b| if a > b { a } else { b })
    }

    /// `e` to the power of each lane, within about one unit in the last place.
    ///
    /// Results under 1e-26 become zero: they would turn subnormal in later products, which is very slow on x86.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 is the exponent's bias.
        let rounder = Self::splat(12_582_912.0 + 127.0);
        let x = Self::splat(88.0).min(self);
        let biased = x.mul_add(Self::splat(std::f32::consts::LOG2_E), rounder);
        let power = biased - rounder;
        // ln 2 in two parts, the first exact in a product with `power`.
        let rest = power.mul_add(Self::splat(-355.0 / 512.0), x);
        let rest = power.mul_add(Self::splat(2.121_944_4e-4), rest);
        let mut series = Self::splat(1.0 / 5040.0);
        for coefficient in [
            1.0 / 720.0,
            1.0 / 120.0,
            1.0 / 24.0,
            1.0 / 6.0,
            0.5,
            1.0,
            1.0,
        ] {
            series = series.mul_add(rest, Self::splat(coefficient));
        }
        (series * biased.low_bits_to_exponent()).zero_if_less(x, Self::splat(-60.0))
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        let one = Self::splat(1.0);
        (one / (one + (Self::zero() - self).exp())).zero_if_less(self, Self::splat(-60.0))
    }
}

/// The bits of the `f32` that is the nearest bf16, ties to even. A NaN stays one.
#[inline(always)]
pub(crate) fn bf16_bits(bits: u32) -> u32 {
    let is_nan = f32::from_bits(bits).is_nan();
    (if is_nan {
        bits | 0x40_0000
    } else {
        bits.wrapping_add(0x7fff + (bits >> 16 & 1))
    }) & 0xffff_0000
}

#[inline(always)]
fn reduce(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
