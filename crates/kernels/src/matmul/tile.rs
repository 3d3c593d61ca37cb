//! The innermost loop of a product: a few rows times one panel, summed in registers.

use crate::simd::{LANES, Vector, prefetch};

pub(super) const ROWS: usize = 6;

pub(super) struct Tile {
    pub depth: usize,
    pub a: *const f32,
    pub a_strides: (usize, usize),
    /// A panel: `depth` rows of `TILE_VECTORS` vectors.
    pub b: *const f32,
    pub out: *mut f32,
    pub out_stride: usize,
    pub cols: usize,
    pub accumulate: bool,
}

impl Tile {
    /// # Safety
    /// `a` must be readable for `rows` by `depth` values, `b` for `depth` rows of `cols` values padded to whole
    /// vectors, and `out` writable (and initialized, to accumulate) for `rows` by `cols` values.
    #[inline(always)]
    pub(super) unsafe fn run<V: Vector>(&self, rows: usize) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.cols.div_ceil(LANES) {
                4 if V::TILE_VECTORS >= 4 => self.with_width::<V, 4>(rows),
                3 if V::TILE_VECTORS >= 3 => self.with_width::<V, 3>(rows),
                2 if V::TILE_VECTORS >= 2 => self.with_width::<V, 2>(rows),
                _ => self.with_width::<V, 1>(rows),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_width<V: Vector, const VECTORS: usize>(&self, rows: usize) {
        // SAFETY: passed on from `run`.
        unsafe {
            match rows {
                6 => self.compute::<V, 6, VECTORS>(),
                5 => self.compute::<V, 5, VECTORS>(),
                4 => self.compute::<V, 4, VECTORS>(),
                3 => self.compute::<V, 3, VECTORS>(),
                2 => self.compute::<V, 2, VECTORS>(),
                _ => self.compute::<V, 1, VECTORS>(),
            }
        }
    }

    // Index loops over constant bounds are what the compiler unrolls into registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn compute<V: Vector, const HEIGHT: usize, const VECTORS: usize>(&self) {
        let (row_stride, col_stride) = self.a_strides;
        let panel_width = V::TILE_VECTORS * LANES;
        for i in 0..HEIGHT {
            for j in 0..VECTORS {
                prefetch(self.out.wrapping_add(i * self.out_stride + j * LANES));
            }
        }
        let mut sums = [[V::zero(); VECTORS]; HEIGHT];
        let (mut a, mut b) = (self.a, self.b);
        for _ in 0..self.depth {
            let mut right = [V::zero(); VECTORS];
            for j in 0..VECTORS {
                // SAFETY: `b` is at one of the panel's `depth` rows.
                right[j] = V::from_array(unsafe { *b.wrapping_add(j * LANES).cast() });
                prefetch(b.wrapping_add(8 * panel_width + j * LANES));
            }
            for i in 0..HEIGHT {
                // SAFETY: `a` is at one of `depth` columns, and `i` is one of its rows.
                let left = V::splat(unsafe { *a.wrapping_add(i.wrapping_mul(row_stride)) });
                for j in 0..VECTORS {
                    sums[i][j] = left.mul_add(right[j], sums[i][j]);
                }
            }
            (a, b) = (a.wrapping_add(col_stride), b.wrapping_add(panel_width));
        }
        for i in 0..HEIGHT {
            for j in 0..VECTORS {
                let count = if j + 1 < VECTORS { LANES } else { self.cols - j * LANES };
                let out = self.out.wrapping_add(i * self.out_stride + j * LANES);
                // SAFETY: these `count` values are within the tile, and initialized when accumulating.
                unsafe {
                    let mut sum = sums[i][j];
                    if self.accumulate {
                        sum = sum + V::load(std::slice::from_raw_parts(out, count));
                    }
                    sum.write(out, count);
                }
            }
        }
    }
}
