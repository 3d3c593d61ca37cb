//! Vectors made of several narrower registers: AVX2, NEON, and plain floats.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::vector::{LANES, Vector};

/// Applies one register's expression to each register of the arguments.
macro_rules! each_register {
    ($first:expr $(, $rest:expr)*; |$a:ident $(, $name:ident)*| $body:expr) => {{
        let mut out = $first;
        for i in 0..out.0.len() {
            let $a = out.0[i];
            $(let $name = $rest.0[i];)*
            #[allow(unused_unsafe)]
            // SAFETY: only `vectorized!` names these types, after their instruction set was detected.
            let register = unsafe { $body };
            out.0[i] = register;
        }
        out
    }};
}

macro_rules! vector {
    ($type:ident([$register:ty; $count:expr]), |$a:ident, $b:ident, $c:ident| {
        operators: [$($trait:ident $method:ident $operation:expr),*],
        mul_add: $mul_add:expr,
        max: $max:expr,
        min: $min:expr,
        sqrt: $sqrt:expr,
        zero_if_less: $zero_if_less:expr,
        low_bits_to_exponent: $shift:expr,
        $($own:item)*
    }) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $type([$register; $count]);

        $(impl $trait for $type {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each_register!(self, other; |$a, $b| $operation)
            }
        })*

        #[allow(clippy::useless_transmute)]
        impl Vector for $type {
            const TILE_VECTORS: usize = 1;

            #[inline(always)]
            fn splat(value: f32) -> Self {
                Self::from_array([value; LANES])
            }
            #[inline(always)]
            fn from_array(lanes: [f32; LANES]) -> Self {
                // SAFETY: both types are 64 bytes of plain floats.
                Self(unsafe { std::mem::transmute::<[f32; LANES], [$register; $count]>(lanes) })
            }
            #[inline(always)]
            fn to_array(self) -> [f32; LANES] {
                // SAFETY: both types are 64 bytes of plain floats.
                unsafe { std::mem::transmute::<[$register; $count], [f32; LANES]>(self.0) }
            }
            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                each_register!(self, factor, addend; |$a, $b, $c| $mul_add)
            }
            #[inline(always)]
            fn max(self, other: Self) -> Self {
                each_register!(self, other; |$a, $b| $max)
            }
            #[inline(always)]
            fn min(self, other: Self) -> Self {
                each_register!(self, other; |$a, $b| $min)
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                each_register!(self; |$a| $sqrt)
            }
            #[inline(always)]
            fn zero_if_less(self, probe: Self, limit: Self) -> Self {
                each_register!(self, probe, limit; |$a, $b, $c| $zero_if_less)
            }
            #[inline(always)]
            fn low_bits_to_exponent(self) -> Self {
                each_register!(self; |$a| $shift)
            }
            $($own)*
        }
    };
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
fn pin(mut register: __m256) -> __m256 {
    // SAFETY: the assembly is a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) register, options(nostack, preserves_flags));
    }
    register
}

#[cfg(target_arch = "x86_64")]
vector!(Avx2([__m256; 2]), |a, b, c| {
    operators: [
        Add add _mm256_add_ps(a, b), Sub sub _mm256_sub_ps(a, b),
        Mul mul _mm256_mul_ps(a, b), Div div _mm256_div_ps(a, b)
    ],
    mul_add: _mm256_fmadd_ps(a, b, c),
    max: _mm256_max_ps(a, b),
    min: _mm256_min_ps(a, b),
    sqrt: _mm256_sqrt_ps(a),
    zero_if_less: _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(b, c), a),
    low_bits_to_exponent: _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a))),

    #[inline(always)]
    fn pinned(self) -> Self {
        each_register!(self; |a| pin(a))
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        transpose_avx2(rows)
    }

    #[inline(always)]
    fn copy_transposed<S: super::Slot>(from: &[f32], from_stride: usize, to: &mut [S], to_stride: usize) {
        let extent = |stride: usize| stride.strict_mul(LANES - 1).strict_add(LANES);
        assert!(from.len() >= extent(from_stride) && to.len() >= extent(to_stride));
        // SAFETY: AVX2 was detected, both blocks lie within their slices, and a `Slot` is laid out as an `f32`.
        unsafe { copy_transposed_avx2(from.as_ptr(), from_stride, to.as_mut_ptr().cast(), to_stride) }
    }

    // Going through memory instead would keep whole vectors out of registers too.
    #[inline(always)]
    fn load_short(values: &[f32], fill: f32) -> Self {
        let mut out = Self::splat(fill);
        for (half, mask) in first_lanes(values.len()).into_iter().enumerate() {
            // SAFETY: AVX2 was detected, and the mask keeps the load within `values`.
            unsafe {
                let loaded = _mm256_maskload_ps(values.as_ptr().wrapping_add(8 * half), mask);
                out.0[half] = _mm256_blendv_ps(out.0[half], loaded, _mm256_castsi256_ps(mask));
            }
        }
        out
    }

    #[inline(always)]
    unsafe fn write_short(self, to: *mut f32, count: usize) {
        for (half, mask) in first_lanes(count).into_iter().enumerate() {
            // SAFETY: AVX2 was detected, and the mask keeps the store within the values that the caller vouches for.
            unsafe { _mm256_maskstore_ps(to.wrapping_add(8 * half), mask, self.0[half]) };
        }
    }
});

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(count: usize) -> [__m256i; 2] {
    // SAFETY: only methods of `Avx2` call this, after AVX2 was detected.
    unsafe {
        let count = _mm256_set1_epi32(count.min(LANES) as i32);
        let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        [
            _mm256_cmpgt_epi32(count, lanes),
            _mm256_cmpgt_epi32(count, _mm256_add_epi32(lanes, _mm256_set1_epi32(8))),
        ]
    }
}

