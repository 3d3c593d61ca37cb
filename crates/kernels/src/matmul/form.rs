//! The forms that operands take on their way into a product.

use crate::simd::Vector;

/// How values are packed and multiplied. Sums are `f32` in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Exact,
    /// Rounded to bf16, and multiplied as `f32`.
    Rounded,
    /// Two bf16 in each word, from the same place in the two halves of the inner dimension.
    Paired,
}

/// A step along the inner dimension: `sum + left · right`.
pub(super) trait Step<V> {
    fn step(left: V, right: V, sum: V) -> V;
}

pub(super) struct Single;

impl<V: Vector> Step<V> for Single {
    #[inline(always)]
    fn step(left: V, right: V, sum: V) -> V {
        left.mul_add(right, sum)
    }
}

/// What AVX-512 BF16's instruction does, so that tests cover the pairing on any machine.
#[cfg(test)]
pub(super) struct EmulatedPair;

#[cfg(test)]
impl<V: Vector> Step<V> for EmulatedPair {
    #[inline(always)]
    fn step(left: V, right: V, sum: V) -> V {
        let (high, low) = (|x: V| x.map_bits(|bits| bits & 0xffff_0000), |x: V| x.map_bits(|bits| bits << 16));
        low(left).mul_add(low(right), high(left).mul_add(high(right), sum))
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) struct NativePair;

#[cfg(target_arch = "x86_64")]
impl Step<crate::simd::avx512::Avx512> for NativePair {
    #[inline(always)]
    fn step(
        left: crate::simd::avx512::Avx512,
        right: crate::simd::avx512::Avx512,
        sum: crate::simd::avx512::Avx512,
    ) -> crate::simd::avx512::Avx512 {
        // SAFETY: only `Packed::multiply` names this step, after AVX-512 BF16 was detected.
        unsafe { left.dot_pairs(right, sum) }
    }
}
