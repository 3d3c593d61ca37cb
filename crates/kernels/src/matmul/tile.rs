//! The innermost loop of a product: a few rows times one panel, summed in registers.

use super::form::Step;
use crate::simd::{LANES, Vector, prefetch};

pub(super) const ROWS: usize = 6;
/// The most words of the inner dimension that are summed in registers.
pub(super) const DEPTH: usize = 256;

/// The rows that take their turns at a panel of this many vectors. A narrow panel stays in the L1 cache while many rows
/// pass it; a wide one cannot, so there the rows stay.
pub(super) const fn rows_per_turn(vectors: usize) -> usize {
    if vectors == 1 { 16 * ROWS } else { ROWS }
}

pub(super) struct Tile {
    pub depth: usize,
    pub a: *const f32,
    /// Of rows and of columns; one of them is 1.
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
    pub(super) unsafe fn run<V: Vector, S: Step<V>>(&self, rows: usize) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.cols.div_ceil(LANES) {
                4 if V::TILE_VECTORS >= 4 => self.with_width::<V, S, 4>(rows),
                3 if V::TILE_VECTORS >= 3 => self.with_width::<V, S, 3>(rows),
                2 if V::TILE_VECTORS >= 2 => self.with_width::<V, S, 2>(rows),
                _ => self.with_width::<V, S, 1>(rows),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_width<V: Vector, S: Step<V>, const VECTORS: usize>(&self, rows: usize) {
        // SAFETY: passed on from `run`.
        unsafe {
            match rows {
                6 => self.compute::<V, S, 6, VECTORS>(),
                5 => self.compute::<V, S, 5, VECTORS>(),
                4 => self.compute::<V, S, 4, VECTORS>(),
                3 => self.compute::<V, S, 3, VECTORS>(),
                2 => self.compute::<V, S, 2, VECTORS>(),
                _ => self.compute::<V, S, 1, VECTORS>(),
            }
        }
    }

    /// One stride is 1. As a constant it leaves the loop little but its loads and multiplications.
    #[inline(always)]
    unsafe fn compute<V: Vector, S: Step<V>, const HEIGHT: usize, const VECTORS: usize>(&self) {
        // SAFETY: passed on from `run`.
        unsafe {
            match self.a_strides {
                (row_stride, 1) => self.strided::<V, S, HEIGHT, VECTORS>(row_stride, 1),
                (_, col_stride) => self.strided::<V, S, HEIGHT, VECTORS>(1, col_stride),
            }
        }
    }

    // Index loops over constant bounds are what the compiler unrolls into registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn strided<V: Vector, S: Step<V>, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        row_stride: usize,
        col_stride: usize,
    ) {
        for i in 0..HEIGHT {
            for j in 0..VECTORS {
                prefetch(self.out.wrapping_add(i * self.out_stride + j * LANES));
            }
        }
        let panel_width = V::TILE_VECTORS * LANES;
        let mut sums = [[V::zero(); VECTORS]; HEIGHT];
        let mut rows = [self.a; HEIGHT];
        for i in 0..HEIGHT {
            rows[i] = self.a.wrapping_add(i.wrapping_mul(row_stride));
        }
        if col_stride == 1 {
            // Or the compiler derives each row from the one before, at every step.
            rows = std::hint::black_box(rows);
        }
        macro_rules! step {
            ($at:expr) => {{
                let b = self.b.wrapping_add(panel_width.wrapping_mul($at));
                let mut right = [V::zero(); VECTORS];
                for j in 0..VECTORS {
                    // SAFETY: `b` is at one of the panel's `depth` rows.
                    right[j] = V::from_array(unsafe { *b.wrapping_add(j * LANES).cast() });
                    // The processor keeps up by itself with a panel that is one cache line wide.
                    if V::TILE_VECTORS > 1 {
                        prefetch(b.wrapping_add(8 * panel_width + j * LANES));
                    }
                }
                for i in 0..HEIGHT {
                    let value = rows[i].wrapping_add(col_stride.wrapping_mul($at));
                    // SAFETY: this is one of `depth` columns of one of the rows.
                    let left = V::splat(unsafe { *value });
                    for j in 0..VECTORS {
                        // A tile of AVX2 takes 15 of 16 registers. Unless each sum is pinned, some settings of the
                        // compiler interleave the unrolled steps and spill, which halves the speed.
                        sums[i][j] = S::step(left, right[j], sums[i][j]).pinned();
                    }
                }
            }};
        }
        // A narrow tile's step is so short that counting the steps would show.
        let unrolled = if V::TILE_VECTORS == 1 && HEIGHT == ROWS {
            self.depth / 4 * 4
        } else {
            0
        };
        let mut at = 0usize;
        while at < unrolled {
            step!(at);
            step!(at.wrapping_add(1));
            step!(at.wrapping_add(2));
            step!(at.wrapping_add(3));
            at = at.wrapping_add(4);
        }
        for at in unrolled..self.depth {
            step!(at);
        }
        // Spelled out, since a loop that the compiler finds too long to unroll would put the sums in memory.
        macro_rules! store {
            ($($i:literal)*) => {$(
                if let Some(&sums) = sums.get($i) {
                    // SAFETY: passed on from `run`, for one of the rows.
                    unsafe { self.store(self.out.wrapping_add(self.out_stride.wrapping_mul($i)), sums) };
                }
            )*};
        }
        store!(0 1 2 3 4 5);
    }

    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn store<V: Vector, const VECTORS: usize>(&self, row: *mut f32, sums: [V; VECTORS]) {
        for j in 0..VECTORS {
            let out = row.wrapping_add(j * LANES);
            let count = if j + 1 < VECTORS {
                LANES
            } else {
                self.cols - j * LANES
            };
            // SAFETY: these `count` values are within the tile, and initialized when accumulating.
            unsafe {
                let sum = if self.accumulate {
                    sums[j] + V::load(std::slice::from_raw_parts(out, count))
                } else {
                    sums[j]
                };
                sum.write(out, count);
            }
        }
    }
}
