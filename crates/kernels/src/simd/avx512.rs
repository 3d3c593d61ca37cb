//! A vector in one AVX-512 register.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::vector::{LANES, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

macro_rules! intrinsics {
    ($body:expr) => {
        // SAFETY: only `vectorized!` names this type, after AVX-512 was detected.
        unsafe { $body }
    };
}

macro_rules! operators {
    ($($trait:ident $method:ident $intrinsic:ident),*) => {$(
        impl $trait for Avx512 {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(intrinsics!($intrinsic(self.0, other.0)))
            }
        }
    )*};
}
operators!(Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count.min(LANES)) - 1) as __mmask16
}

impl Avx512 {
    /// Combines each lane with the one 8, 4, 2 and then 1 further on, which is the order of every instruction set.
    #[inline(always)]
    fn reduce(self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        let mut x = self;
        x = combine(
            x,
            Self(intrinsics!(_mm512_shuffle_f32x4::<0b1110>(x.0, x.0))),
        );
        x = combine(x, Self(intrinsics!(_mm512_shuffle_f32x4::<0b01>(x.0, x.0))));
        x = combine(x, Self(intrinsics!(_mm512_permute_ps::<0b1110>(x.0))));
        x = combine(x, Self(intrinsics!(_mm512_permute_ps::<0b01>(x.0))));
        intrinsics!(_mm512_cvtss_f32(x.0))
    }

    /// `sum` plus the products of the two bf16 in each lane with those of `other`.
    ///
    /// # Safety
    /// The machine must have AVX-512 BF16.
    #[inline(always)]
    pub(crate) unsafe fn dot_pairs(self, other: Self, sum: Self) -> Self {
        use std::mem::transmute;
        // SAFETY: the caller vouches for the instruction, and both types are 64 plain bytes.
        Self(unsafe {
            _mm512_dpbf16_ps(
                sum.0,
                transmute::<__m512, __m512bh>(self.0),
                transmute::<__m512, __m512bh>(other.0),
            )
        })
    }

    /// These 16 values and those of `second` as 32 bf16, in their order.
    ///
    /// # Safety
    /// The machine must have AVX-512 BF16.
    #[inline(always)]
    pub(crate) unsafe fn pair_neighbours(self, second: Self) -> Self {
        // SAFETY: the caller vouches for the instruction, and both types are 64 plain bytes.
        Self(unsafe {
            std::mem::transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, self.0))
        })
    }

    /// Each lane and that of `high` as two bf16 in one word.
    ///
    /// # Safety
    /// The machine must have AVX-512 BF16 and BW.
    #[inline(always)]
    pub(crate) unsafe fn pair_lanes(self, high: Self) -> Self {
        // SAFETY: the caller vouches for the instructions, and both types are 64 plain bytes.
        Self(unsafe {
            let halves = _mm512_castps_si512(self.pair_neighbours(high).0);
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let partners = _mm512_slli_epi32::<16>(_mm512_add_epi32(lanes, _mm512_set1_epi32(16)));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(
                _mm512_or_si512(lanes, partners),
                halves,
            ))
        })
    }
}

impl Vector for Avx512 {
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(intrinsics!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn from_array(lanes: [f32; LANES]) -> Self {
        // SAFETY: both types are 64 bytes of plain floats.
        Self(unsafe { std::mem::transmute::<[f32; LANES], __m512>(lanes) })
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        // SAFETY: both types are 64 bytes of plain floats.
        unsafe { std::mem::transmute::<__m512, [f32; LANES]>(self.0) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(intrinsics!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(intrinsics!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(intrinsics!(_mm512_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(intrinsics!(_mm512_sqrt_ps(self.0)))
    }

    #[inline(always)]
    fn zero_if_less(self, probe: Self, limit: Self) -> Self {
        Self(intrinsics!(_mm512_maskz_mov_ps(
            _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(probe.0, limit.0),
            self.0
        )))
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(intrinsics!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(
            _mm512_castps_si512(self.0)
        ))))
    }

    #[inline(always)]
    fn load_short(values: &[f32], fill: f32) -> Self {
        // SAFETY: the mask keeps the load within `values`.
        Self(unsafe {
            _mm512_mask_loadu_ps(
                Self::splat(fill).0,
                first_lanes(values.len()),
                values.as_ptr(),
            )
        })
    }

    #[inline(always)]
    unsafe fn write_short(self, to: *mut f32, count: usize) {
        // SAFETY: the mask keeps the store within the `count` values that the caller vouches for.
        unsafe { _mm512_mask_storeu_ps(to, first_lanes(count), self.0) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.reduce(Self::add)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.reduce(Self::max)
    }

    #[inline(always)]
    fn transpose(mut rows: [Self; LANES]) -> [Self; LANES] {
        // Interleaving row i with row i + 8 rotates the 8-bit (row, lane) index by one; four rounds swap its halves.
        let low = intrinsics!(_mm512_setr_epi32(
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
        ));
        let high = intrinsics!(_mm512_add_epi32(low, _mm512_set1_epi32(8)));
        for _ in 0..4 {
            let old = rows;
            for i in 0..8 {
                rows[2 * i] = Self(intrinsics!(_mm512_permutex2var_ps(
                    old[i].0,
                    low,
                    old[i + 8].0
                )));
                rows[2 * i + 1] = Self(intrinsics!(_mm512_permutex2var_ps(
                    old[i].0,
                    high,
                    old[i + 8].0
                )));
            }
        }
        rows
    }
}
