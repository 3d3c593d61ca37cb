//! The forms that operands take on their way into a product.

use crate::simd::Vector;
#[cfg(target_arch = "x86_64")]
use crate::simd::avx512::Avx512;

/// How values are packed and multiplied. Sums are `f32` in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Exact,
    /// Rounded to bf16, and multiplied as `f32`.
    Rounded,
    /// Two bf16 in each word, which are neighbours along the inner dimension.
    Paired,
}

impl Form {
    pub(super) fn values_per_word(self) -> usize {
        if self == Self::Paired { 2 } else { 1 }
    }

    /// The words that hold this many values of the inner dimension.
    pub(super) fn words(self, values: usize) -> usize {
        values.div_ceil(self.values_per_word())
    }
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

/// A step on words of two bf16, and how they are made.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(super) trait Pairs<V>: Step<V> {
    /// Each lane of `low` with the same lane of `high`.
    fn pair_lanes(low: V, high: V) -> V;
    /// Each even one of 32 values with the next.
    fn pair_neighbours(first: V, second: V) -> V;
}

/// What AVX-512 BF16's instructions do, so that tests cover the pairing on any machine.
#[cfg(test)]
pub(super) struct Emulated;

#[cfg(test)]
impl<V: Vector> Step<V> for Emulated {
    #[inline(always)]
    fn step(left: V, right: V, sum: V) -> V {
        let high = |x: V| x.map_bits(|bits| bits & 0xffff_0000);
        let low = |x: V| x.map_bits(|bits| bits << 16);
        low(left).mul_add(low(right), high(left).mul_add(high(right), sum))
    }
}

#[cfg(test)]
impl<V: Vector> Pairs<V> for Emulated {
    #[inline(always)]
    fn pair_lanes(low: V, high: V) -> V {
        let [low, high] = [low, high].map(|x| x.round_to_bf16().to_array().map(f32::to_bits));
        V::from_array(std::array::from_fn(|lane| {
            f32::from_bits(low[lane] >> 16 | high[lane])
        }))
    }

    #[inline(always)]
    fn pair_neighbours(first: V, second: V) -> V {
        let values = [first.to_array(), second.to_array()];
        let every_other = |start| {
            V::from_array(std::array::from_fn(|lane| {
                values.as_flattened()[start + 2 * lane]
            }))
        };
        Self::pair_lanes(every_other(0), every_other(1))
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) struct Native;

#[cfg(target_arch = "x86_64")]
impl Step<Avx512> for Native {
    #[inline(always)]
    fn step(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: only `paired!` names this type, after AVX-512 BF16 was detected.
        unsafe { left.dot_pairs(right, sum) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Pairs<Avx512> for Native {
    #[inline(always)]
    fn pair_lanes(low: Avx512, high: Avx512) -> Avx512 {
        // SAFETY: as for `step`.
        unsafe { low.pair_lanes(high) }
    }

    #[inline(always)]
    fn pair_neighbours(first: Avx512, second: Avx512) -> Avx512 {
        // SAFETY: as for `step`.
        unsafe { first.pair_neighbours(second) }
    }
}

/// Like `vectorized!`, for [`Form::Paired`], with `$P` as the [`Pairs`].
macro_rules! paired {
    ($cpu:expr, |$V:ident, $P:ident| $body:expr) => {
        match $cpu {
            #[cfg(target_arch = "x86_64")]
            cpu if cpu.has_bf16() => {
                type $V = $crate::simd::avx512::Avx512;
                type $P = $crate::matmul::form::Native;
                let body = $crate::simd::dispatch::once(
                    #[inline(always)]
                    || $body,
                );
                // SAFETY: the instruction set was just detected.
                unsafe { $crate::simd::dispatch::with_avx512_bf16(body) }
            }
            #[cfg(test)]
            cpu => {
                type $P = $crate::matmul::form::Emulated;
                $crate::simd::vectorized!(cpu, |$V| $body)
            }
            #[cfg(not(test))]
            _ => unreachable!("values are paired only for an instruction that takes them"),
        }
    };
}
pub(super) use paired;