/// Each quarter on its own, by three rounds of interleaving.
#[cfg(target_arch = "x86_64")]
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn transpose_avx2(rows: [Avx2; LANES]) -> [Avx2; LANES] {
    let mut out = rows;
    for (down, across) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let mut x = [rows[0].0[0]; 8];
        for i in 0..8 {
            x[i] = rows[8 * down + i].0[across];
        }
        // SAFETY: only `vectorized!` names this type, after AVX2 was detected.
        unsafe {
            for _ in 0..2 {
                let old = x;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    x[to] = _mm256_unpacklo_ps(old[from], old[from + 2]);
                    x[to + 1] = _mm256_unpackhi_ps(old[from], old[from + 2]);
                }
            }
            for i in 0..4 {
                out[8 * across + i].0[down] = _mm256_permute2f128_ps::<0x20>(x[i], x[i + 4]);
                out[8 * across + i + 4].0[down] = _mm256_permute2f128_ps::<0x31>(x[i], x[i + 4]);
            }
        }
    }
    out
}

/// Goes through the block in pieces of 8 rows by 4 columns. The loads put two rows into each register, which saves the
/// slowest round of interleaving, and a piece needs so few registers that none is spilled.
///
/// # Safety
/// The processor must have AVX2, and both addresses must begin a block of 16 by 16 values.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn copy_transposed_avx2(
    from: *const f32,
    from_stride: usize,
    to: *mut f32,
    to_stride: usize,
) {
    for row in [0, 8] {
        for col in [0, 4, 8, 12] {
            // SAFETY: passed on from the caller, for a piece within the block.
            unsafe {
                let mut x = [_mm256_setzero_ps(); 4];
                for (i, x) in x.iter_mut().enumerate() {
                    let upper_row = from.add((row + i) * from_stride + col);
                    *x = _mm256_loadu2_m128(upper_row.add(4 * from_stride), upper_row);
                }
                let low = [
                    _mm256_unpacklo_ps(x[0], x[1]),
                    _mm256_unpacklo_ps(x[2], x[3]),
                ];
                let high = [
                    _mm256_unpackhi_ps(x[0], x[1]),
                    _mm256_unpackhi_ps(x[2], x[3]),
                ];
                let columns = [
                    _mm256_shuffle_ps::<0x44>(low[0], low[1]),
                    _mm256_shuffle_ps::<0xee>(low[0], low[1]),
                    _mm256_shuffle_ps::<0x44>(high[0], high[1]),
                    _mm256_shuffle_ps::<0xee>(high[0], high[1]),
                ];
                for (i, column) in columns.into_iter().enumerate() {
                    _mm256_storeu_ps(to.add((col + i) * to_stride + row), column);
                }
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
vector!(Neon([float32x4_t; 4]), |a, b, c| {
    operators: [Add add vaddq_f32(a, b), Sub sub vsubq_f32(a, b), Mul mul vmulq_f32(a, b), Div div vdivq_f32(a, b)],
    mul_add: vfmaq_f32(c, a, b),
    max: vmaxq_f32(a, b),
    min: vminq_f32(a, b),
    sqrt: vsqrtq_f32(a),
    zero_if_less: vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(a), vcltq_f32(b, c))),
    low_bits_to_exponent: vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a))),
});

vector!(Portable([f32; 16]), |a, b, c| {
    operators: [Add add a + b, Sub sub a - b, Mul mul a * b, Div div a / b],
    // Not `f32::mul_add`, which is a slow library call on a processor without fused multiply-add.
    mul_add: a * b + c,
    max: if a > b { a } else { b },
    min: if a < b { a } else { b },
    sqrt: a.sqrt(),
    zero_if_less: if b < c { 0.0 } else { a },
    low_bits_to_exponent: f32::from_bits(a.to_bits() << 23),
});
